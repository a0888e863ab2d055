"""`out_candidates` names each row's best blocks, and `candidates` keeps a row to some."""

import math
import random

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.candidates import (
    check_among,
    check_choice,
    draw_candidates,
    expected_among,
    expected_candidates,
    run_choice,
)
from support.checks import assert_same, assert_same_picks, poisoned, poisoned_picks, run_topk, scratch_of_at_most
from support.inputs import (
    FORMATS,
    INDEX_DTYPES,
    MAX_K,
    causal,
    every_other,
    log_uniform,
    make_batch,
    make_prefill,
    outside,
    seeds,
)
from support.patterns import PATTERNS, pattern_scores

SIZES = (1, 2, 4, 8, 16, 32, 64)
FUNCTIONS = pytest.mark.parametrize("function", [kvsieve.index_topk, reference.index_topk], ids=["call", "reference"])
NAN, INF = math.nan, math.inf


def scored(backend, *rows):
    return make_batch(backend.device, scores=[torch.tensor(row, device=backend.device).float() for row in rows])


def check_both(backend, batch, k, n, size=8, **keywords):
    __tracebackhide__ = True
    check_choice(backend, batch, k, n, size, **keywords)
    check_among(backend, batch, k, draw_candidates(batch, n, size), size, **keywords)


@FUNCTIONS
@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        pytest.param([1, 0, 0, 7, 5, 5, 9, 0, -3], [1, 3, 4], id="by_the_maximum_and_the_last"),
        pytest.param([0, 0, -0.0, 0, 0, 0, 0, 0, 0, 0], [0, 1, 4], id="ties_go_to_the_lower"),
        pytest.param([INF] * 8 + [NAN], [0, 1, 4], id="nothing_pushes_the_last_out"),
        pytest.param([NAN, 1, NAN, NAN, -INF, -INF, NAN, -INF, 0], [0, 4, -1], id="no_maximum_no_choice"),
        pytest.param([NAN] * 6, [0, 1, 2], id="n_blocks_are_all_kept"),
        pytest.param([4], [0, -1, -1], id="one_key"),
        pytest.param([], [-1, -1, -1], id="no_key"),
    ],
)
def test_the_blocks_that_a_row_chooses(backend, function, scores, expected):
    _, blocks = run_choice(scored(backend, scores, [1]), 2, 3, 2, function=function)
    assert blocks[0].tolist() == expected


