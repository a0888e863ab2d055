"""The declarations of the calls that select from given scores."""

import functools
import math

import torch
from torch import Tensor

from kvsieve._core.arguments import count_rows, exceeds
from kvsieve._core.library import LIBRARY, MAX_BLOCK_SIZE, MAX_K, MAX_ROWS
from kvsieve._core.ops import declare

_MINIMAX_INPUTS = "Tensor score, Tensor seq_lens, SymInt block_size"


@functools.lru_cache(maxsize=4096)
def _scratch_bytes(device: int, shape: tuple[int, ...], k: int) -> int:
    if not shape:
        return 0
    try:
        return int(LIBRARY.topk_workspace_bytes(device, math.prod(shape[:-1]), shape[-1], k))
    except ValueError:
        return 0  # the call itself names the bad argument


def _minimax_scratch_bytes(score: Tensor, topk: int) -> int:
    return _scratch_bytes(score.get_device(), score.shape, topk)


def _width(k: int) -> int:
    return k if 0 < k <= MAX_K else 0


def _heads_and_batch(score: Tensor) -> tuple[int, int]:
    shape = score.shape
    return (shape[0], shape[1]) if len(shape) == 3 and not exceeds(shape[0] * shape[1], MAX_ROWS) else (0, 0)


def _new_page_table(score: Tensor, block_size: int, page_size: int, topk: int) -> Tensor:
    heads, batch = _heads_and_batch(score)
    pages_per_block = block_size // page_size if 0 < page_size <= block_size <= MAX_BLOCK_SIZE else 0
    return score.new_empty(batch * heads, _width(topk) * pages_per_block, dtype=torch.int32)


def _new_key_counts(score: Tensor) -> Tensor:
    heads, batch = _heads_and_batch(score)
    return score.new_empty(batch * heads, dtype=torch.int32)


topk = declare(
    "topk",
    "Tensor scores, Tensor? lengths, Tensor? starts, Tensor? block_table, SymInt page_size, Tensor? table_rows, "
    "Tensor? table_starts, Tensor? offsets, bool fill, SymInt k, Tensor(a!) out, Tensor(b!)? out_positions, "
    "Tensor(c!)? workspace",
    results={"out": lambda scores, k: scores.new_empty(count_rows(scores, 2, MAX_ROWS), _width(k), dtype=torch.int32)},
    scratch_bytes=lambda scores, k: _scratch_bytes(scores.get_device(), scores.shape, k),
)
minimax_decode_topk = declare(
    "minimax_decode_topk",
    f"{_MINIMAX_INPUTS}, SymInt topk, Tensor(a!) out",
    results={"out": lambda score, topk: score.new_empty(*_heads_and_batch(score), _width(topk), dtype=torch.int32)},
    scratch_bytes=_minimax_scratch_bytes,
)
minimax_decode_topk_page_table = declare(
    "minimax_decode_topk_page_table",
    f"{_MINIMAX_INPUTS}, Tensor req_to_token, Tensor slot_ids, SymInt page_size, SymInt topk, "
    "Tensor(a!) page_table, Tensor(b!) key_counts",
    results={"page_table": _new_page_table, "key_counts": _new_key_counts},
    scratch_bytes=_minimax_scratch_bytes,
)
