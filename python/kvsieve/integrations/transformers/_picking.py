"""The indexer on the tensors of `transformers`.

A key is kept as 132 bytes, its FP8 values and then its scale, in int32 [B, T, 33]. The model's own cache holds that
where it would hold its keys [B, T, 128], so whatever grows, reorders or crops the cache does the same to ours. Qwen
and MiniMax-M3 keep their keys as they are, and they are scored in bfloat16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve._calls.prepare import HEAD_DIM
from kvsieve._calls.rope import ROPE_VALUES
from kvsieve.integrations._versions import UnsupportedError
from kvsieve.integrations.transformers._chunks import in_chunks, line_offsets


class Angles(NamedTuple):
    """The model's own cosines and sines for each token, so that every kind of RoPE scaling and of position holds."""

    cos: Tensor  # [B or 1, S, 32]: one for each pair
    sin: Tensor
    interleaved: bool
    last: bool

    def rotation(self, lines: int, rows: slice) -> tuple[Tensor, kvsieve.Rotation]:
        """A table with a line for each of these rows, and the positions that name those lines."""
        pairs = torch.stack([self.cos[:, rows], self.sin[:, rows]], dim=3)
        table = pairs.float().expand(lines, -1, -1, -1).flatten(0, 1).contiguous()
        positions = torch.arange(len(table), dtype=torch.int32, device=table.device)
        return positions, kvsieve.Rotation(table, self.interleaved, self.last)


# For some rows, the queries [B * rows, H, D] in the keys' format, and their weights.
Queries = Callable[[slice], tuple[Tensor, Tensor | None]]


def check_angles(cos: Tensor) -> None:
    if cos.shape[-1] != ROPE_VALUES:
        raise UnsupportedError(f"the model's RoPE turns {cos.shape[-1]} values, expected {ROPE_VALUES}")


def check_cached_keys(indexer: Any, cache: Any) -> None:
    if cache is not None and indexer.layer_idx < len(cache.layers):
        keys = getattr(cache.layers[indexer.layer_idx], "compressed_states", {}).get("indexer")
        if keys is not None and keys.dtype != torch.int32:
            raise UnsupportedError("cache was filled without kvsieve, expected one begun after enable(model)")


def quantised_keys(keys: Tensor, angles: Angles | None) -> Tensor:
    """Turns normalised keys [B, S, 128] into int32 [B, S, 33].

    The model's own module has normalised them, so they are prepared as queries of one head. With a weight of 1, a
    query's weight comes back as its scale.
    """
    lines, rows = keys.shape[:2]
    vectors = keys.reshape(-1, 1, HEAD_DIM).contiguous()
    values, scales = _quantised(vectors, vectors.new_ones(len(vectors), 1), angles, lines, slice(None), 1.0)
    return torch.cat([values[:, 0].view(torch.int32), scales.view(torch.int32)], dim=1).view(lines, rows, -1)


def quantised_queries(queries: Callable[[slice], Tensor], weights: Tensor, angles: Angles | None) -> Queries:
    """`queries` gives [B, rows, H * 128] for some rows, and `weights` is [B, S, H]."""

    def prepare(rows: slice) -> tuple[Tensor, Tensor]:
        q = queries(rows).flatten(0, 1).unflatten(1, (-1, HEAD_DIM)).contiguous()
        return _quantised(q, weights[:, rows].flatten(0, 1), angles, len(weights), rows)

    return prepare


def _quantised(
    q: Tensor, weights: Tensor, angles: Angles | None, lines: int, rows: slice, weight_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    if angles is None:
        positions, rotation = q.new_zeros(len(q), dtype=torch.int32), kvsieve.Rotation(None)
    else:
        positions, rotation = angles.rotation(lines, rows)
    values, scaled, _ = kvsieve.prepare_queries(q, weights, positions, rotation, weight_scale=weight_scale)
    assert isinstance(values, Tensor)
    return values, scaled


def unscaled(vectors: Tensor) -> Tensor:
    """[B, n, ...] as the bfloat16 [B * n, ...] that the kernels score."""
    return vectors.flatten(0, 1).bfloat16().contiguous()


def dequantised_keys(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, T, 128]: the rotated keys that the untouched model would have, up to FP8's rounding."""
    values, scales = _parts(keys)
    vectors: Tensor = values.float() * (scales * HEAD_DIM**-0.5)[:, None]
    # The Hadamard transform is its own inverse.
    for bit in range(HEAD_DIM.bit_length() - 1):
        low, high = vectors.unflatten(1, (-1, 2, 1 << bit)).unbind(dim=2)
        vectors = torch.stack([low + high, low - high], dim=2).flatten(1)
    return vectors.to(dtype).view(*keys.shape[:2], HEAD_DIM)


def _parts(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Copied apart, since keys that are 132 bytes from each other cannot be loaded 16 bytes at a time."""
    keys = keys.flatten(0, 1)
    values, scales = (part.clone(memory_format=torch.contiguous_format) for part in (keys[:, :-1], keys[:, -1]))
    return values.view(torch.float8_e4m3fn), scales.view(torch.float32)


def pick(
    queries: Queries,
    keys: Tensor,
    seen: tuple[Tensor, Tensor],
    k: int,
    *,
    by_score: bool,
    columns: Tensor | None = None,
) -> Tensor:
    """Returns int32 [B, S, min(k, T)]: the places in `keys` that each row picks, and then -1.

    Args:
        keys: int32 [B, T, 33], or floats [B, T, D].
        seen: [B, S] twice: the first key that each row sees, and the end.
        by_score: the best come first, as in the untouched model. Otherwise the places ascend, which saves a sort.
        columns: int32 [B, T], to be returned for the places.
    """
    lines, width = keys.shape[:2]
    k, offsets = min(k, width), line_offsets(lines, width, keys.device)
    values, scales = (unscaled(keys), None) if keys.is_floating_point() else _parts(keys)
    starts, ends = (bound.clamp(0, width) for bound in seen)

    def pick_rows(rows: slice) -> Tensor:
        q, weights = queries(rows)
        first, end = ((bound[:, rows] + offsets).flatten() for bound in (starts, ends))
        scores = q.new_empty(len(q), k, dtype=torch.float32) if by_score else None
        picks = kvsieve.index_topk_flat(
            q, values, scales, weights, first, end, k,
            offsets=starts[:, rows].flatten(), max_seq_len=width, out_scores=scores,
        )  # fmt: skip
        if scores is not None:
            picks = picks.gather(1, scores.argsort(dim=1, descending=True, stable=True))
        picks = picks.view(lines, -1, k)
        return picks if columns is None else in_columns(picks, columns)

    return in_chunks(starts, pick_rows)


def in_columns(tokens: Tensor, columns: Tensor) -> Tensor:
    """Tokens [B, rows, k] by their `token_columns`. -1 stays."""
    return columns.gather(1, tokens.flatten(1).clamp(min=0).long()).view_as(tokens).masked_fill_(tokens < 0, -1)
