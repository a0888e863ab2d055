"""Large batches, in which neighbouring rows share their gathers or packed tokens are unpacked beforehand."""

import math
import random

import pytest
import torch

import kvsieve
from support.attention_checks import (
    assert_close,
    assert_identical,
    capture,
    check,
    check_with_max_logits,
    exact,
    replay,
    run,
)
from support.attention_inputs import spread
from support.inputs import seeded
from support.routes import kernels
from support.sparse_inputs import (
    EVERY_FORMAT,
    EVERY_LAYOUT,
    FORMATS,
    OPTIONS,
    SPARE_STEP,
    V41_FORMATS,
    make_sparse_batch,
    split,
)

ROWS = 1056  # whole rounds of an H100's SMs, so that no row is split
PACKINGS = pytest.mark.parametrize("format", ["v32", "v4", "v41", "v41_fp4_new"])


def test_the_shapes_reach_both_second_ways():
    assert "union" in kernels("sparse_mla_attention", rows=ROWS, heads=1, k=200)
    assert "unpack" in kernels("sparse_mla_attention", rows=ROWS // 2, heads=33, k=200, packed=True)
    assert "unpack" in kernels("sparse_mla_attention", rows=ROWS // 2, heads=40, k=200, widened=True)


def make_alike(slots, cache, pool, seed=0):
    """Gives each row different slots in any order, out of `pool` that move along with the rows. Other entries stay."""
    (rows, k), device = slots.shape, slots.device
    held = torch.arange(cache.shape[0] * cache.shape[1], device=device)
    held = held[held % SPARE_STEP != 0]
    picks = torch.rand(rows, min(pool, len(held)), generator=seeded(device, seed), device=device).argsort()[:, :k]
    moved = picks + torch.arange(rows, device=device)[:, None]
    slots.copy_(torch.where(slots > 0, held[moved % len(held)], slots))


def alike_batch(device, k=250, rows=ROWS, **keywords):
    batch = make_sparse_batch(device, rows, k, **keywords)
    make_alike(batch.slots, batch.ckv, k * 5 // 4)
    if batch.extra_slots is not None:
        make_alike(batch.extra_slots, batch.extra_ckv, batch.extra_slots.shape[1] + 9, seed=1)
    return batch


def shares(batch):
    """A union's keys are summed in another order than a row's own."""
    return not torch.equal(run(batch)[0].nan_to_num(), run(batch, batch_invariant=True)[0].nan_to_num())


@pytest.mark.gpu
@EVERY_FORMAT
@pytest.mark.parametrize("heads", [1, 8, 12, 16, 20, 32])
def test_alike_rows_with_no_option_and_with_all(backend, format, heads):
    batch = alike_batch(backend.device, format=format, heads=heads)
    check(batch)
    assert shares(batch) or backend.name != "hopper" or format in V41_FORMATS
    check_with_max_logits(alike_batch(backend.device, rows=ROWS + 3, format=format, heads=heads, options=OPTIONS))


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["bf16", "v32", "v4", "v41", "v41_fp4_new"])
def test_a_nan_key_spoils_only_the_rows_that_pick_it(backend, format):
    batch = alike_batch(backend.device, 200, format=format, heads=7)
    batch.slots[5::64, 17] = 0
    batch.slots[[-1, -2], [-1, 0]] = SPARE_STEP
    batch.q_nope[8, 0, 3] = math.nan
    _, lse = check(batch)
    assert lse.isnan().sum() == (len(batch.slots[5::64]) + 2) * 7 + 1


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "f16"])
def test_an_infinite_value_spoils_only_the_rows_that_pick_it(backend, format):
    batch = alike_batch(backend.device, format=format, heads=8)
    token = torch.ones(1, 576, device=backend.device)
    token[0, 300] = -math.inf
    batch.store(token, batch.ints([0]))
    batch.slots[::8, 0] = 0
    others = torch.arange(ROWS, device=backend.device) % 8 != 0
    assert_close([result[others] for result in run(batch)], exact(batch.rows(others)))


@pytest.mark.gpu
@EVERY_LAYOUT
def test_repeated_slots_count_each_time_and_results_repeat(backend, format):
    batch = alike_batch(backend.device, format=format, heads=8, options=("extra",))
    batch.slots[::3, 100:104] = batch.slots[::3, :1]
    batch.slots[1::50] = 7
    batch.extra_slots[::2, 1] = batch.slots[::2, 1].clamp(max=1499)  # the same number in the other cache
    batch.slots[16:40], batch.extra_slots[20:40] = -1, -1
    expected = check(batch)
    for _ in range(5):
        assert_identical(run(batch, workspace=backend.workspace), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "v4"])
