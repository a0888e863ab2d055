"""The `forward` of the indexer, of the compressor and of the attention layer in DeepSeek-V4."""

from typing import Any

import torch
from torch import Tensor

import kvsieve
from kvsieve.integrations._versions import UnsupportedError
from kvsieve.integrations.transformers._attending import (
    as_pages,
    as_slots,
    distinct,
    fits_kernel,
    modeling,
    own_attention,
)
from kvsieve.integrations.transformers._chunks import in_chunks, projected_chunks, projected_rows
from kvsieve.integrations.transformers._forwards import is_only_ours, plain_class
from kvsieve.integrations.transformers._inference import with_cache_named
from kvsieve.integrations.transformers._masks import seen_tokens
from kvsieve.integrations.transformers._picking import (
    Angles,
    check_angles,
    check_cached_keys,
    dequantised_keys,
    pick,
    quantised_keys,
    quantised_queries,
)

WINDOWS = "kvsieve_windows"  # in the dict of masks, in place of the dense "sliding_attention"
_SCORER = "transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4IndexerScorer"


@torch.no_grad()
def indexer(
    layer: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    *,
    for_kernel: bool = False,
    **keywords: Any,
) -> Tensor:
    """With `for_kernel`, nothing but our attention sees the picks, so they need not be by score."""
    x, counts, module = hidden_states, attention_mask, modeling(layer)
    cache = with_cache_named(keywords).get("cache") if cache is None else cache
    check_cached_keys(layer, cache)
    keys = _compressed_keys(layer, x, counts, cache, "indexer")
    cos, sin = layer.rotary_emb(x, position_ids=position_ids, layer_type="compress")

    if plain_class(layer.scorer) != _SCORER:
        # Whoever has hooked or swapped the scorer gets its arguments, and decides the scores.
        q = module.apply_rotary_pos_emb(layer.q_b_proj(q_residual).unflatten(2, (-1, layer.head_dim)), cos, sin, 2)
        scores = layer.scorer(q, dequantised_keys(keys, q.dtype), x)
        picks: Tensor = module.select_compression_indices(scores, counts, layer.index_topk, layer.compress_rate)
    else:
        ends = seen_tokens(counts, x.shape[1])[1] // layer.compress_rate
        queries = projected_rows(q_residual, layer.q_b_proj, [layer.q_b_proj])
        picks = pick(
            quantised_queries(queries, layer.scorer.weights_proj(x), _angles(cos, sin)), keys,
            (torch.zeros_like(ends), ends), layer.index_topk, by_score=not for_kernel,
        )  # fmt: skip
    return picks.int()


def compressor(layer: Any, *arguments: Any, for_kernel: bool = False, **keywords: Any) -> Any:
    """The untouched one returns a mask with a value for each row and key, which only others' code is given."""
    return (_keys_and_picks if for_kernel else type(layer).forward)(layer, *arguments, **keywords)


def _keys_and_picks(
    layer: Any, x: Tensor, q_lora: Tensor, position_ids: Tensor, counts: Tensor, cache: Any, **keywords: Any
) -> tuple[Tensor, Tensor]:
    """The keys [B, 1, n, D], and picks [B, S, k] or, without an indexer, how many of the first keys each row sees."""
    keys = _compressed_keys(layer, x, counts, cache, "compressor")[:, None]
    if layer.indexer is None:
        return keys, seen_tokens(counts, x.shape[1])[1] // layer.compress_rate
    if is_only_ours(layer.indexer):
        return keys, layer.indexer(x, q_lora, position_ids, counts, cache, for_kernel=True)
    picks = layer.indexer(x, q_lora, position_ids, counts, cache, **keywords)
    return keys, in_chunks(x, lambda rows: distinct(picks[:, rows], keys.shape[2]))


def _compressed_keys(layer: Any, x: Tensor, counts: Tensor, cache: Any, name: str) -> Tensor:
    """[B, n, ...]: all the keys of the "compressor" or the "indexer", with those that these tokens add."""
    module, is_indexer = modeling(layer), name == "indexer"
    tail = None if cache is None else cache.get_compression_tail(layer.layer_idx, name)
    pooled, positions, tail, groups = module.compress_kv(
        layer.kv_proj(x),
        layer.gate_proj(x),
        layer.position_bias,
        counts,
        tail,
        1 if is_indexer else layer.overlap_groups,
    )
    keys: Tensor = layer.kv_norm(pooled)
    cos, sin = layer.rotary_emb(keys, position_ids=positions, layer_type="compress")
    keys = (
        quantised_keys(keys, _angles(cos, sin))
        if is_indexer
        else module.apply_rotary_pos_emb(keys[:, None], cos, sin)[:, 0]
    )
    if cache is not None:
        keys = cache.update_compressed_states(
            keys, layer.layer_idx, counts, x.shape[1], layer.compress_rate, name, tail, groups
        )
    return keys


