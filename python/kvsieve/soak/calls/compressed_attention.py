"""`rotate_heads` and `window_slots`."""

from kvsieve import reference
from kvsieve.bench.harness.case import LATENT_DIM

from ..dice import FLOATS, Dice
from ..trial import Arguments, Trial
from .prepare_mla import accept_rounded
from .registry import recipe
from .rows import NUM_POSITIONS, draw_rope_table, draw_rows


@recipe("rotate_heads")
def rotate_heads(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        reference.rotate_heads(**wanted)
        accept_rounded(got["out"], wanted["out"])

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
