"""`prepare_mla`."""

import torch
from torch import Tensor

import kvsieve
from kvsieve import reference
from kvsieve.bench.harness.case import LATENT_DIM, ROPE_DIM
from kvsieve.reference._mla_cache import token_parts

from ..dice import FLOATS, NAN_BYTE, Dice
from ..trial import Arguments, Trial, accept, is_near
from .registry import recipe
from .rows import draw_rope_table, draw_rows
from .tokens import split_tokens

# Rounding in float32 may move a value to its neighbour: in FP8 at most from 256 to 288.
_CODE_STEP = 0.13
_SMALLEST_STEP = 1e-5  # between FP8's subnormals, as a share of the vector's largest value


def _are_near(got: Tensor, wanted: Tensor, step: float) -> Tensor:
    """For each vector. One that the reference has not stored is NaN, and near to none."""
    got, wanted = got.double(), wanted.double()
    is_close = is_near(got, wanted, step * wanted.abs() + _SMALLEST_STEP * wanted.abs().amax(dim=-1, keepdim=True))
    return (is_close & ~wanted.isnan()).all(dim=-1, keepdim=True)


def _accept_rounded(got: Tensor, wanted: Tensor) -> None:
    """In bits, since a NaN's must stay as they are."""
    is_right = _are_near(got, wanted, max(torch.finfo(got.dtype).eps, 2**-10))
    accept(got.view(torch.uint8), wanted.view(torch.uint8), is_right)


def _accept_packed(got: Tensor, wanted: Tensor, format: str) -> None:
    slots = torch.arange(got.shape[0] * got.shape[1], device=got.device)
    tokens = (reference.gather_mla_tokens(cache, slots, format=format) for cache in (got, wanted))
    is_right = _are_near(next(tokens), next(tokens), _CODE_STEP)
    for found, part in zip(token_parts(got, format), token_parts(wanted, format), strict=True):
        accept(found, part, is_right.view(*got.shape[:2], 1))


def _expect(got: Arguments, wanted: Arguments) -> None:
    reference.prepare_mla(**wanted)
    _accept_rounded(got["out"], wanted["out"])
    caches = got["cache"], wanted["cache"]
    for found, cache in zip(*caches, strict=True) if isinstance(caches[0], tuple) else [caches]:
        if wanted["format"]:
            _accept_packed(found, cache, wanted["format"])
        else:
            _accept_rounded(found, cache)


def _blank_cache(
    dice: Dice, pages: int, page_size: int, has_kpe: bool, format: str | None
) -> Tensor | tuple[Tensor, Tensor]:
    if format:
        return reference.new_mla_cache(pages, page_size, format=format, device=dice.device).fill_(NAN_BYTE)
    dtype = dice.pick(torch.bfloat16, torch.float16)

    def halves(dim: int) -> Tensor:
        return torch.full((pages, page_size, 2 * dim), NAN_BYTE, dtype=torch.uint8, device=dice.device).view(dtype)

    if has_kpe and dice.maybe():
        return halves(LATENT_DIM), halves(ROPE_DIM)
    return halves(LATENT_DIM + ROPE_DIM * has_kpe)


@recipe("prepare_mla", cases=2)
def prepare_mla(dice: Dice) -> Trial:
    rows, heads, page_size = dice.size(12 + 4 * dice.scale), dice.pick(16, 128, dice.size(128)), dice.pick(1, 6, 64)
    dtype, has_kpe, placed = dice.pick(*FLOATS), dice.maybe(0.7), draw_rows(dice, rows, page_size)
    ckv, kpe = split_tokens(dice, dice.vectors(rows, LATENT_DIM + ROPE_DIM * has_kpe, dtype=dtype))
    weight = (1 + dice.normal(LATENT_DIM) / 4).to(dice.pick(*FLOATS))
    format = dice.pick(None, "v32" if has_kpe else dice.pick("v4", "v41", "v41_new"))
    arguments = {
        "q_pe": dice.normal(rows, heads, 3 * ROPE_DIM, dtype=dtype)[:, :, -ROPE_DIM:],
        "cache": _blank_cache(dice, placed.num_slots // page_size, page_size, has_kpe, format),
        "format": format,
        "ckv": ckv,
        "kpe": kpe,
        "positions": dice.index(placed.positions),
        "norm": kvsieve.Norm(weight) if dice.maybe(0.8) else None,
        "table": draw_rope_table(dice),
        "interleaved": dice.maybe(),
        "power_of_two_scales": dice.maybe(),
        "out": dice.output(rows, heads, ROPE_DIM, dtype=dtype),
    }
    return Trial(arguments | placed.placement, _expect)
