"""The indexer on the tensors of `transformers`.

A key is kept as the 132 bytes of a page of one key, in a tensor [B, T, 132]. The model's own cache holds that where it
would hold its keys [B, T, 128], so whatever grows, reorders or crops the cache does the same to ours.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve._library import FP8_KEY_BYTES
from kvsieve._prepare import HEAD_DIM
from kvsieve._rope import ROPE_VALUES
from kvsieve.integrations._versions import UnsupportedError
from kvsieve.integrations.transformers._chunks import in_chunks, line_offsets


class Angles(NamedTuple):
    """The model's own cosines and sines for each token, so that every kind of RoPE scaling and of position holds."""

    cos: Tensor  # [B or 1, S, 32], or with those values twice
    sin: Tensor
    interleaved: bool
    last: bool

    def rotation(self, lines: int, rows: slice) -> tuple[Tensor, kvsieve.Rotation]:
        """A table with a line for each of these rows, and the positions that name those lines."""
        pairs = [part[:, rows, : ROPE_VALUES // 2] for part in (self.cos, self.sin)]
        table = torch.stack(pairs, dim=3).float().expand(lines, -1, -1, -1).flatten(0, 1).contiguous()
        positions = torch.arange(len(table), dtype=torch.int32, device=table.device)
        return positions, kvsieve.Rotation(table, self.interleaved, self.last)


def check_cached_keys(keys: Tensor | None) -> None:
    if keys is not None and keys.dtype != torch.uint8:
        raise UnsupportedError("past_key_values was filled without kvsieve, expected a cache begun after enable(model)")


def quantised_keys(keys: Tensor, norm: kvsieve.Norm, angles: Angles) -> Tensor:
    """Turns projections [B, S, 128] into uint8 [B, S, 132]."""
    lines, rows = keys.shape[:2]
    pages = keys.new_empty(lines * rows, 1, FP8_KEY_BYTES, dtype=torch.uint8)
    if rows > 0:
        positions, rotation = angles.rotation(lines, slice(None))
        q_indptr = torch.arange(2, device=keys.device) * len(positions)
        kvsieve.prepare_keys(pages, keys.flatten(0, 1), positions, positions[None], norm, rotation, q_indptr=q_indptr)
    return pages.view(lines, rows, FP8_KEY_BYTES)


def pick(
    q_proj: Any,
    q_lora: Tensor,
    weights: Tensor,
    angles: Angles,
    keys: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    order: Tensor | None = None,
) -> Tensor:
    """Returns int32 [B, S, min(k, T)]: the columns of `keys` [B, T, 132] that each row picks, ascending, then -1.

    Args:
        q_proj: makes the queries of `q_lora` [B, S, rank].
        weights: [B, S, H].
        starts, ends, order: as in `Visible`. Without an order, the columns are taken as they come.
    """
    lines, width = keys.shape[:2]
    if width == 0:
        return keys.new_empty(lines, q_lora.shape[1], 0, dtype=torch.int32)
    offsets = line_offsets(lines, width, keys.device)
    keys = keys.flatten(0, 1)
    if order is not None:
        keys = keys.index_select(0, (order + offsets).flatten())
    # Copied apart, since keys that are 132 bytes from each other cannot be loaded 16 bytes at a time.
    values = keys[:, :HEAD_DIM].contiguous().view(torch.float8_e4m3fn)
    scales = keys.view(torch.float32)[:, -1].contiguous()

    def pick_rows(rows: slice) -> Tensor:
        q = q_proj(q_lora[:, rows].contiguous()).flatten(0, 1).unflatten(1, (-1, HEAD_DIM))
        prepared = kvsieve.prepare_queries(q, weights[:, rows].flatten(0, 1), *angles.rotation(lines, rows))
        first, end = ((bound[:, rows] + offsets).flatten() for bound in (starts, ends))
        picks: Tensor = kvsieve.index_topk_flat(
            prepared.q, values, scales, prepared.weights, first, end, min(k, width),
            offsets=starts[:, rows].flatten(), max_seq_len=width,
        ).unflatten(0, (lines, -1))  # fmt: skip
        if order is None:
            return picks
        columns = order.int().gather(1, picks.flatten(1).clamp(min=0).long()).view_as(picks)
        return columns.masked_fill_(picks < 0, -1)

    return in_chunks(q_lora, pick_rows)
