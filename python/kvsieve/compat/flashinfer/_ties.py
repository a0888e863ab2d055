"""Selection under either of FlashInfer's rules for equal scores."""

import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

import kvsieve
from kvsieve._core.arguments import check_tensors

from .._logits import check_dtype


class TopKTieBreak(IntEnum):
    """Which of equal scores are picked: any, those at the lower positions, or those at the higher."""

    NONE = 0
    SMALL = 1
    LARGE = 2


def select(
    call: str, tie_break: int, scores: Tensor, k: int, lengths: Tensor | None, starts: Tensor | None, **outputs: Any
) -> Tensor:
    """`kvsieve.topk` with `fill`. `outputs` are its keywords that say what becomes of the picks."""
    if tie_break not in (0, 1, 2):
        raise ValueError(f"{call}: tie_break is {tie_break!r}, expected 0, 1 or 2")
    if tie_break == TopKTieBreak.LARGE:
        # A row has as many marks as it gets picks, so the call below just orders and transforms them.
        scores = _marks_of_later_picks(call, scores, k, lengths, starts)
    return kvsieve.topk(scores, k, lengths, starts=starts, fill=True, **outputs)


def check_matrix(call: str, scores: Tensor) -> None:
    check_tensors(call, ("input",), (scores,))
    if scores.ndim != 2:
        raise ValueError(f"{call}: input has shape {list(scores.shape)}, expected [rows, width]")


def _marks_of_later_picks(call: str, scores: Tensor, k: int, lengths: Tensor | None, starts: Tensor | None) -> Tensor:
    """A matrix like `scores` that is 0 at the picks and -inf elsewhere. In a mirrored row later keys win the ties."""
    check_matrix(call, scores)
    rows, width = scores.shape
    first = _bounded(call, "row_starts", starts, 0, scores)
    end = (first + _bounded(call, "lengths", lengths, width, scores)).clamp(max=width)
    mirrored = kvsieve.topk(scores.flip(1).contiguous(), k, end - first, starts=width - end, fill=True)
    columns = torch.where(mirrored < 0, width, end[:, None] - 1 - mirrored)  # padding goes to a spare column
    return scores.new_full((rows, width + 1), -math.inf, dtype=torch.float16).scatter_(1, columns, 0.0)[:, :width]


def _bounded(call: str, name: str, values: Tensor | None, default: int, scores: Tensor) -> Tensor:
    """A start or a length for each row, as int64 between 0 and the width."""
    rows, width = scores.shape
    if values is None:
        return scores.new_full((rows,), default, dtype=torch.int64)
    check_tensors(call, (name,), (values,))
    check_dtype(call, f"the dtype of {name}", values.dtype, (torch.int32, torch.int64))
    if values.shape not in ((rows,), (rows, 1)) or values.device != scores.device:
        raise ValueError(
            f"{call}: {name} has shape {list(values.shape)} on {values.device}, "
            f"expected [{rows}] on {scores.device} to match input"
        )
    return values.flatten().long().clamp(0, width)
