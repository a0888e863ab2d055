"""Judges a layer's picks by their scores, and its output against the float64 reference on those very picks."""

import math
from functools import cached_property

from torch import Tensor

from kvsieve import reference

from ..attention.check import OutputChecker
from ..indexer.check import TOLERANCE, require
from .inputs import LayerBatch


class LayerChecker(OutputChecker):
    _picks: Tensor

    def __init__(self, batch: LayerBatch) -> None:
        super().__init__(batch.case, batch.device)
        self.batch = batch

    def right(self, result: tuple[Tensor, Tensor], tolerance: float = TOLERANCE) -> float:
        """Takes the picks, in any order. The tolerance is a share of a row's largest score."""
        picks, out = result
        self._picks = picks[self._rows]
        self._require_best(self.batch.scored(self._picks, self._rows).long(), tolerance)
        return self.near(out[:, : self.batch.case.heads])

    def _require_best(self, picks: Tensor, tolerance: float) -> None:
        rows, scores, k = self._rows, self._scores, self.batch.model.k
        is_pick, counts = picks >= 0, (scores > -math.inf).sum(dim=2).clamp(max=k)
        require(is_pick.sum(dim=2) == counts, rows, "has the wrong number of picks")
        ordered = picks.sort(dim=2).values
        require((ordered.diff(dim=2) != 0) | (ordered[..., 1:] < 0), rows, "picks a key twice")
        require(picks < scores.shape[2], rows, "picks a key that it does not see")

        threshold = scores.topk(min(k, scores.shape[2])).values.gather(2, (counts[..., None] - 1).clamp(min=0))
        slack = tolerance * scores.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim=2, keepdim=True)
        good_enough = scores.gather(2, picks.clamp(min=0)) >= threshold - slack
        require(good_enough | ~is_pick, rows, "picks a key that is not among the best k")

    @cached_property
    def _scores(self) -> Tensor:
        return self.batch.scores(self._rows)

    @property
    def _expected(self) -> tuple[Tensor, Tensor]:
        expected: tuple[Tensor, Tensor] = self.batch.attend(reference, self.batch.layers[-1], self._picks, self._rows)
        return expected
