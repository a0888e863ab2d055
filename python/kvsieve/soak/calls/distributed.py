"""`distributed.merge_candidates`, which must give the picks of one card that held all the keys."""

import math

import torch

from kvsieve import distributed, reference

from ..dice import Dice
from ..trial import Arguments, Trial, accept, is_near
from .indexer import draw_k
from .registry import recipe


@recipe("distributed.merge_candidates")
def merge_candidates(dice: Dice) -> Trial:
    ranks, interleave = dice.pick(2, 8, dice.size(64)), dice.pick(None, None, 1, 5, 64)
    rank, rows, width = dice.size(ranks) - 1, dice.size(4 + dice.scale // 2), dice.size(1024 * dice.scale)
    k = min(draw_k(dice, width), 512 * dice.scale // ranks)
    whole = dice.scores(rows, width, k)
    totals = dice.ints(dice.lengths(rows, width, k)).clamp(0, width)

    # `places` [ranks, T, local width] are the positions in the whole row of each rank's keys.
    if interleave is None:
        ends = (dice.uniform(ranks, rows).sort(dim=0).values * totals).long()
        ends[-1] = totals
        lengths = ends.diff(dim=0, prepend=torch.zeros_like(ends[:1]))
        places = (ends - lengths)[:, :, None] + dice.arange(max(int(lengths.max()), 1))
    else:
        lengths = torch.stack([distributed.local_lengths(totals, other, ranks, interleave) for other in range(ranks)])
        local = dice.arange(max(int(lengths.max()), 1))
        runs = local // interleave * ranks + dice.arange(ranks)[:, None, None]
        places = (runs * interleave + local % interleave).expand(-1, rows, -1)
    shards = whole.expand(ranks, -1, -1).gather(2, places.clamp(max=width - 1))
    positions = reference.topk(shards.flatten(0, 1), k, lengths.flatten()).unflatten(0, (ranks, rows))
    picked, is_padding = positions.long().clamp(min=0), positions < 0
    slots = dice.integers(1 << 30, rows, k, dtype=torch.int32).masked_fill(is_padding[rank], -1)

    def expect(got: Arguments, wanted: Arguments) -> None:
        best = reference.topk(whole, k, totals, out=wanted["out_positions"]).long()
        is_pick = torch.zeros(rows, width + 1, dtype=torch.bool, device=dice.device).scatter_(1, best + 1, True)[:, 1:]
        is_own = is_pick.gather(1, places[rank].gather(1, picked[rank]).clamp(max=width - 1)) & ~is_padding[rank]
        own_first = (~is_own).int().argsort(dim=1, stable=True)
        wanted["out"].copy_(slots.masked_fill(~is_own, -1).gather(1, own_first))
        wanted["out_counts"].copy_(is_own.sum(dim=1))
        if (scores := wanted["out_scores"]) is not None:
            scores.copy_(whole.gather(1, best.clamp(min=0)).masked_fill(best < 0, -math.inf))
            accept(got["out_scores"], scores, is_near(got["out_scores"], scores, 0.0))

    arguments = {
        "positions": positions,
        "scores": shards.gather(2, picked).masked_fill(is_padding, -math.inf),
        "lengths": dice.index(lengths),
        "slots": slots,
        "rank": rank,
        "interleave": interleave,
        "out": dice.output(rows, k),
        "out_counts": dice.output(rows),
        "out_positions": dice.output(rows, k),
        "out_scores": dice.optional_output(rows, k, dtype=torch.float32),
    }
    return Trial(arguments, expect)
