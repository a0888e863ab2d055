"""FlashMLA's dense decode call. `mla_attention` needs no schedule, so the metadata holds nothing."""

import math

import torch
from torch import Tensor

import kvsieve
from kvsieve._arguments import check_tensors

from ._latent import LATENT_DIM, ROPE_DIM, refuse

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_KEY_DIM = LATENT_DIM + ROPE_DIM


class FlashMLASchedMeta:
    """Stands for FlashMLA's schedule. One serves any batch."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Returns the arguments `tile_scheduler_metadata` and `num_splits`."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output [B, S, H, 512] and the log-sum-exp, float32 [B, H, S] in base e and +inf for an empty row.

    Args:
        q: [B, S, H, 576], bfloat16 or float16.
        k_cache: [pages, page_size, 1, 576]. A key's first 512 values are also its value vector.
        block_table, cache_seqlens: [B, P] and [B].
        softmax_scale: By default 576 ** -0.5.
        causal: Row j of a request sees its first `cache_seqlens[b] - S + 1 + j` keys.
    """
    call = "flash_mla_with_kvcache"
    refuse(
        call, "only dense attention is supported",
        indices=indices, attn_sink=attn_sink, extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache, topk_length=topk_length, extra_topk_length=extra_topk_length,
    )  # fmt: skip
    if is_fp8_kvcache:
        raise ValueError(f"{call}: is_fp8_kvcache is True, expected False: FP8 caches are not supported")
    if head_dim_v != LATENT_DIM:
        raise ValueError(f"{call}: head_dim_v is {head_dim_v}, expected {LATENT_DIM}")
    check_tensors(call, ("q", "k_cache", "block_table", "cache_seqlens"), (q, k_cache, block_table, cache_seqlens))
    if q.ndim != 4 or q.shape[1] == 0 or q.shape[3] != _KEY_DIM:
        raise ValueError(f"{call}: q has shape {list(q.shape)}, expected [B, S, H, {_KEY_DIM}] with S of 1 or more")
    if k_cache.shape[2:] != (1, _KEY_DIM):
        raise ValueError(f"{call}: k_cache has shape {list(k_cache.shape)}, expected [pages, page_size, 1, {_KEY_DIM}]")

    num_requests, rows_each, num_heads, _ = q.shape
    q_indptr = None
    if rows_each > 1:
        q_indptr = torch.arange(0, (num_requests + 1) * rows_each, rows_each, dtype=torch.int32, device=q.device)
    q_nope, q_pe = q.flatten(0, 1).split_with_sizes((LATENT_DIM, ROPE_DIM), 2)
    ckv, kpe = k_cache.squeeze(2).split_with_sizes((LATENT_DIM, ROPE_DIM), 2)
    out, lse = kvsieve.mla_attention(
        q_nope, q_pe, ckv, kpe, q_indptr, None, block_table, _KEY_DIM**-0.5 if softmax_scale is None else softmax_scale,
        kv_lens=cache_seqlens, causal=bool(causal), batch_invariant=bool(enable_batch_invariant), natural_lse=True,
    )  # fmt: skip

    # One kernel both puts the heads first and turns an empty row's -inf into +inf.
    by_head = lse.new_empty(num_requests, num_heads, rows_each)
    torch.nan_to_num(lse.view(num_requests, rows_each, num_heads).mT, math.nan, math.inf, math.inf, out=by_head)
    return out.view(num_requests, rows_each, num_heads, LATENT_DIM), by_head
