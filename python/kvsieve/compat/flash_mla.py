"""FlashMLA's dense and sparse calls of absorbed attention. There is no schedule, so the metadata holds nothing."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import kvsieve
from kvsieve._core.arguments import check_tensors

from ._latent import KEY_DIM, LATENT_DIM, ROPE_DIM, refuse
from ._orders import Order, in_orders, is_flag, is_floats, is_indices, is_name, is_tensor
from ._packed import check_kv_format, format_of
from ._schedule import unused_schedule

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

_SCHEDULE_WIDTH = 8

# Two runs of parameters, which the forks of `flash_mla_with_kvcache` put in different places.
_DESCALES: Order = {"descale_q": is_floats, "descale_k": is_floats}
_SPARSE: Order = {
    "is_fp8_kvcache": is_flag,
    "indices": is_indices,
    "attn_sink": is_floats,
    "extra_k_cache": is_tensor,
    "extra_indices_in_kvcache": is_indices,
    "topk_length": is_indices,
    "extra_topk_length": is_indices,
}


@dataclass(eq=False)
class FlashMLASchedMeta:
    """Stands for FlashMLA's schedule. No call reads or writes it, so one serves any batch."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Returns the arguments `tile_scheduler_metadata` and `num_splits`."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns them as int32 [1, 8] and [B + 1], which are never written or read. FlashMLA's own kernels refuse them."""
    check_tensors("get_mla_decoding_metadata", ("seqlens_k",), (seqlens_k,))
    return unused_schedule(seqlens_k, 1, _SCHEDULE_WIDTH), unused_schedule(seqlens_k, seqlens_k.numel() + 1)


@in_orders(
    _SPARSE | {"enable_batch_invariant": is_flag, "use_legacy": is_flag, "kv_format": is_name} | _DESCALES,
    _SPARSE | {"out": is_floats, "enable_batch_invariant": is_flag},  # vLLM's fork
    _DESCALES | _SPARSE | {"kv_format": is_name},  # SGLang's wrappers
)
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
    *,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    out: Tensor | None = None,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns the output [B, S, H, 512] and the log-sum-exp, float32 [B, H, S] in base e and +inf for an empty row.

    Attention is sparse if `indices` is given, and dense otherwise.

    Args:
        q: [B, S, H, 576], bfloat16 or float16; for sparse attention also [B, S, H, 512].
        k_cache: [pages, page_size, 1, n] with as many values as q, the first 512 of which are also the value vector.
            For sparse attention it may be a packed cache, where n is 656, 584, 528 or 288.
        block_table, cache_seqlens: [B, P] and [B]. Sparse attention ignores them.
        softmax_scale: By default q.shape[3] ** -0.5.
        causal: Row j of a request sees its first `cache_seqlens[b] - S + 1 + j` keys. Dense attention only.
        indices, topk_length: [B, S, k] slots, and [B], how many of the first count in each of a request's rows.
        attn_sink: float32 [H]. It multiplies the output by 1 / (1 + exp(attn_sink - lse)).
        extra_k_cache, extra_indices_in_kvcache, extra_topk_length: more keys, from a second cache.
        use_legacy: whether V4.1's scales follow all of a page's values, and not each token's own.
        kv_format: "V32" or "V4", or with use_legacy "V41" or "V41_FP4", which a packed cache must then be.
        descale_q, descale_k, heads_per_group: refused, as dense FP8 and packed tokens are not supported.
        out: [B, S, H, 512], to receive the output.
    """
    call = "flash_mla_with_kvcache"
    check_tensors(call, ("q", "k_cache"), (q, k_cache))
    if head_dim_v != LATENT_DIM:
        raise ValueError(f"{call}: head_dim_v is {head_dim_v}, expected {LATENT_DIM}")
    dims = (KEY_DIM,) if indices is None else (KEY_DIM, LATENT_DIM)
    if q.ndim != 4 or q.shape[1] == 0 or q.shape[3] not in dims:
        expected = f"[B, S, H, {' or '.join(map(str, dims))}] with S of 1 or more"
        raise ValueError(f"{call}: q has shape {list(q.shape)}, expected {expected}")
    refuse(call, "FP8 queries and dense FP8 caches are not supported", descale_q=descale_q, descale_k=descale_k)
    if heads_per_group != 0:
        raise ValueError(f"{call}: heads_per_group is {heads_per_group}, expected 0: packed tokens are not supported")
    if is_fp8_kvcache and (indices is None or k_cache.element_size() != 1):
        raise ValueError(f"{call}: is_fp8_kvcache is True, expected False without both indices and an FP8 k_cache")

    num_requests, rows_each, num_heads, dim = q.shape
    queries = _split(q.flatten(0, 1))
    sm_scale = dim**-0.5 if softmax_scale is None else softmax_scale
    out_rows = None if out is None else _rows_of_out(call, out, q)
    if indices is None:
        refuse(
            call, "it needs indices",
            attn_sink=attn_sink, topk_length=topk_length, extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache, extra_topk_length=extra_topk_length, kv_format=kv_format,
        )  # fmt: skip
        check_tensors(call, ("block_table", "cache_seqlens"), (block_table, cache_seqlens))
        q_indptr = None
        if rows_each > 1:
            q_indptr = torch.arange(0, (num_requests + 1) * rows_each, rows_each, dtype=torch.int32, device=q.device)
        (q_nope, q_pe), (ckv, kpe) = queries, _keys(call, "k_cache", k_cache, dim, may_be_packed=False)
        assert q_pe is not None and kpe is not None and block_table is not None
        out_rows, lse = kvsieve.mla_attention(
            q_nope, q_pe, ckv, kpe, q_indptr, None, block_table, sm_scale,
            kv_lens=cache_seqlens, causal=bool(causal), batch_invariant=bool(enable_batch_invariant), natural_lse=True,
            out=out_rows,
        )  # fmt: skip
    else:
        if causal:
            raise ValueError(f"{call}: causal is True, expected False: indices alone say what a row sees")
        if kv_format is not None:
            check_kv_format(call, kv_format, k_cache, use_legacy)
        extra = (None, None) if extra_k_cache is None else _keys(call, "extra_k_cache", extra_k_cache, dim)
        extra_slots = extra_indices_in_kvcache
        out_rows, lse = kvsieve.sparse_mla_attention(
            *queries, *_keys(call, "k_cache", k_cache, dim), _slots(call, "indices", indices, q), sm_scale,
            slot_counts=_counts(call, "topk_length", topk_length, q), sink=attn_sink,
            extra_ckv=extra[0], extra_kpe=extra[1],
            extra_slots=None if extra_slots is None else _slots(call, "extra_indices_in_kvcache", extra_slots, q),
            extra_slot_counts=_counts(call, "extra_topk_length", extra_topk_length, q),
            format=format_of(call, "k_cache", k_cache, use_legacy),
            extra_format=format_of(call, "extra_k_cache", extra_k_cache, use_legacy),
            batch_invariant=bool(enable_batch_invariant), natural_lse=True, out=out_rows,
        )  # fmt: skip

    by_head = _mark_empty_rows(lse.view(num_requests, rows_each, num_heads).mT)
    return out_rows.view(num_requests, rows_each, num_heads, LATENT_DIM) if out is None else out, by_head


