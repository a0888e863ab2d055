"""Contract point 8: calls can be captured in CUDA graphs, which stay right when the inputs change."""

import pytest
import torch

from contract.calls import EVERY_CALL, seeds_of
from contract.samples import check_all, draw_every_call, draw_sample, in_lanes, recorded, repeat, scratch_users
from support.processes import run_in_new_process

pytestmark = pytest.mark.gpu


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


@EVERY_CALL
def test_a_graph_follows_every_input(backend, monkeypatch, call):
    """Odd seeds pass a workspace. KVSIEVE_CHECK=1 must not break a capture."""
    cases = [
        recorded(draw_sample(call, seed, backend.device, i) for i in range(3))
        for seed in seeds_of(call, backend.device)
    ]
    samples, workspace = [variants[0] for variants in cases], backend.workspace
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    graph = captured(lambda: [sample.run(workspace if seed % 2 else None) for seed, sample in enumerate(samples)])
    for variant in (1, 2, 0, 0):
        for sample, variants in zip(samples, cases, strict=True):
            sample.load(variants[variant])
        graph.replay()
        for sample, variants in zip(samples, cases, strict=True):
            sample.compare(variants[variant])
    check_all(samples)


def test_graphs_replay_in_turn_and_survive_later_calls_that_need_more_scratch(backend, workspace):
    samples = recorded(draw_every_call(backend.device))
    graphs = [captured(lambda first=first: repeat(samples[first::2], workspace)) for first in range(2)]
    larger = recorded(scratch_users(backend.device))
    repeat(larger, workspace)
    torch.cuda.empty_cache()
    bystander = torch.full((1 << 26,), 0xFF, dtype=torch.uint8, device=backend.device)
    for graph in graphs * 3:
        graph.replay()
    check_all(samples + larger)
    assert (bystander == 0xFF).all()


def test_graphs_captured_on_one_stream_replay_at_once_on_several(backend):
    samples, lanes = in_lanes(backend.device, 6)
    graphs = [(captured(lambda lane=lane: repeat(lane)), torch.cuda.Stream()) for lane in lanes]
    torch.cuda.synchronize()
    for graph, stream in graphs * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    check_all(samples)


def capture_first(device):
    """The body of a new process. The recipes launch no kernel of kvsieve, so each call is the first of its kind."""
    samples = draw_every_call(device)
    graph = captured(lambda: [sample.run() for sample in samples])
    graph.replay()
    for sample in samples:
        sample.after = sample.memory.clone()
    repeat(samples)
    check_all(samples)


def test_the_first_calls_of_a_process_are_made_during_capture(backend):
    run_in_new_process(capture_first, backend.device)