def test_a_graph_follows_picks_that_come_to_be_alike_and_cease_to(backend, workspace, format):
    batch = make_sparse_batch(backend.device, ROWS, 250, format=format, heads=16)
    graph, result = capture(batch, workspace=workspace)
    for pool, is_alike in [(4000, False), (260, True), (4000, False), (300, True)]:
        make_alike(batch.slots, batch.ckv, pool, seed=pool)
        assert_close(replay(graph, result), exact(batch), f"{pool=}")
        assert backend.name != "hopper" or shares(batch) == is_alike


@pytest.mark.gpu
@EVERY_LAYOUT
def test_rows_of_very_different_logits_share_a_tile(backend, format):
    batch = alike_batch(backend.device, format=format, heads=8)
    sizes = batch.q_nope.new_tensor([1, 0, 24, 2.0**-10, 3]).repeat(ROWS)[:ROWS, None, None]
    check_with_max_logits(batch.with_queries(lambda q: q * sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_any_large_batch(backend, seed):
    rng = random.Random(seed)
    batch = alike_batch(
        backend.device,
        rng.choice([193, 512, 513, rng.randrange(200, 900), 2048 if seed % 4 == 0 else 300]),
        rng.randrange(1024, 1300),
        format=rng.choice(list(FORMATS)),
        heads=rng.choice([8, 16, rng.randint(1, 32), rng.randint(33, 70)]),
        page_size=rng.choice([1, 3, 64]),
        options=[option for option in OPTIONS if rng.random() < 0.4],
        extra_k=rng.choice([1, 128, 600]),
        holes=rng.choice([0, 0.1, 0.9]),
        seed=seed,
    )
    for convert in (torch.Tensor.long, spread):
        if rng.random() < 0.3:
            batch = batch.with_indices(convert)
    # A small budget cuts the rows into slabs.
    with kvsieve.sm_budget(rng.choice([None, None, 7, 100])):
        check_with_max_logits(batch, workspace=backend.workspace)


def unpacked(batch):
    """The same tokens in caches of bfloat16."""

    def parts(cache, format):
        slots = torch.arange(cache.shape[0] * cache.shape[1], device=cache.device)
        return split(kvsieve.gather_mla_tokens(cache, slots, format=format).unflatten(0, cache.shape[:2]))

    spec = FORMATS[batch.format]
    ckv, kpe = parts(batch.ckv, spec.packing)
    extra_ckv, extra_kpe = parts(batch.extra_ckv, spec.beside or spec.packing)
    return batch.replace(format="bf16", ckv=ckv, kpe=kpe, extra_ckv=extra_ckv, extra_kpe=extra_kpe)


@pytest.mark.gpu
@pytest.mark.sanitizer
@PACKINGS
def test_many_heads_read_tokens_that_were_unpacked_beforehand(backend, format):
    batch = make_sparse_batch(backend.device, ROWS // 2, 200, format=format, heads=40, page_size=3, options=OPTIONS)
    batch.slots[3, 0], batch.slots[4, 0] = 0, batch.num_slots - 1
    got = check_with_max_logits(batch)
    if backend.name == "hopper":
        assert_identical([part.nan_to_num() for part in got], [part.nan_to_num() for part in run(unpacked(batch))])


@pytest.mark.gpu
@PACKINGS
def test_a_graph_follows_picks_that_come_to_be_too_many_to_unpack(backend, workspace, format):
    batch = make_sparse_batch(backend.device, ROWS // 2, 400, format=format, heads=64)
    pages, near = len(batch.ckv), batch.slots.clone()
    cache = kvsieve.new_mla_cache(40 * pages, 16, format=FORMATS[format].packing, device=backend.device)
    batch.ckv = cache.copy_(batch.ckv.repeat(40, 1, 1, 1))
    far = torch.where(near > 0, near + torch.arange(400, device=backend.device) % 40 * pages * 16, near)
    graph, result = capture(batch, workspace=workspace)
    for slots, may_round in [(near, True), (far, False), (near.flip(0), True)]:
        batch.slots.copy_(slots)
        assert_close(replay(graph, result), exact(batch), rounded_at=batch.rounded_at if may_round else None)
