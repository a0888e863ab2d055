"""The calls of hierarchical caches."""

import functools
import math

import torch
from torch import Tensor

import kvsieve
from kvsieve import reference
from kvsieve.bench.harness.case import KEY_BYTES, pages_of

from ..dice import POISON_BYTE, Dice
from ..trial import Arguments, Fixed, Trial
from .registry import recipe
from .tokens import draw_format

_PAGE_SIZES = (2, 6, 64)  # even, which keeps V4's unpadded pages aligned
_HOST_BYTES = 4 << 20


@functools.cache
def _host_memory(pinned: bool) -> Tensor:
    """Random bytes that every case reads its host cache from."""
    noise = torch.randint(256, (_HOST_BYTES,), dtype=torch.uint8, device="cpu", generator=torch.Generator())
    return noise.pin_memory() if pinned else noise


def _token_bytes(format: str | None) -> int:
    return KEY_BYTES["bf16"] if format is None else reference.new_mla_cache(0, format=format, device="cpu").shape[-1]


def _as_cache(memory: Tensor, format: str | None, page_size: int) -> Tensor:
    page = (page_size, 1, _token_bytes(format))
    cache = memory[: len(memory) - len(memory) % math.prod(page)].view(-1, *page)
    return cache.view(torch.bfloat16) if format is None else cache


def _draw_caches(dice: Dice, num_slots: int) -> tuple[Tensor, Tensor, str | None]:
    """A poisoned cache of at least so many slots on the device, a full one on the host, and their format."""
    format, page_size = draw_format(dice, None, "v32", "v4"), dice.pick(*_PAGE_SIZES)
    size = pages_of(num_slots, page_size) * page_size * _token_bytes(format)
    memory = torch.full((size,), POISON_BYTE, dtype=torch.uint8, device=dice.device)
    host_cache = _as_cache(_host_memory(dice.device.type == "cuda"), format, dice.pick(*_PAGE_SIZES))
    return _as_cache(memory, format, page_size), host_cache, format


@recipe("swap_in")
def swap_in(dice: Dice) -> Trial:
    """From buffers in any state that earlier steps could have left."""
    lines = dice.size(6)
    size = dice.size(192 * dice.scale // lines)
    k, context, has_lines = dice.size(size), 3 * size, dice.maybe()
    rows = dice.size(lines + 1) if has_lines else lines
    cache, host_cache, format = _draw_caches(dice, lines * (size + 1))
    num_slots, (host_pages, page_size) = len(cache) * cache.shape[1], host_cache.shape[:2]
    held = dice.uniform(lines, context).argsort(dim=1)[:, :size].masked_fill(dice.uniform(lines, size) < 0.2, -1)
    order = dice.uniform(lines, size).argsort(dim=1)
    arguments: Arguments = {
        "cache": cache,
        "host_cache": Fixed(host_cache),
        "positions": dice.index(dice.spoilt(dice.integers(context, rows, k), context)),
        "seq_lens": dice.index(dice.lengths(rows, context, size, context)),
        "host_table": dice.index(
            dice.spoilt(dice.integers(host_pages, lines, pages_of(context, page_size)), host_pages)
        ),
        "buffer_slots": dice.spoilt(dice.shuffled(num_slots)[: lines * (size + 1)], num_slots).view(lines, -1).int(),
        "state": kvsieve.SwapState(held.int(), order.short()),
        "table_rows": dice.index(dice.spoilt(dice.integers(lines, rows), lines)) if has_lines else None,
        "num_rows": dice.index([dice.values.randint(rows // 2, rows)]) if dice.maybe(0.3) else None,
        "format": format,
        "out": dice.output(rows, k),
        "out_sources": dice.optional_output(rows, k),
    }
    table, slots = arguments["host_table"], arguments["buffer_slots"][:, :size]
    pages = table.long().gather(1, held.clamp(min=0) // page_size).clamp(-1, host_pages)
    reference.copy_mla_tokens(
        cache, host_cache, slots, (pages * page_size + held % page_size).masked_fill(held < 0, -1), format=format
    )
    return Trial(arguments)


@recipe("reset_swap_state")
def reset_swap_state(dice: Dice) -> Trial:
    lines, size = dice.size(8), dice.size(256 * dice.scale)
    shape = (*dice.pick((), (3,)), lines, size)
    table_rows = dice.spoilt(dice.shuffled(lines)[: dice.size(lines)], lines)
    arguments = {
        "state": kvsieve.SwapState(dice.output(*shape), dice.output(*shape, dtype=torch.int16)),
        "table_rows": dice.index(table_rows) if dice.maybe(0.7) else None,
        "resident": dice.pick(0, dice.size(size)),
    }
    return Trial(arguments)


@recipe("copy_mla_tokens")
def copy_mla_tokens(dice: Dice) -> Trial:
    count = dice.size(64 * dice.scale)
    cache, source, format = _draw_caches(dice, 2 * count)
    num_slots, num_sources = (len(tensor) * tensor.shape[1] for tensor in (cache, source))
    arguments = {
        "cache": cache,
        "source": Fixed(source) if dice.maybe(0.7) else source.to(dice.device, copy=True),
        "format": format,
        "slots": dice.index(dice.spoilt(dice.shuffled(num_slots)[:count], num_slots)),
        "source_slots": dice.index(dice.spoilt(dice.integers(num_sources, count), num_sources)),
    }
    return Trial(arguments)


@recipe("remap_slots")
def remap_slots(dice: Dice) -> Trial:
    shape, count = (dice.size(8), dice.size(128 * dice.scale)), dice.size(1024 * dice.scale)
    arguments = {
        "slots": dice.index(dice.spoilt(dice.integers(count, *shape), count)),
        "mapping": dice.index(dice.spoilt(dice.integers(1 << 24, count), 1 << 24)),
        "out": dice.output(*shape),
    }
    return Trial(arguments)
