"""The tensors of a case: one pool of model-like keys for the whole run, and a batch that reads from it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

import kvsieve

from .case import HEAD_DIM, NORMAL, PAGE_BYTES, PAGE_SIZE, Case, pages_of
from .patterns import PATTERNS, Draw

WIDE_TABLE_PAGES = 16384
_L2_MULTIPLE = 4
_LAYERS_WITHOUT_READS = 128
_LARGEST_E4M3 = 448.0


def num_layers(case: Case, device: torch.device) -> int:
    """How many disjoint page sets a case rotates over, so that on a GPU its reads add up to more than four times L2."""
    if device.type != "cuda":
        return 1
    if case.num_scored_pages == 0:
        return _LAYERS_WITHOUT_READS  # a peer may still read these keys
    cold_bytes = _L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size
    return int(cold_bytes // (min(case.num_scored_pages, case.num_pages) * PAGE_BYTES)) + 1


def pool_pages(case: Case, device: torch.device) -> int:
    return case.num_pages * num_layers(case, device)


def new_pool(num_pages: int, device: torch.device) -> Tensor:
    """A cache full of quantised normal keys."""
    pool = kvsieve.new_cache(num_pages, PAGE_SIZE, device=device)
    generator = torch.Generator(device).manual_seed(0)
    num_keys = num_pages * PAGE_SIZE
    chunk_keys = 1 << 20 if device.type == "cuda" else 1 << 14
    for first in range(0, num_keys, chunk_keys):
        slots = torch.arange(first, min(first + chunk_keys, num_keys), dtype=torch.int32, device=device)
        kvsieve.store_keys(pool, torch.randn(len(slots), HEAD_DIM, device=device, generator=generator), slots)
    return pool


def split_pages(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the FP8 values [..., 64, 128] and float32 scales [..., 64] of pages [..., 64, 1, 132]."""
    values, scales = pages.flatten(-3).split([PAGE_SIZE * HEAD_DIM, PAGE_SIZE * 4], dim=-1)
    return values.view(torch.float8_e4m3fn).unflatten(-1, (PAGE_SIZE, HEAD_DIM)), scales.view(torch.float32)


class Batch:
    """A case's inputs. As in a model, one table of shuffled pages serves many layers, each a slice of the pool."""

    def __init__(self, case: Case, pool: Tensor) -> None:
        self.case = case
        self.device = pool.device
        self._pool = pool
        self._generator = torch.Generator(self.device).manual_seed(1)
        self.rows = len(case.seq_lens)
        self.longest = max(case.seq_lens)
        self.seq_lens = torch.tensor(case.seq_lens, dtype=torch.int32, device=self.device)

        count = num_layers(case, self.device)
        self.layer_pages = len(pool) // count
        self.layers: tuple[Tensor, ...] = pool.split(self.layer_pages)[:count]

        width = pages_of(self.longest)
        self.in_use = torch.arange(width, device=self.device) * PAGE_SIZE < self.seq_lens[:, None]  # [rows, width]
        page_ids = torch.randperm(self.layer_pages, dtype=torch.int32, device=self.device, generator=self._generator)
        self.table = torch.zeros(self.rows, width, dtype=torch.int32, device=self.device)
        if case.shared_pages:
            self.table[:] = page_ids[:width]
        else:
            self.table[self.in_use] = page_ids[: case.num_pages]

        q = self._normal(self.rows, case.heads, HEAD_DIM)
        q_scales = q.abs().amax(dim=2) / _LARGEST_E4M3
        self.q = (q / q_scales[:, :, None]).to(torch.float8_e4m3fn)
        self.weights = self._normal(self.rows, case.heads) * q_scales / math.sqrt(case.heads * HEAD_DIM)

    @cached_property
    def wide_table(self) -> Tensor:
        """The table as an engine allocates it for a graph, far wider than the rows."""
        return torch.nn.functional.pad(self.table, (0, max(WIDE_TABLE_PAGES - self.table.shape[1], 0)))

    def scores(self, cache: Tensor, rows: slice = slice(None)) -> Tensor:
        """The back end's own scores [rows, table width * 64], -inf past a row's end."""
        return kvsieve.index_scores(self.q[rows], cache, self.weights[rows], self.seq_lens[rows], self.table[rows])

    def slots(self, positions: Tensor, rows: slice = slice(None)) -> Tensor:
        return self.table[rows].gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE

    @contextmanager
    def dictated_scores(self) -> Iterator[None]:
        """Sets the keys' scales, in every layer, so that scores follow the case's pattern. Values stay as they are."""
        if self.case.pattern == NORMAL:
            yield
            return
        # One batch over the whole pool stands for all layers: a row's scores do not depend on its batch.
        count = len(self.layers)
        first_pages = torch.arange(count, dtype=torch.int32, device=self.device) * self.layer_pages
        table = (first_pages[:, None, None] + self.table).flatten(0, 1)
        in_use = self.in_use.repeat(count, 1)
        pages = table[in_use].long()
        _, scales = split_pages(self._pool)
        saved = scales[pages]
        try:
            scales[pages] = 1.0
            q = self.q.view(torch.uint8).repeat(count, 1, 1).view(self.q.dtype)
            sums = kvsieve.index_scores(
                q, self._pool, self.weights.repeat(count, 1), self.seq_lens.repeat(count), table
            )
            position = torch.arange(sums.shape[1], dtype=torch.float32, device=self.device).expand_as(sums)
            uniform = torch.rand(sums.shape, device=self.device, generator=self._generator)
            wanted = PATTERNS[self.case.pattern](Draw(position, self._normal(*sums.shape), uniform, self.case.k))
            scales[pages] = (wanted / sums).unflatten(1, (-1, PAGE_SIZE))[in_use]
            yield
        finally:
            scales[pages] = saved

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self._generator)
