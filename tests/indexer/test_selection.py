"""Contract points 1 to 3: the exact k best, ties to the lower position, in order, and all of a short row."""

import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import Picks, assert_same, assert_same_picks, check_picks, run_scores, run_topk
from support.inputs import MAX_K, PAGE_SIZES, make_batch
from support.patterns import PATTERNS, pattern_scores

pytestmark = pytest.mark.simd

INF, NAN = math.inf, math.nan
KS = (1, 7, 512, 2048, 2051, 2400, 3000, 4096, 5000, MAX_K)


def dictated(backend, *rows, **keywords):
    return make_batch(backend.device, scores=[torch.tensor(row, device=backend.device) for row in rows], **keywords)


def every_pattern(backend, n, k):
    """One row of each pattern, in the order of PATTERNS."""
    rows = [pattern_scores(name, backend.device, n + index, k, seed=index) for index, name in enumerate(PATTERNS)]
    return rows, make_batch(backend.device, scores=rows)


def test_picks_come_in_position_order_with_their_slots_and_scores(backend):
    batch = dictated(backend, [1.0, 9.0, 2.0, 7.0, 8.0], [4.0, 3.0], page_size=16)
    first, second = (16 * batch.block_table[:, 0]).tolist()
    picks = run_topk(batch, 3)
    assert picks.positions.tolist() == [[1, 3, 4], [0, 1, -1]]
    assert picks.slots.tolist() == [[first + 1, first + 3, first + 4], [second, second + 1, -1]]
    assert picks.scores.tolist() == [[9.0, 7.0, 8.0], [4.0, 3.0, -INF]]


def test_equal_scores_go_to_the_lower_position(backend):
    batch = make_batch(backend.device, scores=[torch.zeros(100_000, device=backend.device)])
    assert run_topk(batch, 3).positions.tolist() == [[0, 1, 2]]


def test_negative_zero_equals_zero(backend):
    batch = dictated(backend, [-1.0, -0.0, -0.0, 0.0, 0.0], [-1.0, 0.0, -0.0, 0.0, -0.0])
    assert run_topk(batch, 2).positions.tolist() == [[1, 2], [1, 2]]


def test_a_long_row_never_gets_nan_or_negative_infinity(backend):
    picks = run_topk(dictated(backend, [NAN, -INF, -3.0, NAN, INF]), 4)
    assert picks.positions.tolist() == [[2, 4, -1, -1]]
    assert picks.scores.tolist() == [[-3.0, INF, -INF, -INF]]


@pytest.mark.parametrize("scores", [False, True], ids=["unscored", "scored"])
def test_a_short_row_gets_every_key_whatever_it_scores(backend, scores):
    row = [NAN, -INF, -3.0, NAN, INF]
    picks = run_topk(dictated(backend, row, row[:3]), 5, scores=scores)
    assert picks.positions.tolist() == [[0, 1, 2, 3, 4], [0, 1, 2, -1, -1]]
    if scores:
        assert_same(picks.scores.cpu(), torch.tensor([row, [*row[:3], -INF, -INF]]), "out_scores")


def test_dictated_scores_are_exact_and_picked_as_the_reference_picks_them(backend):
    rows, batch = every_pattern(backend, 3000, 512)
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-INF)
    assert_same(run_scores(batch, padded.shape[1]), padded, "index_scores", batch)
    check_picks(backend, batch, 512, expected=run_topk(batch, 512, function=reference.index_topk))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("n", "k"),
    [
        (6000, 2048),
        (20_000, 2048),
        pytest.param(131_072, 2048, marks=pytest.mark.gpu),
        pytest.param(200_000, 2048, marks=pytest.mark.slow),
        pytest.param(200_000, MAX_K, marks=pytest.mark.gpu),
        pytest.param(1 << 20, 2048, marks=pytest.mark.gpu),
    ],
)
def test_a_hard_row_alone(backend, n, k, pattern):
    check_picks(backend, make_batch(backend.device, scores=[pattern_scores(pattern, backend.device, n, k)]), k)


