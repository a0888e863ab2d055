"""kvsieve picks the keys that a sparse-attention model will read: the exact top k of each row, in one call."""

from kvsieve import reference
from kvsieve._cache import new_cache, store_keys
from kvsieve._indexer import index_scores, index_topk, new_workspace
from kvsieve._info import BuildInfo, backend, build_info
from kvsieve._library import VERSION

__version__ = VERSION

__all__ = [
    "BuildInfo",
    "backend",
    "build_info",
    "index_scores",
    "index_topk",
    "new_cache",
    "new_workspace",
    "reference",
    "store_keys",
]
