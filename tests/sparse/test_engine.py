"""Contract point 8 for sparse attention. What it shares with dense attention is in test_attention_engine.py."""

import pytest
import torch

import kvsieve
from support import inputs
from support.attention_checks import (
    DELAY_CYCLES,
    assert_close,
    assert_identical,
    capture,
    check,
    exact,
    marked_outputs,
    replay,
)
from support.processes import run_in_new_process
from support.sparse_inputs import OPTIONS, draw_counts, draw_slots, make_cache, make_sparse_batch, normal, split

EITHER_KERNEL = pytest.mark.parametrize("heads", [16, 128])


@pytest.mark.slow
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


def capture_first(device):
    """The body of a new process. Building 16-bit caches calls nothing of kvsieve."""
    for heads in (16, 128):
        batch = make_sparse_batch(device, 2, 2048, heads=heads)
        assert_close(replay(*capture(batch)), exact(batch))


@pytest.mark.gpu
@pytest.mark.slow
def test_the_first_call_of_a_process_is_made_during_capture(backend):
    run_in_new_process(capture_first, backend.device)


@pytest.mark.gpu
@EITHER_KERNEL
@pytest.mark.parametrize("format", ["bf16", "v32"])
@pytest.mark.parametrize("k", [2048, 20], ids=["split", "whole"])
def test_a_call_reads_each_input_only_after_the_kernel_before_it_has_written_it(backend, workspace, k, format, heads):
    ready = make_sparse_batch(backend.device, 3, k, format=format, heads=heads, options=OPTIONS)
    ready = ready.converted(ready.tensors, torch.Tensor.contiguous)
    expected = check(ready)
    for name, source in ready.tensors.items():
        late, outputs = torch.zeros_like(source), marked_outputs(ready)
        torch.cuda._sleep(DELAY_CYCLES // 10)
        late.add_(source)
        got = ready.call(kvsieve.sparse_mla_attention, **{name: late}, **outputs, workspace=workspace)
        assert_identical(got, expected, f"{name} written last")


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


@pytest.mark.gpu
def test_a_call_queues_on_the_current_stream_and_never_waits_for_it(backend, workspace):
    batch = make_sparse_batch(backend.device, 3, 2048, format="v32", options=OPTIONS)
    expected, slots, outputs = check(batch), torch.full_like(batch.slots, -1), marked_outputs(batch)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Growing the allocator's pool may wait.
        batch.call(kvsieve.sparse_mla_attention, slots=slots, **outputs, workspace=workspace)
        torch.cuda._sleep(10 * DELAY_CYCLES)
        delay = torch.cuda.current_stream().record_event()
        slots.copy_(batch.slots)
        got = batch.call(kvsieve.sparse_mla_attention, slots=slots, **outputs, workspace=workspace)
        waited = delay.query()
    torch.cuda.synchronize()
    assert_identical(got, expected)
    assert not waited, "the call waited for earlier work on its stream"


def test_inference_mode(backend):
    with torch.inference_mode():
        check(make_sparse_batch(backend.device, 2, 30, format="v4", heads=2, options=OPTIONS))


@pytest.mark.gpu
def test_a_current_device_that_is_not_the_tensors_device(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with torch.cuda.device(1):
        check(make_sparse_batch(backend.device, 2, 2048, format="v32"))
        assert torch.cuda.current_device() == 1


def store_and_attend(arguments, tokens, slots, max_logits, workspace):
    """Writes to one cache that is given, and to one that it makes."""
    extra_ckv = kvsieve.new_mla_cache(arguments["extra_ckv"].shape[0], 6, format="v4", device=tokens.device)
    for cache in (arguments["ckv"], extra_ckv):
        kvsieve.store_mla_tokens(cache, tokens, None, slots)
    return kvsieve.sparse_mla_attention(
        **arguments | {"extra_ckv": extra_ckv}, max_logits=max_logits, workspace=workspace
    )


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_size(backend, compiler):
    if compiler == "inductor" and backend.is_gpu:
        pytest.skip("what inductor does with an op does not depend on the device, and it is slow to start")
    torch.compiler.reset()
    compiled = torch.compile(store_and_attend, backend=compiler, fullgraph=True, dynamic=True)
    # No two sizes are equal, or the tracer would assume it.
    for stance, rows, k in [("default", 3, 90), ("fail_on_recompile", 5, 130)]:
        tokens, slots = normal(backend.device, k // 2, 512, seed=9), torch.arange(k // 2, device=backend.device)
        results = []
        for function in (compiled, store_and_attend):
            batch = make_sparse_batch(backend.device, rows, k, format="v4", heads=7, options=OPTIONS)
            largest = marked_outputs(batch)["lse"]
            with torch.compiler.set_stance(stance):
                got = function(batch.arguments, tokens, slots, largest, backend.workspace)
            results.append((*got, largest, batch.ckv))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_ops_declare_what_they_write():
    batch = make_sparse_batch("cpu", 2, 9, heads=2, options=OPTIONS, unseen=0)
    flags = {"batch_invariant": False, "natural_lse": False, "workspace": None}
    outputs = marked_outputs(batch) | {"max_logits": torch.zeros(2, 2)}
    cache, _ = make_cache("cpu", "v32", 5, 5)
    ops, checks = torch.ops.kvsieve, ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.sparse_mla_attention.default, (), batch.arguments | flags | outputs, test_utils=checks)
    stored = (cache, *split(normal("cpu", 2, 576)), torch.arange(2), False)
    torch.library.opcheck(ops.store_mla_tokens.default, stored, test_utils=checks)
    torch.library.opcheck(ops.new_mla_cache.default, (3, 5, torch.device("cpu"), True), test_utils=checks)
