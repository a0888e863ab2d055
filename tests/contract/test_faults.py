"""Values that would make a result wrong raise: at once on the CPU, and from a GPU without a host synchronisation."""

import itertools
import math

import pytest
import torch

import kvsieve
from support.checks import faults, raise_faults
from support.inputs import make_batch
from support.layer_inputs import make_engine
from support.prepare_inputs import (
    NUM_POSITIONS,
    Conversation,
    assert_same_bytes,
    assert_same_memory,
    check_step,
    indices,
    make_step,
)
from support.processes import run_in_new_process
from support.swap_inputs import Twins, make_tiers, padded

LACKS_TOKENS = "the compressor's state does not hold the tokens before position"


@pytest.mark.sanitizer
@pytest.mark.parametrize("call", ["run", "run_queries", "run_keys"])
@pytest.mark.parametrize("position", [NUM_POSITIONS, 2**32 + 3])
def test_a_position_past_the_rope_table(backend, call, position):
    step = make_step(backend.device, [(0, 200), (7, 1)])
    step = step.replace(positions=indices(backend.device, [*range(200), position], torch.int64))
    before = step.copy()
    with faults(backend, r"row 200: position \d+ is past the RoPE table"):
        getattr(step, call)()
    if not backend.is_gpu:
        assert_same_memory(step, before)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_position_past_the_block_table(backend, compressed):
    step = make_step(backend.device, [(0, 68 if compressed else 17)], compressed=compressed)
    with faults(backend, "past its line of block_table"):
        step.replace(block_table=step.block_table[:, :1]).run()


@pytest.mark.parametrize("keywords", [{}, {"skip_compressor": True}])
def test_a_layer_refuses_a_position_past_its_table_but_not_in_padding(backend, keywords):
    engine = make_engine("v32", backend.device)
    batch = engine.batch([(0, 0, 5), (1, 0, 3)])
    batch["positions"][5:] = 10**6
    with faults(backend, "past the RoPE table"):
        engine.layer(**batch, **keywords)
    batch["q_indptr"][2] = 5
    assert (engine.layer(**batch, **keywords)[5:] == -1).all()
    raise_faults(backend.device)


@pytest.mark.sanitizer
def test_padded_requests_are_harmless(backend):
    step = make_step(backend.device, [(9, 4), (0, 4), (0, 4), (0, 4), (77, 4), (0, 4)], compressed=True)
    step.positions[12:16], step.positions[20:] = -1, 10**6
    step.q_indptr[6] = 20
    step.with_compressor(state_rows=indices(backend.device, [0, 1, 1, 0, -1, 99])).run()
    raise_faults(backend.device)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("state_rows", "positions", "message"),
    [
        ([0, 2], [4, 5, 6, 4, 5, 6], "row 3: its request has line 2"),
        ([1, 1], [4, 5, 6, 4, 5, 6], "line 1 of the compressor's state is another request's too"),
        ([0, 1], [4, 5, 6, 4, 5, 7], "row 5: position 7 does not follow"),
        ([0, 1], [4, 5, -1, 4, 5, 6], "row 2: position -1 does not follow"),
    ],
)
def test_requests_that_the_compressor_cannot_follow(backend, state_rows, positions, message):
    step = make_step(backend.device, [(4, 3), (4, 3)], compressed=True)
    step = step.replace(positions=indices(backend.device, positions))
    with faults(backend, message):
        step.with_compressor(state_rows=indices(backend.device, state_rows)).run()


@pytest.mark.parametrize("state_tokens", [8, 16])
def test_taking_tokens_back_gives_the_right_keys_or_an_error(backend, state_tokens):
    for reached, rejected in itertools.product(range(40, 44), [*range(state_tokens - 8, state_tokens), 30]):
        talk = Conversation(backend.device, [60], state_tokens=state_tokens)
        start = reached - rejected
        _, _, accepted = talk.piece(0, 0, start)
        talk.feed([(0, 0, torch.cat([accepted, accepted.new_full((rejected, 512), math.nan)]))])
        try:
            talk.feed([talk.piece(0, start, 60)])
            raise_faults(backend.device)
        except ValueError as error:
            assert f"{LACKS_TOKENS} {start}" in str(error) and rejected > state_tokens - 7
        else:
            assert_same_bytes(talk.step.cache, talk.whole.cache, f"{rejected} of {reached} tokens taken back")


@pytest.mark.parametrize("line", ["zeros", "nan", "another request's", "skipped ahead"])
def test_going_on_from_a_line_without_the_tokens(backend, line):
    talk = Conversation(backend.device, [200])
    if line == "zeros":
        talk.step.compressor.state.zero_()
    elif line != "nan":
        talk.feed([talk.piece(0, 0, 200 if line == "another request's" else 63)])
    with faults(backend, f"row 0: {LACKS_TOKENS} 64"):
        talk.feed([talk.piece(0, 64, 10)])


