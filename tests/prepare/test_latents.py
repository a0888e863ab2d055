"""prepare_latents stores attention's compressed keys, and the same ones wherever a request is cut into calls."""

import itertools
import math
import random
import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

import kvsieve
from kvsieve import reference
from kvsieve.bench.prepare.history import fill_state
from support.checks import raise_faults
from support.inputs import seeded
from support.prepare_inputs import DTYPES, assert_same_bytes, indices, table_on

WIDTHS = {1: 512, 2: 1024, 4: 2048, 128: 1024}
FEWEST_TOKENS = {2: 2, 4: 8, 128: 128}  # of a state
POOLING = pytest.mark.parametrize("ratio", FEWEST_TOKENS)
PAGE_SIZE = 6


def placed(device, requests):
    """For requests of (first position, rows)."""
    positions = [first + i for first, count in requests for i in range(count)]
    bounds = list(itertools.accumulate((count for _, count in requests), initial=0))
    return {"positions": indices(device, positions), "q_indptr": indices(device, bounds)}


def make_call(device, ratio, requests, *, format=None, dtype=torch.float32, state_tokens=None, has_bias=True):
    """Without a format the cache holds bfloat16."""
    generator = seeded("cpu")

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    rows, width = sum(count for _, count in requests), max(map(sum, requests)) // ratio // PAGE_SIZE + 1
    pages = len(requests) * width
    cache = torch.zeros(pages, PAGE_SIZE, 512, dtype=torch.bfloat16, device=device)
    compressor = None
    if ratio > 1:
        state = normal(len(requests), state_tokens or FEWEST_TOKENS[ratio], WIDTHS[ratio]).fill_(math.nan).to(dtype)
        fill_state(state, [first for first, _ in requests], kvsieve.Rotation(table_on(device)), ratio)
        compressor = kvsieve.Compressor(normal(ratio, WIDTHS[ratio] // 2) if has_bias else None, state)
    return placed(device, requests) | {
        "cache": kvsieve.new_mla_cache(pages, PAGE_SIZE, format=format, device=device) if format else cache,
        "tokens": normal(rows, WIDTHS[ratio]).to(dtype),
        "block_table": torch.randperm(pages, generator=generator).view(-1, width).to(device),
        "norm": kvsieve.Norm(1 + normal(512) / 4),
        "table": table_on(device),
        "tokens_per_key": ratio,
        "compressor": compressor,
        "format": format,
        "out": normal(rows, 512),
    }


def copied(call, device=None):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device or tensor.device, copy=True), call)


def assert_same_memory(got, wanted):
    assert_same_bytes(got["cache"], wanted["cache"], "cache")
    if got["compressor"]:
        assert_same_bytes(got["compressor"].state, wanted["compressor"].state, "state")


