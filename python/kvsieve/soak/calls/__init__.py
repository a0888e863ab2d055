"""A recipe for each public call. Importing a module here registers its recipes."""

from . import attention, caches, compressed_attention, distributed, gqa, indexer, prepare, prepare_mla, selection, swap  # noqa: F401
from .registry import RECIPES

__all__ = ["RECIPES"]
