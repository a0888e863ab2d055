"""The public calls that select from given scores."""

import torch
from torch import Tensor

from kvsieve._calls import topk_ops as _topk_ops
from kvsieve._core.arguments import as_int


def topk(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    block_table: Tensor | None = None,
    page_size: int = 1,
    table_rows: Tensor | None = None,
    table_starts: Tensor | None = None,
    offsets: Tensor | None = None,
    fill: bool = False,
    max_seq_len: int | None = None,
    out: Tensor | None = None,
    out_positions: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns the positions of each row's k best scores, or with a block table their slots.

    The choice is exact, and equal scores go to the lower position. NaN and -inf are never picked, except with `fill`.

    Args:
        scores: float32, float16 or bfloat16 [T, N], with any row stride.
        k: 1 to 8192.
        lengths: int32 or int64 [T], as all indices are. By default a row runs to its last column.
        starts: [T]; position p of row t is scores[t, starts[t] + p].
        block_table: [T, P]; position p becomes the slot block_table[t, p // page_size] * page_size + p % page_size.
        page_size: 1 to 2^31 - 1.
        table_rows: [T]; row t uses block_table[table_rows[t]].
        table_starts: [T]; row t's pages begin at this column of the table.
        offsets: [T], added to each row's positions. Not with a block table.
        fill: whether NaN ranks as -inf and -inf can be picked, so that a row gets k picks or all its positions.
        max_seq_len: accepted and not needed.
        out: int32 [T, k], to receive the result.
        out_positions: int32 [T, k], to receive each pick's position, then -1.
        workspace: from `new_workspace`, used by one call at a time. Only a few very wide rows need scratch memory.

    Returns:
        int32 [T, k], in ascending position and then -1.
    """
    if max_seq_len is not None:
        as_int("topk", "max_seq_len", max_seq_len)
    return _topk_ops.topk(
        scores, lengths, starts, block_table, page_size, table_rows, table_starts, offsets, fill,
        k, out, out_positions, workspace,
    )  # fmt: skip


def minimax_decode_topk(
    score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor | None = None
) -> Tensor:
    """MiniMax-M3's block selection: returns each head's `topk` best blocks of keys.

    Request b has ceil(seq_lens[b] / block_size) blocks. Equal scores go to the lower block, NaN ranks as -inf, and -inf
    can be picked.

    Args:
        score: float32, float16 or bfloat16 [heads, batch, blocks].
        seq_lens: int32 or int64 [batch], in keys.
        block_size: the keys in a block, 1 to 65536.
        topk: 1 to 8192.
        out: int32 [heads, batch, topk], to receive the result.

    Returns:
        int32 [heads, batch, topk] blocks, ascending and then -1.
    """
    return _topk_ops.minimax_decode_topk(_with_adjacent_blocks(score), seq_lens, block_size, topk, out)


def minimax_decode_topk_page_table(
    score: Tensor, seq_lens: Tensor, req_to_token: Tensor, slot_ids: Tensor, block_size: int, topk: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """Picks as `minimax_decode_topk` does, and returns the picks as a page table for a dense attention kernel.

    Row b * heads + h is head h of request b. For a page whose first key is at position p, it holds

        req_to_token[slot_ids[b], p] // page_size * heads + h

    Args:
        req_to_token: int32 or int64 [lines, keys], each key's slot. A position past its width reads the last column.
        slot_ids: int32 or int64 [batch], each request's line.
        page_size: a divisor of block_size.

    Returns:
        int32 [batch * heads, topk * block_size // page_size], the pages of the picked blocks in order and then -1; and
        int32 [batch * heads], the number of keys in those blocks.
    """
    return _topk_ops.minimax_decode_topk_page_table(
        _with_adjacent_blocks(score), seq_lens, block_size, req_to_token, slot_ids, page_size, topk, None, None
    )


def _with_adjacent_blocks(score: Tensor) -> Tensor:
    """SGLang's MiniMax calls take any strides."""
    is_dense = isinstance(score, Tensor) and score.layout == torch.strided and not score.is_nested
    return score.contiguous() if is_dense and score.ndim == 3 and score.stride(2) != 1 else score
