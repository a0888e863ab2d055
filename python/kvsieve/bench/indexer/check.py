"""Judges the result of a timed call. Everything runs on the batch's device, and on its last layer."""

import math
import random
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from kvsieve import reference

from ..harness.case import pages_of
from .inputs import Batch

TOLERANCE = 2e-3  # of a row's largest score; FP8 tensor cores add with fewer bits than float32
_SAMPLE_KEYS = 4096
_KEYS_PER_SORT = 1 << 25
_MAX_FULLY_CHECKED_ROWS = 512
_SAMPLE_ROWS = 64


class WrongResultError(Exception):
    """A call ran, and its result is not what it should be."""


def require(good: Tensor, rows: Tensor, complaint: str) -> None:
    """Raises for the first of `rows` whose line of `good` is not all true."""
    if not good.all():
        first = (~good).reshape(len(good), -1).any(dim=1).nonzero()[0]
        raise WrongResultError(f"row {int(rows[first])} {complaint}")


def _slack(scores: Tensor) -> Tensor:
    return TOLERANCE * scores.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim=1, keepdim=True)


def check_scorer(batch: Batch) -> None:
    """Compares `index_scores`, which the other checks trust, with the reference on the end of the longest row."""
    row = batch.case.seq_lens.index(batch.longest)
    rows, cache, page_size = slice(row, row + 1), batch.layers[-1], batch.case.page_size
    first_page = pages_of(max(batch.longest - _SAMPLE_KEYS, 0), page_size)
    first = first_page * page_size
    table = batch.table[batch.request_of_row[rows], first_page:]
    expected = reference.index_scores(
        batch.queries(rows), cache, batch.weights[rows], batch.seq_lens[rows] - first, table
    )
    error = (batch.scores(cache, rows)[:, first:] - expected)[:, : batch.longest - first].abs()
    if not (error <= _slack(expected)).all():
        raise WrongResultError(f"index_scores differs from the reference in row {row}")


def sample_rows(count: int, edges: Iterable[int], device: torch.device) -> Tensor:
    """Every row, or of a large batch the edges and a random sample."""
    if count <= _MAX_FULLY_CHECKED_ROWS:
        return torch.arange(count, device=device)
    return torch.tensor(sorted({*edges, *random.Random(0).sample(range(count), _SAMPLE_ROWS)}), device=device)


def best_positions(scores: Tensor, k: int) -> Tensor:
    """The contract's picks among all of each row's scores: [rows, min(k, width)], ascending and then -1."""
    width = scores.shape[1]
    # NaN is never picked, and adding zero turns -0.0 into 0.0.
    ranked = scores.float().nan_to_num(-math.inf, math.inf, -math.inf) + 0.0
    best, positions = (half[:, :k] for half in ranked.sort(dim=1, descending=True, stable=True))
    positions = positions.masked_fill(best == -math.inf, width).sort(dim=1).values
    return positions.masked_fill(positions == width, -1)


class Checker:
    """Checks results against the back end's own scores, which it computes once for all of a case's contenders."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        edges = (row for rows in batch.case.requests for row in (rows[0], rows[-1]))
        self.rows = sample_rows(batch.rows, edges, batch.device)

    def exact_picks(self, slots: Tensor) -> None:
        require(slots >= -1, torch.arange(len(slots), device=slots.device), "is not all written")
        require(slots[self.rows] == self._picks, self.rows, "is not the top k of index_scores")

    def exact_positions(self, positions: Tensor) -> None:
        """The same for a flat call on one prompt."""
        table, page_size = self.batch.table[0], self.batch.case.page_size
        inside = (positions >= 0) & (positions < self.batch.width)
        slots = table[positions * inside // page_size] * page_size + positions % page_size
        self.exact_picks(torch.where(inside, slots, positions))

    def near_picks(self, slots: Tensor, scores: Tensor | None = None) -> None:
        """Requires k distinct keys a row, in any order, none of which is clearly worse than the k-th best.

        `scores`, if given, are trusted in place of the back end's.
        """
        batch, rows, k, page_size = self.batch, self.rows, self.batch.case.k, self.batch.case.page_size
        slots, lengths = slots[rows], batch.seq_lens[rows]
        scores = self.scores if scores is None else scores[rows]
        picked = slots >= 0
        require(picked.sum(dim=1) == lengths.clamp(max=k), rows, "has the wrong number of picks")

        columns = torch.zeros(batch.layer_pages, dtype=torch.int64, device=batch.device)
        columns[batch.table[batch.in_use].long()] = batch.in_use.nonzero()[:, 1]
        pages = (slots.long() // page_size).clamp(0, batch.layer_pages - 1)
        positions = columns[pages] * page_size + slots % page_size
        seen = (batch.slots(positions, rows) == slots) & (positions < lengths[:, None])
        require(seen | ~picked, rows, "picks a key that it does not see")

        ordered = slots.sort(dim=1).values
        require((ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0), rows, "picks a key twice")

        threshold = scores.topk(min(k, scores.shape[1]), dim=1, sorted=False).values.amin(dim=1, keepdim=True)
        good_enough = scores.gather(1, positions) >= threshold - _slack(scores)
        require(good_enough | ~picked, rows, "picks a key that is not among the best k")

    def exact_scores(self, scores: Tensor) -> None:
        self._require_where_seen(scores[self.rows] == self.scores)

    def near_scores(self, scores: Tensor) -> None:
        self._require_where_seen((scores[self.rows] - self.scores).abs() <= _slack(self.scores))

    def _require_where_seen(self, good: Tensor) -> None:
        require(good | (self.scores == -math.inf), self.rows, "has scores that differ from index_scores")

    @cached_property
    def scores(self) -> Tensor:
        return self.batch.scores(self.batch.layers[-1], self.rows)

    @cached_property
    def _picks(self) -> Tensor:
        batch, k = self.batch, self.batch.case.k
        picks = torch.full((len(self.rows), k), -1, dtype=torch.int32, device=batch.device)
        step = max(_KEYS_PER_SORT // batch.width, 1)
        for rows, part in zip(self.rows.split(step), picks.split(step), strict=True):
            positions = best_positions(batch.scores(batch.layers[-1], rows), k)
            part[:, : positions.shape[1]] = batch.slots(positions.clamp(min=0), rows).masked_fill(positions < 0, -1)
        return picks
