"""Finds the requests that share leading pages."""

import torch
from torch import Tensor

from kvsieve import _indexer_ops
from kvsieve._arguments import as_int, check_tensors, exceeds, is_plain_eager
from kvsieve._library import MAX_ROWS

_NAMES = ("seq_lens", "block_table", "table_rows", "out")


def find_prefix_groups(
    seq_lens: Tensor,
    block_table: Tensor,
    page_size: int = 64,
    *,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `prefix_groups` for `index_topk`. Call it once a step, and hand the result to every layer.

    Args:
        seq_lens: int32 or int64 [B], each request's keys.
        block_table, table_rows: as in `index_topk`.
        page_size: that of the cache.
        out: int32 [B, 2], to receive the result.

    Returns:
        int32 [B, 2]. Each run of 512 requests is put in an order in which those that share long prefixes are
        neighbours. Entry i is a request, and the leading keys that it shares with the request of entry i - 1.
    """
    tensors, options = (seq_lens, block_table), (table_rows, out)
    check_tensors("find_prefix_groups", _NAMES, tensors, options)
    page_size = as_int("find_prefix_groups", "page_size", page_size)
    run = (
        _indexer_ops.find_prefix_groups
        if is_plain_eager(tensors, options)
        else torch.ops.kvsieve.find_prefix_groups.default
    )
    if out is None:
        requests = seq_lens.shape[0] if seq_lens.ndim and not exceeds(seq_lens.shape[0], MAX_ROWS) else 0
        out = seq_lens.new_empty(requests, 2, dtype=torch.int32)
    run(seq_lens, block_table, page_size, table_rows, out)
    return out
