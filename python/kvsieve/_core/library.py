"""Loads the compiled library."""

import sys
from pathlib import Path
from typing import NamedTuple

import tvm_ffi

_FILE_NAME = "libkvsieve_ffi.so"


def _find() -> Path:
    # An editable install spreads the package over the source tree and site-packages.
    folders = list(sys.modules["kvsieve"].__path__)
    for folder in folders:
        if (path := Path(folder, _FILE_NAME)).is_file():
            return path
    raise ImportError(f"kvsieve's compiled library {_FILE_NAME} is not in {folders}: build it with `pip install .`")


LIBRARY = tvm_ffi.load_module(str(_find()))
VERSION = str(LIBRARY.version())
MAX_ROWS: int = LIBRARY.max_rows()
MAX_REQUESTS: int = LIBRARY.max_requests()
MAX_K: int = LIBRARY.max_k()
MAX_BLOCK_SIZE: int = LIBRARY.max_block_size()
MAX_QUERIES: int = LIBRARY.max_queries()
MAX_MERGE_DIM: int = LIBRARY.max_merge_dim()
LATENT_DIM: int = LIBRARY.latent_dim()
ROPE_DIM: int = LIBRARY.rope_dim()


class TokenFormat(NamedTuple):
    """The sizes of a packed token."""

    num_bytes: int
    page_multiple: int  # in bytes, of the page stride of a new cache
    num_values: int


def _formats(lines: str) -> dict[str, list[int]]:
    """Each format's numbers, by the name that `format=` takes: "V3.2" is "v32"."""
    return {name.lower().replace(".", ""): [*map(int, sizes)] for name, *sizes in map(str.split, lines.splitlines())}


KEY_BYTES = {name: num_bytes for name, (num_bytes,) in _formats(str(LIBRARY.key_formats())).items()}
FP4_KEY_BYTES = KEY_BYTES["fp4"]
TOKEN_FORMATS = {name: TokenFormat(*sizes) for name, sizes in _formats(str(LIBRARY.token_formats())).items()}
