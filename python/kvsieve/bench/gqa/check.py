"""Judges timed picks or attention against the float64 reference, on the batch's last layer."""

from functools import cached_property
from typing import Any

from torch import Tensor

from kvsieve import reference

from ..attention.check import OutputChecker
from ..harness.contender import Result
from ..indexer.check import require
from .inputs import GqaBatch


class GqaChecker(OutputChecker):
    def __init__(self, batch: GqaBatch) -> None:
        super().__init__(batch.case, batch.device)
        self._batch = batch

    def right(self, result: Result) -> float | None:
        if not isinstance(result, Tensor):
            return self.near(result)
        require(result[self._rows] == self._expected, self._rows, "has not the reference's picks")
        return None

    @cached_property
    def _expected(self) -> Any:
        return self._batch.call(reference, self._batch.layers[-1], self._rows)
