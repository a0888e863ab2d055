"""mla_attention in a graph whose replays take other routes than its capture, and in a chain of calls."""

import pytest
import torch

import kvsieve
from kvsieve import reference
from support import inputs
from support.attention_checks import (
    DELAY_CYCLES,
    assert_close,
    assert_identical,
    capture,
    replay,
)
from support.attention_inputs import EITHER_FORM, make_batch, running_sums


@pytest.mark.gpu
@EITHER_FORM
@pytest.mark.parametrize("num_rows", [8, 700])
def test_a_graph_follows_its_indices_and_queries(backend, workspace, num_rows, form):
    steps = [
        [(1, 1)] * 4,
        [(1, 20_000), (2, 9000), (1, 17), (4, 20_000)],
        [(num_rows - 2, 900), (0, 20_000), (1, 0), (1, 300)],
        [(0, 0)] * 4,
        [(0, 5), (0, 5), (1, 19_999), (0, 5)],
        [(num_rows // 4, 200)] * 4,
    ]
    batch = make_batch(backend.device, [(num_rows // 4, 20_000)] * 4, form=form, shared_keys=4096)
    batch.kv_lens.fill_(1)
    graph, result = capture(batch, workspace=workspace, max_seq_len=1)
    for step, requests in enumerate(steps):
        rows, lengths = zip(*requests, strict=True)
        batch.q_indptr.copy_(batch.ints(running_sums(rows)))
        batch.kv_lens.copy_(batch.ints(lengths))
        batch.kv_indices.random_(1, len(batch.ckv), generator=inputs.seeded(backend.device, step))
        if form == "list":
            batch.kv_indptr.copy_(batch.ints(running_sums(-(-length // 16) for length in lengths)))
        batch.q_nope.neg_()
        assert_close(replay(graph, result), batch.call(reference.mla_attention), f"replay {step}")


@pytest.mark.gpu
def test_a_call_may_read_what_the_call_before_it_wrote(backend, workspace):
    batch = make_batch(backend.device, [(1, 9000), (3, 500)])

    def chain(wait):
        out = batch.q_nope
        for _ in range(4):
            out, lse = batch.call(kvsieve.mla_attention, q_nope=out, workspace=workspace)
            wait()
            out, lse = kvsieve.merge_states(out[:, None], lse[:, None])
            wait()
        return out, lse

    torch.cuda._sleep(DELAY_CYCLES)
    assert_identical(chain(lambda: None), chain(torch.cuda.synchronize))
