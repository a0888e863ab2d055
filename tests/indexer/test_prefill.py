"""Rows that share a request, paged or flat, score and pick exactly as they do alone.

A GPU scores up to 12 neighbouring rows of a request against the same tiles of 64 keys, a few thousand keys at a time,
with a running threshold for each row, and cuts long groups between blocks. The sizes here straddle each of those.
A small batch runs as decode, so check_picks also runs it on a table wide enough for groups.
"""

import itertools
import random

import pytest
import torch

import kvsieve
from support.checks import (
    assert_same,
    assert_same_picks,
    check_forms,
    check_picks,
    check_prefill,
    expected_picks,
    poisoned_picks,
    run_scores,
    run_topk,
    scratch_of_at_most,
)
from support.inputs import FORMATS, INDEX_DTYPES, MAX_K, PAGE_SIZES, causal, make_batch, make_prefill
from support.patterns import PATTERNS, pattern_scores

pytestmark = pytest.mark.simd

KS = (1, 7, 512, 2048, MAX_K)
HEADS = (8, 24, 32, 64, 96, 128)
TUNED_FORMATS = pytest.mark.parametrize("format", ["fp8", "fp4"])
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def on_pattern(backend, pattern, lengths, k):
    """One request. Weights of +-1, 2 and 4 give neighbouring rows other thresholds, and every fifth the other order."""
    scores = [pattern_scores(pattern, backend.device, max(lengths), k)]
    batch = make_prefill(backend.device, lengths, scores=scores)
    rows = torch.arange(len(lengths), device=backend.device)
    batch.weights[:, 0] = (1 << rows % 3) * torch.where(rows % 5 == 4, -1, 1)
    return batch


@TUNED_FORMATS
@pytest.mark.parametrize("heads", HEADS)
def test_requests_of_1_to_13_rows(backend, heads, format):
    requests = [causal(rows, 100 + 23 * rows) for rows in (*range(1, 14), 6, 1)]
    check_prefill(backend, make_prefill(backend.device, *requests, heads=heads, format=format), 100)


@slow
@pytest.mark.parametrize("rows", range(2, 14))
def test_one_request_alone(backend, rows):
    check_prefill(backend, make_prefill(backend.device, causal(rows, 5000 + rows), heads=64 if rows % 2 else 32), 2048)


@gpu
@TUNED_FORMATS
@pytest.mark.parametrize("heads", [32, 64, 128])
@pytest.mark.parametrize("rows", [2, 3, 4, 8])
def test_speculative_decode_of_many_long_requests(backend, rows, heads, format):
    requests = [causal(rows, length) for length in random.Random(rows).sample(range(33_000), 40)]
    check_forms(backend, make_prefill(backend.device, *requests, heads=heads, format=format, shared_pages=4096), 2048)


@TUNED_FORMATS
@pytest.mark.parametrize("page_size", [1, 2, 4, 8, *PAGE_SIZES[1:]])
def test_every_page_size(backend, page_size, format):
    requests = [causal(7, 1030), [300], causal(3, 257)]
    check_prefill(backend, make_prefill(backend.device, *requests, heads=24, page_size=page_size, format=format), 256)


@slow
@pytest.mark.parametrize("heads", HEADS)
def test_a_whole_prompt_of_hundreds_of_rows(backend, heads):
    check_prefill(backend, make_prefill(backend.device, causal(401, 401), heads=heads), 128)


@slow
@pytest.mark.parametrize("k", KS)
def test_a_chunk_whose_rows_cross_k(backend, k):
    picks = check_forms(backend, make_prefill(backend.device, causal(75, k + 40), heads=8), k)
    assert (picks.slots >= 0).sum(dim=1).tolist() == [min(length, k) for length in causal(75, k + 40)]


@gpu
@TUNED_FORMATS
@pytest.mark.parametrize("k", KS)
@pytest.mark.parametrize("heads", HEADS)
def test_a_chunk_of_hundreds_of_rows_on_long_keys(backend, heads, k, format):
    check_forms(backend, make_prefill(backend.device, causal(301, 20_011), heads=heads, format=format), k)


@slow
@pytest.mark.parametrize("k", KS)
@pytest.mark.parametrize("order", ["mixed", "falling", "rising"])
def test_rows_of_one_request_with_very_different_lengths(backend, order, k):
    lengths = [0, 20_000, k, 1, k + 1, 0, 0, k - 1, 9000, 64, 2 * k + 3, 0, 13_001, 65, k, 4097, 3, 0, 0, 0, 0, 0, 0, 0]
    lengths = lengths if order == "mixed" else sorted(lengths, reverse=order == "falling")
    check_forms(backend, make_prefill(backend.device, lengths, heads=8), k)


