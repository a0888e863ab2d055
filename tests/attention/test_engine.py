"""Contract point 8 for attention: scratch memory, graphs, streams, threads and torch.compile."""

import itertools
from concurrent.futures import ThreadPoolExecutor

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
    check,
    marked_outputs,
    replay,
    run,
)
from support.attention_inputs import EITHER_FORM, MIXED, make_batch, running_sums
from support.checks import assert_same_picks, expected_picks, run_topk
from support.processes import run_in_new_process
from support.sparse_inputs import OPTIONS, make_sparse_batch


def varied_batches(backend):
    """Dense and sparse ones that use scratch memory differently: split or not, with fewer items than blocks or more."""
    scale = 20 if backend.is_gpu else 1
    shapes = [
        [(1, 1500 * scale)],
        [(1, 30), (2, 100)],
        [(40 * scale, 40 * scale)],
        [(2, 500 * scale), *[(1, 50)] * 15 * scale],
        [(4, 0)],
    ]
    sparse_shapes = [
        (1, 400 * scale, "v32", 16, ()),
        (2, 100 * scale, "v4", 70, OPTIONS),
        (3 * scale, 30 * scale, "f16", 5, OPTIONS),
        (scale**2, 40, "v32", 24, ()),
        (4, 0, "bf16", 16, ()),
    ]
    return [make_batch(backend.device, requests, shared_keys=4096) for requests in shapes] + [
        make_sparse_batch(backend.device, rows, k, format=format, heads=heads, options=options)
        for rows, k, format, heads, options in sparse_shapes
    ]


def test_calls_of_every_kind_follow_each_other_without_a_pause(backend, workspace):
    batches = varied_batches(backend)
    expected = [check(batch) for batch in batches]
    order = [index for pair in itertools.combinations_with_replacement(range(len(batches)), 2) for index in pair]
    results = [run(batches[index], workspace=workspace) for index in order]
    for step, (index, got) in enumerate(zip(order, results, strict=True)):
        assert_identical(got, expected[index], f"step {step} of calls {order}")


@pytest.mark.slow
def test_a_workspace_is_shared_with_index_topk(backend):
    device, scale = backend.device, 20 if backend.is_gpu else 1
    indexers = [
        inputs.make_batch(device, [5000 * scale, 10, 3000], heads=8),
        inputs.make_prefill(device, inputs.causal(8, 3000 * scale), [10], heads=8),
    ]
    picks = [expected_picks(indexer, 2048) for indexer in indexers]
    for batch in varied_batches(backend):
        expected = run(batch)
        for indexer, wanted in zip(indexers, picks, strict=True):
            attended = run(batch, workspace=backend.workspace)
            picked = run_topk(indexer, 2048, workspace=backend.workspace)
            assert_identical(attended, expected, batch)
            assert_same_picks(picked, wanted, indexer)


@pytest.mark.gpu
@pytest.mark.parametrize("byte", [0x01, 0xFF])
def test_scratch_from_the_allocator_may_hold_anything(backend, byte):
    size = kvsieve._core.library.LIBRARY.attention_workspace_bytes(0)
    for batch in varied_batches(backend):
        expected, outputs = run(batch, workspace=backend.workspace), marked_outputs(batch)
        # Freed at once, so the allocator hands it to the call.
        torch.full((size,), byte, dtype=torch.uint8, device=backend.device)
        assert_identical(batch.call(getattr(kvsieve, batch.CALL), **outputs), expected, batch)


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
def test_graphs_captured_on_one_stream_replay_at_once_on_several(backend):
    batches = varied_batches(backend)
    expected, graphs = [run(batch) for batch in batches], [capture(batch) for batch in batches]
    streams = [torch.cuda.Stream() for _ in graphs]
    results = []
    torch.cuda.synchronize()
    for _, (index, stream) in itertools.product(range(5), enumerate(streams)):
        with torch.cuda.stream(stream):
            results.append((index, replay(*graphs[index])))
    torch.cuda.synchronize()
    for index, got in results:
        assert_identical(got, expected[index], f"graph {index}")


def capture_first(device):
    """The body of a new process. The builder calls nothing of kvsieve, so each call here is the first of its kind."""
    batch = make_batch(device, [(1, 5000), *MIXED])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = batch.call(kvsieve.mla_attention)
        merged = kvsieve.merge_states(out[:, None], lse[:, None])
    assert_close(replay(graph, merged), batch.call(reference.mla_attention))


@pytest.mark.gpu
@pytest.mark.slow
def test_the_first_call_of_a_process_is_made_during_capture(backend):
    run_in_new_process(capture_first, backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[(1, 9000), (3, 500)], [(2, 100), (1, 30)]], ids=["split", "whole"])
