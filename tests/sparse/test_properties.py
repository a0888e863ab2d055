"""Seeded random batches that mix the features of sparse attention, and contract point 4 for it."""

import random

import pytest
import torch

from support.attention_checks import assert_identical, check, check_thread_counts, check_with_max_logits, run
from support.attention_inputs import spread
from support.inputs import log_uniform, seeds
from support.sparse_inputs import EVERY_LAYOUT, FORMATS, OPTIONS, make_sparse_batch

pytestmark = pytest.mark.simd


@pytest.mark.parametrize("seed", seeds(12, 150))
def test_any_batch(backend, seed):
    rng = random.Random(seed)
    most_rows, most_k, most_slots = (1500, 5000, 300_000) if backend.is_gpu else (6, 900, 900)
    rows = log_uniform(rng, most_rows)
    k = min(rng.choice([2048, log_uniform(rng, most_k), rng.randrange(most_k)]), most_slots // rows)
    batch = make_sparse_batch(
        backend.device,
        rows,
        k,
        format=rng.choice(list(FORMATS)),
        heads=rng.choice([1, 16, 16, 64, 128, rng.randint(1, 128)]),
        page_size=rng.choice([1, 2, 3, 64, 64, 100]),
        options=[option for option in OPTIONS if rng.random() < 0.4],
        extra_k=rng.choice([0, 1, 128, rng.randrange(200)]),
        holes=rng.choice([0, 0, 0.1, 0.9]),
        seed=seed,
    )
    batch.sm_scale = rng.choice([0.01, 0.07, 0.135] if batch.has_rounded_keys else [0.01, 0.07, 0.135, 0.4])
    if rng.random() < 0.3:
        begin = rng.randint(0, k)
        batch.slots[::2, begin : rng.randint(begin, 2 * k)] = rng.choice([-1, batch.num_slots])
    for convert in (torch.Tensor.long, spread):
        if rng.random() < 0.3:
            batch = batch.with_indices(convert)
    keywords = {"batch_invariant": rng.random() < 0.25, "natural_lse": rng.random() < 0.25}
    if rng.random() < 0.3:
        check_with_max_logits(batch, **keywords)
    else:
        assert_identical(run(batch, **keywords, workspace=backend.workspace), check(batch, **keywords), "twice")


@pytest.mark.parametrize("heads", [16, pytest.param(128, marks=pytest.mark.gpu)])
def test_results_repeat_bit_for_bit(backend, heads):
    for rows, k in [(1, 2048), (40, 2048), (700, 200)] if backend.is_gpu else [(1, 900)]:
        batch = make_sparse_batch(backend.device, rows, k, format="v32", heads=heads, options=OPTIONS)
        expected = check(batch)
        for turn in range(10 if backend.is_gpu else 2):
            assert_identical(run(batch, workspace=backend.workspace if turn % 2 else None), expected, f"turn {turn}")


def test_cpu_results_depend_on_neither_the_threads_nor_the_floating_point_mode():
    batch = make_sparse_batch("cpu", 2, 2000, format="v4", heads=20, options=OPTIONS).replace(sm_scale=1.0)
    check_thread_counts(batch, (1, 2, 7))


@EVERY_LAYOUT
@pytest.mark.parametrize("heads", [5, *(pytest.param(heads, marks=pytest.mark.gpu) for heads in (64, 100))])
def test_a_batch_invariant_row_is_the_same_alone_and_in_any_batch(backend, format, heads):
    k = 2048 if backend.is_gpu else 400
    batch = make_sparse_batch(backend.device, 3, k, format=format, heads=heads, options=OPTIONS)
    out, lse = check(batch, batch_invariant=True)
    for num_rows in (1, 2, 50, 1100) if backend.is_gpu else (1, 4):
        rows = 2 * torch.arange(num_rows, device=backend.device) % 3
        assert_identical(run(batch.rows(rows), batch_invariant=True), (out[rows], lse[rows]), f"{num_rows} rows")
