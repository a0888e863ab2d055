"""sparse_mla_attention right after the calls that feed it, and in a graph whose replays take other routes."""

import pytest
import torch

import kvsieve
from support import inputs
from support.attention_checks import (
    DELAY_CYCLES,
    assert_close,
    assert_identical,
    capture,
    exact,
    marked_outputs,
    replay,
)
from support.sparse_inputs import OPTIONS, draw_counts, draw_slots, make_sparse_batch, normal

EITHER_KERNEL = pytest.mark.parametrize("heads", [16, 128])


@pytest.mark.parametrize("heads", [16, pytest.param(128, marks=pytest.mark.gpu)])
def test_a_whole_step_runs_without_a_pause(backend, workspace, heads):
    """Attention reads the slots that index_topk has just written, and the tokens that were stored just before that."""
    k = 2048 if backend.is_gpu else 64
    indexer = inputs.make_batch(backend.device, [10 * k, 10, k + 1], heads=8)
    batch = make_sparse_batch(backend.device, 3, k, format="v32_pow2", heads=heads)
    batch.ckv = kvsieve.new_mla_cache(len(indexer.cache), indexer.page_size, device=backend.device)
    tokens, slots = normal(backend.device, batch.num_slots, 576), torch.arange(batch.num_slots, device=backend.device)

    for is_stored_last in (False, True):
        outputs = marked_outputs(batch)
        batch.ckv.fill_(0xFF)
        batch.slots.fill_(-1)
        if backend.is_gpu:
            torch.cuda._sleep(DELAY_CYCLES)
        if not is_stored_last:
            batch.store(tokens, slots)
        indexer.call(kvsieve.index_topk, k, out=batch.slots, workspace=workspace)
        if is_stored_last:
            batch.store(tokens, slots)
        got = batch.call(kvsieve.sparse_mla_attention, **outputs, workspace=workspace)
        assert (batch.slots >= 0).sum(dim=1).tolist() == [k, 10, k]
        assert_close(got, exact(batch), f"{is_stored_last=}")


@pytest.mark.gpu
@EITHER_KERNEL
@pytest.mark.parametrize("rows", [3, 300])
def test_a_graph_follows_its_slots_counts_and_queries(backend, workspace, rows, heads):
    batch = make_sparse_batch(backend.device, rows, 1000, format="v4", heads=heads, options=OPTIONS)
    batch.slot_counts.fill_(1)
    graph, result = capture(batch, workspace=workspace, max_seq_len=1)
    for step, holes in enumerate([0, 1, 0.5, 0.99, 0]):
        for cache, slots, counts in [
            (batch.ckv, batch.slots, batch.slot_counts),
            (batch.extra_ckv, batch.extra_slots, batch.extra_slot_counts),
        ]:
            slots.copy_(draw_slots(cache, *slots.shape, holes, seed=step))
            counts.copy_(draw_counts(slots, seed=step))
        batch.q_nope.neg_()
        batch.sink.add_(1)
        assert_close(replay(graph, result), exact(batch), f"replay {step}")


@pytest.mark.gpu
@EITHER_KERNEL
def test_a_call_may_read_what_the_call_before_it_wrote(backend, workspace, heads):
    batch = make_sparse_batch(backend.device, 3, 2048, format="v32", heads=heads)

    def chain(wait):
        out = batch.q_nope
        for _ in range(4):
            out, lse = batch.call(kvsieve.sparse_mla_attention, q_nope=out, workspace=workspace)
            wait()
        return out, lse

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(DELAY_CYCLES)
    assert_identical(chain(lambda: None), expected)
