"""Finds the requests that share leading pages."""

from torch import Tensor

from kvsieve._calls import indexer_ops as _indexer_ops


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
    return _indexer_ops.find_prefix_groups(seq_lens, block_table, page_size, table_rows, out)
