"""Judges prepared queries and keys against the reference's bytes."""

import torch
from torch import Tensor

from kvsieve import reference

from ..harness.contender import POISON
from ..indexer.check import WrongResultError, require, sample_rows
from .inputs import PrepareBatch

_MOST_MOVED = 0.02  # the share of bytes that float32's rounding may change, most of them the last of a scale


class PrepareChecker:
    def __init__(self, batch: PrepareBatch) -> None:
        self._batch = batch

    def prepared(self, result: tuple[Tensor, ...]) -> None:
        """Takes the last layer's cache, its queries' tensors, or both, as the case has them."""
        part = self._batch.case.part
        if part != "queries":
            self._check_keys(result[0])
        if part != "keys":
            self._check_queries(result[part == "both" :])

    def _check_keys(self, cache: Tensor) -> None:
        expected = torch.full_like(cache, POISON)
        reference.prepare_keys(**{**self._batch.key_arguments(cache), "cache": expected})
        _require_near(cache, expected, int((expected != POISON).sum()), "the cache")

    def _check_queries(self, result: tuple[Tensor, ...]) -> None:
        batch, (*codes, weights, seq_lens) = self._batch, result
        layer, rows = batch.of[batch.layers[-1]], sample_rows(batch.rows, (0, batch.rows - 1), batch.device)
        q, expected_weights, lengths = reference.prepare_queries(
            layer.q[rows], layer.weights[rows], batch.positions[rows], batch.rotation,
            format=batch.case.format, tokens_per_key=batch.case.tokens_per_key,
        )  # fmt: skip
        require(seq_lens[rows] == lengths, rows, "has the wrong length")
        require(weights[rows].double().isclose(expected_weights, rtol=1e-4, atol=0), rows, "has the wrong weights")
        for got, expected in zip(codes, q if isinstance(q, tuple) else (q,), strict=True):
            _require_near(got[rows], expected.view(got.dtype), expected.numel(), "the queries")


def _require_near(got: Tensor, expected: Tensor, num_written: int, what: str) -> None:
    if (moved := int((got != expected).sum())) > _MOST_MOVED * num_written:
        raise WrongResultError(f"{moved} of the {num_written} elements of {what} differ from the reference's")