@in_orders({"use_legacy": is_flag, "return_log2_lse": is_flag}, {"out": is_floats})  # the second is vLLM's fork
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = LATENT_DIM,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the output [T, H, 512], the largest logits and the log-sum-exp, both float32 [T, H] in base e.

    A row that sees no key gets zeros, -inf and +inf.

    Args:
        q: [T, H, 576 or 512], bfloat16 or float16.
        kv: [N, 1, n] with as many values as q, the first 512 of which are also the value vector.
        indices: [T, 1, k]. One outside 0 .. N - 1 is unseen.
        attn_sink: float32 [H]. It multiplies the output by 1 / (1 + exp(attn_sink - lse)).
        topk_length: [T], how many of a row's first indices count.
        return_log2_lse: True gives the last two results in base 2, and False gives None for them.
        out: [T, H, 512], to receive the output.
    """
    call = "flash_mla_sparse_fwd"
    check_tensors(call, ("q", "kv", "indices"), (q, kv, indices))
    if d_v != LATENT_DIM:
        raise ValueError(f"{call}: d_v is {d_v}, expected {LATENT_DIM}")
    if q.ndim != 3 or q.shape[2] not in (KEY_DIM, LATENT_DIM):
        raise ValueError(f"{call}: q has shape {list(q.shape)}, expected [T, H, {KEY_DIM} or {LATENT_DIM}]")
    if kv.shape[1:] != (1, q.shape[2]):
        raise ValueError(f"{call}: kv has shape {list(kv.shape)}, expected [N, 1, {q.shape[2]}]")

    wants_statistics = return_log2_lse is None or return_log2_lse
    max_logits = q.new_empty(q.shape[:2], dtype=torch.float32) if wants_statistics else None
    out, lse = kvsieve.sparse_mla_attention(
        *_split(q), *_split(kv), indices, sm_scale,
        slot_counts=topk_length, sink=attn_sink, natural_lse=not return_log2_lse, out=out, max_logits=max_logits,
    )  # fmt: skip
    return (out, max_logits, _mark_empty_rows(lse)) if wants_statistics else (out, None, None)


def _split(vectors: Tensor) -> tuple[Tensor, Tensor | None]:
    """Views of the latent and the rope values. Vectors of any other width are passed on whole."""
    if vectors.shape[-1] != KEY_DIM:
        return vectors, None
    latent, rope = vectors.split_with_sizes((LATENT_DIM, ROPE_DIM), -1)
    return latent, rope


def _keys(call: str, name: str, cache: Tensor, dim: int, may_be_packed: bool = True) -> tuple[Tensor, Tensor | None]:
    """Returns (ckv, kpe)."""
    check_tensors(call, (name,), (cache,))
    if may_be_packed and cache.element_size() == 1:
        return cache, None
    if cache.shape[2:] != (1, dim):
        raise ValueError(f"{call}: {name} has shape {list(cache.shape)}, expected [pages, page_size, 1, {dim}]")
    return _split(cache)


def _slots(call: str, name: str, indices: Tensor, q: Tensor) -> Tensor:
    check_tensors(call, (name,), (indices,))
    if indices.ndim != 3 or indices.shape[:2] != q.shape[:2]:
        raise ValueError(f"{call}: {name} has shape {list(indices.shape)}, expected [{q.shape[0]}, {q.shape[1]}, k]")
    return indices.flatten(0, 1)


def _counts(call: str, name: str, lengths: Tensor | None, q: Tensor) -> Tensor | None:
    """A request's length, for each of its rows."""
    if lengths is None:
        return None
    check_tensors(call, (name,), (lengths,))
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"{call}: {name} has shape {list(lengths.shape)}, expected [{q.shape[0]}]")
    return lengths if q.shape[1] == 1 else lengths[:, None].expand(q.shape[:2]).flatten()


def _rows_of_out(call: str, out: Tensor, q: Tensor) -> Tensor:
    """A view, since results written to a copy would be lost."""
    check_tensors(call, ("out",), (out,))
    shape = (*q.shape[:3], LATENT_DIM)
    if out.shape != shape:
        raise ValueError(f"{call}: out has shape {list(out.shape)}, expected {list(shape)}")
    if shape[0] > 1 and shape[1] > 1 and out.stride(0) != shape[1] * out.stride(1):
        raise ValueError(f"{call}: out has strides {list(out.stride())}, expected all of its rows evenly spaced")
    return out.view(shape[0] * shape[1], *shape[2:])


def _mark_empty_rows(lse: Tensor) -> Tensor:
    """A contiguous copy, in which an empty row's -inf is +inf."""
    if lse.requires_grad:  # `out=` would raise here, and not in a backward pass
        return lse.nan_to_num(math.nan, math.inf, math.inf).contiguous()
    return torch.nan_to_num(lse, math.nan, math.inf, math.inf, out=lse.new_empty(lse.shape))
