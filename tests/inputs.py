"""The one input builder. Everything is made on the device under test, from a seed."""

import dataclasses
import functools
import itertools
import math

import torch

HEAD_DIM = 128
KEY_BYTES = HEAD_DIM + 4
E4M3_ONE = 0x38
E4M3_NAN = 0x7F
PAGE_SIZES = (1, 16, 32, 64, 128, 256)
HEAD_COUNTS = (8, 24, 32, 64, 100, 128)
MAX_K = 8192
MAX_ROW_KEYS = 1 << 24


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Batch:
    q: torch.Tensor
    cache: torch.Tensor
    weights: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    q_indptr: torch.Tensor | None = None
    table_rows: torch.Tensor | None = None

    replace = dataclasses.replace

    def __repr__(self):
        return (
            f"Batch(rows={len(self.q)}, heads={self.q.shape[1]}, page_size={self.page_size}, pages={len(self.cache)}, "
            f"table={list(self.block_table.shape)}, q_indptr={self.q_indptr is not None}, "
            f"table_rows={self.table_rows is not None})"
        )

    def call(self, function, *args, **keywords):
        """Calls index_topk or index_scores, of kvsieve or of the reference, on this batch."""
        tensors = (self.q, self.cache, self.weights, self.seq_lens, self.block_table)
        return function(*tensors, *args, q_indptr=self.q_indptr, table_rows=self.table_rows, **keywords)

    @property
    def device(self):
        return self.q.device

    @property
    def page_size(self):
        return math.prod(self.cache.shape[1:]) // KEY_BYTES

    @property
    def table_keys(self):
        return self.block_table.shape[1] * self.page_size

    @property
    def key_values(self):
        """A uint8 view [pages, page_size, 128] of the cache."""
        return split_cache(self.cache)[0]

    @property
    def key_scales(self):
        """A float32 view [pages, page_size] of the cache."""
        return split_cache(self.cache)[1]

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def with_lengths(self, lengths, dtype=torch.int32):
        return self.replace(seq_lens=self.ints(lengths, dtype))

    def lines(self):
        """Each row's line of the table, or -1 if it has none."""
        lines = torch.arange(len(self.q), device=self.device)
        if self.q_indptr is not None:
            lines = torch.bucketize(lines, self.q_indptr.long().contiguous(), right=True) - 1
            lines = lines.masked_fill(lines >= len(self.q_indptr) - 1, -1)
        if self.table_rows is not None:
            lines = torch.nn.functional.pad(self.table_rows.long(), (1, 0), value=-1)[lines + 1]
        return lines.masked_fill((lines < 0) | (lines >= len(self.block_table)), -1)

    def lengths(self):
        """Each row's length, clamped."""
        return self.seq_lens.flatten().long().clamp(0, min(self.table_keys, MAX_ROW_KEYS)) * (self.lines() >= 0)

    def slots(self):
        """The slot of each position [rows, longest length], or -1 where the row does not see the key."""
        lengths = self.lengths()
        positions = torch.arange(int(lengths.max()), device=self.device)
        if len(positions) == 0:
            return positions.int().expand(len(lengths), 0)
        pages = self.block_table[self.lines()[:, None], positions // self.page_size].long()
        unseen = (positions >= lengths[:, None]) | (pages < 0) | (pages >= len(self.cache))
        return (pages * self.page_size + positions % self.page_size).masked_fill(unseen, -1).int()

    def rows(self, rows):
        """Some of the rows, as a batch without q_indptr."""
        return self.replace(
            q=self.q.view(torch.uint8)[rows].view(self.q.dtype),
            weights=self.weights[rows],
            seq_lens=self.lengths()[rows].int(),
            q_indptr=None,
            table_rows=self.lines()[rows].int(),
        )

    def with_cache_at(self, offset_bytes, padding_bytes):
        """The same keys in a cache that starts into its allocation and has NaN bytes between its pages."""
        num_pages, stride = len(self.cache), self.page_size * KEY_BYTES + padding_bytes
        pool = torch.full((offset_bytes + num_pages * stride,), 0xFF, dtype=torch.uint8, device=self.device)
        cache = pool.as_strided(self.cache.shape, (stride, KEY_BYTES, KEY_BYTES, 1), offset_bytes)
        return self.replace(cache=cache.copy_(self.cache))


def split_cache(cache):
    num_pages, page_bytes = len(cache), math.prod(cache.shape[1:])
    page_size = page_bytes // KEY_BYTES
    pages = cache.view(torch.uint8).view(num_pages, page_bytes)
    values = pages[:, : page_size * HEAD_DIM].unflatten(1, (page_size, HEAD_DIM))
    return values, pages.view(torch.float32)[:, page_size * HEAD_DIM // 4 :]


def seeded(device, seed=0):
    return torch.Generator(device).manual_seed(seed)


@functools.cache
def normal_vectors(device):
    """E4M3 bytes [16384, 128] of vectors with a standard deviation of 100. Drawing from these is faster than randn."""
    vectors = 100 * torch.randn(1 << 14, HEAD_DIM, device=device, generator=seeded(device, 12345))
    return vectors.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def make_batch(
    device,
    lengths=None,
    *,
    scores=None,
    heads=None,
    page_size=64,
    rows_per_request=None,
    table_width=None,
    shared_pages=None,
    seed=0,
):
    """Builds a batch on shuffled pages. Page 0 belongs to no row and fills the rest of each table line.

    lengths: one for each row. Keys and queries are normal with a variance near 1, and weights have both signs.
    scores: one float32 tensor for each request, which its rows then score exactly: every dot product is 1 and the
        key's scale is the score. Keys past its end score +inf, so that reading one changes the picks. `lengths`
        defaults to the whole of each tensor.
    rows_per_request: makes a q_indptr. Rows that are left over are padding.
    shared_pages: draws every table entry from a cache of this many pages, which keeps long rows cheap.
    """
    generator = seeded(device, seed)
    on_device = {"device": device, "generator": generator}
    heads = heads or (64 if scores is None else 8)
    lengths = [len(row) for row in scores] if lengths is None else list(lengths)
    bounds = [0, *itertools.accumulate([1] * len(lengths) if rows_per_request is None else rows_per_request)]

    if scores is None:
        request_keys = [max(lengths[first:end], default=0) for first, end in itertools.pairwise(bounds)]
    else:
        request_keys = [len(row) for row in scores]
    request_pages = [-(-keys // page_size) for keys in request_keys]
    width = max(request_pages, default=0) if table_width is None else table_width
    if shared_pages:
        num_pages = shared_pages
        table = torch.randint(num_pages, (len(request_pages), width), dtype=torch.int32, **on_device)
    else:
        num_pages = 1 + sum(request_pages)
        page_ids = 1 + torch.randperm(num_pages - 1, dtype=torch.int32, **on_device)
        used = torch.arange(width, device=device) < torch.tensor(request_pages, device=device)[:, None]
        table = torch.zeros(used.shape, dtype=torch.int32, device=device).masked_scatter_(used, page_ids)

    cache = torch.zeros(num_pages, page_size, 1, KEY_BYTES, dtype=torch.uint8, device=device)
    values, scales = split_cache(cache)
    if scores is None:
        vectors = normal_vectors(device)

        def draw(choices, *shape):
            chosen = torch.randint(len(choices), (math.prod(shape),), **on_device)
            return choices.index_select(0, chosen).view(*shape, HEAD_DIM)

        # Independent keys and queries: a key that equals a query would score eleven standard deviations.
        key_vectors, query_vectors = vectors.chunk(2)
        values.copy_(draw(key_vectors, num_pages, page_size))
        scales.copy_((0.75 + 0.5 * torch.rand(num_pages, page_size, **on_device)) / 100)
        q = draw(query_vectors, len(lengths), heads)
        weights = torch.randn(len(lengths), heads, **on_device) / 100
    else:
        values[:, :, 0] = E4M3_ONE
        scales[0] = math.inf
        padded = [torch.nn.functional.pad(row, (0, -len(row) % page_size), value=math.inf) for row in scores]
        scales[page_ids.long()] = torch.cat(padded).view(-1, page_size)
        q = torch.zeros(len(lengths), heads, HEAD_DIM, dtype=torch.uint8, device=device)
        q[:, 0, 0] = E4M3_ONE
        weights = torch.ones(len(lengths), heads, device=device)

    return Batch(
        q=q.view(torch.float8_e4m3fn),
        cache=cache,
        weights=weights,
        seq_lens=torch.tensor(lengths, dtype=torch.int32, device=device),
        block_table=table,
        q_indptr=None if rows_per_request is None else torch.tensor(bounds, dtype=torch.int32, device=device),
    )
