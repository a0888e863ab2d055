"""`weights=None` means ones."""

import pytest
import torch

from kvsieve import reference
from support.candidates import draw_candidates, expected_among
from support.checks import assert_same_bits, check_picks, expected_picks, run_scores
from support.inputs import FORMS, causal, make_prefill


def with_ones(backend, format="fp8", heads=4):
    batch = make_prefill(backend.device, causal(20, 900), [0], causal(2, 65), heads=heads, format=format)
    return batch.replace(weights=torch.ones_like(batch.weights))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("format", "heads"), [("fp8", 4), ("fp8", 100), ("fp4", 33)])
def test_scores_and_picks_are_those_of_ones(backend, form, format, heads):
    ones = with_ones(backend, format, heads).in_form(form)
    none = ones.replace(weights=None)
    assert_same_bits(run_scores(none), run_scores(ones), ones)
    check_picks(backend, none, 64, expected=expected_picks(ones, 64))
    assert torch.equal(none.call(reference.index_topk, 64), ones.call(reference.index_topk, 64))


def test_among_candidates(backend):
    ones = with_ones(backend)
    blocks = draw_candidates(ones, 30)
    check_picks(backend, ones.replace(weights=None), 64, expected=expected_among(ones, 64, blocks), candidates=blocks)
