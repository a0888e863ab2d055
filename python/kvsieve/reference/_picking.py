"""The indexer, its cache, and selection from given scores.

Keys are scored a block at a time: working memory is a few numbers for each key of the longest row, whatever the batch.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve.reference._scales import LARGEST_E4M3, from_ue8m0, scale_onto, to_ue8m0

_Query = Tensor | tuple[Tensor, Tensor | None]

_HEAD_DIM = 128
_SCALE_BYTES = 4
_VALUE_BYTES = {"fp8": _HEAD_DIM, "fp4": _HEAD_DIM // 2}
_MAX_ROW_KEYS = 1 << 24
_MAX_SLOT = 2**31 - 1
_SCORES_SORTED_AT_ONCE = 1 << 22
_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def new_cache(
    num_pages: int, page_size: int = 64, *, format: str = "fp8", device: torch.device | str | int | None = None
) -> Tensor:
    """Returns a zeroed uint8 cache [num_pages, page_size, 1, 132 or 68]."""
    if format not in _VALUE_BYTES:
        raise ValueError(f"new_cache: format is {format!r}, expected 'fp8' or 'fp4'")
    return torch.zeros(num_pages, page_size, 1, _VALUE_BYTES[format] + _SCALE_BYTES, dtype=torch.uint8, device=device)


def store_keys(
    cache: Tensor, keys: Tensor, slots: Tensor, *, power_of_two_scales: bool = False, layout: str = "plain"
) -> None:
    """Quantises keys [N, 128] into slots [N] of the cache, and skips slots outside it.

    The format defines this arithmetic in float32, so the bytes are the same on every device.
    """
    pages = _Pages(cache, layout)
    slots = slots.flatten().long()
    inside = (slots >= 0) & (slots < pages.count * pages.size)
    keys = keys[inside].float()
    pages.write(slots[inside], *(_to_fp4(keys) if pages.is_fp4 else _to_fp8(keys, power_of_two_scales)))


def gather_keys(
    cache: Tensor,
    block_table: Tensor,
    key_indptr: Tensor,
    num_keys: int | None = None,
    *,
    table_rows: Tensor | None = None,
    layout: str = "plain",
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns flat (keys, scales). A flat key with no key of the cache to copy has zeros, and a scale of all ones."""
    pages = _Pages(cache, layout)
    count = (num_keys or 0) if out is None else len(out[0])
    values = torch.zeros(count, pages.value_bytes, dtype=torch.uint8, device=cache.device)
    scales = torch.full((count, _SCALE_BYTES), 0xFF, dtype=torch.uint8, device=cache.device)

    requests, lines = _owners(count, key_indptr, table_rows, block_table)
    positions = torch.arange(count, device=cache.device) - key_indptr.long()[requests]
    (held,) = ((lines >= 0) & (positions < _capacity(pages, block_table))).nonzero(as_tuple=True)
    slots = pages.slots(block_table, lines[held], positions[held])
    values[held[slots >= 0]], scales[held[slots >= 0]] = pages.read(slots[slots >= 0])

    dtypes = (torch.int8, torch.int32) if pages.is_fp4 else (torch.float8_e4m3fn, torch.float32)
    if out is None:
        return values.view(dtypes[0]), scales.view(dtypes[1])[:, 0]
    out[0].view(torch.uint8).copy_(values)
    out[1].view(torch.int32).copy_(scales.view(torch.int32).view(out[1].shape))
    return out


