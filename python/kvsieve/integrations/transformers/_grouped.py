"""The `forward` of the grouped-query attention layers of Qwen and MiniMax-M3."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kvsieve
from kvsieve.integrations.transformers._attending import MAX_HEADS, as_slots, distinct, modeling, own_attention
from kvsieve.integrations.transformers._blocks import Blocks
from kvsieve.integrations.transformers._chunks import projected_chunks
from kvsieve.integrations.transformers._forwards import is_only_ours
from kvsieve.integrations.transformers._masks import cached_width, check_counts

HEAD_DIMS = (128, 256)


def gated_attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Qwen's. All heads share the picks, and the queries' projection also gives a gate for each result."""
    x = hidden_states
    check_counts(attention_mask, x, cached_width(layer, x, cache))
    q, gates = layer.q_proj(x).unflatten(2, (-1, 2 * layer.head_dim)).chunk(2, dim=3)
    q, keys, values = _heads(layer, x, q, position_embeddings, cache)
    is_private = is_only_ours(layer.indexer)
    picks = layer.indexer(
        hidden_states=x, position_embeddings=position_embeddings, attention_mask=attention_mask, cache=cache,
        **({"for_kernel": True} if is_private else keywords),
    )  # fmt: skip
    return _output(layer, q, keys, values, lambda rows: picks[:, rows], gates), None


def block_attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """MiniMax-M3's. Its blocks go to the kernel as columns, since padding may lie within them."""
    x = hidden_states
    check_counts(attention_mask, x, cached_width(layer, x, cache))
    q, keys, values = _heads(layer, x, layer.q_proj(x).unflatten(2, (-1, layer.head_dim)), position_embeddings, cache)
    is_private = is_only_ours(layer.indexer)
    picks = layer.indexer(
        x, position_embeddings, attention_mask, cache, **({"for_kernel": True} if is_private else keywords)
    )
    seen = Blocks(layer.config.index_block_size, attention_mask, x.shape[1])

    def columns(rows: slice) -> Tensor:
        return seen.columns(picks[:, rows], rows) if is_private else picks[1][:, :, rows].transpose(1, 2)

    return _output(layer, q, keys, values, columns), None


def _heads(
    layer: Any, x: Tensor, q: Tensor, angles: tuple[Tensor, Tensor], cache: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The finished queries [B, H, S, D], and all the keys and values [B, G, T, D] with those of these rows."""
    q = layer.q_norm(q).transpose(1, 2)
    keys = layer.k_norm(layer.k_proj(x).unflatten(2, (-1, layer.head_dim))).transpose(1, 2)
    values = layer.v_proj(x).unflatten(2, (-1, layer.head_dim)).transpose(1, 2)
    q, keys = modeling(layer).apply_rotary_pos_emb(q, keys, *angles)
    if cache is not None:
        keys, values = cache.update(keys, values, layer.layer_idx)
    return q, keys, values


def _output(
    layer: Any, q: Tensor, keys: Tensor, values: Tensor, columns: Callable[[slice], Tensor], gates: Tensor | None = None
) -> Tensor:
    """`columns` gives some rows' picks: [B, rows, k] for all key heads, or [B, rows, G, k]."""
    dtype = values.dtype
    fits = layer.head_dim in HEAD_DIMS and q.shape[1] <= MAX_HEADS and dtype in (torch.bfloat16, torch.float16)
    keys = keys.to(dtype)

    def attend(rows: slice) -> Tensor:
        # Always sorted: their order decides a GPU's rounding, and with it some picks of the next layer.
        picks = distinct(columns(rows), keys.shape[2])
        if fits:
            # Each line of the batch is one page.
            slots = as_slots(picks.flatten(2), keys).unflatten(1, picks.shape[2:])
            heads = q[:, :, rows].transpose(1, 2).flatten(0, 1).to(dtype).contiguous()
            out = kvsieve.sparse_attention(heads, keys.transpose(1, 2), values.transpose(1, 2), slots, layer.scaling)[0]
            out = out.unflatten(0, (len(q), -1))
        else:
            if picks.ndim == 4:
                picks = picks.transpose(1, 2).repeat_interleave(layer.num_key_value_groups, dim=1)
            out = own_attention(layer, q[:, :, rows], keys, values, picks)
        return (out if gates is None else out * gates[:, rows].sigmoid()).flatten(2)

    return projected_chunks(q[:, 0], attend, layer.o_proj, [layer.o_proj])
