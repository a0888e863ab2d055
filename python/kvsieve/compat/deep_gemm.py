"""DeepGEMM's indexer calls. Schedules are accepted and ignored, since kvsieve divides the work on the device."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import kvsieve
from kvsieve._core.arguments import as_int, check_tensors

from ._logits import as_size, check_dtype, new_logits
from ._orders import in_orders, is_dtype, is_flag, is_size, is_tensor
from ._paged import paged_logits
from ._schedule import unused_schedule

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_mqa_logits_metadata_legacy",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "get_pdl",
    "set_num_sms",
    "set_pdl",
]

Query = Tensor | tuple[Tensor, Tensor | None]


@dataclass
class _Settings:
    num_sms: int | None = None
    pdl: bool = False


_SETTINGS = _Settings()


def set_num_sms(new_num_sms: int) -> None:
    """Sets what `get_num_sms` returns. The kernels still use every SM."""
    count = as_int("set_num_sms", "new_num_sms", new_num_sms)
    if count < 1:
        raise ValueError(f"set_num_sms: new_num_sms is {count}, expected 1 or more")
    _SETTINGS.num_sms = count


def get_num_sms() -> int:
    """What was last set; or else the current GPU's number of SMs, or without a GPU PyTorch's number of threads."""
    if _SETTINGS.num_sms is not None:
        return _SETTINGS.num_sms
    if not torch.cuda.is_available():
        return torch.get_num_threads()
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_pdl(new_enable_pdl: bool) -> None:
    """Sets what `get_pdl` returns. kvsieve itself decides on dependent launches."""
    _SETTINGS.pdl = bool(new_enable_pdl)


def get_pdl() -> bool:
    return _SETTINGS.pdl


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Returns int32 [num_sms + 1, 2], which is never written or read. DeepGEMM's own kernels refuse it."""
    call = "get_paged_mqa_logits_metadata"
    check_tensors(call, ("context_lens",), (context_lens,))
    return unused_schedule(context_lens, as_size(call, "num_sms", num_sms) + 1, 2)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """The same for the flat calls, of a fixed size."""
    check_tensors("get_mqa_logits_metadata", ("cu_seq_len_k_start",), (cu_seq_len_k_start,))
    return unused_schedule(cu_seq_len_k_start, 2)


@in_orders({"clean_logits": is_flag, "indices": is_tensor})
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *,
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


@in_orders(
    {"indices": is_tensor},  # sgl-deep-gemm
    {"logits_dtype": is_dtype, "indices": is_tensor},  # vLLM's fork
    {"clean_logits": is_flag, "logits_dtype": is_dtype, "indices": is_tensor},  # older; SGLang still calls it
)
def fp8_fp4_paged_mqa_logits(
    q: Query,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *,
    clean_logits: bool | None = None,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` for either format.

    Args:
        q: float8 [B, next_n, H, 128], bare or paired with None; or for FP4 (int8 [B, next_n, H, 64], int32
            [B, next_n, H]).
        kv_cache: uint8 [pages, page_size, 1, 132], or for FP4 [pages, page_size, 1, 68].
        clean_logits: False by default.
        logits_dtype: float32, or bfloat16 to have the float32 scores rounded. It is bfloat16 by default where the
            weights are, unless `clean_logits` is given.
    """
    call = "fp8_fp4_paged_mqa_logits"
    values, scales = _queries(call, q)
    dtype = _logits_dtype(call, logits_dtype, weights, is_older_form=clean_logits is not None)
    width = as_size(call, "max_context_len", max_context_len)
    return paged_logits(
        call, values, kv_cache, weights, context_lens, block_table, width,
        q_scales=scales, clean=bool(clean_logits), dtype=dtype,
    )  # fmt: skip


@in_orders({"clean_logits": is_flag, "max_seqlen_k": is_size})
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *,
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


@in_orders(
    {"max_seqlen_k": is_size, "schedule_meta": is_tensor},  # sgl-deep-gemm
    {"max_seqlen_k": is_size, "logits_dtype": is_dtype, "schedule_meta": is_tensor},  # vLLM's fork
    # Older; SGLang still calls it.
    {"clean_logits": is_flag, "max_seqlen_k": is_size, "logits_dtype": is_dtype, "schedule_meta": is_tensor},
)
def fp8_fp4_mqa_logits(
    q: Query,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *,
    clean_logits: bool | None = None,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """`fp8_mqa_logits` for either format.

    Args:
        q: float8 [T, H, 128], bare or paired with None; or for FP4 (int8 [T, H, 64], int32 [T, H]).
        kv: (float8 [N, 128], float32 [N]), or for FP4 (int8 [N, 64], int32 [N]).
        clean_logits: True by default.
        logits_dtype: float32, or bfloat16 to have the float32 scores rounded. It is bfloat16 by default where the
            weights are, unless `clean_logits` is given or `max_seqlen_k` is 0.
        schedule_meta: ignored.
    """
    call = "fp8_fp4_mqa_logits"
    values, scales = _queries(call, q)
    width = as_size(call, "max_seqlen_k", max_seqlen_k)
    dtype = _logits_dtype(call, logits_dtype, weights, is_older_form=clean_logits is not None or width == 0)
    clean = clean_logits is None or clean_logits
    return _flat_logits(call, values, scales, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean, width, dtype)


# The names under which SGLang calls the older form for bfloat16 scores.
fp8_fp4_mqa_logits_legacy = fp8_fp4_mqa_logits
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata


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


def _queries(call: str, q: Query) -> tuple[Tensor, Tensor | None]:
    if isinstance(q, Tensor):
        return q, None
    _check_pair(call, "q", q)
    values, scales = q
    if scales is not None and isinstance(values, Tensor) and values.is_floating_point():
        # Its cache has the width of the FP8 one, with other scales.
        raise ValueError(f"{call}: q is {values.dtype} with scales, expected None for them: MXFP8 is not supported")
    return values, scales


def _logits_dtype(call: str, given: torch.dtype | None, weights: Tensor, is_older_form: bool) -> torch.dtype:
    """sgl-deep-gemm's current form names no dtype, and returns that of the weights."""
    if given is not None:
        check_dtype(call, "logits_dtype", given, (torch.float32, torch.bfloat16))
        return given
    check_tensors(call, ("weights",), (weights,))
    return torch.bfloat16 if weights.dtype == torch.bfloat16 and not is_older_form else torch.float32


def _check_pair(call: str, name: str, pair: object) -> None:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{call}: {name} has type {type(pair).__name__}, expected the pair (values, scales)")
