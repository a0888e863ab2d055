"""DeepGEMM's indexer calls. Schedules are accepted and ignored, since kvsieve divides the work on the device."""

from functools import partial

import torch
from torch import Tensor

import kvsieve
from kvsieve._arguments import check_tensors

from ._logits import as_size, check_dtype, new_logits
from ._paged import paged_logits

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_LOGITS_DTYPES = (torch.float32, torch.bfloat16)


def get_num_sms() -> int:
    """The current GPU's number of SMs, or without a GPU PyTorch's number of threads."""
    if not torch.cuda.is_available():
        return torch.get_num_threads()
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Returns int32 [num_sms + 1, 2], which is never written or read. It is no schedule for DeepGEMM's own kernels."""
    call = "get_paged_mqa_logits_metadata"
    check_tensors(call, ("context_lens",), (context_lens,))
    return context_lens.new_empty(as_size(call, "num_sms", num_sms) + 1, 2, dtype=torch.int32)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Scores the keys of a paged cache.

    Args:
        q: float8 [B, next_n, H, 128].
        kv_cache: uint8 [pages, page_size, 1, 132].
        weights: [B * next_n, H].
        context_lens: [B, next_n], each row's length; or [B], the last row's, with one key fewer for each row before.
        block_table: [B, P].
        clean_logits: whether keys that a row does not see get -inf. Otherwise their scores are undefined.
        indices: each row's request, a scheduling hint that is ignored.

    Returns:
        float32 [B * next_n, max_context_len].
    """
    call = "fp8_paged_mqa_logits"
    width = as_size(call, "max_context_len", max_context_len)
    return paged_logits(call, q, kv_cache, weights, context_lens, block_table, width, clean=clean_logits)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` for either format.

    Args:
        q: (float8 [B, next_n, H, 128], None), or for FP4 (int8 [B, next_n, H, 64], int32 [B, next_n, H]).
        kv_cache: uint8 [pages, page_size, 1, 132], or for FP4 [pages, page_size, 1, 68].
        logits_dtype: float32, or bfloat16 to have the float32 scores rounded.
    """
    call = "fp8_fp4_paged_mqa_logits"
    _check_pair(call, "q", q)
    check_dtype(call, "logits_dtype", logits_dtype, _LOGITS_DTYPES)
    width = as_size(call, "max_context_len", max_context_len)
    return paged_logits(
        call, q[0], kv_cache, weights, context_lens, block_table, width,
        q_scales=q[1], clean=clean_logits, dtype=logits_dtype,
    )  # fmt: skip


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Scores flat keys, of which row t sees cu_seq_len_k_start[t] .. cu_seq_len_k_end[t].

    Args:
        q: float8 [T, H, 128].
        kv: (float8 [N, 128], float32 [N]).
        weights: [T, H].
        clean_logits: whether keys that a row does not see get -inf. Otherwise their scores are undefined.

    Returns:
        float32 [T, N] with each key in its own column; or, if max_seqlen_k is above 0, [T, max_seqlen_k] with column 0
        at the row's start.
    """
    return _flat_logits(
        "fp8_mqa_logits", q, None, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end,
        clean_logits, max_seqlen_k, torch.float32,
    )  # fmt: skip


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`fp8_mqa_logits` for either format.

    Args:
        q: (float8 [T, H, 128], None), or for FP4 (int8 [T, H, 64], int32 [T, H]).
        kv: (float8 [N, 128], float32 [N]), or for FP4 (int8 [N, 64], int32 [N]).
        logits_dtype: float32, or bfloat16 to have the float32 scores rounded.
    """
    call = "fp8_fp4_mqa_logits"
    _check_pair(call, "q", q)
    check_dtype(call, "logits_dtype", logits_dtype, _LOGITS_DTYPES)
    return _flat_logits(
        call, q[0], q[1], kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k, logits_dtype
    )


def _flat_logits(
    call: str,
    q: Tensor,
    q_scales: Tensor | None,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean: bool,
    max_seqlen_k: int,
    dtype: torch.dtype,
) -> Tensor:
    _check_pair(call, "kv", kv)
    keys, scales = kv
    check_tensors(call, ("q", "kv's keys"), (q, keys))
    if q.ndim != 3:
        raise ValueError(f"{call}: q has shape {list(q.shape)}, expected [T, H, D]")
    if keys.ndim != 2:
        raise ValueError(f"{call}: kv's keys have shape {list(keys.shape)}, expected [N, D]")
    max_seq_len = as_size(call, "max_seqlen_k", max_seqlen_k) or None
    queries = q if q_scales is None else (q, q_scales)
    score = partial(
        kvsieve.index_scores_flat, queries, keys, scales, weights, starts, ends, clean=clean, max_seq_len=max_seq_len
    )
    return new_logits(score, q, max_seq_len or keys.shape[0], dtype)


def _check_pair(call: str, name: str, pair: object) -> None:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{call}: {name} has type {type(pair).__name__}, expected the pair (values, scales)")
