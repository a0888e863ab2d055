"""Both calls give the reference's results, and the reference gives PyTorch's."""

import math
import random

import pytest
import torch

from support.attention_checks import (
    assert_close,
    assert_empty,
    assert_identical,
    check,
    check_thread_counts,
    exact,
    run,
)
from support.gqa_inputs import DTYPES, EVERY_KERNEL, make_block_batch, make_slot_batch

RAGGED = [(1, 700), (3, 129), (0, 40), (2, 1), (5, 260)]


def test_the_reference_is_pytorchs_attention_under_a_mask():
    batch = make_block_batch("cpu", [(7, 70)], 1, 16, page_size=4, dtypes="bf16_fp8", key_heads=3, heads_per_key=2)
    batch.blocks = torch.cat([batch.blocks, torch.arange(3).expand(7, 3)[:, :, None]], dim=2)
    keys, values = (cache.double()[batch.block_table[0]].flatten(0, 1)[:70] for cache in (batch.keys, batch.values))
    positions = torch.arange(70)
    seen = (positions // 16 == batch.blocks[..., None]).any(dim=2) & (positions < batch.seq_lens[:, None, None])
    tensors = batch.q.double(), keys * batch.k_scale[:, None], values * batch.v_scale, seen.repeat_interleave(2, 1)
    wanted = torch.nn.functional.scaled_dot_product_attention(*(t.transpose(0, 1) for t in tensors), enable_gqa=True)
    torch.testing.assert_close(exact(batch)[0], wanted.transpose(0, 1))


@pytest.mark.simd
@pytest.mark.sanitizer
@EVERY_KERNEL
def test_slots_and_blocks_whole_and_in_pieces(backend, dtypes, dim):
    shape = {"dtypes": dtypes, "dim": dim}
    for batch in (
        make_slot_batch(backend.device, 3, 515, key_heads=2, heads_per_key=12, **shape),
        make_slot_batch(backend.device, 4, 70, shared=False, counts=True, key_heads=3, heads_per_key=1, **shape),
        make_block_batch(backend.device, RAGGED, 4, key_heads=2, heads_per_key=16, **shape),
    ):
        check(batch)
        check(batch, batch_invariant=True, natural_lse=True)


@pytest.mark.parametrize(("key_heads", "heads_per_key"), [(1, 1), (1, 8), (4, 9), (8, 16), (3, 17), (1, 128), (128, 1)])
def test_any_number_of_heads(backend, key_heads, heads_per_key):
    check(make_slot_batch(backend.device, 2, 200, shared=False, key_heads=key_heads, heads_per_key=heads_per_key))


def test_k_on_either_side_of_every_tile(backend):
    widest = make_slot_batch(backend.device, 2, 2051, holes=0)
    for k in (0, 1, *(tile + step for tile in (16, 48, 64, 128, 192, 384) for step in (-1, 0, 1)), 2051):
        check(widest.replace(slots=widest.slots[:, :k]), k)


@pytest.mark.parametrize(("block_size", "page_size"), [(1, 1), (4, 64), (24, 16), (128, 1), (128, 128), (1000, 512)])
def test_blocks_and_pages_of_any_size(backend, block_size, page_size):
    check(make_block_batch(backend.device, RAGGED, 5, block_size, page_size=page_size))
    check(make_block_batch(backend.device, [(1, 300), (1, 0), (1, 128)], 3, block_size, page_size=page_size))


def test_what_lies_outside_a_row_the_table_or_the_cache_is_unseen(backend):
    batch = make_block_batch(backend.device, RAGGED, 6, 32)
    batch.blocks, batch.block_table = batch.blocks.long(), batch.block_table.long()
    batch.blocks[:, 0, :2] = batch.ints([2**32, 23], torch.int64)
    batch.blocks[:, 1, :2] = batch.ints([-2, 2**31 - 1], torch.int64)
    batch.block_table[0, ::3], batch.block_table[4, 1::4] = 2**32 + 1, -1
    batch.table_rows = batch.ints([0, 7, 2, 3, 4])
    batch.q_indptr[-1] -= 1
    result = check(batch)
    for rows in (slice(1, 5), slice(-1, None)):
        assert_empty(result, rows)


def test_rows_and_caches_with_nothing(backend):
    batch = make_slot_batch(backend.device, 3, 300)
    batch.slots[0], batch.slots[1, :299] = -1, -1
    assert_empty(check(batch), 0)
    assert_empty(check(batch.replace(keys=batch.keys[:0], values=batch.values[:0])))
    assert check(batch.replace(q=batch.q[:0], slots=batch.slots[:0]))[0].shape == (0, 12, 128)


@pytest.mark.parametrize("dtypes", DTYPES)
def test_a_nan_spoils_only_the_queries_that_meet_it(backend, dtypes):
    batch = make_slot_batch(backend.device, 4, 300, dtypes=dtypes, shared=False)
    batch.slots[1, 1, 250] = 0
    batch.q[2, 3, 77] = math.nan
    _, lse = check(batch)
    assert lse.isnan().nonzero().tolist() == [*([1, head] for head in range(6, 12)), [2, 3]]


@pytest.mark.parametrize("dtypes", ["bf16", "bf16_fp8"])
def test_large_logits_and_queries_of_any_size(backend, dtypes):
    batch = make_slot_batch(backend.device, 2, 600, dtypes=dtypes)
    check(batch.replace(sm_scale=8.0), "logits of several hundred")
    for size in (2.0**-40, 2.0**40):
        check(batch.replace(q=batch.q * size, sm_scale=batch.sm_scale / size), size)


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", ["f16", "bf16_fp8"])
def test_a_long_tail_of_weak_keys_behind_a_strong_one(backend, dtypes):
    batch = make_slot_batch(backend.device, 1, 300_000, dtypes=dtypes, key_heads=1, heads_per_key=1, holes=0)
    batch.slots[:] = 2
    batch.slots[0, :64:16] = 1
    batch.q[0, 0] = batch.keys[0, 1, 0].float() * 1.2
    for is_whole in (False, True):
        check(batch, batch_invariant=is_whole)


@pytest.mark.gpu
@EVERY_KERNEL
def test_more_items_than_blocks(backend, dtypes, dim):
    check(make_block_batch(backend.device, [(300, 1000), (290, 290)], 3, 64, dtypes=dtypes, dim=dim))


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize(("dtypes", "heads_per_key"), [*zip(DTYPES, (16, 8, 5, 4), strict=True)])
def test_a_prompt_whose_rows_share_their_blocks(backend, dtypes, heads_per_key):
    requests = [(150, 3000), (0, 40), (1, 700), (140, 140), (3, 129)]
    batch = make_block_batch(backend.device, requests, 5, dtypes=dtypes, heads_per_key=heads_per_key)
    assert_identical(check(batch), run(batch, workspace=backend.workspace))


@pytest.mark.gpu
def test_a_prompt_in_several_slabs(backend):
    check(make_block_batch(backend.device, [(700, 900), (500, 500)], 33, key_heads=1, heads_per_key=16))


@pytest.mark.gpu
def test_a_prompt_with_more_blocks_than_are_sorted_at_once(backend):
    check(make_block_batch(backend.device, [(256, 600_000)], 3, page_size=64, key_heads=1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", ["bf16", "f16_fp8"])
def test_a_prompts_rows_meet_only_what_they_see(backend, dtypes):
    batch = make_block_batch(backend.device, [(200, 400), (100, 300), (20, 20)], 4, dtypes=dtypes)
    batch.values[batch.block_table[0, 20], 3, 0] = math.nan
    batch.keys[batch.block_table[0, 20], 3, 0] = math.nan
    batch.blocks[:, 1, 0], batch.blocks[7] = 2**31 - 1, -1
    batch.block_table[1, 1::4] = -1
    batch.table_rows = batch.ints([0, 1, 7])
    batch.q_indptr[0] = 2
    result = check(batch)
    for rows in (slice(2), 7, slice(300, None)):
        assert_empty(result, rows)


@pytest.mark.gpu
def test_a_prompts_values_and_scales_may_have_any_size(backend):
    batch = make_block_batch(backend.device, [(260, 700)], 3)
    for size in (2.0**-40, 2.0**40):
        check(batch.replace(values=batch.values * size), size)
    check(batch.replace(sm_scale=8.0), "logits of several hundred")
    batch = make_block_batch(backend.device, [(260, 700)], 3, dtypes="bf16_fp8")
    check(batch.replace(k_scale=batch.k_scale * batch.ints([0, -1])), "scales that are not positive")


def test_a_rows_bits_do_not_depend_on_its_batch_if_asked(backend):
    batch = make_slot_batch(backend.device, 9, 700, dtypes="bf16_fp8")
    whole = run(batch, batch_invariant=True)
    alone = run(batch.replace(q=batch.q[4:5], slots=batch.slots[4:5]), batch_invariant=True)
    assert_identical(alone, [result[4:5] for result in whole])


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    check_thread_counts(make_slot_batch("cpu", 2, 1500), (1, 3))


@pytest.mark.parametrize("seed", range(12))
def test_any_batch(backend, seed):
    rng = random.Random(seed)
    shape = {
        "dtypes": rng.choice(list(DTYPES)),
        "dim": rng.choice([128, 256]),
        "key_heads": rng.randint(1, 4),
        "heads_per_key": rng.randint(1, 18),
        "page_size": rng.choice([1, 16, 64]),
        "seed": seed,
    }
    most = 40 if backend.is_gpu else 4
    requests = [(rng.randint(1, 3), rng.randint(3, 900)) for _ in range(rng.randint(1, most))]
    blocks = make_block_batch(backend.device, requests, rng.randint(1, 9), rng.choice([7, 64, 128]), **shape)
    slots = make_slot_batch(backend.device, len(requests), rng.randint(1, 900), counts=seed % 2 == 0, **shape)
    for batch in (blocks, slots):
        assert_close(run(batch, workspace=backend.workspace), exact(batch), batch)
