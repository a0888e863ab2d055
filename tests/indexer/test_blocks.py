"""`index_topk_blocks` picks each head's blocks by their highest dot product."""

import math
import random

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import assert_same, assert_unwritten, poisoned
from support.inputs import causal, log_uniform, seeds
from support.unscaled import EVERY_KIND, KINDS, make_unscaled


def run(batch, k, size, function=kvsieve.index_topk_blocks, **keywords):
    paging = {"q_indptr": batch.q_indptr, "table_rows": batch.table_rows}
    return function(batch.q, batch.cache, batch.seq_lens, batch.block_table, k, size, **paging, **keywords)


def check(backend, batch, k, size, **keywords):
    """For whole numbers, whose products are exact."""
    __tracebackhide__ = True
    expected = run(batch, k, size, reference.index_topk_blocks, **keywords)
    for workspace in (None, backend.workspace):
        out = poisoned(batch.device, *expected.shape, dtype=torch.int32)
        assert_same(run(batch, k, size, out=out, workspace=workspace, **keywords), expected, "blocks", batch)
    return expected


def with_scores(device, scores):
    """One row, whose first head scores its keys so, and whose second head the other way round."""
    batch = make_unscaled(device, [len(scores)], heads=2)
    batch.q.zero_()[0, :, 0] = torch.tensor([1.0, -1.0])
    batch.cache.zero_().view(-1, 128)[batch.slots()[0].long(), 0] = scores.to(device, torch.bfloat16)
    return batch


@pytest.mark.parametrize("function", [kvsieve.index_topk_blocks, reference.index_topk_blocks], ids=["call", "oracle"])
def test_a_small_example(backend, function):
    batch = with_scores(backend.device, torch.tensor([-3.0, -1, -2, -1, -9, -5]).repeat_interleave(32)[:-31])
    assert run(batch, 3, 32, function).tolist() == [[[1, 3, 5], [0, 4, 5]]]
    assert run(batch, 3, 32, function, keep=(0, 0)).tolist() == [[[1, 2, 3], [0, 4, 5]]]
    assert run(batch, 3, 32, function, keep=(2, 0)).tolist() == [[[0, 1, 3], [0, 1, 4]]]
    assert run(batch, 1, 64, function, keep=(0, 0)).tolist() == [[[0], [2]]]
    assert run(batch, 4, 64, function).tolist() == [[[0, 1, 2, -1]] * 2]


@pytest.mark.parametrize("function", [kvsieve.index_topk_blocks, reference.index_topk_blocks], ids=["call", "oracle"])
def test_a_maximum_leaves_out_what_is_not_finite(backend, function):
    scores = torch.full((160,), math.nan)
    scores[[0, 33, 70]] = torch.tensor([math.inf, -2.0, -math.inf])
    batch = with_scores(backend.device, scores)
    assert run(batch, 4, 32, function).tolist() == [[[1, 4, -1, -1]] * 2]
    assert run(batch, 5, 32, function).tolist() == [[[0, 1, 2, 3, 4]] * 2]


@pytest.mark.sanitizer
@EVERY_KIND
def test_rows_around_a_block_and_around_k(backend, dtype, dim):
    requests = [[0], [1], [128], causal(4, 514), causal(21, 1290), [3000]]
    batch = make_unscaled(backend.device, *requests, dtype=dtype, dim=dim, whole=True)
    assert_same(run(batch.in_form("decode"), 4, 128), check(backend, batch, 4, 128), "blocks", batch)


