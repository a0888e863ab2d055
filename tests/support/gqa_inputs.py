"""Batches for sparse_attention and block_sparse_attention."""

import dataclasses
import math

import pytest
import torch
from torch import Tensor

from support.attention_inputs import AttentionBatch
from support.inputs import seeded
from support.sparse_inputs import SPARE_STEP, draw_counts, draw_slots, normal

FP8 = torch.float8_e4m3fn
# The dtypes of the queries and of the caches.
DTYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "f16": (torch.float16, torch.float16),
    "bf16_fp8": (torch.bfloat16, FP8),
    "f16_fp8": (torch.float16, FP8),
}
EVERY_KERNEL = pytest.mark.parametrize(("dtypes", "dim"), [(dtypes, dim) for dtypes in DTYPES for dim in (128, 256)])


@dataclasses.dataclass(repr=False, kw_only=True)
class GqaBatch(AttentionBatch):
    q: Tensor
    keys: Tensor
    values: Tensor
    sm_scale: float
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None

    def __repr__(self):
        return str({name: list(value.shape) if torch.is_tensor(value) else value for name, value in vars(self).items()})

    @property
    def q_nope(self):
        return self.q

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(repr=False, kw_only=True)
class SlotBatch(GqaBatch):
    CALL = "sparse_attention"

    slots: Tensor
    slot_counts: Tensor | None


@dataclasses.dataclass(repr=False, kw_only=True)
class BlockBatch(GqaBatch):
    CALL = "block_sparse_attention"

    blocks: Tensor
    block_size: int
    seq_lens: Tensor
    block_table: Tensor
    q_indptr: Tensor | None
    table_rows: Tensor | None = None


def _vectors(device, rows, is_held, page_size, seed, dtypes="bf16", dim=128, key_heads=2, heads_per_key=6):
    """Normal queries and caches. A slot that holds no token is NaN. The scales of FP8 differ by key head."""
    q_dtype, dtype = DTYPES[dtypes]
    both = normal(device, 2, len(is_held), key_heads, dim, seed=seed).masked_fill_(~is_held[:, None, None], math.nan)
    keys, values = (cache.to(dtype).unflatten(0, (-1, page_size)) for cache in both)
    return {
        "q": normal(device, rows, key_heads * heads_per_key, dim, seed=seed + 1).to(q_dtype),
        "keys": keys,
        "values": values,
        "sm_scale": dim**-0.5,
        "k_scale": 0.7 + torch.arange(key_heads, device=device) / 3 if dtype == FP8 else None,
        "v_scale": 0.3 if dtype == FP8 else None,
    }


def make_slot_batch(device, rows, k, *, page_size=6, shared=True, counts=False, holes=0.1, seed=0, **shape):
    num_slots = -(-(3000 if torch.device(device).type == "cuda" else 200) // page_size) * page_size
    vectors = _vectors(device, rows, torch.arange(num_slots, device=device) % SPARE_STEP != 0, page_size, seed, **shape)
    lists = 1 if shared else vectors["keys"].shape[2]
    slots = torch.stack([draw_slots(vectors["keys"], rows, k, holes, seed + 2 + i) for i in range(lists)], dim=1)
    slot_counts = draw_counts(slots[:, 0], seed) if counts else None
    return SlotBatch(**vectors, slots=slots[:, 0] if shared else slots, slot_counts=slot_counts)


def make_block_batch(device, requests, k, block_size=128, *, page_size=16, seed=0, **shape):
    """A request is (rows, the length of its last). Each key head picks its row's last block, others and some -1."""
    generator, width = seeded(device, seed), -(-max(length for _, length in requests) // page_size) + 1
    table = torch.randperm(len(requests) * width, generator=generator, device=device).view(-1, width).int()
    slots = (table[:, :, None] * page_size + torch.arange(page_size, device=device)).flatten(1)
    ends = torch.tensor([length for _, length in requests], device=device)
    is_held = torch.zeros(slots.numel(), dtype=torch.bool, device=device)
    is_held[slots[torch.arange(slots.shape[1], device=device) < ends[:, None]]] = True
    lengths = [max(length - rows + 1 + row, 0) for rows, length in requests for row in range(rows)]
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    vectors = _vectors(device, len(lengths), is_held, page_size, seed, **shape)

    counts = -(-seq_lens[:, None, None] // block_size)
    draws = torch.rand(len(lengths), vectors["keys"].shape[2], k, generator=generator, device=device)
    blocks = (draws * (counts + 1)).int() - 1
    blocks[:, :, k // 2 : k // 2 + 1] = counts - 1
    q_indptr = torch.tensor([0, *(rows for rows, _ in requests)], device=device).cumsum(0).int()
    is_decode = all(rows == 1 for rows, _ in requests)
    return BlockBatch(
        **vectors,
        blocks=blocks,
        block_size=block_size,
        seq_lens=seq_lens,
        block_table=table,
        q_indptr=None if is_decode else q_indptr,
    )
