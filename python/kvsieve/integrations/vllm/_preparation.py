"""DeepSeek-V3.2 and GLM-5: a layer's steps from its hidden states to the call in which it picks and attends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

import kvsieve


def forward(layer: Any, table: Tensor, positions: Tensor, hidden_states: Tensor) -> Tensor:
    context, rows = get_forward_context(), positions.shape[0]
    slots = context.slot_mapping.get(layer.layer_name)
    # The profiling run has no caches, and a padded draft may have fewer slots than rows.
    if context.attn_metadata is None or slots is None or slots.shape[0] < rows:
        return type(layer).forward(layer, positions, hidden_states)  # type: ignore[no-any-return]

    indexer = None if layer.skip_topk else layer.indexer
    latents, *for_indexer = _project(layer, indexer, hidden_states, rows)
    q_c, ckv, kpe = latents.split((layer.q_lora_rank, layer.kv_lora_rank, layer.qk_rope_head_dim), 1)
    q_c, dense_ckv, dense_kpe = _normalise(layer, positions, q_c, ckv, kpe)
    q = layer.q_b_proj(q_c)[0].unflatten(1, (layer.num_local_heads, -1))
    q_nope, q_pe = q.split((layer.qk_nope_head_dim, layer.qk_rope_head_dim), 2)
    absorbed = q_nope
    if layer._should_prepare_mqa_query(get_attention_context(layer.layer_name)[0], context.cudagraph_runtime_mode):
        absorbed = torch.bmm(q_nope.transpose(0, 1), layer.W_UK_T).transpose(0, 1)

    norm = kvsieve.Norm(layer.kv_a_layernorm.weight, eps=layer.kv_a_layernorm.variance_epsilon)
    rotated = kvsieve.prepare_mla(
        q_pe, layer.kv_cache, ckv, kpe, positions, None, norm, table,
        interleaved=True, slots=slots[:rows], power_of_two_scales=True,
    )  # fmt: skip
    index_q = weights = None
    if indexer is not None:
        index_slots = context.slot_mapping.get(indexer.k_cache.prefix, slots)[:rows]
        rotation = kvsieve.Rotation(table, interleaved=layer._index_rope_interleave, hadamard=False)
        index_q, weights, _ = _prepare_indexer(indexer, for_indexer[0], q_c, positions, index_slots, rotation)

    out = hidden_states.new_empty(rows, layer.num_local_heads * layer.v_head_dim)
    layer._sparse_indexer_and_attn(
        positions, q_c, q_nope, q_pe, index_q, None, weights, dense_ckv, dense_kpe, absorbed, rotated, out,
        layer.layer_name,
    )  # fmt: skip
    return layer.o_proj(out)[0]  # type: ignore[no-any-return]


def _project(layer: Any, indexer: Any, hidden_states: Tensor, rows: int) -> Sequence[Tensor]:
    """The latents, and any indexer's keys and weights. Under sequence parallelism a rank projects only a share."""
    results = [layer.fused_qkv_a_proj(hidden_states)[0]]
    if indexer is not None:
        results.append(indexer.wk_weights_proj(hidden_states)[0])
    if not layer.sequence_parallel_moe and hidden_states.shape[0] == rows:
        return results
    gathered: Tensor = sp_all_gather(results[0] if indexer is None else torch.cat(results, 1))
    return gathered[:rows].split_with_sizes([result.shape[1] for result in results], 1)


def _normalise(layer: Any, positions: Tensor, q_c: Tensor, ckv: Tensor, kpe: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """vLLM's norm of the queries' latent. That launch also makes the tokens for dense attention over short prompts.

    A piecewise graph learns only as it replays whether a step attends densely.
    """
    q_norm, kv_norm = layer.q_a_layernorm, layer.kv_a_layernorm
    dense_ckv, dense_kpe = ckv.new_empty(ckv.shape), kpe.new_empty(kpe.shape)
    q_c = fused_norm_rope(
        positions, q_c, q_norm.weight, q_norm.variance_epsilon, ckv, kv_norm.weight, kv_norm.variance_epsilon,
        kpe, layer.rotary_emb.cos_sin_cache, None, None, None, 0.0, None, layer.topk_indices_buffer,
        has_indexer=False, kv_c_out=dense_ckv, k_pe_out=dense_kpe,
    )  # fmt: skip
    return q_c, dense_ckv, dense_kpe


def _prepare_indexer(
    indexer: Any, projected: Tensor, q_c: Tensor, positions: Tensor, slots: Tensor, rotation: kvsieve.Rotation
) -> kvsieve.PreparedQueries:
    keys, weights = projected.split((indexer.head_dim, indexer.n_head), 1)
    q = indexer.wq_b(q_c)[0].unflatten(1, (indexer.n_head, -1))
    norm = kvsieve.Norm(indexer.k_norm.weight, indexer.k_norm.bias, indexer.k_norm.eps)
    return kvsieve.prepare_step(
        q, weights, indexer.k_cache.kv_cache, keys, positions, None, norm, rotation,
        slots=slots, power_of_two_scales=True,
    )  # fmt: skip
