"""Contract point 8: scratch memory, streams, threads and devices."""

import concurrent.futures
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvsieve
from support.checks import (
    assert_same,
    assert_same_picks,
    check_batch,
    expected_picks,
    poisoned_picks,
    run_scores,
    run_topk,
)
from support.inputs import HEAD_DIM, MAX_K, causal, make_batch, make_prefill
from support.patterns import pattern_scores
from support.processes import run_in_new_process

DELAY_CYCLES = 20_000_000  # about 10 ms


def varied_calls(backend):
    """(batch, k) pairs that use scratch memory in different ways."""
    device, scale = backend.device, 10 if backend.is_gpu else 1
    clustered = [pattern_scores("clustered_5", device, 20_000 * scale, 2048)]
    return [
        (make_batch(device, [9000 * scale, 10, 5000], heads=8), 2048),
        (make_batch(device, [9000] * scale, heads=8, shared_pages=300), MAX_K),
        (make_prefill(device, causal(8, 3000 * scale), [10], heads=8), 2048),
        (make_prefill(device, causal(4 * scale, 2000), causal(2, 900 * scale), heads=8, format="fp4").flat(), 512),
        (make_batch(device, [0, 5, 300]), 512),
        (make_batch(device, scores=clustered), 2048),
        (make_batch(device, [200, 0, 77] * 10 * scale, heads=32, page_size=1), 1),
        (make_batch(device, scores=[pattern_scores("none_pickable", device, 20_000, 7)]), 7),
    ]


def test_calls_of_every_kind_follow_each_other_without_a_pause(backend, workspace):
    calls = varied_calls(backend)
    order = [index for first in range(len(calls)) for second in range(first + 1) for index in (first, second)]
    results = [run_topk(*calls[index], scores=step % 3 == 0, workspace=workspace) for step, index in enumerate(order)]
    expected = [expected_picks(*call) for call in calls]
    for step, (index, got) in enumerate(zip(order, results, strict=True)):
        assert_same_picks(got, expected[index], calls[index][0], f"step {step} of calls {order}")


@pytest.mark.gpu
@pytest.mark.parametrize("byte", [0x01, 0xFF])
def test_scratch_from_the_allocator_may_hold_anything(backend, byte):
    calls = varied_calls(backend)
    # On a stream of its own, the allocator has only the dirtied block to hand out.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = []
        for batch, k in calls:
            torch.full((300 << 20,), byte, dtype=torch.uint8, device=backend.device)
            results.append(run_topk(batch, k))
    torch.cuda.synchronize()
    for (batch, k), got in zip(calls, results, strict=True):
        assert_same_picks(got, expected_picks(batch, k), batch)


