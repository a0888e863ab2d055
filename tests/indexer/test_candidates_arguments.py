"""What `index_topk` refuses about candidate blocks, before it writes."""

import math

import pytest
import torch

import kvsieve
from support.checks import assert_unwritten, poisoned, poisoned_picks, run_topk
from support.inputs import every_other, make_batch


@pytest.fixture
def batch(backend):
    return make_batch(backend.device, [300, 40], heads=8)


def blocks(batch, *shape):
    return poisoned(batch.device, *shape, dtype=torch.int32)


def check_refused(batch, message, error=ValueError, **keywords):
    __tracebackhide__ = True
    picks = poisoned_picks(batch, 10)
    with pytest.raises(error, match=f"^index_topk: {message}"):
        batch.call(kvsieve.index_topk, 10, **picks.as_outputs() | keywords)
    for output in [*picks, *([keywords["out_candidates"]] if "out_candidates" in keywords else [])]:
        assert_unwritten(output, "an output")


@pytest.mark.parametrize("name", ["candidates", "out_candidates"])
@pytest.mark.parametrize(
    ("shape", "expected"), [((3, 4), r"\[2, n\]"), ((2,), r"\[2, n\]"), ((2, 0), "1 to 4096"), ((2, 4097), "1 to 4096")]
)
def test_a_bad_shape(batch, name, shape, expected):
    check_refused(batch, f"{name} has shape .*, expected {expected}", **{name: blocks(batch, *shape)})


@pytest.mark.parametrize("size", [-8, 0, 6, 128, 2**32 + 8])
def test_a_bad_size(batch, size):
    message = f"candidate_size is {size}, expected a power of two from 1 to 64"
    check_refused(batch, message, candidate_size=size)
    check_refused(batch, message, candidate_size=size, out_candidates=blocks(batch, 2, 4))


def test_both_keywords_together(batch):
    both = {"candidates": blocks(batch, 2, 4), "out_candidates": blocks(batch, 2, 4)}
    check_refused(batch, "got candidates and out_candidates, expected at most one", **both)


def test_an_output_of_another_dtype_or_with_gaps(batch):
    check_refused(batch, "out_candidates has dtype int64", TypeError, out_candidates=blocks(batch, 2, 4).long())
    check_refused(batch, "out_candidates has strides", out_candidates=every_other(blocks(batch, 2, 4)))


@pytest.mark.parametrize("name", ["candidates", "out_candidates"])
def test_memory_that_another_output_has(batch, name):
    shared = blocks(batch, 2, 10)
    check_refused(batch, ".*overlap", out=shared, **{name: shared})
    assert_unwritten(shared, name)


def test_no_rows(batch):
    for name in ("candidates", "out_candidates"):
        assert batch.rows(slice(0)).call(kvsieve.index_topk, 10, **{name: blocks(batch, 0, 4)}).shape == (0, 10)


def test_check_mode_refuses_only_what_cannot_be_padding(batch, monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    message = r"row 1: candidates\[1, 0\] is -2, expected -1 or more"
    check_refused(batch, message, candidates=batch.ints([[0, 1], [-2, 1]]))
    picks = run_topk(batch, 10, candidates=batch.ints([[-1, 999], [1, 1]]))
    assert (picks.slots >= 0).sum(dim=1).tolist() == [0, 8]

    batch.weights[0] = math.nan
    with pytest.raises(ValueError, match="row 0: all of its scores are NaN"):
        run_topk(batch, 10, candidates=batch.ints([[0, 1], [0, 1]]))
