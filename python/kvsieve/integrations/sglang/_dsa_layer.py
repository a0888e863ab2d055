"""DeepSeek-V3.2 and GLM-5: an attention layer up to its attention. It leaves whole queries, and its tokens stored."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.state_capturer.indexer_topk import maybe_capture_indexer_topk
from torch import Tensor

import kvsieve
from kvsieve._core.library import LATENT_DIM, ROPE_DIM

from . import _rope
from ._dsa_attention import attends, token_cache
from ._streams import ATTENTION_QUERIES, INDEX_KEYS


def why_leave(layer: Any) -> str | None:
    if type(layer).__name__ != "DeepseekV2AttentionMLA" or layer.q_lora_rank is None:
        return f"{type(layer).__name__} prepares it in its own way"
    if not layer.qk_rope_head_dim:
        return "its tokens have no positional values"
    if type(layer.kv_a_layernorm) is not RMSNorm or not _rope.is_plain(layer.rotary_emb):
        return "this model's attention has a norm or a RoPE of its own"
    if layer.use_deep_gemm_bmm or getattr(layer.w_kc, "dtype", None) != torch.bfloat16:
        return "the keys' absorbed weights are not bfloat16"
    return None


def prepare(
    stock: Callable[..., tuple[Any, ...]],
    positions: Tensor,
    hidden_states: Tensor,
    forward_batch: Any,
    zero_allocator: object,
    llama_4_scaling: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
) -> tuple[Any, ...]:
    """Takes the place of one layer's `forward_absorb_prepare`, and returns the arguments of `forward_absorb_core`."""
    backend, layer = get_attn_backend(), stock.__self__  # type: ignore[attr-defined]
    is_plain = llama_4_scaling is None and layer.save_kv_cache and not forward_batch.forward_mode.is_idle()
    if torch.compiler.is_compiling() or not attends(backend) or not is_plain:
        return stock(positions, hidden_states, forward_batch, zero_allocator, llama_4_scaling, prev_topk_indices)

    if selects := layer.should_run_indexer(prev_topk_indices):
        INDEX_KEYS.fork(forward_batch)  # they are the longest way to selection, and need only the hidden states
    q_lora, ckv, kpe = get_attn_tp_context().fetch_qkv_latent().split([layer.q_lora_rank, LATENT_DIM, ROPE_DIM], -1)
    q_lora = layer.q_a_layernorm(q_lora)
    q = ckv.new_empty(len(ckv), layer.num_local_heads, LATENT_DIM + ROPE_DIM)
    cache, slots = token_cache(backend, layer.layer_id), forward_batch.out_cache_loc.contiguous()
    with ATTENTION_QUERIES.running(forward_batch):
        q_nope, q_pe = layer.q_b_proj_forward(q_lora).split([layer.qk_nope_head_dim, ROPE_DIM], -1)
        torch.bmm(q_nope.transpose(0, 1), layer.w_kc, out=q[..., :LATENT_DIM].transpose(0, 1))
        norm, rope = layer.kv_a_layernorm, layer.rotary_emb
        kvsieve.prepare_mla(
            q_pe, cache, ckv, kpe, positions, None, kvsieve.Norm(norm.weight, None, norm.variance_epsilon),
            _rope.table_of(rope), interleaved=not rope.is_neox_style, slots=slots,
            power_of_two_scales=backend.kv_scale_ue8m0, out=q[..., LATENT_DIM:],
        )  # fmt: skip
        del q_nope, q_pe
    if selects:
        picks = layer.run_mla_indexer(hidden_states, q_lora, positions, forward_batch)
    else:
        picks = maybe_capture_indexer_topk(layer.layer_id, prev_topk_indices)
    ATTENTION_QUERIES.join()
    INDEX_KEYS.join()
    layer._kv_cache_saved_early = True
    return None, None, q, None, forward_batch, zero_allocator, positions, picks, None, None
