"""Seeded random batches that mix the features which other files test one at a time."""

import itertools
import random

import pytest
import torch

from support.checks import assert_same_picks, check_picks, check_scores, run_topk
from support.inputs import HEAD_COUNTS, MAX_K, PAGE_SIZES, log_uniform, make_batch, seeds
from support.patterns import PATTERNS, pattern_scores

pytestmark = pytest.mark.simd


@pytest.mark.parametrize("seed", seeds(25, 60))
def test_any_shape(backend, seed):
    rng = random.Random(seed)
    k = log_uniform(rng, MAX_K)
    rows_per_request = rng.choices([1] if rng.random() < 0.5 else range(4), k=log_uniform(rng, 8))
    num_rows = sum(rows_per_request) + (0 if set(rows_per_request) == {1} else rng.randint(1, 2))
    batch = make_batch(
        backend.device,
        [rng.choice([0, k, k + 1, log_uniform(rng, 6000), rng.randrange(6000)]) for _ in range(num_rows)],
        heads=rng.choice([*HEAD_COUNTS, rng.randint(1, 128)]),
        page_size=rng.choice(PAGE_SIZES),
        rows_per_request=None if set(rows_per_request) == {1} else rows_per_request,
        seed=seed,
    )
    if rng.random() < 0.3:
        batch.block_table.masked_fill_(batch.block_table % 7 == 3, rng.choice([-1, len(batch.cache)]))
    if rng.random() < 0.3:
        batch = batch.replace(table_rows=batch.ints(rng.sample(range(len(rows_per_request)), len(rows_per_request))))
    if rng.random() < 0.3:
        batch = batch.replace(block_table=batch.block_table.long(), seq_lens=batch.seq_lens.long())
    if rng.random() < 0.3:
        batch = batch.with_cache_at(4 * rng.randrange(8), 4 * rng.randrange(8))
    check_scores(backend, batch)
    check_picks(backend, batch, k, max_seq_len=rng.choice([None, log_uniform(rng, 1 << 20)]))


@pytest.mark.parametrize("seed", seeds(15, 100))
def test_any_mix_of_patterns(backend, seed):
    """Each row is a few patterns end to end, so what a kernel learns from one stretch misleads it in the next."""
    rng = random.Random(seed)
    k = rng.choice([2048, log_uniform(rng, MAX_K), rng.randint(1, MAX_K)])
    longest = 300_000 if backend.is_gpu else 20_000
    recipes = [
        [
            (rng.choice(list(PATTERNS)), rng.choice([log_uniform(rng, longest), rng.randint(1, longest)]))
            for _ in range(parts)
        ]
        for parts in rng.choices([1, 2, 3], k=log_uniform(rng, 16))
    ]
    rows = [torch.cat([pattern_scores(name, backend.device, n, k, seed) for name, n in recipe]) for recipe in recipes]
    batch = make_batch(backend.device, scores=rows, page_size=rng.choice([16, 64, 64, 256]), seed=seed)
    check_picks(backend, batch, k, what=f"rows {recipes}:")


def test_a_larger_k_keeps_every_pick(backend):
    batch = make_batch(backend.device, [20_000], heads=8, shared_pages=50)
    picks = [run_topk(batch, k).positions for k in (1, 100, 2048, 5000, MAX_K)]
    for fewer, more in itertools.pairwise(picks):
        assert torch.isin(fewer, more).all(), f"k={more.shape[1]} lost picks of k={fewer.shape[1]}"


def test_doubling_the_weights_doubles_the_scores_and_keeps_the_picks(backend):
    batch = make_batch(backend.device, [5000, 100, 2500])
    picks = run_topk(batch, 512)
    doubled = run_topk(batch.replace(weights=2 * batch.weights), 512)
    assert_same_picks(doubled, picks._replace(scores=2 * picks.scores), batch)
