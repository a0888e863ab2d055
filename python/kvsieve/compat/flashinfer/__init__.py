"""FlashInfer's calls under one import, from a module for each job."""

from . import mla, topk
from .mla import BatchMLAPagedAttentionWrapper
from .topk import TopKTieBreak, top_k, top_k_page_table_transform, top_k_ragged_transform

__all__ = [
    "BatchMLAPagedAttentionWrapper",
    "TopKTieBreak",
    "mla",
    "top_k",
    "top_k_page_table_transform",
    "top_k_ragged_transform",
    "topk",
]
