"""Contract point 8: the calls are registered ops that trace under torch.compile(fullgraph=True)."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import kvsieve
from kvsieve import reference
from support.checks import assert_same, assert_same_picks, expected_picks, poisoned, poisoned_picks, run_scores
from support.inputs import FORMATS, HEAD_DIM, causal, make_batch, make_prefill

pytestmark = pytest.mark.slow

K = 64
LENGTHS = [3000, 10, 200]


def compiled(function, compiler="aot_eager", **keywords):
    torch.compiler.reset()
    return torch.compile(function, backend=compiler, fullgraph=True, **keywords)


def test_results_that_the_calls_allocate(backend):
    def both(batch):
        return batch.call(kvsieve.index_topk, K, max_seq_len=100), batch.call(kvsieve.index_scores)

    batch = make_batch(backend.device, LENGTHS, rows_per_request=[2, 1])
    slots, scores = compiled(both)(batch)
    assert_same(slots, expected_picks(batch, K).slots, "slots", batch)
    assert_same(scores, run_scores(batch), "index_scores", batch)


def test_outputs_and_a_workspace_that_the_caller_passes(backend):
    def pick(batch, outputs, workspace):
        batch.call(kvsieve.index_topk, K, **outputs, workspace=workspace)

    pick = compiled(pick)
    for seed in range(2):
        batch = make_batch(backend.device, LENGTHS, seed=seed)
        picks = poisoned_picks(batch, K)
        pick(batch, picks.as_outputs(), backend.workspace)
        assert_same_picks(picks, expected_picks(batch, K), batch)


def test_one_graph_serves_every_batch_size_and_table_width(backend):
    def both(batch):
        return batch.call(kvsieve.index_topk, K), batch.call(kvsieve.index_scores)

    both = compiled(both, dynamic=True)
    for stance, lengths in [("default", LENGTHS), ("fail_on_recompile", [500, 70, 0, 900, 1])]:
        batch = make_batch(backend.device, lengths, heads=24)
        with torch.compiler.set_stance(stance):
            slots, scores = both(batch)
        assert_same(slots, expected_picks(batch, K).slots, "slots", batch)
        assert_same(scores, run_scores(batch), "index_scores", batch)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_every_format(backend, format):
    def both(batch):
        return batch.call(kvsieve.index_topk, K), batch.call(kvsieve.index_scores)

    batch = make_prefill(backend.device, causal(7, 300), [10], heads=8, format=format)
    slots, scores = compiled(both)(batch)
    assert_same(slots, expected_picks(batch, K).slots, "slots", batch)
    assert_same(scores, run_scores(batch), "index_scores", batch)


@pytest.mark.parametrize(("format", "compiler"), [("fp8", "aot_eager"), ("fp4", "aot_eager"), ("fp8", "inductor")])
def test_one_graph_gathers_and_picks_for_every_size(backend, format, compiler):
    def prefill(batch, key_indptr, flat):
        keys = kvsieve.gather_keys(batch.cache, batch.block_table, key_indptr, len(flat.keys))
        inputs = (batch.query, *keys, batch.weights, flat.starts, flat.ends)
        return kvsieve.index_topk_flat(*inputs, K, offsets=flat.starts), kvsieve.index_scores_flat(*inputs)

    prefill = compiled(prefill, compiler, dynamic=True)
    for stance, rows, lengths in [("default", 7, [300, 100]), ("fail_on_recompile", 11, [700, 90, 200, 65])]:
        batch = make_prefill(backend.device, *[causal(rows, n) for n in lengths], heads=24, format=format)
        flat = batch.flat(gap=0)
        with torch.compiler.set_stance(stance):
            picks, scores = prefill(batch, batch.ints([0, *lengths]).cumsum(0), flat)
        assert_same(picks, flat.call(kvsieve.index_topk, K, offsets=flat.starts), "picks", flat)
        assert_same(scores, run_scores(flat), "index_scores_flat", flat)


@pytest.mark.parametrize(("format", "layout"), [("fp8", "plain"), ("fp4", "plain"), ("fp8", "preshuffled")])
def test_a_cache_and_a_workspace_made_inside_the_graph(backend, format, layout):
    def make(keys, slots):
        cache = kvsieve.new_cache(2, 16, format=format, device=keys.device)
        kvsieve.store_keys(cache, keys, slots, layout=layout)
        return cache, kvsieve.new_workspace(keys.device)

    keys, slots = torch.ones(3, HEAD_DIM, device=backend.device), torch.arange(15, 18, device=backend.device)
    cache, workspace = compiled(make)(keys, slots)
    expected = reference.new_cache(2, 16, format=format, device=backend.device)
    reference.store_keys(expected, keys, slots, layout=layout)
    assert torch.equal(cache, expected) and torch.equal(workspace, backend.workspace)


def test_inductor_keeps_a_store_before_the_call_that_reads_it(backend):
    def step(batch, keys, slots):
        kvsieve.store_keys(batch.cache, keys, slots)
        return batch.call(kvsieve.index_topk, K)

    batch = make_batch(backend.device, LENGTHS)
    keys, slots = torch.zeros(3000, HEAD_DIM, device=backend.device), batch.slots()[0].contiguous()
    got = compiled(step, "inductor")(batch, keys, slots)
    assert_same(got[:1], slots[None, :K], "the slots of a row whose keys are now all equal")
    assert_same(got, expected_picks(batch, K).slots, "slots", batch)


@pytest.mark.parametrize(
    "op",
    [
        "index_topk",
        "index_scores",
        "index_topk_flat",
        "index_scores_flat",
        "gather_keys",
        "store_keys",
        "new_cache",
        "new_workspace",
    ],
)
def test_opcheck(backend, monkeypatch, op):
    # The schema check compares each input before and after with allclose, which PyTorch lacks for float8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **keywords: allclose(a.float(), b.float(), **keywords))
    batch = make_batch(backend.device, LENGTHS, heads=8)
    inputs = (*batch.tensors().values(), None, None, None)
    flat, picks = batch.flat(gap=0), poisoned_picks(batch, K)
    flat_inputs = (*flat.tensors().values(), None, None)
    arguments = {
        "index_topk": (*inputs, K, *picks, None),
        "index_scores": (*inputs, True, poisoned(backend.device, 3, batch.table_keys), None),
        "index_topk_flat": (*flat_inputs, flat.starts.clone(), K, picks.slots, picks.scores, None),
        "index_scores_flat": (*flat_inputs, True, poisoned(backend.device, 3, len(flat.keys)), None),
        "gather_keys": (
            batch.cache,
            batch.block_table,
            batch.ints([0, 3000, 3010, 3210]),
            None,
            False,
            flat.keys,
            flat.scales,
        ),
        "store_keys": (batch.cache, torch.ones(2, HEAD_DIM, device=backend.device), batch.ints([3, 70]), False),
        "new_cache": (3, 16, backend.device),
        "new_workspace": (backend.device,),
    }
    results = torch.library.opcheck(getattr(torch.ops.kvsieve, op).default, arguments[op])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("view", ["whole", "one layer, reshaped"])
def test_a_store_through_a_view_of_a_float8_pool_does_not_copy_the_pool(backend, view):
    def store(pool, keys, slots):
        cache = pool.view(torch.uint8) if view == "whole" else pool.view(torch.uint8)[2:].view(2, -1)
        kvsieve.store_keys(cache, keys, slots)

    pool, expected = (kvsieve.new_cache(4, device=backend.device).view(torch.float8_e4m3fn) for _ in range(2))
    keys, slots = torch.ones(2, HEAD_DIM, device=backend.device), torch.tensor([3, 70], device=backend.device)
    _, (code,) = run_and_get_code(compiled(store, "inductor"), pool, keys, slots)
    store(expected, keys, slots)
    assert torch.equal(pool.view(torch.uint8), expected.view(torch.uint8))
    body = code[code.index("def call(") : code.index("def get_args" if "def get_args" in code else "def benchmark")]
    assert "empty_strided" not in body and "_fused_" not in body


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_serves_every_softmax_scale(backend, compiler):
    def attend(q, kv, slots, scale):
        return kvsieve.sparse_mla_attention(q, None, kv, None, slots, scale)[0]

    generator = torch.Generator().manual_seed(0)
    q, kv = (torch.randn(1, n, 512, generator=generator).bfloat16().to(backend.device) for n in (4, 64))
    slots, traced = torch.arange(64, device=backend.device)[None], compiled(attend, compiler)
    for index, scale in enumerate([0.07, 0.08, 0.09, 0.1]):
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            assert torch.equal(traced(q, kv, slots, scale), attend(q, kv, slots, scale))