@FUNCTIONS
@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        pytest.param([3, -1, 1, 0], [1, 6, 7], id="any_order"),
        pytest.param([3, 3, 3, 3], [6, 7, -1], id="each_once"),
        pytest.param([5, 4, 99, -7], [8, -1, -1], id="past_the_end"),
        pytest.param([4, 2, -1, 2], [4, 5, 8], id="k_keys_are_a_short_row"),
        pytest.param([2, 1, -1, -1], [2, 3, -1], id="more_are_not"),
        pytest.param([-1, -1, -1, -1], [-1, -1, -1], id="none"),
    ],
)
def test_the_keys_that_a_row_picks_among_candidates(backend, function, candidates, expected):
    scores = [1, 5, 2, 3, NAN, -INF, 5, 6, 0]
    batch = scored(backend, scores)
    picks = run_topk(batch, 3, function=function, candidates=batch.ints([candidates]), candidate_size=2)
    assert picks.positions.tolist() == [expected]
    assert picks.slots.tolist() == [[int(batch.slots()[0, at]) if at >= 0 else -1 for at in expected]]
    assert_same(
        picks.scores.cpu(), torch.tensor([[scores[at] if at >= 0 else -INF for at in expected]]).float(), "scores"
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_reference_agrees_where_scores_are_exact(backend, seed):
    rng = random.Random(seed)
    k, n, size = rng.choice([5, 64]), rng.choice([1, 2, 40]), rng.choice(SIZES)
    rows = [pattern_scores(name, backend.device, rng.randrange(1, 3000), k) for name in rng.sample(list(PATTERNS), 8)]
    batch = make_batch(backend.device, scores=rows, page_size=16)
    batch.block_table.masked_fill_(batch.block_table % 11 == 3, -1)
    _, blocks = run_choice(batch, k, n, size, function=reference.index_topk)
    assert_same(blocks, expected_candidates(batch, n, size), "the reference's out_candidates", batch)
    candidates = draw_candidates(batch, n, size)
    picks = run_topk(batch, k, function=reference.index_topk, candidates=candidates, candidate_size=size)
    assert_same_picks(picks, expected_among(batch, k, candidates, size), batch)


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", FORMATS)
def test_decode_speculation_and_prefill_in_each_format(backend, format):
    batch = make_prefill(backend.device, [3001], causal(4, 2050), causal(20, 810), [], [0], heads=32, format=format)
    check_both(backend, batch, 64, 100)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize(
    ("size", "page_size"), [(1, 64), (2, 1), (4, 16), (8, 4), (8, 8), (16, 256), (32, 16), (64, 128)]
)
def test_blocks_and_pages_of_any_size(backend, format, size, page_size):
    """One row ends with its line of the table, in the middle of a block if the pages allow that."""
    lengths = [9 * 256 + page_size, 1999, 3]
    check_both(backend, make_batch(backend.device, lengths, heads=8, page_size=page_size, format=format), 50, 21, size)


@pytest.mark.parametrize(("k", "n"), [(64, 1), (64, 2), (64, 8), (64, 33), (300, 9), (5000, 9)])
def test_lengths_beside_each_edge(backend, k, n):
    lengths = [max(edge + step, 0) for edge in (0, 8, 64, k, 8 * n, 8 * n + 8, 1024) for step in (-1, 0, 1)]
    check_both(backend, make_batch(backend.device, lengths, heads=8), k, n)


def test_a_table_that_is_shorter_than_k_or_empty(backend):
    batch = make_batch(backend.device, [200, 30, 256], heads=8)
    check_both(backend, batch, 512, 5)
    check_both(backend, batch.replace(block_table=batch.block_table[:, :0]), 512, 5)


@pytest.mark.parametrize(
    "pattern", ["all_equal", "few_values", "signed_zeros", "many_infinite", "few_pickable", "none_pickable", "rising"]
)
def test_hard_scores(backend, pattern):
    rows = [pattern_scores(pattern, backend.device, length, 512) for length in (150_001, 20_000)]
    check_both(backend, make_batch(backend.device, scores=rows), 512, 2048)


def test_the_largest_sizes(backend):
    batch = make_batch(backend.device, [300_001, 9000], heads=8, page_size=1, shared_pages=5000)
    check_both(backend, batch, MAX_K, 4096, 64)
    check_both(backend, batch, MAX_K, 4096, 1)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_a_later_layer_finds_the_same_picks_among_the_blocks(backend, format):
    """With the same query, since k keys lie in at most k blocks."""
    batch = make_prefill(backend.device, causal(3, 40_003), [17_000], [900], heads=32, format=format, shared_pages=999)
    picks, blocks = run_choice(batch, 512, 2048)
    assert_same_picks(run_topk(batch, 512, candidates=blocks), picks, batch)


def test_a_row_is_the_same_alone(backend):
    batch = make_prefill(backend.device, causal(7, 9000), [5000], heads=32, format="fp4")
    candidates = draw_candidates(batch, 300)
    (_, blocks), picks = run_choice(batch, 64, 300), run_topk(batch, 64, candidates=candidates)
    for row in ([0], [6], [7]):
        assert_same(run_choice(batch.rows(row), 64, 300)[1], blocks[row], "out_candidates")
        assert_same_picks(run_topk(batch.rows(row), 64, candidates=candidates[row]), picks.rows(row))


@INDEX_DTYPES
def test_candidates_out_of_range_are_skipped_in_any_strides(backend, dtype):
    batch = make_batch(backend.device, [800, 797], heads=8)
    candidates = batch.ints([[*outside(100, dtype), 99, 7, 2**28 + 3, 2**29]] * 2, dtype)
    picks = check_among(backend, batch, 20, every_other(candidates))
    assert (picks.slots >= 0).sum(dim=1).tolist() == [16, 13]
    check_among(backend, batch, 10, candidates[:1].expand(2, -1))


def test_bad_pages_lines_and_rows_of_no_request(backend):
    batch = make_batch(backend.device, [3000, 2999, 700, 50, 3000, 3000], heads=8, rows_per_request=[2, 2, 1])
    batch.block_table[0, ::3] = -1
    batch.block_table[2, 5:] = len(batch.cache)
    check_both(backend, batch.replace(table_rows=batch.ints([0, 7, 2])), 100, 64)


def test_prefix_groups_change_nothing(backend):
    batch = make_batch(backend.device, [5000] * 3, heads=8)
    check_both(backend, batch, 64, 50, prefix_groups=kvsieve.find_prefix_groups(batch.seq_lens, batch.block_table))


@pytest.mark.parametrize(("format", "n", "size", "page_size"), [("fp4", 20, 8, 64), ("fp8", 300, 64, 1)])
def test_more_rows_than_have_tables_at_once(backend, format, n, size, page_size):
    batch = make_prefill(
        backend.device, causal(1100, 400 if n == 20 else 1100), heads=2, format=format, page_size=page_size
    )
    batch = batch.widened(n * size).replace(weights=batch.weights.bfloat16())
    check_both(backend, batch, 30, n, size)


@pytest.mark.parametrize("seed", seeds(20, 40))
def test_any_shape(backend, seed):
    rng = random.Random(seed)
    k, n, size = log_uniform(rng, MAX_K), log_uniform(rng, 4096), rng.choice([8, 8, *SIZES])
    rows_per_request = rng.choices([1] if rng.random() < 0.4 else range(1, 9), k=log_uniform(rng, 5))
    lengths = [
        rng.choice([k, n * size % 9000, log_uniform(rng, 9000), rng.randrange(9000)])
        for _ in range(sum(rows_per_request))
    ]
    batch = make_batch(
        backend.device,
        lengths,
        heads=rng.choice([8, 32, 64, 100]),
        page_size=rng.choice([1, 8, 64, 64, 256]),
        format=rng.choice(["fp8", "fp4"]),
        rows_per_request=None if set(rows_per_request) == {1} else rows_per_request,
        seed=seed,
    )
    if rng.random() < 0.3:
        batch.block_table.masked_fill_(batch.block_table % 7 == 3, -1)
    if rng.random() < 0.3:
        batch = batch.with_cache_at(4 * rng.randrange(8), 4 * rng.randrange(8))
    check_both(backend, batch, k, n, size, max_seq_len=rng.choice([None, log_uniform(rng, 1 << 20)]))


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("pattern", ["normal", "few_values", "few_pickable", "none_pickable"])
@pytest.mark.parametrize("rows_per_request", [None, [1, 1, 1], [3]])
def test_so_many_maxima_that_several_blocks_choose_together(backend, pattern, rows_per_request):
    scores = [pattern_scores(pattern, backend.device, 70_001, 512)] * len(rows_per_request or [1] * 3)
    batch = make_batch(backend.device, [70_001, 9000, 60_000], scores=scores, rows_per_request=rows_per_request)
    check_choice(backend, batch.widened(1 << 18), 512, 2048, 2, max_seq_len=1 << 18)


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_a_long_row_among_many_empty_ones(backend):
    """It is streamed in pieces, since select_kernel splits none of so many rows."""
    batch = make_batch(backend.device, [300_001] + [0] * 600, heads=8, shared_pages=999)
    with kvsieve.sm_budget(50):
        picks, blocks = run_choice(batch, 512, 2048)
    assert_same(blocks[:1], expected_candidates(batch.rows([0]), 2048), "out_candidates")
    assert_same_picks(picks.rows([0]), run_topk(batch.rows([0]), 512))
    assert (blocks[1:] == -1).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pattern", "k", "n", "size", "sms"),
    [
        ("normal", 512, 2048, 8, None),
        ("noisy_rising", 512, 2048, 8, 7),
        ("few_values", MAX_K, 4096, 1, None),
        ("few_pickable", 7, 2, 64, 7),
        ("some_not_finite", 2048, 1000, 32, None),
    ],
)
def test_more_scores_than_the_scratch_memory_holds(backend, pattern, k, n, size, sms):
    """Some row ends one key past a chunk, however long those are. The last rows are short."""
    lengths = [*range(1, 65_600, 64)] + causal(600, 100_000) + [n * size + 1, n * size, k, 0] * 2
    scores = [pattern_scores(pattern, backend.device, 100_000, k)]
    batch = make_batch(backend.device, lengths, scores=scores, rows_per_request=[len(lengths)])
    with kvsieve.sm_budget(sms):
        check_choice(backend, batch, k, n, size)


