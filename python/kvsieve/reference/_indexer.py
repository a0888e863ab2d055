"""Scoring keys, and picking the best.

Keys are scored a block at a time: working memory is a few numbers for each key of the longest row, whatever the batch.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve.reference._cache import _MAX_ROW_KEYS, _capacity, _from_fp4, _owners, _Pages, _scale_bytes
from kvsieve.reference._selection import _best

_Query = Tensor | tuple[Tensor, Tensor | None]


def index_scores(
    q: _Query,
    cache: Tensor,
    weights: Tensor | None,
    seq_lens: Tensor,
    block_table: Tensor,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    clean: bool = True,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns float64 scores [T, width], or `out` filled with them. Unseen keys are -inf, with or without `clean`.

    score[t, s] = scale[s] * sum over h of weights[t, h] * relu(q[t, h] . key[s])

    FP4 scales apply inside the dot product instead.
    """
    pages = _pages_of(cache, layout)
    batch = _Batch(q, weights, _paged_rows(pages, seq_lens, block_table, q_indptr, table_rows))
    return batch.scores(block_table.shape[1] * pages.size if max_seq_len is None else max_seq_len, out)


def index_topk(
    q: _Query,
    cache: Tensor,
    weights: Tensor | None,
    seq_lens: Tensor,
    block_table: Tensor,
    k: int,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    out: Tensor | None = None,
    out_positions: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
    out_candidates: Tensor | None = None,
    candidates: Tensor | None = None,
    candidate_size: int = 8,
    keep: tuple[int, int] = (0, 0),
) -> Tensor:
    """Returns the int32 slots [T, k] of each row's k best float64 scores, by ascending position, then -1.

    Equal scores go to the lower position. A row of at most k keys gets every key that it sees; a longer one never gets
    a score of NaN or -inf. With `candidates` a row has only the keys of those blocks. What it sees of its first
    and last `keep` positions ranks above every score.

    `out_candidates` gets a row's last block and the others with the highest maximum, by the same rules.
    """
    if candidates is not None and out_candidates is not None:
        raise ValueError("index_topk: got candidates and out_candidates, expected at most one of them")
    batch = _Batch(q, weights, _paged_rows(_pages_of(cache, layout), seq_lens, block_table, q_indptr, table_rows))
    if out is None:
        out = batch.q.new_empty(len(batch.q), k, dtype=torch.int32)
    for output, padding in ((out, -1), (out_positions, -1), (out_scores, -math.inf), (out_candidates, -1)):
        if output is not None:
            output.fill_(padding)
    for group in batch.scored_groups():
        if out_candidates is not None:
            _write_best_blocks(group, candidate_size, out_candidates)
        seen = group if candidates is None else _among(group, candidates[group.rows], candidate_size)
        _write_picks(seen, k, out, out_positions, out_scores, keep)
    return out


