"""Judges a timed selection against a stable sort of the same scores. Every row is longer than k."""

from functools import cached_property

import torch
from torch import Tensor

from ..harness.case import PAGE_SIZE
from ..indexer.check import best_positions, require, sample_rows
from .inputs import BLOCK_SIZE, ScoreBatch


class SelectionChecker:
    """Sorts once for all of a case's contenders."""

    def __init__(self, batch: ScoreBatch) -> None:
        self._batch = batch
        self._rows = sample_rows(batch.rows, (0, batch.rows - 1), batch.device)

    def exact_slots(self, slots: Tensor) -> None:
        require(slots >= -1, torch.arange(len(slots), device=slots.device), "is not all written")
        positions = self._positions.clamp(min=0)
        expected = self._batch.table[self._rows].gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        require(slots[self._rows] == expected.masked_fill(self._positions < 0, -1), self._rows, "is not the top k")

    def best_slots(self, slots: Tensor) -> None:
        """Like `best_in_any_order`, for picks that went through the table."""
        table, slots = self._batch.table, slots[self._rows].long()
        require((slots >= 0) & (slots < table.numel() * PAGE_SIZE), self._rows, "picks a slot outside the cache")
        entries = self._entry_of_page[slots // PAGE_SIZE] - self._rows[:, None] * table.shape[1]
        self._require_best(entries * PAGE_SIZE + slots % PAGE_SIZE)

    def best_in_any_order(self, positions: Tensor) -> None:
        """Requires the k best scores of each row, with ties broken in any way."""
        self._require_best(positions[self._rows].long())

    def block_pages(self, result: tuple[Tensor, Tensor]) -> None:
        """Requires MiniMax's page table and key counts, on every row."""
        batch, (page_table, key_counts) = self._batch, result
        heads, pages_per_block = batch.case.heads, BLOCK_SIZE // PAGE_SIZE
        blocks = best_positions(batch.scores.transpose(0, 1).flatten(0, 1), batch.case.k)
        rows = torch.arange(len(blocks), device=batch.device)
        requests, head = rows[:, None] // heads, rows[:, None] % heads
        columns = blocks[:, :, None] * pages_per_block + torch.arange(pages_per_block, device=batch.device)
        require(page_table == batch.table[requests, columns.flatten(1)] * heads + head, rows, "has the wrong pages")
        counts = (batch.seq_lens[requests] - blocks * BLOCK_SIZE).clamp(max=BLOCK_SIZE).sum(dim=1)
        require(key_counts == counts, rows, "has the wrong key count")

    def _require_best(self, positions: Tensor) -> None:
        rows = self._rows
        require((positions >= 0) & (positions < self._batch.width), rows, "picks a key that it does not see")
        require(positions.sort(dim=1).values.diff(dim=1) > 0, rows, "picks a key twice")
        got, best = (
            self._batch.scores[rows[:, None], picks].sort(dim=1).values for picks in (positions, self._positions)
        )
        require(got == best, rows, "picks a key that is not among the best k")

    @cached_property
    def _positions(self) -> Tensor:
        return best_positions(self._batch.scores[self._rows], self._batch.case.k)

    @cached_property
    def _entry_of_page(self) -> Tensor:
        return self._batch.table.flatten().argsort()
