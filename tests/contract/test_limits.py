"""Each documented limit holds at its edge. Edges that other files run are not repeated."""

import math
import mmap
import sys

import pytest
import torch

import kvsieve
from kvsieve import reference
from kvsieve.bench.prepare.history import fill_state
from kvsieve.compat import flashinfer, sglang
from kvsieve.distributed import merge_candidates
from support import attention_inputs
from support.attention_checks import assert_close, check, exact, run
from support.checks import assert_same, check_batch, poisoned, run_topk
from support.given_scores import ints
from support.inputs import (
    FP4_KEY_BYTES,
    HEAD_DIM,
    MAX_16_BITS,
    MAX_INT,
    MAX_K,
    MAX_REQUESTS,
    MAX_ROW_KEYS,
    make_batch,
    seeded,
)
from support.layer_inputs import LAYERS, SIZES
from support.prepare_inputs import check_step, make_step
from support.sparse_inputs import make_sparse_batch
from support.swap_inputs import Twins, make_tiers

FP4_KEY = 0x22  # two values of 1
FP4_ONES = 0x7F7F7F7F  # four scales of 1
MAP_NORESERVE = 0x4000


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
    fill_state(step.compressor.state, [MAX_16_BITS - 2], step.rotation)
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
