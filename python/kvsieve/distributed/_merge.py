"""The step between the ranks' candidates and the picks. It knows no process group."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsieve._core.arguments import as_int, check_tensors, exceeds
from kvsieve._core.declare import bind, declare
from kvsieve._core.library import MAX_K, MAX_ROWS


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


def _rows_and_k(positions: Tensor) -> tuple[int, int]:
    shape = positions.shape
    return (shape[1], shape[2]) if len(shape) == 3 and not exceeds(shape[1], MAX_ROWS) and shape[2] <= MAX_K else (0, 0)


def _new_picks(positions: Tensor) -> Tensor:
    return positions.new_empty(_rows_and_k(positions), dtype=torch.int32)


def _new_counts(positions: Tensor) -> Tensor:
    return positions.new_empty(_rows_and_k(positions)[0], dtype=torch.int32)


_RESULTS = {"out": _new_picks, "out_counts": _new_counts, "out_positions": _new_picks}
_check = bind("check_merge_candidates")


def plan_merge(call: str, rank: int, interleave: int | None, **tensors: Any) -> dict[str, Any]:
    """Returns all arguments of `merge_candidates`, outputs included. It raises what that would, and reads no tensor."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    check_tensors(call, tuple(given), tuple(given.values()))
    arguments = {
        **tensors,
        **{name: new(tensors["positions"]) for name, new in _RESULTS.items() if name not in given},
        "rank": as_int(call, "rank", rank),
        "interleave": None if interleave is None else as_int(call, "interleave", interleave),
    }
    _check(**arguments)
    return arguments


@declare(results=_RESULTS, returns=lambda out_positions, out, out_counts: Picks(out_positions, out, out_counts))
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
