"""Keys of bfloat16 or float8 without scales keep the contract in every call."""

import math
import random

import pytest
import torch

import kvsieve
from support.candidates import check_among, check_choice, draw_candidates
from support.checks import (
    assert_same,
    assert_same_bits,
    assert_same_picks,
    assert_unwritten,
    check_batch,
    check_prefill,
    check_scores,
    expected_picks,
    poisoned,
    run_scores,
    run_topk,
)
from support.inputs import causal, log_uniform, seeds
from support.unscaled import EVERY_KIND, KINDS, make_unscaled


@pytest.mark.simd
@pytest.mark.sanitizer
@EVERY_KIND
def test_decode_prefill_and_flat_keys_agree_with_the_reference_and_each_other(backend, dtype, dim):
    batch = make_unscaled(backend.device, causal(20, 1030), [0], [1], causal(3, 65), dtype=dtype, dim=dim)
    check_prefill(backend, batch, 64)


@pytest.mark.parametrize("seed", seeds(8, 16))
def test_drawn_batches(backend, seed):
    rng = random.Random(seed)
    dtype, dim = KINDS[seed % 4]
    requests = [causal(rng.choice([1, 3, 20]), 20 + log_uniform(rng, 5000)) for _ in range(rng.randint(1, 3))]
    shape = {"heads": rng.choice([1, 4, 9, 128]), "page_size": rng.choice([1, 16, 256]), "whole": rng.random() < 0.5}
    batch = make_unscaled(backend.device, *requests, dtype=dtype, dim=dim, seed=seed, **shape)
    check_prefill(backend, batch, log_uniform(rng, 3000))


@pytest.mark.simd
@EVERY_KIND
def test_values_that_are_not_finite_and_bad_pages(backend, dtype, dim):
    batch = make_unscaled(backend.device, [300], [200], [100], dtype=dtype, dim=dim)
    bad = torch.tensor([math.nan, math.inf, -math.inf] if dtype == torch.bfloat16 else [math.nan] * 3).to(dtype)
    page, last_page = batch.block_table[0, [0, 4]].tolist()
    for key, value in enumerate(bad):
        batch.cache[page, key, dim - 1 - key] = value
    batch.cache[last_page, 44:] = bad[0]  # past the row's end
    batch.q[2, 3, 5] = bad[1]
    batch.block_table[1, 1] = -1
    assert check_scores(backend, batch).isnan().sum(dim=1).tolist() == [3, 0, 100]
    check_batch(backend, batch, 50)


@EVERY_KIND
def test_views_of_larger_tensors(backend, dtype, dim):
    batch = make_unscaled(backend.device, causal(5, 300), dtype=dtype, dim=dim)
    pool = torch.zeros(len(batch.cache), 2, 64, 1, dim, device=backend.device).to(dtype)
    queries = torch.zeros(4, 5, 2 * dim, device=backend.device).to(dtype)
    cache, q = pool[:, 1].copy_(batch.cache[:, :, None]), queries.transpose(0, 1)[:, :, dim:].copy_(batch.q)
    assert_same_bits(run_scores(batch.replace(cache=cache, q=q)), run_scores(batch), batch)


def test_candidates_kept_keys_and_pools(backend):
    batch = make_unscaled(backend.device, causal(7, 2000), [900], dim=256)
    check_among(backend, batch, 64, draw_candidates(batch, 30))
    check_choice(backend, batch, 64, 20)

    picks = run_topk(batch, 64, keep=(64, 0))
    assert_same_bits(picks.scores, run_scores(batch, 64), batch)
    unweighted = batch.replace(weights=None)
    tokens = unweighted.replace(seq_lens=4 * batch.seq_lens).call(kvsieve.index_topk_pooled, 64, 4)
    assert torch.equal(tokens[:, :256:4], 4 * expected_picks(unweighted, 64).positions)


@pytest.mark.gpu
@pytest.mark.sanitizer
@EVERY_KIND
@pytest.mark.parametrize(("heads", "page_size"), [(4, 16), (3, 1)])
def test_many_rows_of_few_heads_pick_as_in_decode(backend, dtype, dim, heads, page_size):
    """Pooled and flat calls take a kernel of their own. The wide table makes several slabs of the rows."""
    requests = [causal(70, 100), [0], causal(3, 700), [50], causal(150, 1500)]
    batch = make_unscaled(backend.device, *requests, dtype=dtype, dim=dim, heads=heads, page_size=page_size)
    bad = torch.tensor(-math.inf if dtype == torch.bfloat16 else math.nan).to(backend.device, dtype)
    batch.cache.view(-1, dim)[5::41, 3] = bad
    offsets = batch.ints(range(len(batch.q)), torch.int64)
    expected = expected_picks(batch.in_form("decode"), 64).positions
    flat = batch.flat().call(kvsieve.index_topk, 64, offsets=offsets)
    assert_same(flat, (expected + offsets[:, None]).masked_fill(expected < 0, -1).int(), "flat picks", batch)

    batch.block_table[:, 1] = -1
    expected = expected_picks(batch.in_form("decode"), 64).positions
    for form in (batch, batch.widened(2**19), batch.in_form("decode")):
        pooled = form.replace(seq_lens=2 * batch.seq_lens)
        tokens = pooled.call(kvsieve.index_topk_pooled, 64, 2, workspace=backend.workspace)
        assert_same(tokens[:, :128:2], (2 * expected).clamp(min=-1), "tokens", batch)


@pytest.mark.gpu
def test_long_rows_that_are_cut_streamed_or_share_a_prefix(backend):
    batch = make_unscaled(backend.device, causal(1000, 66_500))
    decode = batch.rows(slice(0, None, 37))
    expected = check_batch(backend, decode.rows(slice(3)), 2048)
    assert_same_picks(run_topk(batch, 2048).rows(slice(0, 3 * 37, 37)), expected)
    groups = kvsieve.find_prefix_groups(decode.seq_lens, decode.block_table, table_rows=decode.table_rows)
    assert_same_picks(run_topk(decode, 2048, prefix_groups=groups), expected_picks(decode, 2048))


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda q: q.to(torch.float8_e4m3fn), TypeError, "q has dtype float8_e4m3fn, expected bfloat16"),
        ("q", lambda q: q.repeat(1, 1, 2), ValueError, r"q has shape \[1, 4, 256\], expected \[rows, heads, 128\]"),
        ("cache", torch.Tensor.half, TypeError, "cache has dtype float16, expected"),
        ("cache", lambda cache: cache[:, :, :64], ValueError, "cache has shape .* 128 or 256"),
        ("cache", lambda cache: cache[:, :48], ValueError, "cache has shape .* a power of two"),
        ("cache", lambda cache: cache[:, ::2], ValueError, "cache has strides"),
        ("layout", lambda _: "preshuffled", ValueError, "layout is preshuffled, expected plain"),
    ],
)
def test_what_is_refused(backend, name, spoil, error, message):
    batch = make_unscaled(backend.device, [300])
    out = poisoned(backend.device, 1, 10, dtype=torch.int32)
    with pytest.raises(error, match=f"^index_topk: {message}"):
        batch.replace(**{name: spoil(getattr(batch, name))}).call(kvsieve.index_topk, 10, out=out)
    assert_unwritten(out, "out")