def check(call):
    """Of a call with a cache of bfloat16. Returns how many keys it has stored."""
    wanted = copied(call, "cpu")
    reference.prepare_latents(**wanted)
    kvsieve.prepare_latents(**call)
    torch.testing.assert_close(call["out"].cpu(), wanted["out"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(call["cache"].cpu(), wanted["cache"], rtol=2**-7, atol=1e-4)
    assert_same_memory(call, wanted | {"cache": call["cache"]})
    return int(call["cache"].any(dim=2).sum())


@pytest.mark.sanitizer
@pytest.mark.parametrize(("dtype", "has_bias"), [("float32", True), ("bfloat16", False), ("float16", True)])
@pytest.mark.parametrize("ratio", WIDTHS)
def test_every_start_and_length_matches_the_reference(backend, ratio, dtype, has_bias):
    edges = sorted({0, 1, ratio - 1, ratio, ratio + 1, 3 * ratio + 1})
    requests = list(itertools.product(edges, edges))
    call = make_call(backend.device, ratio, requests, dtype=DTYPES[dtype], has_bias=has_bias)
    assert check(call) == sum((first + count) // ratio - first // ratio for first, count in requests)


@pytest.mark.sanitizer
@pytest.mark.parametrize("ratio", WIDTHS)
def test_decode_rows_and_padding_match_the_reference(backend, ratio):
    call = make_call(backend.device, ratio, [(0, 1), (ratio - 1, 1), (5 * ratio - 1, 1), (ratio, 1), (ratio - 1, 1)])
    call["positions"][-1] = -1
    assert check(call | {"q_indptr": None}) == (4 if ratio == 1 else 2)


@POOLING
def test_the_reference_pools_as_the_models_define(ratio):
    tokens, gates_at = torch.randn(2 * ratio + 1, WIDTHS[ratio], dtype=torch.float64), WIDTHS[ratio] // 2
    bias = torch.randn(ratio, gates_at, dtype=torch.float64)
    sources = [(t, 511) for t in range(ratio, 2 * ratio)]
    if ratio == 4:
        sources = [(t, 511 + 512 * (t >= 4)) for t in range(8)]
    terms = [math.exp(tokens[t, gates_at + column] + bias[t % ratio, column]) for t, column in sources]
    total = sum(term * tokens[source].item() for term, source in zip(terms, sources, strict=True))
    assert reference.compress(tokens, bias, ratio, 512)[1:, 511].tolist() == [pytest.approx(total / sum(terms))]


@pytest.mark.parametrize("format", ["v4", "v41", "v41_fp4", "v41_new", "v41_fp4_new"])
@pytest.mark.parametrize("ratio", [1, 2])
def test_a_packed_cache_gets_the_bytes_that_storing_the_bfloat16_keys_gives(backend, format, ratio):
    plain, packed = (make_call(backend.device, ratio, [(3, 21)], format=each) for each in (None, format))
    for call in (plain, packed):
        kvsieve.prepare_latents(**call, v41_rounding=True)
    keys, wanted = (
        plain["cache"].flatten(0, 1),
        kvsieve.new_mla_cache(*plain["cache"].shape[:2], format=format, device=backend.device),
    )
    (slots,) = keys.any(dim=1).nonzero(as_tuple=True)
    kvsieve.store_mla_tokens(wanted, keys[slots], None, slots, format=format)
    assert len(slots) == 24 // ratio - 3 // ratio
    assert_same_bytes(packed["cache"], wanted, "cache")


@pytest.mark.parametrize("ratio", [1, 2])
def test_v41_rounds_before_the_norm_after_it_and_after_rope(backend, ratio):
    call = make_call(backend.device, ratio, [(1000, 64)]) | {"v41_rounding": True}
    call["cache"] = call["cache"].half()  # which would show a value that had more bits
    wanted = copied(call, "cpu")
    reference.prepare_latents(**wanted)
    kvsieve.prepare_latents(**call)
    for name in ("out", "cache"):
        assert (call[name].cpu() != wanted[name]).sum() <= 0.002 * wanted[name].count_nonzero()
    assert torch.equal(call["out"], call["out"].bfloat16().float())


def test_gates_of_minus_infinity_and_of_hundreds_give_finite_keys(backend):
    call = make_call(backend.device, 128, [(0, 256)], has_bias=False)
    gates = call["tokens"][:, 512:].mul_(200).round_()
    gates[:40], gates[200:] = -math.inf, -math.inf
    assert check(call) == 2


class Conversation:
    """Requests of known tokens, fed in pieces of (request, first position, rows that are kept, rows that are not)."""

    def __init__(self, device, ratio, length, state_tokens):
        self.whole = make_call(device, ratio, [(0, length)] * 2, state_tokens=state_tokens)
        self.call, self.device = copied(self.whole), device
        self.tokens, self.out = (self.call[name].view(2, length, -1) for name in ("tokens", "out"))
        kvsieve.prepare_latents(**self.whole)

    def feed(self, pieces, **keywords):
        tokens = [self.tokens[request, first : first + kept + lost].clone() for request, first, kept, lost in pieces]
        for own, (_, _, kept, _) in zip(tokens, pieces, strict=True):
            own[kept:] = math.nan
        counts = list(map(len, tokens))
        call = self.call | placed(self.device, [(piece[1], count) for piece, count in zip(pieces, counts, strict=True)])
        call |= {"tokens": torch.cat(tokens), "out": self.out.new_empty(sum(counts), 512)}
        kvsieve.prepare_latents(**call | keywords, table_rows=indices(self.device, [piece[0] for piece in pieces]))
        for (request, first, _, _), out in zip(pieces, call["out"].split(counts), strict=True):
            self.out[request, first : first + len(out)] = out

    def assert_like_one_prefill(self):
        raise_faults(self.device)
        assert_same_memory(self.call, self.whole)
        assert_same_bytes(self.call["out"], self.whole["out"], "out")


@POOLING
def test_decode_writes_the_bytes_of_one_prefill(backend, ratio):
    talk = Conversation(backend.device, ratio, 2 * ratio + 9, None)
    for position in range(2 * ratio + 9):
        talk.feed([(1, position, 1, 0), (0, position, 1, 0)], q_indptr=None)
    talk.assert_like_one_prefill()


@pytest.mark.parametrize(
    ("ratio", "state_tokens", "most_rejected"),
    [(2, 2, 0), (2, 7, 5), (4, 8, 1), (4, 16, 9), (128, 128, 0), (128, 133, 5)],
)
def test_chunks_cut_anywhere_and_rejected_tokens_leave_no_trace(backend, ratio, state_tokens, most_rejected):
    rng, length, done = random.Random(state_tokens), 150 + 6 * ratio, [0, 0]
    talk = Conversation(backend.device, ratio, length, state_tokens)
    while min(done) < length:
        pieces = []
        for request in rng.sample(range(2), 2):
            # Some end just before a key's last token, from where a request needs the most of its state.
            kept = rng.choice([0, 1, 2, 3, 17, ratio + 41, (ratio - 1 - done[request]) % ratio])
            pieces.append((request, done[request], kept, rng.choice([0, most_rejected, most_rejected])))
            done[request] = min(done[request] + kept, length)
        talk.feed(pieces)
    talk.assert_like_one_prefill()


def test_a_request_may_go_back_past_a_call_that_began_a_key(backend):
    talk = Conversation(backend.device, 2, 12, 5)
    for piece in [(1, 0, 12, 0), (0, 0, 9, 1), (0, 10, 0, 2), (0, 9, 3, 0)]:
        talk.feed([piece])
    talk.assert_like_one_prefill()


@pytest.mark.parametrize(("ratio", "start"), [(2, 256), (4, 252), (128, 252), (128, 256)])
def test_a_request_resumes_on_a_fresh_line_after_its_cached_keys(backend, ratio, start):
    talk = Conversation(backend.device, ratio, 400, None)
    talk.feed([(0, 0, 256, 0), (1, 0, 400, 0)])
    talk.call["compressor"].state[0] = math.nan
    talk.feed(
        [(0, start, 400 - start, 0)],
        compressor=talk.call["compressor"]._replace(prefix_lens=indices(backend.device, [256])),
    )
    raise_faults(backend.device)
    assert_same_bytes(talk.call["cache"], talk.whole["cache"], "cache")
    assert not talk.out[0, start:256].any()


@pytest.mark.parametrize(
    ("ratio", "reached", "start"), [(2, 0, 3), (2, 6, 7), (2, 7, 5), (4, 13, 11), (128, 256, 255), (128, 100, 101)]
)
def test_a_line_that_lacks_the_tokens_before_a_request_raises(backend, ratio, reached, start):
    talk = Conversation(backend.device, ratio, 300, None)
    talk.feed([(0, 0, reached, 0)])
    with pytest.raises(ValueError, match=f"state does not hold the tokens before position {start}"):
        talk.feed([(0, start, 5, 0)])
        raise_faults(backend.device)


def test_without_requests_all_rows_get_zeros(backend):
    for ratio in (1, 2):
        call = make_call(backend.device, ratio, [(0, 4)])
        kvsieve.prepare_latents(**call | {"q_indptr": call["q_indptr"][:1], "block_table": call["block_table"][:0]})
        assert not call["out"].any() and not call["cache"].any()


def with_state(call, state):
    return {"compressor": call["compressor"]._replace(state=state)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda call: {"tokens_per_key": 8}, ValueError, "tokens_per_key is 8, expected 1, 2, 4 or 128"),
        (lambda call: {"tokens_per_key": 1}, ValueError, "got a compressor, expected none"),
        (lambda call: {"compressor": None}, TypeError, "compressor is missing"),
        (lambda call: {"tokens_per_key": 4}, ValueError, "tokens has shape [4, 1024], expected [rows, 2048]"),
        (lambda call: with_state(call, torch.zeros(1, 1, 1024)), ValueError, "a number of tokens from 2 to 65536"),
        (lambda call: with_state(call, torch.zeros(1, 2, 1024).half()), TypeError, "state has dtype"),
        (lambda call: {"cache": kvsieve.new_mla_cache(1)}, ValueError, "expected tokens of 512 values"),
        (lambda call: {"cache": kvsieve.new_mla_cache(1, format="v41")}, ValueError, "format"),
        (
            lambda call: {"block_table": None, "q_indptr": None, "slots": call["positions"]},
            ValueError,
            "got slots and a",
        ),
        (lambda call: {"positions": call["positions"].flip(0)}, ValueError, "expected consecutive positions"),
        (lambda call: {"positions": call["positions"] + 10}, ValueError, "position 13 is past its line"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(change, error, message):
    call = make_call("cpu", 2, [(0, 4)])
    before = copied(call)
    with pytest.raises(error, match=f"prepare_latents: .*{re.escape(message)}"):
        kvsieve.prepare_latents(**call | change(call))
    assert_same_memory(call, before)
    assert torch.equal(call["out"], before["out"])
