"""The `forward` of the indexers of GLM-5.3-Flash and Qwen, which score pools and pick their tokens.

The model's own functions gather the tokens into pools, so its cache keeps the open pool and takes drafts back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvsieve.integrations.transformers._attending import modeling
from kvsieve.integrations.transformers._chunks import in_chunks, projected_rows
from kvsieve.integrations.transformers._inference import with_cache_named
from kvsieve.integrations.transformers._masks import seen_tokens, token_columns
from kvsieve.integrations.transformers._picking import (
    Queries,
    check_cached_keys,
    in_columns,
    pick,
    quantised_keys,
    quantised_queries,
    unscaled,
)


def gated_width(layer: Any) -> int:
    return int(layer.index_topk + (layer.index_kpool - 1) * layer.index_kpool_always_select_tail)


def mean_width(layer: Any) -> int:
    return int(layer.token_budget + layer.compress_ratio - 1)


@torch.no_grad()
def gated_indexer(
    layer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    *,
    for_kernel: bool = False,
    **keywords: Any,
) -> Tensor:
    """With `for_kernel`, nothing but our attention sees the picks, so they need not be by score or as wide."""
    x, counts, size = hidden_states, attention_mask, layer.index_kpool
    cache = with_cache_named(keywords).get("cache") if cache is None else cache
    check_cached_keys(layer, cache)
    queries = projected_rows(q_resid, layer.wq_b, [layer.wq_b])
    tokens = torch.cat([layer.k_norm(layer.wk(x)), nn.functional.linear(x, layer.index_kpool_compress_gate)], dim=2)

    def pool(groups: Tensor) -> Tensor:
        values, gates = groups.float().chunk(2, dim=3)
        return quantised_keys(((gates + layer.index_kpool_compress_ape).softmax(dim=2) * values).sum(dim=2), None)

    keys = _pooled_keys(layer, tokens, pool, size, counts, cache)
    weights = layer.weights_proj(x.to(layer.weights_proj.weight.dtype))
    return _pick_tokens(
        quantised_queries(queries, weights, None), keys, counts, x.shape[1], layer.index_topk // size, size,
        gated_width(layer), for_kernel,
    )  # fmt: skip


@torch.no_grad()
def mean_indexer(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    *,
    for_kernel: bool = False,
    **keywords: Any,
) -> Tensor:
    """A pool has the RoPE of its first token, so each token carries its angles. That serves images too."""
    x, counts, size, dim = hidden_states, attention_mask, layer.compress_ratio, layer.index_head_dim
    cache = with_cache_named(keywords).get("cache") if cache is None else cache
    rotated = modeling(layer).apply_rotary_pos_emb
    cos, sin = (angles.expand(len(x), -1, -1) for angles in position_embeddings)
    heads = layer.index_qk_proj(x).unflatten(2, (-1, dim))
    q = rotated(layer.q_layernorm(heads[:, :, :-1]), cos=cos, sin=sin, unsqueeze_dim=2)

    def pool(groups: Tensor) -> Tensor:
        first_cos, first_sin = groups[:, :, 0, dim:].chunk(2, dim=2)
        means = layer.k_layernorm(groups[..., :dim].float().mean(dim=2).to(heads.dtype))
        keys: Tensor = rotated(means[:, None], cos=first_cos, sin=first_sin)[:, 0]
        return keys

    keys = _pooled_keys(layer, torch.cat([heads[:, :, -1], cos, sin], dim=2), pool, size, counts, cache)
    return _pick_tokens(
        lambda rows: (unscaled(q[:, rows]), None), keys, counts, x.shape[1], layer.token_budget // size, size,
        mean_width(layer), for_kernel,
    )  # fmt: skip


def _pooled_keys(
    layer: Any, tokens: Tensor, pool: Callable[[Tensor], Tensor], size: int, counts: Tensor, cache: Any
) -> Tensor:
    """All the keys, with those that `pool` makes of these tokens' groups [B, n, size, ...]."""
    tail = None if cache is None else cache.get_compression_tail(layer.layer_idx)
    groups, tail = modeling(layer).prepare_compression_groups(tokens, counts, size, tail)
    keys = pool(groups)
    if cache is not None:
        keys = cache.update_compressed_states(
            keys, layer.layer_idx, counts, tokens.shape[1], group_size=size, tail=tail, groups=groups
        )
    return keys


def _pick_tokens(
    queries: Queries, keys: Tensor, counts: Tensor, num_rows: int, k: int, size: int, width: int, for_kernel: bool
) -> Tensor:
    """int32 [B, S, width]: the columns of the k best pools, and then those of the open one, each padded with -1."""
    first, end = seen_tokens(counts, num_rows)
    pools = pick(queries, keys, (first // size, end // size), k, by_score=not for_kernel)
    columns = token_columns(counts, (keys.shape[1] + 1) * size)
    offsets = torch.arange(size, dtype=torch.int32, device=keys.device)

    def expand(rows: slice) -> Tensor:
        chosen = pools[:, rows] if for_kernel else nn.functional.pad(pools[:, rows], (0, k - pools.shape[2]), value=-1)
        ends = end[:, rows, None].int()
        tail = ends // size * size + offsets[: width - k * size]
        tokens = [(chosen[..., None] * size + offsets).flatten(2), tail.masked_fill(tail >= ends, -1)]
        return in_columns(torch.cat(tokens, dim=2), columns)

    return in_chunks(end, expand)
