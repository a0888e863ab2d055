"""`keep` picks a row's first and last keys whatever they score."""

import math
import random

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import (
    Picks,
    assert_same_picks,
    assert_unwritten,
    check_picks,
    poisoned_picks,
    run_scores,
    run_topk,
)
from support.inputs import FORMATS, MAX_K, causal, log_uniform, make_batch, make_prefill, seeds
from support.patterns import pattern_scores


def expected_keeping(batch, k, keep):
    """A stable sort of the back end's own scores, in float64 so that kept keys can rank above +inf."""
    slots, lengths = batch.slots(), batch.lengths()[:, None]
    slots = torch.nn.functional.pad(slots, (0, max(k - slots.shape[1], 0) + 1), value=-1)
    end = slots.shape[1] - 1
    scores, positions = run_scores(batch, end + 1), torch.arange(end + 1, device=batch.device)
    is_kept = (positions < keep[0]) | (positions >= lengths - keep[1]) | (lengths <= k)
    rank = (scores.double() + 0.0).nan_to_num(-math.inf, 1e300, -math.inf)
    rank = rank.masked_fill(is_kept, math.inf).masked_fill(slots < 0, -math.inf)
    best, picks = (part[:, :k] for part in rank.sort(dim=1, descending=True, stable=True))
    picks = picks.masked_fill(best == -math.inf, end).sort(dim=1).values
    return Picks(slots.gather(1, picks), picks.masked_fill(picks == end, -1).int(), scores.gather(1, picks))


def check(backend, batch, k, keep):
    __tracebackhide__ = True
    return check_picks(backend, batch, k, expected=expected_keeping(batch, k, keep), keep=keep)


@pytest.mark.sanitizer
@pytest.mark.parametrize("function", [kvsieve.index_topk, reference.index_topk], ids=["call", "reference"])
def test_kept_keys_beat_infinity_and_show_their_true_scores(backend, function):
    scores = torch.tensor([-math.inf, 1.0, math.inf, math.inf, math.inf, -2.0, -3.0], device=backend.device)
    picks = run_topk(make_batch(backend.device, scores=[scores]), 4, function=function, keep=(1, 2))
    assert picks.positions.tolist() == [[0, 2, 5, 6]]
    assert picks.scores.tolist() == [[-math.inf, math.inf, -2.0, -3.0]]


@pytest.mark.parametrize("form", ["decode", "prefill"])
@pytest.mark.parametrize(
    ("k", "keep"), [(2048, (16, 1024)), (1, (0, 1)), (1, (1, 0)), (70, (3, 67)), (MAX_K, (4000, 4100))]
)
def test_rows_in_which_the_ranges_overlap_meet_and_part(backend, form, k, keep):
    batch = make_prefill(backend.device, [0], [1], causal(3, sum(keep) + 1), causal(8, k + 4), [k + 3000], heads=8)
    check(backend, batch.in_form(form), k, keep)


@pytest.mark.parametrize("keep", [(16, 100), (0, 512)])
def test_hard_scores(backend, keep):
    names = ["all_equal", "many_infinite", "some_not_finite", "none_pickable", "few_pickable", "rising", "falling"]
    length = 70_001 if backend.is_gpu else 9001
    rows = [pattern_scores(name, backend.device, length, 512) for name in names]
    check(backend, make_batch(backend.device, scores=rows), 512, keep)


@pytest.mark.parametrize("pattern", ["normal", "many_infinite"])
def test_a_kept_key_on_a_bad_page_is_unseen_and_leaves_its_place_to_another(backend, pattern):
    batch = make_batch(backend.device, scores=[pattern_scores(pattern, backend.device, 3000, 700)], page_size=16)
    batch.block_table[0, [1, 170, 187]] = -1
    expected = check(backend, batch, 700, (40, 600))
    assert (expected.slots >= 0).all()
    assert_same_picks(run_topk(batch, 700, function=reference.index_topk, keep=(40, 600)), expected, batch)


@pytest.mark.parametrize("seed", seeds(10, 20))
def test_drawn_batches(backend, seed):
    rng = random.Random(seed)
    k = log_uniform(rng, 2100)
    last = rng.randint(0, k)
    requests = [causal(rng.choice([1, 3, 20]), log_uniform(rng, 3000) + k // 2) for _ in range(rng.randint(1, 4))]
    shape = {"heads": rng.choice([4, 64, 100]), "page_size": rng.choice([16, 64, 256])}
    batch = make_prefill(backend.device, *requests, format=FORMATS[seed % len(FORMATS)], seed=seed, **shape)
    check(backend, batch, k, (rng.randint(0, k - last), last))


@pytest.mark.gpu
def test_rows_whose_scores_are_streamed(backend):
    """Their scores do not fit the scratch memory, and the last keys of some lie across the end of a chunk."""
    batch = make_prefill(backend.device, causal(1000, 66_500), heads=8)
    picks, some = run_topk(batch, 2048, keep=(16, 1024)), slice(0, None, 37)
    assert_same_picks(picks.rows(some), expected_keeping(batch.rows(some), 2048, (16, 1024)))


@pytest.mark.parametrize(
    ("keep", "error", "message"),
    [
        ((6, 5), ValueError, r"keep is \(6, 5\), expected counts of 0 or more whose sum is at most k, 10"),
        ((-1, 2), ValueError, r"keep is \(-1, 2\)"),
        ((2**62, 2**62), ValueError, "keep is"),
        ((1, 2, 3), TypeError, r"keep is a tuple of 3, expected the pair \(first, last\)"),
        (4, TypeError, "keep has type int, expected the pair"),
        ((1.0, 2), TypeError, "keep has type float, expected an int"),
        ((1, 2), ValueError, "got keep and candidate blocks"),
    ],
)
def test_what_is_refused(backend, keep, error, message):
    batch = make_batch(backend.device, [300], heads=8)
    picks = poisoned_picks(batch, 10)
    with pytest.raises(error, match=f"^index_topk: {message}"):
        batch.call(kvsieve.index_topk, 10, **picks.as_outputs(), keep=keep, candidates=batch.ints([[0]]))
    for output in picks:
        assert_unwritten(output, "an output")
