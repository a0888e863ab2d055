"""The gated and the mean pooling store the same keys wherever a request is cut into calls."""

import itertools
import math
import random

import pytest
import torch
from torch.nn import functional

from kvsieve import reference
from support.checks import raise_faults
from support.prepare_inputs import (
    DTYPES,
    Conversation,
    assert_same_bytes,
    assert_same_memory,
    check_keys,
    check_step,
    make_model_step,
)

EVERY_POOLING = pytest.mark.parametrize(
    "form",
    [{"model": "glm"}, {"model": "qwen"}, {"model": "qwen", "dim": 256}],
    ids=["gated", "mean", "wide_mean"],
)


@pytest.mark.sanitizer
@EVERY_POOLING
@pytest.mark.parametrize(("dtype", "pool_size"), [*((dtype, 4) for dtype in DTYPES), ("bfloat16", 16)])
def test_every_start_and_length_matches_the_reference(backend, form, dtype, pool_size):
    requests = list(itertools.product((0, 1, 2, 3, 4, 7, 15, 17), (0, 1, 2, 3, 4, 5, 9, 35)))
    step = make_model_step(backend.device, requests, heads=1, dtype=DTYPES[dtype], pool_size=pool_size, **form)
    assert check_step(step) == sum((first + count) // pool_size - first // pool_size for first, count in requests)
    assert step.run_queries().seq_lens.tolist() == (step.positions + 1).tolist()


@pytest.mark.parametrize("format", ["fp8", "fp4", "unscaled_bf16", "unscaled_fp8"])
@pytest.mark.parametrize("model", ["glm", "qwen"])
def test_every_format_takes_the_largest_pools(backend, model, format):
    step = make_model_step(backend.device, [(100, 300), (127, 1)], model, format=format, pool_size=128, heads=1)
    assert check_step(step) == 4


@pytest.mark.parametrize("model", ["glm", "qwen"])
def test_the_reference_pools_as_the_models_define(model):
    step = make_model_step("cpu", [(0, 4)], model, format="unscaled_bf16", dtype=torch.float32)
    step.rotation = step.rotation._replace(hadamard=False)  # and at position 0 RoPE turns nothing
    if model == "glm":
        values, gates = step.keys.chunk(2, dim=1)
        shares = (gates + step.compressor.position_bias).softmax(dim=0)
        key = (shares * functional.layer_norm(values, [128], step.norm.weight, step.norm.bias, 1e-6)).sum(dim=0)
    else:
        key = functional.rms_norm(step.keys.mean(dim=0), [128], 1 + step.norm.weight, 1e-6)
    step.run_keys(reference)
    torch.testing.assert_close(step.cache[step.block_table[0, 0], 0].float(), key, rtol=2**-8, atol=1e-5)


@EVERY_POOLING
@pytest.mark.parametrize("pool_size", [4, 8])
def test_decode_writes_the_bytes_of_one_prefill(backend, form, pool_size):
    lengths = [41, 18, 3]
    talk = Conversation(backend.device, lengths, pool_size=pool_size, state_tokens=pool_size, **form)
    for position in range(max(lengths)):
        live = [request for request, length in enumerate(lengths) if position < length]
        talk.feed([talk.piece(request, position, 1) for request in reversed(live)], ragged=False)
    assert_same_memory(talk.step, talk.whole)


@EVERY_POOLING
@pytest.mark.parametrize(("pool_size", "state_tokens"), [(4, 4), (4, 13), (16, 19)])
def test_chunks_cut_anywhere_and_rejected_drafts_leave_no_trace(backend, form, pool_size, state_tokens):
    rng = random.Random(state_tokens)
    lengths, most_rejected = [200, 131, 66, 3], state_tokens - pool_size
    talk = Conversation(backend.device, lengths, pool_size=pool_size, state_tokens=state_tokens, **form)
    done = [0] * len(lengths)
    while done != lengths:
        pieces = []
        for request in rng.sample(range(len(lengths)), len(lengths)):
            _, first, accepted = talk.piece(request, done[request], rng.choice([0, 1, 2, 3, 5, 7, 17, 41]))
            done[request] += len(accepted)
            rejected = min(rng.choice([0, most_rejected]), lengths[request] - done[request])
            pieces.append((request, first, functional.pad(accepted, (0, 0, 0, rejected), value=math.nan)))
        talk.feed(pieces)
    raise_faults(backend.device)
    assert_same_memory(talk.step, talk.whole)


@EVERY_POOLING
def test_going_back_past_the_state_is_a_fault(backend, form):
    talk = Conversation(backend.device, [40], state_tokens=7, **form)
    talk.feed([talk.piece(0, 0, 23)])
    with pytest.raises(ValueError, match="state"):
        talk.feed([talk.piece(0, 15, 1)])
        raise_faults(backend.device)


@EVERY_POOLING
def test_a_request_may_start_on_a_fresh_line_at_any_pool(backend, form):
    talk = Conversation(backend.device, [39], **form)
    talk.feed([talk.piece(0, 0, 16)])
    talk.step.compressor.state.fill_(math.nan)
    talk.feed([talk.piece(0, 16, 23)])
    raise_faults(backend.device)
    assert_same_bytes(talk.step.cache, talk.whole.cache, "cache")


def test_gates_of_hundreds_and_a_token_of_zeros_give_finite_keys(backend):
    step = make_model_step(backend.device, [(0, 32)], "glm", dtype=torch.float32, pool_size=8)
    step.keys[:, 128:] = (step.keys[:, 128:] * 200).round()
    step.keys[8:12, 128:], step.keys[20, :128] = -math.inf, 0
    step.compressor.position_bias.round_()
    assert check_step(step) == 4


@EVERY_POOLING
def test_long_chunks_never_overwrite_state_that_is_still_to_be_read(backend, form):
    """More blocks than a GPU holds at once, so that some start after others have saved their tokens."""
    count = 500 if backend.is_gpu else 20
    step = make_model_step(backend.device, [(9 + i % 8, 17 + i % 23) for i in range(count)], heads=1, **form)
    expected = step.copy("cpu")
    expected.run_keys(reference)
    step.run_keys()
    assert check_keys(step.copy("cpu"), expected) > 4 * count
