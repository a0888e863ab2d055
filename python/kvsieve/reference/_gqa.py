"""Sparse grouped-query attention, a few rows at a time."""

import math

import torch
from torch import Tensor

from kvsieve.reference._attention import _softmax_sum
from kvsieve.reference._cache import _owners

_MAX_ROW_KEYS = 1 << 24
_KEYS_AT_ONCE = 1 << 16


def sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    sm_scale: float,
    *,
    slot_counts: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns float64 (out [T, H, D], lse [T, H]), or the given tensors filled with them."""
    num_pages, page_size, key_heads, _ = keys.shape
    slots = _for_each_head(slots, key_heads)[:, :, : slots.shape[-1] if num_pages else 0]
    held = slots.clamp(0, max(num_pages * page_size - 1, 0))
    seen = slots == held
    if slot_counts is not None:
        seen &= torch.arange(slots.shape[2], device=q.device) < slot_counts.flatten()[:, None, None]
    heads = torch.arange(key_heads, device=q.device)[:, None]

    def read(cache: Tensor, scale: float | Tensor | None, rows: slice) -> Tensor:
        """Returns [R * G, k, D], with zeros for what is unseen."""
        vectors = cache.view(torch.uint8)[held[rows] // page_size, held[rows] % page_size, heads].view(cache.dtype)
        factors = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float64, device=q.device)
        return (vectors.double() * factors.reshape(-1, 1, 1)).masked_fill(~seen[rows, :, :, None], 0).flatten(0, 1)

    out = torch.empty_like(q, dtype=torch.float64) if out is None else out
    lse = q.new_empty(q.shape[:2], dtype=torch.float64) if lse is None else lse
    step = max(_KEYS_AT_ONCE // max(key_heads * slots.shape[2], 1), 1)
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        queries = q[rows].double().unflatten(1, (key_heads, -1)).flatten(0, 1)
        logits = sm_scale * queries @ read(keys, k_scale, rows).mT
        logits.masked_fill_(~seen[rows].flatten(0, 1)[:, None], -math.inf)
        sums, natural = _softmax_sum(logits, read(values, v_scale, rows))
        out[rows] = sums.reshape(q[rows].shape)
        lse[rows] = natural.reshape(q[rows].shape[:2]) / (1.0 if natural_lse else math.log(2))
    return out, lse


def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    seq_lens: Tensor,
    block_table: Tensor,
    sm_scale: float,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` over the slots of the blocks' visible positions."""
    num_pages, page_size, key_heads, _ = keys.shape
    blocks = _for_each_head(blocks, key_heads).clamp(-1, _MAX_ROW_KEYS)
    positions = (blocks[..., None] * block_size + torch.arange(block_size, device=q.device)).flatten(2)
    _, lines = _owners(len(q), q_indptr, table_rows, block_table)
    lengths = seq_lens.flatten().clamp(max=min(block_table.shape[1] * page_size, _MAX_ROW_KEYS)) * (lines >= 0)
    seen = (positions >= 0) & (positions < lengths[:, None, None])
    pages = block_table[lines[:, None, None].expand_as(seen)[seen], positions[seen] // page_size].long()
    slots = pages.clamp(-1, num_pages) * page_size + positions[seen] % page_size
    return sparse_attention(
        q, keys, values, torch.full_like(positions, -1).index_put_((seen,), slots), sm_scale,
        k_scale=k_scale, v_scale=v_scale, natural_lse=natural_lse, out=out, lse=lse,
    )  # fmt: skip


def _for_each_head(entries: Tensor, key_heads: int) -> Tensor:
    return (entries[:, None] if entries.ndim == 2 else entries).long().expand(-1, key_heads, -1)
