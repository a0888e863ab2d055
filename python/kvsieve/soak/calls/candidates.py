"""The candidate blocks of `index_topk`."""

import math

import torch
from torch import Tensor

from kvsieve import reference
from kvsieve.bench.harness.case import pages_of

from ..dice import Dice
from ..trial import Arguments

_MOST_BLOCKS = 4096


def draw_candidates(dice: Dice, rows: int, width: int) -> Arguments:
    """Half of the calls have none."""
    name, size = dice.pick(None, "candidates", None, "out_candidates"), dice.pick(8, 8, 8, 1, 2, 4, 16, 32, 64)
    if name is None:
        return {}
    blocks = pages_of(width, size)
    count = dice.size(min(blocks // dice.pick(1, 4) + 2, _MOST_BLOCKS))
    if name == "out_candidates":
        return {name: dice.output(rows, count), "candidate_size": size}
    return {name: dice.index(dice.spoilt(dice.integers(blocks, rows, count), blocks)), "candidate_size": size}


def is_in_blocks(candidates: Tensor, size: int, width: int) -> Tensor:
    """A mask [T, width] of positions."""
    blocks = pages_of(width, size)
    places = candidates.long().where((candidates >= 0) & (candidates < blocks), blocks)
    is_listed = candidates.new_zeros(len(places), blocks + 1, dtype=torch.bool).scatter_(1, places, True)
    return is_listed.repeat_interleave(size, dim=1)[:, :width]


def write_best_blocks(scores: Tensor, lengths: Tensor, size: int, out: Tensor) -> None:
    count, last = out.shape[1], (lengths - 1) // size
    scores = torch.nn.functional.pad(scores, (0, -scores.shape[1] % size), value=-math.inf)
    maxima = scores.masked_fill(scores.isnan(), -math.inf).unflatten(1, (-1, size)).amax(dim=2)
    earlier = reference.topk(maxima.masked_fill((last < count)[:, None], 0.0), count - 1, last)
    out.fill_(-1)[:, :-1] = earlier
    out.scatter_(1, (earlier >= 0).sum(dim=1, keepdim=True), last[:, None].int())
