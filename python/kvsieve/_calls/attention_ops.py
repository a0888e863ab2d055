"""The declarations of attention's calls."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kvsieve._core.arguments import exceeds
from kvsieve._core.library import LATENT_DIM, LIBRARY, MAX_MERGE_DIM, MAX_QUERIES, MAX_REQUESTS
from kvsieve._core.ops import declare

attention_bytes: Callable[[int], int] = functools.cache(lambda device: LIBRARY.attention_workspace_bytes(device))


def rows_and_heads(vectors: Tensor, rank: int) -> tuple[int, int]:
    """Results are allocated before the library has checked anything. For a bad shape they are empty."""
    shape = vectors.shape
    return (shape[0], shape[-2]) if len(shape) == rank and not exceeds(shape[0] * shape[-2], MAX_QUERIES) else (0, 0)


def _new_out(q_nope: Tensor) -> Tensor:
    return q_nope.new_empty(*rows_and_heads(q_nope, 3), LATENT_DIM)


def _dense_queries(q_nope: Tensor, q_indptr: Tensor | None) -> tuple[int, int]:
    rows, heads = rows_and_heads(q_nope, 3)
    return 0 if q_indptr is None and exceeds(rows, MAX_REQUESTS) else rows, heads


def _new_lse(q_nope: Tensor) -> Tensor:
    return q_nope.new_empty(*rows_and_heads(q_nope, 3), dtype=torch.float32)


def _new_merged_out(v: Tensor) -> Tensor:
    return v.new_empty(*rows_and_heads(v, 4), v.shape[3] if v.dim() == 4 and v.shape[3] <= MAX_MERGE_DIM else 0)


def _new_merged_lse(v: Tensor) -> Tensor:
    return v.new_empty(*rows_and_heads(v, 4), dtype=torch.float32)


def _scratch_bytes(q_nope: Tensor) -> int:
    return attention_bytes(q_nope.get_device())


mla_attention = declare(
    "mla_attention",
    "Tensor q_nope, Tensor? q_pe, Tensor ckv, Tensor? kpe, Tensor? q_indptr, Tensor? kv_indptr, Tensor kv_indices, "
    "Tensor? kv_lens, Tensor? table_rows, float sm_scale, bool causal, bool batch_invariant, bool natural_lse, "
    "Tensor(a!) out, Tensor(b!) lse, Tensor(c!)? workspace",
    results={
        "out": lambda q_nope, q_indptr: q_nope.new_empty(*_dense_queries(q_nope, q_indptr), LATENT_DIM),
        "lse": lambda q_nope, q_indptr: q_nope.new_empty(*_dense_queries(q_nope, q_indptr), dtype=torch.float32),
    },
    scratch_bytes=_scratch_bytes,
)
sparse_mla_attention = declare(
    "sparse_mla_attention",
    "Tensor q_nope, Tensor? q_pe, Tensor ckv, Tensor? kpe, Tensor slots, Tensor? slot_counts, Tensor? extra_ckv, "
    "Tensor? extra_kpe, Tensor? extra_slots, Tensor? extra_slot_counts, Tensor? sink, float sm_scale, "
    "bool batch_invariant, bool natural_lse, Tensor(a!) out, Tensor(b!) lse, Tensor(c!)? max_logits, "
    "Tensor(d!)? workspace",
    results={"out": _new_out, "lse": _new_lse},
    scratch_bytes=_scratch_bytes,
)
merge_states = declare(
    "merge_states",
    "Tensor v, Tensor s, bool natural_lse, Tensor(a!) out, Tensor(b!) lse",
    results={"out": _new_merged_out, "lse": _new_merged_lse},
)
