"""The tensors of a sparse attention case, and of a whole step."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..attention.inputs import DTYPE, MlaBatch, split
from ..harness.case import LATENT_DIM, PAGE_SIZE, Case, pages_of
from ..indexer import inputs as indexer
from ..indexer.check import best_positions
from ..indexer.inputs import ALL_ROWS, ENOUGH_LAUNCHES, Batch, Rows, shuffled_table
from .tokens import new_pool, widened

STEP_HEADS = 16
STEP_FORMAT = "v32"
_MAX_LAYERS = 2 * ENOUGH_LAUNCHES  # enough for one row's 2,048 FP8 tokens to pass four times an H100's L2
_WINDOW_FORMATS = {"v41_fp4_new": "v41_new"}  # where a window has another format than the picks
_GATHER_BOUND_HEADS = 64
_DRAWS_AT_ONCE = 1 << 24
# Of 16 k keys, 4 neighbouring rows that are alike then pick 1.65 k between them, and 8 rows 2.1 k.
_ALIKE_NOISE, _ALIKE_REACH = 0.25, 64
_SINK_MEAN = 10.0  # near a row's log-sum-exp, so that a sink which is left out shows


def most_launches(case: Case) -> int:
    """With few heads the gathers take the time, so a replay gets no more launches than with many."""
    return indexer.most_launches(replace(case, heads=max(case.heads, _GATHER_BOUND_HEADS)))


def num_layers(case: Case, device: torch.device) -> int:
    """A batch of a few tokens would need thousands to fill L2, so each launch gets one of its own."""
    return min(indexer.num_layers(case, device), most_launches(case), _MAX_LAYERS)


def _layer_pages(case: Case) -> int:
    return case.num_pages + len(case.requests) * pages_of(case.window)


def pool_pages(case: Case, device: torch.device) -> int:
    return _layer_pages(case) * num_layers(case, device)


def attention_of(step: Case) -> Case:
    return replace(step, job="sparse", format=STEP_FORMAT, heads=STEP_HEADS)


class SparseBatch(MlaBatch):
    """A case's inputs. One list of slots serves many layers: slices of the pool, with any window's cache at the end."""

    def __init__(self, case: Case, pool: Tensor, count: int | None = None) -> None:
        super().__init__(case, pool.device)
        self._generator = torch.Generator(self.device).manual_seed(1)
        self._seq_lens = self.ints(case.seq_lens)
        self._request_of_row = self.ints(case.request_of_row)

        count = count or num_layers(case, self.device)
        self.layers: tuple[Tensor, ...] = pool[: count * _layer_pages(case)].split(_layer_pages(case))

        self.q = self._normal(self.rows, case.heads, case.query_dim, dtype=DTYPE)
        self.sink = _SINK_MEAN + self._normal(case.heads, dtype=torch.float32) if case.window else None
        self.window_slots = self._window_slots() if case.window else None
        self._windows = {layer: layer[case.num_pages :] for layer in self.layers}
        if format := _WINDOW_FORMATS.get(case.format):
            pages = _layer_pages(case) - case.num_pages
            self._windows = dict(
                zip(self.layers, new_pool(count * pages, self.device, format).split(pages), strict=True)
            )

    @cached_property
    def slots(self) -> Tensor:
        """Each row's own random picks among the keys that it sees, ascending and then -1, on shuffled pages."""
        case = self.case
        table = shuffled_table(self.ints(case.request_lens), case.num_pages, self._generator)
        positions = torch.arange(max(case.seq_lens), device=self.device)
        slots = torch.full((self.rows, case.k), -1, dtype=torch.int32, device=self.device)
        for rows, scores in self._scores(len(positions)):
            picks = best_positions(scores.masked_fill_(positions >= self._seq_lens[rows, None], -math.inf), case.k)
            slots[rows, : picks.shape[1]] = _slots_of(picks, table[self._request_of_row[rows]])
        return slots

    @cached_property
    def bf16_keys(self) -> dict[Tensor, Tensor]:
        """Each layer as [slots, 1, 576], for peers that read no FP8. Only picked tokens are converted."""
        if self.case.format == "v4":
            raise ValueError("V4's format is not converted to bfloat16")
        tokens = {layer: layer.flatten(0, 1) for layer in self.layers}
        if self.case.format == "bf16":
            return tokens
        picked = self.slots[self.slots >= 0].unique()
        keys = self.q.new_zeros(len(tokens), self.case.num_pages * PAGE_SIZE, 1, self.case.query_dim)
        for converted, packed in zip(keys, tokens.values(), strict=True):
            converted[picked] = widened(packed[picked]).to(DTYPE)
        return dict(zip(self.layers, keys, strict=True))

    def caches(self, layer: Tensor) -> tuple[Tensor, Tensor | None]:
        """The cache that the picks are in, and the window's."""
        return layer[: self.case.num_pages], self._windows[layer] if self.case.window else None

    def arguments(self, layer: Tensor, rows: Rows = ALL_ROWS) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What `sparse_mla_attention` takes before the slots, and its keywords."""
        q, (cache, window) = self.q[rows], self.caches(layer)
        keywords: dict[str, Any] = {}
        if self.window_slots is not None:
            keywords = {"sink": self.sink, "extra_ckv": window, "extra_slots": self.window_slots[rows]}
        if self.case.format in _WINDOW_FORMATS:
            keywords |= {"format": self.case.format, "extra_format": _WINDOW_FORMATS[self.case.format]}
        queries = (q, None) if self.case.query_dim == LATENT_DIM else split(q)
        keys = split(cache) if self.case.format == "bf16" else (cache, None)
        return (*queries, *keys), keywords

    def _scores(self, width: int) -> Iterator[tuple[slice, Tensor]]:
        """Normal scores, some rows at a time.

        Where rows are alike, a key's score is a moving sum over the rows, plus noise. So picks drift from row to row,
        and no way to group the rows is favoured.
        """
        step = max(_DRAWS_AT_ONCE // width, 1)
        terms = self._normal(_ALIKE_REACH if self.case.alike else 0, width, dtype=torch.float32)
        for first in range(0, self.rows, step):
            scores = self._normal(min(step, self.rows - first), width, dtype=torch.float32)
            if self.case.alike:
                terms = torch.cat([terms[-_ALIKE_REACH:], self._normal(*scores.shape, dtype=torch.float32)])
                sums = terms.cumsum(dim=0)
                drift = sums[_ALIKE_REACH:] - sums[:-_ALIKE_REACH]
                scores = math.sqrt((1 - _ALIKE_NOISE**2) / _ALIKE_REACH) * drift + _ALIKE_NOISE * scores
            yield slice(first, first + step), scores

    def _window_slots(self) -> Tensor:
        """A row's latest tokens, which its request keeps in a ring of pages."""
        window, requests = self.case.window, len(self.case.requests)
        table = shuffled_table(self.ints([window] * requests), requests * pages_of(window), self._generator)
        positions = self._seq_lens[:, None] - window + torch.arange(window, device=self.device)
        return _slots_of(torch.where(positions < 0, -1, positions % window), table[self._request_of_row])

    def _normal(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)


def _slots_of(positions: Tensor, table: Tensor) -> Tensor:
    """The table has a line for each row. A position of -1 stays -1."""
    pages = table.gather(1, positions.clamp(min=0) // PAGE_SIZE)
    return (pages * PAGE_SIZE + positions % PAGE_SIZE).masked_fill_(positions < 0, -1).int()


class StepBatch:
    """An indexer's batch, with a layer of attention's tokens on the same pages for each of its layers of keys."""

    def __init__(self, case: Case, key_pool: Tensor, token_pool: Tensor) -> None:
        self.case = case
        self.indexer = Batch(case, key_pool[: indexer.pool_pages(case, key_pool.device)])
        self.layers = self.indexer.layers
        self.attention = SparseBatch(attention_of(case), token_pool, len(self.layers))
        self.tokens = dict(zip(self.layers, self.attention.layers, strict=True))
