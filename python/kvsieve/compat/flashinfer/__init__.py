"""FlashInfer's calls under one import, from a module for each job."""

from .selection import TopKTieBreak, top_k, top_k_page_table_transform, top_k_ragged_transform

__all__ = ["TopKTieBreak", "top_k", "top_k_page_table_transform", "top_k_ragged_transform"]
