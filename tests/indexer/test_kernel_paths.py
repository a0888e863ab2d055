"""One small batch for each path through the GPU kernels. With a few others they make up `-m sanitizer`."""

import pytest

import kvsieve
from support.checks import assert_same, check_forms, check_picks
from support.inputs import FORMATS, MAX_K, UE8M0_NAN, causal, group_scales, make_batch, make_prefill
from support.patterns import pattern_scores
from support.routes import topk_kernels

pytestmark = [pytest.mark.sanitizer, pytest.mark.gpu]


@pytest.mark.parametrize("heads", [24, 64, 100])
@pytest.mark.parametrize(("page_size", "offset_bytes"), [(1, 0), (16, 0), (64, 0), (64, 4), (256, 0)])
def test_each_loader_and_head_count(backend, page_size, offset_bytes, heads):
    batch = make_batch(backend.device, [1001, 0, 100, 333], heads=heads, page_size=page_size)
    check_picks(backend, batch.with_cache_at(offset_bytes, 0), 101)


@pytest.mark.parametrize(
    ("pattern", "n", "k"),
    [
        ("normal", 2048, 2048),
        ("normal", 6000, 2048),
        ("normal", 40_000, 2048),
        ("last_12_bits", 40_000, 2048),
        ("clustered_5", 40_000, 2048),
        ("rising", 40_000, 2047),
        ("all_equal", 40_000, 2048),
        ("nested_crowds", 40_000, 2048),
        ("some_not_finite", 40_000, 1),
        ("few_pickable", 40_000, 2048),
    ],
)
def test_each_way_for_a_rows_pieces_to_select_together(backend, pattern, n, k):
    batch = make_batch(backend.device, scores=[pattern_scores(pattern, backend.device, n, k)])
    assert topk_kernels(batch, k, backend.device) == ["decode"]
    check_picks(backend, batch, k)


@pytest.mark.parametrize("pattern", ["normal", "all_equal", "last_12_bits", "some_not_finite", "few_pickable"])
@pytest.mark.parametrize(("rows", "n"), [(1, 8192), (1, 8193), (7, 2049), (65, 4096), (90, 4000)])
def test_short_rows_whose_pieces_post_their_scores_and_rows_just_too_long_or_many(backend, pattern, rows, n):
    scores = [pattern_scores(pattern, backend.device, n, 2048)] * rows
    check_picks(backend, make_batch(backend.device, scores=scores), 2048)


@pytest.mark.parametrize(("pattern", "k"), [("noisy_rising", 2048), ("few_values", MAX_K)])
def test_buffers_that_fill(backend, pattern, k):
    scores = [pattern_scores(pattern, backend.device, 30_000, k)]
    batch = make_batch(backend.device, [30_000] * 100, scores=scores, rows_per_request=[100])
    assert topk_kernels(batch, k, backend.device) == ["grouped", "select"]
    check_picks(backend, batch, k)


def test_more_rows_than_one_launch_takes(backend):
    batch = make_batch(backend.device, [0, 3, 8, 70] * 1030, heads=8, shared_pages=50)
    assert topk_kernels(batch, 8, backend.device) == ["decode"] * 5
    check_picks(backend, batch, 8)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize(
    ("page_size", "offset_bytes", "heads"), [(1, 0, 24), (16, 0, 100), (64, 0, 64), (64, 4, 64), (256, 0, 24)]
)
def test_each_loader_in_decode_in_prefill_and_on_flat_keys(backend, page_size, offset_bytes, heads, format):
    requests = [causal(7, 501), [], [100, 0], [333]]
    batch = make_prefill(backend.device, *requests, heads=heads, page_size=page_size, format=format)
    check_forms(backend, batch.with_cache_at(offset_bytes, 0), 101)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize("heads", [24, 64, 100])
def test_each_size_of_group_and_a_k_too_large_for_decode(backend, heads, format):
    requests = [causal(rows, 300) for rows in range(1, 7)]
    check_forms(backend, make_prefill(backend.device, *requests, heads=heads, format=format), 101, flat=False)
    check_picks(backend, make_batch(backend.device, [MAX_K + 700], heads=heads, format=format), MAX_K)


@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_shares_so_long_that_a_second_warp_loads(backend, page_size):
    lengths = [70_001 + 77 * row for row in range(37)]
    check_picks(backend, make_batch(backend.device, lengths, heads=8, page_size=page_size, shared_pages=999), 512)


@pytest.mark.parametrize("format", FORMATS[2:])
def test_amd_caches(backend, format):
    check_forms(backend, make_prefill(backend.device, causal(7, 501), [100], page_size=16, format=format), 101)


def test_fp4_scales_that_lie_far_apart(backend):
    batch = make_prefill(backend.device, causal(7, 501), [200], heads=24, format="fp4")
    group_scales(batch.key_scales)[:, 5, 1], group_scales(batch.key_scales)[:, 9, 3] = 60, UE8M0_NAN
    group_scales(batch.q_scales)[2, 0, 0] = 160
    check_forms(backend, batch, 101)


@pytest.mark.parametrize(
    ("pattern", "rows", "n", "k"),
    [
        ("normal", 7, 40_000, 2048),
        ("rising", 2, 40_000, MAX_K),
        ("falling", 13, 20_000, 512),
        ("all_equal", 6, 20_000, 2048),
        ("few_pickable", 3, 20_000, 2048),
        ("noisy_rising", 900, 6000, 512),
    ],
)
def test_groups_that_are_cut_between_blocks_or_fill_their_buffers(backend, pattern, rows, n, k):
    scores = [pattern_scores(pattern, backend.device, n, k)]
    check_picks(backend, make_prefill(backend.device, causal(rows, n), scores=scores), k)


def test_thousands_of_prefill_rows_with_padding(backend):
    batch = make_batch(backend.device, [0, 3, 8, 70] * 1030, heads=8, rows_per_request=[4000, 0, 111], shared_pages=50)
    assert topk_kernels(batch, 8, backend.device) == ["grouped", "select"] * 2
    check_forms(backend, batch, 8)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_the_read_floor_skips_bad_page_ids_and_writes_nothing(backend, format):
    batch = make_batch(backend.device, [20_000], format=format)
    before = batch.cache.clone()
    kvsieve._calls.cache.read_pages(batch.cache, batch.ints([-1, *range(len(batch.cache) + 1), 2**31 - 1]))
    assert_same(batch.cache.flatten(1), before.flatten(1), "the cache's bytes, a page to a row")
