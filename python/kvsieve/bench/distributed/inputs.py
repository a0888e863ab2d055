"""The candidates that one rank holds after the ranks have gathered them."""

from dataclasses import dataclass

import torch

import kvsieve

from ..harness.case import Case

_LAUNCHES = 64


@dataclass(frozen=True)
class MergeCase(Case):
    """Equally long rows of float32 scores, of which every rank holds the same number, and more than k."""

    ranks: int = 8
    interleave: int | None = None
    ties: bool = False  # whether scores are rounded, so that many tie at the threshold


class MergeBatch:
    """`layers` are all the same candidates' scores, which stay in L2 as a collective would leave them."""

    def __init__(self, case: MergeCase, device: torch.device) -> None:
        self.case, self.device, self.interleave = case, device, case.interleave
        self.rank = case.ranks // 2
        rows, length = len(case.seq_lens), case.seq_lens[0]
        self.run = case.interleave or length // case.ranks  # the keys that a rank is dealt at a time

        normal = torch.randn(rows, length, device=device, generator=torch.Generator(device).manual_seed(1))
        self.whole_scores = normal.mul_(8).round_() if case.ties else normal
        shards = self.whole_scores.view(rows, -1, case.ranks, self.run).movedim(2, 0).flatten(2).contiguous()
        self.positions = kvsieve.topk(shards.flatten(0, 1), case.k).unflatten(0, (case.ranks, rows))
        self.layers = (shards.gather(2, self.positions.long()),) * _LAUNCHES
        self.lengths = torch.full((case.ranks, rows), shards.shape[2], dtype=torch.int32, device=device)
        self.slots = self.positions[self.rank].clone()  # a key's slot is its position on its rank
