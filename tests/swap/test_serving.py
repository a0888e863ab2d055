"""Hierarchical caches over many steps: beside attention, in graphs, and with host memory among their tensors."""

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.attention_checks import DELAY_CYCLES, assert_identical
from support.checks import assert_same, poisoned
from support.inputs import make_batch, seeded
from support.swap_inputs import Twins, assert_same_memory, make_tiers, placed


def model_cache(format, pages, device):
    """Pages of 64 normal tokens."""
    tokens = torch.randn(pages * 64, 576, generator=seeded(device), device=device).bfloat16()
    if format == "bf16":
        return tokens.view(pages, 64, 576)
    cache = kvsieve.new_mla_cache(pages, format=format, device=device)
    rope = tokens[:, 512:] if format == "v32" else None
    kvsieve.store_mla_tokens(cache, tokens[:, :512], rope, torch.arange(pages * 64, device=device))
    return cache


@pytest.mark.parametrize("format", ["bf16", "v32", "v4"])
def test_attention_over_the_buffers_equals_attention_over_the_whole_cache(backend, format):
    """index_topk, swap_in and attention follow each other without a pause."""
    device, k = backend.device, 2048 if backend.is_gpu else 64
    size, lengths = 2 * k, [5 * k, k // 2, 2 * k, 2 * k + 1, 0]
    batch = make_batch(device, lengths)
    whole, cache = model_cache(format, len(batch.cache), device), model_cache(format, 5 * (size // 64 + 1), device)
    host = torch.zeros(whole.shape, dtype=whole.dtype, pin_memory=backend.is_gpu)
    everything = torch.arange(len(whole) * 64, device=device)
    kvsieve.copy_mla_tokens(host, whole, everything, everything)
    buffer_slots = torch.arange(5 * (size + 64), dtype=torch.int32, device=device).view(5, -1)
    state = kvsieve.new_swap_state(5, size, device=device)

    rows, newest = torch.arange(4, device=device), batch.seq_lens[:4].long() - 1
    newest_slots = batch.block_table[rows, newest // 64] * 64 + newest % 64
    kvsieve.copy_mla_tokens(cache, whole, buffer_slots[rows, newest.clamp(max=size)], newest_slots)
    q = torch.randn(5, 16, 576, generator=seeded(device, 1), device=device).bfloat16()

    def attend(tokens, slots):
        keys = (tokens[..., :512], tokens[..., 512:]) if format == "bf16" else (tokens, None)
        return kvsieve.sparse_mla_attention(q[..., :512], None if format == "v4" else q[..., 512:], *keys, slots, 0.07)

    positions, results = poisoned(device, 5, k, dtype=torch.int32), []
    for _ in range(4):
        batch.weights.copy_(batch.weights.roll(1, dims=1))
        logical = batch.call(kvsieve.index_topk, k, out_positions=positions)
        slots = kvsieve.swap_in(cache, host, positions, batch.seq_lens, batch.block_table, buffer_slots, state)
        results.append((attend(cache, slots), attend(whole, logical)))
    for step, (got, expected) in enumerate(results):
        assert_identical(got, expected, f"step {step}")


class Replayer:
    """Stands in for `Tiers.swap`, through a graph that its first call captures."""

    def __init__(self, tiers):
        self.tiers, self.graph, self.tensors = tiers, None, {}

    def __call__(self, **tensors):
        if self.graph is None:
            self.graph, self.tensors = torch.cuda.CUDAGraph(), {name: t.clone() for name, t in tensors.items()}
            with torch.cuda.graph(self.graph):
                self.tiers.swap(**self.tensors)
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor)
        self.graph.replay()
        for name in ("out", "out_sources"):
            tensors[name].copy_(self.tensors[name])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["v32", "v4"])
def test_graphs_follow_picks_lengths_lines_padding_and_the_host_cache(backend, format):
    twins, generator = Twins(backend, make_tiers(6, 256, 700, format)), seeded("cpu")
    graphs = {rows: Replayer(twins.got) for rows in (2, 5)}
    for step in range(24):
        rows = 2 if step % 3 == 0 else 5
        lengths = torch.randint(1, 700 if step > 1 else 200, (rows,), generator=generator)
        picks = (torch.rand(rows, 128, generator=generator) * lengths[:, None]).int()
        lines, num_rows = torch.randperm(6, generator=generator)[:rows], [rows - step % 2]
        twins.step(picks, lengths, f"replay {step}", graphs[rows], table_rows=lines, num_rows=num_rows)
        for tiers in (twins.got, twins.expected):
            tiers.host_cache.add_(1)
        twins.expected.fill_held_entries()
        twins.got.cache.copy_(twins.expected.cache)
        twins.reset([step % 6])


@pytest.mark.gpu
def test_calls_run_on_the_current_stream_even_if_host_memory_comes_first(backend):
    twins = Twins(backend, make_tiers(1, 64, 200, "v32"))
    got, expected = twins.got, twins.expected
    picks, lengths = torch.arange(50)[None], torch.tensor([200])
    late_picks, inputs = placed(-torch.ones_like(picks), backend.device), (picks.cuda(), lengths.cuda())
    backup = placed(expected.host_cache, backend.device, pinned=True)
    targets = inputs[0] + 100
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        late_picks.copy_(inputs[0])
        slots = got.swap(late_picks, inputs[1])
        kvsieve.copy_mla_tokens(backup, got.cache, targets, slots)
    torch.cuda.synchronize()
    wanted = expected.swap(picks, lengths, reference.swap_in)
    assert_same(slots.cpu(), wanted, "slots")
    twins.compare("on a side stream")
    reference.copy_mla_tokens(expected.host_cache, expected.cache, picks + 100, wanted)
    assert_same_memory(backup, expected.host_cache, "backup")


def test_offsets_past_four_gigabytes(backend):
    memory = backend.uninitialised(2**32 + 656, torch.uint8)
    tiers = make_tiers(size=2, format="v32").to(backend.device)
    tiers.cache = memory.as_strided((3, 1, 656), (2**31, 656, 1))
    tiers.buffer_slots = torch.tensor([[2, 1, 0]], dtype=torch.int32, device=backend.device)
    picks = torch.tensor([[8, 30]], device=backend.device)
    assert tiers.swap(picks, picks.new_tensor([60])).tolist() == [[2, 1]]
    wanted = tiers.host_cache.flatten(0, 2)[tiers.host_slots(0, picks[0]).cpu()]
    assert torch.equal(torch.stack([tiers.cache[2, 0], tiers.cache[1, 0]]).cpu(), wanted)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_the_calls_trace_for_any_batch_size(backend, compiler):
    def step(calls, tiers, second, picks, lengths, fresh, mapping):
        calls.reset_swap_state(tiers.state, fresh, resident=1)
        sources = torch.empty_like(picks, dtype=torch.int32)
        slots = tiers.swap(picks, lengths, calls.swap_in, out_sources=sources)
        calls.copy_mla_tokens(second, tiers.host_cache, slots, sources)
        return calls.remap_slots(slots, mapping)

    torch.compiler.reset()
    compiled = torch.compile(step, backend=compiler, fullgraph=True, dynamic=True)
    tiers = make_tiers(6, 8, format="v32")
    tiers.cache = tiers.cache.contiguous()
    twins, second = Twins(backend, tiers), torch.zeros_like(tiers.cache)
    got_second = placed(second, backend.device)
    for rows in (3, 5, 2):
        picks = torch.randint(20, (rows, 7), generator=seeded("cpu", rows))
        twins.copy_to_both("cache", tiers.host_cache, tiers.buffer_slots[1, :1], tiers.host_slots(1, torch.tensor([0])))
        inputs = (picks, torch.full((rows,), 30), torch.tensor([1]), torch.arange(56).flip(0))
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            got = compiled(kvsieve, twins.got, got_second, *(tensor.to(backend.device) for tensor in inputs))
        assert_same(got.cpu(), step(reference, tiers, second, *inputs), "slots")
        twins.compare(f"{rows} rows")
        assert_same_memory(got_second, second, "the second cache")
