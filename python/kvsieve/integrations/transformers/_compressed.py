"""The `forward` of the indexer and of the attention layer in DeepSeek-V4."""

from typing import Any

import torch
from torch import Tensor

import kvsieve
from kvsieve.integrations.transformers._attending import as_pages, as_slots, fits_kernel, modeling, own_attention
from kvsieve.integrations.transformers._chunks import in_chunks
from kvsieve.integrations.transformers._compressor import check_state, pool
from kvsieve.integrations.transformers._masks import Visible, as_mask
from kvsieve.integrations.transformers._picking import Angles, check_cached_keys, pick, quantised_keys


@torch.no_grad()
def indexer(
    layer: Any, hidden_states: Tensor, q_residual: Tensor, position_ids: Tensor, past_key_values: Any, layer_idx: int
) -> Tensor:
    x, state = hidden_states, None if past_key_values is None else past_key_values.layers[layer_idx]
    if state is not None:
        check_cached_keys(state.compressed_kv["indexer"])
    pooled, key_angles = pool(layer, x, state, "indexer")
    norm = kvsieve.Norm(layer.kv_norm.weight.float(), None, layer.kv_norm.variance_epsilon)
    keys = quantised_keys(pooled, norm, Angles(*key_angles, interleaved=True, last=True))
    if state is not None:
        keys = state.update_compressor_states("indexer", keys)

    cos, sin = layer.rotary_emb(x, position_ids=position_ids, layer_type=layer.rope_layer_type)
    angles, weights = Angles(cos, sin, interleaved=True, last=True), layer.scorer.weights_proj(x)
    ends = ((position_ids + 1) // layer.compress_rate).clamp(0, keys.shape[1]).expand(len(x), -1)
    return pick(layer.q_b_proj, q_residual, weights, angles, keys, torch.zeros_like(ends), ends, layer.index_topk)


def attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: object = None,
    past_key_values: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """A row attends to its sliding window and, in a layer with a compressor, to compressed keys."""
    x, cache, compressor = hidden_states, past_key_values, layer.compressor
    rotate = modeling(layer).apply_rotary_pos_emb
    cos, sin = position_embeddings[layer.rope_layer_type]
    visible = as_mask(attention_mask).visible(x, position_ids, cache, layer.layer_idx)
    q_lora = layer.q_a_norm(layer.q_a_proj(x))

    compressed, picks = x.new_empty(len(x), 1, 0, layer.head_dim), None
    if compressor is not None:
        state = None if cache is None else cache.layers[layer.layer_idx]
        if state is not None:
            check_state(state)
        if hasattr(compressor, "indexer"):
            picks = compressor.indexer(x, q_lora, position_ids, cache, layer.layer_idx)
        compressed = _compressed_keys(layer, x, state)
    recent = rotate(layer.kv_norm(layer.kv_proj(x))[:, None], cos, sin)
    if cache is not None:
        recent = cache.update(recent, recent, layer.layer_idx)[0]

    def attend(rows: slice) -> Tensor:
        q = layer.q_b_norm(layer.q_b_proj(q_lora[:, rows].contiguous()).unflatten(2, (-1, layer.head_dim)))
        q = rotate(q, cos[:, rows], sin[:, rows], unsqueeze_dim=2)
        near = _window(layer.sliding_window, visible, rows, recent)
        far = _completed(layer, position_ids, rows, compressed) if picks is None else picks[:, rows]
        # A key is its own value, so the result carries RoPE, which the opposite rotation takes off.
        out = rotate(_attend(layer, q, *near, compressed, far), cos[:, rows], -sin[:, rows], unsqueeze_dim=2)
        projected: Tensor = layer.o_b_proj(
            layer.o_a_proj(out.reshape(*q.shape[:2], layer.config.o_groups, -1)).flatten(2)
        )
        return projected

    return in_chunks(x, attend), None


def _compressed_keys(layer: Any, x: Tensor, state: Any) -> Tensor:
    """[B, 1, n, D]: all of them, with those that these tokens complete."""
    pooled, angles = pool(layer.compressor, x, state, "compressor")
    keys: Tensor = modeling(layer).apply_rotary_pos_emb(layer.compressor.kv_norm(pooled)[:, None], *angles)[:, 0]
    if state is not None:
        keys = state.update_compressor_states("compressor", keys)
    return keys[:, None]


def _window(size: int, visible: Visible, rows: slice, recent: Tensor) -> tuple[Tensor, Tensor]:
    """The part of the latest keys that these rows' windows span, and each row's places in it [B, rows, size], or -1."""
    earlier = recent.shape[2] - len(visible.columns)
    keys = recent[:, :, max(earlier + rows.start - size + 1, 0) : earlier + rows.stop]
    back = torch.arange(1 - size, 1, device=recent.device)
    columns = visible.columns[rows, None] + back
    places = torch.arange(keys.shape[2] - len(columns), keys.shape[2], device=recent.device)[:, None] + back
    is_seen = (columns >= visible.starts[:, rows, None]) & visible.present[:, columns.clamp(min=0)]
    return keys, torch.where(is_seen, places, -1)


def _completed(layer: Any, position_ids: Tensor, rows: slice, compressed: Tensor) -> Tensor:
    """Without an indexer a row picks every compressed key before its position, and a step of one row all of them."""
    lines, _, count, _ = compressed.shape
    picks = torch.arange(count, dtype=torch.int32, device=compressed.device).expand(lines, rows.stop - rows.start, -1)
    if count == 0 or position_ids.shape[1] == 1:
        return picks
    return torch.where(picks < (position_ids[:, rows, None] + 1) // layer.compressor.compress_rate, picks, -1)


def _attend(layer: Any, q: Tensor, recent: Tensor, near: Tensor, compressed: Tensor, far: Tensor) -> Tensor:
    """One softmax over the places `near` of the recent keys and `far` of the compressed ones, for q [B, rows, H, D]."""
    recent, compressed = recent.to(q.dtype), compressed.to(q.dtype)
    if not fits_kernel(layer.head_dim, q.shape[2], q.dtype):
        keys = torch.cat([recent, compressed], dim=2)
        picks = torch.cat([near, torch.where(far < 0, -1, far + recent.shape[2])], dim=2)
        return own_attention(layer, q.transpose(1, 2), keys, keys, picks, s_aux=layer.sinks)
    extra: dict[str, Any] = {}
    if compressed.shape[2] > 0:
        extra = {"extra_ckv": as_pages(compressed), "extra_slots": as_slots(far, compressed)}
    out, _ = kvsieve.sparse_mla_attention(
        q.flatten(0, 1), None, as_pages(recent), None, as_slots(near, recent), layer.scaling,
        sink=layer.sinks.float(), **extra,
    )  # fmt: skip
    return out.view_as(q)
