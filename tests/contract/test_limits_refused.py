"""A size just past a documented limit is refused before anything is allocated or written, and one at it is not."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import kvsieve
from kvsieve.distributed import merge_candidates
from support.attention_inputs import LATENT, ROPE
from support.inputs import HEAD_DIM, MAX_16_BITS, MAX_INT, MAX_K, MAX_QUERIES, MAX_REQUESTS, MAX_ROW_KEYS
from support.prepare_inputs import TOKEN_VALUES

MAX_BUFFER_SIZE = 1 << 14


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

    def gather_mla_tokens(self, rows=1, pages=1):
        cache = self.vectors(torch.uint8, pages, 1, 656)
        kvsieve.gather_mla_tokens(cache, self.zeros(rows), out=self.out(torch.bfloat16, LATENT + ROPE))

    def prepare_mla(self, rows=1, heads=1, pages=1):
        q_pe, ckv = self.vectors(torch.float32, rows, heads, ROPE), self.vectors(torch.float32, rows, LATENT)
        cache, indices = self.memory(torch.bfloat16, pages, 1, LATENT), self.zeros(rows)
        keywords = {"interleaved": True, "slots": indices, "out": self.out(torch.float32, 1, ROPE)}
        kvsieve.prepare_mla(q_pe, cache, ckv, None, indices, None, None, self.rotation().table, **keywords)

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
    *past("prepare_mla", "1 to 128 heads", heads=0),
    *past("prepare_mla", f"at most {MAX_QUERIES}", rows=(1 << 21) + 1, heads=128),
    *past("prepare_mla gather_mla_tokens", f"at most {MAX_INT} slots", pages=MAX_INT + 1),
    *past("gather_mla_tokens", f"at most {MAX_INT} slots", rows=MAX_INT + 1),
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