def index_scores_flat(
    q: _Query,
    keys: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
    starts: Tensor,
    ends: Tensor,
    *,
    max_seq_len: int | None = None,
    clean: bool = True,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`index_scores` on flat keys: [T, N] with each key in its own column, or [T, max_seq_len] by position."""
    batch = _Batch(q, weights, _flat_rows(keys, scales, starts, ends))
    return batch.scores(len(keys) if max_seq_len is None else max_seq_len, out, by_slot=max_seq_len is None)


def index_topk_flat(
    q: _Query,
    keys: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    offsets: Tensor | None = None,
    max_seq_len: int | None = None,
    out: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`index_topk` on flat keys: int32 [T, k] positions, counted from starts[t], plus offsets[t], then -1."""
    batch = _Batch(q, weights, _flat_rows(keys, scales, starts, ends))
    if out is None:
        out = batch.q.new_empty(len(batch.q), k, dtype=torch.int32)
    out.fill_(-1)
    if out_scores is not None:
        out_scores.fill_(-math.inf)
    for group in batch.scored_groups():
        _write_picks(group, k, None, out, out_scores)
    if offsets is not None:
        out.copy_(torch.where(out < 0, -1, out + offsets.reshape(-1, 1).long()))
    return out


def _ones(slots: Tensor) -> Tensor:
    """The bytes of the scales of keys that have none."""
    return _scale_bytes(torch.ones(slots.shape, dtype=torch.float32, device=slots.device))


class _UnscaledPages(_Pages):
    def __init__(self, cache: Tensor) -> None:
        self.count, self.size, self.values = len(cache), cache.shape[1], cache.view(torch.uint8).flatten(2)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self.values[slots // self.size, slots % self.size], _ones(slots)


def _pages_of(cache: Tensor, layout: str) -> _Pages:
    return _UnscaledPages(cache) if cache.ndim > 2 and cache.shape[-1] in (128, 256) else _Pages(cache, layout)


def _widened(values: Tensor, dtype: torch.dtype) -> Tensor:
    """From bytes to float64. An infinity counts as NaN."""
    return values.view(dtype).double().nan_to_num(math.nan, math.nan, math.nan)


class _Rows(NamedTuple):
    """Which keys the rows see. The slot of a flat key is its index."""

    lengths: Tensor  # [T]
    slots: Callable[[Tensor, Tensor], Tensor]  # of rows [R, 1] and positions [N]; -1 where the page id is bad
    read: Callable[[Tensor], tuple[Tensor, Tensor]]  # the bytes of the values and of the scales in slots


def _paged_rows(
    pages: _Pages, seq_lens: Tensor, table: Tensor, q_indptr: Tensor | None, table_rows: Tensor | None
) -> _Rows:
    _, lines = _owners(len(seq_lens), q_indptr, table_rows, table)
    lengths = seq_lens.flatten().long().clamp(0, _capacity(pages, table)) * (lines >= 0)
    return _Rows(lengths, lambda rows, positions: pages.slots(table, lines[rows], positions), pages.read)


def _flat_rows(keys: Tensor, scales: Tensor | None, starts: Tensor, ends: Tensor) -> _Rows:
    first, end = (bound.flatten().long().clamp(0, len(keys)) for bound in (starts, ends))
    return _Rows(
        (end - first).clamp(0, _MAX_ROW_KEYS),
        lambda rows, positions: first[rows] + positions,
        lambda slots: (
            keys.view(torch.uint8)[slots],
            _ones(slots) if scales is None else _scale_bytes(scales.flatten()[slots]),
        ),
    )


class _ScoredGroup(NamedTuple):
    """Rows of similar length, padded to the longest."""

    rows: Tensor  # [R]
    lengths: Tensor  # [R]
    slots: Tensor  # [R, longest], -1 where unseen
    scores: Tensor  # [R, longest], -inf where unseen


def _write_picks(
    group: _ScoredGroup,
    k: int,
    out_slots: Tensor | None,
    out_positions: Tensor | None,
    out_scores: Tensor | None,
    keep: tuple[int, int] = (0, 0),
) -> None:
    """The outputs hold their padding already."""
    is_short = (group.lengths <= k)[:, None]
    is_kept = _is_kept(group.lengths, group.slots.shape[1], keep)
    pickable = torch.where(is_short | is_kept, group.slots >= 0, group.scores > -math.inf)
    positions, picked = _best(_ranks(group.scores, is_kept), pickable, k)
    for output, values, padding in (
        (out_slots, group.slots.gather(1, positions), -1),
        (out_positions, positions, -1),
        (out_scores, group.scores.gather(1, positions), -math.inf),
    ):
        if output is not None:
            output[group.rows, : positions.shape[1]] = values.masked_fill(~picked, padding).to(output.dtype)


def _is_kept(lengths: Tensor, width: int, keep: tuple[int, int]) -> Tensor:
    positions = torch.arange(width, device=lengths.device)
    return (positions < lengths[:, None]) & ((positions < keep[0]) | (positions >= lengths[:, None] - keep[1]))


def _ranks(scores: Tensor, is_kept: Tensor) -> Tensor:
    """No finite score comes near 1e300."""
    return scores.clamp(max=1e300).masked_fill(is_kept, math.inf)


def _among(group: _ScoredGroup, candidates: Tensor, size: int) -> _ScoredGroup:
    """The rows with only the keys of their blocks. A length then counts those."""
    positions = torch.arange(group.slots.shape[1], device=candidates.device)
    is_listed = torch.stack([torch.isin(positions // size, blocks.long()) for blocks in candidates])
    lengths = (is_listed & (positions < group.lengths[:, None])).sum(dim=1)
    return _ScoredGroup(group.rows, lengths, group.slots.where(is_listed, -1), group.scores.where(is_listed, -math.inf))


def _write_best_blocks(group: _ScoredGroup, size: int, out: Tensor) -> None:
    count = out.shape[1]
    scores = group.scores.where(group.scores > -math.inf, -math.inf)  # a maximum leaves NaN out
    scores = torch.nn.functional.pad(scores, (0, -scores.shape[1] % size), value=-math.inf)
    maxima = scores.unflatten(1, (-1, size)).amax(dim=2)
    last = (group.lengths[:, None] - 1) // size
    is_earlier = torch.arange(maxima.shape[1], device=out.device) < last
    blocks, chosen = _best(maxima, is_earlier & ((last < count) | (maxima > -math.inf)), count - 1)
    out[group.rows, : blocks.shape[1]] = blocks.where(chosen, -1).to(out.dtype)
    out[group.rows, chosen.sum(dim=1)] = last[:, 0].to(out.dtype)


class _Batch:
    """The inputs of one call."""

    def __init__(self, q: _Query, weights: Tensor | None, rows: _Rows) -> None:
        self.q, q_scales = q if isinstance(q, tuple) else (q, None)
        self.q_scales = None if q_scales is None else _scale_bytes(q_scales.reshape(self.q.shape[:2]))
        heads = self.q.shape[:2]
        self.weights = torch.ones(heads, device=self.q.device) if weights is None else weights.reshape(heads)
        self.rows = rows
        self.keys_per_block = 1 << 18 if self.q.is_cuda else 1 << 12

    def scores(self, width: int, out: Tensor | None, by_slot: bool = False) -> Tensor:
        if out is None:
            out = torch.empty(len(self.q), width, dtype=torch.float64, device=self.q.device)
        out.fill_(-math.inf)
        for group in self.scored_groups(max_length=width):
            scores = group.scores.to(out.dtype)
            if by_slot:
                seen = group.slots >= 0
                out[group.rows[:, None].expand_as(seen)[seen], group.slots[seen]] = scores[seen]
            else:
                out[group.rows, : scores.shape[1]] = scores
        return out

    def scored_groups(self, max_length: int = _MAX_ROW_KEYS) -> Iterator[_ScoredGroup]:
        """Scores the rows that are not empty, longest first, as many at a time as fill a block."""
        lengths, order = self.rows.lengths.clamp(max=max_length).sort(descending=True)
        host_lengths = [length for length in lengths.tolist() if length > 0]
        first = 0
        while first < len(host_lengths):
            longest = host_lengths[first]
            # A query takes as much memory as one key for each head.
            count = max(self.keys_per_block // max(longest, self.q.shape[1]), 1)
            group = slice(first, min(first + count, len(host_lengths)))
            positions = torch.arange(longest, device=self.q.device)
            slots = self.rows.slots(order[group, None], positions).masked_fill(positions >= lengths[group, None], -1)
            blocks = [self._score(order[group], block) for block in slots.split(self.keys_per_block, dim=1)]
            yield _ScoredGroup(order[group], lengths[group], slots, torch.cat(blocks, dim=1))
            first += count

    def _score(self, rows: Tensor, slots: Tensor) -> Tensor:
        values, scales = self.rows.read(slots.clamp(min=0))
        q_values = self.q.view(torch.uint8)[rows]
        weights = self.weights[rows].double()[:, :, None]  # [R, H, 1]
        if self.q_scales is None:
            keys, queries = _widened(values, self.q.dtype), _widened(q_values, self.q.dtype)
            scores = scales.view(torch.float32).double() * (torch.relu(keys @ queries.mT) @ weights)
        else:
            scores = torch.relu(_from_fp4(values, scales) @ _from_fp4(q_values, self.q_scales[rows]).mT) @ weights
        return scores.squeeze(2).masked_fill(slots < 0, -math.inf)
