"""The declarations of the indexer's calls."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kvsieve._calls.attention_ops import attention_bytes
from kvsieve._calls.cache_ops import key_bytes_of
from kvsieve._core.arguments import count_rows, device_index
from kvsieve._core.library import LIBRARY, MAX_K, MAX_ROWS
from kvsieve._core.ops import declare
from kvsieve._core.registry import op

_PAGED_INPUTS = (
    "Tensor q, Tensor cache, Tensor weights, Tensor seq_lens, Tensor block_table, Tensor? q_indptr, "
    "Tensor? table_rows, SymInt? max_seq_len"
)
_FORMAT = "Tensor? q_scales=None, bool preshuffled=False"
_FLAT_INPUTS = (
    "Tensor q, Tensor keys, Tensor scales, Tensor weights, Tensor starts, Tensor ends, SymInt? max_seq_len, "
    "Tensor? q_scales"
)

_workspace_bytes: Callable[[int, int, bool], int] = functools.cache(lambda *key: LIBRARY.workspace_bytes(*key))


def table_capacity(cache: Tensor, block_table: Tensor) -> int:
    """The keys that a line of the table holds, or 0 for shapes that the library will refuse."""
    if cache.ndim < 2 or block_table.ndim != 2:
        return 0
    page_size = cache.shape[1] // key_bytes_of(cache) if cache.ndim == 2 else cache.shape[1]
    return block_table.shape[1] * page_size


def _new_picks(q: Tensor, k: int) -> Tensor:
    return q.new_empty(count_rows(q, 3, MAX_ROWS), k if 0 < k <= MAX_K else 0, dtype=torch.int32)


def _new_scores(q: Tensor, cache: Tensor, block_table: Tensor, max_seq_len: int | None) -> Tensor:
    width = table_capacity(cache, block_table) if max_seq_len is None else max(max_seq_len, 0)
    return q.new_empty(count_rows(q, 3, MAX_ROWS), width, dtype=torch.float32)


def _new_flat_scores(q: Tensor, keys: Tensor, max_seq_len: int | None) -> Tensor:
    width = count_rows(keys, 2, MAX_ROWS) if max_seq_len is None else max(max_seq_len, 0)
    return q.new_empty(count_rows(q, 3, MAX_ROWS), width, dtype=torch.float32)


def _scratch_bytes(q: Tensor, k: int, q_indptr: Tensor | None, prefix_groups: Tensor | None) -> int:
    is_decode = q_indptr is None and prefix_groups is None
    return _workspace_bytes(q.get_device(), k, is_decode) if 0 < k <= MAX_K else 0  # the call itself names a bad k


def _flat_scratch_bytes(q: Tensor, k: int) -> int:
    return _workspace_bytes(q.get_device(), k, False) if 0 < k <= MAX_K else 0


index_topk = declare(
    "index_topk",
    f"{_PAGED_INPUTS}, SymInt k, Tensor(a!) out, Tensor(b!)? out_positions, Tensor(c!)? out_scores, "
    f"Tensor(d!)? workspace, {_FORMAT}, Tensor? prefix_groups=None",
    results={"out": _new_picks},
    scratch_bytes=_scratch_bytes,
)
index_scores = declare(
    "index_scores",
    f"{_PAGED_INPUTS}, bool clean, Tensor(a!) out, Tensor? workspace, {_FORMAT}",
    results={"out": _new_scores},
)
index_topk_flat = declare(
    "index_topk_flat",
    f"{_FLAT_INPUTS}, Tensor? offsets, SymInt k, Tensor(a!) out, Tensor(b!)? out_scores, Tensor(c!)? workspace",
    results={"out": _new_picks},
    scratch_bytes=_flat_scratch_bytes,
)
index_scores_flat = declare(
    "index_scores_flat",
    f"{_FLAT_INPUTS}, bool clean, Tensor(a!) out, Tensor? workspace",
    results={"out": _new_flat_scores},
)


def _new_groups(seq_lens: Tensor) -> Tensor:
    return seq_lens.new_empty(count_rows(seq_lens, max(seq_lens.ndim, 1), MAX_ROWS), 2, dtype=torch.int32)


find_prefix_groups = declare(
    "find_prefix_groups",
    "Tensor seq_lens, Tensor block_table, SymInt page_size, Tensor? table_rows, Tensor(a!) out",
    results={"out": _new_groups},
)


def _empty_workspace(device: torch.device) -> Tensor:
    index = device_index(device)
    size = max(_workspace_bytes(index, MAX_K, False), attention_bytes(index))
    return torch.empty(size, dtype=torch.uint8, device=device)


new_workspace = op(
    "new_workspace", "(Device device) -> Tensor", lambda device: _empty_workspace(device).zero_(), _empty_workspace
)


def check_picks(
    rows: Tensor,
    cache: Tensor,
    block_table: Tensor,
    q_indptr: Tensor | None,
    table_rows: Tensor | None,
    prefix_groups: Tensor | None,
    k: int,
    out: Tensor,
    out_positions: Tensor | None,
    workspace: Tensor | None,
) -> None:
    """Raises what `index_topk` would for its outputs and groups, on a batch with the rows and the device of `rows`."""
    tensors = (rows, cache, block_table, q_indptr, table_rows, prefix_groups, out, out_positions, workspace)
    if torch.compiler.is_dynamo_compiling() or any(type(t) is not Tensor for t in tensors if t is not None):
        return  # they may have no memory
    LIBRARY.check_picks(*tensors[:6], k, *tensors[6:], 0, 0, 0, 0, workspace is not None)