def _angles(cos: Tensor, sin: Tensor) -> Angles:
    """The model gives a pair's angle twice in a row."""
    check_angles(cos)
    return Angles(cos[..., ::2], sin[..., ::2], interleaved=True, last=True)


def attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """A row attends to its sliding window and, in a layer with a compressor, to compressed keys."""
    x, masks = hidden_states, attention_mask
    if not isinstance(masks, dict):
        raise UnsupportedError(f"a layer's attention_mask has type {type(masks).__name__}, expected the model's dict")
    if WINDOWS not in masks:
        # A dense mask may hold any bias.
        result: tuple[Tensor, Tensor] = type(layer).forward(
            layer, x, position_embeddings, position_ids, masks, cache, **keywords
        )
        return result
    windows = masks[WINDOWS]
    if windows.shape[:2] != x.shape[:2]:
        raise UnsupportedError(
            f"a layer got {list(x.shape[:2])} tokens, expected the model's {list(windows.shape[:2])}"
        )
    rotate = modeling(layer).apply_rotary_pos_emb
    cos, sin = position_embeddings[layer.rope_layer_type]

    def heads(q_lora: Tensor) -> Tensor:
        q: Tensor = layer.q_b_norm(layer.q_b_proj(q_lora).unflatten(2, (-1, layer.head_dim)).transpose(1, 2))
        return q.transpose(1, 2)

    q_lora = layer.q_a_norm(layer.q_a_proj(x))
    queries = projected_rows(q_lora, heads, [layer.q_b_proj, layer.q_b_norm])
    recent = rotate(layer.kv_norm(layer.kv_proj(x))[:, None], cos, sin)
    if cache is not None:
        recent = cache.update(recent, recent, layer.layer_idx)[0]
    compressed, selection = recent[:, :, :0], windows[:, :, :0]
    if layer.compressor is not None:
        keywords = {**keywords, "for_kernel": True} if is_only_ours(layer.compressor) else keywords
        compressed, selection = layer.compressor(x, q_lora, position_ids, masks["compression"], cache, **keywords)

    def attend(rows: slice) -> Tensor:
        q = rotate(queries(rows), cos[:, rows], sin[:, rows], unsqueeze_dim=2)
        # Only the recent keys that these rows' windows can span.
        first, end = max(rows.start - windows.shape[2] + 1, 0), recent.shape[2] - x.shape[1] + rows.stop
        near, far = (windows[:, rows] - first).clamp(min=-1), _as_picks(selection[:, rows], compressed.shape[2])
        out = _attend(layer, q, recent[:, :, first:end], near, compressed, far)
        # A key is its own value, so the result carries RoPE, which the opposite rotation takes off.
        turned: Tensor = rotate(out, cos[:, rows], -sin[:, rows], unsqueeze_dim=2)
        return turned.reshape(*q.shape[:2], layer.config.o_groups, -1)

    def project(grouped: Tensor) -> Tensor:
        out: Tensor = layer.o_b_proj(layer.o_a_proj(grouped).flatten(2))
        return out

    return projected_chunks(x, attend, project, [layer.o_a_proj, layer.o_b_proj]), None


def _as_picks(selection: Tensor, num_keys: int) -> Tensor:
    """What a compressor has selected, as int32 [B, rows, k]. It may be picks, counts of keys, or a mask."""
    if selection.ndim == 3 and selection.dtype != torch.bool:
        return selection
    places = torch.arange(num_keys, dtype=torch.int32, device=selection.device)
    return torch.where(selection if selection.ndim == 3 else places < selection[:, :, None], places, -1)


def _attend(layer: Any, q: Tensor, recent: Tensor, near: Tensor, compressed: Tensor, far: Tensor) -> Tensor:
    """One softmax over the places `near` of the recent keys and `far` of the compressed ones, for q [B, rows, H, D]."""
    recent, compressed = recent.to(q.dtype), compressed.to(q.dtype)
    if not fits_kernel(layer.head_dim, q.shape[2], q.dtype):
        keys = torch.cat([recent, compressed], dim=2)
        picks = torch.cat([near, torch.where(far < 0, -1, far + recent.shape[2])], dim=2)
        return own_attention(layer, q.transpose(1, 2), keys, keys, picks)
    extra: dict[str, Any] = {}
    if compressed.shape[2] > 0:
        extra = {"extra_ckv": as_pages(compressed), "extra_slots": as_slots(far, compressed)}
    out, _ = kvsieve.sparse_mla_attention(
        q.flatten(0, 1), None, as_pages(recent), None, as_slots(near, recent), layer.scaling,
        sink=layer.sinks.float(), **extra,
    )  # fmt: skip
    return out.view_as(q)
