"""The calls of kvsieve in plain float64 PyTorch, on any device.

This is the definition that the kernels are tested against, so it shares no code with them. It checks no arguments and
reads lengths on the host.
"""

from kvsieve.reference._attention import merge_states, mla_attention, sparse_mla_attention
from kvsieve.reference._blocks import index_topk_blocks
from kvsieve.reference._cache import gather_keys, new_cache, store_keys
from kvsieve.reference._compressed_attention import prepare_latents, rotate_heads, window_slots
from kvsieve.reference._compressor import compress
from kvsieve.reference._gqa import block_sparse_attention, sparse_attention
from kvsieve.reference._indexer import index_scores, index_scores_flat, index_topk, index_topk_flat
from kvsieve.reference._mla_cache import gather_mla_tokens, new_mla_cache, store_mla_tokens
from kvsieve.reference._pools import index_topk_pooled
from kvsieve.reference._prefix import find_prefix_groups
from kvsieve.reference._prepare import normalise, prepare_keys, prepare_queries, prepare_step, rotate
from kvsieve.reference._prepare_mla import prepare_mla
from kvsieve.reference._selection import minimax_decode_topk, minimax_decode_topk_page_table, topk
from kvsieve.reference._swap import copy_mla_tokens, remap_slots, reset_swap_state, swap_in

__all__ = [
    "block_sparse_attention",
    "compress",
    "copy_mla_tokens",
    "find_prefix_groups",
    "gather_keys",
    "gather_mla_tokens",
    "index_scores",
    "index_scores_flat",
    "index_topk",
    "index_topk_blocks",
    "index_topk_flat",
    "index_topk_pooled",
    "merge_states",
    "minimax_decode_topk",
    "minimax_decode_topk_page_table",
    "mla_attention",
    "new_cache",
    "new_mla_cache",
    "normalise",
    "prepare_keys",
    "prepare_latents",
    "prepare_mla",
    "prepare_queries",
    "prepare_step",
    "remap_slots",
    "reset_swap_state",
    "rotate",
    "rotate_heads",
    "sparse_attention",
    "sparse_mla_attention",
    "store_keys",
    "store_mla_tokens",
    "swap_in",
    "topk",
    "window_slots",
]
