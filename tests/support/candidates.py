"""Candidate blocks to give to index_topk, and the right answers by a stable sort of the back end's own scores."""

import math

import torch

from support.checks import (
    assert_same,
    assert_same_picks,
    assert_unwritten,
    check_picks,
    expected_picks,
    poisoned,
    run_scores,
    run_topk,
)
from support.inputs import seeded


def draw_candidates(batch, n, size=8, seed=0):
    """In any order, with repeats, -1, blocks past the end, and in every other row its last block."""
    on_device = {"device": batch.device, "generator": seeded(batch.device, seed)}
    blocks = (batch.lengths() + size - 1) // size
    drawn = (torch.rand(len(blocks), n, **on_device) * (blocks[:, None] + 2)).int()
    drawn.masked_fill_(torch.rand(drawn.shape, **on_device) < 0.1, -1)
    drawn[::2, n // 2] = blocks[::2] - 1
    return drawn


def in_order(candidates):
    """Ascending and each once, then -1."""
    last = torch.iinfo(candidates.dtype).max
    ordered = candidates.masked_fill(candidates < 0, last).sort(dim=1).values
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], last)
    ordered = ordered.sort(dim=1).values
    return ordered.masked_fill(ordered == last, -1)


def expected_among(batch, k, candidates, size=8):
    longest = int(batch.lengths().max())
    blocks = -(-longest // size)
    places = candidates.long().where((candidates >= 0) & (candidates < blocks), blocks)
    is_listed = torch.zeros(len(places), blocks + 1, dtype=torch.bool, device=batch.device).scatter_(1, places, True)
    return expected_picks(batch, k, is_listed.repeat_interleave(size, dim=1)[:, :longest])


def expected_candidates(batch, n, size=8):
    last = (batch.lengths()[:, None] - 1) // size
    blocks = max(int(last.max()) + 1, n)
    scores = run_scores(batch, blocks * size)
    maxima = scores.masked_fill(scores.isnan(), -math.inf).view(len(last), blocks, size).amax(dim=2) + 0.0
    is_earlier = torch.arange(blocks, device=batch.device) < last
    rank = maxima.masked_fill(last < n, 0.0).masked_fill(~is_earlier, -math.inf)
    best, chosen = (part[:, : n - 1] for part in rank.sort(dim=1, descending=True, stable=True))
    chosen = torch.cat([chosen.masked_fill(best == -math.inf, blocks), last.masked_fill(last < 0, blocks)], dim=1)
    chosen = chosen.sort(dim=1).values
    return chosen.masked_fill(chosen == blocks, -1).int()


def check_among(backend, batch, k, candidates, size=8, **keywords):
    __tracebackhide__ = True
    expected = expected_among(batch, k, candidates, size)
    if backend.is_gpu:  # which has a shorter way for blocks as out_candidates leaves them
        ordered = in_order(candidates)
        check_picks(backend, batch, k, expected=expected, candidates=ordered, candidate_size=size, **keywords)
    return check_picks(backend, batch, k, expected=expected, candidates=candidates, candidate_size=size, **keywords)


def run_choice(batch, k, n, size=8, **keywords):
    """Returns the picks and out_candidates, whose rows have a gap between them."""
    memory = poisoned(batch.device, len(batch.q), n + 1, dtype=torch.int32)
    picks = run_topk(batch, k, out_candidates=memory[:, :n], candidate_size=size, **keywords)
    assert_unwritten(memory[:, n], "the gap after out_candidates")
    return picks, memory[:, :n]


def check_choice(backend, batch, k, n, size=8, **keywords):
    """The picks are those of a call without out_candidates."""
    __tracebackhide__ = True
    expected, expected_blocks = expected_picks(batch, k), expected_candidates(batch, n, size)
    for more, workspace in [(True, backend.workspace), (False, None)]:
        picks, blocks = run_choice(batch, k, n, size, positions=more, scores=more, workspace=workspace, **keywords)
        assert_same(blocks, expected_blocks, f"out_candidates, n={n}, size={size}", batch)
        assert_same_picks(picks, expected, batch)
    return expected_blocks
