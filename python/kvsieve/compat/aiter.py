"""AITER's paged scoring call, for the caches that engines write on AMD cards."""

import math

from torch import Tensor

from kvsieve._core.arguments import check_tensors

from ._logits import as_size
from ._paged import check_page_size, paged_logits

__all__ = ["deepgemm_fp8_paged_mqa_logits"]


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: Tensor | None = None,
    SplitKV: int | None = None,
    PersistentSchedule: Tensor | None = None,
) -> None:
    """Writes scores into out_logits[: B * next_n, :max_model_len]. `ChunkK` and all after it are ignored.

    Keys that a row does not see get -inf, because callers fill the matrix with it first and expect it to stay.

    Args:
        q_fp8: float8_e4m3fn or float8_e4m3fnuz [B, next_n, H, 128]. The cache holds values of the same type.
        kv_cache: [pages, KVBlockSize, 1, 132], with preshuffled pages if `Preshuffle`.
        weights: [B * next_n, H].
        out_logits: float32, at least [B * next_n, max_model_len].
        context_lens: [B], the last row's length, with one key fewer for each row before.
        kv_indices: [B, P], the block table.
    """
    call = "deepgemm_fp8_paged_mqa_logits"
    check_page_size(call, "KVBlockSize", KVBlockSize, kv_cache)
    width = as_size(call, "max_model_len", max_model_len)
    check_tensors(call, ("q_fp8", "out_logits"), (q_fp8, out_logits))
    rows = math.prod(q_fp8.shape[:-2])
    if out_logits.ndim != 2 or out_logits.shape[0] < rows or out_logits.shape[1] < width:
        raise ValueError(f"{call}: out_logits has shape {list(out_logits.shape)}, expected at least [{rows}, {width}]")
    paged_logits(
        call, q_fp8, kv_cache, weights, context_lens, kv_indices, width,
        clean=True, preshuffled=Preshuffle, out=out_logits,
    )  # fmt: skip
