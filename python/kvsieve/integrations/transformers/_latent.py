"""The `forward` of the indexer and of the attention layer in DeepSeek-V3.2 and GLM-5."""

from typing import Any

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve.integrations._versions import UnsupportedError
from kvsieve.integrations.transformers._attending import as_pages, as_slots, fits_kernel, modeling, own_attention
from kvsieve.integrations.transformers._chunks import in_chunks
from kvsieve.integrations.transformers._masks import as_mask
from kvsieve.integrations.transformers._picking import Angles, check_cached_keys, pick, quantised_keys


@torch.no_grad()
def indexer(
    layer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: object,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    *,
    interleaved: bool,
) -> Tensor:
    x, cache = hidden_states, past_key_values
    visible = as_mask(attention_mask).visible(x, position_ids, cache, layer.layer_idx)
    angles = Angles(*position_embeddings, interleaved=interleaved, last=False)
    norm = kvsieve.Norm(layer.k_norm.weight.float(), layer.k_norm.bias.float(), layer.k_norm.eps)
    keys = quantised_keys(layer.wk(x), norm, angles)
    if cache is not None:
        check_cached_keys(getattr(_cache_layer(cache, layer.layer_idx), "indexer_keys", None))
        keys = cache.update_indexer(keys, layer.layer_idx)
    # A float16 model keeps this projection in float32.
    weights = layer.weights_proj(x.float() if layer.weights_proj.weight.dtype == torch.float32 else x)
    return pick(
        layer.wq_b, q_resid, weights, angles, keys, visible.starts, visible.ends, layer.index_topk, visible.order
    )


def attention(layer: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    return sharing_attention(layer, *arguments, **keywords)[:2]


def sharing_attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: object = None,
    past_key_values: Any = None,
    position_ids: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None, Tensor]:
    """Returns the picks too, which GLM-5 hands to the following layers that have no indexer."""
    x, cache = hidden_states, past_key_values
    q_lora = layer.q_a_layernorm(layer.q_a_proj(x))
    if layer.indexer is not None:
        picks = layer.indexer(x, q_lora, position_embeddings, attention_mask, position_ids, past_key_values=cache)
    elif prev_topk_indices is not None:
        picks = prev_topk_indices
    else:
        raise ValueError(f"layer {layer.layer_idx} has no indexer and got no picks, expected an earlier layer's")

    is_absorbed = fits_kernel(layer.kv_lora_rank, layer.num_heads, x.dtype)
    keys = _keys(layer, x, position_embeddings, cache, is_absorbed)
    up = _up_projection(layer, x) if is_absorbed else None

    def attend(rows: slice) -> Tensor:
        q = layer.q_b_proj(q_lora[:, rows].contiguous()).unflatten(2, (-1, layer.qk_head_dim))
        q_nope, q_pe = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], dim=3)
        q_pe = _rotated(layer, q_pe, *(part[:, rows] for part in position_embeddings))
        if up is None:
            out = own_attention(layer, torch.cat([q_nope, q_pe], dim=3).transpose(1, 2), *keys, picks[:, rows])
        else:
            out = _absorbed_attention(q_nope, q_pe, *keys, up, picks[:, rows], layer.scaling)
        projected: Tensor = layer.o_proj(out.flatten(2))
        return projected

    return in_chunks(x, attend), None, picks


def _cache_layer(cache: Any, index: int) -> Any:
    return cache.layers[index] if index < len(cache.layers) else None


def _rotated(layer: Any, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The model's RoPE on [B, S, H, 64]. It takes queries and keys together, so it gets no heads for the latter."""
    rotated: Tensor = modeling(layer).apply_rotary_pos_emb_interleave(
        vectors, vectors[:, :, :0], cos, sin, unsqueeze_dim=2
    )[0]
    return rotated


def _keys(layer: Any, x: Tensor, angles: tuple[Tensor, Tensor], cache: Any, is_absorbed: bool) -> tuple[Tensor, Tensor]:
    """All that the cache holds with these rows: latent and positional values, or else each head's keys and values."""
    ckv, kpe = layer.kv_a_proj_with_mqa(x).split([layer.kv_lora_rank, layer.qk_rope_head_dim], dim=2)
    ckv, kpe = layer.kv_a_layernorm(ckv)[:, None], _rotated(layer, kpe[:, :, None], *angles).transpose(1, 2)
    keys: tuple[Tensor, Tensor] = (ckv.to(x.dtype), kpe.to(x.dtype)) if is_absorbed else layer.expand_kv(ckv, kpe)
    if cache is None:
        return keys
    held = getattr(_cache_layer(cache, layer.layer_idx), "keys", None)
    if held is not None and held.ndim == 4 and held.shape[1::2] != keys[0].shape[1::2]:
        raise UnsupportedError(
            f"past_key_values has keys of shape {list(held.shape)}, expected "
            f"[batch, {keys[0].shape[1]}, tokens, {keys[0].shape[3]}]: let the enabled model allocate them"
        )
    joined: tuple[Tensor, Tensor] = cache.update(*keys, layer.layer_idx)
    return joined


def _up_projection(layer: Any, x: Tensor) -> Tensor:
    """[H, key values and then value values, 512]: what expands a latent vector for each head."""
    project = layer.kv_b_proj
    if type(project) is nn.Linear and type(project.weight) is nn.Parameter and project.weight.device == x.device:
        matrix: Tensor = project.weight
    else:
        # A quantised, adapted or offloaded projection shows its matrix when it is applied to the identity.
        matrix = project(torch.eye(layer.kv_lora_rank, dtype=x.dtype, device=x.device)).T
    return matrix.to(x.dtype).reshape(-1, layer.qk_nope_head_dim + layer.v_head_dim, layer.kv_lora_rank)


def _absorbed_attention(
    q_nope: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor, up: Tensor, picks: Tensor, scale: float
) -> Tensor:
    """Moves the keys' expansion onto the queries [B, rows, H, D], and that of the values onto the result."""
    up_keys, up_values = up[:, : q_nope.shape[3]], up[:, q_nope.shape[3] :]
    absorbed = torch.bmm(q_nope.flatten(0, 1).transpose(0, 1), up_keys).transpose(0, 1)
    q = absorbed.to(ckv.dtype), q_pe.flatten(0, 1).to(ckv.dtype)
    latent, _ = kvsieve.sparse_mla_attention(*q, as_pages(ckv), as_pages(kpe), as_slots(picks, ckv), scale)
    return torch.bmm(latent.transpose(0, 1), up_values.mT).transpose(0, 1).reshape(*q_nope.shape[:3], -1)