@pytest.mark.gpu
def test_calls_queue_on_the_current_stream_and_never_wait_for_it(backend, workspace):
    ready = make_batch(backend.device, [50_000, 100, 3000])
    late = ready.replace(seq_lens=torch.zeros_like(ready.seq_lens), block_table=torch.zeros_like(ready.block_table))
    keys, slots = torch.zeros(1, HEAD_DIM, device=backend.device), ready.slots()[0, :1]

    def store_and_pick(key_value):
        keys.fill_(key_value)
        kvsieve.store_keys(late.cache, keys, slots)
        return late.call(kvsieve.index_topk, 2048, workspace=workspace).clone(), late.call(kvsieve.index_scores).clone()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        store_and_pick(0.0)  # Loading a kernel and growing the allocator's pool may wait.
        torch.cuda._sleep(10 * DELAY_CYCLES)
        delay = torch.cuda.current_stream().record_event()
        late.seq_lens.copy_(ready.seq_lens)
        late.block_table.copy_(ready.block_table)
        got_slots, got_scores = store_and_pick(448.0)
        waited = delay.query()
    torch.cuda.synchronize()
    assert_same(got_slots, expected_picks(ready, 2048).slots, "slots", ready)
    assert_same(got_scores, run_scores(ready), "index_scores", ready)
    assert ready.key_scales.flatten()[slots.long()].item() == 1.0
    assert not waited, "a call waited for earlier work on its stream"


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["prefill", "flat"])
@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_prefill_reads_each_input_only_after_the_kernel_before_it_has_written_it(backend, workspace, format, form):
    ready = make_prefill(backend.device, causal(20, 9000), causal(3, 3000), format=format).in_form(form)
    expected = expected_picks(ready, 512)
    for name, tensor in ready.tensors().items():
        source = tensor.view(torch.uint8)
        late = torch.zeros_like(source)
        batch, picks = ready.replace(**{name: late.view(tensor.dtype)}), poisoned_picks(ready, 512)
        torch.cuda._sleep(DELAY_CYCLES // 10)
        late.add_(source)
        batch.call(kvsieve.index_topk, 512, **picks.as_outputs(), workspace=workspace)
        assert_same_picks(picks, expected, ready, f"{name} written last")


@pytest.mark.gpu
@pytest.mark.parametrize("use_workspaces", [False, True], ids=["own_scratch", "workspaces"])
def test_several_streams_at_once(backend, use_workspaces):
    calls = varied_calls(backend)[:6]
    streams = [torch.cuda.Stream() for _ in calls]
    workspaces = [kvsieve.new_workspace(backend.device) if use_workspaces else None for _ in calls]
    # Every stream waits for one delay, so their queues are full when they start.
    torch.cuda._sleep(2 * DELAY_CYCLES)
    results = []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(10):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                results.append((index, run_topk(*calls[index], scores=False, workspace=workspaces[index])))
    torch.cuda.synchronize()
    expected = [expected_picks(*call) for call in calls]
    for index, got in results:
        assert_same_picks(got, expected[index], calls[index][0], f"stream {index}")


@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_several_threads_at_once(backend, own_streams):
    calls = varied_calls(backend)
    expected = [expected_picks(*call) for call in calls]
    start = threading.Barrier(len(calls))

    def work(call):
        start.wait(timeout=60)
        if own_streams:
            torch.cuda.set_stream(torch.cuda.Stream(backend.device))
        return [run_topk(*call) for _ in range(5)]

    if backend.is_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    if backend.is_gpu:
        torch.cuda.synchronize()
    for index, repeats in enumerate(results):
        for got in repeats:
            assert_same_picks(got, expected[index], calls[index][0], f"thread {index}")


def test_a_call_is_the_first_thing_that_a_thread_does(backend):
    """Such a thread has no current CUDA context yet."""
    batch = make_batch(backend.device, [5000, 100])
    expected, got = expected_picks(batch, 512), run_topk(batch, 512, workspace=backend.workspace)
    got.poison()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(batch.call, kvsieve.index_topk, 512, **got.as_outputs(), workspace=backend.workspace).result()
    assert_same_picks(got, expected, batch)


def test_inference_mode(backend):
    with torch.inference_mode():
        batch = make_batch(backend.device, [3000, 10])
        kvsieve.store_keys(batch.cache, torch.ones(1, HEAD_DIM, device=backend.device), batch.slots()[0, :1])
        picks = check_batch(backend, batch, 512)
        assert_same(batch.call(kvsieve.index_topk, 512), picks.slots, "slots", batch)


@pytest.mark.gpu
def test_a_current_device_that_is_not_the_tensors_device(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    batch = make_batch(backend.device, [30_000, 10])
    with torch.cuda.device(1):
        check_batch(backend, batch, 512)
        assert torch.cuda.current_device() == 1


def call_from_threads_with_and_without_a_context(device):
    driver = ctypes.CDLL("libcuda.so.1")

    def context():
        handle = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(handle)) == 0
        return handle.value

    scores, out = torch.arange(100.0, device=device)[None], torch.zeros(1, 2, dtype=torch.int32, device=device)
    primary = context()

    def call(green):
        if green:
            green.set_context()
        before = context()
        kvsieve.topk(scores, 2, out=out)
        after = context()
        if green:
            green.pop_context()
        return before, after

    for green in (None, torch.cuda.GreenContext.create(16, device.index)):
        out.zero_()
        torch.cuda.synchronize()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            before, after = pool.submit(call, green).result()
        torch.cuda.synchronize()
        assert before == after and before != primary and out.tolist() == [[98, 99]]


@pytest.mark.gpu
def test_a_call_leaves_the_threads_cuda_context_as_it_was(backend):
    run_in_new_process(call_from_threads_with_and_without_a_context, backend.device)
