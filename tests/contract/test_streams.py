"""Contract point 8: scratch memory, streams, threads and devices."""

import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvsieve
from contract.calls import EVERY_CALL, Drawn, are_same
from contract.samples import check_all, draw_every_call, in_lanes, recorded, repeat, scratch_users
from support.attention_checks import DELAY_CYCLES
from support.processes import run_in_new_process

LANES = 6


def test_calls_of_every_kind_follow_each_other_without_a_pause(backend, workspace):
    samples = recorded(scratch_users(backend.device))
    for pair in itertools.permutations(samples, 2) if backend.is_gpu else itertools.pairwise(samples):
        repeat(pair, workspace)
    check_all(samples)


@pytest.mark.gpu
@pytest.mark.parametrize("byte", [0x01, 0xFF])
def test_scratch_from_the_allocator_may_hold_anything(backend, byte):
    samples, _ = in_lanes(backend.device, 1)
    # On a stream of its own, the allocator has only the dirtied block to hand out.
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        for sample in samples:
            torch.full((300 << 20,), byte, dtype=torch.uint8, device=backend.device)
            repeat([sample])
    check_all(samples)


@pytest.mark.gpu
def test_calls_queue_on_the_current_stream_and_never_wait_for_it(backend, workspace):
    samples, _ = in_lanes(backend.device, 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        for sample in samples:  # Growing the allocator's pool may wait.
            repeat([sample], workspace)
        # All the launches together might fill the stream's queue, and then the host would wait for that.
        for part in (samples[::2], samples[1::2]):
            torch.cuda.synchronize()
            torch.cuda._sleep(20 * DELAY_CYCLES)
            delay = torch.cuda.current_stream().record_event()
            for sample in part:
                repeat([sample], workspace)
                assert not delay.query(), f"{sample} waited for earlier work on its stream"
    check_all(samples)


@pytest.mark.gpu
@pytest.mark.parametrize("use_workspaces", [False, True], ids=["own_scratch", "workspaces"])
def test_several_streams_at_once(backend, use_workspaces):
    """The calls compete for SMs, so none has all of its blocks resident."""
    samples, lanes = in_lanes(backend.device, LANES)
    streams = [torch.cuda.Stream() for _ in lanes]
    workspaces = [kvsieve.new_workspace(backend.device) if use_workspaces else None for _ in lanes]
    for _ in range(8):
        # Every stream waits for one delay, so their queues are full when they start.
        torch.cuda._sleep(2 * DELAY_CYCLES)
        for lane, stream, workspace in zip(lanes, streams, workspaces, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                repeat(lane, workspace)
    check_all(samples)


@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_several_threads_at_once(backend, own_streams):
    samples, lanes = in_lanes(backend.device, LANES)
    start = threading.Barrier(LANES)

    def work(lane):
        start.wait(timeout=60)
        if own_streams:
            torch.cuda.set_stream(torch.cuda.Stream(backend.device))
        for _ in range(4):
            repeat(lane)

    with ThreadPoolExecutor(LANES) as pool:
        list(pool.map(work, lanes))
    check_all(samples)


def test_a_call_is_the_first_thing_that_a_thread_does(backend):
    """Such a thread has no current CUDA context yet."""
    samples = recorded(draw_every_call(backend.device))
    for sample in samples:
        sample.load()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(sample.run, backend.workspace).result()
        sample.compare()
    check_all(samples)


@EVERY_CALL
def test_inference_mode(backend, call):
    for seed in range(2):
        expected, made_outside = (Drawn(call, seed, backend.device) for _ in range(2))
        expected.run()
        with torch.inference_mode():
            for got in (made_outside, Drawn(call, seed, backend.device)):
                got.run()
                assert are_same(got.written.values(), expected.written.values()), got


@pytest.mark.gpu
def test_a_current_device_that_is_not_the_tensors_device(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    samples, _ = in_lanes(backend.device, 1)
    with torch.cuda.device(1):
        repeat(samples)
        assert torch.cuda.current_device() == 1
    check_all(samples)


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
        with ThreadPoolExecutor(1) as pool:
            before, after = pool.submit(call, green).result()
        torch.cuda.synchronize()
        assert before == after and before != primary and out.tolist() == [[98, 99]]


@pytest.mark.gpu
def test_a_call_leaves_the_threads_cuda_context_as_it_was(backend):
    run_in_new_process(call_from_threads_with_and_without_a_context, backend.device)
