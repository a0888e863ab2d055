"""Each documented limit holds at its edge, and is refused just past it. Edges that other files run are not repeated."""

import math
import mmap
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import attention_inputs
import kvsieve
from attention_checks import assert_close, check, exact, run
from attention_inputs import LATENT, ROPE
from checks import assert_same, check_batch, poisoned, run_topk
from inputs import FP4_KEY_BYTES, HEAD_DIM, MAX_K, MAX_ROW_KEYS, make_batch, seeded
from kvsieve import reference
from kvsieve.compat import flashinfer, sglang
from kvsieve.distributed import merge_candidates
from layer_inputs import LAYERS, SIZES
from prepare_inputs import TOKEN_VALUES, check_step, make_step
from sparse_inputs import make_sparse_batch
from swap_inputs import Twins, make_tiers

MAX_INT = 2**31 - 1
MAX_QUERIES = 1 << 28
MAX_REQUESTS = 1 << 24
MAX_16_BITS = 1 << 16
MAX_BUFFER_SIZE = 1 << 14
FP4_KEY = 0x22  # two values of 1
FP4_ONES = 0x7F7F7F7F  # four scales of 1
MAP_NORESERVE = 0x4000

pytestmark = pytest.mark.slow  # no limit depends on the SIMD level


def ints(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def vast_zeros(backend, *shape, dtype=torch.uint8):
    """On the CPU only the pages that are written take memory. A GPU holds no more than 1 GiB."""
    num_bytes = math.prod(shape) * dtype.itemsize
    if backend.is_gpu and num_bytes < 1100 << 20:
        return backend.uninitialised(math.prod(shape), dtype).zero_().view(shape)
    if backend.is_gpu or sys.platform != "linux":
        pytest.skip("needs memory that is committed only when it is written")
    try:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError as error:
        pytest.skip(f"not enough address space: {error}")
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Calls:
    """Each call on inputs of any size that take no memory. Outputs are left to the call, unless `out_rows` is given."""

    def __init__(self, device, out_rows=None):
        self.device, self.out_rows, self.writable = device, out_rows, []

    def vectors(self, dtype, *shape):
        """One vector of zeros in every place."""
        return torch.zeros(shape[-1] * dtype.itemsize, dtype=torch.uint8, device=self.device).view(dtype).expand(shape)

    def zeros(self, *shape, dtype=torch.int32):
        return torch.zeros(1, dtype=dtype, device=self.device).expand(shape)

    def memory(self, dtype, *shape):
        """Something that a call may write. Lines after the first few are the same memory."""
        tensor = torch.ones(shape if shape[0] < 9 else (1, *shape[1:]), device=self.device).to(dtype)
        self.writable.append(tensor)
        return tensor.expand(shape)

    def out(self, dtype, *shape):
        return None if self.out_rows is None else self.memory(dtype, self.out_rows, *shape)

    def cache(self, pages=1, page_size=1):
        return self.memory(torch.uint8, pages, page_size, 1, 132)

    def paged(self, rows=1, heads=1, dim=HEAD_DIM, columns=1, **cache):
        q, weights = self.vectors(torch.float8_e4m3fn, rows, heads, dim), self.zeros(rows, heads, dtype=torch.float32)
        return q, self.cache(**cache), weights, self.zeros(rows), self.zeros(rows, columns)

    def flat(self, keys=1, **sizes):
        q, _, weights, lengths, _ = self.paged(**sizes)
        values, scales = self.vectors(q.dtype, keys, HEAD_DIM), self.zeros(keys, dtype=torch.float32)
        return q, values, scales, weights, lengths, lengths

    def index_topk(self, k=MAX_K, **sizes):
        kvsieve.index_topk(*self.paged(**sizes), k, out=self.out(torch.int32, k))

    def index_scores(self, **sizes):
        kvsieve.index_scores(*self.paged(**sizes), max_seq_len=1, out=self.out(torch.float32, 1))

    def index_topk_flat(self, k=MAX_K, **sizes):
        kvsieve.index_topk_flat(*self.flat(**sizes), k, out=self.out(torch.int32, k))

    def index_scores_flat(self, **sizes):
        kvsieve.index_scores_flat(*self.flat(**sizes), max_seq_len=1, out=self.out(torch.float32, 1))

    def new_cache(self, pages=1, page_size=1):
        kvsieve.new_cache(pages, page_size, device=self.device)

    def store_keys(self, rows=1, dim=HEAD_DIM, **cache):
        kvsieve.store_keys(self.cache(**cache), self.vectors(torch.float32, rows, dim), self.zeros(rows))

    def gather_keys(self, columns=1, **cache):
        kvsieve.gather_keys(self.cache(**cache), self.zeros(1, columns), self.zeros(2), 1)

    def find_prefix_groups(self, rows=1, columns=1, page_size=1):
        lengths, table = self.zeros(rows), self.zeros(rows, columns)
        kvsieve.find_prefix_groups(lengths, table, page_size, out=self.out(torch.int32, 2))

    def topk(self, rows=1, width=1, k=MAX_K, columns=1, page_size=1):
        scores = self.zeros(rows, width, dtype=torch.float32)
        paging = {"block_table": self.zeros(rows, columns), "page_size": page_size}
        kvsieve.topk(scores, k, self.zeros(rows), **paging, out=self.out(torch.int32, k))

    def minimax_decode_topk(self, heads=1, batch=1, block_size=1, k=MAX_K):
        score = self.vectors(torch.float32, heads, batch, 1)
        kvsieve.minimax_decode_topk(score, self.zeros(batch), block_size, k, self.out(torch.int32, 1, k))

    def minimax_decode_topk_page_table(self, heads=1, batch=1, block_size=1, k=MAX_K):
        score, lengths = self.vectors(torch.float32, heads, batch, 1), self.zeros(batch)
        kvsieve.minimax_decode_topk_page_table(score, lengths, self.zeros(1, 1), lengths, block_size, k, block_size)

    def attention(self, rows=1, heads=1, pages=1, page_size=1):
        shapes = [(*sizes, dim) for sizes in ((rows, heads), (pages, page_size)) for dim in (LATENT, ROPE)]
        return [self.vectors(torch.bfloat16, *shape) for shape in shapes]

    def results(self, dim=LATENT):
        return {"out": self.out(torch.bfloat16, 1, dim), "lse": self.out(torch.float32, 1)}

    def mla_attention(self, requests=1, columns=1, **sizes):
        """With `requests=None` each row is one."""
        count = sizes["rows"] if requests is None else requests
        indices = (requests and self.zeros(requests + 1), None, self.zeros(count, columns))
        kvsieve.mla_attention(*self.attention(**sizes), *indices, 1.0, kv_lens=self.zeros(count), **self.results())

    def sparse_mla_attention(self, rows=1, extra_k=1, **sizes):
        *queries, ckv, kpe = self.attention(rows, **sizes)
        extra = {"extra_ckv": ckv, "extra_kpe": kpe, "extra_slots": self.zeros(rows, extra_k)}
        kvsieve.sparse_mla_attention(*queries, ckv, kpe, self.zeros(rows, 1), 1.0, **extra, **self.results())

    def merge_states(self, rows=1, heads=1, dim=4):
        v, s = self.vectors(torch.bfloat16, rows, 1, heads, dim), self.zeros(rows, 1, heads, dtype=torch.float32)
        kvsieve.merge_states(v, s, **self.results(dim))

    def new_mla_cache(self, pages=1, page_size=1):
        kvsieve.new_mla_cache(pages, page_size, device=self.device)

    def store_mla_tokens(self, rows=1, pages=1):
        tokens = [self.vectors(torch.float32, rows, dim) for dim in (LATENT, ROPE)]
        kvsieve.store_mla_tokens(self.memory(torch.uint8, pages, 1, 1, 656), *tokens, self.zeros(rows))

    def rope_table(self, positions):
        kvsieve.rope_table(positions, device=self.device)

    def rotation(self):
        return kvsieve.Rotation(kvsieve.rope_table(1, device=self.device))

    def prepare_queries(self, rows=1, heads=1):
        q, weights = self.vectors(torch.float32, rows, heads, HEAD_DIM), self.zeros(rows, heads, dtype=torch.float32)
        out = None
        if self.out_rows is not None:
            outputs = self.out(torch.float8_e4m3fn, 1, HEAD_DIM), self.out(torch.float32, 1), self.out(torch.int32)
            out = kvsieve.PreparedQueries(*outputs)
        kvsieve.prepare_queries(q, weights, self.zeros(rows), self.rotation(), out=out)

    def prepare_keys(self, rows=1, tokens=8):
        state = self.vectors(torch.float32, 1, tokens, TOKEN_VALUES)
        compressor = kvsieve.Compressor(self.memory(torch.float32, 4, 256), state.contiguous() if tokens < 9 else state)
        keys, norm = self.vectors(torch.float32, rows, TOKEN_VALUES), kvsieve.Norm(self.vectors(torch.float32, 128))
        arguments = (self.cache(), keys, self.zeros(rows), self.zeros(rows, 1), norm, self.rotation())
        kvsieve.prepare_keys(*arguments, compressor=compressor)

    def swap_in(self, rows=1, k=1, size=MAX_BUFFER_SIZE, width=8):
        caches = [self.memory(torch.bfloat16, 1, 1, width) for _ in range(2)]
        state = self.memory(torch.int32, 1, size), self.memory(torch.int16, 1, size)
        inputs = self.zeros(rows, k), self.zeros(rows), self.zeros(1, 1), self.vectors(torch.int32, 1, size + 1)
        outputs = {"out": self.out(torch.int32, k), "out_sources": self.out(torch.int32, k)}
        kvsieve.swap_in(*caches, *inputs, state, table_rows=self.zeros(rows), **outputs)

    def copy_mla_tokens(self, count=1, width=8):
        caches = [self.memory(torch.bfloat16, 1, 1, width) for _ in range(2)]
        kvsieve.copy_mla_tokens(*caches, self.zeros(count), self.zeros(count))

    def remap_slots(self, count=1, mapped=1):
        kvsieve.remap_slots(self.zeros(count), self.zeros(mapped), out=self.out(torch.int32))

    def merge_candidates(self, ranks=1, rows=1, k=MAX_K, interleave=1):
        candidates = [self.vectors(dtype, ranks, rows, k) for dtype in (torch.int32, torch.float32)]
        others = self.zeros(ranks, rows), self.vectors(torch.int32, rows, k)
        outputs = {"out": self.out(torch.int32, k), "out_positions": self.out(torch.int32, k)}
        merge_candidates(*candidates, *others, 0, interleave=interleave, out_counts=self.out(torch.int32), **outputs)


class Past(NamedTuple):
    call: Callable
    sizes: dict
    message: str  # a part of it, which names the limit

    def __str__(self):
        return "-".join([self.call.__name__, *(f"{name}={size}" for name, size in self.sizes.items())])


def past(calls, message, **sizes):
    return [Past(getattr(Calls, name), sizes, message) for name in calls.split()]


PAGED, FLAT = "index_topk index_scores ", "index_topk_flat index_scores_flat "
CACHED = PAGED + "store_keys gather_keys "
MINIMAX = "minimax_decode_topk minimax_decode_topk_page_table "
ATTENTION = "mla_attention sparse_mla_attention "
PAST_THE_LIMITS = [
    *past(PAGED + FLAT + "store_keys", "128]", dim=127),
    *past(PAGED + FLAT + "store_keys", "128]", dim=129),
    *past(PAGED + FLAT + ATTENTION + "prepare_queries", "1 to 128 heads", heads=0),
    *past(PAGED + FLAT + ATTENTION + "prepare_queries", "1 to 128 heads", heads=129),
    *past(CACHED + "new_cache find_prefix_groups", "a power of two from 1 to 256", page_size=257),
    *past(CACHED + "new_cache find_prefix_groups", "a power of two from 1 to 256", page_size=512),
    *past("index_topk index_topk_flat topk merge_candidates " + MINIMAX, "1 to 8192", k=0),
    *past("index_topk index_topk_flat topk merge_candidates swap_in " + MINIMAX, "1 to 8192", k=MAX_K + 1),
    *past(CACHED + ATTENTION + "store_mla_tokens", f"at most {MAX_INT} slots", pages=MAX_INT + 1),
    *past(CACHED + ATTENTION, f"at most {MAX_INT} slots", pages=1 << 23, page_size=256),
    *past("new_cache new_mla_cache", f"0 to {MAX_INT}", pages=MAX_INT + 1),
    *past(FLAT, f"at most {MAX_INT} keys", keys=MAX_INT + 1),
    *past(PAGED + FLAT + "topk store_keys store_mla_tokens merge_candidates", str(MAX_INT), rows=MAX_INT + 1),
    *past(PAGED + "gather_keys find_prefix_groups topk mla_attention", f"at most {MAX_INT}", columns=MAX_INT + 1),
    *past("find_prefix_groups", f"at most {MAX_INT} requests", rows=MAX_INT + 1),
    *past("topk", f"at most {MAX_INT} columns", width=MAX_INT + 1),
    *past("topk new_mla_cache", f"1 to {MAX_INT}", page_size=MAX_INT + 1),
    *past(MINIMAX, "1 to 65536", block_size=MAX_16_BITS + 1),
    *past(MINIMAX, f"heads * batch of at most {MAX_INT}", heads=2, batch=1 << 30),
    *past(ATTENTION + "merge_states prepare_queries prepare_keys", f"at most {MAX_QUERIES}", rows=MAX_QUERIES + 1),
    *past(ATTENTION + "merge_states prepare_queries", f"at most {MAX_QUERIES}", rows=(1 << 21) + 1, heads=128),
    *past("mla_attention", f"1 to {MAX_REQUESTS + 1} elements", requests=MAX_REQUESTS + 1),
    *past("mla_attention", f"at most {MAX_REQUESTS} rows", rows=MAX_REQUESTS + 1, requests=None),
    *past("sparse_mla_attention", f"at most {MAX_ROW_KEYS} slots in a row", extra_k=MAX_ROW_KEYS + 1),
    *past("merge_states", "4 to 65536", dim=MAX_16_BITS + 4),
    *past("rope_table", f"1 to {1 << 26}", positions=(1 << 26) + 1),
    *past("prepare_keys", "a power of two from 8 to 65536", tokens=4),
    *past("prepare_keys", "a power of two from 8 to 65536", tokens=2 * MAX_16_BITS),
    *past("swap_in", "at most 65536 rows", rows=MAX_16_BITS + 1),
    *past("swap_in", "no more picks in a row than the 7 entries", k=8, size=7),
    *past("swap_in", "a buffer size of 1 to 16384", size=0),
    *past("swap_in copy_mla_tokens", "n is 1 to 65536", width=MAX_16_BITS + 1),
    *past("copy_mla_tokens remap_slots", f"at most {MAX_INT} elements", count=MAX_INT + 1),
    *past("remap_slots", f"at most {MAX_INT} slots", mapped=MAX_INT + 1),
    *past("merge_candidates", "1 to 64", ranks=0),
    *past("merge_candidates", f"1 to {MAX_ROW_KEYS}", interleave=MAX_ROW_KEYS + 1),
]


def assert_refused(calls, case):
    __tracebackhide__ = True
    with pytest.raises(ValueError, match=f"^{case.call.__name__}: .*{re.escape(case.message)}"):
        case.call(calls, **case.sizes)
    assert all((tensor.float() == 1).all() for tensor in calls.writable), "a call that was refused wrote"


@pytest.mark.parametrize("case", PAST_THE_LIMITS, ids=str)
def test_a_size_past_its_limit_is_refused_and_nothing_is_written(backend, case):
    assert_refused(Calls(backend.device, out_rows=1), case)


def test_a_size_past_its_limit_is_refused_before_results_are_allocated_for_it(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def small_empty(like, *shape, **keywords):
        size = math.prod(new_empty(like, *shape, **keywords, device="meta").shape)
        assert size < 1 << 24, f"{case}: allocates {size} elements"
        return new_empty(like, *shape, **keywords)

    monkeypatch.setattr(torch.Tensor, "new_empty", small_empty)
    for case in PAST_THE_LIMITS:
        assert_refused(Calls(torch.device("cpu")), case)


def test_the_limits_ask_nothing_of_a_size_that_a_tracer_does_not_know():
    scores = torch.arange(12.0).view(3, 4)
    torch._dynamo.decorators.mark_unbacked(scores, 0)
    traced = torch.compile(lambda scores: kvsieve.topk(scores, 1), fullgraph=True, backend="eager")
    assert traced(scores).tolist() == [[3]] * 3


# A batch at these limits has gigabytes of results, so the test is that all but its output passes the checks.
@pytest.mark.parametrize(
    "case",
    [
        *past(PAGED + FLAT + "find_prefix_groups topk merge_candidates", "out has shape", rows=MAX_INT),
        *past("minimax_decode_topk", "out has shape", batch=MAX_INT),
        *past("remap_slots", "out has shape", count=MAX_INT),
        *past(ATTENTION + "merge_states", "out has shape", rows=MAX_QUERIES),
        *past(ATTENTION + "merge_states", "out has shape", rows=1 << 21, heads=128),
        *past("mla_attention", "out has shape", rows=MAX_REQUESTS, requests=None),
        *past("prepare_queries", "out.q has shape", rows=1 << 21, heads=128),
    ],
    ids=str,
)
def test_the_largest_batch_is_not_refused_for_its_size(backend, case):
    assert_refused(Calls(backend.device, out_rows=1), case)


def test_flat_keys_with_the_most_heads_and_the_largest_k(backend):
    check_batch(backend, make_batch(backend.device, [MAX_K + 1, MAX_K], heads=128).flat(), MAX_K)


def fp4_query(device):
    """One head, which scores a key of `FP4_KEY` 128 times that key's scale and a key of zeros 0."""
    values = torch.full((1, 1, HEAD_DIM // 2), FP4_KEY, dtype=torch.uint8, device=device)
    return (values, ints(device, [[FP4_ONES]])), torch.ones(1, 1, device=device)


@pytest.mark.parametrize(("start", "length"), [(1, MAX_ROW_KEYS + 1), (MAX_INT - 100, 100)], ids=["row", "array"])
def test_the_last_flat_key_counts_and_the_next_does_not(backend, start, length):
    device, count, seen = backend.device, start + length, min(length, MAX_ROW_KEYS)
    keys, scales = vast_zeros(backend, count, HEAD_DIM // 2), ints(device, [FP4_ONES]).expand(count)
    keys[start + seen - 1 :] = FP4_KEY
    q, weights = fp4_query(device)
    bounds = ints(device, [start]), ints(device, [count + 1], torch.int64)
    picks = kvsieve.index_topk_flat(q, keys, scales, weights, *bounds, 2, offsets=bounds[0])
    assert picks.tolist() == [[start, start + seen - 1]]


@pytest.mark.parametrize("page_size", [1, 256])
def test_the_last_slot_of_the_largest_cache(backend, page_size):
    device, pages = backend.device, MAX_INT // page_size
    cache, last = vast_zeros(backend, pages, page_size, 1, FP4_KEY_BYTES), pages * page_size - 1
    kvsieve.store_keys(cache, torch.ones(2, HEAD_DIM, device=device), ints(device, [last, last + 1]))
    q, weights = fp4_query(device)
    table, lengths = ints(device, [[pages, pages - 1]]), ints(device, [2 * page_size])
    assert kvsieve.index_topk(q, cache, weights, lengths, table, 1).tolist() == [[last]]
    keys, scales = kvsieve.gather_keys(cache, table, ints(device, [0, 2 * page_size]), 2 * page_size)
    scores = kvsieve.index_scores_flat(q, keys, scales, weights, lengths - 1, lengths, max_seq_len=1)
    assert scores.tolist() == [[HEAD_DIM]]


def test_the_widest_table(backend):
    batch = make_batch(backend.device, [300, 64], heads=8, page_size=256)
    narrow, wide = (batch.replace(block_table=batch.block_table[:, :1].expand(2, width)) for width in (2, MAX_INT))
    assert_same(run_topk(wide, 100).slots, run_topk(narrow, 100).slots, "index_topk")

    scores, table = torch.arange(5.0, device=backend.device)[None], batch.ints([[7]]).expand(1, MAX_INT)
    picks = kvsieve.topk(scores, 2, block_table=table, page_size=2, table_starts=batch.ints([MAX_INT - 2]))
    assert picks.tolist() == [[14, 15]]


def test_the_largest_page_and_slot_of_topk(backend):
    scores, table = torch.arange(5.0, device=backend.device).expand(2, 5), ints(backend.device, [[0], [1]])
    assert kvsieve.topk(scores, 2, block_table=table, page_size=MAX_INT).tolist() == [[3, 4], [MAX_INT, -1]]


def test_the_last_column_of_the_widest_scores(backend):
    scores = vast_zeros(backend, 1, MAX_INT, dtype=torch.bfloat16)
    scores[0, -1] = 1
    starts, lengths = ints(backend.device, [MAX_INT - 9000]), ints(backend.device, [MAX_INT])
    assert kvsieve.topk(scores, 2, lengths, starts=starts).tolist() == [[0, 8999]]


def test_the_largest_minimax_block_and_k(backend):
    """The longest length, 2^31 - 1 keys, is 32,768 such blocks."""
    device = backend.device
    score = torch.randn(2, 2, 32_769, device=device, generator=seeded(device))
    score[:, :, -2:] = 9
    lengths = ints(device, [MAX_INT, MAX_K * MAX_16_BITS + 1])
    blocks = kvsieve.minimax_decode_topk(score, lengths, MAX_16_BITS, MAX_K)
    expected = reference.minimax_decode_topk(score, lengths, MAX_16_BITS, MAX_K)
    assert_same(blocks.flatten(0, 1), expected.flatten(0, 1), "blocks")

    tokens = ints(device, [[5 * MAX_16_BITS]]).expand(1, MAX_INT)
    paging = (tokens, ints(device, [0, 0]), MAX_16_BITS, MAX_K, MAX_16_BITS)
    table, counts = kvsieve.minimax_decode_topk_page_table(score, lengths, *paging)
    assert_same(table, ints(device, [[10], [11]] * 2).expand(4, MAX_K), "page_table")
    assert counts[:2].tolist() == [MAX_K * MAX_16_BITS - 1] * 2


def test_the_last_minimax_block_counts_and_the_next_does_not(backend):
    score = torch.zeros(1, 1, MAX_ROW_KEYS + 1, dtype=torch.bfloat16, device=backend.device)
    score[0, 0, -2:] = 1
    blocks = kvsieve.minimax_decode_topk(score, ints(backend.device, [MAX_INT]), 2, 2)
    assert blocks.tolist() == [[[0, MAX_ROW_KEYS - 1]]]


def test_the_drop_in_calls_take_the_largest_k_and_no_more(backend):
    scores = torch.arange(MAX_K + 1.0, device=backend.device)[None]
    lengths = ints(backend.device, [MAX_K + 1])
    for pick in (lambda k: flashinfer.top_k(scores, k)[1], lambda k: sglang.fast_topk_v2(scores, lengths, k)):
        assert pick(MAX_K).tolist() == [list(range(1, MAX_K + 1))]
        with pytest.raises(ValueError, match="k is 8193, expected 1 to 8192"):
            pick(MAX_K + 1)


@pytest.mark.gpu
def test_a_workspace_for_every_call_is_at_most_240_mib(backend):
    assert backend.workspace.nbytes <= 240 << 20


def test_attention_sees_the_last_key_of_the_longest_request_and_not_the_next(backend):
    """The pages before it are outside the cache, so their keys are unseen."""
    two_pages = attention_inputs.make_batch(backend.device, [(2, 128)], heads=2, page_size=64, form="table")
    table = two_pages.kv_indices.new_full((1, MAX_ROW_KEYS // 64 + 1), -1)
    table[:, -2:] = two_pages.kv_indices[:, :2]
    got = run(two_pages.replace(kv_indices=table, kv_lens=two_pages.ints([MAX_ROW_KEYS + 1])))
    assert_close(got, exact(two_pages.replace(kv_lens=two_pages.ints([64]))))


def test_attention_serves_the_last_of_the_most_requests(backend):
    batch = attention_inputs.make_batch(backend.device, [(2, 70)], heads=2, form="table")
    q_indptr = batch.q_indptr.new_zeros(MAX_REQUESTS + 1)
    q_indptr[-1] = 2
    lines = {"kv_indices": batch.kv_indices.expand(MAX_REQUESTS, -1), "kv_lens": batch.kv_lens.expand(MAX_REQUESTS)}
    assert_close(run(batch.replace(q_indptr=q_indptr, **lines)), exact(batch))


def test_attention_reads_the_end_of_the_longest_list_and_line_of_page_ids(backend):
    batch = attention_inputs.make_batch(backend.device, [(1, 48)], heads=2)
    page = batch.kv_indices[:1]
    expected = exact(batch.replace(kv_indices=page.expand(3)))
    listed = batch.replace(kv_indices=page.expand(MAX_INT), kv_indptr=batch.ints([MAX_INT - 3, MAX_INT]))
    assert_close(run(listed), expected, "a list")
    assert_close(run(batch.replace(kv_indices=page.expand(1, MAX_INT), kv_indptr=None)), expected, "a table")


@pytest.mark.parametrize("page_size", [1, MAX_INT])
def test_attention_sees_the_last_slot_of_the_largest_cache_and_not_the_next(backend, page_size):
    """Every slot holds the same key, so the lse counts those that are seen."""
    dense = attention_inputs.make_batch(backend.device, [(1, 1)], heads=2, page_size=1, form="table")
    expected, pages = exact(dense), MAX_INT // page_size
    ckv, kpe = (part.expand(pages, page_size, -1) for part in dense.key(0, 0))
    table, lengths = dense.ints([[pages - 1, pages]]), dense.ints([2 if page_size == 1 else 1])
    assert_close(run(dense.replace(ckv=ckv, kpe=kpe, kv_indices=table, kv_lens=lengths)), expected, "dense")
    slots = dense.ints([[MAX_INT, MAX_INT - 1]])
    got = kvsieve.sparse_mla_attention(dense.q_nope, dense.q_pe, ckv, kpe, slots, dense.sm_scale)
    assert_close(got, expected, "sparse")


def test_the_longest_list_of_extra_slots(backend):
    batch = make_sparse_batch(backend.device, 1, 9, format="bf16", heads=2, options=("extra",), extra_k=64)
    slots = batch.extra_slots.new_full((1, MAX_ROW_KEYS), -1)
    slots[0, 2**18 - 1 :: 2**18] = batch.extra_slots[0]
    assert_close(run(batch.replace(extra_slots=slots)), check(batch))


@pytest.mark.parametrize(("states", "dim"), [(MAX_16_BITS, 4), (2, MAX_16_BITS)])
def test_the_most_states_and_the_widest_are_merged(backend, states, dim):
    generator = seeded(backend.device)
    v = torch.randn(2, states, 2, dim, generator=generator, device=backend.device).add(1).half()
    s = torch.randn(2, states, 2, generator=generator, device=backend.device)
    s[:, -1] += math.log2(states)  # the last state weighs about as much as all the others
    assert_close(kvsieve.merge_states(v, s), reference.merge_states(v, s))


@pytest.mark.parametrize("heads", [1, 128])
def test_the_fewest_and_the_most_heads_are_prepared(backend, heads):
    check_step(make_step(backend.device, [(5, 3)], heads=heads))


def test_the_largest_state_of_the_compressor(backend):
    step = make_step(backend.device, [(0, 9)], compressed=True, state_tokens=MAX_16_BITS, page_size=256)
    table = kvsieve.rope_table(MAX_16_BITS + 8, device=backend.device)
    step = step.replace(positions=step.positions + MAX_16_BITS - 2, rotation=kvsieve.Rotation(table))
    assert check_step(step.replace(block_table=step.block_table.expand(1, 65))) == 2


def test_preparation_takes_strides_just_below_2_gib(backend):
    step = make_step(backend.device, [(5, 2)])
    memory = backend.uninitialised((1 << 30) + HEAD_DIM, step.keys.dtype)
    with pytest.raises(ValueError, match="keys has a stride of 1073741824 in dimension 0, expected less than 2 GiB"):
        step.replace(keys=memory.as_strided(step.keys.shape, (1 << 30, 1))).run()
    assert check_step(step.replace(keys=memory.as_strided(step.keys.shape, ((1 << 30) - 1, 1)).copy_(step.keys))) == 2


@pytest.mark.parametrize("model", LAYERS)
def test_a_layer_takes_the_most_heads_and_the_largest_k(model):
    layer = LAYERS[model]({**SIZES, "index_n_heads": 128, "index_topk": MAX_K})
    assert (layer.num_heads, layer.k) == (128, MAX_K)
    with pytest.raises(ValueError, match="index_topk is 8193, expected 1 to 8192"):
        LAYERS[model]({**SIZES, "index_topk": MAX_K + 1})


def test_a_layer_makes_no_state_that_is_too_large_to_use():
    layer = LAYERS["v4"](SIZES)
    assert layer.new_state(0, max_rejected=MAX_16_BITS - 7).shape[1] == MAX_16_BITS
    with pytest.raises(ValueError, match="new_state: max_rejected is 65530, expected at most 65529"):
        layer.new_state(0, max_rejected=MAX_16_BITS - 6)


def test_the_most_rows_are_swapped_in(backend):
    """Each request has 3 tokens and one entry, and picks its first token."""
    device, rows = backend.device, MAX_16_BITS
    host_cache = torch.randn(rows, 2, 8, device=device, generator=seeded(device)).bfloat16()
    cache, state = torch.zeros_like(host_cache), kvsieve.new_swap_state(rows, 1, device=device)
    buffer_slots = torch.arange(2 * rows, dtype=torch.int32, device=device).view(rows, 2)
    host_table = torch.arange(rows, device=device).flip(0)[:, None]
    positions, lengths = (ints(device, [[value]]).expand(rows, 1) for value in (0, 3))
    out = poisoned(device, rows, 1, dtype=torch.int32)
    kvsieve.swap_in(cache, host_cache, positions, lengths, host_table, buffer_slots, state, out=out)
    assert_same(out, buffer_slots[:, :1], "slots")
    assert_same(cache[:, 0], host_cache[:, 0].flip(0), "cache")


def test_the_smallest_buffer_in_the_longest_request(backend):
    """A longer length is clamped, so the newest token is the last that the limit allows."""
    tiers = make_tiers(size=1, context=4096, page_sizes=(4, 4096))
    tiers.host_table = tiers.host_table.expand(1, 4097)
    twins = Twins(backend, tiers)
    entry, newest = tiers.buffer_slots[0].tolist()
    for back, slot in [(2, entry), (1, newest), (0, -1)]:
        assert twins.step([[MAX_ROW_KEYS - back]], [MAX_ROW_KEYS + 1])[0].tolist() == [[slot]]


def test_the_widest_token_is_copied(backend):
    source = torch.randn(2, 1, MAX_16_BITS, device=backend.device, generator=seeded(backend.device)).half()
    cache = torch.zeros_like(source)
    kvsieve.copy_mla_tokens(cache, source, ints(backend.device, [0, 1]), ints(backend.device, [1, 0]))
    assert_same(cache[:, 0], source[:, 0].flip(0), "cache")


def test_the_last_slot_of_the_largest_mapping(backend):
    slots, mapping = ints(backend.device, [MAX_INT - 1, MAX_INT]), ints(backend.device, [MAX_INT - 1]).expand(MAX_INT)
    assert kvsieve.remap_slots(slots, mapping).tolist() == [MAX_INT - 1, -1]


@pytest.mark.parametrize("interleave", [None, MAX_ROW_KEYS])
def test_the_most_ranks_with_the_largest_k_and_interleave(backend, interleave):
    """Every rank holds its 2^24 keys in one stretch. A longer length is clamped."""
    device, shape = backend.device, (64, 1, MAX_K)
    positions = torch.arange(MAX_ROW_KEYS - MAX_K, MAX_ROW_KEYS, dtype=torch.int32, device=device).expand(shape)
    scores = torch.randn(shape, device=device, generator=seeded(device))
    lengths = ints(device, [[MAX_ROW_KEYS + (interleave is None)]]).expand(64, 1)
    out = poisoned(device, 1, MAX_K, dtype=torch.int32)
    merge_candidates(positions, scores, lengths, positions[0], 63, interleave=interleave, out_positions=out)
    best = reference.topk(scores.view(1, -1), MAX_K)
    assert_same(out, (best // MAX_K + 1) * MAX_ROW_KEYS - MAX_K + best % MAX_K, "positions")