@slow
@pytest.mark.parametrize("long_row", range(7))
def test_one_long_row_at_each_place_in_its_group(backend, long_row):
    lengths = [30_000 if row == long_row else (0, 40, 600)[row % 3] for row in range(7)]
    check_forms(backend, make_prefill(backend.device, lengths, heads=8), 512)


@slow
@pytest.mark.parametrize("k", [7, 2048])
@pytest.mark.parametrize("pattern", ["normal", "rising"])
def test_groups_that_end_around_every_tile_and_chunk_size(backend, pattern, k):
    sizes = [1 << shift for shift in range(6, 15)] + [192, 3072, 6144, 12_288]
    lengths = [size + step for size in sizes for step in range(-2, 4)]
    check_forms(backend, on_pattern(backend, pattern, lengths, k), k)


@slow
@TUNED_FORMATS
def test_decode_speculative_and_prefill_rows_in_one_batch(backend, format):
    rng = random.Random(1)
    longest = 40_000 if backend.is_gpu else 2000
    counts = [1] * 20 + [2, 3, 4, 8] * 2 + [0] * 5 + [37, 150]
    rng.shuffle(counts)
    requests = [causal(count, rng.randrange(longest)) for count in counts]
    check_forms(backend, make_prefill(backend.device, *requests, format=format, heads=32, shared_pages=2000), 512)


@pytest.mark.parametrize(
    "counts",
    [
        [0, 0, 7, 0, 0, 0, 2, 0],
        [0] * 5 + [9],
        [9] + [0] * 5,
        [0] * 100 + [9] + [0] * 100,
        [2] + [0] * 6,
        [0, 0],
        [1] * 9,
    ],
    ids=["between", "before", "after", "more_requests_than_rows", "mostly_padding", "only_padding", "one_row_each"],
)
def test_requests_without_rows_and_padding_rows(backend, counts):
    lengths = [*causal(9, 700), 500, 0, 700]
    batch = make_batch(backend.device, lengths, heads=8, rows_per_request=counts, table_width=11, shared_pages=40)
    picks = check_prefill(backend, batch, 100)
    assert (picks.slots[:, 0] >= 0).tolist() == [row < sum(counts) for row in range(12)]


def test_padding_rows_before_the_first_request(backend):
    batch = make_prefill(backend.device, causal(10, 700), causal(10, 300), heads=8)
    picks = check_prefill(backend, batch.replace(q_indptr=batch.ints([7, 10, 18])), 100)
    assert (picks.slots[:, 0] >= 0).tolist() == [7 <= row < 18 for row in range(20)]


def test_requests_that_share_a_line_of_the_table(backend):
    batch = make_prefill(backend.device, causal(4, 900), causal(7, 333), [850], causal(5, 40), heads=8, shared_pages=30)
    check_prefill(backend, batch.replace(table_rows=batch.ints([2, 2, 0, 2])), 100)


@slow
@pytest.mark.parametrize("counts", [[4097], [4090, 1, 13, 4200], [7] * 700, [2] * 4500], ids=lambda counts: len(counts))
def test_thousands_of_rows(backend, counts):
    rng = random.Random(len(counts))
    requests = [[rng.randrange(150) for _ in range(count)] for count in counts]
    check_forms(backend, make_prefill(backend.device, *requests, heads=8, shared_pages=100), 32)


@gpu
@pytest.mark.parametrize(("format", "k"), [("fp8", 512), ("fp8", 2048), ("fp4", 2048)])
def test_a_prompt_of_thousands_of_rows(backend, format, k):
    check_forms(backend, make_prefill(backend.device, causal(4500, 5000), format=format), k)


@slow
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (3, 150_000, 2048),
        *[pytest.param(rows, 1 << 20, k, marks=gpu) for rows, k in [(2, 1), (6, 512), (7, 2048), (13, MAX_K)]],
    ],
)
@TUNED_FORMATS
def test_few_rows_on_very_long_keys(backend, rows, n, k, format):
    heads = 64 if backend.is_gpu else 8
    check_forms(backend, make_prefill(backend.device, causal(rows, n), heads=heads, format=format), k)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        pytest.param(7, 9000, 512, marks=slow),
        pytest.param(5, 200_000, 2048, marks=gpu),  # one group, cut between all the blocks
        pytest.param(50, 60_000, MAX_K, marks=gpu),
        pytest.param(900, 14_000, 2048, marks=gpu),  # more groups than blocks
    ],
)
def test_hard_rows(backend, rows, n, k, pattern):
    batch = on_pattern(backend, pattern, causal(rows, n), k)
    check_forms(backend, batch, k, flat=rows < 10)


