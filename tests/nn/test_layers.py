"""The indexer layers inside an engine: batches, streams, graphs and bad arguments."""

import copy
import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake

import kvsieve
from support.layer_inputs import CONFIGS, LAYERS, SIZES, Engine, make_engine, randomise
from support.prepare_inputs import assert_same_bytes

DEEPSEEK = pytest.mark.parametrize("model", LAYERS)
# Mistral's norm of the hidden states makes its queries' projection depend on the order of its sums.
EVERY_MODEL = pytest.mark.parametrize("model", [*LAYERS, *(model for model in CONFIGS if model != "mistral")])
ONE_OF_EACH_KIND = pytest.mark.parametrize("model", [*LAYERS, "glm5_next", "qwen", "minimax"])

PROMPTS = [(0, 0, 70), (1, 0, 47), (2, 0, 3)]
DECODE = [(0, 70, 1), (1, 47, 1), (2, 3, 1)]


def assert_same_engines(got, expected):
    __tracebackhide__ = True
    for name, tensor in got.memory.items():
        assert_same_bytes(tensor, expected.memory[name], name)


def prefilled(model, device, count=2, **keywords):
    engines = [make_engine(model, device, **keywords) for _ in range(count)]
    for engine in engines:
        engine.run(PROMPTS)
    return engines


@pytest.mark.parametrize("format", ["fp8", "fp4"])
@EVERY_MODEL
def test_prefill_chunks_and_decode_give_the_same_cache_and_picks(backend, model, format):
    whole, chunked, decoded = (make_engine(model, backend.device, format=format) for _ in range(3))
    expected = whole.run([(0, 0, 61), (1, 0, 61)]).view(2, 61, -1)
    assert (expected[:, -1, :8] >= 0).all()

    for first, count in [(0, 2), (2, 27), (29, 1), (30, 31)]:
        picks = chunked.run([(1, first, count), (2, 0, 0), (0, first, count)]).view(2, count, -1)
        assert torch.equal(picks.flip(0), expected[:, first : first + count])
    for position in range(61):
        picks = decoded.run([(0, position, 1), (1, position, 1)], ragged=False)
        assert torch.equal(picks.flatten(1), expected[:, position])
    assert_same_engines(chunked, whole)
    assert_same_engines(decoded, whole)


@EVERY_MODEL
def test_rejected_drafts_change_no_later_pick(backend, model):
    plain, drafting = prefilled(model, backend.device)
    for first in range(70, 90, 2):
        batch = drafting.batch([(0, first, 7)])
        batch["x"][2:] = 1
        assert torch.equal(drafting.layer(**batch)[:2], plain.run([(0, first, 2)]))


@DEEPSEEK
def test_prefix_groups_change_no_pick_and_bad_ones_store_no_key(backend, model):
    grouped, plain = prefilled(model, backend.device)
    batch = grouped.batch(DECODE, ragged=False)
    keys = (batch["positions"] + 1) // grouped.layer.tokens_per_key
    groups = kvsieve.find_prefix_groups(keys, batch["block_table"], 16, table_rows=batch["table_rows"])
    with pytest.raises(ValueError, match=re.escape("prefix_groups has shape [2, 2], expected [3, 2]")):
        grouped.layer(**batch, prefix_groups=groups[:2])
    assert_same_engines(grouped, plain)
    assert torch.equal(grouped.layer(**batch, prefix_groups=groups), plain.run(DECODE, ragged=False))


