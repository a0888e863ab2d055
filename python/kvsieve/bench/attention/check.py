"""Judges a timed attention call against the float64 reference, on the batch's last layer."""

import math
import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from functools import cached_property

import torch
from torch import Tensor

from kvsieve import reference

from ..harness.case import Case
from ..harness.contender import POISON, Result
from ..indexer.check import require
from .inputs import SM_SCALE, AttentionBatch

_TOLERANCE = 0.02  # of the norm of a head's output, and of its log-sum-exp; rounding to bfloat16 takes a tenth of it
_SAMPLE_ROWS = 24


class OutputChecker(ABC):
    """Runs the reference once for all of a case's contenders, on the first, last and longest rows and a sample."""

    def __init__(self, case: Case, device: torch.device) -> None:
        count = len(case.seq_lens)
        sample = random.Random(0).sample(range(count), min(count, _SAMPLE_ROWS))
        self._sample = sorted({0, count - 1, case.seq_lens.index(max(case.seq_lens)), *sample})
        self._rows = torch.tensor(self._sample, device=device)

    def near(self, result: Result) -> float:
        """Takes the output, with or without its base-2 log-sum-exp. Returns its error as a share of its norm."""
        out, lse = result if isinstance(result, tuple) else (result, None)
        expected, expected_lse = self._expected
        every_row = torch.arange(len(out), device=out.device)
        require((out != POISON).any(dim=2) & out.isfinite().all(dim=2), every_row, "is not all written and finite")
        errors, norms = (out[self._rows] - expected).norm(dim=2), expected.norm(dim=2)
        require(errors <= _TOLERANCE * norms, self._rows, "has an output that differs from the reference")
        if lse is not None:
            require((lse != POISON).any(dim=1) & lse.isfinite().all(dim=1), every_row, "has no finite log-sum-exp")
            require((lse[self._rows] - expected_lse).abs() <= _TOLERANCE, self._rows, "has the wrong log-sum-exp")
        return float(errors.norm() / norms.norm())

    @cached_property
    @abstractmethod
    def _expected(self) -> tuple[Tensor, Tensor]:
        """The reference's output and log-sum-exp on the sampled rows."""


class AttentionChecker(OutputChecker):
    def __init__(self, batch: AttentionBatch) -> None:
        super().__init__(batch.case, batch.device)
        self._batch = batch

    def near_by_request(self, result: tuple[Tensor, Tensor]) -> float:
        """Takes FlashMLA's output [B, S, H, 512] and its log-sum-exp [B, H, S] in base e."""
        out, lse = result
        return self.near((out.flatten(0, 1), lse.mT.flatten(0, 1) / math.log(2)))

    @cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        """Each sampled row is a request of its own."""
        batch, rows = self._batch, self._rows
        ends = [request.stop for request in batch.case.requests]
        table = batch.table[batch.ints([bisect_right(ends, row) for row in self._sample])]
        lengths = batch.ints([batch.case.seq_lens[row] for row in self._sample])
        ckv, kpe = batch.keys[batch.layers[-1]]
        return reference.mla_attention(
            batch.q_nope[rows], batch.q_pe[rows], ckv, kpe, None, None, table, SM_SCALE, kv_lens=lengths
        )
