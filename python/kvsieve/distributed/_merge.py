"""The step between the ranks' candidates and the picks. It knows no process group."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve._core.arguments import as_int, check_tensors, exceeds
from kvsieve._core.library import LIBRARY, MAX_K, MAX_ROWS
from kvsieve.distributed import _ops

_NAMES = ("positions", "scores", "lengths", "slots", "out", "out_counts", "out_positions", "out_scores")


class Picks(NamedTuple):
    """All int32.

    Attributes:
        positions: [T, k], each row's picks as positions in the whole request, ascending and then -1. They are the same
            on every rank.
        slots: [T, k], the slots of those that this rank holds, in the same order, packed at the front and then -1.
        counts: [T], how many this rank holds.
    """

    positions: Tensor
    slots: Tensor
    counts: Tensor


class Merge(NamedTuple):
    """The library's arguments, in its order."""

    positions: Tensor
    scores: Tensor
    lengths: Tensor
    slots: Tensor
    rank: int
    interleave: int | None
    out: Tensor
    out_counts: Tensor
    out_positions: Tensor
    out_scores: Tensor | None

    def check(self) -> None:
        """Raises what `run` would for bad arguments, and reads no tensor."""
        LIBRARY.check_merge_candidates(*self)

    def run(self) -> Picks:
        _ops.merge_candidates(*self)
        return Picks(self.out_positions, self.out, self.out_counts)


def plan_merge(
    call: str,
    candidates: tuple[Tensor, Tensor, Tensor, Tensor],
    rank: int,
    interleave: int | None,
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None],
) -> Merge:
    """Checks what kind of objects the arguments are, and allocates the outputs that are left out."""
    check_tensors(call, _NAMES, candidates, outputs)
    positions = candidates[0]
    fits = positions.dim() == 3 and not exceeds(positions.shape[1], MAX_ROWS) and positions.shape[2] <= MAX_K
    rows, k = positions.shape[1:] if fits else (0, 0)

    def given_or_new(tensor: Tensor | None, *shape: int) -> Tensor:
        return positions.new_empty(shape, dtype=torch.int32) if tensor is None else tensor

    return Merge(
        *candidates,
        as_int(call, "rank", rank),
        None if interleave is None else as_int(call, "interleave", interleave),
        given_or_new(outputs[0], rows, k),
        given_or_new(outputs[1], rows),
        given_or_new(outputs[2], rows, k),
        outputs[3],
    )


def merge_candidates(
    positions: Tensor,
    scores: Tensor,
    lengths: Tensor,
    slots: Tensor,
    rank: int,
    *,
    interleave: int | None = None,
    out: Tensor | None = None,
    out_counts: Tensor | None = None,
    out_positions: Tensor | None = None,
    out_scores: Tensor | None = None,
) -> Picks:
    """Turns what `kvsieve.index_topk` gave each rank for its own keys into the picks over all the keys.

    This is the last step of `index_topk`, for callers that move the candidates themselves.

    Args:
        positions: int32 [ranks, T, k], each rank's `out_positions`, with 1 to 64 ranks.
        scores: float32 [ranks, T, k], each rank's `out_scores`.
        lengths: int32 or int64 [ranks, T], each rank's `seq_lens`.
        slots: int32 [T, k], the result of this rank's call.
        rank: this rank.
        interleave, out, out_counts, out_positions, out_scores: as in `index_topk`.
    """
    outputs = (out, out_counts, out_positions, out_scores)
    return plan_merge("merge_candidates", (positions, scores, lengths, slots), rank, interleave, outputs).run()
