"""FlashInfer's top-k calls.

Scores are float32, float16 or bfloat16 [T, N]. A row longer than k always gets k picks: -inf can be picked, and NaN
ranks as -inf. Results are always reproducible and fit for a graph, so `deterministic` and `dsa_graph_safe` are ignored.
"""

import math

from torch import Tensor

from kvsieve._core.arguments import as_int

from ._ties import TopKTieBreak, check_matrix, select

__all__ = ["TopKTieBreak", "top_k", "top_k_page_table_transform", "top_k_ragged_transform", "topk"]


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns each row's k best values and their int64 indices, best first if `sorted` and otherwise by index."""
    call = "top_k"
    check_matrix(call, input)
    if as_int(call, "k", k) > input.shape[1]:
        raise ValueError(f"{call}: k is {k}, expected at most the width of input, {input.shape[1]}")
    indices = select(call, tie_break, input, k, None, None).long()
    values = input.gather(1, indices)
    if not sorted:
        return values, indices
    order = values.nan_to_num(-math.inf, math.inf, -math.inf).argsort(dim=1, descending=True, stable=True)
    return values.gather(1, order), indices.gather(1, order)


topk = top_k  # FlashInfer's module has it under both names


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """Returns int32 [T, k]: the slots of each row's best scores, then -1.

    Args:
        src_page_table: [B, P]. Row i uses line `row_to_batch[i]`, or by default line i.
        lengths, row_starts: [T]. Row i selects among `lengths[i]` scores from column `row_starts[i]` on.
        page_table_row_starts: [T], the column of each row's first page. With pages of 1 it defaults to `row_starts`.
        out_raw_indices: int32 [T, k], which gets the picks' positions, counted from the row's start.
    """
    call = "top_k_page_table_transform"
    if page_table_row_starts is None and row_starts is not None:
        if page_size != 1:
            raise ValueError(
                f"{call}: page_table_row_starts is None, expected a tensor with row_starts and page_size {page_size}"
            )
        page_table_row_starts = row_starts
    return select(
        call, tie_break, input, k, lengths, row_starts,
        block_table=src_page_table, page_size=page_size, table_rows=row_to_batch, table_starts=page_table_row_starts,
        out=out, out_positions=out_raw_indices,
    )  # fmt: skip


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """Returns int32 [T, k]: the positions of row i's best scores, from its start, plus `offsets[i]`; then -1."""
    return select("top_k_ragged_transform", tie_break, input, k, lengths, row_starts, offsets=offsets)
