"""DeepSeek-V3.2 and its kin: sparse attention, in place of the kernel that SGLang's back end would choose."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.dsa.utils import is_dsa_enable_prefill_cp
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

import kvsieve
from kvsieve._core.library import LATENT_DIM, ROPE_DIM

from ._packages import why_leave_mla

_DEFAULT_KERNELS = {"flashmla_auto", "flashmla_kv", "flashmla_sparse", "fa3"}


class Share(NamedTuple):
    """How one back end attends."""

    workspace: Tensor
    batch_invariant: bool


def why_leave(backend: Any, dtype: torch.dtype) -> str | None:
    if reason := why_leave_mla(heads=backend.num_q_heads, is_prefill=False):
        return reason
    if named := {backend.dsa_prefill_impl, backend.dsa_decode_impl} - _DEFAULT_KERNELS:
        return f"the DSA back end {min(named)} was asked for"
    is_readable = backend.dsa_kv_cache_store_fp8 or backend.kv_cache_dtype == torch.bfloat16
    obstacles = {
        type(backend).__name__: type(backend) is not DeepseekSparseAttnBackend,
        "tokens of this size": backend.kv_lora_rank != LATENT_DIM or backend.qk_rope_head_dim not in (0, ROPE_DIM),
        "FP8 tokens without positional values": backend.dsa_kv_cache_store_fp8 and not backend.qk_rope_head_dim,
        "this dtype of model or cache": dtype != torch.bfloat16 or not is_readable,
        "HiSparse": backend.hisparse_coordinator is not None,
        "context parallelism": backend.attn_dcp_size > 1 or is_dsa_enable_prefill_cp(),
        "an unfused top-k": not backend.use_fused_topk,
    }
    return next((f"the plug-in's attention does not serve {name}" for name, found in obstacles.items() if found), None)


def attends(backend: Any) -> bool:
    return hasattr(backend, "kvsieve_share")


def token_cache(backend: Any, layer_id: int) -> Tensor:
    """A layer's tokens, as pages of one."""
    cache: Tensor = backend.kv_layers.read(layer_id).key()
    return cache.view(torch.uint8) if backend.dsa_kv_cache_store_fp8 else cache


def attend(
    stock: Callable[..., Tensor],
    backend: Any,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    **keywords: Any,
) -> Tensor:
    """The back end's `forward_decode` and `forward_extend`. Prompts that SGLang attends to densely stay with it."""
    if not attends(backend) or backend.use_mha:
        return stock(backend, q, k, v, layer, forward_batch, save_kv_cache, **keywords)
    if k is not None and save_kv_cache:
        place = KVWriteLoc.for_layer(forward_batch, layer)
        backend.kv_layers.layer(layer.layer_id).store_mla(layer, place, k, keywords.get("k_rope"))

    share, rows, heads = backend.kvsieve_share, len(q), layer.tp_q_head_num
    q, q_pe, sink = q.view(rows, heads, -1), keywords.get("q_rope"), keywords.get("attn_sink")
    cache, picks = token_cache(backend, layer.layer_id), backend._pad_topk_indices(keywords["topk_indices"], rows)
    # Data-parallel attention pads the queries, and not the metadata.
    counts = backend.forward_metadata.dsa_cache_seqlens_int32
    counts = counts if len(counts) == rows else None

    if backend.qk_rope_head_dim:
        q_pe = q[..., LATENT_DIM:] if q_pe is None else q_pe.view(rows, heads, -1)
        ckv, kpe = (cache, None) if cache.dtype == torch.uint8 else cache.split([LATENT_DIM, ROPE_DIM], -1)
    else:
        q_pe, ckv, kpe = None, cache, None
    # A prefill graph has a place for the result.
    given = forward_batch._attn_output
    return kvsieve.sparse_mla_attention(
        q[..., :LATENT_DIM], q_pe, ckv, kpe, picks, layer.scaling, slot_counts=counts, sink=sink,
        batch_invariant=share.batch_invariant, out=None if given is None else given[:rows].view(rows, heads, -1),
        workspace=share.workspace,
    )[0]  # fmt: skip
