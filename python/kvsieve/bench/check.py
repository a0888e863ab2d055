"""Judges the result of a timed call. Everything runs on the batch's device, and on its last layer."""

import math
from functools import cached_property

import torch
from torch import Tensor

from kvsieve import reference

from .case import PAGE_SIZE, pages_of
from .inputs import Batch

TOLERANCE = 2e-3  # of a row's largest score; FP8 tensor cores add with fewer bits than float32
_SAMPLE_PAGES = 64
_KEYS_PER_SORT = 1 << 25


class WrongResultError(Exception):
    """A call ran, and its result is not what it should be."""


def _require(good: Tensor, complaint: str) -> None:
    """Raises for the first row of `good` [rows, ...] that is not all true."""
    if not good.all():
        row = int((~good).reshape(len(good), -1).any(dim=1).nonzero()[0])
        raise WrongResultError(f"row {row} {complaint}")


def _slack(scores: Tensor) -> Tensor:
    return TOLERANCE * scores.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim=1, keepdim=True)


def check_scorer(batch: Batch) -> None:
    """Compares `index_scores`, which the other checks trust, with the reference on the end of the longest row."""
    row = batch.case.seq_lens.index(batch.longest)
    rows, cache = slice(row, row + 1), batch.layers[-1]
    first_page = max(pages_of(batch.longest) - _SAMPLE_PAGES, 0)
    first = first_page * PAGE_SIZE
    expected = reference.index_scores(
        batch.q[rows], cache, batch.weights[rows], batch.seq_lens[rows] - first, batch.table[rows, first_page:]
    )
    error = (batch.scores(cache, rows)[:, first:] - expected)[:, : batch.longest - first].abs()
    if not (error <= _slack(expected)).all():
        raise WrongResultError(f"index_scores differs from the reference in row {row}")


def check_near_picks(batch: Batch, slots: Tensor, scores: Tensor) -> None:
    """Requires k distinct keys a row, in any order, none of which is clearly worse than the k-th best of `scores`."""
    k = batch.case.k
    picked = slots >= 0
    _require(picked.sum(dim=1) == batch.seq_lens.clamp(max=k), "has the wrong number of picks")

    columns = torch.zeros(batch.layer_pages, dtype=torch.int64, device=batch.device)
    columns[batch.table[batch.in_use].long()] = batch.in_use.nonzero()[:, 1]
    pages = (slots.long() // PAGE_SIZE).clamp(0, batch.layer_pages - 1)
    positions = columns[pages] * PAGE_SIZE + slots % PAGE_SIZE
    seen = (batch.slots(positions) == slots) & (positions < batch.seq_lens[:, None])
    _require(seen | ~picked, "picks a key that it does not see")

    ordered = slots.sort(dim=1).values
    _require((ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0), "picks a key twice")

    threshold = scores.topk(min(k, scores.shape[1]), dim=1, sorted=False).values.amin(dim=1, keepdim=True)
    good_enough = scores.gather(1, positions) >= threshold - _slack(scores)
    _require(good_enough | ~picked, "picks a key that is not among the best k")


class Checker:
    """Checks results against the back end's own scores, which it computes once for all of a case's contenders."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def exact_picks(self, slots: Tensor) -> None:
        _require(slots == self._picks, "is not the top k of index_scores")

    def near_picks(self, slots: Tensor) -> None:
        check_near_picks(self._batch, slots, self._scores)

    def near_scores(self, scores: Tensor) -> None:
        close = (scores - self._scores).abs() <= _slack(self._scores)
        _require(close | (self._scores == -math.inf), "has scores that differ from index_scores")

    @cached_property
    def _scores(self) -> Tensor:
        return self._batch.scores(self._batch.layers[-1])

    @cached_property
    def _picks(self) -> Tensor:
        batch, k = self._batch, self._batch.case.k
        width = batch.table.shape[1] * PAGE_SIZE
        picks = torch.full((batch.rows, k), -1, dtype=torch.int32, device=batch.device)
        step = max(_KEYS_PER_SORT // width, 1)
        for first in range(0, batch.rows, step):
            rows = slice(first, first + step)
            # NaN is never picked, and adding zero turns -0.0 into 0.0.
            scores = batch.scores(batch.layers[-1], rows).nan_to_num(-math.inf, math.inf, -math.inf) + 0.0
            best, positions = (part[:, :k] for part in scores.sort(dim=1, descending=True, stable=True))
            positions = positions.masked_fill(best == -math.inf, width).sort(dim=1).values
            slots = batch.slots(positions.clamp(max=width - 1), rows)
            picks[rows, : positions.shape[1]] = slots.masked_fill(positions == width, -1)
        return picks
