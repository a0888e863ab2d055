"""The compiled calls that select from given scores, as plain functions and as ops."""

import functools
import math

from torch import Tensor, get_num_threads

from kvsieve._library import (
    LIBRARY,
)
from kvsieve._ops import NO_SCRATCH, Scratch, new_scratch, op

_topk = LIBRARY.topk
_minimax_decode_topk = LIBRARY.minimax_decode_topk
_minimax_decode_topk_page_table = LIBRARY.minimax_decode_topk_page_table

_MINIMAX_INPUTS = "Tensor score, Tensor seq_lens, SymInt block_size"


@functools.lru_cache(maxsize=4096)
def _selection_scratch_bytes(device: int, shape: tuple[int, ...], k: int) -> int:
    if not shape:
        return 0
    try:
        return int(LIBRARY.topk_workspace_bytes(device, math.prod(shape[:-1]), shape[-1], k))
    except ValueError:
        return 0  # the call itself names the bad argument


def _selection_scratch(scores: Tensor, k: int) -> Scratch:
    size = _selection_scratch_bytes(scores.get_device(), scores.shape, k) if scores.is_cuda else 0
    return new_scratch(scores, size) if size else NO_SCRATCH


@op(
    "(Tensor scores, Tensor? lengths, Tensor? starts, Tensor? block_table, SymInt page_size, Tensor? table_rows, "
    "Tensor? table_starts, Tensor? offsets, bool fill, SymInt k, Tensor(a!) out, Tensor(b!)? out_positions, "
    "Tensor(c!)? workspace) -> ()"
)
def topk(
    scores: Tensor,
    lengths: Tensor | None,
    starts: Tensor | None,
    block_table: Tensor | None,
    page_size: int,
    table_rows: Tensor | None,
    table_starts: Tensor | None,
    offsets: Tensor | None,
    fill: bool,
    k: int,
    out: Tensor,
    out_positions: Tensor | None,
    workspace: Tensor | None,
) -> None:
    _owner, address, size = _selection_scratch(scores, k) if workspace is None else NO_SCRATCH
    _topk(
        scores, lengths, starts, block_table, page_size, table_rows, table_starts, offsets, fill,
        k, out, out_positions, workspace, get_num_threads(), address, size,
    )  # fmt: skip


def _with_adjacent_blocks(score: Tensor) -> Tensor:
    """SGLang's MiniMax calls take any strides."""
    return score if score.is_contiguous() or score.stride(-1) == 1 else score.contiguous()


@op(f"({_MINIMAX_INPUTS}, SymInt topk, Tensor(a!) out) -> ()")
def minimax_decode_topk(score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor) -> None:
    _owner, address, size = _selection_scratch(score, topk)
    _minimax_decode_topk(
        _with_adjacent_blocks(score), seq_lens, block_size, topk, out, None, get_num_threads(), address, size
    )


@op(
    f"({_MINIMAX_INPUTS}, Tensor req_to_token, Tensor slot_ids, SymInt page_size, SymInt topk, "
    "Tensor(a!) page_table, Tensor(b!) key_counts) -> ()"
)
def minimax_decode_topk_page_table(
    score: Tensor,
    seq_lens: Tensor,
    block_size: int,
    req_to_token: Tensor,
    slot_ids: Tensor,
    page_size: int,
    topk: int,
    page_table: Tensor,
    key_counts: Tensor,
) -> None:
    _owner, address, size = _selection_scratch(score, topk)
    _minimax_decode_topk_page_table(
        _with_adjacent_blocks(score), seq_lens, block_size, req_to_token, slot_ids, page_size,
        topk, page_table, key_counts, None, get_num_threads(), address, size,
    )  # fmt: skip
