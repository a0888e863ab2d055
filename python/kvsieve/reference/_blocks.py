"""Picking blocks of keys for each head."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kvsieve.reference._indexer import _is_kept, _paged_rows, _ranks, _UnscaledPages, _widened
from kvsieve.reference._selection import _best

_KEYS_AT_ONCE = 1 << 16


def index_topk_blocks(
    q: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    k: int,
    block_size: int,
    *,
    keep: tuple[int, int] = (0, 1),
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns int32 [T, H, k]: the blocks with the highest maximum of q[t, h] . key, ascending, then -1.

    Equal maxima go to the lower block. The `keep` blocks at a row's ends are picked whatever they hold, and so is every
    block of a row with at most k. Any other needs a key with a finite score.
    """
    picks = torch.full((*q.shape[:2], k), -1, dtype=torch.int32, device=q.device)
    for row, maxima in _block_maxima(q, cache, seq_lens, block_table, block_size, q_indptr, table_rows):
        count = maxima.shape[1]
        is_kept = _is_kept(torch.tensor([count], device=q.device), count, keep) | (count <= k)
        blocks, picked = _best(_ranks(maxima, is_kept), is_kept | (maxima > -math.inf), k)
        picks[row, :, : blocks.shape[1]] = blocks.where(picked, -1)
    return picks if out is None else out.copy_(picks)


def _block_maxima(
    q: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    block_size: int,
    q_indptr: Tensor | None,
    table_rows: Tensor | None,
) -> Iterator[tuple[int, Tensor]]:
    """Each row that is not empty, and its float64 maxima [H, blocks]."""
    rows = _paged_rows(_UnscaledPages(cache), seq_lens, block_table, q_indptr, table_rows)

    def score(row: int, positions: Tensor) -> Tensor:
        slots = rows.slots(torch.tensor([[row]], device=q.device), positions)[0]
        keys = _widened(rows.read(slots.clamp(min=0))[0], q.dtype)
        dots = _widened(q[row].view(torch.uint8), q.dtype) @ keys.T
        return dots.where(dots.float().isfinite() & (slots >= 0), -math.inf)

    for row, length in enumerate(rows.lengths.tolist()):
        if length > 0:
            parts = torch.arange(length, device=q.device).split(_KEYS_AT_ONCE)
            scores = torch.cat([score(row, positions) for positions in parts], dim=1)
            scores = torch.nn.functional.pad(scores, (0, -length % block_size), value=-math.inf)
            yield row, scores.view(len(scores), -1, block_size).amax(dim=2)
