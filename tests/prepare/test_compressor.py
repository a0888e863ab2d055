"""DeepSeek-V4's compressor stores the same keys wherever a request is cut into calls."""

import itertools
import math
import random

import pytest
import torch

from kvsieve import reference
from support.prepare_inputs import (
    DTYPES,
    V4,
    Conversation,
    assert_same_bytes,
    assert_same_memory,
    check_keys,
    check_step,
    indices,
    make_step,
)


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_start_and_length_matches_the_reference(backend, dtype, format):
    requests = list(itertools.product(range(9), (0, 1, 2, 3, 4, 5, 8, 9, 12, 13, 19)))
    step = make_step(backend.device, requests, heads=1, format=format, dtype=DTYPES[dtype], **V4)
    assert check_step(step) == sum((first + count) // 4 - first // 4 for first, count in requests)


def test_the_reference_pools_as_the_model_defines():
    tokens, bias = torch.randn(13, 512, dtype=torch.float64), torch.randn(4, 256, dtype=torch.float64)
    pooled = reference.compress(tokens, bias)
    assert pooled.shape == (3, 128)
    for key, channel in itertools.product(range(3), (0, 127)):
        sources = [(t, channel + 128 * (t >= 4 * key)) for t in range(max(4 * key - 4, 0), 4 * key + 4)]
        terms = [math.exp(tokens[t, 256 + column] + bias[t % 4, column]) for t, column in sources]
        total = sum(term * tokens[t, column] for term, (t, column) in zip(terms, sources, strict=True))
        assert pooled[key, channel].item() == pytest.approx(total.item() / sum(terms))


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_decode_writes_the_bytes_of_one_prefill(backend, format):
    lengths = [41, 18, 3]
    talk = Conversation(backend.device, lengths, format=format)
    for position in range(max(lengths)):
        live = [request for request, length in enumerate(lengths) if position < length]
        talk.feed([talk.piece(request, position, 1) for request in reversed(live)], ragged=False)
    assert_same_memory(talk.step, talk.whole)


@pytest.mark.parametrize("state_tokens", [8, 16, 64])
def test_chunks_cut_anywhere_write_the_bytes_of_one_prefill(backend, state_tokens):
    rng = random.Random(state_tokens)
    lengths = [300, 257, 130, 66, 7]
    talk = Conversation(backend.device, lengths, state_tokens=state_tokens)
    done = [0] * len(lengths)
    while done != lengths:
        order = rng.sample(range(len(lengths)), len(lengths))
        pieces = [talk.piece(request, done[request], rng.choice([0, 1, 2, 3, 5, 7, 10, 17, 41])) for request in order]
        talk.feed(pieces)
        for request, _, tokens in pieces:
            done[request] += len(tokens)
    assert_same_memory(talk.step, talk.whole)


@pytest.mark.parametrize("state_tokens", [8, 16])
def test_rejected_tokens_leave_no_trace(backend, state_tokens):
    rng = random.Random(0)
    length, most_rejected = 120, state_tokens - 7
    talk = Conversation(backend.device, [length] * 2, state_tokens=state_tokens)
    done = [0, 0]
    while min(done) < length:
        pieces = []
        for request in range(2):
            _, first, accepted = talk.piece(request, done[request], rng.randint(1, 4))
            done[request] += len(accepted)
            rejected = min(rng.choice([0, 1, most_rejected, most_rejected]), length - done[request])
            pieces.append((request, first, torch.cat([accepted, accepted.new_full((rejected, 512), math.nan)])))
        talk.feed(pieces)
    assert_same_memory(talk.step, talk.whole)


def test_a_line_of_the_state_needs_no_clearing(backend):
    clean, dirty = (make_step(backend.device, [(0, 11), (0, 4)], **V4) for _ in range(2))
    clean.compressor.state.zero_()
    dirty.compressor.state.fill_(math.nan)
    clean.run_keys()
    dirty.run_keys()
    assert_same_bytes(dirty.cache, clean.cache, "cache")


def test_state_rows_choose_the_lines_apart_from_the_table(backend):
    step = make_step(backend.device, [(6, 3), (13, 30), (2, 2)], **V4)
    assert (
        check_step(
            step.with_compressor(
                state=step.compressor.state[[1, 2, 0]], state_rows=indices(backend.device, [2, 0, 1], torch.int64)
            )
        )
        == 9
    )


def test_gates_of_hundreds_do_not_overflow(backend):
    step = make_step(backend.device, [(0, 24)], dtype=torch.float32, **V4)
    step.keys[:, 256:] = (step.keys[:, 256:] * 200).round()
    step.keys[5, 256:] = -math.inf
    step.compressor.position_bias.round_()
    assert check_step(step) == 6


def test_long_chunks_never_overwrite_state_that_is_still_to_be_read(backend):
    """More blocks than a GPU holds at once, so that some start after others have saved their tokens."""
    count = 1500 if backend.is_gpu else 40
    step = make_step(backend.device, [(9 + request % 8, 17 + request % 23) for request in range(count)], heads=1, **V4)
    expected = step.copy("cpu")
    expected.run_keys(reference)
    step.run_keys()
    assert check_keys(step.copy("cpu"), expected) > 4 * count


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
