"""The tensors of a case: one pool of model-like keys for the whole run, and a batch that reads from it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

import kvsieve

from ..harness.case import HEAD_DIM, KEY_BYTES, NORMAL, PAGE_SIZE, Case, pages_of
from .patterns import PATTERNS, Draw

WIDE_TABLE_PAGES = 16384
ENOUGH_LAUNCHES = 128  # a replay costs a few microseconds of its own, which so many make small
_L2_MULTIPLE = 4
_ALIKE_ROWS = 64
_ALIKE_QUERY_NOISE = 0.18  # four neighbouring rows then pick about 1.6 k of 16 k keys between them
_REPLAY_FLOP = 4e12  # a few milliseconds

Queries = Tensor | tuple[Tensor, Tensor]
Rows = slice | Tensor
ALL_ROWS = slice(None)


def most_launches(case: Case) -> int:
    """How many launches have enough arithmetic between them to fill a replay."""
    return math.ceil(_REPLAY_FLOP / case.flop)


def num_layers(case: Case, device: torch.device) -> int:
    """How many disjoint page sets a case rotates over, so that on a GPU every launch finds its keys cold.

    Either their reads add up to more than four times L2, or each launch of a replay has a set of its own.
    """
    if device.type != "cuda":
        return 1
    if case.num_scored_pages == 0:
        return ENOUGH_LAUNCHES  # a peer may still read these keys
    cold_bytes = _L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size
    read_bytes = min(case.num_scored_pages, case.num_pages) * case.page_bytes
    return min(int(cold_bytes // read_bytes) + 1, most_launches(case))


def pool_pages(case: Case, device: torch.device) -> int:
    """The pool's pages have 64 keys, whatever the case's have."""
    return pages_of(case.num_pages * case.page_size) * num_layers(case, device)


def new_pool(num_pages: int, device: torch.device, format: str = "fp8") -> Tensor:
    """A cache full of quantised normal vectors."""
    pool = kvsieve.new_cache(num_pages, PAGE_SIZE, format=format, device=device)
    generator = torch.Generator(device).manual_seed(0)
    num_keys = num_pages * PAGE_SIZE
    chunk_keys = 1 << 20 if device.type == "cuda" else 1 << 14
    for first in range(0, num_keys, chunk_keys):
        slots = torch.arange(first, min(first + chunk_keys, num_keys), dtype=torch.int32, device=device)
        kvsieve.store_keys(pool, torch.randn(len(slots), HEAD_DIM, device=device, generator=generator), slots)
    return pool


def split_pages(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the values [..., n, 128 | 64] and scales [..., n] of pages [..., n, 1, 132 | 68]."""
    page_size, _, key_bytes = pages.shape[-3:]
    value_type, scale_type = (
        (torch.float8_e4m3fn, torch.float32) if key_bytes == KEY_BYTES["fp8"] else (torch.int8, torch.int32)
    )
    values, scales = pages.flatten(-3).split([page_size * (key_bytes - 4), page_size * 4], dim=-1)
    return values.view(value_type).unflatten(-1, (page_size, -1)), scales.view(scale_type)


def _flattened(pages: Tensor) -> tuple[Tensor, Tensor]:
    """The values [N, 128 | 64] and scales [N] of pages, each in one array."""
    values, scales = split_pages(pages)
    return values.flatten(0, 1), scales.flatten()


def _repaged(pages: Tensor, page_size: int) -> Tensor:
    """The same keys on pages of this size: a copy, unless they are on such pages already."""
    if pages.shape[1] == page_size:
        return pages
    count = len(pages) * pages.shape[1] // page_size
    parts = [part[: count * page_size].view(torch.uint8).reshape(count, -1) for part in _flattened(pages)]
    return torch.cat(parts, dim=1).view(count, page_size, 1, -1)


def take(tensor: Tensor, rows: Rows) -> Tensor:
    return tensor.view(torch.uint8)[rows].view(tensor.dtype)  # PyTorch indexes float8 on some devices only


def made_alike(normal: Tensor, noise: float) -> Tensor:
    """Normal rows in which those of each run of 64 are one row and some noise of their own."""
    firsts = torch.arange(len(normal), device=normal.device) // _ALIKE_ROWS * _ALIKE_ROWS
    # The run's common row is a mirror image, so that it is independent of its first row's noise too.
    return math.sqrt(1 - noise**2) * normal[firsts].flip(-1) + noise * normal


def alike_if(case: Case, normal: Tensor) -> Tensor:
    """For the indexer's queries and weights."""
    return made_alike(normal, _ALIKE_QUERY_NOISE) if case.alike else normal


def quantised_queries(vectors: Tensor, weights: Tensor, format: str) -> tuple[Queries, Tensor]:
    """Queries, quantised as keys are, and their weights."""
    count = weights.numel()
    pages = kvsieve.new_cache(pages_of(count), PAGE_SIZE, format=format, device=vectors.device)
    kvsieve.store_keys(pages, vectors.flatten(0, 1), torch.arange(count, dtype=torch.int32, device=vectors.device))
    values, scales = (part[:count].unflatten(0, weights.shape) for part in _flattened(pages))
    return (values, weights * scales) if format == "fp8" else ((values, scales), weights)


def _pages_in_use(request_lens: Tensor, page_size: int) -> Tensor:
    width = pages_of(int(request_lens.max()), page_size)
    return torch.arange(width, device=request_lens.device) * page_size < request_lens[:, None]


def shuffled_table(
    request_lens: Tensor, num_pages: int, generator: torch.Generator, shared: bool = False, page_size: int = PAGE_SIZE
) -> Tensor:
    """A block table [requests, width] over a cache of so many pages. Unless they are shared, none is in it twice."""
    in_use = _pages_in_use(request_lens, page_size)
    page_ids = torch.randperm(num_pages, dtype=torch.int32, device=request_lens.device, generator=generator)
    if shared:
        return page_ids[: in_use.shape[1]].repeat(len(in_use), 1)
    return torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(in_use, page_ids)


