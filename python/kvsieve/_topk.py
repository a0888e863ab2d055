"""The public calls that select from given scores. They reach the library as those of `_indexer` do."""

import torch
from torch import Tensor

from kvsieve import _topk_ops
from kvsieve._arguments import as_int, check_tensors, exceeds, is_plain_eager
from kvsieve._library import MAX_BLOCK_SIZE, MAX_K, MAX_ROWS

_NAMES = (
    *("scores", "lengths", "starts", "block_table", "table_rows", "table_starts", "offsets"),
    *("out", "out_positions", "workspace"),
)
_MINIMAX_NAMES = ("score", "seq_lens", "out")
_PAGE_TABLE_NAMES = ("score", "seq_lens", "req_to_token", "slot_ids")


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

    The choice is exact, and equal scores go to the lower position. A row of at most k scores gets them all. In a longer
    one NaN and -inf are never picked, unless `fill` says so.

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
        fill: whether NaN ranks as -inf and -inf can be picked, so that a row longer than k gets k picks.
        max_seq_len: accepted and not needed.
        out: int32 [T, k], to receive the result.
        out_positions: int32 [T, k], to receive each pick's position, then -1.
        workspace: from `new_workspace`, used by one call at a time. Only a few very wide rows need scratch memory.

    Returns:
        int32 [T, k], in ascending position and then -1.
    """
    options = (lengths, starts, block_table, table_rows, table_starts, offsets, out, out_positions, workspace)
    if max_seq_len is not None:
        as_int("topk", "max_seq_len", max_seq_len)
    if is_plain_eager((scores,), options) and type(k) is int and type(page_size) is int:
        run = _topk_ops.topk
    else:
        k, page_size = _check_kinds("topk", _NAMES, (scores,), options, k=k, page_size=page_size)
        run = torch.ops.kvsieve.topk.default
    try:
        if out is None:
            shape = scores.shape
            rows = shape[0] if len(shape) == 2 and not exceeds(shape[0], MAX_ROWS) else 0
            out = scores.new_empty(rows, _width(k), dtype=torch.int32)
        run(
            scores, lengths, starts, block_table, page_size, table_rows, table_starts, offsets, bool(fill),
            k, out, out_positions, workspace,
        )  # fmt: skip
    except Exception:
        _check_kinds("topk", _NAMES, (scores,), options, k=k, page_size=page_size)
        raise
    return out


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
    call, inputs, options = "minimax_decode_topk", (score, seq_lens), (out,)
    if is_plain_eager(inputs, options) and type(block_size) is int and type(topk) is int:
        run = _topk_ops.minimax_decode_topk
    else:
        block_size, topk = _check_kinds(call, _MINIMAX_NAMES, inputs, options, block_size=block_size, topk=topk)
        run = torch.ops.kvsieve.minimax_decode_topk.default
    try:
        if out is None:
            heads, batch = _heads_and_batch(score)
            out = score.new_empty(heads, batch, _width(topk), dtype=torch.int32)
        run(score, seq_lens, block_size, topk, out)
    except Exception:
        _check_kinds(call, _MINIMAX_NAMES, inputs, options, block_size=block_size, topk=topk)
        raise
    return out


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
    call, inputs = "minimax_decode_topk_page_table", (score, seq_lens, req_to_token, slot_ids)
    if is_plain_eager(inputs) and type(block_size) is int and type(topk) is int and type(page_size) is int:
        run = _topk_ops.minimax_decode_topk_page_table
    else:
        block_size, topk, page_size = _check_kinds(
            call, _PAGE_TABLE_NAMES, inputs, (), block_size=block_size, topk=topk, page_size=page_size
        )
        run = torch.ops.kvsieve.minimax_decode_topk_page_table.default
    try:
        heads, batch = _heads_and_batch(score)
        pages_per_block = block_size // page_size if 0 < page_size <= block_size <= MAX_BLOCK_SIZE else 0
        page_table = score.new_empty(batch * heads, _width(topk) * pages_per_block, dtype=torch.int32)
        key_counts = score.new_empty(batch * heads, dtype=torch.int32)
        run(score, seq_lens, block_size, req_to_token, slot_ids, page_size, topk, page_table, key_counts)
    except Exception:
        _check_kinds(call, _PAGE_TABLE_NAMES, inputs, (), block_size=block_size, topk=topk, page_size=page_size)
        raise
    return page_table, key_counts


def _check_kinds(
    call: str, names: tuple[str, ...], inputs: tuple[object, ...], options: tuple[object, ...], **integers: object
) -> list[int]:
    """Returns the integers as ints."""
    check_tensors(call, names, inputs, options)
    return [as_int(call, name, value) for name, value in integers.items()]


# Outputs are allocated before the library has checked anything. Where an argument is bad they get a size of 0, and the
# library then names that argument.


def _width(k: int) -> int:
    return k if 0 < k <= MAX_K else 0


def _heads_and_batch(score: Tensor) -> tuple[int, int]:
    shape = score.shape
    return (shape[0], shape[1]) if len(shape) == 3 and not exceeds(shape[0] * shape[1], MAX_ROWS) else (0, 0)