@gpu
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("rows", "n", "k", "sms"), [(1701, 36_000, 2048, 1000), (605, 140_001, 300, 7)])
def test_hard_rows_whose_scores_are_too_many_to_store(backend, rows, n, k, sms, pattern):
    batch = on_pattern(backend, pattern, causal(rows, n), k)
    with kvsieve.sm_budget(sms):
        check_picks(backend, batch, k)


@slow
@pytest.mark.parametrize("k", KS)
def test_every_hard_pattern_in_one_batch(backend, k):
    """A block meets one pattern after another, so no threshold may outlive its row."""
    n, rows = (30_000, 8) if backend.is_gpu else (k + 1500, 2)
    scores = [pattern_scores(name, backend.device, n, k, seed) for seed, name in enumerate(PATTERNS)]
    batch = make_prefill(backend.device, *[causal(rows, n)] * len(scores), scores=scores)
    check_forms(backend, batch, k, what=f"{rows} rows for each of PATTERNS:")


@pytest.mark.parametrize("form", ["prefill", "flat"])
def test_a_row_never_sees_the_keys_of_a_longer_row_beside_it(backend, form):
    """Each key outscores all before it, and past the shortest row's end they are NaN and +inf in turn."""
    scores = torch.arange(1000.0, device=backend.device)
    scores[900::2], scores[901::2] = torch.nan, torch.inf
    batch = make_prefill(backend.device, [900, 1000, 901, 902, 2, 130], scores=[scores]).in_form(form)
    picks = check_picks(backend, batch, 2)
    assert picks.positions.tolist() == [[898, 899], [901, 903], [898, 899], [899, 901], [0, 1], [128, 129]]


@TUNED_FORMATS
@pytest.mark.parametrize("heads", [24, 64, 96])
def test_a_nan_query_or_weight_spoils_no_other_row_of_its_group(backend, heads, format):
    batch = make_prefill(backend.device, [300] * 8, heads=heads, format=format)
    if batch.is_fp4:
        batch.q_scales[1, 0] = batch.q_scales[6, -1] = -1
    else:
        batch.q.view(torch.uint8)[1, 0, 3] = batch.q.view(torch.uint8)[6, -1, -1] = 0x7F
    batch.weights[4, -1] = torch.nan
    picks = check_prefill(backend, batch, 100)
    assert (picks.slots[:, 0] < 0).nonzero().flatten().tolist() == [1, 4, 6]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("page_size", [16, 64, 256])
@pytest.mark.parametrize("byte", [0xFF, 0x7E, 0x80])
def test_bytes_and_table_entries_past_the_longest_row_are_ignored(backend, byte, page_size, format):
    requests = [causal(8, 1001), [65, 3], [0, 0]]
    batch = make_prefill(backend.device, *requests, heads=8, page_size=page_size, format=format, table_width=70)
    scores, picks = run_scores(batch, 1100), expected_picks(batch, 200)
    seen = torch.isin(torch.arange(batch.key_scales.numel(), device=backend.device), batch.slots())
    mask = batch.replace(cache=torch.zeros_like(batch.cache), layout="plain")
    mask.key_values.masked_fill_(~seen.view(-1, page_size, 1), 1)
    mask.key_scales.view(torch.int32).masked_fill_(~seen.view(-1, page_size), 0x01010101)
    batch.cache.masked_fill_((mask if batch.layout == "plain" else mask.preshuffled()).cache != 0, byte)
    batch.block_table.masked_fill_(batch.block_table == 0, 2**31 - 1 if byte == 0xFF else -1)
    assert_same(run_scores(batch, 1100), scores, "index_scores", batch)
    check_picks(backend, batch, 200, expected=picks)


@TUNED_FORMATS
@pytest.mark.parametrize("page_size", [1, 16, 64, 256])
@pytest.mark.parametrize("k", [50, 1000, 2048], ids=["long_rows", "few_keys_left", "short_rows"])
def test_keys_of_a_bad_page_id_are_unseen(backend, k, page_size, format):
    requests = [causal(rows, 1300) for rows in (7, 2, 3, 2)]
    batch = make_prefill(backend.device, *requests, heads=8, page_size=page_size, format=format)
    table = batch.block_table.long() if page_size == 16 else batch.block_table
    table[0, 1::2], table[1], table[2, 0], table[3, -1] = -1, len(batch.cache), 2**31 - 1, -(2**31)
    picks = check_prefill(backend, batch.replace(block_table=table), k, flat=False)
    assert (picks.slots[:, 0] < 0).nonzero().flatten().tolist() == [7, 8]


