"""The compiled calls of attention, as plain functions and as ops."""

import functools
from collections.abc import Callable

from torch import Tensor, get_num_threads

from kvsieve._library import (
    LIBRARY,
)
from kvsieve._ops import NO_SCRATCH, Scratch, new_scratch, op

_mla_attention = LIBRARY.mla_attention
_sparse_mla_attention = LIBRARY.sparse_mla_attention
_merge_states = LIBRARY.merge_states
attention_bytes: Callable[[int], int] = functools.cache(lambda device: LIBRARY.attention_workspace_bytes(device))


def _attention_scratch(q: Tensor, workspace: Tensor | None) -> Scratch:
    return new_scratch(q, attention_bytes(q.get_device())) if workspace is None and q.is_cuda else NO_SCRATCH


@op(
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


@op(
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


@op("(Tensor v, Tensor s, bool natural_lse, Tensor(a!) out, Tensor(b!) lse) -> ()")
def merge_states(*arguments: Tensor | bool) -> None:
    _merge_states(*arguments, get_num_threads())
