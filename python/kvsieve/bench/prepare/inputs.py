"""The tensors of a case of preparation."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve._calls.prepare import empty_queries

from ..harness.case import HEAD_DIM, PAGE_SIZE, pages_of
from .case import PrepareCase
from .history import fill_state

_STATE_TOKENS = 16
_SMALL_BYTES = 2 << 20  # projections this small are still in L2 after the matrix product that made them
_SMALL_LAYERS = 128
_COLD_BYTES = 600 << 20
_MOST_LARGE_LAYERS = 16


def num_layers(case: PrepareCase) -> int:
    """The launches of a graph."""
    if case.moved_bytes <= _SMALL_BYTES:
        return _SMALL_LAYERS
    return min(_COLD_BYTES // case.moved_bytes + 2, _MOST_LARGE_LAYERS)


class Layer(NamedTuple):
    """What one launch reads and writes, apart from the indices and the RoPE table."""

    q: Tensor
    weights: Tensor
    keys: Tensor
    norm: kvsieve.Norm
    compressor: kvsieve.Compressor | None
    out: kvsieve.PreparedQueries


class PrepareBatch:
    """`layers` are the launches' caches. Each has its own parameters and state, and in a large case its own inputs.

    A prompt starts at position 0, so that a launch can be repeated on the state that it leaves.
    """

    def __init__(self, case: PrepareCase, device: torch.device) -> None:
        self.case, self.device, self.rows = case, device, len(case.seq_lens)
        self._normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(1))
        ints = partial(torch.tensor, dtype=torch.int32, device=device)
        self.positions = ints(case.seq_lens) - 1
        self.starts = [case.seq_lens[rows[0]] - 1 for rows in case.requests]
        self.q_indptr = ints([0, *(rows.stop for rows in case.requests)]) if case.request_rows else None
        is_v4 = case.model == "v4"
        self.rotation = kvsieve.Rotation(kvsieve.rope_table(max(case.seq_lens), device=device), is_v4, is_v4)

        # A request has only as many pages as it writes, and its line of the table repeats them.
        requests, written = len(case.requests), pages_of(max(map(len, case.requests))) + 1
        pages = torch.randperm(requests * written, dtype=torch.int32, device=device).view(requests, written)
        self.table = pages[:, torch.arange(pages_of(max(case.seq_lens)), device=device) % written]

        is_small = case.moved_bytes <= _SMALL_BYTES
        new_cache = partial(kvsieve.new_cache, pages.numel(), PAGE_SIZE, format=case.format, device=device)
        count = num_layers(case) if device.type == "cuda" else 1
        self.layers = tuple(new_cache().view(torch.int8) for _ in range(count))
        first = self._new_layer(None)
        self.of = {cache: self._new_layer(first if is_small else None) for cache in self.layers[1:]}
        self.of[self.layers[0]] = first

    def key_arguments(self, cache: Tensor) -> dict[str, Any]:
        """Those of `prepare_keys`."""
        layer = self.of[cache]
        return {
            "cache": cache,
            "keys": layer.keys,
            "positions": self.positions,
            "block_table": self.table,
            "norm": layer.norm,
            "rotation": self.rotation,
            "compressor": layer.compressor,
            "q_indptr": self.q_indptr,
        }

    def _new_layer(self, shared: Layer | None) -> Layer:
        """With the projections and the outputs of `shared`."""
        case, normal = self.case, self._normal
        norm, compressor = kvsieve.Norm(normal(HEAD_DIM), normal(HEAD_DIM)), None
        if case.model == "v4":
            state = normal(len(case.requests), _STATE_TOKENS, case.token_values, dtype=case.dtype)
            fill_state(state, self.starts, self.rotation)
            norm, compressor = norm._replace(bias=None), kvsieve.Compressor(normal(4, 2 * HEAD_DIM), state)
        if shared is not None:
            return shared._replace(norm=norm, compressor=compressor)
        query_rows = 0 if case.part == "keys" else self.rows
        q = normal(query_rows, case.heads, HEAD_DIM, dtype=case.dtype)
        weights = normal(query_rows, case.heads, dtype=case.dtype)
        keys = normal(self.rows, case.token_values, dtype=case.dtype)
        return Layer(q, weights, keys, norm, compressor, empty_queries(q, query_rows, case.heads, case.format))
