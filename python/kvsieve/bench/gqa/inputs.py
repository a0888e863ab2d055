"""The tensors of a case, and its call."""

from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import kvsieve

from ..harness.case import PAGE_SIZE
from ..indexer.inputs import ALL_ROWS, Rows, num_layers
from .case import BLOCK_SIZE, POOL_SIZE, GqaCase


class GqaBatch:
    """The indexer's values are small whole numbers, so that its picks can be checked exactly."""

    def __init__(self, case: GqaCase, device: torch.device) -> None:
        self.case, self.device = case, device
        self._generator = torch.Generator(device).manual_seed(0)
        shape = (2, case.num_pages, PAGE_SIZE, case.key_heads) if case.attends else (case.num_pages, PAGE_SIZE)
        first = self._values(*shape).to(case.dtype)
        self.layers = (first, *(first.clone() for _ in range(1, num_layers(case, device))))
        self.q = self._values(len(case.seq_lens), case.heads).to(torch.bfloat16 if case.attends else case.dtype)

        pages = torch.randperm(case.num_pages, dtype=torch.int32, device=device, generator=self._generator)
        self._table = torch.nn.utils.rnn.pad_sequence(list(pages.split(case.request_pages)), batch_first=True)
        self._seq_lens, self._owners = self._ints(case.seq_lens), self._ints(case.request_of_row)
        self._q_indptr = self._ints(list(accumulate(case.request_rows, initial=0))) if case.request_rows else None
        self._picks = self._drawn_picks() if case.attends else self._owners

    def call(self, module: ModuleType, layer: Tensor, rows: Rows = ALL_ROWS, **keywords: Any) -> Any:
        """Runs kvsieve or its reference. Of some of the rows, each is a request."""
        case, q, lengths = self.case, self.q[rows], self._seq_lens[rows]
        paging = {"q_indptr": self._q_indptr} if rows is ALL_ROWS else {"table_rows": self._owners[rows]}
        if not case.attends:
            k = case.k // case.tokens_per_pick
            if case.picks_blocks:
                return module.index_topk_blocks(q, layer, lengths, self._table, k, BLOCK_SIZE, **paging, **keywords)
            return module.index_topk_pooled(q, layer, None, lengths, self._table, k, POOL_SIZE, **paging, **keywords)
        tensors, sm_scale = (q, *layer, self._picks[rows]), case.dim**-0.5
        if case.picks_blocks:
            return module.block_sparse_attention(
                *tensors, BLOCK_SIZE, lengths, self._table, sm_scale, **paging, **keywords
            )
        return module.sparse_attention(*tensors, sm_scale, **keywords)

    def _ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _values(self, *shape: int) -> Tensor:
        values = torch.randn(*shape, self.case.dim, dtype=torch.bfloat16, device=self.device, generator=self._generator)
        return values if self.case.attends else values.mul_(4).round_()

    def _drawn_picks(self) -> Tensor:
        """Independent ones: blocks for each key head, or the slots of pools."""
        case = self.case
        size, heads = case.tokens_per_pick, case.key_heads if case.picks_blocks else 1
        counts = (self._seq_lens + size - 1).repeat_interleave(heads) // size
        scores = torch.rand(len(counts), int(counts.max()), device=self.device, generator=self._generator)
        picks = kvsieve.topk(scores, case.k // size, counts)
        if case.picks_blocks:
            return picks.view(len(self.q), heads, -1)
        tokens = (picks[:, :, None] * size + torch.arange(size, device=self.device)).flatten(1)
        pages = self._table[self._owners[:, None], tokens.clamp(min=0) // PAGE_SIZE]
        is_seen = (tokens >= 0) & (tokens < self._seq_lens[:, None])
        return (pages * PAGE_SIZE + tokens % PAGE_SIZE).where(is_seen, -1).int()
