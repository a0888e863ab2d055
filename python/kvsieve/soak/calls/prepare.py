"""`prepare_queries`, `prepare_keys` and `prepare_step`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve import reference
from kvsieve._calls.prepare import UNSCALED_DTYPES, WIDE_HEAD_DIM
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
_CODE_STEPS = {"fp8": 0.13, "fp4": 0.51, "unscaled_fp8": 0.13, "unscaled_bf16": 0.008}  # of the largest value


class _Form(NamedTuple):
    """The options on which the others depend."""

    format: str
    dim: int
    compressor: str | None  # "v4", or a pooling

    @property
    def is_wide(self) -> bool:
        return self.dim > HEAD_DIM


def _draw_form(dice: Dice, format: str, stores_keys: bool = True) -> _Form:
    compressor = dice.pick(None, None, "v4", "gated", "mean") if stores_keys else None
    if compressor == "v4" or dice.maybe(0.6):
        return _Form(format, HEAD_DIM, compressor)
    dim = HEAD_DIM if compressor == "gated" else dice.pick(HEAD_DIM, WIDE_HEAD_DIM)
    return _Form(dice.pick(*UNSCALED_DTYPES), dim, compressor)


def _are_near(got: Tensor, wanted: Tensor, format: str) -> Tensor:
    """For each dequantised vector."""
    return is_near(got, wanted, _CODE_STEPS[format] * wanted.abs().amax(dim=-1, keepdim=True)).all(dim=-1)


def _query_bytes(q: Tensor | tuple[Tensor, Tensor]) -> list[Tensor]:
    """Views [T, H, n] of the values, and of any scales."""
    return [part.view(torch.uint8) for part in ((q[0], q[1][:, :, None]) if isinstance(q, tuple) else (q,))]


def _expect_queries(
    got: kvsieve.PreparedQueries,
    wanted: kvsieve.PreparedQueries,
    exact: tuple[Any, ...],
    given: Arguments,
    format: str,
) -> None:
    def weighted(queries: kvsieve.PreparedQueries) -> Tensor:
        q = Vectors(*_query_bytes(queries.q)).widened() if isinstance(queries.q, tuple) else queries.q.double()
        return q * queries.weights[:, :, None]

    for part, value in zip((*_query_bytes(wanted.q), *wanted[1:]), (*_query_bytes(exact[0]), *exact[1:]), strict=True):
        part.copy_(value)
    is_right = _are_near(weighted(got), weighted(wanted), format)
    for found, part in zip(_query_bytes(got.q), _query_bytes(wanted.q), strict=True):
        accept(found, part, is_right[:, :, None])
    # A power-of-two scale on a boundary may come out as either neighbour, and so may an amax in bfloat16.
    ratio = got.weights / wanted.weights
    roundings = given["rotation"].v41_rounding * (1 if given["q_norm"] is None else 2)
    is_scaled = is_near(ratio, ratio.log2().round().clamp(-1, 1).exp2(), 1e-4 + roundings * 2**-7 * ratio)
    accept(got.weights, wanted.weights, is_right & is_scaled)


def _expect_keys(got: Tensor, wanted: Tensor, kind: CacheKind, format: str) -> None:
    """Of two caches. Only the keys that the reference has stored may differ."""
    if format in UNSCALED_DTYPES:
        got_bytes, wanted_bytes = got.view(torch.uint8), wanted.view(torch.uint8)
        is_stored = (wanted_bytes != _BLANK_BYTE).any(dim=2)
        accept(got_bytes, wanted_bytes, (_are_near(got.double(), wanted.double(), format) & is_stored)[:, :, None])
        return
    found, exact = kind.read(got), kind.read(wanted)
    is_right = _are_near(found.widened(), exact.widened(), kind.format) & (exact.scales != _BLANK_BYTE).any(dim=1)
    kind.write(wanted, Vectors(*(torch.where(is_right[:, None], *pair) for pair in zip(found, exact, strict=True))))


def _draw_common(dice: Dice, positions: Tensor, form: _Form) -> Arguments:
    table, hadamard = draw_rope_table(dice), not form.is_wide and dice.maybe(0.6)
    v41_rounding = not hadamard and form.compressor is None and form.format in ("fp8", "fp4") and dice.maybe(0.7)
    rotation = kvsieve.Rotation(table, dice.maybe(), not form.is_wide and dice.maybe(), hadamard, v41_rounding)
    if form.compressor != "v4" and dice.maybe(0.2):
        rotation = rotation._replace(table=None)
    return {"positions": dice.index(positions), "rotation": rotation, "power_of_two_scales": dice.maybe()}


def _draw_norm(dice: Dice, form: _Form, has_bias: bool = False) -> kvsieve.Norm:
    dim, unit_offset = form.dim, form.compressor != "v4" and dice.maybe(0.3)
    weight = dice.normal(dim) / 4 + (not unit_offset)
    return kvsieve.Norm(weight, dice.normal(dim) / 4 if has_bias else None, unit_offset=unit_offset)


def _draw_queries(dice: Dice, rows: int, dtype: torch.dtype, form: _Form) -> Arguments:
    heads, is_v4 = dice.pick(64, 32, dice.size(128)), form.compressor == "v4"
    q: Tensor | tuple[Tensor, Tensor]
    if form.format == "fp4":
        q = dice.output(rows, heads, HEAD_DIM // 2, dtype=torch.int8), dice.output(rows, heads)
    else:
        q = dice.output(rows, heads, form.dim, dtype=UNSCALED_DTYPES.get(form.format, torch.float8_e4m3fn))
    # Without a scale, only a norm keeps the drawn sizes within the range of E4M3.
    has_norm = form.format == "unscaled_fp8" or (not is_v4 and dice.maybe(0.3))
    return {
        "q": dice.vectors(rows, heads, form.dim, dtype=dtype),
        "weights": dice.normal(rows, heads, dtype=dice.pick(*FLOATS)) if is_v4 or dice.maybe(0.8) else None,
        "weight_scale": dice.pick(None, 0.37),
        "q_norm": _draw_norm(dice, form) if has_norm else None,
        "out": kvsieve.PreparedQueries(q, dice.output(rows, heads, dtype=torch.float32), dice.output(rows)),
    }


def _draw_keys(dice: Dice, rows: int, dtype: torch.dtype, kind: CacheKind, form: _Form) -> Arguments:
    pooling = None if form.compressor == "v4" else form.compressor
    ratio = dice.pick(*{None: (1, 1, 2), "v4": (_TOKENS_PER_KEY,)}.get(form.compressor, (4, 4, 16)))
    width = {"v4": 4, "gated": 2}.get(form.compressor or "", 1) * form.dim
    placed = draw_rows(dice, rows, kind.page_size, ratio, form.compressor is not None)
    common = _draw_common(dice, placed.positions, form)

    compressor = None
    if form.compressor is not None:
        tokens = ratio + dice.pick(0, 3, 12) if pooling else dice.pick(8, 16)
        state = dice.normal(len(placed.starts), tokens, width, dtype=dtype)
        fill_state(state, placed.starts, common["rotation"], ratio, pooling)
        compressor = draw_compressor(dice, placed, None if pooling == "mean" else dice.normal(ratio, width // 2), state)

    cache, layout = kind.new_cache(placed.num_slots, _BLANK_BYTE, dice.device), kind.layout
    if (cache_dtype := UNSCALED_DTYPES.get(form.format)) is not None:
        cache = cache.new_full((*cache.shape[:2], form.dim * cache_dtype.itemsize), _BLANK_BYTE).view(cache_dtype)
        layout = "plain"
    return (
        common
        | placed.placement
        | {
            "cache": cache,
            "keys": dice.normal(rows, width, dtype=dtype),
            "norm": _draw_norm(dice, form, has_bias=not form.is_wide and dice.maybe()),
            "compressor": compressor,
            "layout": layout,
            "tokens_per_key": ratio if ratio in (2, 16) else None,
            "pooling": pooling,
        }
    )


@recipe("prepare_queries")
def prepare_queries(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        exact = reference.prepare_queries(**passed(wanted, "out"))
        _expect_queries(got["out"], wanted["out"], exact, got, form.format)

    rows, form = dice.size(8 * dice.scale), _draw_form(dice, dice.pick("fp8", "fp4"), stores_keys=False)
    arguments = _draw_common(dice, dice.padded(dice.integers(NUM_POSITIONS, rows), NUM_POSITIONS), form)
    arguments |= _draw_queries(dice, rows, dice.pick(*FLOATS), form)
    return Trial(arguments | {"format": form.format, "tokens_per_key": dice.pick(1, 2, _TOKENS_PER_KEY)}, expect)


@recipe("prepare_keys", cases=2)
def prepare_keys(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        reference.prepare_keys(**wanted)
        _expect_keys(got["cache"], wanted["cache"], kind, form.format)

    kind = draw_cache_kind(dice)
    form = _draw_form(dice, kind.format)
    return Trial(_draw_keys(dice, dice.size(64 + 8 * dice.scale), dice.pick(*FLOATS), kind, form), expect)


@recipe("prepare_step", cases=2)
def prepare_step(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        exact = reference.prepare_step(**passed(wanted, "out"))
        _expect_queries(got["out"], wanted["out"], exact, got, form.format)
        _expect_keys(got["cache"], wanted["cache"], kind, form.format)

    kind, rows, dtype = draw_cache_kind(dice), dice.size(12 + 4 * dice.scale), dice.pick(*FLOATS)
    form = _draw_form(dice, kind.format)
    return Trial(_draw_keys(dice, rows, dtype, kind, form) | _draw_queries(dice, rows, dtype, form), expect)
