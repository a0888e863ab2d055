"""`store_keys`, `gather_keys`, `store_mla_tokens` and `gather_mla_tokens`."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from kvsieve import reference
from kvsieve.bench.harness.case import HEAD_DIM, KEY_BYTES, LATENT_DIM, ROPE_DIM, pages_of

from ..dice import FLOATS, POISON_BYTE, Dice
from ..trial import Arguments, Trial
from .keys import draw_cache_kind
from .paging import draw_paging
from .registry import recipe
from .tokens import draw_format, split_tokens


def _draw_stores(dice: Dice, num_slots: int, dim: int) -> tuple[Tensor, Tensor]:
    """Returns vectors and their distinct slots. Those that are skipped are NaN."""
    chosen = dice.shuffled(num_slots)[: dice.size(num_slots)]
    slots, vectors = dice.spoilt(chosen, num_slots), dice.vectors(len(chosen), dim, dtype=dice.pick(*FLOATS))
    return vectors.masked_fill((slots != chosen)[:, None], math.nan), dice.index(slots)


@recipe("store_keys")
def store_keys(dice: Dice) -> Trial:
    kind = draw_cache_kind(dice)
    num_slots = pages_of(dice.size(256 * dice.scale), kind.page_size) * kind.page_size
    keys, slots = _draw_stores(dice, num_slots, HEAD_DIM)
    cache = kind.new_cache(num_slots, POISON_BYTE, dice.device)
    options = {"power_of_two_scales": dice.maybe(), "layout": kind.layout}
    return Trial({"cache": cache, "keys": keys, "slots": slots} | options)


@recipe("gather_keys")
def gather_keys(dice: Dice) -> Trial:
    kind, requests = draw_cache_kind(dice), dice.size(8)
    width = pages_of(dice.size(128 * dice.scale), kind.page_size)
    capacity = width * kind.page_size
    lengths = [min(max(length, 0), capacity) for length in dice.lengths(requests, capacity, kind.page_size)]
    paging = draw_paging(dice, dice.ints(lengths), width, kind.page_size, 512 * dice.scale)
    key_bytes, count = KEY_BYTES[kind.format], requests * capacity
    value_type, scale_type = (torch.int8, torch.int32) if kind.format == "fp4" else (torch.float8_e4m3fn, torch.float32)
    arguments = {
        "cache": dice.integers(256, len(paging.order) // kind.page_size, kind.page_size, key_bytes, dtype=torch.uint8),
        "block_table": paging.table,
        "key_indptr": dice.index(list(accumulate(lengths, initial=0))),
        "table_rows": paging.table_rows,
        "layout": kind.layout,
        "out": (dice.output(count, key_bytes - 4, dtype=value_type), dice.output(count, dtype=scale_type)),
    }
    return Trial(arguments)


@recipe("store_mla_tokens")
def store_mla_tokens(dice: Dice) -> Trial:
    format, page_size = draw_format(dice, "v32", "v4"), dice.pick(1, 6, 64, 64)
    pages = pages_of(dice.size(64 * dice.scale), page_size)
    tokens, slots = _draw_stores(dice, pages * page_size, LATENT_DIM + ROPE_DIM)
    arguments = {
        "cache": reference.new_mla_cache(pages, page_size, format=format, device=dice.device).fill_(POISON_BYTE),
        "ckv": tokens[:, :LATENT_DIM],
        "kpe": tokens[:, LATENT_DIM:] if format == "v32" else None,
        "slots": slots,
        "format": format,
        "power_of_two_scales": dice.maybe(),
    }
    return Trial(arguments)


@recipe("gather_mla_tokens")
def gather_mla_tokens(dice: Dice) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        wanted["out"].copy_(
            reference.gather_mla_tokens(wanted["cache"], wanted["slots"], format=wanted["format"]).float()
        )

    format, page_size = draw_format(dice, "v32", "v4"), dice.pick(1, 6, 64, 64)
    pages, count = pages_of(dice.size(64 * dice.scale), page_size), dice.size(64 * dice.scale)
    num_slots, dim = pages * page_size, LATENT_DIM + ROPE_DIM * (format == "v32")
    cache = reference.new_mla_cache(pages, page_size, format=format, device=dice.device)
    tokens = dice.vectors(num_slots, dim, dtype=torch.float32)
    reference.store_mla_tokens(cache, *split_tokens(dice, tokens), dice.arange(num_slots), format=format)
    slots = dice.index(dice.spoilt(dice.integers(num_slots, count), num_slots))
    return Trial(
        {"cache": cache, "slots": slots, "format": format, "out": dice.output(count, dim, dtype=torch.bfloat16)}, expect
    )
