"""A `q_indptr` that is padded with empty requests, as graphs need it, changes neither a result nor the route."""

import pytest
import torch

import kvsieve
from support import attention_checks, attention_inputs
from support.checks import assert_same, check_batch
from support.inputs import causal, make_batch, make_prefill


def padded(batch, extra):
    """With `extra` more requests than rows. Half of the empty ones come first."""
    requests, rows = len(batch.q_indptr) - 1, len(batch.seq_lens)
    before = (rows + extra - requests) // 2
    own = (torch.arange(rows + extra + 1, device=batch.q_indptr.device) - before).clamp(0, requests)
    return batch.replace(q_indptr=batch.q_indptr[own], table_rows=own[:-1].clamp(max=requests - 1))


@pytest.mark.sanitizer
@pytest.mark.parametrize("extra", [0, 5])
@pytest.mark.parametrize("kind", ["prefill", "decode", "one pair of rows"])
def test_the_indexer_gives_the_same_results(backend, kind, extra):
    rows = 1100 if backend.is_gpu else 40
    if kind == "prefill":
        batch = make_prefill(backend.device, causal(rows, 1500), causal(3, 700), heads=8)
    else:
        counts = [1] * (rows - 2) + ([1, 1] if kind == "decode" else [2])
        batch = make_batch(backend.device, [50 + 7 * (i % 100) for i in range(rows)], rows_per_request=counts, heads=8)
    check_batch(backend, padded(batch, extra), 64)
    assert_same(padded(batch, extra).call(kvsieve.index_topk, 64), batch.call(kvsieve.index_topk, 64), "slots")


@pytest.mark.sanitizer
@pytest.mark.parametrize("requests", [[(300, 700)], [(1, 300)] * 300, [(1, 300)] * 280 + [(20, 400)]], ids=len)
def test_attention_gives_the_same_results(backend, workspace, requests):
    empty = [(0, 0)] * (300 - len(requests))
    attention_checks.check(attention_inputs.make_batch(backend.device, requests + empty), workspace=workspace)


def least_time(call):
    times = []
    for _ in range(20):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(200_000)  # the launches are queued by the time that it ends
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times)


@pytest.mark.gpu
def test_a_padded_prefill_is_not_run_as_decode(backend):
    """As decode it takes twice as long with 32 heads."""
    batch = make_prefill(backend.device, causal(1024, 16384), heads=32)
    plain, wide = (least_time(lambda b=b: b.call(kvsieve.index_topk, 512)) for b in (batch, padded(batch, 0)))
    assert wide < 1.3 * plain
