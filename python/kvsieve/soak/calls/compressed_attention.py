"""`prepare_latents`, `rotate_heads` and `window_slots`."""

import torch
from torch import Tensor

import kvsieve
from kvsieve import reference
from kvsieve.bench.harness.case import LATENT_DIM
from kvsieve.bench.prepare.history import fill_state
from kvsieve.reference._mla_cache import token_parts

from ..dice import FLOATS, NAN_BYTE, Dice
from ..trial import Arguments, Trial, accept, is_near
from .registry import recipe
from .rows import NUM_POSITIONS, draw_compressor, draw_rope_table, draw_rows

# Rounding in float32 may move a value to its neighbour. Each is a share of the vector's largest value.
_STEPS = {None: 0.02, "v4": 0.13, "v41": 0.13, "v41_new": 0.13, "v41_fp4": 0.51, "v41_fp4_new": 0.51}


def _accept_near(got: Tensor, wanted: Tensor, format: str | None = None) -> None:
    """Of floats, or of two packed caches. A vector that the reference has not stored is NaN, and must stay as it is."""
    if format is None:
        found, exact = got.double(), wanted.double()
        parts = [(got.view(torch.uint8), wanted.view(torch.uint8))]
    else:
        slots = torch.arange(got.shape[0] * got.shape[1], device=got.device).view(got.shape[:2])
        found, exact = (
            reference.gather_mla_tokens(cache, slots, format=format).view(*slots.shape, -1) for cache in (got, wanted)
        )
        parts = list(zip(token_parts(got, format), token_parts(wanted, format), strict=True))
    is_right = is_near(found, exact, _STEPS[format] * exact.abs().amax(dim=-1, keepdim=True)) & ~exact.isnan()
    for pair in parts:
        accept(*pair, is_right.all(dim=-1, keepdim=True))


@recipe("prepare_latents", cases=4)
def prepare_latents(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        reference.prepare_latents(**wanted)
        _accept_near(got["cache"], wanted["cache"], wanted["format"])
        if got["out"] is not None:
            _accept_near(got["out"], wanted["out"])

    ratio, format, dtype = dice.pick(1, 2, 4, 128), dice.pick(*_STEPS), dice.pick(*FLOATS)
    rows, page_size = dice.size(min(max(24, 3 * ratio) + 8 * dice.scale, 900)), dice.pick(1, 6, 64)
    width = LATENT_DIM * {1: 1, 4: 4}.get(ratio, 2)
    placed, table = draw_rows(dice, rows, page_size, ratio, needs_table=ratio > 1), draw_rope_table(dice)

    compressor = None
    if ratio > 1:
        state = dice.normal(
            len(placed.starts), dice.pick(8, 16) if ratio == 4 else ratio + dice.pick(0, 5), width, dtype=dtype
        )
        fill_state(state, placed.starts, kvsieve.Rotation(table), ratio)
        compressor = draw_compressor(dice, placed, dice.normal(ratio, width // 2) if dice.maybe() else None, state)
    pages = placed.num_slots // page_size
    if format is None:
        cache = dice.output(pages, page_size, LATENT_DIM, dtype=dice.pick(torch.bfloat16, torch.float16))
    else:
        cache = reference.new_mla_cache(pages, page_size, format=format, device=dice.device)
    cache.view(torch.uint8).fill_(NAN_BYTE)
    arguments = {
        "cache": cache,
        "tokens": dice.normal(rows, width, dtype=dtype),
        "positions": dice.index(placed.positions),
        "norm": kvsieve.Norm((1 + dice.normal(LATENT_DIM) / 4).to(dice.pick(*FLOATS))) if dice.maybe(0.8) else None,
        "table": table,
        "tokens_per_key": ratio,
        "compressor": compressor,
        "v41_rounding": dice.maybe(),
        "format": format,
        "out": dice.optional_output(rows, LATENT_DIM, dtype=dice.pick(*FLOATS)),
    }
    return Trial(arguments | placed.placement, expect)


@recipe("rotate_heads")
def rotate_heads(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        reference.rotate_heads(**wanted)
        _accept_near(got["out"], wanted["out"])

    rows, heads, dtype = dice.size(4 + 4 * dice.scale), dice.pick(16, 64, dice.size(128)), dice.pick(*FLOATS)
    arguments = {
        "heads": dice.vectors(rows, heads, LATENT_DIM, dtype=dtype),
        "positions": dice.index(dice.padded(dice.integers(NUM_POSITIONS, rows), NUM_POSITIONS)),
        "table": draw_rope_table(dice),
        "inverse": dice.maybe(),
        "eps": dice.pick(None, 1e-6),
        "q_indptr": dice.index(dice.bounds(dice.size(8), rows)) if dice.maybe() else None,
        "out": dice.output(rows, heads, LATENT_DIM, dtype=dtype),
    }
    return Trial(arguments, expect)


@recipe("window_slots")
def window_slots(dice: Dice) -> Trial:
    rows, window, page_size = dice.size(64 + 8 * dice.scale), dice.pick(128, dice.size(600)), dice.pick(1, 6, 64)
    ratio = dice.pick(1, 1, 2, 128)
    placed = draw_rows(dice, rows, page_size, ratio, needs_table=True)
    arguments = {
        "positions": dice.index(placed.positions),
        "window": window,
        "page_size": page_size,
        "tokens_per_key": ratio,
        "out": dice.output(rows, window),
        "out_counts": dice.optional_output(rows),
    }
    return Trial(arguments | placed.placement)
