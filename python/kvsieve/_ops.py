"""The compiled calls, each as a plain function and as the PyTorch op `torch.ops.kvsieve.<name>`.

Ops that compute write to tensors that they are given and return nothing; the public calls allocate.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, get_num_threads

from kvsieve._arguments import check_tensors, device_index
from kvsieve._library import (
    FP4_KEY_BYTES,
    FP8_KEY_BYTES,
    LIBRARY,
    MAX_K,
    V4_TOKEN_BYTES,
    V4_VALUE_BYTES,
    V32_TOKEN_BYTES,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPS = torch.library.Library("kvsieve", "DEF")
_INDEXER_INPUTS = (
    "Tensor q, Tensor cache, Tensor weights, Tensor seq_lens, Tensor block_table, Tensor? q_indptr, "
    "Tensor? table_rows, SymInt? max_seq_len"
)
_FORMAT = "Tensor? q_scales=None, bool preshuffled=False"
_FLAT_INPUTS = (
    "Tensor q, Tensor keys, Tensor scales, Tensor weights, Tensor starts, Tensor ends, SymInt? max_seq_len, "
    "Tensor? q_scales"
)
_MINIMAX_INPUTS = "Tensor score, Tensor seq_lens, SymInt block_size"

_index_topk = LIBRARY.index_topk
_find_prefix_groups = LIBRARY.find_prefix_groups
_index_scores = LIBRARY.index_scores
_index_topk_flat = LIBRARY.index_topk_flat
_index_scores_flat = LIBRARY.index_scores_flat
_topk = LIBRARY.topk
_minimax_decode_topk = LIBRARY.minimax_decode_topk
_minimax_decode_topk_page_table = LIBRARY.minimax_decode_topk_page_table
_mla_attention = LIBRARY.mla_attention
_sparse_mla_attention = LIBRARY.sparse_mla_attention
_store_mla_tokens = LIBRARY.store_mla_tokens
_merge_states = LIBRARY.merge_states
_gather_keys = LIBRARY.gather_keys
_store_keys = LIBRARY.store_keys
_workspace_bytes: Callable[[int, int, bool], int] = functools.cache(lambda *key: LIBRARY.workspace_bytes(*key))
_attention_bytes: Callable[[int], int] = functools.cache(lambda device: LIBRARY.attention_workspace_bytes(device))


def _op(schema: str, fake: Callable[..., Any] = lambda *arguments: None) -> Callable[[_Function], _Function]:
    """Registers a function as the op of its name, and leaves it as it is for direct calls."""

    def register(function: _Function) -> _Function:
        _OPS.define(function.__name__ + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _OPS.impl(function.__name__, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kvsieve::{function.__name__}", fake, lib=_OPS)
        return function

    return register


# Fresh scratch memory: its owner, which must outlive the call, its address and its bytes.
_Scratch = tuple[object, int, int]
_NO_SCRATCH: _Scratch = (None, 0, 0)


def _new_scratch(like: Tensor, size: int) -> _Scratch:
    """The allocator hands it on only to later work on the same stream. Bare storage takes half a tensor's time."""
    storage = torch.UntypedStorage(size, device=like.device)
    return storage, storage.data_ptr(), size


def _indexer_scratch(q: Tensor, workspace: Tensor | None, k: int, is_decode: bool) -> _Scratch:
    is_needed = workspace is None and q.is_cuda and 0 < k <= MAX_K  # the call itself names a bad k
    return _new_scratch(q, _workspace_bytes(q.get_device(), k, is_decode)) if is_needed else _NO_SCRATCH


def _attention_scratch(q: Tensor, workspace: Tensor | None) -> _Scratch:
    return _new_scratch(q, _attention_bytes(q.get_device())) if workspace is None and q.is_cuda else _NO_SCRATCH