def test_a_call_reads_each_input_only_after_the_kernel_before_it_has_written_it(backend, workspace, requests):
    ready = make_batch(backend.device, requests)
    ready = ready.replace(ckv=ready.ckv.contiguous(), kpe=ready.kpe.contiguous())
    expected = check(ready)
    for name in ("q_nope", "q_pe", "ckv", "kpe", "q_indptr", "kv_indptr", "kv_indices", "kv_lens"):
        source = vars(ready)[name]
        late, outputs = torch.zeros_like(source), marked_outputs(ready)
        torch.cuda._sleep(DELAY_CYCLES // 10)
        late.add_(source)
        got = ready.call(kvsieve.mla_attention, **{name: late}, **outputs, workspace=workspace)
        assert_identical(got, expected, f"{name} written last")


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


@pytest.mark.gpu
def test_a_call_queues_on_the_current_stream_and_never_waits_for_it(backend, workspace):
    batch = make_batch(backend.device, [(1, 9000), (3, 500)])
    expected, lengths, outputs = check(batch), torch.zeros_like(batch.kv_lens), marked_outputs(batch)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Growing the allocator's pool may wait.
        batch.call(kvsieve.mla_attention, kv_lens=lengths, **outputs, workspace=workspace)
        torch.cuda._sleep(10 * DELAY_CYCLES)
        delay = torch.cuda.current_stream().record_event()
        lengths.copy_(batch.kv_lens)
        got = batch.call(kvsieve.mla_attention, kv_lens=lengths, **outputs, workspace=workspace)
        waited = delay.query()
    torch.cuda.synchronize()
    assert_identical(got, expected)
    assert not waited, "the call waited for earlier work on its stream"


@pytest.mark.gpu
@pytest.mark.parametrize("use_workspaces", [False, True], ids=["own_scratch", "workspaces"])
def test_several_streams_at_once(backend, use_workspaces):
    """The calls compete for SMs, so none has all of its blocks resident."""
    batches = varied_batches(backend)
    expected = [run(batch) for batch in batches]
    streams = [torch.cuda.Stream() for _ in batches]
    workspaces = [kvsieve.new_workspace(backend.device) if use_workspaces else None for _ in batches]
    # Every stream waits for one delay, so their queues are full when they start.
    torch.cuda._sleep(2 * DELAY_CYCLES)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    results = []
    for _, (index, stream) in itertools.product(range(8), enumerate(streams)):
        with torch.cuda.stream(stream):
            results.append((index, run(batches[index], workspace=workspaces[index])))
    torch.cuda.synchronize()
    for index, got in results:
        assert_identical(got, expected[index], f"stream {index}")


@pytest.mark.slow
def test_several_threads_at_once(backend):
    batches = varied_batches(backend)
    with ThreadPoolExecutor(len(batches)) as pool:
        results = list(pool.map(run, batches * 3))
    for index, (got, expected) in enumerate(zip(results, [run(batch) for batch in batches] * 3, strict=True)):
        assert_identical(got, expected, f"call {index}")


def test_inference_mode(backend):
    with torch.inference_mode():
        check(make_batch(backend.device, MIXED, heads=2))


@pytest.mark.gpu
def test_a_current_device_that_is_not_the_tensors_device(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with torch.cuda.device(1):
        check(make_batch(backend.device, [(1, 5000), *MIXED]))
        assert torch.cuda.current_device() == 1


def attend_and_merge(arguments, given_lse, workspace):
    first = kvsieve.mla_attention(**arguments, max_seq_len=arguments["kv_indices"].shape[0])
    second = kvsieve.mla_attention(**arguments | {"causal": False}, lse=given_lse, workspace=workspace)
    return kvsieve.merge_states(torch.stack([first[0], second[0]], dim=1), torch.stack([first[1], second[1]], dim=1))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_size(backend, compiler):
    if compiler == "inductor" and backend.is_gpu:
        pytest.skip("what inductor does with an op does not depend on the device, and it is slow to start")
    torch.compiler.reset()
    compiled = torch.compile(attend_and_merge, backend=compiler, fullgraph=True, dynamic=True)
    for stance, requests in [("default", [(4, 700), (9, 9)]), ("fail_on_recompile", [(5, 3000), (2, 9), (4, 50)])]:
        batch = make_batch(backend.device, requests, heads=6)  # no two sizes are equal, or the tracer would assume it
        lse, expected_lse = (marked_outputs(batch)["lse"] for _ in range(2))
        with torch.compiler.set_stance(stance):
            got = compiled(vars(batch), lse, backend.workspace)
        assert_identical(got, attend_and_merge(vars(batch), expected_lse, None), stance)
        assert torch.equal(lse, expected_lse)


def test_the_ops_declare_what_they_write():
    batch = make_batch("cpu", [(2, 9), (1, 20)], heads=2, unseen=0.0)
    outputs, ops = marked_outputs(batch), torch.ops.kvsieve
    flags = {"batch_invariant": False, "natural_lse": False, "workspace": None}
    states = {"v": batch.q_nope[:, None], "s": torch.zeros(3, 1, 2), "natural_lse": False}
    for op, arguments in [(ops.mla_attention, vars(batch) | flags), (ops.merge_states, states)]:
        torch.library.opcheck(op.default, (), arguments | outputs, test_utils=("test_schema", "test_faketensor"))
