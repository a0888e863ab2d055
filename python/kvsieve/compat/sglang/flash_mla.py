"""SGLang's wrappers of FlashMLA. They differ from FlashMLA's own calls in their schedule and in their base for logs."""

from torch import Tensor

from .. import flash_mla
from ..flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache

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