@_op(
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


@_op("(Tensor seq_lens, Tensor block_table, SymInt page_size, Tensor? table_rows, Tensor(a!) out) -> ()")
def find_prefix_groups(*arguments: Tensor | int | None) -> None:
    _find_prefix_groups(*arguments, get_num_threads())


@_op(f"({_INDEXER_INPUTS}, bool clean, Tensor(a!) out, Tensor? workspace, {_FORMAT}) -> ()")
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


@_op(
    f"({_FLAT_INPUTS}, Tensor? offsets, SymInt k, Tensor(a!) out, Tensor(b!)? out_scores, Tensor(c!)? workspace) -> ()"
)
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


@_op(f"({_FLAT_INPUTS}, bool clean, Tensor(a!) out, Tensor? workspace) -> ()")
def index_scores_flat(*arguments: Tensor | int | None) -> None:
    _index_scores_flat(*arguments, get_num_threads())


@functools.lru_cache(maxsize=4096)
def _selection_scratch_bytes(device: int, shape: tuple[int, ...], k: int) -> int:
    if not shape:
        return 0
    try:
        return int(LIBRARY.topk_workspace_bytes(device, math.prod(shape[:-1]), shape[-1], k))
    except ValueError:
        return 0  # the call itself names the bad argument


def _selection_scratch(scores: Tensor, k: int) -> _Scratch:
    size = _selection_scratch_bytes(scores.get_device(), scores.shape, k) if scores.is_cuda else 0
    return _new_scratch(scores, size) if size else _NO_SCRATCH


@_op(
    "(Tensor scores, Tensor? lengths, Tensor? starts, Tensor? block_table, SymInt page_size, Tensor? table_rows, "
    "Tensor? table_starts, Tensor? offsets, bool fill, SymInt k, Tensor(a!) out, Tensor(b!)? out_positions, "
    "Tensor(c!)? workspace) -> ()"
)
def topk(
    scores: Tensor,
    lengths: Tensor | None,
    starts: Tensor | None,
    block_table: Tensor | None,
    page_size: int,
    table_rows: Tensor | None,
    table_starts: Tensor | None,
    offsets: Tensor | None,
    fill: bool,
    k: int,
    out: Tensor,
    out_positions: Tensor | None,
    workspace: Tensor | None,
) -> None:
    _owner, address, size = _selection_scratch(scores, k) if workspace is None else _NO_SCRATCH
    _topk(
        scores, lengths, starts, block_table, page_size, table_rows, table_starts, offsets, fill,
        k, out, out_positions, workspace, get_num_threads(), address, size,
    )  # fmt: skip


def _with_adjacent_blocks(score: Tensor) -> Tensor:
    """SGLang's MiniMax calls take any strides."""
    return score if score.is_contiguous() or score.stride(-1) == 1 else score.contiguous()


@_op(f"({_MINIMAX_INPUTS}, SymInt topk, Tensor(a!) out) -> ()")
def minimax_decode_topk(score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor) -> None:
    _owner, address, size = _selection_scratch(score, topk)
    _minimax_decode_topk(
        _with_adjacent_blocks(score), seq_lens, block_size, topk, out, None, get_num_threads(), address, size
    )


@_op(
    f"({_MINIMAX_INPUTS}, Tensor req_to_token, Tensor slot_ids, SymInt page_size, SymInt topk, "
    "Tensor(a!) page_table, Tensor(b!) key_counts) -> ()"
)
def minimax_decode_topk_page_table(
    score: Tensor,
    seq_lens: Tensor,
    block_size: int,
    req_to_token: Tensor,
    slot_ids: Tensor,
    page_size: int,
    topk: int,
    page_table: Tensor,
    key_counts: Tensor,
) -> None:
    _owner, address, size = _selection_scratch(score, topk)
    _minimax_decode_topk_page_table(
        _with_adjacent_blocks(score), seq_lens, block_size, req_to_token, slot_ids, page_size,
        topk, page_table, key_counts, None, get_num_threads(), address, size,
    )  # fmt: skip


@_op(
    "(Tensor q_nope, Tensor q_pe, Tensor ckv, Tensor kpe, Tensor? q_indptr, Tensor? kv_indptr, Tensor kv_indices, "
    "Tensor? kv_lens, Tensor? table_rows, float sm_scale, bool causal, bool batch_invariant, bool natural_lse, "
    "Tensor(a!) out, Tensor(b!) lse, Tensor(c!)? workspace) -> ()"
)
def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    kv_lens: Tensor | None,
    table_rows: Tensor | None,
    sm_scale: float,
    causal: bool,
    batch_invariant: bool,
    natural_lse: bool,
    out: Tensor,
    lse: Tensor,
    workspace: Tensor | None,
) -> None:
    _owner, address, size = _attention_scratch(q_nope, workspace)
    _mla_attention(
        q_nope, q_pe, ckv, kpe, q_indptr, kv_indptr, kv_indices, kv_lens, table_rows,
        sm_scale, causal, batch_invariant, natural_lse, out, lse, workspace, get_num_threads(), address, size,
    )  # fmt: skip