def index_scores(
    q: _Query,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    clean: bool = True,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns float64 scores [T, width], or `out` filled with them. Unseen keys are -inf, with or without `clean`.

    score[t, s] = scale[s] * sum over h of weights[t, h] * relu(q[t, h] . key[s])

    FP4 scales apply inside the dot product instead.
    """
    pages = _Pages(cache, layout)
    batch = _Batch(q, weights, _paged_rows(pages, seq_lens, block_table, q_indptr, table_rows))
    return batch.scores(block_table.shape[1] * pages.size if max_seq_len is None else max_seq_len, out)


def index_topk(
    q: _Query,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    k: int,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    out: Tensor | None = None,
    out_positions: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns the int32 slots [T, k] of each row's k best float64 scores, by ascending position, then -1.

    Equal scores go to the lower position. A row of at most k keys gets every key that it sees; a longer one never gets
    a score of NaN or -inf.
    """
    batch = _Batch(q, weights, _paged_rows(_Pages(cache, layout), seq_lens, block_table, q_indptr, table_rows))
    if out is None:
        out = torch.empty(len(weights), k, dtype=torch.int32, device=weights.device)
    batch.pick(k, out, out_positions, out_scores)
    return out


def index_scores_flat(
    q: _Query,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    max_seq_len: int | None = None,
    clean: bool = True,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`index_scores` on flat keys: [T, N] with each key in its own column, or [T, max_seq_len] by position."""
    batch = _Batch(q, weights, _flat_rows(keys, scales, starts, ends))
    return batch.scores(len(keys) if max_seq_len is None else max_seq_len, out, by_slot=max_seq_len is None)


def index_topk_flat(
    q: _Query,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    offsets: Tensor | None = None,
    max_seq_len: int | None = None,
    out: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`index_topk` on flat keys: int32 [T, k] positions, counted from starts[t], plus offsets[t], then -1."""
    if out is None:
        out = torch.empty(len(weights), k, dtype=torch.int32, device=weights.device)
    _Batch(q, weights, _flat_rows(keys, scales, starts, ends)).pick(k, None, out, out_scores)
    if offsets is not None:
        out.copy_(torch.where(out < 0, -1, out + offsets.reshape(-1, 1).long()))
    return out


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

    Picks ascend, and equal scores go to the lower position. A row of at most k scores gets all that it sees. A longer
    one gets NaN and -inf, which rank alike, only with `fill`.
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
        picked, valid = _best(values, seen & ((values > -math.inf) | (lengths[row] <= k) | fill), k)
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


def _to_fp8(keys: Tensor, power_of_two_scales: bool) -> tuple[Tensor, Tensor]:
    """Returns the bytes of the values [N, 128] and of the scales [N, 4]."""
    scale = scale_onto(LARGEST_E4M3, keys, power_of_two_scales)
    return (keys / scale).to(torch.float8_e4m3fn).view(torch.uint8), scale.view(torch.uint8)


def _to_fp4(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bytes of the values [N, 64] and of the scales [N, 4]. A group that is not finite is NaN and zeros."""
    groups = keys.unflatten(1, (_SCALE_BYTES, -1))
    scale = scale_onto(_E2M1_SIZES[-1], groups, power_of_two=True)
    sizes = torch.tensor(_E2M1_SIZES, device=keys.device)
    midpoints, scaled = (sizes[:-1] + sizes[1:]) / 2, (groups / scale).abs().contiguous()
    # The two differ only for a tie, which goes to the even code.
    down, up = torch.bucketize(scaled, midpoints), torch.bucketize(scaled, midpoints, right=True)
    codes = torch.where(down % 2 == 0, down, up) + 8 * groups.signbit()

    codes = (codes * scale.isfinite()).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), to_ue8m0(scale[:, :, 0])


def _from_fp4(values: Tensor, scales: Tensor) -> Tensor:
    """Returns float64 [..., 128] from the bytes of the values [..., 64] and of the scales [..., 4]."""
    numbers = values.new_tensor([*_E2M1_SIZES, *(-size for size in _E2M1_SIZES)], dtype=torch.float64)
    codes = torch.stack([values % 16, values // 16], dim=-1).flatten(-2)
    return numbers[codes.int()] * from_ue8m0(scales).repeat_interleave(_HEAD_DIM // _SCALE_BYTES, dim=-1)


def _scale_bytes(scales: Tensor) -> Tensor:
    """Returns uint8 [..., 4] from float32 or int32 [...]."""
    return torch.stack([scales.view(torch.int32) >> shift & 0xFF for shift in (0, 8, 16, 24)], dim=-1).byte()


class _Pages:
    """Reads and writes a cache's keys by slot, as the bytes of their values and of their scales."""

    def __init__(self, cache: Tensor, layout: str) -> None:
        page_bytes = math.prod(cache.shape[1:])
        self.is_fp4 = page_bytes % (_VALUE_BYTES["fp4"] + _SCALE_BYTES) == 0
        self.value_bytes = _VALUE_BYTES["fp4" if self.is_fp4 else "fp8"]
        self.count, self.size = len(cache), page_bytes // (self.value_bytes + _SCALE_BYTES)
        pages = cache.view(torch.uint8).view(self.count, page_bytes)
        values, scales = pages.split([self.size * self.value_bytes, self.size * _SCALE_BYTES], dim=1)
        self.scales = scales.unflatten(1, (self.size, _SCALE_BYTES))
        # [page, block of keys, key in the block, run of 16 bytes, byte]. A preshuffled block interleaves its 16 keys.
        self.block = {"plain": 1, "preshuffled": 16}[layout]
        self.values = values.unflatten(1, (self.size // self.block, -1, self.block, 16)).transpose(2, 3)

    def slots(self, table: Tensor, lines: Tensor, positions: Tensor) -> Tensor:
        """The slots of positions that the table holds, or -1 on a page outside the cache."""
        pages = table[lines, positions // self.size].long()
        return torch.where((pages >= 0) & (pages < self.count), pages * self.size + positions % self.size, -1)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        page, key = slots // self.size, slots % self.size
        return self.values[page, key // self.block, key % self.block].flatten(-2), self.scales[page, key]

    def write(self, slots: Tensor, values: Tensor, scales: Tensor) -> None:
        page, key = slots // self.size, slots % self.size
        self.values[page, key // self.block, key % self.block] = values.unflatten(1, (-1, 16))
        self.scales[page, key] = scales


class _Rows(NamedTuple):
    """Which keys the rows see. The slot of a flat key is its index."""

    lengths: Tensor  # [T]
    slots: Callable[[Tensor, Tensor], Tensor]  # of rows [R, 1] and positions [N]; -1 where the page id is bad
    read: Callable[[Tensor], tuple[Tensor, Tensor]]  # the bytes of the values and of the scales in slots


def _owners(count: int, indptr: Tensor | None, table_rows: Tensor | None, table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the request of each of `count` rows, and its line of the table; -1 where there is none."""
    requests = torch.arange(count, device=table.device)
    if indptr is not None:
        requests = torch.searchsorted(indptr.long().contiguous(), requests, right=True) - 1
        requests = requests.masked_fill(requests >= len(indptr) - 1, -1)
    lines = requests.clone()
    if table_rows is not None:
        lines[requests >= 0] = table_rows.long()[requests[requests >= 0]]
    return requests, lines.masked_fill((lines < 0) | (lines >= len(table)), -1)


def _capacity(pages: _Pages, table: Tensor) -> int:
    return min(table.shape[1] * pages.size, _MAX_ROW_KEYS) if pages.count > 0 else 0


def _paged_rows(
    pages: _Pages, seq_lens: Tensor, table: Tensor, q_indptr: Tensor | None, table_rows: Tensor | None
) -> _Rows:
    _, lines = _owners(len(seq_lens), q_indptr, table_rows, table)
    lengths = seq_lens.flatten().long().clamp(0, _capacity(pages, table)) * (lines >= 0)
    return _Rows(lengths, lambda rows, positions: pages.slots(table, lines[rows], positions), pages.read)


def _flat_rows(keys: Tensor, scales: Tensor, starts: Tensor, ends: Tensor) -> _Rows:
    first, end = (bound.flatten().long().clamp(0, len(keys)) for bound in (starts, ends))
    return _Rows(
        (end - first).clamp(0, _MAX_ROW_KEYS),
        lambda rows, positions: first[rows] + positions,
        lambda slots: (keys.view(torch.uint8)[slots], _scale_bytes(scales.flatten()[slots])),
    )


class _ScoredGroup(NamedTuple):
    """Rows of similar length, padded to the longest."""

    rows: Tensor  # [R]
    lengths: Tensor  # [R]
    slots: Tensor  # [R, longest], -1 where unseen
    scores: Tensor  # [R, longest], -inf where unseen


def _select(group: _ScoredGroup, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's picked positions, ascending and packed, and a mask that is false on the padding after them."""
    is_short = (group.lengths <= k)[:, None]
    return _best(group.scores, torch.where(is_short, group.slots >= 0, group.scores > -math.inf), k)


class _Batch:
    """The inputs of one call."""

    def __init__(self, q: _Query, weights: Tensor, rows: _Rows) -> None:
        self.q, q_scales = q if isinstance(q, tuple) else (q, None)
        self.q_scales = None if q_scales is None else _scale_bytes(q_scales.reshape(self.q.shape[:2]))
        self.weights = weights.reshape(self.q.shape[:2])
        self.rows = rows
        self.keys_per_block = 1 << 18 if self.q.is_cuda else 1 << 12

    def scores(self, width: int, out: Tensor | None, by_slot: bool = False) -> Tensor:
        if out is None:
            out = torch.empty(len(self.q), width, dtype=torch.float64, device=self.q.device)
        out.fill_(-math.inf)
        for group in self._scored_groups(max_length=width):
            scores = group.scores.to(out.dtype)
            if by_slot:
                seen = group.slots >= 0
                out[group.rows[:, None].expand_as(seen)[seen], group.slots[seen]] = scores[seen]
            else:
                out[group.rows, : scores.shape[1]] = scores
        return out

    def pick(self, k: int, out_slots: Tensor | None, out_positions: Tensor | None, out_scores: Tensor | None) -> None:
        for output, padding in ((out_slots, -1), (out_positions, -1), (out_scores, -math.inf)):
            if output is not None:
                output.fill_(padding)

        for group in self._scored_groups(max_length=_MAX_ROW_KEYS):
            positions, picked = _select(group, k)
            for output, values, padding in (
                (out_slots, group.slots.gather(1, positions), -1),
                (out_positions, positions, -1),
                (out_scores, group.scores.gather(1, positions), -math.inf),
            ):
                if output is not None:
                    output[group.rows, : positions.shape[1]] = values.masked_fill(~picked, padding).to(output.dtype)

    def _scored_groups(self, max_length: int) -> Iterator[_ScoredGroup]:
        """Scores the rows that are not empty, longest first, as many at a time as fill a block."""
        lengths, order = self.rows.lengths.clamp(max=max_length).sort(descending=True)
        host_lengths = [length for length in lengths.tolist() if length > 0]
        first = 0
        while first < len(host_lengths):
            longest = host_lengths[first]
            # A query takes as much memory as one key for each head.
            count = max(self.keys_per_block // max(longest, self.q.shape[1]), 1)
            group = slice(first, min(first + count, len(host_lengths)))
            positions = torch.arange(longest, device=self.q.device)
            slots = self.rows.slots(order[group, None], positions).masked_fill(positions >= lengths[group, None], -1)
            blocks = [self._score(order[group], block) for block in slots.split(self.keys_per_block, dim=1)]
            yield _ScoredGroup(order[group], lengths[group], slots, torch.cat(blocks, dim=1))
            first += count

    def _score(self, rows: Tensor, slots: Tensor) -> Tensor:
        values, scales = self.rows.read(slots.clamp(min=0))
        q_values = self.q.view(torch.uint8)[rows]
        weights = self.weights[rows].double()[:, :, None]  # [R, H, 1]
        if self.q_scales is None:
            keys, queries = values.view(self.q.dtype).double(), q_values.view(self.q.dtype).double()
            scores = scales.view(torch.float32).double() * (torch.relu(keys @ queries.mT) @ weights)
        else:
            scores = torch.relu(_from_fp4(values, scales) @ _from_fp4(q_values, self.q_scales[rows]).mT) @ weights
        return scores.squeeze(2).masked_fill(slots < 0, -math.inf)
