"""From attention's projections to its cache and its queries: float64 up to the quantiser of `store_mla_tokens`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvsieve.reference._cache import _owners
from kvsieve.reference._mla_cache import store_mla_tokens
from kvsieve.reference._prepare import _valid, normalise, rope

if TYPE_CHECKING:
    from kvsieve import Norm


def prepare_mla(
    q_pe: Tensor,
    cache: Tensor | tuple[Tensor, Tensor],
    ckv: Tensor,
    kpe: Tensor | None,
    positions: Tensor,
    block_table: Tensor | None,
    norm: "Norm | None",
    table: Tensor,
    *,
    interleaved: bool,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    power_of_two_scales: bool = False,
    format: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Stores the tokens, and returns the float64 rotated queries. Padding is rotated as at position 0."""
    positions = _valid(positions, table)
    slots = slots_of(
        cache[0] if isinstance(cache, tuple) else cache, positions, block_table, q_indptr, table_rows, slots
    )
    latent = ckv.flatten(1).double() if norm is None else normalise(ckv.flatten(1), norm)
    tokens = torch.cat([latent] if kpe is None else [latent, kpe.flatten(1)], dim=1)
    tokens[:, -64:] = rope(tokens[:, -64:], positions.clamp(min=0), table, interleaved)
    store_tokens(cache, tokens, slots, format, power_of_two_scales)

    rotated = rope(q_pe, positions.clamp(min=0), table, interleaved)
    return rotated if out is None else out.copy_(rotated)


def store_tokens(
    cache: Tensor | tuple[Tensor, Tensor],
    tokens: Tensor,
    slots: Tensor,
    format: str | None,
    power_of_two_scales: bool = False,
) -> None:
    """Of 512 or 576 values, in any kind of cache."""
    caches = cache if isinstance(cache, tuple) else (cache,)
    num_pages, page_size = caches[0].shape[:2]
    if caches[0].element_size() == 1:
        parts = tokens[:, :512], tokens[:, 512:] if tokens.shape[1] > 512 else None
        return store_mla_tokens(caches[0], *parts, slots, power_of_two_scales=power_of_two_scales, format=format)
    inside = (slots >= 0) & (slots < num_pages * page_size)
    for part, values in zip(caches, tokens[inside].split([part.shape[-1] for part in caches], 1), strict=True):
        part.flatten(2)[slots[inside] // page_size, slots[inside] % page_size] = values.to(part.dtype)


def slots_of(
    cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    q_indptr: Tensor | None,
    table_rows: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """Each row's slot, or -1. `positions` count keys."""
    if block_table is None:
        assert slots is not None
        return slots.flatten().long().masked_fill(positions < 0, -1)
    num_pages, page_size = cache.shape[:2]
    requests, lines = _owners(len(positions), q_indptr, table_rows, block_table)
    held = (requests >= 0) & (lines >= 0) & (positions >= 0) & (positions < block_table.shape[1] * page_size)
    pages = block_table[lines[held], positions[held] // page_size].long()
    slots = (pages * page_size + positions[held] % page_size).masked_fill((pages < 0) | (pages >= num_pages), -1)
    return torch.full_like(positions, -1).index_put_((held,), slots)
