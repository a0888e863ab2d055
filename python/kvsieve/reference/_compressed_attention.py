"""The calls around the attention of DeepSeek-V4 and V4.1."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvsieve.reference._cache import _owners
from kvsieve.reference._compressor import compress_batch
from kvsieve.reference._prepare import _valid, normalise, rope, rounded
from kvsieve.reference._prepare_mla import slots_of, store_tokens

if TYPE_CHECKING:
    from kvsieve import Compressor, Norm


def prepare_latents(
    cache: Tensor,
    tokens: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    norm: "Norm | None",
    table: Tensor,
    *,
    tokens_per_key: int = 1,
    compressor: "Compressor | None" = None,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    v41_rounding: bool = False,
    format: str | None = None,
    out: Tensor | None = None,
) -> Tensor | None:
    """Stores the keys that the rows complete, and brings the compressor's state up to date."""
    positions, requests = _valid(positions, table), torch.arange(len(tokens), device=tokens.device)
    if block_table is not None:
        requests, _ = _owners(len(tokens), q_indptr, table_rows, block_table)
    (rows,) = ((requests >= 0) & (positions >= 0)).nonzero(as_tuple=True)
    if compressor is None:
        keys = tokens[rows].double()
    else:
        keys, rows = compress_batch(tokens, positions, rows, requests, table_rows, compressor, tokens_per_key, 512)

    keys = rounded(keys, v41_rounding)
    keys = keys if norm is None else rounded(normalise(keys, norm), v41_rounding)
    if out is not None:
        out.zero_()[rows] = keys.to(out.dtype)
    places = positions // tokens_per_key
    keys[:, -64:] = rounded(rope(keys[:, -64:], places[rows] * tokens_per_key, table, True), v41_rounding)
    store_tokens(cache, keys, slots_of(cache, places, block_table, q_indptr, table_rows, slots)[rows], format)
    return out


def rotate_heads(
    heads: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    inverse: bool = False,
    eps: float | None = None,
    q_indptr: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the float64 heads. Padding is rotated as at position 0."""
    rotated = heads.to(torch.float64, copy=True)
    if eps is not None:
        rotated /= (rotated.square().mean(dim=2, keepdim=True) + eps).sqrt()
    table = table * table.new_tensor([1, -1]) if inverse else table
    rotated[..., -64:] = rope(rotated[..., -64:], _valid(positions, table).clamp(min=0), table, True)
    return rotated if out is None else out.copy_(rotated)


def window_slots(
    positions: Tensor,
    block_table: Tensor,
    window: int,
    page_size: int,
    *,
    tokens_per_key: int = 1,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
    out_counts: Tensor | None = None,
) -> Tensor:
    """Returns the slots of the last `window` keys that each row sees, and then -1."""
    _, lines = _owners(len(positions), q_indptr, table_rows, block_table)
    ends = ((positions.flatten().long() + 1).clamp(min=0) // tokens_per_key).masked_fill(lines < 0, 0)
    keys = (ends - window).clamp(min=0)[:, None] + torch.arange(window, device=ends.device)
    is_seen = keys < ends[:, None]
    pages = block_table[lines[:, None].expand_as(keys)[is_seen], keys[is_seen] // page_size].long()
    is_page = (pages >= 0) & (pages < (2**31 - 1) // page_size)
    slots = torch.full_like(keys, -1)
    slots[is_seen] = torch.where(is_page, pages * page_size + keys[is_seen] % page_size, -1)
    if out_counts is not None:
        out_counts.copy_(is_seen.sum(dim=1))
    return slots.int() if out is None else out.copy_(slots)
