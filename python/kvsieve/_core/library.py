"""Loads the compiled library."""

import importlib
from typing import NamedTuple

try:
    LIBRARY = importlib.import_module("kvsieve.libkvsieve_ffi")
except ModuleNotFoundError:
    raise ImportError(
        "kvsieve's compiled library libkvsieve_ffi.so is missing: build it with `pip install .`"
    ) from None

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
    """Each format's numbers, by the name that `format=` takes."""
    return {name: [*map(int, sizes)] for name, *sizes in map(str.split, lines.splitlines())}


KEY_BYTES = {name: num_bytes for name, (num_bytes,) in _formats(str(LIBRARY.key_formats())).items()}
FP4_KEY_BYTES = KEY_BYTES["fp4"]
TOKEN_FORMATS = {name: TokenFormat(*sizes) for name, sizes in _formats(str(LIBRARY.token_formats())).items()}