@_op(
    "(Tensor q_nope, Tensor? q_pe, Tensor ckv, Tensor? kpe, Tensor slots, Tensor? slot_counts, Tensor? extra_ckv, "
    "Tensor? extra_kpe, Tensor? extra_slots, Tensor? extra_slot_counts, Tensor? sink, float sm_scale, "
    "bool batch_invariant, bool natural_lse, Tensor(a!) out, Tensor(b!) lse, Tensor(c!)? max_logits, "
    "Tensor(d!)? workspace) -> ()"
)
def sparse_mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv: Tensor,
    kpe: Tensor | None,
    slots: Tensor,
    slot_counts: Tensor | None,
    extra_ckv: Tensor | None,
    extra_kpe: Tensor | None,
    extra_slots: Tensor | None,
    extra_slot_counts: Tensor | None,
    sink: Tensor | None,
    sm_scale: float,
    batch_invariant: bool,
    natural_lse: bool,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor | None,
    workspace: Tensor | None,
) -> None:
    _owner, address, size = _attention_scratch(q_nope, workspace)
    _sparse_mla_attention(
        q_nope, q_pe, ckv, kpe, slots, slot_counts, extra_ckv, extra_kpe, extra_slots, extra_slot_counts, sink,
        sm_scale, batch_invariant, natural_lse, out, lse, max_logits, workspace, get_num_threads(), address, size,
    )  # fmt: skip


@_op("(Tensor v, Tensor s, bool natural_lse, Tensor(a!) out, Tensor(b!) lse) -> ()")
def merge_states(*arguments: Tensor | bool) -> None:
    _merge_states(*arguments, get_num_threads())


@_op(
    "(Tensor cache, Tensor block_table, Tensor key_indptr, Tensor? table_rows, bool preshuffled, Tensor(a!) keys, "
    "Tensor(b!) scales) -> ()"
)
def gather_keys(*arguments: Tensor | bool | None) -> None:
    _gather_keys(*arguments, get_num_threads())


@_op("(Tensor(a!) cache, Tensor keys, Tensor slots, bool power_of_two_scales, bool preshuffled=False) -> ()")
def store_keys(
    cache: Tensor, keys: Tensor, slots: Tensor, power_of_two_scales: bool, preshuffled: bool = False
) -> None:
    _store_keys(cache, keys, slots, power_of_two_scales, preshuffled, get_num_threads())


def _empty_cache(num_pages: int, page_size: int, device: torch.device, fp4: bool = False) -> Tensor:
    key_bytes = FP4_KEY_BYTES if fp4 else FP8_KEY_BYTES
    return torch.empty((num_pages, page_size, 1, key_bytes), dtype=torch.uint8, device=device)


@_op("(SymInt num_pages, SymInt page_size, Device device, bool fp4=False) -> Tensor", fake=_empty_cache)
def new_cache(num_pages: int, page_size: int, device: torch.device, fp4: bool = False) -> Tensor:
    LIBRARY.check_cache_size(num_pages, page_size)
    return _empty_cache(num_pages, page_size, device, fp4).zero_()


@_op("(Tensor(a!) cache, Tensor ckv, Tensor? kpe, Tensor slots, bool power_of_two_scales) -> ()")
def store_mla_tokens(*arguments: Tensor | bool | None) -> None:
    _store_mla_tokens(*arguments, get_num_threads())


def _zeroed_mla_cache(num_pages: int, page_size: int, device: torch.device, v4: bool) -> Tensor:
    token_bytes, page_unit = (V4_TOKEN_BYTES, V4_VALUE_BYTES) if v4 else (V32_TOKEN_BYTES, 1)
    page_stride = (page_size * token_bytes + page_unit - 1) // page_unit * page_unit
    memory = torch.zeros(num_pages * page_stride, dtype=torch.uint8, device=device)
    return memory.as_strided(
        (num_pages, page_size, 1, token_bytes), (page_stride, token_bytes, token_bytes, 1)
    ).detach()


@_op("(SymInt num_pages, SymInt page_size, Device device, bool v4) -> Tensor", fake=_zeroed_mla_cache)
def new_mla_cache(num_pages: int, page_size: int, device: torch.device, v4: bool) -> Tensor:
    LIBRARY.check_mla_cache_size(num_pages, page_size)
    return _zeroed_mla_cache(num_pages, page_size, device, v4)


def _empty_workspace(device: torch.device) -> Tensor:
    index = device_index(device)
    size = max(_workspace_bytes(index, MAX_K, False), _attention_bytes(index))
    return torch.empty(size, dtype=torch.uint8, device=device)


@_op("(Device device) -> Tensor", fake=_empty_workspace)
def new_workspace(device: torch.device) -> Tensor:
    return _empty_workspace(device).zero_()


def read_pages(cache: Tensor, page_ids: Tensor) -> None:
    """Reads the pages `page_ids`, int32 [n], and computes nothing: the benchmark's floor.

    It is no op, because a compiler would drop a call that has no effect.
    """
    check_tensors("read_pages", ("cache", "page_ids"), (cache, page_ids))
    LIBRARY.read_pages(cache, page_ids, get_num_threads())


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
