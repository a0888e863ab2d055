"""DeepSeek-V4.1: FP4 index keys, and one softmax over the picked entries, a window and a sink. Picks are slots."""

import math
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import kvsieve

from ..harness.case import LATENT_DIM, PAGE_SIZE, pages_of
from ..harness.contender import Call
from ..indexer import candidates
from ..indexer.inputs import ALL_ROWS, Rows, quantised_queries, take
from .case import LayerCase
from .inputs import LayerBatch

WINDOW = 128
_FORMATS = ("v41", "v41_fp4")  # of the window and of the entries
_SINK_MEAN = 6.0  # near a row's log-sum-exp, so that a sink which is left out shows
_DISTINCT_PAGES = 61


class V41Batch(LayerBatch):
    def __init__(self, case: LayerCase, device: torch.device) -> None:
        super().__init__(case, device)
        self.ratio = ratio = case.model.key_tokens
        self.key_counts, self.key_table = self.seq_lens // ratio, self.table(PAGE_SIZE * ratio)
        self.counts = self.key_counts.clamp(max=case.model.k)
        # SGLang's decode kernel takes its weights in bfloat16.
        q, self.weights = quantised_queries(self.index_queries(), self.index_weights().bfloat16().float(), "fp4")
        assert isinstance(q, tuple)
        self.index_q, self.sink = q, _SINK_MEAN + self.normal(case.heads, dtype=torch.float32)

        # The windows have a cache of their own, which holds only the pages that a row of this step sees.
        page_tokens, tokens = case.model.page_tokens, self.seq_lens[:, None] - WINDOW + self.ints(range(WINDOW))
        slots = self.token_table[self.owners[:, None], tokens]
        window_pages = (slots // page_tokens).unique()
        self.window_slot_of = self.ints(range(case.num_slots)).view(-1, page_tokens) % page_tokens
        self.window_slot_of[window_pages] += self.ints(range(len(window_pages)))[:, None] * page_tokens
        self.window_slots = self.window_slot_of.flatten()[slots]
        self.window_counts = torch.full_like(self.seq_lens, WINDOW)
        self._num_window_pages = len(window_pages)

        # Every format holds these values exactly, so one reference serves whoever reads them.
        self._vectors = self.normal(_DISTINCT_PAGES * page_tokens, LATENT_DIM).mul_(2).round_().clamp_(-3, 3).div_(2)
        self._vectors[:, ::16] = self._vectors[:, ::16].sign().add_(0.5).sign_().mul_(1.5)
        self._caches = self.caches(*_FORMATS)

    def _new_keys(self) -> Tensor:
        return self.packed_keys("fp4")

    def caches(self, window_format: str, format: str) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """Each layer's windows and entries, which are the same in any format."""
        size = self.model.page_tokens
        windows = self._caches_of(self._num_window_pages, size, window_format)
        entries = self._caches_of(self.case.num_slots // size, size // self.ratio, format)
        return dict(zip(self.layers, zip(windows, entries, strict=True), strict=True))

    def _caches_of(self, pages: int, page_size: int, format: str) -> tuple[Tensor, ...]:
        """They repeat a few pages, which saves quantising gigabytes."""
        few = kvsieve.new_mla_cache(_DISTINCT_PAGES, page_size, format=format, device=self.device)
        slots = torch.arange(_DISTINCT_PAGES * page_size, device=self.device)
        kvsieve.store_mla_tokens(few, self._vectors[: len(slots)], None, slots, format=format)
        count = pages_of(len(self.layers) * pages, _DISTINCT_PAGES)
        pool = kvsieve.new_mla_cache(count * _DISTINCT_PAGES, page_size, format=format, device=self.device)
        pool.unflatten(0, (count, -1)).copy_(few)
        return tuple(pool[: len(self.layers) * pages].split(pages))

    @cached_property
    def blocks(self) -> Tensor:
        """The candidates that an earlier layer chose, with queries of its own."""
        blocks = self.seq_lens.new_empty(self.rows, candidates.COUNT)
        self._pick(self.layers[-1], self.weights.flip(1), out_candidates=blocks)
        return blocks

    def _pick(self, layer: Tensor, weights: Tensor, **keywords: Any) -> Tensor:
        return kvsieve.index_topk(
            self.index_q, layer, weights, self.key_counts, self.key_table, self.model.k, **self.paging(), **keywords
        )

    def kvsieve(self, workspace: Tensor) -> Call:
        keywords = {}
        if self.case.candidates == "among":
            keywords["candidates"] = self.blocks
        elif self.case.candidates == "choosing":
            keywords["out_candidates"] = self.seq_lens.new_empty(self.rows, candidates.COUNT)
        counts = {"slot_counts": self.window_counts, "extra_slot_counts": self.counts}

        def call(layer: Tensor) -> tuple[Tensor, Tensor]:
            slots = self._pick(layer, self.weights, **keywords, workspace=workspace)
            return slots, self.attend(kvsieve, layer, slots, **counts, workspace=workspace)[0]

        return call

    def attend(self, module: ModuleType, layer: Tensor, picks: Tensor, rows: Rows = ALL_ROWS, **keywords: Any) -> Any:
        windows, entries = self._caches[layer]
        return module.sparse_mla_attention(
            self.q[rows], None, windows, None, self.window_slots[rows], self.sm_scale, sink=self.sink,
            format=_FORMATS[0], extra_ckv=entries, extra_slots=picks, extra_format=_FORMATS[1], **keywords,
        )  # fmt: skip

    def scores(self, rows: Tensor) -> Tensor:
        q = (take(self.index_q[0], rows), self.index_q[1][rows])
        scores = kvsieve.index_scores(
            q, self.layers[-1], self.weights[rows], self.key_counts[rows], self.key_table, **self.paging(rows)
        )
        if self.case.candidates == "among":
            by_block, blocks = scores.view(len(rows), -1, candidates.SIZE), self.blocks[rows].long()
            is_unseen = torch.ones_like(by_block[:, :, 0], dtype=torch.bool)
            by_block[is_unseen.scatter_(1, blocks.where(blocks >= 0, blocks[:, :1]), False)] = -math.inf
        return scores[:, None]

    def scored(self, picks: Tensor, rows: Tensor) -> Tensor:
        return self.positions(picks, rows, self.ratio)[:, None]

    def slots(self, positions: Tensor) -> Tensor:
        slots = self.token_table[self.owners[:, None], positions.clamp(min=0) * self.ratio] // self.ratio
        return slots.where(positions >= 0, -1)
