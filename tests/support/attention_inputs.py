"""Batches for mla_attention."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch import Tensor

from support.inputs import seeded

LATENT, ROPE = 512, 64
SM_SCALE = 1 / 12  # logits of normal vectors then have a standard deviation of 2
DTYPES = (torch.bfloat16, torch.float16)
EVERY_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=["bfloat16", "float16"])
EITHER_MASK = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
EITHER_FORM = pytest.mark.parametrize("form", ["list", "table"])

# Requests as (rows, keys): prefill, decode, speculative rows, a later chunk, no keys, no rows, more rows than keys.
MIXED = [(21, 21), (1, 450), (3, 130), (1, 1), (9, 200), (2, 0), (0, 70), (6, 4), (1, 64)]


class AttentionBatch:
    """What dense and sparse batches share. Their fields are the arguments of the call that CALL names."""

    CALL = ""
    has_rounded_keys = False  # whether the back end may round the keys to bfloat16 as it dequantises them

    @property
    def rounded_at(self):
        return self.sm_scale if self.has_rounded_keys else None

    @property
    def arguments(self):
        return vars(self)

    @property
    def device(self):
        return self.q_nope.device

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def call(self, function, **keywords):
        return function(**self.arguments | keywords)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(repr=False)
class Batch(AttentionBatch):
    CALL = "mla_attention"

    q_nope: Tensor
    q_pe: Tensor | None
    ckv: Tensor
    kpe: Tensor | None
    q_indptr: Tensor | None
    kv_indptr: Tensor | None
    kv_indices: Tensor
    sm_scale: float
    kv_lens: Tensor | None
    causal: bool
    table_rows: Tensor | None = None

    def __repr__(self):
        indices = {
            name: None if value is None else value.flatten()[:12].tolist()
            for name, value in vars(self).items()
            if name in ("q_indptr", "kv_indptr", "kv_lens", "table_rows")
        }
        return f"Batch(q {list(self.q_nope.shape)}, {self.ckv.dtype} {list(self.ckv.shape)}, {self.causal=}, {indices})"

    def rows(self, rows, **changes):
        return self.replace(q_nope=self.q_nope[rows], q_pe=self.q_pe[rows], **changes)

    def with_indices(self, convert):
        names = ("q_indptr", "kv_indptr", "kv_indices", "kv_lens", "table_rows")
        return self.replace(**{name: convert(vars(self)[name]) for name in names if vars(self)[name] is not None})

    def pages(self, request):
        """A view of the request's page ids."""
        if self.kv_indptr is None:
            return self.kv_indices[request]
        return self.kv_indices[self.kv_indptr[request] : self.kv_indptr[request + 1]]

    def key(self, request, position):
        """Views of a key's latent and rope values."""
        page, offset = divmod(position, self.ckv.shape[1])
        page = int(self.pages(request)[page])
        return self.ckv[page, offset], self.kpe[page, offset]


def running_sums(counts, start=0):
    return list(itertools.accumulate(counts, initial=start))


def make_batch(
    device,
    requests,
    *,
    heads=16,
    dtype=torch.bfloat16,
    page_size=16,
    causal=True,
    form="list",
    padding=(0, 0),
    shared_keys=None,
    unseen=math.nan,
    seed=0,
):
    """Normal queries and keys for requests of (rows, keys), after and before so many `padding` rows.

    Pages are shuffled, and ckv and kpe are views of one tensor. Page 0 and the rest of each last page hold `unseen`,
    and a table's spare entries are 0, -1 or huge. With `shared_keys`, requests draw their pages from a pool of about
    that many keys instead, in which only page 0 holds `unseen`.
    """
    generator = seeded(device, seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    q_indptr = running_sums((rows for rows, _ in requests), padding[0])
    lengths = [keys for _, keys in requests]
    counts = [-(-keys // page_size) for keys in lengths]
    kv_indptr = running_sums(counts)
    if shared_keys is None:
        cache = normal(kv_indptr[-1] + 1, page_size, LATENT + ROPE)
        pages = torch.randperm(kv_indptr[-1], generator=generator, device=device) + 1
        last = ints([(end - 1, keys % page_size) for end, keys in zip(kv_indptr[1:], lengths, strict=True)]).view(-1, 2)
        request, offset = ((torch.arange(page_size, device=device) >= last[:, 1:]) & (last[:, 1:] > 0)).nonzero().T
        cache[pages[last[request, 0]], offset] = unseen
    else:
        cache = normal(shared_keys // page_size + 2, page_size, LATENT + ROPE)
        pages = torch.randint(1, len(cache), (kv_indptr[-1],), generator=generator, device=device)
    cache[0] = unseen

    pages = pages.int()
    if form == "table":
        columns = torch.arange(max(counts, default=0) + 3, device=device)
        table = ints([0, -1, 2**31 - 1])[columns % 3].repeat(len(requests), 1)
        pages = table.masked_scatter_(columns < ints(counts)[:, None], pages)
    num_rows = q_indptr[-1] + padding[1]
    return Batch(
        q_nope=normal(num_rows, heads, LATENT),
        q_pe=normal(num_rows, heads, ROPE),
        ckv=cache[:, :, :LATENT],
        kpe=cache[:, :, LATENT:],
        q_indptr=ints(q_indptr),
        kv_indptr=ints(kv_indptr) if form == "list" else None,
        kv_indices=pages,
        sm_scale=SM_SCALE,
        kv_lens=ints(lengths),
        causal=causal,
    )


def one_row_each(batch):
    """A batch with a table and no padding rows as decode: each row is a request with the keys that it saw."""
    ends = batch.q_indptr[1:].long()
    rows = torch.arange(len(batch.q_nope), device=batch.device)
    requests = torch.searchsorted(ends, rows, right=True)
    lengths = batch.kv_lens[requests] - (ends[requests] - 1 - rows) * batch.causal
    return batch.replace(q_indptr=None, kv_lens=lengths.clamp(min=0), table_rows=requests)


def spread(tensor):
    """The same values, with a gap after each element and each line."""
    wide = tensor.new_full([2 * size + 1 for size in tensor.shape], -5)
    return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def padded(vectors):
    """The same vectors inside a larger tensor of NaN, at an address that is a multiple of 16 bytes and not of 32."""
    outer, inner, dim = vectors.shape
    return vectors.new_full((outer, 2, inner + 1, dim + 16), math.nan)[:, 1, 1:, 8:-8].copy_(vectors)


def misaligned(vectors):
    """The same vectors at a bad address, and with a bad stride."""
    late = vectors.new_empty(vectors.numel() + 4)[4:].view(vectors.shape)
    return late.copy_(vectors), vectors.new_empty(*vectors.shape[:2], vectors.shape[2] + 4)[:, :, :-4].copy_(vectors)
