"""SGLang's wrappers of FlashMLA. They differ from its own calls in their schedule, defaults and base for logs."""

from torch import Tensor

from kvsieve._core.arguments import check_tensors

from .. import flash_mla
from ..flash_mla import FlashMLASchedMeta

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[FlashMLASchedMeta, None] | tuple[Tensor, Tensor]:
    """Returns the arguments `tile_scheduler_metadata` and `num_splits`, as tensors if it is given lengths."""
    if cache_seqlens is None:
        return flash_mla.get_mla_metadata()
    return flash_mla.get_mla_decoding_metadata(cache_seqlens, num_q_tokens_per_head_k or 1, num_heads_k or 1)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """FlashMLA's call, on the legacy formats by default. With a schedule in tensors, 528 bytes are not V4.1's."""
    check_tensors("flash_mla_with_kvcache", ("k_cache",), (k_cache,))
    if kv_format is None and isinstance(tile_scheduler_metadata, Tensor) and k_cache.shape[-1:] == (528,):
        kv_format = "V32_NO_ROPE"
    return flash_mla.flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale, causal,
        descale_q=descale_q, descale_k=descale_k, is_fp8_kvcache=is_fp8_kvcache, indices=indices, attn_sink=attn_sink,
        extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache, topk_length=topk_length,
        extra_topk_length=extra_topk_length, kv_format=kv_format, use_legacy=use_legacy,
        heads_per_group=heads_per_group,
    )  # fmt: skip


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """FlashMLA's call, with the largest logits and the log-sum-exp in base 2; or without `use_legacy` in base e."""
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, return_log2_lse=True if use_legacy else None
    )
    assert max_logits is not None and lse is not None
    return out, max_logits, lse
