"""What can be timed on gathered candidates."""

import torch
from torch import Tensor

from kvsieve.distributed import Picks, merge_candidates

from ..harness.contender import Call, Contender
from .check import MergeChecker
from .inputs import MergeBatch


def _kvsieve(batch: MergeBatch) -> dict[str, Call]:
    positions, slots, counts = map(torch.empty_like, (batch.slots, batch.slots, batch.lengths[0]))

    def call(scores: Tensor) -> Picks:
        return merge_candidates(
            batch.positions, scores, batch.lengths, batch.slots, batch.rank,
            interleave=batch.interleave, out=slots, out_counts=counts, out_positions=positions,
        )  # fmt: skip

    return {"": call}


MERGE_CONTENDERS = (
    Contender("kvsieve-merge", "kvsieve, merge of candidates", _kvsieve, MergeChecker.exact_picks, jobs=("merge",)),
)
