"""The calls of kvsieve in plain float64 PyTorch, on any device.

This is the definition that the kernels are tested against, so it shares no code with them. It checks no arguments and
reads lengths on the host. Keys are scored a block at a time: working memory is a few numbers for each key of the
longest row, whatever the batch.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["index_scores", "index_topk", "new_cache", "store_keys"]

_HEAD_DIM = 128
_SCALE_BYTES = 4
_KEY_BYTES = _HEAD_DIM + _SCALE_BYTES
_MAX_ROW_KEYS = 1 << 24
_LARGEST_E4M3 = 448.0
_SMALLEST_AMAX = 1e-4


def new_cache(
    num_pages: int, page_size: int = 64, *, format: str = "fp8", device: torch.device | str | int | None = None
) -> Tensor:
    """Returns a zeroed uint8 cache [num_pages, page_size, 1, 132]."""
    if format != "fp8":
        raise ValueError(f"new_cache: format is {format!r}, expected 'fp8'")
    return torch.zeros(num_pages, page_size, 1, _KEY_BYTES, dtype=torch.uint8, device=device)


def store_keys(cache: Tensor, keys: Tensor, slots: Tensor, *, power_of_two_scales: bool = False) -> None:
    """Quantises keys [N, 128] into slots [N] of the cache, and skips slots outside it.

    The format defines this arithmetic in float32, so the bytes are the same on every device.
    """
    values, scales = _split_pages(cache)
    num_pages, page_size, _ = values.shape
    slots = slots.flatten().long()
    inside = (slots >= 0) & (slots < num_pages * page_size)
    keys, slots = keys[inside].float(), slots[inside]

    amax = keys.abs().amax(dim=1, keepdim=True).clamp(min=_SMALLEST_AMAX)
    scale = amax / torch.full_like(amax, _LARGEST_E4M3)  # CUDA divides by a Python number through its reciprocal
    if power_of_two_scales:
        mantissa, _ = torch.frexp(scale)
        scale = torch.where(mantissa == 0.5, scale, scale / mantissa)

    where = (slots // page_size, slots % page_size)
    values[where] = (keys / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    scales[where] = scale.view(torch.uint8)


def index_scores(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    clean: bool = True,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns float64 scores [T, width], or `out` filled with them. Unseen keys are -inf, with or without `clean`.

    score[t, s] = scale[s] * sum over h of weights[t, h] * relu(q[t, h] . key[s])
    """
    batch = _Batch(q, cache, weights, seq_lens, block_table, q_indptr, table_rows)
    if out is None:
        width = batch.table_keys if max_seq_len is None else max_seq_len
        out = torch.empty(len(q), width, dtype=torch.float64, device=q.device)
    out.fill_(-math.inf)
    for group in batch.scored_groups(max_length=out.shape[1]):
        out[group.rows, : group.scores.shape[1]] = group.scores.to(out.dtype)
    return out


