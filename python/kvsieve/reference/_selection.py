"""Selection on given scores."""

import math

import torch
from torch import Tensor

from kvsieve.reference._cache import _MAX_ROW_KEYS

_MAX_SLOT = 2**31 - 1
_SCORES_SORTED_AT_ONCE = 1 << 22


def topk(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    block_table: Tensor | None = None,
    page_size: int = 1,
    table_rows: Tensor | None = None,
    table_starts: Tensor | None = None,
    offsets: Tensor | None = None,
    fill: bool = False,
    max_seq_len: int | None = None,
    out: Tensor | None = None,
    out_positions: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns int32 [T, k]: the slots of each row's k best scores, or their positions plus `offsets`, and then -1.

    Picks ascend, and equal scores go to the lower position. NaN and -inf, which rank alike, are picked only with
    `fill`.
    """
    num_rows, width = scores.shape
    rows = torch.arange(num_rows, device=scores.device)

    def per_row(values: Tensor | None, default: int) -> Tensor:
        return torch.full_like(rows, default) if values is None else values.flatten().long()

    starts, offsets = per_row(starts, 0).clamp(0, width), per_row(offsets, 0)
    lengths = per_row(lengths, width).clamp(0, _MAX_ROW_KEYS).minimum(width - starts)
    if block_table is not None:
        num_lines, num_pages = block_table.shape
        lines = rows if table_rows is None else table_rows.flatten().long()
        first_pages = per_row(table_starts, 0).clamp(0, num_pages)
        lengths = lengths.minimum((num_pages - first_pages) * page_size) * ((lines >= 0) & (lines < num_lines))

    results = torch.full((num_rows, k), -1, dtype=torch.int32, device=scores.device)
    picks = results.clone()
    longest = int(lengths.max()) if num_rows else 0
    positions = torch.arange(longest, device=scores.device)
    for group in rows[lengths > 0].split(max(_SCORES_SORTED_AT_ONCE // longest, 1)) if longest else ():
        row = group[:, None]
        seen = positions < lengths[row]
        inside = positions * seen
        if block_table is None:
            mapped = inside + offsets[row]
        else:
            pages = block_table[lines[row], first_pages[row] + inside // page_size].long()
            mapped = pages.clamp(-1, _MAX_SLOT + 1) * page_size + inside % page_size
            seen &= (mapped >= 0) & (mapped <= _MAX_SLOT)
        values = scores[row, starts[row] + inside].double()
        picked, valid = _best(values, seen & ((values > -math.inf) | fill), k)
        picks[group, : picked.shape[1]] = picked.where(valid, -1).int()
        results[group, : picked.shape[1]] = mapped.gather(1, picked).where(valid, -1).int()

    if out_positions is not None:
        out_positions.copy_(picks)
    return results if out is None else out.copy_(results)


def minimax_decode_topk(
    score: Tensor, seq_lens: Tensor, block_size: int, topk: int, out: Tensor | None = None
) -> Tensor:
    """Returns each head's best blocks, int32 [heads, batch, topk], ascending and then -1. NaN ranks as -inf."""
    blocks = _best_blocks(score, seq_lens, block_size, topk)
    return blocks if out is None else out.copy_(blocks)


def minimax_decode_topk_page_table(
    score: Tensor, seq_lens: Tensor, req_to_token: Tensor, slot_ids: Tensor, block_size: int, topk: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """Returns the pages of each (request, head)'s best blocks, then -1, and the number of keys in those blocks."""
    heads, batch, _ = score.shape
    num_lines, width = req_to_token.shape
    blocks = _best_blocks(score, seq_lens, block_size, topk).transpose(0, 1).long()
    lines = slot_ids.long().view(batch, 1, 1)
    request, head, pick = ((blocks >= 0) & (lines >= 0) & (lines < num_lines) & (width > 0)).nonzero(as_tuple=True)
    first_keys = blocks[request, head, pick] * block_size

    keys = first_keys[:, None] + torch.arange(0, block_size, page_size, device=score.device)
    slots = req_to_token[lines[request, 0], keys.clamp(max=width - 1)]
    table = blocks.new_full((batch, heads, topk, block_size // page_size), -1)
    table[request, head, pick] = slots.long().div(page_size, rounding_mode="trunc") * heads + head[:, None]

    counts = blocks.new_zeros(batch, heads, topk)
    counts[request, head, pick] = (_key_counts(seq_lens)[request] - first_keys).clamp(max=block_size)
    return table.flatten(2).flatten(0, 1).int(), counts.sum(dim=2).flatten().int()


def _key_counts(seq_lens: Tensor) -> Tensor:
    return seq_lens.flatten().long().clamp(0, _MAX_SLOT)


def _best_blocks(score: Tensor, seq_lens: Tensor, block_size: int, k: int) -> Tensor:
    heads, batch, _ = score.shape
    num_blocks = (_key_counts(seq_lens) + block_size - 1) // block_size
    return topk(score.flatten(0, 1), k, num_blocks.repeat(heads), fill=True).view(heads, batch, k)


def _best(scores: Tensor, pickable: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the positions of each row's k best pickable scores, ascending and packed, and a mask of the picks."""
    longest = scores.shape[1]
    # Adding zero turns -0.0 into 0.0. A pickable NaN or -inf ranks below every number, and above what is not pickable.
    rank = (scores + 0.0).where(scores > -math.inf, -1e300).where(pickable, -math.inf)
    best = rank.argsort(dim=1, descending=True, stable=True)[:, :k]
    positions = best.where(pickable.gather(1, best), longest).sort(dim=1).values
    return positions.clamp(max=longest - 1), positions < longest
