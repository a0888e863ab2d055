"""Loads the compiled library."""

import sys
from pathlib import Path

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
FP8_KEY_BYTES: int = LIBRARY.fp8_key_bytes()
FP4_KEY_BYTES: int = LIBRARY.fp4_key_bytes()
V32_TOKEN_BYTES: int = LIBRARY.v32_token_bytes()
V4_TOKEN_BYTES: int = LIBRARY.v4_token_bytes()
V4_VALUE_BYTES: int = LIBRARY.v4_value_bytes()