def index_topk(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    k: int,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    out: Tensor | None = None,
    out_positions: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns the int32 slots [T, k] of each row's k best float64 scores, by ascending position, then -1.

    Equal scores go to the lower position. A row of at most k keys gets every key that it sees; a longer one never gets
    a score of NaN or -inf.
    """
    batch = _Batch(q, cache, weights, seq_lens, block_table, q_indptr, table_rows)
    if out is None:
        out = torch.empty(len(q), k, dtype=torch.int32, device=q.device)
    for output, padding in ((out, -1), (out_positions, -1), (out_scores, -math.inf)):
        if output is not None:
            output.fill_(padding)

    for group in batch.scored_groups(max_length=_MAX_ROW_KEYS):
        positions, picked = _select(group, k)
        for output, values, padding in (
            (out, group.slots.gather(1, positions), -1),
            (out_positions, positions, -1),
            (out_scores, group.scores.gather(1, positions), -math.inf),
        ):
            if output is not None:
                output[group.rows, : positions.shape[1]] = values.masked_fill(~picked, padding).to(output.dtype)
    return out


class _ScoredGroup(NamedTuple):
    """Rows of similar length, padded to the longest."""

    rows: Tensor  # [R]
    lengths: Tensor  # [R]
    slots: Tensor  # [R, longest], -1 where unseen
    scores: Tensor  # [R, longest], -inf where unseen


def _select(group: _ScoredGroup, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's picked positions, ascending and packed, and a mask that is false on the padding after them."""
    longest = group.scores.shape[1]
    is_short = (group.lengths <= k)[:, None]
    pickable = torch.where(is_short, group.slots >= 0, group.scores > -math.inf)
    # Adding zero turns -0.0 into 0.0.
    rank = (group.scores + 0.0).masked_fill(is_short, 0.0).masked_fill(~pickable, -math.inf)
    best = rank.argsort(dim=1, descending=True, stable=True)[:, :k]
    positions = best.masked_fill(~pickable.gather(1, best), longest).sort(dim=1).values
    return positions.clamp(max=longest - 1), positions < longest


def _split_pages(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Returns byte views of a cache's values [pages, page_size, 128] and scales [pages, page_size, 4]."""
    page_size = math.prod(cache.shape[1:]) // _KEY_BYTES
    pages = cache.view(torch.uint8).view(len(cache), page_size * _KEY_BYTES)
    values, scales = pages.split([page_size * _HEAD_DIM, page_size * _SCALE_BYTES], dim=1)
    return values.unflatten(1, (page_size, _HEAD_DIM)), scales.unflatten(1, (page_size, _SCALE_BYTES))


class _Batch:
    """The inputs of one call, with each row's length and table line worked out."""

    def __init__(
        self,
        q: Tensor,
        cache: Tensor,
        weights: Tensor,
        seq_lens: Tensor,
        block_table: Tensor,
        q_indptr: Tensor | None,
        table_rows: Tensor | None,
    ) -> None:
        self.q_bytes = q.view(torch.uint8)
        self.weights = weights.reshape(q.shape[:2])
        self.values, self.scales = _split_pages(cache)
        self.num_pages, self.page_size, _ = self.values.shape
        self.table = block_table
        self.table_keys = block_table.shape[1] * self.page_size
        self.keys_per_block = 1 << 18 if q.is_cuda else 1 << 12

        rows = torch.arange(len(q), device=q.device)
        requests, num_requests = rows, len(q)
        if q_indptr is not None:
            requests = torch.searchsorted(q_indptr.long().contiguous(), rows, right=True) - 1
            num_requests = len(q_indptr) - 1
        has_request = (requests >= 0) & (requests < num_requests)
        self.lines = requests.masked_fill(~has_request, -1)
        if table_rows is not None:
            self.lines[has_request] = table_rows.long()[requests[has_request]]

        sees_keys = (self.lines >= 0) & (self.lines < len(block_table)) & (self.num_pages > 0)
        self.lengths = seq_lens.flatten().long().clamp(0, min(self.table_keys, _MAX_ROW_KEYS)) * sees_keys

    def scored_groups(self, max_length: int) -> Iterator[_ScoredGroup]:
        """Scores the rows that are not empty, longest first, as many at a time as fill a block."""
        lengths, order = self.lengths.clamp(max=max_length).sort(descending=True)
        host_lengths = [length for length in lengths.tolist() if length > 0]
        first = 0
        while first < len(host_lengths):
            longest = host_lengths[first]
            # A query takes as much memory as one key for each head.
            count = max(self.keys_per_block // max(longest, self.q_bytes.shape[1]), 1)
            group = slice(first, min(first + count, len(host_lengths)))
            slots = self._slots(order[group], lengths[group], longest)
            blocks = [self._scores(order[group], block) for block in slots.split(self.keys_per_block, dim=1)]
            yield _ScoredGroup(order[group], lengths[group], slots, torch.cat(blocks, dim=1))
            first += count

    def _slots(self, rows: Tensor, lengths: Tensor, longest: int) -> Tensor:
        positions = torch.arange(longest, device=rows.device)
        pages = self.table[self.lines[rows, None], positions // self.page_size].long()
        seen = (positions < lengths[:, None]) & (pages >= 0) & (pages < self.num_pages)
        return torch.where(seen, pages * self.page_size + positions % self.page_size, -1)

    def _scores(self, rows: Tensor, slots: Tensor) -> Tensor:
        readable = slots.clamp(min=0)
        where = (readable // self.page_size, readable % self.page_size)
        keys = self.values[where].view(torch.float8_e4m3fn).double()  # [R, N, D]
        scales = self.scales[where].view(torch.float32).double()  # [R, N, 1]
        queries = self.q_bytes[rows].view(torch.float8_e4m3fn).double()  # [R, H, D]
        weights = self.weights[rows].double()[:, :, None]  # [R, H, 1]
        scores = scales * (torch.relu(keys @ queries.mT) @ weights)
        return scores.squeeze(2).masked_fill(slots < 0, -math.inf)
