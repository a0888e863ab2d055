"""Judges a timed sparse attention call, or a whole step, on the batch's last layer."""

import math
from functools import cached_property

from torch import Tensor

from kvsieve import reference

from ..attention.check import OutputChecker
from ..attention.inputs import SM_SCALE
from ..harness.case import LATENT_DIM
from ..indexer.check import Checker
from .inputs import SparseBatch, StepBatch


class SparseChecker(OutputChecker):
    """Expects attention over these slots, which by default are the batch's own."""

    def __init__(self, batch: SparseBatch, slots: Tensor | None = None) -> None:
        super().__init__(batch.case, batch.device)
        self._batch = batch
        self._slots = batch.slots if slots is None else slots

    def near_padded(self, result: tuple[Tensor, ...]) -> float:
        """Takes what either of FlashMLA's sparse calls returns: padded heads, and last the log-sum-exp in base e."""
        rows, heads = self._batch.rows, self._batch.case.heads
        out, lse = result[0].reshape(rows, -1, LATENT_DIM), result[-1].reshape(rows, -1)
        return self.near((out[:, :heads], lse[:, :heads] / math.log(2)))

    @cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        (q_nope, q_pe, ckv, kpe), keywords = self._batch.arguments(self._batch.layers[-1], self._rows)
        return reference.sparse_mla_attention(q_nope, q_pe, ckv, kpe, self._slots[self._rows], SM_SCALE, **keywords)


class StepChecker:
    """Takes the picks and then attention's results. Near ties may go either way, so those are judged on these picks."""

    def __init__(self, batch: StepBatch) -> None:
        self._batch = batch
        self._picks = Checker(batch.indexer)

    def exact_picks(self, result: tuple[Tensor, ...]) -> float:
        self._picks.exact_picks(result[0])
        return SparseChecker(self._batch.attention, result[0]).near(result[1:])

    def near_picks_padded(self, result: tuple[Tensor, ...]) -> float:
        self._picks.near_picks(result[0])
        return SparseChecker(self._batch.attention, result[0]).near_padded(result[1:])