@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_a_request_resumes_at_a_page_and_leaves_shared_pages_alone(backend, chunk):
    talk = Conversation(backend.device, [90])
    shared, own = talk.step.block_table[0].long()
    talk.step.cache[shared] = 7
    talk.step = talk.step.with_compressor(prefix_lens=indices(backend.device, [64]))
    for first in range(60, 90, chunk):
        talk.feed([talk.piece(0, first, chunk)], ragged=chunk > 1)
    raise_faults(backend.device)
    assert (talk.step.cache[shared] == 7).all()
    assert_same_bytes(talk.step.cache[own], talk.whole.cache[own], "the request's own page")


def test_prefix_lens_match_the_reference(backend):
    step = make_step(backend.device, [(0, 30), (12, 30), (5, 9), (9, 2)], compressed=True)
    assert check_step(step.with_compressor(prefix_lens=indices(backend.device, [18, 16, -3, 99]))) == 3 + 6 + 2


def test_a_layer_resumes_from_a_shared_prefix(backend):
    whole, resumed = (make_engine("v4", backend.device) for _ in range(2))
    expected = whole.run([(0, 0, 100)])
    resumed.run([(0, 0, 64)])
    resumed.memory["state"].zero_()
    assert torch.equal(resumed.run([(0, 60, 40)], prefix_lens=indices(backend.device, [64])), expected[60:])
    with faults(backend, LACKS_TOKENS):
        resumed.run([(0, 64, 36)], state=resumed.layer.new_state(3))


def test_a_copy_of_a_line_goes_on_as_the_line_would(backend):
    talk = Conversation(backend.device, [50])
    talk.feed([talk.piece(0, 0, 22)])
    talk.step = talk.step.with_compressor(state=talk.step.compressor.state.clone())
    talk.feed([talk.piece(0, 22, 28)])
    assert_same_memory(talk.step, talk.whole)


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["narrow", "bf16", "v32", "v4"])
@pytest.mark.parametrize("length", [7, 30, 40, 64])
def test_a_swap_line_that_was_not_reset(backend, format, length):
    twins = Twins(backend, make_tiers(size=8, format=format))
    twins.step([[0, 1, 2, 20]], [8 if length == 7 else 40])
    tiers = twins.got
    raise_faults(backend.device)
    tiers.host_cache.copy_(make_tiers(size=8, format=format, seed=5).host_cache)
    arguments = padded([[0, 1, 2, 20]]).to(backend.device), indices(backend.device, [length])
    with faults(backend, "row 0: the buffer's token at position (2|20) differs"):
        tiers.swap(*arguments)
    kvsieve.reset_swap_state(tiers.state)
    tiers.swap(*arguments)
    raise_faults(backend.device)


@pytest.mark.gpu
def test_the_next_eager_call_raises_and_a_capture_does_not(backend):
    step, scores = make_step(backend.device, [(0, 3)]), torch.zeros(1, 8, device=backend.device)
    kvsieve.topk(scores, 2)
    step.replace(positions=step.positions + NUM_POSITIONS).run()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # it synchronises first
        kvsieve.topk(scores, 2)
    with pytest.raises(ValueError, match=r"^topk: an earlier preparation call on a GPU gave a wrong result: row \d"):
        kvsieve.topk(scores, 2)
    kvsieve.topk(scores, 2)


def replay_a_fault_in_the_first_call(device):
    step, graph = make_step(device, [(0, 3)]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step.run()
    graph.replay()
    raise_faults(device)
    step.positions += NUM_POSITIONS
    graph.replay()
    with pytest.raises(ValueError, match="past the RoPE table"):
        raise_faults(device)


@pytest.mark.gpu
def test_a_program_that_only_replays_graphs_can_ask(backend):
    run_in_new_process(replay_a_fault_in_the_first_call, backend.device)


def test_the_check_names_a_row_whose_scores_are_all_nan(backend, monkeypatch):
    batch = make_batch(backend.device, [300, 200, 10])
    batch.weights[1, 0] = math.nan
    scores = torch.zeros(3, 100, device=backend.device)
    scores[0], scores[1, :50], scores[2, 1:] = -math.inf, math.nan, math.nan
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    calls = [lambda b=b: b.call(kvsieve.index_topk, 64) for b in (batch, batch.flat())]
    lengths = indices(backend.device, [100, 50, 100])
    calls += [lambda t=t: kvsieve.topk(scores.to(t), 8, lengths) for t in (torch.float32, torch.half, torch.bfloat16)]
    calls.append(lambda: kvsieve.minimax_decode_topk(scores[None], lengths, 1, 8))
    for call in calls:
        with pytest.raises(ValueError, match="row 1: all of its scores are NaN"):
            call()
