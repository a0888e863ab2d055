"""Judges a timed swap-in: that every step missed as many picks as the case says, and that the last has its tokens."""

import torch
from torch import Tensor

from ..harness.case import PAGE_SIZE
from ..indexer.check import require
from .inputs import SwapBatch


class SwapChecker:
    def __init__(self, batch: SwapBatch) -> None:
        self._batch = batch

    def tokens_and_misses(self, slots: Tensor) -> None:
        batch = self._batch
        rows = torch.arange(len(slots), device=batch.device)
        counts = (batch.sources >= 0).sum(dim=2).T
        require(counts == batch.case.misses, rows, f"a call did not miss {batch.case.misses} picks")

        tokens, host_tokens = (cache.view(torch.int64).flatten(0, 2) for cache in (batch.cache, batch.host_cache))
        require((slots >= 0) & (slots < len(tokens)), rows, "a pick has no slot")
        picks = batch.layers[batch.step].long()
        host_slots = batch.host_table.gather(1, picks // PAGE_SIZE) * PAGE_SIZE + picks % PAGE_SIZE
        expected = host_tokens[host_slots.cpu()].to(batch.device)
        require(tokens[slots] == expected, rows, "a slot does not hold its pick's token")
