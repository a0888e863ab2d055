"""Contract point 8 for the preparation calls, and SGLang's names for them."""

import pytest
import torch

import kvsieve
from kvsieve.compat import sglang
from support.prepare_inputs import (
    assert_same_bytes,
    assert_same_memory,
    assert_same_queries,
    check_queries,
    indices,
    make_step,
)

REQUESTS = [(0, 9), (31, 1), (13, 20)]
COMPRESSED = pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])


@pytest.mark.slow
@pytest.mark.parametrize(("format", "compressed"), [("fp8", False), ("fp4", True)])
def test_the_calls_trace_with_any_batch_size(backend, format, compressed):
    def all_three(step, other):
        other.run_keys()
        return step.run(), other.run_queries(weight_scale=0.5)

    torch.compiler.reset()
    compiled = torch.compile(all_three, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, requests in [
        ("default", [(0, 9), (650, 1), (13, 20), (5, 3), (0, 0)]),
        ("fail_on_recompile", [(300, 7)] * 6),
    ]:
        steps = [make_step(backend.device, requests, format=format, compressed=compressed) for _ in range(4)]
        with torch.compiler.set_stance(stance):
            got = compiled(*steps[:2])
        for result, expected in zip(got, all_three(*steps[2:]), strict=True):
            assert_same_queries(result, expected)
        assert_same_memory(steps[0], steps[2])
        assert_same_memory(steps[1], steps[3])


@pytest.mark.gpu
@COMPRESSED
def test_a_graph_follows_its_indices(backend, compressed):
    step = make_step(backend.device, REQUESTS, compressed=compressed)
    eager, graph = step.copy(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        prepared = step.run()
    for q_indptr, positions in [
        ([0, 9, 10, 30], [*range(9), 31, *range(13, 33)]),
        ([0, 0, 17, 20], [*range(17), *range(33, 36), *[-1] * 10]),
        ([0, 0, 0, 0], [0] * 30),
    ]:
        for target in (step, eager):
            target.q_indptr.copy_(indices(backend.device, q_indptr))
            target.positions.copy_(indices(backend.device, positions))
        graph.replay()
        assert_same_queries(prepared, eager.run())
        assert_same_memory(step, eager)


@pytest.mark.gpu
def test_decode_steps_in_one_graph_each_see_the_last_ones_state(backend):
    """Dependent launches follow one another with nothing in between."""
    whole = make_step(backend.device, [(0, 64)], compressed=True)
    step, graph = whole.copy(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for row in (slice(token, token + 1) for token in range(64)):
            step.replace(keys=step.keys[row], positions=step.positions[row], q_indptr=None).run_keys()
    graph.replay()
    whole.run_keys()
    assert_same_memory(step, whole)


def test_outputs_that_the_caller_passes_and_inference_mode(backend):
    step = make_step(backend.device, REQUESTS, format="fp4")
    expected = step.run()
    out = step.replace(q=-step.q, positions=step.positions + 1, weights=-step.weights).run_queries()
    with torch.inference_mode():
        assert step.run(out=out) is out
    assert_same_queries(out, expected)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_sglangs_query_calls_use_v4s_rotation(backend, format):
    step = make_step(backend.device, REQUESTS, format=format, interleaved=True, last=True)
    call = {"fp8": sglang.fused_q_indexer_rope_hadamard_quant, "fp4": sglang.fused_q_indexer_rope_hadamard_fp4_quant}
    freqs_cis = torch.view_as_complex(step.rotation.table)
    q, weights = call[format](
        q_input=step.q, weight=step.weights, weight_scale=0.25, freqs_cis=freqs_cis, positions=step.positions
    )
    assert (weights.shape, weights.dtype) == ((30, 3, 1), torch.float32)
    check_queries(step, kvsieve.PreparedQueries(q, weights[:, :, 0], step.positions + 1), weight_scale=0.25)

    with pytest.raises(TypeError, match="freqs_cis has dtype float32, expected complex64"):
        call[format](step.q, step.weights, 0.25, step.rotation.table, step.positions)
    with pytest.raises(ValueError, match=r"freqs_cis has shape \[4096, 16\]"):
        call[format](step.q, step.weights, 0.25, freqs_cis[:, :16], step.positions)


@pytest.mark.sanitizer
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_fused_scale_multiplies_in_float32(backend, scale_dtype):
    weight = torch.randn(37, 10, device=backend.device).bfloat16()[:, ::2]
    q_scale = torch.rand(37, 5, 1, device=backend.device).to(scale_dtype)
    expected = (weight.float()[:, :, None] * 0.3 * q_scale.float()).to(torch.promote_types(weight.dtype, scale_dtype))
    got = sglang.fused_scale(weight, 0.3, q_scale)
    assert got.shape == expected.shape
    assert_same_bytes(got, expected, "fused_scale")
    with pytest.raises(ValueError, match=r"q_scales has shape \[36, 5, 1\], expected \[37, 5\]"):
        sglang.fused_scale(weight, 0.3, q_scale[1:])


@pytest.mark.slow
def test_sglangs_calls_trace(backend):
    def both(step, freqs_cis):
        q, weights = sglang.fused_q_indexer_rope_hadamard_quant(step.q, step.weights, 0.5, freqs_cis, step.positions)
        return q, sglang.fused_scale(step.weights, 2.0, weights)

    torch.compiler.reset()
    step = make_step(backend.device, REQUESTS)
    arguments = step, torch.view_as_complex(step.rotation.table.clone())
    got = torch.compile(both, backend="aot_eager", fullgraph=True)(*arguments)
    for tensor, expected in zip(got, both(*arguments), strict=True):
        assert_same_bytes(tensor, expected, "a result")
