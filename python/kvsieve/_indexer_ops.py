"""The compiled calls of the indexer, as plain functions and as ops."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, get_num_threads

from kvsieve._arguments import device_index
from kvsieve._attention_ops import attention_bytes
from kvsieve._library import (
    LIBRARY,
    MAX_K,
)
from kvsieve._ops import NO_SCRATCH, Scratch, new_scratch, op

_INDEXER_INPUTS = (
    "Tensor q, Tensor cache, Tensor weights, Tensor seq_lens, Tensor block_table, Tensor? q_indptr, "
    "Tensor? table_rows, SymInt? max_seq_len"
)
_FORMAT = "Tensor? q_scales=None, bool preshuffled=False"
_FLAT_INPUTS = (
    "Tensor q, Tensor keys, Tensor scales, Tensor weights, Tensor starts, Tensor ends, SymInt? max_seq_len, "
    "Tensor? q_scales"
)

_index_topk = LIBRARY.index_topk
_find_prefix_groups = LIBRARY.find_prefix_groups
_index_scores = LIBRARY.index_scores
_index_topk_flat = LIBRARY.index_topk_flat
_index_scores_flat = LIBRARY.index_scores_flat
_workspace_bytes: Callable[[int, int, bool], int] = functools.cache(lambda *key: LIBRARY.workspace_bytes(*key))


def _indexer_scratch(q: Tensor, workspace: Tensor | None, k: int, is_decode: bool) -> Scratch:
    is_needed = workspace is None and q.is_cuda and 0 < k <= MAX_K  # the call itself names a bad k
    return new_scratch(q, _workspace_bytes(q.get_device(), k, is_decode)) if is_needed else NO_SCRATCH


@op(
    f"({_INDEXER_INPUTS}, SymInt k, Tensor(a!) out, Tensor(b!)? out_positions, Tensor(c!)? out_scores, "
    f"Tensor(d!)? workspace, {_FORMAT}, Tensor? prefix_groups=None) -> ()"
)
def index_topk(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    q_indptr: Tensor | None,
    table_rows: Tensor | None,
    max_seq_len: int | None,
    k: int,
    out: Tensor,
    out_positions: Tensor | None,
    out_scores: Tensor | None,
    workspace: Tensor | None,
    q_scales: Tensor | None = None,
    preshuffled: bool = False,
    prefix_groups: Tensor | None = None,
) -> None:
    _owner, address, size = _indexer_scratch(q, workspace, k, q_indptr is None and prefix_groups is None)
    _index_topk(
        q, cache, weights, seq_lens, block_table, q_indptr, table_rows, max_seq_len, q_scales, preshuffled,
        prefix_groups, k, out, out_positions, out_scores, workspace, get_num_threads(), address, size,
    )  # fmt: skip


@op("(Tensor seq_lens, Tensor block_table, SymInt page_size, Tensor? table_rows, Tensor(a!) out) -> ()")
def find_prefix_groups(*arguments: Tensor | int | None) -> None:
    _find_prefix_groups(*arguments, get_num_threads())


@op(f"({_INDEXER_INPUTS}, bool clean, Tensor(a!) out, Tensor? workspace, {_FORMAT}) -> ()")
def index_scores(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    q_indptr: Tensor | None,
    table_rows: Tensor | None,
    max_seq_len: int | None,
    clean: bool,
    out: Tensor,
    workspace: Tensor | None,
    q_scales: Tensor | None = None,
    preshuffled: bool = False,
) -> None:
    _index_scores(
        q, cache, weights, seq_lens, block_table, q_indptr, table_rows, max_seq_len, q_scales, preshuffled,
        clean, out, workspace, get_num_threads(),
    )  # fmt: skip


@op(f"({_FLAT_INPUTS}, Tensor? offsets, SymInt k, Tensor(a!) out, Tensor(b!)? out_scores, Tensor(c!)? workspace) -> ()")
def index_topk_flat(
    q: Tensor,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    max_seq_len: int | None,
    q_scales: Tensor | None,
    offsets: Tensor | None,
    k: int,
    out: Tensor,
    out_scores: Tensor | None,
    workspace: Tensor | None,
) -> None:
    _owner, address, size = _indexer_scratch(q, workspace, k, False)
    _index_topk_flat(
        q, keys, scales, weights, starts, ends, max_seq_len, q_scales, offsets,
        k, out, out_scores, workspace, get_num_threads(), address, size,
    )  # fmt: skip


@op(f"({_FLAT_INPUTS}, bool clean, Tensor(a!) out, Tensor? workspace) -> ()")
def index_scores_flat(*arguments: Tensor | int | None) -> None:
    _index_scores_flat(*arguments, get_num_threads())


def _empty_workspace(device: torch.device) -> Tensor:
    index = device_index(device)
    size = max(_workspace_bytes(index, MAX_K, False), attention_bytes(index))
    return torch.empty(size, dtype=torch.uint8, device=device)


@op("(Device device) -> Tensor", fake=_empty_workspace)
def new_workspace(device: torch.device) -> Tensor:
    return _empty_workspace(device).zero_()


def check_picks(
    rows: Tensor,
    q_indptr: Tensor | None,
    prefix_groups: Tensor | None,
    k: int,
    out: Tensor,
    out_positions: Tensor | None,
    workspace: Tensor | None,
) -> None:
    """Raises what `index_topk` would for these arguments, on a batch with the rows and the device of `rows`."""
    LIBRARY.check_picks(
        rows, q_indptr, prefix_groups, k, out, out_positions, workspace, get_num_threads(), workspace is not None
    )