@pytest.mark.parametrize("seed", seeds(8, 24))
def test_drawn_batches(backend, seed):
    rng = random.Random(seed)
    dtype, dim = KINDS[seed % 4]
    requests = [causal(rng.choice([1, 4, 17, 70]), 70 + log_uniform(rng, 3000)) for _ in range(rng.randint(1, 3))]
    shape = {"heads": rng.choice([1, 2, 3, 4, 16]), "page_size": rng.choice([1, 16, 128, 256])}
    batch = make_unscaled(backend.device, *requests, dtype=dtype, dim=dim, seed=seed, whole=True, **shape)
    k = log_uniform(rng, 40)
    last = rng.randint(0, min(k, 3))
    check(backend, batch, k, rng.choice([32, 64, 128, 512]), keep=(rng.randint(0, (k - last) // 2), last))


@EVERY_KIND
def test_a_row_gets_the_same_blocks_in_any_batch(backend, dtype, dim):
    size = 128 if dim == 128 else 32
    batch = make_unscaled(backend.device, causal(40, 2000), dtype=dtype, dim=dim)
    picks = run(batch, 8, size)
    assert_same(run(batch.in_form("decode"), 8, size), picks, "blocks", batch)
    assert (picks == run(batch, 8, size, reference.index_topk_blocks)).float().mean() > 0.99


def test_bad_pages_lengths_and_lines(backend):
    batch = make_unscaled(backend.device, [900], [900, 900], [900], [900], whole=True)
    batch.block_table[0, 1:9] = batch.ints([-1, 2**30] * 4)
    batch = batch.with_lengths([900, -5, 2**31 - 1, 900, 900])
    batch = batch.replace(q_indptr=batch.ints([0, 1, 3, 4, 4]), table_rows=batch.ints([0, 1, 7, 3]))
    picks = check(backend, batch, 6, 64)
    assert not ((picks[0] > 0) & (picks[0] < 9)).any()
    assert (picks[[1, 3, 4]] == -1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("heads", "page_size"), [(1, 1), (3, 16), (4, 64), (16, 256)])
def test_blocks_of_128_with_bad_pages_and_keys(backend, dtype, heads, page_size):
    """The hopper back end has a kernel for these, which shares out groups of each size in another way."""
    requests = [causal(rows, 900 + 61 * i) for i, rows in enumerate([1, 5, 17, 33, 600 // heads])]
    batch = make_unscaled(backend.device, *requests, dtype=dtype, heads=heads, page_size=page_size, whole=True)
    batch.block_table[:, 300 // page_size] = -1
    bad = torch.tensor([math.nan, math.inf if dtype == torch.bfloat16 else math.nan]).to(backend.device, dtype)
    batch.cache.view(-1, 128)[5::97, 3] = bad[0]
    batch.cache.view(-1, 128)[7::89, 70] = bad[1]
    expected = check(backend, batch, 3, 128, keep=(0, 0))
    with kvsieve.sm_budget(2):
        assert_same(run(batch, 3, 128, keep=(0, 0)), expected, "blocks", batch)


@pytest.mark.parametrize("k", [2, 16, 32, 33])
@pytest.mark.parametrize("kind", ["equal", "rising", "every_32nd", "drawn"])
def test_a_row_of_many_blocks(backend, k, kind):
    """Up to 32 blocks are picked by one warp, whose lanes take them in turn."""
    blocks = torch.arange(700.0)
    scores = {"equal": 0 * blocks, "rising": blocks, "every_32nd": blocks * (blocks % 32 < 3), "drawn": blocks**2 % 211}
    check(backend, with_scores(backend.device, scores[kind].repeat_interleave(32)), k, 32)


def test_heads_may_be_the_outer_dimension_of_out(backend):
    batch = make_unscaled(backend.device, causal(5, 700), whole=True)
    memory = poisoned(backend.device, 4, 6, 4, dtype=torch.int32)
    run(batch, 3, 64, out=memory[:, :5, :3].transpose(0, 1))
    assert_same(memory[:, :5, :3].transpose(0, 1), check(backend, batch, 3, 64), "blocks", batch)
    assert_unwritten(memory[:, 5], "the row after out")
    assert_unwritten(memory[:, :, 3], "the gap after out")


def test_a_table_so_wide_that_the_rows_take_several_slabs(backend):
    batch = make_unscaled(backend.device, causal(9, 500), causal(8, 300), heads=16, page_size=256, whole=True)
    assert_same(run(batch.widened(2**24), 5, 32), check(backend, batch, 5, 32), "blocks", batch)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 4])
def test_a_long_prefill_among_many_requests(backend, heads):
    requests = [causal(600, 9000), *([40 + 7 * i] for i in range(100)), [140_000]]
    check(backend, make_unscaled(backend.device, *requests, heads=heads, page_size=128, whole=True), 16, 128)


@pytest.mark.parametrize(
    ("heads", "keywords", "message"),
    [
        (4, {"block_size": 16}, "block_size is 16, expected a power of two from 32 to 65536"),
        (4, {"block_size": 96}, "block_size is 96, expected a power of two"),
        (4, {"keep": (2, 2)}, r"keep is \(2, 2\), expected counts of 0 or more whose sum is at most k, 3"),
        (4, {"k": 2}, r"out has shape \[1, 4, 3\], expected \[1, 4, 2\]"),
        (17, {}, r"q has shape \[1, 17, 128\], expected 1 to 16 heads"),
    ],
)
def test_what_is_refused(backend, heads, keywords, message):
    batch, out = (
        make_unscaled(backend.device, [100], heads=heads),
        poisoned(backend.device, 1, heads, 3, dtype=torch.int32),
    )
    tensors = (batch.q, batch.cache, batch.seq_lens, batch.block_table)
    with pytest.raises(ValueError, match=f"^index_topk_blocks: {message}"):
        kvsieve.index_topk_blocks(*tensors, **{"k": 3, "block_size": 32, "out": out} | keywords)
    assert_unwritten(out, "out")
