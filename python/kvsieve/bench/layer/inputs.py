"""What the inputs of every model's layer have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..harness.case import HEAD_DIM, PAGE_SIZE, Case
from ..harness.contender import Call
from ..indexer import inputs as indexer
from ..indexer.inputs import ALL_ROWS, Rows
from .case import LayerCase

CONTEXT = 1 << 17  # the tokens that a table holds: an engine's graphs have room for its longest request
_DECODE_LAUNCHES, _PREFILL_LAUNCHES = 24, 2


def num_layers(case: Case, device: torch.device) -> int:
    """Where their reads would not fill L2, each launch of a replay has a layer of its own."""
    return min(indexer.num_layers(case, device), _PREFILL_LAUNCHES if case.has_prefill else _DECODE_LAUNCHES)


class LayerBatch(ABC):
    """Requests on shuffled pages, with queries that are prepared already. A layer is its cache of index keys.

    A call returns the picks and attention's output.
    """

    def __init__(self, case: LayerCase, device: torch.device) -> None:
        self.case, self.model, self.device = case, case.model, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.rows, self.sm_scale = len(case.seq_lens), case.model.dim**-0.5
        self.seq_lens, self.request_lens = self.ints(case.seq_lens), self.ints(case.request_lens)
        self.owners = self.ints(case.request_of_row)
        self.request_ids = torch.arange(len(case.requests), device=device)
        self.q_indptr = self.ints([0, *(rows.stop for rows in case.requests)])

        page_tokens = case.model.page_tokens
        pages = indexer.shuffled_table(
            self.request_lens, sum(case.request_pages), self._generator, page_size=page_tokens
        )
        pages = torch.nn.functional.pad(pages, (0, CONTEXT // page_tokens - pages.shape[1]))
        # Each token's slot, which SGLang calls req_to_token.
        self.token_table = (pages[:, :, None] * page_tokens + self.ints(range(page_tokens))).flatten(1)

        keys = self._new_keys()
        self.layers = (keys, *(keys.clone() for _ in range(1, num_layers(case, device))))
        self.q = self.normal(self.rows, case.heads, case.model.dim)

    @property
    def launches(self) -> tuple[Tensor, ...]:
        """The layer that each launch of a graph reads."""
        wanted = _PREFILL_LAUNCHES if self.case.has_prefill else _DECODE_LAUNCHES
        return self.layers * (wanted // len(self.layers))

    @abstractmethod
    def _new_keys(self) -> Tensor: ...

    @abstractmethod
    def kvsieve(self, workspace: Tensor) -> Call:
        """The calls that the SGLang plug-in makes."""

    @abstractmethod
    def scores(self, rows: Tensor) -> Tensor:
        """[rows, lists, n] on the last layer, of whatever a list picks. What it must not pick is -inf."""

    @abstractmethod
    def scored(self, picks: Tensor, rows: Tensor) -> Tensor:
        """These rows' picks as [rows, lists, k] columns of `scores`, or -1."""

    @abstractmethod
    def attend(self, module: ModuleType, layer: Tensor, picks: Tensor, rows: Rows = ALL_ROWS, **keywords: Any) -> Any:
        """Runs the attention of kvsieve or of its reference, on these rows and their picks."""

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def table(self, page_tokens: int) -> Tensor:
        """The block table for a cache whose pages stand for so many tokens."""
        return self.token_table[:, ::page_tokens] // page_tokens

    def paging(self, rows: Rows = ALL_ROWS) -> dict[str, Any]:
        """Of some of the rows, each is a request."""
        if rows is not ALL_ROWS:
            return {"table_rows": self.owners[rows]}
        return {"q_indptr": self.q_indptr} if self.case.request_rows else {}

    def for_each_layer(self, make: Callable[[], Tensor]) -> dict[Tensor, Tensor]:
        return {layer: make() for layer in self.layers}

    def index_queries(self) -> Tensor:
        normal = self.normal(self.rows, self.case.index_heads, HEAD_DIM, dtype=torch.float32)
        return indexer.alike_if(self.case, normal)

    def index_weights(self) -> Tensor:
        heads = self.case.index_heads
        normal = self.normal(self.rows, heads, dtype=torch.float32)
        return indexer.alike_if(self.case, normal) / math.sqrt(heads * HEAD_DIM)

    def packed_keys(self, format: str) -> Tensor:
        return indexer.new_pool(self.case.num_slots // self.model.key_tokens // PAGE_SIZE, self.device, format)

    def positions(self, slots: Tensor, rows: Tensor, tokens: int = 1) -> Tensor:
        """Of slots in a cache with one for so many tokens. One of another request gets a position past every row."""
        first_tokens = slots.long().clamp(0, self.case.num_slots // tokens - 1) * tokens
        found = self._position_of_slot[first_tokens]
        is_own = self.token_table[self.owners[rows, None], found] == slots * tokens
        return (found.where(is_own, CONTEXT) // tokens).where(slots >= 0, -1)

    def pools(self, positions: Tensor, rows: Tensor) -> Tensor:
        """The pools that lists of tokens hold whole. A list without exactly the open pool beside those has none."""
        size, lengths = self.model.pick_tokens, self.seq_lens[rows, None]
        tokens = positions.long().where(positions >= 0, CONTEXT).sort(dim=1).values
        full, columns = (lengths // size).clamp(max=self.model.k), torch.arange(tokens.shape[1], device=self.device)
        pools = tokens[:, ::size] // size
        in_full = pools.repeat_interleave(size, dim=1)[:, : len(columns)] * size + columns % size
        in_open = lengths // size * size + columns - full * size
        expected = in_full.where(columns < full * size, in_open.where(in_open < lengths, CONTEXT))
        is_whole = (tokens == expected).all(dim=1, keepdim=True)
        return pools.where(is_whole & (columns[: pools.shape[1]] < full), -1)[:, None]

    @cached_property
    def _position_of_slot(self) -> Tensor:
        in_use = torch.arange(CONTEXT, device=self.device) < self.request_lens[:, None]
        positions = torch.zeros(self.case.num_slots, dtype=torch.int64, device=self.device)
        return positions.index_put_((self.token_table[in_use].long(),), in_use.nonzero()[:, 1])