@pytest.mark.parametrize("k", KS)
@pytest.mark.parametrize(
    "n", [pytest.param(20_000, marks=pytest.mark.slow), pytest.param(131_072, marks=pytest.mark.gpu)]
)
def test_hard_rows_in_one_batch(backend, n, k):
    check_picks(backend, every_pattern(backend, n, k)[1], k, what="rows in the order of PATTERNS:")


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("num_rows", "n", "k"), [(6, 131_072, 2048), (150, 50_000, 2048), (100, 60_000, 5000)])
def test_copies_of_a_hard_row_cut_at_other_places(backend, num_rows, n, k, pattern):
    """With many rows, each block fills and empties its buffer several times."""
    lengths = [n - 37 * row % 300 for row in range(num_rows)]
    scores = [pattern_scores(pattern, backend.device, n, k)]
    check_picks(backend, make_batch(backend.device, lengths, scores=scores, rows_per_request=[num_rows]), k)


@pytest.mark.slow
@pytest.mark.parametrize("k", [7, 512, 3000])
@pytest.mark.parametrize("pattern", ["normal", "rising", "clustered_5"])
def test_a_row_of_a_million_keys(backend, pattern, k):
    check_picks(backend, make_batch(backend.device, scores=[pattern_scores(pattern, backend.device, 1 << 20, k)]), k)


@pytest.mark.parametrize("page", [0, 1, 500, 999])
def test_all_picks_in_one_page(backend, page):
    scores = pattern_scores("normal", backend.device, 64_000, 64)
    scores[64 * page : 64 * page + 64] += 100
    picks = check_picks(backend, make_batch(backend.device, scores=[scores]), 64)
    assert picks.positions.tolist() == [list(range(64 * page, 64 * page + 64))]


@pytest.mark.parametrize("k", KS)
def test_lengths_around_k(backend, k):
    batch = make_batch(backend.device, [0, 1, k - 1, k, k + 1, 2 * k + 1], heads=8)
    picks = check_picks(backend, batch, k)
    assert (picks.slots >= 0).sum(dim=1).tolist() == [0, 1, k - 1, k, k, k]


@pytest.mark.parametrize("k", [7, 2048])
@pytest.mark.parametrize("pattern", ["normal", "rising"])
def test_lengths_around_every_page_and_tile_size(backend, pattern, k):
    sizes = [1 << shift for shift in range(2, 15)] + [64 * 132, 6144, 10_240]
    lengths = [size + step for size in sizes for step in (-1, 0, 1)]
    scores = [pattern_scores(pattern, backend.device, max(lengths), k)]
    batch = make_batch(backend.device, lengths, scores=scores, rows_per_request=[len(lengths)])
    together = check_picks(backend, batch, k)
    # Alone, a row is cut into the most pieces.
    alone = [run_topk(batch.rows(slice(row, row + 1)), k) for row in range(len(lengths))]
    assert_same_picks(Picks(*map(torch.cat, zip(*alone, strict=True))), together, batch, "each row alone")


@pytest.mark.parametrize("page_size", PAGE_SIZES)
@pytest.mark.parametrize("k", [1000, MAX_K])
def test_k_wider_than_the_table(backend, k, page_size):
    picks = check_picks(backend, make_batch(backend.device, [256, 3, 0], page_size=page_size), k)
    assert (picks.slots >= 0).sum(dim=1).tolist() == [256, 3, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("k", [7, 512, 2048, 4096])
@pytest.mark.parametrize("sms", [3, 7, 40, 1000])
def test_blocks_whose_two_pieces_have_other_hard_patterns(backend, k, sms):
    """The two rows of a block need different numbers of rounds to find their thresholds."""
    lengths = [k + 1 + 5003 * (seed * 7 % 11) for seed in range(len(PATTERNS))]
    scores = [pattern_scores(name, backend.device, n, k, n) for name, n in zip(PATTERNS, lengths, strict=True)]
    with kvsieve.sm_budget(sms):
        check_picks(backend, make_batch(backend.device, scores=scores), k)
