"""SGLang's top-k calls, for DeepSeek-V3.2, DeepSeek-V4 and MiniMax-M3.

Scores are [T, N] unless said otherwise. Picks are int32, in ascending position and then -1. A row longer than k always
gets k picks: -inf can be picked, and NaN ranks as -inf.
"""

import torch
from torch import Tensor

import kvsieve
from kvsieve._core.arguments import check_tensors

from .._logits import check_dtype


def fast_topk_v2(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    """Returns [T, topk] positions, counted from each row's start."""
    return kvsieve.topk(score, topk, lengths, starts=row_starts, fill=True)


def fast_topk_transform_ragged_fused(
    score: Tensor, lengths: Tensor, topk_indices_offset: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """Returns [T, topk] positions, counted from each row's start, plus its offset."""
    return kvsieve.topk(score, topk, lengths, starts=row_starts, offsets=topk_indices_offset, fill=True)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """Returns [T, topk] slots. `row_starts` moves a row's scores, and not its place in the table.

    Args:
        page_table_size_1: [B, P], the slot of each position.
        cu_seqlens_q: [B + 1]. Line b serves the rows from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`. As in SGLang,
            it is not read in decode, which is when B equals T and there are no `row_starts`.
    """
    call = "fast_topk_transform_fused"
    check_tensors(call, ("score", "page_table_size_1", "cu_seqlens_q"), (score, page_table_size_1, cu_seqlens_q))
    check_dtype(call, "the dtype of cu_seqlens_q", cu_seqlens_q.dtype, (torch.int32, torch.int64))
    for name, matrix in (("score", score), ("page_table_size_1", page_table_size_1)):
        if matrix.ndim != 2:
            raise ValueError(f"{call}: {name} has shape {list(matrix.shape)}, expected two dimensions")
    num_rows, num_requests = score.shape[0], page_table_size_1.shape[0]
    if cu_seqlens_q.shape != (num_requests + 1,) or cu_seqlens_q.device != score.device:
        raise ValueError(
            f"{call}: cu_seqlens_q has shape {list(cu_seqlens_q.shape)} on {cu_seqlens_q.device}, "
            f"expected [{num_requests + 1}] on {score.device} to match page_table_size_1 and score"
        )
    lines = None
    if row_starts is not None or num_requests != num_rows:
        rows = torch.arange(num_rows, dtype=cu_seqlens_q.dtype, device=score.device)
        lines = torch.searchsorted(cu_seqlens_q[1:].contiguous(), rows, right=True)
    return kvsieve.topk(
        score, topk, lengths, starts=row_starts, block_table=page_table_size_1, table_rows=lines, fill=True
    )


def topk_transform_paged(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
) -> None:
    """Writes slots to `out_page_indices` [T, k], whose width is k, and their positions to `out_raw_indices`."""
    call = "topk_transform_paged"
    check_tensors(call, ("page_tables",), (page_tables,))
    kvsieve.topk(
        scores, _k_of(call, "out_page_indices", out_page_indices), seq_lens,
        block_table=page_tables, page_size=page_size, fill=True, out=out_page_indices, out_positions=out_raw_indices,
    )  # fmt: skip


def plan_topk_v2(seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None) -> Tensor:
    """Returns int32 [T + 1, 2], which no call here reads. To SGLang's own kernels it says: split no row."""
    call = "plan_topk_v2"
    check_tensors(call, ("seq_lens", "out"), (seq_lens,), (out,))
    shape = (seq_lens.numel() + 1, 2)
    plan = seq_lens.new_empty(shape, dtype=torch.int32) if out is None else out
    check_dtype(call, "the dtype of out", plan.dtype, (torch.int32,))
    if plan.shape != shape:
        raise ValueError(f"{call}: out has shape {list(plan.shape)}, expected {list(shape)} to match seq_lens")
    # The first line holds the unsigned length above which rows are split, and then the number of such rows.
    torch.arange(-1, 1, out=plan[0])
    return plan


def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor | None,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """Like `topk_transform_paged`. Without `page_tables` it writes positions. `metadata` and the flags are ignored."""
    kvsieve.topk(
        scores, _k_of("topk_transform_paged_v2", "out_page_indices", out_page_indices), seq_lens,
        block_table=page_tables, page_size=1 if page_tables is None else page_size, fill=True,
        out=out_page_indices, out_positions=out_raw_indices,
    )  # fmt: skip


def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Writes to `out_indices` [T, k] positions, counted from each row's start, plus `out_offsets`, an input [T]."""
    k = _k_of("topk_transform_ragged_v2", "out_indices", out_indices)
    kvsieve.topk(scores, k, seq_lens, starts=row_starts, offsets=out_offsets, fill=True, out=out_indices)


def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Writes slots from line `row_to_batch[i]`. `row_starts` moves a row's scores, and not its place in the table."""
    call = "topk_transform_packed_v2"
    check_tensors(call, ("page_tables",), (page_tables,))
    kvsieve.topk(
        scores, _k_of(call, "out_page_indices", out_page_indices), seq_lens, starts=row_starts,
        block_table=page_tables, page_size=page_size, table_rows=row_to_batch, fill=True, out=out_page_indices,
    )  # fmt: skip


# Their names in SGLang's earlier releases.
topk_transform_512 = topk_transform_paged
topk_transform_512_v2 = topk_transform_paged_v2


def minimax_decode_topk(
    score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor | None = None, early_release: bool = False
) -> Tensor:
    """`kvsieve.minimax_decode_topk`, on scores [heads, batch, blocks]. `early_release` is ignored."""
    return kvsieve.minimax_decode_topk(score, seq_lens, block_size, topk, out=out)


def _k_of(call: str, name: str, out: Tensor) -> int:
    check_tensors(call, (name,), (out,))
    if out.ndim != 2:
        raise ValueError(f"{call}: {name} has shape {list(out.shape)}, expected [rows, k]")
    return out.shape[1]
