"""Attention's tokens, and caches of them."""

import math
from typing import TypeVar

from torch import Tensor

from kvsieve import reference
from kvsieve.bench.harness.case import LATENT_DIM

from ..dice import NAN_BYTE, Dice

_Format = TypeVar("_Format", bound=str | None)

V41_FORMATS = ("v41", "v41_fp4", "v41_new", "v41_fp4_new")


def draw_format(dice: Dice, *others: _Format) -> _Format | str:
    """One of these, or at times one of DeepSeek-V4.1's."""
    return dice.pick(*V41_FORMATS) if dice.maybe(0.25) else dice.pick(*others)


def split_tokens(dice: Dice, vectors: Tensor) -> tuple[Tensor, Tensor | None]:
    """The latent and any positional values: views of one tensor, or at times two tensors."""
    if vectors.shape[-1] == LATENT_DIM:
        return vectors, None
    latent, rope = vectors[..., :LATENT_DIM], vectors[..., LATENT_DIM:]
    return (latent.clone(), rope.clone()) if dice.maybe(0.3) else (latent, rope)


def cache_tokens(
    dice: Dice, tokens: Tensor, is_seen: Tensor, page_size: int, format: str | None, may_round: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns (ckv, kpe) with a token in each slot that is seen. The other slots hold NaN or infinity.

    With `may_round` the scales are powers of two, so that a kernel which unpacks to bfloat16 loses nothing.
    """
    if format is None:
        tokens = tokens.masked_fill(~is_seen[:, None], dice.values.choice((math.nan, math.inf)))
        return split_tokens(dice, tokens.unflatten(0, (-1, page_size)))
    cache = reference.new_mla_cache(len(tokens) // page_size, page_size, format=format, device=dice.device)
    reference.store_mla_tokens(
        cache.fill_(NAN_BYTE), *split_tokens(dice, tokens), dice.arange(len(tokens)).masked_fill(~is_seen, -1),
        power_of_two_scales=may_round or dice.maybe(), format=format,
    )  # fmt: skip
    return cache, None