def _family_table(case: Case, in_use: Tensor, num_pages: int, generator: torch.Generator) -> Tensor:
    """The same, where request r takes its prefix from request r modulo the number of families."""
    families, prefix = pages_of(len(in_use), case.family), pages_of(case.prefix, case.page_size)
    is_own = in_use.clone()
    is_own[families:, :prefix] = False
    page_ids = torch.randperm(num_pages, dtype=torch.int32, device=in_use.device, generator=generator)
    table = torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(is_own, page_ids)
    table[:, :prefix] = table[torch.arange(len(table), device=table.device) % families, :prefix]
    return table


class Batch:
    """A case's inputs. As in a model, one table of shuffled pages serves many layers, each a slice of the pool."""

    def __init__(self, case: Case, pool: Tensor) -> None:
        self.case = case
        self.device = pool.device
        self._pool = pool
        self._generator = torch.Generator(self.device).manual_seed(1)
        self.rows = len(case.seq_lens)
        self.longest = max(case.seq_lens)
        self.seq_lens = self.ints(list(case.seq_lens))
        self.request_lens = self.ints(case.request_lens)
        self.request_of_row = self.ints(case.request_of_row)
        self.q_indptr = self.ints([0, *(rows.stop for rows in case.requests)]) if case.request_rows else None
        self._last_rows = self.ints([rows[-1] for rows in case.requests])

        count = num_layers(case, self.device)
        self.layers = tuple(_repaged(layer, case.page_size) for layer in pool.split(len(pool) // count)[:count])
        self.layer_pages = len(self.layers[0])

        self.in_use = _pages_in_use(self.request_lens, case.page_size)
        if case.prefix:
            self.table = _family_table(case, self.in_use, self.layer_pages, self._generator)
        else:
            self.table = shuffled_table(
                self.request_lens, self.layer_pages, self._generator, case.shared_pages, case.page_size
            )
        self.width = self.table.shape[1] * case.page_size  # the keys that a line of the table holds

        self.q, self.weights = self._normal_queries()
        if case.pattern != NORMAL:
            # A key has one scale, which can dictate its score to all of a request's rows only if they ask the same.
            sources = self._last_rows[self.request_of_row]
            self.q, self.weights = self.queries(sources), self.weights[sources]

    @cached_property
    def wide_table(self) -> Tensor:
        """The table as an engine allocates it for a graph, far wider than the rows."""
        return torch.nn.functional.pad(self.table, (0, max(WIDE_TABLE_PAGES - self.table.shape[1], 0)))

    def flat_keys(self) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """For each layer, a copy of the first request's keys and scales as the flat calls take them."""
        return {layer: _flattened(layer[self.table[0]]) for layer in self.layers}

    def ints(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def new_picks(self) -> Tensor:
        return torch.empty(self.rows, self.case.k, dtype=torch.int32, device=self.device)

    def queries(self, rows: Rows) -> Queries:
        return take(self.q, rows) if isinstance(self.q, Tensor) else (self.q[0][rows], self.q[1][rows])

    def scores(self, cache: Tensor, rows: Rows = ALL_ROWS) -> Tensor:
        """The back end's own scores [rows, width], -inf past a row's end, with each row as a request."""
        table = self.table[self.request_of_row[rows]]
        return kvsieve.index_scores(self.queries(rows), cache, self.weights[rows], self.seq_lens[rows], table)

    def slots(self, positions: Tensor, rows: Rows = ALL_ROWS) -> Tensor:
        page_size = self.case.page_size
        pages = self.table[self.request_of_row[rows]].gather(1, positions // page_size)
        return pages * page_size + positions % page_size

    @contextmanager
    def dictated_scores(self) -> Iterator[None]:
        """Sets the keys' scales, in every layer, so that scores follow the case's pattern. Values stay as they are."""
        if self.case.pattern == NORMAL:
            yield
            return
        if self.case.page_size != PAGE_SIZE:
            raise ValueError(f"a score pattern needs pages of {PAGE_SIZE} keys")
        # One batch over the whole pool stands for all layers: a row's scores do not depend on its batch.
        count = len(self.layers)
        first_pages = torch.arange(count, dtype=torch.int32, device=self.device) * self.layer_pages
        table = (first_pages[:, None, None] + self.table).flatten(0, 1)
        in_use, rows = self.in_use.repeat(count, 1), self._last_rows.repeat(count)
        pages = table[in_use].long()
        _, scales = split_pages(self._pool)
        saved = scales[pages]
        try:
            scales[pages] = 1.0
            sums = kvsieve.index_scores(self.queries(rows), self._pool, self.weights[rows], self.seq_lens[rows], table)
            position = torch.arange(sums.shape[1], dtype=torch.float32, device=self.device).expand_as(sums)
            uniform = torch.rand(sums.shape, device=self.device, generator=self._generator)
            wanted = PATTERNS[self.case.pattern](Draw(position, self._normal(*sums.shape), uniform, self.case.k))
            scales[pages] = (wanted / sums).unflatten(1, (-1, PAGE_SIZE))[in_use]
            yield
        finally:
            scales[pages] = saved

    def _normal_queries(self) -> tuple[Queries, Tensor]:
        shape = (self.rows, self.case.heads)
        vectors, weights = self._normal(*shape, HEAD_DIM), self._normal(*shape) / math.sqrt(self.case.heads * HEAD_DIM)
        return quantised_queries(alike_if(self.case, vectors), alike_if(self.case, weights), self.case.format)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self._generator)
