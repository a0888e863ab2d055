"""Judges a timed merge against a stable sort of the whole rows."""

import torch
from torch import Tensor

from ..indexer.check import require
from .inputs import MergeBatch


class MergeChecker:
    def __init__(self, batch: MergeBatch) -> None:
        self._batch = batch

    def exact_picks(self, picks: tuple[Tensor, Tensor, Tensor]) -> None:
        batch, (positions, slots, counts) = self._batch, picks
        rows = torch.arange(len(positions), device=batch.device)
        best = batch.whole_scores.sort(dim=1, descending=True, stable=True).indices[:, : batch.case.k]
        expected = best.sort(dim=1).values
        require(positions == expected, rows, "does not have the positions of one card")

        runs, num_ranks = expected // batch.run, len(batch.lengths)
        is_own = runs % num_ranks == batch.rank
        require(counts == is_own.sum(dim=1), rows, "miscounts the rank's own picks")
        own_slots = (runs // num_ranks * batch.run + expected % batch.run).masked_fill(~is_own, -1)
        own_first = (~is_own).to(torch.uint8).sort(dim=1, stable=True).indices
        require(slots == own_slots.gather(1, own_first), rows, "does not have the rank's own slots")