@DEEPSEEK
def test_positions_come_beside_the_slots(backend, model):
    engine = make_engine(model, backend.device, torch.bfloat16)
    slots, positions = engine.run([(1, 0, 60)], return_positions=True)
    seen = (torch.arange(60, device=backend.device) + 1) // engine.layer.tokens_per_key
    assert torch.equal((positions >= 0).sum(dim=1), seen.clamp(max=8)) and (positions < seen[:, None]).all()
    expected = engine.memory["block_table"][1, positions // 16] * 16 + positions % 16
    assert torch.equal(slots, expected.masked_fill(positions < 0, -1).int())

    out, out_positions = torch.empty_like(slots), torch.empty_like(slots)
    assert engine.run([(1, 0, 60)], out=out, out_positions=out_positions, workspace=backend.workspace) is out
    assert torch.equal(out, slots) and torch.equal(out_positions, positions)


@EVERY_MODEL
def test_the_key_branch_can_run_apart(backend, model):
    together, apart, skipped = (make_engine(model, backend.device) for _ in range(3))
    batch = apart.batch(PROMPTS)
    apart.layer.write_keys(**{name: value for name, value in batch.items() if name != "q_lora"})
    assert torch.equal(apart.layer(**batch, skip_compressor=True), together.run(PROMPTS))
    assert_same_engines(apart, together)

    skipped.run(PROMPTS, skip_compressor=True, state=None)
    assert not skipped.memory["cache"].view(torch.uint8).any()


@EVERY_MODEL
def test_padded_rows_and_empty_batches_pick_and_store_nothing(backend, model):
    padded, plain = prefilled(model, backend.device)
    batch = padded.batch(DECODE, ragged=False)
    batch["positions"][1], batch["x"][1] = -1, torch.nan
    picks = padded.layer(**batch)
    assert torch.equal(picks[::2], plain.run(DECODE[::2], ragged=False)) and (picks[1] == -1).all()
    assert padded.run([]).shape == (0, *picks.shape[1:])
    assert_same_engines(padded, plain)


@pytest.mark.parametrize("model", [*LAYERS, "qwen", "minimax"])
def test_a_layer_traces(backend, model):
    traced, eager = prefilled(model, backend.device)
    torch.compiler.reset()
    traced.layer = torch.compile(traced.layer, backend="aot_eager", fullgraph=True)
    for pieces in (DECODE, [(0, 71, 9), (2, 4, 30)]):
        got, expected = (engine.run(pieces, return_positions=model in LAYERS) for engine in (traced, eager))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert_same_engines(traced, eager)


@DEEPSEEK
def test_casts_and_moves_keep_the_float32_parameters_and_share_the_table(backend, model):
    layer = make_engine(model, "cpu").layer
    cast = copy.deepcopy(layer).to(backend.device, torch.bfloat16)
    for name, parameter in cast.named_parameters():
        is_kept = "norm" in name or "ape" in name
        assert (parameter.dtype, parameter.device) == (torch.float32 if is_kept else torch.bfloat16, backend.device)
        assert torch.equal(parameter.float().cpu(), layer.get_parameter(name))
    assert (cast.rotation.table.dtype, cast.rotation.table.device) == (torch.float32, backend.device)
    assert layer.to(backend.device).rotation.table is make_engine(model, backend.device).layer.rotation.table


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@DEEPSEEK
def test_autocast_changes_no_pick_while_the_projections_are_exact(backend, model, dtype):
    cast, plain = (make_engine(model, backend.device, dtype) for _ in range(2))
    expected = plain.run(PROMPTS), plain.run(DECODE, ragged=False)
    step = cast.batch(DECODE, ragged=False)
    step["x"], step["q_lora"] = step["x"].half(), step["q_lora"].float()
    with torch.autocast(backend.device.type, torch.float16):
        assert torch.equal(cast.run(PROMPTS), expected[0])
        cast.layer.write_keys(**{name: value for name, value in step.items() if name != "q_lora"})
        assert torch.equal(cast.layer(**step, skip_compressor=True), expected[1])
    assert_same_engines(cast, plain)


@DEEPSEEK
def test_fake_and_real_layers_do_not_share_a_table(backend, model):
    def make():
        return LAYERS[model]({**SIZES, "max_position_embeddings": 333}, device=backend.device)

    with FakeTensorMode():
        first = make()
    real = randomise(make())
    with FakeTensorMode():
        second = make()
    assert is_fake(first.rotation.table) and is_fake(second.rotation.table)
    assert (Engine(real).run(PROMPTS)[69] >= 0).all()
    first.load_state_dict(real.state_dict(), assign=True)
    assert first.rotation.table is real.rotation.table


BAD_ARGUMENTS = [
    ("x", lambda x: x[:, :100], ValueError, "x has shape [120, 100], expected [rows, 192]"),
    ("x", lambda x: x[None], ValueError, "x has shape [1, 120, 192]"),
    ("x", lambda x: x.half(), TypeError, "x has dtype torch.float16"),
    ("q_lora", lambda q_lora: q_lora[1:], ValueError, "q_lora has shape [119, 160], expected [120, 160]"),
    ("q_lora", lambda q_lora: None, TypeError, "q_lora has type NoneType"),
    ("positions", lambda positions: positions[1:], ValueError, "positions has shape [119]"),
    ("cache", lambda cache: None, TypeError, "cache has type NoneType"),
    ("block_table", lambda table: table[0], ValueError, "block_table has shape [10]"),
    ("max_seq_len", lambda _: -1, ValueError, "max_seq_len is -1"),
    ("out", lambda _: [], TypeError, "out has type list"),
    ("streams", lambda _: [1], TypeError, "streams holds a int"),
    ("q_lora_ready", lambda _: True, TypeError, "q_lora_ready has type bool"),
]


@DEEPSEEK
def test_a_bad_argument_is_named_and_no_key_is_stored(backend, model):
    engine = make_engine(model, backend.device)
    batch = engine.batch(PROMPTS)
    narrow = torch.empty(120, 7, dtype=torch.int32, device=backend.device)
    cases = [
        *((name, edit(batch.get(name)), error, message) for name, edit, error, message in BAD_ARGUMENTS),
        ("out", narrow, ValueError, "out has shape [120, 7]"),
        ("out_positions", narrow, ValueError, "out_positions has shape [120, 7]"),
        ("workspace", narrow, TypeError, "workspace has dtype int32"),
        ("state", None, TypeError, "state is missing") if model == "v4" else ("state", narrow, ValueError, "got state"),
    ]
    if backend.is_gpu:
        cases.append(("workspace", backend.workspace[:64], ValueError, "workspace has 64 bytes"))
    for name, value, error, message in cases:
        with pytest.raises(error, match=re.escape(message)):
            engine.layer(**{**batch, name: value})
    assert not engine.memory["cache"].any()


@pytest.mark.gpu
@pytest.mark.parametrize("num_streams", [0, 1, 2, 3])
@ONE_OF_EACH_KIND
def test_side_streams_wait_for_their_inputs_and_are_joined(backend, model, num_streams):
    forked, plain = (make_engine(model, backend.device) for _ in range(2))
    streams, producer = [torch.cuda.Stream() for _ in range(num_streams)], torch.cuda.Stream()
    batch = forked.batch(PROMPTS)
    forked.layer(**batch, streams=streams)  # so that no first use of a stream holds the host back below
    forked.memory["cache"].view(torch.uint8).zero_()
    x, q_lora = (batch[name] if batch[name] is None else torch.zeros_like(batch[name]) for name in ("x", "q_lora"))
    torch.cuda.synchronize()

    with torch.cuda.stream(producer):
        torch.cuda._sleep(40_000_000)
        if q_lora is not None:
            q_lora.copy_(batch["q_lora"])
        ready = producer.record_event()
    torch.cuda._sleep(10_000_000)
    x.copy_(batch["x"])
    picks = forked.layer(**{**batch, "x": x, "q_lora": q_lora}, streams=streams, q_lora_ready=ready)
    assert torch.equal(picks, plain.run(PROMPTS))
    assert_same_engines(forked, plain)


@pytest.mark.gpu
@pytest.mark.parametrize("num_streams", [0, 3])
@pytest.mark.parametrize("ragged", [False, True], ids=["decode", "ragged"])
@ONE_OF_EACH_KIND
def test_a_graph_with_padded_rows_follows_its_inputs(backend, model, ragged, num_streams):
    captured, eager = prefilled(model, backend.device)
    streams, capturing = [torch.cuda.Stream() for _ in range(num_streams)], torch.cuda.Stream()
    static = captured.batch([(request, 0, 4 if ragged else 1) for request in range(3)], ragged)
    static["positions"].fill_(-1)
    torch.cuda.synchronize()
    with torch.cuda.stream(capturing):
        captured.layer(**static, streams=streams)  # as engines do, for the matrix products' sake
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=capturing):
        picks = captured.layer(**static, streams=streams)

    count = 3 if ragged else 1
    for step in range(6):
        pieces = [(1, 47 + count * step, count), (0, 70 + count * step, count)]
        batch, rows = eager.batch(pieces, ragged), 2 * count
        for name in ("x", "q_lora", "positions"):
            if batch[name] is not None:
                static[name][:rows] = batch[name]
        static["table_rows"][:2] = batch["table_rows"]
        if ragged:
            static["q_indptr"][:3], static["q_indptr"][3] = batch["q_indptr"], rows
        graph.replay()
        assert torch.equal(picks[:rows], eager.layer(**batch)) and (picks[rows:] == -1).all()
    assert_same_engines(captured, eager)


def fix_projections(layer, x, q_lora):
    """Has each projection return its result for these inputs from now on, and launch nothing."""
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            result = module(q_lora if module is layer.wq_b else x)
            module.forward = lambda _, fixed=result: fixed


def count_launches(call):
    """The kernels, copies and fills that a call puts on the device, after its first time."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


@pytest.mark.gpu
@DEEPSEEK
def test_a_decode_step_takes_two_launches_beside_its_projections(backend, model):
    (engine,) = prefilled(model, backend.device, 1)
    batch, workspace, streams = engine.batch(DECODE, ragged=False), backend.workspace, [torch.cuda.Stream()]
    fix_projections(engine.layer, batch["x"], batch["q_lora"])
    assert count_launches(lambda: engine.layer(**batch, workspace=workspace)) == 2
    assert count_launches(lambda: engine.layer(**batch, workspace=workspace, streams=streams)) == 3
    assert count_launches(lambda: engine.layer(**batch)) <= 3
