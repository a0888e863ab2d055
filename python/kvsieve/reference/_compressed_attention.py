"""The calls around the attention of DeepSeek-V4 and V4.1."""

import torch
from torch import Tensor

from kvsieve.reference._cache import _owners
from kvsieve.reference._prepare import _valid, rope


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
