"""Score patterns that are hard for a selection kernel. Each gives the scores that a batch's rows should have."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Draw(NamedTuple):
    """What a pattern is made from. The tensors are float32 [rows, length]."""

    position: Tensor
    normal: Tensor
    uniform: Tensor
    k: int

    @property
    def length(self) -> int:
        return self.position.shape[1]

    def about(self, count: float) -> Tensor:
        """A mask of about `count` random keys in each row."""
        return self.uniform < count / self.length


# A score is a product, scale * sum. With a mantissa just above 1, every sum has a scale that gives it exactly.
_LAST_BIT = 2.0**-23


def _mostly_zero(draw: Draw) -> Tensor:
    """99% zeros. Fewer than k of the rest are positive, so that the threshold falls among the zeros."""
    signed = torch.where(draw.about(draw.k / 2), draw.normal.abs(), -draw.normal.abs())
    return torch.where(draw.about(draw.length / 100), signed, 0.0)


def _non_finite(draw: Draw) -> Tensor:
    scores = draw.normal.masked_fill(draw.uniform > 0.98, -math.inf).masked_fill(draw.uniform > 0.99, math.nan)
    return scores.masked_fill(draw.about(draw.k / 8), math.inf)


def _clustered(draw: Draw) -> Tensor:
    """The best k are neighbours, in as few pages as can hold them."""
    offset = draw.position - draw.length // 2
    return draw.normal + 16.0 * ((offset >= 0) & (offset < draw.k))


PATTERNS: dict[str, Callable[[Draw], Tensor]] = {
    "last-bits": lambda draw: 1.0 + (draw.uniform * 255).ceil() * _LAST_BIT,
    "last-4-bits": lambda draw: 1.0 + (draw.uniform * 15).ceil() * _LAST_BIT,
    "equal": lambda draw: torch.full_like(draw.normal, 1.0 + _LAST_BIT),
    "mostly-zero": _mostly_zero,
    "huge": lambda draw: 1e5 + 1e6 * draw.normal.abs(),
    "tiny": lambda draw: 1e-9 * draw.normal,
    "negative": lambda draw: -1.0 - draw.normal.abs(),
    "signed-zeros": lambda draw: 0.0 * draw.normal,
    "subnormal": lambda draw: 1e-39 * draw.normal,
    "non-finite": _non_finite,
    "few-pickable": lambda draw: torch.where(draw.about(draw.k / 2), draw.normal, -math.inf),
    "rising": lambda draw: 1.0 + draw.position,
    "falling": lambda draw: draw.length - draw.position,
    "clustered": _clustered,
    "40-clusters": lambda draw: draw.normal + 16.0 * (draw.position % (draw.length // 40) < 64),
    "recency": lambda draw: draw.normal + 4.0 * draw.position / draw.length,
}
