"""Seeded random batches that mix the features of attention which other files test one at a time."""

import random

import pytest
import torch

from support.attention_checks import assert_identical, check, run
from support.attention_inputs import DTYPES, make_batch
from support.inputs import log_uniform, seeds

pytestmark = pytest.mark.simd


@pytest.mark.parametrize("seed", seeds(25, 150))
def test_any_batch(backend, seed):
    rng = random.Random(seed)
    heads = rng.choice([1, 16, 16, 128, rng.randint(1, 128)])
    longest, most_queries, most_requests = (30_000, 2000, 70) if backend.is_gpu else (1000, 100, 8)
    requests = []
    for _ in range(log_uniform(rng, most_requests)):
        rows = rng.choice([0, 1, 1, 1, rng.randint(2, 4), log_uniform(rng, most_queries // heads + 1)])
        requests.append((rows, rng.choice([0, rows, log_uniform(rng, longest), rng.randrange(longest // 4)])))
    requests.insert(rng.randint(0, len(requests)), (rng.randint(1, 2), rng.randint(1, longest)))
    batch = make_batch(
        backend.device,
        requests,
        heads=heads,
        dtype=rng.choice(DTYPES),
        page_size=rng.choice([1, 1, 3, 16, 64, 64, 100, 256]),
        causal=rng.random() < 0.7,
        form=rng.choice(["list", "table"]),
        padding=(rng.choice([0, 0, 1, 9]), rng.choice([0, 0, 1, 9])),
        seed=seed,
    ).replace(sm_scale=rng.choice([0.01, 0.07, 0.135, 0.4]))
    if rng.random() < 0.3:
        batch.kv_indices.masked_fill_(batch.kv_indices % 7 == 3, rng.choice([-1, len(batch.ckv)]))
    if rng.random() < 0.3 and batch.kv_indptr is None:
        lines = batch.ints(rng.sample(range(len(requests)), len(requests)))
        batch = batch.replace(kv_indices=batch.kv_indices[lines.argsort()], table_rows=lines)
    if rng.random() < 0.3:
        batch = batch.with_indices(torch.Tensor.long)
    if rng.random() < 0.3:
        batch = batch.replace(ckv=batch.ckv.contiguous(), kpe=batch.kpe.contiguous())
    keywords = {"batch_invariant": rng.random() < 0.25, "natural_lse": rng.random() < 0.25}
    got = check(batch, **keywords)
    assert_identical(run(batch, **keywords, workspace=backend.workspace), got, "a second call")


def test_doubling_the_queries_is_doubling_sm_scale(backend):
    batch = make_batch(backend.device, [(1, 2000), (9, 100)])
    doubled = batch.replace(q_nope=2 * batch.q_nope, q_pe=2 * batch.q_pe)
    assert_identical(run(doubled), check(batch.replace(sm_scale=2 * batch.sm_scale)))