@pytest.mark.gpu
@pytest.mark.slow
def test_16384_rows_on_a_million_keys_need_at_most_240_mib(backend):
    batch = make_prefill(backend.device, causal(16_384, 1 << 20), heads=8, format="fp4")
    first, second = (poisoned_picks(batch, 512, scores=False) for _ in range(2))
    blocks = poisoned(backend.device, 16_384, 2048, dtype=torch.int32)
    with scratch_of_at_most(240 << 20):
        batch.call(kvsieve.index_topk, 512, **first.as_outputs(), out_candidates=blocks)
        batch.call(kvsieve.index_topk, 512, **second.as_outputs(), candidates=blocks)
    rows = [0, 1, 4095, 4096, 16_383, *random.Random(0).sample(range(16_384), 11)]
    assert_same(blocks[rows], expected_candidates(batch.rows(rows), 2048), "out_candidates")
    assert_same_picks(second, first)


@pytest.mark.gpu
def test_a_graph_of_two_layers_follows_its_inputs(backend, workspace):
    def step(lengths, seed):
        shape = {"table_width": 2048, "shared_pages": 999, "rows_per_request": [2, 1, 1], "heads": 32}
        return make_batch(backend.device, lengths, format="fp4", seed=seed, **shape)

    batch, graph = step([1, 2, 0, 5], 0), torch.cuda.CUDAGraph()
    later = batch.replace(weights=batch.weights.clone())
    picks, blocks = poisoned_picks(batch, 512), poisoned(backend.device, 4, 2048, dtype=torch.int32)
    with torch.cuda.graph(graph):
        batch.call(kvsieve.index_topk, 512, out_candidates=blocks, workspace=workspace)
        later.call(kvsieve.index_topk, 512, **picks.as_outputs(), candidates=blocks, workspace=workspace)
    for seed, lengths in enumerate([[99_999, 100_000, 16_385, 700], [0, 1, 16_384, 9], [30_000] * 4]):
        for name, tensor in step(lengths, seed).tensors().items():
            getattr(batch, name).copy_(tensor)
        picks.poison()
        graph.replay()
        assert_same(blocks, expected_candidates(batch, 2048), f"replay {seed}", batch)
        assert_same_picks(picks, expected_among(later, 512, blocks), batch, f"replay {seed}")
