"""Deals the keys of a batch out to ranks, and compares their picks with those from the whole batch."""

import dataclasses
import math

import torch

import kvsieve
from support.inputs import Batch, split_cache


@dataclasses.dataclass(frozen=True)
class Shard:
    batch: Batch  # of this rank's keys, in a cache of its own
    whole_slots: torch.Tensor  # for each of its slots, the key's slot in the whole batch


def owners(whole, num_ranks, interleave, cuts):
    """The rank of each position of each table line. Contiguous shards end at `cuts`, as shares of the request."""
    positions = torch.arange(whole.table_keys, device=whole.device).expand(len(whole.block_table), -1)
    if interleave is not None:
        return positions // interleave % num_ranks
    cuts = torch.tensor(cuts or [(rank + 1) / num_ranks for rank in range(num_ranks - 1)], device=whole.device)
    return (positions[:, :, None] >= request_lengths(whole)[:, None, None] * cuts).sum(dim=2)


def request_lengths(whole):
    lengths = whole.lengths()
    return lengths.new_zeros(len(whole.block_table)).scatter_reduce(0, whole.lines().clamp(min=0), lengths, "amax")


def shard(whole, rank, num_ranks, interleave=None, cuts=None):
    size, positions = whole.page_size, torch.arange(whole.table_keys, device=whole.device)
    held = (owners(whole, num_ranks, interleave, cuts) == rank) & (positions < request_lengths(whole)[:, None])
    width = -(-int(held.sum(dim=1).max()) // size)
    table = torch.arange(len(held) * width, device=whole.device).flip(0).view(len(held), width)
    lines, places = held.nonzero(as_tuple=True)
    local = held.cumsum(dim=1)[lines, places] - 1
    pages, offsets = table[lines, local // size], local % size
    sources = whole.block_table[lines, places // size].long() * size + places % size

    cache = whole.cache.new_full((table.numel(), *whole.cache.shape[1:]), 0xFF)
    whole_slots = torch.full((table.numel() * size,), -1, device=whole.device)
    if len(sources) > 0:
        for part, values in zip(split_cache(cache), whole.keys_in(sources), strict=True):
            part[pages, offsets] = values
        whole_slots[pages * size + offsets] = sources
    lengths = (held[whole.lines()] & (positions < whole.lengths()[:, None])).sum(dim=1)
    return Shard(whole.replace(cache=cache, block_table=table.int(), seq_lens=lengths.int()), whole_slots)


def pick(batch, k):
    """The positions, scores and slots of a batch's picks."""
    positions = torch.empty(len(batch.q), k, dtype=torch.int32, device=batch.device)
    scores = torch.empty(len(batch.q), k, device=batch.device)
    return positions, scores, batch.call(kvsieve.index_topk, k, out_positions=positions, out_scores=scores)


def poisoned_outputs(device, rows, k):
    outputs = {name: torch.full((rows, k), -7, dtype=torch.int32, device=device) for name in ("out", "out_positions")}
    counts = torch.full((rows,), -7, dtype=torch.int32, device=device)
    return outputs | {"out_counts": counts, "out_scores": torch.full((rows, k), -7.0, device=device)}


def assert_same(actual, expected, what):
    wrong = ((actual != expected) & ~(actual.isnan() & expected.isnan())).nonzero()
    assert len(wrong) == 0, f"{what} differ in {len(wrong)} places, first at {wrong[0].tolist()}"


def packed(values, kept, padding=-1):
    order = (~kept).to(torch.uint8).sort(dim=1, stable=True).indices
    return values.masked_fill(~kept, padding).gather(1, order)


def check_against_whole(picks, scores, own, expected):
    """`expected` is `pick` of the whole batch, and `own` the shard of the rank that got `picks` and `scores`."""
    positions, whole_scores, whole_slots = expected
    assert_same(picks.positions, positions, "positions")
    assert_same(scores, whole_scores, "scores")
    is_own = torch.isin(whole_slots, own.whole_slots) & (whole_slots >= 0)
    assert_same(picks.counts, is_own.sum(dim=1), "counts")
    translation = torch.cat([own.whole_slots, own.whole_slots.new_full((1,), -1)])
    assert_same(translation[picks.slots.long()], packed(whole_slots, is_own), "slots")


def short_rows(device, k):
    """Rows around k keys in all, whose NaN and -inf are picked or not by that length alone."""
    values = torch.tensor([math.nan, 1.0, -math.inf, 2.0, 1.0], device=device)
    return [values[torch.arange(length, device=device) % 5] for length in (0, 1, k - 1, k, k + 1, 2 * k)]
