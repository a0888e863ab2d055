"""Attention and the merge of its states. Rows and keys go a block at a time, so working memory is bounded."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve.reference._mla_cache import read_packed

_MAX_ROW_KEYS = 1 << 24


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv: Tensor,
    kpe: Tensor | None,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float,
    *,
    kv_lens: Tensor | None = None,
    causal: bool = True,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns float64 (out [T, H, 512], lse [T, H]), or the given tensors filled with them.

    logit[t, h, s] = sm_scale * (q_nope[t, h] . ckv[s] + q_pe[t, h] . kpe[s])

    `out` is the softmax of the logits times ckv. A row that sees no key gets zeros and -inf, and one that sees a key
    with a NaN or an infinity gets NaN.
    """
    num_rows, heads, _ = q_nope.shape
    device = q_nope.device
    out = q_nope.new_zeros(q_nope.shape, dtype=torch.float64) if out is None else out.zero_()
    natural = q_nope.new_full((num_rows, heads), -math.inf, dtype=torch.float64)
    num_pages, page_size = ckv.shape[:2]
    queries_at_once, keys_at_once = (1024, 8192) if q_nope.is_cuda else (512, 2048)
    rows_at_once = max(queries_at_once // heads, 1)

    requests = _requests(num_rows, page_size, q_indptr, kv_indptr, kv_indices, kv_lens, table_rows)
    for request in requests if num_pages else ():
        for first in range(request.first_row, request.end_row, rows_at_once):
            end = min(first + rows_at_once, request.end_row)
            longest = request.length - (request.end_row - end if causal else 0)
            if longest <= 0:
                continue
            queries = _queries(q_nope, q_pe, slice(first, end)) * sm_scale
            visible = torch.arange(longest - (end - first) + 1, longest + 1, device=device)[:, None]
            state = None
            for start in range(0, longest, keys_at_once):
                positions = torch.arange(start, min(start + keys_at_once, longest), device=device)
                pages = request.pages[positions // page_size].long()
                held = pages.clamp(0, num_pages - 1)
                seen = (pages == held) & (positions < visible) if causal else (pages == held)[None]
                keys = _read(ckv, kpe, held, positions % page_size)
                block = _softmax_sum(_logits(queries, keys, seen), keys[..., : q_nope.shape[2]])
                if state is not None:
                    block = _merge(torch.stack([state[0], block[0]], dim=1), torch.stack([state[1], block[1]], dim=1))
                state = block
            assert state is not None
            out[first:end], natural[first:end] = state

    result = natural if natural_lse else natural / math.log(2)
    return out, result if lse is None else lse.copy_(result)


def sparse_mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv: Tensor,
    kpe: Tensor | None,
    slots: Tensor,
    sm_scale: float,
    *,
    slot_counts: Tensor | None = None,
    sink: Tensor | None = None,
    extra_ckv: Tensor | None = None,
    extra_kpe: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_slot_counts: Tensor | None = None,
    format: str | None = None,
    extra_format: str | None = None,
    max_seq_len: int | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_logits: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns float64 (out [T, H, 512], lse [T, H]) of each row over its slots, or the given tensors filled with them.

    A row that sees no key gets zeros and -inf, and one that sees a key with a NaN or an infinity gets NaN.
    """
    num_rows, heads, _ = q_nope.shape
    out = q_nope.new_empty(q_nope.shape, dtype=torch.float64) if out is None else out
    natural = q_nope.new_empty((num_rows, heads), dtype=torch.float64)
    largest = torch.full_like(natural, -math.inf)
    lists = [_SlotList(ckv, kpe, slots.flatten(1), slot_counts, format)]
    if extra_ckv is not None and extra_slots is not None:
        lists.append(_SlotList(extra_ckv, extra_kpe, extra_slots.flatten(1), extra_slot_counts, extra_format))
    keys_at_once = 1 << 16 if q_nope.is_cuda else 1 << 11
    rows_at_once = max(keys_at_once // max(heads, *(entry.slots.shape[1] for entry in lists)), 1)

    for first in range(0, num_rows, rows_at_once):
        rows = slice(first, first + rows_at_once)
        queries = _queries(q_nope, q_pe, rows) * sm_scale
        values, total = torch.zeros_like(q_nope[rows], dtype=torch.float64), torch.full_like(natural[rows], -math.inf)
        for keys, seen in itertools.chain(*(entry.blocks(rows, keys_at_once) for entry in lists)):
            logits = _logits(queries, keys, seen)
            block_values, block_lse = _softmax_sum(logits, keys[..., : q_nope.shape[2]])
            values, total = _merge(torch.stack([values, block_values], dim=1), torch.stack([total, block_lse], dim=1))
            largest[rows] = largest[rows].maximum(logits.amax(dim=2))
        if sink is not None:
            values *= (total - sink).sigmoid().masked_fill(total == -math.inf, 0.0)[:, :, None]
        out[rows], natural[rows] = values, total

    unit = 1.0 if natural_lse else math.log(2)
    if max_logits is not None:
        max_logits.copy_(largest / unit)
    return out, natural / unit if lse is None else lse.copy_(natural / unit)


def merge_states(
    v: Tensor, s: Tensor, *, natural_lse: bool = False, out: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns float64 (out [T, H, D], lse [T, H]) from v [T, states, H, D] and s [T, states, H].

    A state whose lse is -inf or +inf is left out, whatever its values.
    """
    unit = 1.0 if natural_lse else math.log(2)
    values, natural = _merge(v.double(), s.double().masked_fill(s == math.inf, -math.inf) * unit)
    return values if out is None else out.copy_(values), natural / unit if lse is None else lse.copy_(natural / unit)


class _Request(NamedTuple):
    first_row: int
    end_row: int
    length: int
    pages: Tensor


def _requests(
    num_rows: int,
    page_size: int,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    kv_lens: Tensor | None,
    table_rows: Tensor | None,
) -> Iterator[_Request]:
    """Offsets are clamped to their arrays, and a length to its pages. A line outside the table holds no page."""
    bounds = range(num_rows + 1) if q_indptr is None else q_indptr.clamp(0, num_rows).tolist()
    count = len(bounds) - 1
    lengths = [_MAX_ROW_KEYS] * count if kv_lens is None else kv_lens.flatten().clamp(0, _MAX_ROW_KEYS).tolist()
    if kv_indptr is not None:
        offsets = kv_indptr.clamp(0, len(kv_indices)).tolist()
        page_lists = (kv_indices[start:end] for start, end in itertools.pairwise(offsets))
    else:
        lines = range(count) if table_rows is None else table_rows.flatten().tolist()
        page_lists = (kv_indices[line] if 0 <= line < len(kv_indices) else kv_indices.new_empty(0) for line in lines)
    for (first_row, end_row), length, pages in zip(itertools.pairwise(bounds), lengths, page_lists, strict=True):
        yield _Request(first_row, end_row, min(length, len(pages) * page_size), pages)


class _SlotList(NamedTuple):
    ckv: Tensor
    kpe: Tensor | None
    slots: Tensor
    counts: Tensor | None
    format: str | None

    def blocks(self, rows: slice, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the keys [R, n, D] of some rows' entries, at most `width` at a time, and whether they are seen."""
        num_pages, page_size = self.ckv.shape[:2]
        for start in range(0, self.slots.shape[1] if num_pages else 0, width):
            slots = self.slots[rows, start : start + width].long()
            held = slots.clamp(0, num_pages * page_size - 1)
            seen = slots == held
            if self.counts is not None:
                entries = torch.arange(start, start + slots.shape[1], device=slots.device)
                seen &= entries < self.counts.flatten()[rows, None]
            yield _read(self.ckv, self.kpe, held // page_size, held % page_size, self.format), seen


def _queries(q_nope: Tensor, q_pe: Tensor | None, rows: slice) -> Tensor:
    return (q_nope[rows] if q_pe is None else torch.cat([q_nope[rows], q_pe[rows]], dim=2)).double()


def _read(ckv: Tensor, kpe: Tensor | None, pages: Tensor, offsets: Tensor, format: str | None = None) -> Tensor:
    """Returns a float64 copy [..., 576 or 512] of the keys at these places."""
    if ckv.element_size() == 1:
        return read_packed(ckv, pages, offsets, format)
    return torch.cat([part.flatten(2)[pages, offsets] for part in (ckv, kpe) if part is not None], dim=-1).double()


def _logits(queries: Tensor, keys: Tensor, seen: Tensor) -> Tensor:
    """Returns [R, H, n] from scaled queries [R, H, D], keys [n, D] or [R, n, D], and `seen` [R or 1, n].

    Keys that are not finite give NaN where they are seen, and are set to zero so that they spoil no other row.
    """
    is_spoilt = ~keys.sum(dim=-1).isfinite()
    keys.masked_fill_(is_spoilt[..., None], 0.0)
    logits = (queries @ keys.mT).masked_fill_(is_spoilt[..., None, :], math.nan)
    return logits.masked_fill_(~seen[:, None], -math.inf)


def _softmax_sum(logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and the natural lse."""
    lse = logits.logsumexp(dim=2)
    return _weights(logits, lse[:, :, None]) @ values, lse


def _merge(values: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Joins dimension 1 of states with natural lses."""
    lse = lses.logsumexp(dim=1)
    values = values.masked_fill((lses == -math.inf)[..., None], 0.0)
    return (_weights(lses, lse[:, None])[..., None] * values).sum(dim=1), lse


def _weights(logits: Tensor, lse: Tensor) -> Tensor:
    """The softmax, or zeros where every logit is -inf."""
    return (logits - lse.masked_fill(lse == -math.inf, 0.0)).exp_()
