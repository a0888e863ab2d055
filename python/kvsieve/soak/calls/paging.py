"""Block tables with bad entries, and the slots that requests see through them."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve.bench.harness.case import pages_of

from ..dice import Dice


class Paging(NamedTuple):
    table: Tensor
    table_rows: Tensor | None
    slots: Tensor  # [requests, capacity]: each position's slot, or -1 where the request sees no key
    order: Tensor  # every slot of the cache, in the order in which requests meet them

    @property
    def is_seen(self) -> Tensor:
        """For each slot of the cache, whether any request sees it."""
        is_seen = torch.zeros(len(self.order) + 1, dtype=torch.bool, device=self.order.device)
        return is_seen.index_fill_(0, self.slots.flatten() + 1, True)[1:]


def draw_paging(
    dice: Dice,
    lengths: Tensor,
    width: int,
    page_size: int,
    most_slots: int,
    *,
    has_lines: bool = True,
    has_prefix: bool = False,
) -> Paging:
    """A table of `width` columns for requests of these lengths. They share pages if those outgrow `most_slots`."""
    requests = len(lengths)
    num_pages = min(requests * width, max(pages_of(most_slots, page_size), width)) + dice.pick(0, 1, 3)
    shuffled, offsets = dice.shuffled(num_pages), dice.arange(page_size)
    pages = dice.spoilt(shuffled[dice.arange(requests * width) % num_pages].view(requests, width), num_pages)
    if has_prefix:
        shared = width * dice.values.choice((0, 5, 8, 9, 10)) // 10
        pages[1:, :shared] = pages[0, :shared]

    is_seen = dice.arange(width * page_size) < lengths[:, None]
    unused = dice.spoilt(dice.integers(num_pages, requests, width), num_pages)
    table, table_rows = torch.where(is_seen[:, ::page_size], pages, unused), None
    is_seen &= ((pages >= 0) & (pages < num_pages)).repeat_interleave(page_size, dim=1)
    if has_lines and dice.maybe(0.3):
        num_lines = requests + 2
        lines = dice.shuffled(num_lines)[:requests]
        table = dice.outside(num_pages, num_lines, width).index_copy_(0, lines, table)
        table_rows = dice.spoilt(lines, num_lines)
        is_seen &= (table_rows == lines)[:, None]

    slots = (pages[:, :, None] * page_size + offsets).flatten(1).masked_fill(~is_seen, -1)
    order = (shuffled[:, None] * page_size + offsets).flatten()
    return Paging(dice.index(table), None if table_rows is None else dice.index(table_rows), slots, order)
