"""What the preparation calls share: their rows' positions, their places in a cache, and the RoPE table."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

import kvsieve
from kvsieve.bench.harness.case import pages_of

from ..dice import Dice
from ..trial import Arguments
from .paging import draw_paging

NUM_POSITIONS = 1024


class Rows(NamedTuple):
    positions: Tensor
    starts: list[int]  # each request's first position
    placement: Arguments  # a table or slots
    num_slots: int


def draw_rope_table(dice: Dice) -> Tensor:
    """At times planar."""
    table = kvsieve.rope_table(NUM_POSITIONS, device=dice.device)
    return table.mT.contiguous().mT if dice.maybe(0.3) else table


def draw_rows(dice: Dice, rows: int, page_size: int, tokens_per_key: int = 1, needs_table: bool = False) -> Rows:
    """Each request has consecutive positions, or is padding."""
    has_requests = rows > 8 or dice.maybe()
    requests = dice.size(8) if has_requests else rows
    width = pages_of(dice.size(200), page_size) + pages_of(rows, page_size)
    capacity = width * page_size
    bounds = dice.bounds(requests, rows) if has_requests else list(range(rows + 1))
    positions, starts = [-1] * rows, []
    for first, end in pairwise(bounds):
        starts.append(dice.values.randint(0, min(capacity * tokens_per_key, NUM_POSITIONS) - rows))
        if dice.values.random() < 0.9:
            positions[first:end] = range(starts[-1], starts[-1] + end - first)
    paging = draw_paging(dice, dice.ints([capacity] * requests), width, page_size, requests * capacity)
    num_slots = len(paging.order)

    placement: Arguments
    if not needs_table and dice.maybe(0.4):
        placement = {"block_table": None, "slots": dice.index(dice.spoilt(dice.shuffled(num_slots)[:rows], num_slots))}
    else:
        q_indptr = dice.index(bounds) if has_requests else None
        placement = {"block_table": paging.table, "q_indptr": q_indptr, "table_rows": paging.table_rows}
    return Rows(dice.ints(positions), starts, placement, num_slots)


def draw_compressor(dice: Dice, placed: Rows, position_bias: Tensor | None, state: Tensor) -> kvsieve.Compressor:
    """Line i of `state` holds the history of request i."""
    requests, state_rows, cached = len(placed.starts), None, None
    if placed.placement["table_rows"] is not None or dice.maybe():
        lines = dice.shuffled(requests)
        state = state[lines.argsort()]
        state_rows = dice.index(dice.padded(lines, requests))
    if dice.maybe(0.3):
        cached = dice.index(dice.ints(placed.starts) + dice.integers(len(placed.positions), requests))
    return kvsieve.Compressor(position_bias, state, state_rows, cached)
