"""The `forward` of the indexer and of the attention layer in DeepSeek-V3.2 and its variations.

GLM-5.3-Flash has such an attention layer too.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.rope import ROPE_VALUES
from kvsieve.integrations._versions import UnsupportedError
from kvsieve.integrations.transformers._attending import (
    as_pages,
    as_slots,
    distinct,
    fits_kernel,
    modeling,
    own_attention,
)
from kvsieve.integrations.transformers._chunks import projected_chunks, projected_rows
from kvsieve.integrations.transformers._forwards import is_linear, is_only_ours
from kvsieve.integrations.transformers._inference import with_cache_named
from kvsieve.integrations.transformers._masks import cached_width, check_counts, seen_tokens, token_columns
from kvsieve.integrations.transformers._picking import (
    Angles,
    check_angles,
    check_cached_keys,
    pick,
    quantised_keys,
    quantised_queries,
)


class Variation(NamedTuple):
    """How a model's layers differ from DeepSeek-V3.2's."""

    interleaved: bool = False  # the indexer's RoPE
    rope_last: bool = False
    casts_for_key_norm: bool = False  # the indexer's, which has a dtype of its own
    rescales_latents: bool = False  # and normalises the positional key, and rotates in float32
    has_sinks: bool = False
    gate: str | None = None  # the projection whose sigmoid scales the heads' results


@torch.no_grad()
def indexer(
    layer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    *,
    variation: Variation,
    for_kernel: bool = False,
    **keywords: Any,
) -> Tensor:
    """With `for_kernel`, nothing but our attention sees the picks, so they need not be by score or k wide."""
    cache = with_cache_named(keywords).get("cache") if cache is None else cache
    check_cached_keys(layer, cache)
    angles = _angles(variation, *position_embeddings)
    queries = projected_rows(q_resid, layer.wq_b, [layer.wq_b])
    return _pick_tokens(layer, variation, hidden_states, queries, angles, attention_mask, cache, for_kernel)


@torch.no_grad()
def mistral_indexer(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    *,
    variation: Variation,
    for_kernel: bool = False,
    **keywords: Any,
) -> Tensor:
    x = hidden_states
    cache = with_cache_named(keywords).get("cache") if cache is None else cache
    check_cached_keys(layer, cache)
    angles = _angles(variation, *position_embeddings) if layer.use_rope else None
    q = layer.wq_b(layer.q_input_norm(x)).unflatten(2, (-1, layer.head_dim))
    q = layer.softmax_scaling(q, position_ids, head_dim_first=False).flatten(2)
    return _pick_tokens(layer, variation, x, lambda rows: q[:, rows], angles, attention_mask, cache, for_kernel)


def _angles(variation: Variation, cos: Tensor, sin: Tensor) -> Angles:
    check_angles(cos)
    pairs = ROPE_VALUES // 2
    return Angles(cos[..., :pairs], sin[..., :pairs], variation.interleaved, variation.rope_last)


def _pick_tokens(
    layer: Any,
    variation: Variation,
    x: Tensor,
    queries: Callable[[slice], Tensor],
    angles: Angles | None,
    counts: Tensor,
    cache: Any,
    for_kernel: bool,
) -> Tensor:
    keys = layer.wk(x)
    if variation.casts_for_key_norm:
        keys = layer.k_norm(keys.to(layer.k_norm.weight.dtype)).to(x.dtype)
    else:
        keys = layer.k_norm(keys)
    keys = modeling(layer).prepare_indexer_keys(quantised_keys(keys, angles), counts)
    if cache is not None:
        keys = cache.update_compressed_states(keys, layer.layer_idx, counts, x.shape[1])
    weights = layer.weights_proj(x.to(layer.weights_proj.weight.dtype))
    picks = pick(
        quantised_queries(queries, weights, angles), keys, seen_tokens(counts, x.shape[1]), layer.index_topk,
        by_score=not for_kernel, columns=token_columns(counts, keys.shape[1]),
    )  # fmt: skip
    return picks if for_kernel else nn.functional.pad(picks, (0, layer.index_topk - picks.shape[2]), value=-1)


def attention(layer: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    return sharing_attention(layer, *arguments, **keywords)[:2]


def sharing_attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor] | None,
    attention_mask: Tensor,
    cache: Any = None,
    position_ids: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
    *,
    variation: Variation,
    **keywords: Any,
) -> tuple[Tensor, None, Tensor]:
    """Returns the picks too, which some models hand to the following layers that have no indexer."""
    x, angles = hidden_states, position_embeddings if layer.qk_rope_head_dim > 0 else None
    _check_inputs(layer, x, attention_mask, cached_width(layer, x, cache), prev_topk_indices)
    q_lora = layer.q_a_layernorm(layer.q_a_proj(x))
    if variation.rescales_latents:
        q_lora = q_lora * layer.q_lora_scale
    projected = projected_rows(q_lora, layer.q_b_proj, [layer.q_b_proj])

    def queries(rows: slice) -> tuple[Tensor, Tensor]:
        return _query_parts(layer, variation, projected(rows), angles and (angles[0][:, rows], angles[1][:, rows]))

    gate = None if variation.gate is None else getattr(layer, variation.gate)
    gates = None if gate is None else projected_rows(x, gate, [gate])
    latents = _latents(layer, variation, x, angles, cache)
    given = {"q_resid": q_lora, "position_embeddings": position_embeddings, "attention_mask": attention_mask}
    return _attend(layer, variation, x, queries, gates, latents, prev_topk_indices, {**given, "cache": cache}, keywords)


def glm5_next_attention(
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    prev_topk_indices: Tensor | None = None,
    position_embeddings: None = None,
    **keywords: Any,
) -> tuple[Tensor, None, Tensor | None]:
    out, _, picks = sharing_attention(
        layer, hidden_states, None, attention_mask, cache, prev_topk_indices=prev_topk_indices, **keywords
    )
    return out, None, picks if layer.next_skip_topk else None


def mistral_attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    shared_kv_states: Any,
    position_ids: Tensor,
    cache: Any = None,
    prev_topk_indices: Tensor | None = None,
    *,
    variation: Variation,
    **keywords: Any,
) -> tuple[Tensor, None, Tensor]:
    """Its queries have no low rank and grow with the position. A layer may lack RoPE, or read another's latents."""
    x, (angles, kind) = hidden_states, (position_embeddings, "rope") if layer.use_rope else (None, "nope")
    shared = shared_kv_states[kind] if layer.is_kv_shared_layer else None
    width = cached_width(layer, x, cache) if shared is None else shared[0].shape[2]
    _check_inputs(layer, x, attention_mask, width, prev_topk_indices)
    q = torch.cat(_query_parts(layer, variation, layer.q_proj(x), angles), dim=3)
    latents = _latents(layer, variation, x, angles, cache) if shared is None else shared
    if layer.store_full_length_kv:
        shared_kv_states[kind] = latents
    q = layer.softmax_scaling(q.transpose(1, 2), position_ids, head_dim_first=True).transpose(1, 2)

    def queries(rows: slice) -> tuple[Tensor, Tensor]:
        return q[:, rows, :, : layer.qk_nope_head_dim], q[:, rows, :, layer.qk_nope_head_dim :].contiguous()

    given = {"position_embeddings": position_embeddings, "position_ids": position_ids, "attention_mask": attention_mask}
    return _attend(layer, variation, x, queries, None, latents, prev_topk_indices, {**given, "cache": cache}, keywords)


