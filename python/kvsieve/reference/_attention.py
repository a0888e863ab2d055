"""Attention and the merge of its states. Rows and keys go a block at a time, so working memory is bounded."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_ROW_KEYS = 1 << 24


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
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
    ckv, kpe = ckv.flatten(2), kpe.flatten(2)
    num_pages, page_size, _ = ckv.shape
    queries_at_once, keys_at_once = (1024, 8192) if q_nope.is_cuda else (512, 2048)
    rows_at_once = max(queries_at_once // heads, 1)

    requests = _requests(num_rows, page_size, q_indptr, kv_indptr, kv_indices, kv_lens, table_rows)
    for request in requests if num_pages else ():
        for first in range(request.first_row, request.end_row, rows_at_once):
            end = min(first + rows_at_once, request.end_row)
            longest = request.length - (request.end_row - end if causal else 0)
            if longest <= 0:
                continue
            queries = torch.cat([q_nope[first:end], q_pe[first:end]], dim=2).double() * sm_scale
            visible = torch.arange(longest - (end - first) + 1, longest + 1, device=device)[:, None]
            state = None
            for start in range(0, longest, keys_at_once):
                positions = torch.arange(start, min(start + keys_at_once, longest), device=device)
                pages = request.pages[positions // page_size].long()
                held = pages.clamp(0, num_pages - 1)
                seen = (pages == held) & (positions < visible) if causal else (pages == held)[None]
                block = _attend(queries, ckv[held, positions % page_size], kpe[held, positions % page_size], seen)
                if state is not None:
                    block = _merge(torch.stack([state[0], block[0]], dim=1), torch.stack([state[1], block[1]], dim=1))
                state = block
            assert state is not None
            out[first:end], natural[first:end] = state

    result = natural if natural_lse else natural / math.log(2)
    return out, result if lse is None else lse.copy_(result)


def merge_states(
    v: Tensor, s: Tensor, *, natural_lse: bool = False, out: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns float64 (out [T, H, D], lse [T, H]) from v [T, states, H, D] and s [T, states, H].

    A state whose lse is -inf is left out, whatever its values.
    """
    unit = 1.0 if natural_lse else math.log(2)
    values, natural = _merge(v.double(), s.double() * unit)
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


def _attend(queries: Tensor, latent: Tensor, rope: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and the natural lse of scaled queries [R, H, 576]. `seen` is [R or 1, keys]."""
    keys = torch.cat([latent, rope], dim=1).double()
    is_finite = keys.sum(dim=1).isfinite()
    keys.masked_fill_(~is_finite[:, None], 0.0)
    logits = (queries @ keys.T).masked_fill_(~is_finite, math.nan).masked_fill_(~seen[:, None], -math.inf)
    lse = logits.logsumexp(dim=2)
    return _weights(logits, lse[:, :, None]) @ keys[:, : latent.shape[1]], lse


def _merge(values: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Joins dimension 1 of states with natural lses."""
    lse = lses.logsumexp(dim=1)
    values = values.masked_fill((lses == -math.inf)[..., None], 0.0)
    return (_weights(lses, lse[:, None])[..., None] * values).sum(dim=1), lse


def _weights(logits: Tensor, lse: Tensor) -> Tensor:
    """The softmax, or zeros where every logit is -inf."""
    return (logits - lse.masked_fill(lse == -math.inf, 0.0)).exp_()
