"""SGLang's top-k calls, for DeepSeek-V3.2, DeepSeek-V4 and MiniMax-M3.

Scores are [T, N] unless said otherwise. Picks are int32, in ascending position and then -1. A row longer than k always
gets k picks: -inf can be picked, and NaN ranks as -inf.
"""

import torch
from torch import Tensor

import kvsieve
from kvsieve._arguments import check_tensors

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


def topk_transform_512(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
) -> None:
    """Writes slots to `out_page_indices` [T, k], whose width is k, and their positions to `out_raw_indices`."""
    _select_into("topk_transform_512", scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


def plan_topk_v2(seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None) -> Tensor:
    """Returns uninitialised metadata of SGLang's shape, which no call here reads."""
    check_tensors("plan_topk_v2", ("seq_lens", "out"), (seq_lens,), (out,))
    return seq_lens.new_empty(seq_lens.numel() + 1, 2) if out is None else out


def topk_transform_512_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor | None,
    out_raw_indices: Tensor | None = None,
) -> None:
    """Like `topk_transform_512`. Without `page_tables` it writes positions. `metadata` is ignored."""
    _select_into("topk_transform_512_v2", scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


def minimax_decode_topk(
    score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor | None = None, early_release: bool = False
) -> Tensor:
    """`kvsieve.minimax_decode_topk`, on scores [heads, batch, blocks]. `early_release` is ignored."""
    return kvsieve.minimax_decode_topk(score, seq_lens, block_size, topk, out=out)


def _select_into(
    call: str,
    scores: Tensor,
    seq_lens: Tensor,
    table: Tensor | None,
    out: Tensor,
    page_size: int,
    out_positions: Tensor | None,
) -> None:
    check_tensors(call, ("out_page_indices",), (out,))
    if out.ndim != 2:
        raise ValueError(f"{call}: out_page_indices has shape {list(out.shape)}, expected [rows, k]")
    kvsieve.topk(
        scores, out.shape[1], seq_lens,
        block_table=table, page_size=1 if table is None else page_size, fill=True, out=out, out_positions=out_positions,
    )  # fmt: skip