def _check_inputs(layer: Any, x: Tensor, counts: Tensor, width: int, earlier_picks: Tensor | None) -> None:
    check_counts(counts, x, width)
    if layer.indexer is None and earlier_picks is None:
        raise ValueError(f"layer {layer.layer_idx} has no indexer and got no picks, expected an earlier layer's")


def _query_parts(
    layer: Any, variation: Variation, q: Tensor, angles: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Of projected queries [B, rows, H * D]: each head's latent part, and its rotated one."""
    heads = q.unflatten(2, (-1, layer.qk_head_dim))
    q_nope, q_pe = heads[..., : layer.qk_nope_head_dim], heads[..., layer.qk_nope_head_dim :]
    return q_nope, q_pe if angles is None else _rotated(layer, variation, q_pe, *angles)


def _attend(
    layer: Any,
    variation: Variation,
    x: Tensor,
    queries: Callable[[slice], tuple[Tensor, Tensor]],
    gates: Callable[[slice], Tensor] | None,
    latents: tuple[Tensor, Tensor],
    earlier_picks: Tensor | None,
    for_indexer: Mapping[str, Any],
    keywords: Mapping[str, Any],
) -> tuple[Tensor, None, Tensor]:
    up = _up_projection(layer, x)
    keys = layer.expand_kv(*latents) if up is None else [part.to(x.dtype) for part in latents]

    is_private = layer.indexer is not None and is_only_ours(layer.indexer) and not _hands_picks_on(layer)
    picks: Any = earlier_picks
    if layer.indexer is not None:
        picks = layer.indexer(hidden_states=x, **for_indexer, **({"for_kernel": True} if is_private else keywords))

    def attend(rows: slice) -> Tensor:
        q_nope, q_pe = queries(rows)
        if up is None:
            q = torch.cat([q_nope, q_pe], dim=3).transpose(1, 2)
            out = own_attention(layer, q, keys[0], keys[1], picks[:, rows])
        else:
            chosen = picks[:, rows] if is_private else distinct(picks[:, rows], keys[0].shape[2])
            sink = layer.sinks.float() if variation.has_sinks else None
            out = _absorbed_attention(q_nope, q_pe, keys[0], keys[1], up, chosen, layer.scaling, sink)
        if gates is not None:
            out = out * gates(rows).unflatten(2, (out.shape[2], -1)).sigmoid()
        return out.flatten(2)

    return projected_chunks(x, attend, layer.o_proj, [layer.o_proj]), None, picks


def _hands_picks_on(layer: Any) -> bool:
    return "shared" in (getattr(layer.config, "indexer_types", None) or ())[layer.layer_idx + 1 : layer.layer_idx + 2]


def _rotated(layer: Any, variation: Variation, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The model's RoPE on [B, S, H, 64]. It takes queries and keys together, so it gets no heads for the latter."""
    rotated: Tensor = modeling(layer).apply_rotary_pos_emb_interleave(
        vectors, vectors[:, :, :0], cos, sin, unsqueeze_dim=2
    )[0]
    return rotated.to(vectors.dtype) if variation.rescales_latents else rotated


def _latents(
    layer: Any, variation: Variation, x: Tensor, angles: tuple[Tensor, Tensor] | None, cache: Any
) -> tuple[Tensor, Tensor]:
    """All that the cache holds with these rows: latents [B, 1, T, rank] and positional values [B, 1, T, 64 or 0]."""
    ckv, kpe = layer.kv_a_proj_with_mqa(x).split([layer.kv_lora_rank, layer.qk_rope_head_dim], dim=2)
    ckv, kpe = layer.kv_a_layernorm(ckv)[:, None], kpe[:, None]
    if variation.rescales_latents:
        ckv, kpe = ckv * layer.kv_lora_scale, layer.k_rope_only_layernorm(kpe)
    if angles is not None:
        kpe = _rotated(layer, variation, kpe.transpose(1, 2), *angles).transpose(1, 2)
    if cache is None:
        return ckv.contiguous(), kpe.contiguous()
    held = cache.layers[layer.layer_idx].keys if layer.layer_idx < len(cache.layers) else None
    if held is not None and held.ndim == 4 and held.shape[1::2] != ckv.shape[1::2]:
        raise UnsupportedError(
            f"cache has keys of shape {list(held.shape)}, expected [batch, 1, tokens, {ckv.shape[3]}]: "
            "let the model allocate them"
        )
    joined: tuple[Tensor, Tensor] = cache.update(ckv, kpe, layer.layer_idx)
    return joined


def _up_projection(layer: Any, x: Tensor) -> Tensor | None:
    """[H, key values and then value values, 512]: what expands a latent vector for each head.

    None if the kernel does not fit, or if expanding may be more than a product with one matrix.
    """
    project = layer.kv_b_proj
    is_stock = "expand_kv" not in vars(layer) and type(layer).expand_kv.__module__ == modeling(layer).__name__
    if not (fits_kernel(layer.kv_lora_rank, layer.num_heads, x.dtype) and is_stock and is_linear(project)):
        return None
    if type(project) is nn.Linear and type(project.weight) is nn.Parameter and project.weight.device == x.device:
        matrix: Tensor = project.weight
    else:
        # A quantised, adapted or offloaded projection shows its matrix when it is applied to the identity.
        matrix = project(torch.eye(layer.kv_lora_rank, dtype=x.dtype, device=x.device)).T
    return matrix.to(x.dtype).reshape(-1, layer.qk_nope_head_dim + layer.v_head_dim, layer.kv_lora_rank)


def _absorbed_attention(
    q_nope: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor, up: Tensor, picks: Tensor, scale: float, sink: Tensor | None
) -> Tensor:
    """Moves the keys' expansion onto the queries [B, rows, H, D], and that of the values onto the result."""
    up_keys, up_values = up[:, : q_nope.shape[3]], up[:, q_nope.shape[3] :]
    absorbed = torch.bmm(q_nope.flatten(0, 1).transpose(0, 1), up_keys).transpose(0, 1)
    rotated, pages = (q_pe.flatten(0, 1).to(ckv.dtype), as_pages(kpe)) if kpe.shape[3] > 0 else (None, None)
    latent, _ = kvsieve.sparse_mla_attention(
        absorbed.to(ckv.dtype), rotated, as_pages(ckv), pages, as_slots(picks, ckv), scale, sink=sink
    )
    return torch.bmm(latent.transpose(0, 1), up_values.mT).transpose(0, 1).reshape(*q_nope.shape[:3], -1)
