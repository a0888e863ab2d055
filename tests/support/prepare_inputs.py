"""Inputs of the preparation calls, and comparisons of quantised vectors with the reference's."""

import dataclasses
import functools
import itertools
import math

import torch

import kvsieve
from kvsieve import reference
from kvsieve._calls.prepare import UNSCALED_DTYPES, format_of
from kvsieve.bench.prepare.history import fill_state
from kvsieve.reference._cache import _from_fp4, _Pages
from support.inputs import HEAD_DIM, seeded

NUM_POSITIONS = 4096
TOKEN_VALUES = 512
UNWRITTEN = 0x25  # as a value and as a scale, a small finite number
ROPES = {
    "first_half_split": {"interleaved": False, "last": False},
    "first_interleaved": {"interleaved": True, "last": False},
    "last_half_split": {"interleaved": False, "last": True},
    "last_interleaved": {"interleaved": True, "last": True},
}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@functools.cache
def table_on(device):
    return kvsieve.rope_table(NUM_POSITIONS).to(device)


def indices(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def garbage_indices(device):
    """Draws int64 indices around 0 to `most`, of which a tenth are huge."""
    generator = seeded("cpu")

    def garbage(*shape, most):
        values = torch.randint(-2, most + 3, shape, generator=generator)
        huge = torch.tensor([-(2**63), 2**63 - 1, 2**31 - 1, -(2**31), 2**32])[values % 5]
        return torch.where(torch.rand(shape, generator=generator) < 0.1, huge, values).to(device)

    return garbage


def planar(table):
    """The same RoPE table, with each line's cosines before its sines."""
    return table.transpose(1, 2).contiguous().transpose(1, 2)


def slots_of(positions, block_table, q_indptr, page_size):
    """Where the table puts each row, as int64."""
    requests = torch.repeat_interleave(q_indptr.diff().long())
    return block_table[requests, positions // page_size].long() * page_size + positions % page_size


@dataclasses.dataclass
class Step:
    """The arguments of `prepare_step`."""

    q: torch.Tensor
    weights: torch.Tensor | None
    cache: torch.Tensor
    keys: torch.Tensor
    positions: torch.Tensor
    block_table: torch.Tensor | None
    norm: kvsieve.Norm
    rotation: kvsieve.Rotation
    compressor: kvsieve.Compressor | None = None
    q_indptr: torch.Tensor | None = None
    table_rows: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    pooling: str | None = None
    pool_size: int | None = None
    q_norm: kvsieve.Norm | None = None

    replace = dataclasses.replace

    @property
    def format(self):
        return format_of("format", self.cache)

    def with_compressor(self, **fields):
        return self.replace(compressor=self.compressor._replace(**fields))

    def by_slots(self):
        slots = slots_of(self.positions, self.block_table, self.q_indptr, self.cache.shape[1])
        return self.replace(block_table=None, q_indptr=None, slots=slots)

    def copy(self, device=None):
        """With its own copy of every tensor but the RoPE table."""

        def copied(value):
            if isinstance(value, tuple):
                return type(value)(*map(copied, value))
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(device or value.device, copy=value is not self.rotation.table)

        return Step(**{name: copied(value) for name, value in vars(self).items()})

    def run(self, module=kvsieve, **keywords):
        keywords = {**self._key_options(), "q_norm": self.q_norm, **keywords}
        return module.prepare_step(self.q, self.weights, *self._key_arguments(), **keywords)

    def run_queries(self, module=kvsieve, **keywords):
        tokens_per_key = 1 if self.compressor is None or self.pooling else 4
        keywords = {"format": self.format, "tokens_per_key": tokens_per_key, "q_norm": self.q_norm, **keywords}
        return module.prepare_queries(self.q, self.weights, self.positions, self.rotation, **keywords)

    def run_keys(self, module=kvsieve, **keywords):
        module.prepare_keys(*self._key_arguments(), **self._key_options(), **keywords)

    def _key_arguments(self):
        return self.cache, self.keys, self.positions, self.block_table, self.norm, self.rotation

    def _key_options(self):
        pools = {"pooling": self.pooling, "tokens_per_key": self.pool_size} if self.pooling else {}
        return {name: getattr(self, name) for name in ("compressor", "q_indptr", "table_rows", "slots")} | pools


def make_step(
    device,
    requests,
    *,
    heads=3,
    format="fp8",
    dtype=torch.bfloat16,
    compressed=False,
    layer_norm=True,
    page_size=16,
    state_tokens=16,
    ragged=True,
    seed=0,
    **rotation,
):
    """Normal values for requests of (first position, rows), on shuffled pages. The state starts as random tokens."""
    generator = seeded(device, seed)
    normal = functools.partial(torch.randn, device=device, generator=generator)
    positions = [position for first, count in requests for position in range(first, first + count)]
    rows, width = len(positions), max(positions, default=0) // (4 if compressed else 1) // page_size + 1
    pages = torch.randperm(len(requests) * width + 1, device=device, generator=generator).int()
    state = normal(len(requests), state_tokens, TOKEN_VALUES).to(dtype)
    if compressed:
        fill_state(state, [first for first, _ in requests], kvsieve.Rotation(table_on(device)))
    bounds = list(itertools.accumulate((count for _, count in requests), initial=0))
    return Step(
        q=normal(rows, heads, HEAD_DIM).to(dtype),
        weights=normal(rows, heads).to(dtype),
        cache=kvsieve.new_cache(len(pages), page_size, format=format, device=device).fill_(UNWRITTEN),
        keys=(normal(rows, TOKEN_VALUES if compressed else HEAD_DIM) + 0.5).to(dtype),
        positions=indices(device, positions),
        block_table=pages[1:].view(len(requests), width),
        norm=kvsieve.Norm(1 + normal(HEAD_DIM) / 4, normal(HEAD_DIM) / 4 if layer_norm else None),
        rotation=kvsieve.Rotation(table_on(device), **rotation),
        compressor=kvsieve.Compressor(normal(4, TOKEN_VALUES // 2), state) if compressed else None,
        q_indptr=indices(device, bounds) if ragged else None,
    )


def make_model_step(device, requests, model, *, format=None, dim=HEAD_DIM, pool_size=4, state_tokens=None, **keywords):
    """As make_step, for "glm" (GLM-5.3-Flash), "qwen" or "minimax"."""
    step = make_step(device, requests, **keywords)
    normal = functools.partial(torch.randn, device=device, generator=seeded(device, 1))
    rows, heads, dtype = *step.q.shape[:2], step.q.dtype
    format = format or ("fp8" if model == "glm" else "unscaled_bf16")
    if format in UNSCALED_DTYPES:
        shape = (*step.cache.shape[:2], dim * UNSCALED_DTYPES[format].itemsize)
        step.cache = step.cache.new_full(shape, UNWRITTEN).view(UNSCALED_DTYPES[format])
    else:
        step.cache = kvsieve.new_cache(*step.cache.shape[:2], format=format, device=device).fill_(UNWRITTEN)
    width = 2 * dim if model == "glm" else dim
    step.q = 3 * normal(rows, heads, dim).to(dtype)
    step.keys = (normal(rows, width) * (0.2 + normal(rows, 1).abs()) + normal(rows, 1)).to(dtype)
    if model == "glm":
        step.rotation = kvsieve.Rotation(None)
    else:
        step.norm, step.q_norm = (kvsieve.Norm(normal(dim) / 4, unit_offset=True) for _ in range(2))
        step.weights, step.rotation = None, step.rotation._replace(hadamard=False)
    if model != "minimax":
        step.pooling, step.pool_size = "gated" if model == "glm" else "mean", pool_size
        state = normal(len(requests), state_tokens or pool_size + 3, width).to(dtype)
        fill_state(state, [first for first, _ in requests], step.rotation, pool_size, step.pooling)
        step.compressor = kvsieve.Compressor(normal(pool_size, dim) if model == "glm" else None, state)
    return step


def as_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).cpu()


def flattened(prepared):
    q, weights, seq_lens = prepared
    return [*(q if isinstance(q, tuple) else (q,)), weights, seq_lens]


def assert_same_bytes(got, expected, what):
    __tracebackhide__ = True
    wrong = (as_bytes(got) != as_bytes(expected)).nonzero().flatten()
    assert len(wrong) == 0, f"{what}: {len(wrong)} of {got.nbytes} bytes differ, first at {wrong[:8].tolist()}"


def assert_same_queries(got, expected, rows=slice(None)):
    __tracebackhide__ = True
    for index, (tensor, other) in enumerate(zip(flattened(got), flattened(expected), strict=True)):
        assert_same_bytes(tensor, other[rows], f"result {index}")


def assert_same_memory(got, expected):
    """Of two steps."""
    __tracebackhide__ = True
    assert_same_bytes(got.cache, expected.cache, "cache")
    if got.compressor is not None:
        assert_same_bytes(got.compressor.state, expected.compressor.state, "state")


def assert_near(got, expected, format, what):
    """Of dequantised vectors [N, 128]. Rounding in float32 may move a rare value to the next code, and no more."""
    __tracebackhide__ = True
    sizes = expected.abs().amax(dim=1, keepdim=True)
    errors = (got - expected).abs()
    beyond = ~(errors <= sizes * {"fp4": 0.34, "unscaled_bf16": 0.008}.get(format, 0.08))
    assert not beyond.any(), f"{what}: vectors {beyond.any(dim=1).nonzero().flatten()[:8].tolist()} are wrong"
    moved = int((errors > 1e-5 * sizes).sum())
    assert moved <= 2 + 0.004 * (expected != 0).sum(), f"{what}: {moved} of {got.numel()} values have other codes"


def dequantised_queries(prepared):
    """Float64 [rows * heads, 128], times the weights."""
    q, weights, _ = prepared
    if isinstance(q, tuple):
        values = _from_fp4(q[0].view(torch.uint8), q[1].unsqueeze(2).view(torch.uint8))
    else:
        values = q.double()
    return (values * weights.double().unsqueeze(2)).flatten(0, 1)


def dequantised_keys(cache, layout="plain"):
    """Float64 [slots, 128]."""
    if format_of("dequantised_keys", cache) in UNSCALED_DTYPES:
        return cache.flatten(0, -2).double()
    pages = _Pages(cache, layout)
    values, scales = pages.read(torch.arange(pages.count * pages.size, device=cache.device))
    if pages.is_fp4:
        return _from_fp4(values, scales)
    return values.view(torch.float8_e4m3fn).double() * scales.view(torch.float32).double()


def check_queries(step, got, **keywords):
    __tracebackhide__ = True
    expected = step.run_queries(reference, **keywords)
    assert got.seq_lens.tolist() == expected[2].tolist()
    torch.testing.assert_close(got.weights.double(), expected[1], rtol=1e-5, atol=0)
    assert_near(dequantised_queries(got), dequantised_queries(expected), step.format, "queries")


def check_keys(step, expected, layout="plain"):
    """Of a step that has run, and a copy of it that the reference has run."""
    __tracebackhide__ = True
    got, wanted = dequantised_keys(step.cache, layout), dequantised_keys(expected.cache, layout)
    blank = dequantised_keys(
        torch.full_like(step.cache[:1].view(torch.uint8), UNWRITTEN).view(step.cache.dtype), layout
    )[:1]
    is_written = (wanted != blank).any(dim=1)
    assert (got[~is_written] == blank).all(), "a slot that has no key was written"
    assert_near(got[is_written], wanted[is_written], step.format, "keys")
    if step.compressor is not None:
        assert_same_bytes(step.compressor.state, expected.compressor.state, "state")
    return int(is_written.sum())


def check_step(step, layout="plain", **keywords):
    """Runs it, compares everything that it writes with the reference, and returns how many keys the cache holds."""
    __tracebackhide__ = True
    expected = step.copy()
    expected.run_keys(reference, layout=layout, **keywords)
    check_queries(step, step.run(layout=layout, **keywords), **keywords)
    return check_keys(step, expected, layout)


V4 = {"compressed": True, "layer_norm": False, "interleaved": True, "last": True}


class Conversation:
    """Requests of known tokens, fed to the compressor in pieces."""

    def __init__(self, device, lengths, model=None, **keywords):
        requests = [(0, length) for length in lengths]
        self.whole = (
            make_model_step(device, requests, model, **keywords)
            if model
            else make_step(device, requests, **V4, **keywords)
        )
        self.whole.compressor.state.fill_(math.nan)
        self.step = self.whole.copy()
        self.tokens = self.whole.keys.split(lengths)
        self.whole.run_keys()

    def feed(self, pieces, ragged=True):
        """Each piece is (request, first position, tokens)."""
        device = self.step.keys.device
        counts = [len(tokens) for _, _, tokens in pieces]
        self.step.replace(
            keys=torch.cat([tokens for _, _, tokens in pieces]),
            positions=indices(device, [first + i for _, first, tokens in pieces for i in range(len(tokens))]),
            q_indptr=indices(device, list(itertools.accumulate(counts, initial=0))) if ragged else None,
            table_rows=indices(device, [request for request, _, _ in pieces]),
        ).run_keys()

    def piece(self, request, first, count):
        return request, first, self.tokens[request][first : first + count]
