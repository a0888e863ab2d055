"""`topk` and MiniMax-M3's calls."""

import math

import torch
from torch import Tensor

from kvsieve import reference
from kvsieve.bench.harness.case import pages_of

from ..dice import FLOATS, Dice
from ..trial import Arguments, Trial, passed
from .indexer import draw_k
from .registry import recipe

_MOST_SCORES = 131_072


def _draw_scores(dice: Dice, starts: Tensor, lengths: Tensor, width: int, k: int) -> Tensor:
    """With NaN or +inf wherever a row may not look, and rows at any alignment."""
    margin = dice.pick(0, 0, 1, 3)
    positions = dice.arange(margin + width) - margin - starts.clamp(0, width)[:, None]
    is_unseen = (positions < 0) | (positions >= lengths[:, None])
    scores = dice.scores(len(lengths), margin + width, k).masked_fill(
        is_unseen, dice.values.choice((math.nan, math.inf))
    )
    return scores.to(dice.pick(torch.float32, *FLOATS))[:, margin:]


@recipe("topk", cases=4, takes_workspace=True)
def topk(dice: Dice) -> Trial:
    # On a GPU these widths reach each kernel, and rows that are split.
    width = dice.size(dice.pick(256, 4096, 1024 * dice.scale, 12_000 * dice.scale))
    rows, k = dice.size(min(_MOST_SCORES * dice.scale // width, 20 * dice.scale)), draw_k(dice, width)
    has_starts, has_lengths = dice.maybe(0.3), dice.maybe(0.8)
    starts = dice.spoilt(dice.integers(width // 2 + 1, rows), width) * has_starts
    lengths = dice.ints(dice.lengths(rows, width, k) if has_lengths else [width] * rows)
    arguments = {
        "scores": _draw_scores(dice, starts, lengths, width, k),
        "k": k,
        "lengths": dice.index(lengths) if has_lengths else None,
        "starts": dice.index(starts) if has_starts else None,
        "fill": dice.maybe(0.3),
        "out": dice.output(rows, k),
        "out_positions": dice.optional_output(rows, k),
    }
    if dice.maybe():
        page_size, has_lines = dice.pick(1, 3, 16, 64, 64), dice.maybe()
        lines, pages = dice.size(4) if has_lines else rows, pages_of(width, page_size)
        arguments |= {
            "block_table": dice.index(dice.spoilt(dice.integers(1 << 20, lines, pages), 2**31 - 2)),
            "page_size": page_size,
            "table_rows": dice.index(dice.spoilt(dice.integers(lines, rows), lines)) if has_lines else None,
            "table_starts": dice.index(dice.spoilt(dice.integers(3, rows), pages)) if dice.maybe(0.3) else None,
        }
    elif dice.maybe():
        arguments["offsets"] = dice.index(dice.integers(1 << 30, rows))
    return Trial(arguments)


def _draw_blocks(dice: Dice) -> Arguments:
    heads, batch, blocks = dice.size(4), dice.size(4 + dice.scale), dice.size(dice.pick(64, 256 * dice.scale))
    block_size, k = dice.pick(1, 16, 128, 128), dice.pick(16, 16, dice.size(80))
    seq_lens = dice.ints(dice.lengths(batch, blocks * block_size, k * block_size, block_size))
    lengths = ((seq_lens + block_size - 1) // block_size).repeat(heads)
    score = _draw_scores(dice, torch.zeros_like(lengths), lengths, blocks, k).unflatten(0, (heads, batch))
    return {"score": score, "seq_lens": dice.index(seq_lens), "block_size": block_size, "topk": k}


@recipe("minimax_decode_topk")
def minimax_decode_topk(dice: Dice) -> Trial:
    arguments = _draw_blocks(dice)
    return Trial(arguments | {"out": dice.output(*arguments["score"].shape[:2], arguments["topk"])})


@recipe("minimax_decode_topk_page_table")
def minimax_decode_topk_page_table(dice: Dice) -> Trial:
    """The call takes no outputs, so its results are copied into the image."""

    def keep(arguments: Arguments, results: tuple[Tensor, Tensor]) -> None:
        for kept, result in zip(arguments["_results"], results, strict=True):
            kept.copy_(result)

    def expect(got: Arguments, wanted: Arguments) -> None:
        keep(wanted, reference.minimax_decode_topk_page_table(**passed(wanted)))

    arguments = _draw_blocks(dice)
    (heads, batch, blocks), block_size = arguments["score"].shape, arguments["block_size"]
    lines, pages_per_block = dice.size(3), min(dice.pick(1, 2, 16), block_size)
    arguments |= {
        "req_to_token": dice.index(dice.integers(1 << 24, lines, min(blocks * block_size, 4096 * dice.scale))),
        "slot_ids": dice.index(dice.spoilt(dice.integers(lines, batch), lines)),
        "page_size": block_size // pages_per_block,
        "_results": (dice.output(batch * heads, arguments["topk"] * pages_per_block), dice.output(batch * heads)),
    }
    return Trial(arguments, expect, keep)
