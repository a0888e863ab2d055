"""The calls that select from given scores."""

import functools
import math

import torch
from torch import Tensor

from kvsieve._core.arguments import check_hint, count_rows, exceeds
from kvsieve._core.declare import declare
from kvsieve._core.library import LIBRARY, MAX_BLOCK_SIZE, MAX_K, MAX_ROWS


@functools.lru_cache(maxsize=4096)
def _scratch_bytes(device: int, shape: tuple[int, ...], k: int) -> int:
    if not shape:
        return 0
    try:
        return int(LIBRARY.topk_workspace_bytes(device, math.prod(shape[:-1]), shape[-1], k))
    except ValueError:
        return 0  # the call itself names the bad argument


def _width(k: int) -> int:
    return k if 0 < k <= MAX_K else 0


def _new_picks(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty(count_rows(scores, 2, MAX_ROWS), _width(k), dtype=torch.int32)


@declare(
    {(): check_hint},
    results={"out": _new_picks},
    scratch_bytes=lambda scores, k: _scratch_bytes(scores.get_device(), scores.shape, k),
)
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


def _with_adjacent_blocks(score: Tensor) -> Tensor:
    """SGLang's MiniMax calls take any strides."""
    is_dense = isinstance(score, Tensor) and score.layout == torch.strided and not score.is_nested
    return score.contiguous() if is_dense and score.ndim == 3 and score.stride(2) != 1 else score


def _minimax_scratch_bytes(score: Tensor, topk: int) -> int:
    return _scratch_bytes(score.get_device(), score.shape, topk)


def _heads_and_batch(score: Tensor) -> tuple[int, int]:
    shape = score.shape
    return (shape[0], shape[1]) if len(shape) == 3 and not exceeds(shape[0] * shape[1], MAX_ROWS) else (0, 0)


def _new_blocks(score: Tensor, topk: int) -> Tensor:
    return score.new_empty(*_heads_and_batch(score), _width(topk), dtype=torch.int32)


def _new_page_table(score: Tensor, block_size: int, page_size: int, topk: int) -> Tensor:
    heads, batch = _heads_and_batch(score)
    pages_per_block = block_size // page_size if 0 < page_size <= block_size <= MAX_BLOCK_SIZE else 0
    return score.new_empty(batch * heads, _width(topk) * pages_per_block, dtype=torch.int32)


def _new_key_counts(score: Tensor) -> Tensor:
    heads, batch = _heads_and_batch(score)
    return score.new_empty(batch * heads, dtype=torch.int32)


@declare({"score": _with_adjacent_blocks}, results={"out": _new_blocks}, scratch_bytes=_minimax_scratch_bytes)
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


@declare(
    {"score": _with_adjacent_blocks},
    results={"page_table": _new_page_table, "key_counts": _new_key_counts},
    scratch_bytes=_minimax_scratch_bytes,
)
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