@INDEX_DTYPES
def test_lengths_and_table_rows_out_of_range(backend, dtype):
    info = torch.iinfo(dtype)
    batch = make_prefill(backend.device, [512] * 7, [512] * 3, [512] * 2, heads=8)
    batch = batch.with_lengths([-1, 513, info.max, info.min, 300, 512, 0, *[400] * 5], dtype)
    picks = check_prefill(backend, batch.replace(table_rows=batch.ints([1, 3, info.min], dtype)), 100)
    assert (picks.slots[:, 0] >= 0).nonzero().flatten().tolist() == [1, 2, 4, 5]


@slow
@pytest.mark.parametrize("hint", [0, 1, 513, 5000, 1 << 40])
def test_max_seq_len_never_changes_the_picks(backend, hint):
    batch = make_prefill(backend.device, causal(8, 20_000), [100, 600], causal(3, 9000), heads=8)
    check_forms(backend, batch, 512, max_seq_len=hint)


@slow
def test_a_prompt_gives_the_same_in_chunks_of_any_size(backend):
    whole = make_prefill(backend.device, causal(100, 3000), heads=24)
    expected = run_topk(whole, 512)
    for first, end in itertools.pairwise([0, 1, 3, 10, 21, 58, 100]):
        chunk = whole.rows(slice(first, end)).replace(q_indptr=whole.ints([0, end - first]), table_rows=None)
        assert_same_picks(run_topk(chunk, 512), expected.rows(slice(first, end)), chunk)


@gpu
@slow
@pytest.mark.parametrize(("form", "k"), [("prefill", 2048), ("flat", 512)])
def test_16384_rows_on_a_million_keys_need_at_most_256_mib(backend, form, k):
    batch = make_prefill(backend.device, causal(16_384, 1 << 20), heads=8).in_form(form)
    picks = poisoned_picks(batch, k, positions=False, scores=False)
    with scratch_of_at_most(256 << 20):
        batch.call(kvsieve.index_topk, k, **picks.as_outputs())
    assert (picks.slots >= 0).all()
    rows = [0, 1, 4095, 4096, 16_383, *random.Random(0).sample(range(16_384), 11)]
    assert_same_picks(picks.rows(rows), expected_picks(batch.rows(rows), k), batch.rows(rows))


@slow
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=gpu if seed >= 20 else ()) for seed in range(80)])
def test_any_shape(backend, seed):
    rng = random.Random(seed)
    k = rng.choice([*KS, rng.randint(1, 3000)])
    longest, most_rows = (rng.choice([3000, 30_000]), 200) if backend.is_gpu else (3000, 14)

    def request():
        rows = rng.choice([0, 1, 2, rng.randint(1, 13), rng.randint(1, most_rows)])
        if rng.random() < 0.6:
            return causal(rows, rng.randrange(longest))
        return [rng.choice([0, k, k + 1, rng.randrange(longest)]) for _ in range(rows)]

    requests = [request() for _ in range(rng.randint(0, 7))] + [causal(9, rng.randrange(1, longest))]
    rng.shuffle(requests)
    format = rng.choice([*FORMATS, "fp8", "fp4"])
    page_size = rng.choice(PAGE_SIZES[format.endswith("preshuffled") :])
    heads = rng.choice([*HEADS, rng.randint(1, 128)])
    batch = make_prefill(backend.device, *requests, heads=heads, page_size=page_size, format=format, seed=seed)
    if has_bad_pages := rng.random() < 0.25:
        batch.block_table.masked_fill_(batch.block_table % 7 == 3, rng.choice([-1, len(batch.cache)]))
    if rng.random() < 0.3:
        batch = batch.replace(**{name: getattr(batch, name).long() for name in ("block_table", "seq_lens", "q_indptr")})
    if rng.random() < 0.3:
        batch = batch.replace(weights=batch.weights.bfloat16())
    if rng.random() < 0.3:
        batch = batch.with_cache_at(4 * rng.randrange(8), 4 * rng.randrange(8))
    check_prefill(backend, batch, k, flat=not has_bad_pages)
