"""`prepare_queries`, `prepare_keys` and `prepare_step`."""

from typing import Any

import torch
from torch import Tensor

import kvsieve
from kvsieve import reference
from kvsieve.bench.harness.case import HEAD_DIM
from kvsieve.bench.prepare.history import fill_state

from ..dice import FLOATS, Dice
from ..trial import Arguments, Trial, accept, is_near, passed
from .keys import CacheKind, Vectors, draw_cache_kind
from .registry import recipe
from .rows import NUM_POSITIONS, draw_compressor, draw_rope_table, draw_rows

_TOKENS_PER_KEY = 4  # with a compressor
_BLANK_BYTE = 0x25  # as a value and as a scale, a tiny finite number
# Rounding in float32 may move a value to the next code: at most from 256 to 288 in FP8, and from 4 to 6 in FP4.
_CODE_STEPS = {"fp8": 0.13, "fp4": 0.51}  # as a share of the vector's largest value


def _are_near(got: Tensor, wanted: Tensor, format: str) -> Tensor:
    """For each dequantised vector."""
    return is_near(got, wanted, _CODE_STEPS[format] * wanted.abs().amax(dim=-1, keepdim=True)).all(dim=-1)


def _query_bytes(q: Tensor | tuple[Tensor, Tensor]) -> list[Tensor]:
    """Views [T, H, n] of the values, and of any scales."""
    return [part.view(torch.uint8) for part in ((q[0], q[1][:, :, None]) if isinstance(q, tuple) else (q,))]


def _expect_queries(
    got: kvsieve.PreparedQueries, wanted: kvsieve.PreparedQueries, exact: tuple[Any, ...], rotation: kvsieve.Rotation
) -> None:
    def weighted(queries: kvsieve.PreparedQueries) -> Tensor:
        q = Vectors(*_query_bytes(queries.q)).widened() if isinstance(queries.q, tuple) else queries.q.double()
        return q * queries.weights[:, :, None]

    for part, value in zip((*_query_bytes(wanted.q), *wanted[1:]), (*_query_bytes(exact[0]), *exact[1:]), strict=True):
        part.copy_(value)
    is_right = _are_near(weighted(got), weighted(wanted), "fp4" if isinstance(got.q, tuple) else "fp8")
    for found, part in zip(_query_bytes(got.q), _query_bytes(wanted.q), strict=True):
        accept(found, part, is_right[:, :, None])
    # A power-of-two scale on a boundary may come out as either neighbour, and so may an amax in bfloat16.
    ratio = got.weights / wanted.weights
    is_scaled = is_near(ratio, ratio.log2().round().clamp(-1, 1).exp2(), 2**-6 if rotation.v41_rounding else 1e-4)
    accept(got.weights, wanted.weights, is_right & is_scaled)


def _expect_keys(got: Tensor, wanted: Tensor, kind: CacheKind) -> None:
    """Of two caches. Only the keys that the reference has stored may differ."""
    found, exact = kind.read(got), kind.read(wanted)
    is_right = _are_near(found.widened(), exact.widened(), kind.format) & (exact.scales != _BLANK_BYTE).any(dim=1)
    kind.write(wanted, Vectors(*(torch.where(is_right[:, None], *pair) for pair in zip(found, exact, strict=True))))


def _draw_common(dice: Dice, positions: Tensor, compresses: bool = False) -> Arguments:
    table, hadamard = draw_rope_table(dice), dice.maybe(0.6)
    v41_rounding = not hadamard and not compresses and dice.maybe(0.7)
    rotation = kvsieve.Rotation(table, dice.maybe(), dice.maybe(), hadamard, v41_rounding)
    return {"positions": dice.index(positions), "rotation": rotation, "power_of_two_scales": dice.maybe()}


def _draw_queries(dice: Dice, rows: int, dtype: torch.dtype, format: str) -> Arguments:
    heads = dice.pick(64, 32, dice.size(128))
    q: Tensor | tuple[Tensor, Tensor] = dice.output(rows, heads, HEAD_DIM, dtype=torch.float8_e4m3fn)
    if format == "fp4":
        q = dice.output(rows, heads, HEAD_DIM // 2, dtype=torch.int8), dice.output(rows, heads)
    return {
        "q": dice.vectors(rows, heads, HEAD_DIM, dtype=dtype),
        "weights": dice.normal(rows, heads, dtype=dice.pick(*FLOATS)),
        "weight_scale": dice.pick(None, 0.37),
        "out": kvsieve.PreparedQueries(q, dice.output(rows, heads, dtype=torch.float32), dice.output(rows)),
    }


def _draw_keys(dice: Dice, rows: int, dtype: torch.dtype, kind: CacheKind) -> Arguments:
    compresses = dice.maybe()
    ratio = _TOKENS_PER_KEY if compresses else dice.pick(1, 1, 2)
    width = (4 if compresses else 1) * HEAD_DIM
    placed = draw_rows(dice, rows, kind.page_size, ratio, compresses)
    common = _draw_common(dice, placed.positions, compresses)

    compressor = None
    if compresses:
        state = dice.normal(len(placed.starts), dice.pick(8, 16), width, dtype=dtype)
        fill_state(state, placed.starts, common["rotation"])
        compressor = draw_compressor(dice, placed, dice.normal(ratio, width // 2), state)
    return (
        common
        | placed.placement
        | {
            "cache": kind.new_cache(placed.num_slots, _BLANK_BYTE, dice.device),
            "keys": dice.normal(rows, width, dtype=dtype),
            "norm": kvsieve.Norm(1 + dice.normal(HEAD_DIM) / 4, dice.normal(HEAD_DIM) / 4 if dice.maybe() else None),
            "compressor": compressor,
            "layout": kind.layout,
            "tokens_per_key": ratio if ratio == 2 else None,
        }
    )


@recipe("prepare_queries")
def prepare_queries(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        _expect_queries(got["out"], wanted["out"], reference.prepare_queries(**passed(wanted, "out")), got["rotation"])

    rows, format = dice.size(8 * dice.scale), dice.pick("fp8", "fp4")
    arguments = _draw_common(dice, dice.padded(dice.integers(NUM_POSITIONS, rows), NUM_POSITIONS))
    arguments |= _draw_queries(dice, rows, dice.pick(*FLOATS), format)
    return Trial(arguments | {"format": format, "tokens_per_key": dice.pick(1, 2, _TOKENS_PER_KEY)}, expect)


@recipe("prepare_keys")
def prepare_keys(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        reference.prepare_keys(**wanted)
        _expect_keys(got["cache"], wanted["cache"], kind)

    kind = draw_cache_kind(dice)
    return Trial(_draw_keys(dice, dice.size(64 + 8 * dice.scale), dice.pick(*FLOATS), kind), expect)


@recipe("prepare_step")
def prepare_step(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        _expect_queries(got["out"], wanted["out"], reference.prepare_step(**passed(wanted, "out")), got["rotation"])
        _expect_keys(got["cache"], wanted["cache"], kind)

    kind, rows, dtype = draw_cache_kind(dice), dice.size(12 + 4 * dice.scale), dice.pick(*FLOATS)
    return Trial(_draw_keys(dice, rows, dtype, kind) | _draw_queries(dice, rows, dtype, kind.format), expect)
