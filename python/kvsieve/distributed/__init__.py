"""Picks and sparse attention over keys that are spread over the ranks of a `torch.distributed` group."""

from kvsieve.distributed._attention import sparse_mla_attention
from kvsieve.distributed._indexer import index_topk, local_lengths
from kvsieve.distributed._merge import Picks, merge_candidates
from kvsieve.distributed._ranks import RankError

__all__ = ["Picks", "RankError", "index_topk", "local_lengths", "merge_candidates", "sparse_mla_attention"]
