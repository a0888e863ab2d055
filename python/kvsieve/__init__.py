"""kvsieve picks the keys that a sparse-attention model will read, exactly and in one call, and attends."""

from typing import TYPE_CHECKING

from kvsieve import distributed, reference
from kvsieve._calls.attention import merge_states, mla_attention, sparse_mla_attention
from kvsieve._calls.cache import gather_keys, gather_mla_tokens, new_cache, new_mla_cache, store_keys, store_mla_tokens
from kvsieve._calls.compressed_attention import prepare_latents, rotate_heads, window_slots
from kvsieve._calls.gqa import block_sparse_attention, sparse_attention
from kvsieve._calls.indexer import (
    find_prefix_groups,
    index_scores,
    index_scores_flat,
    index_topk,
    index_topk_blocks,
    index_topk_flat,
    index_topk_pooled,
)
from kvsieve._calls.info import BuildInfo, backend, build_info, check_errors
from kvsieve._calls.prepare import (
    Compressor,
    Norm,
    PreparedQueries,
    Rotation,
    prepare_keys,
    prepare_mla,
    prepare_queries,
    prepare_step,
)
from kvsieve._calls.rope import rope_table
from kvsieve._calls.route import Card, Launch, route, sm_budget
from kvsieve._calls.swap import SwapState, copy_mla_tokens, new_swap_state, remap_slots, reset_swap_state, swap_in
from kvsieve._calls.topk import minimax_decode_topk, minimax_decode_topk_page_table, topk
from kvsieve._core.lazy import lazy_submodules
from kvsieve._core.library import VERSION
from kvsieve._core.workspace import new_workspace

__version__ = VERSION

__all__ = [
    "BuildInfo",
    "Card",
    "Compressor",
    "Launch",
    "Norm",
    "PreparedQueries",
    "Rotation",
    "SwapState",
    "backend",
    "block_sparse_attention",
    "build_info",
    "check_errors",
    "copy_mla_tokens",
    "distributed",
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
    "new_swap_state",
    "new_workspace",
    "prepare_keys",
    "prepare_latents",
    "prepare_mla",
    "prepare_queries",
    "prepare_step",
    "reference",
    "remap_slots",
    "reset_swap_state",
    "rope_table",
    "rotate_heads",
    "route",
    "sm_budget",
    "sparse_attention",
    "sparse_mla_attention",
    "store_keys",
    "store_mla_tokens",
    "swap_in",
    "topk",
    "window_slots",
]

if TYPE_CHECKING:
    from kvsieve import compat as compat
    from kvsieve import integrations as integrations
    from kvsieve import nn as nn
else:
    __getattr__ = lazy_submodules(__name__)
