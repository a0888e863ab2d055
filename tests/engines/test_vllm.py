"""With the plug-in, vLLM's indexer gives the reference's picks, as positions. Without it, nothing changes."""

import dataclasses
import importlib.metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import workers
from steps import DECODE, POISON, K, assert_picks, logged, make_model, make_step, requests_of

from kvsieve.integrations._versions import UnsupportedError, changed_names, read_record

DECODE_FORMS = ("native", "flattened", "varlen")
MIXED = ((1, 700), (1, 20), (70, 70), (33, 900), (90, 400))


@pytest.fixture(scope="module")
def engine(entry_points):
    """The class `Engine`, after vLLM's loader has run."""
    workers.load("vllm")
    from vllm_steps import Engine

    return Engine


@pytest.mark.parametrize("form", DECODE_FORMS)
@pytest.mark.parametrize(("tokens_per_key", "format"), [(1, "fp8"), (4, "fp8"), (4, "fp4")])
def test_decode(engine, form, tokens_per_key, format):
    step = make_step(*DECODE, tokens_per_key=tokens_per_key, format=format)
    assert_picks(engine(decode=form, tokens_per_key=tokens_per_key, fp4=format == "fp4").run(step), step.positions)


@pytest.mark.parametrize("form", DECODE_FORMS)
@pytest.mark.parametrize("tokens_per_key", [1, 4])
@pytest.mark.parametrize("next_n", [2, 3])
def test_speculative_rows_share_their_reads(engine, calls, form, tokens_per_key, next_n):
    step = make_step((next_n, 1000), (next_n, K + 1), (next_n, 257), tokens_per_key=tokens_per_key)
    assert_picks(engine(next_n=next_n, decode=form, tokens_per_key=tokens_per_key).run(step), step.positions)
    assert [requests_of(call) for call in calls] == [3]


@pytest.mark.parametrize("form", DECODE_FORMS)
def test_requests_with_different_numbers_of_drafts(engine, form):
    step = make_step((3, 1000), (1, 300), (2, 129), (3, 500), (40, 200))
    assert_picks(engine(next_n=3, decode=form).run(step), step.positions)


def test_uneven_requests_in_native_form_keep_their_causal_lengths(engine):
    from vllm.v1.attention.backends.mla import indexer as backend

    step = make_step((3, 1000), (1, K), (2, K))
    vllm = engine(next_n=3)
    with mock.patch.object(backend, "split_decodes_and_prefills", return_value=(3, 0, 6, 0)):
        metadata = vllm.build(step)
    assert metadata.decode.requires_padding
    assert_picks(vllm.run(step, metadata), step.positions)


@pytest.mark.parametrize("form", DECODE_FORMS)
@pytest.mark.parametrize("next_n", [1, 2])
def test_a_full_graphs_padded_requests_come_back_empty(engine, form, next_n):
    step = make_step((next_n, 1000), (next_n, 300), (0, 0), (0, 0))
    vllm = engine(next_n=next_n, decode=form)
    assert_picks(vllm.run(step, vllm.build(step, 2 * next_n), extra_rows=2 * next_n), step.positions)


@pytest.mark.parametrize("form", DECODE_FORMS)
def test_metadata_from_capture_serves_a_later_padded_step(engine, form):
    """A replay repeats the host's choices at capture, on buffers that the builder has refilled."""
    vllm = engine(next_n=3, decode=form)
    captured = vllm.build(make_step(*[(3, 5)] * 4))
    step = make_step((3, 1000), (3, 300), (3, 64), (0, 0), seed=1)
    vllm.build(step, 3)
    assert_picks(vllm.run(step, captured, extra_rows=3), step.positions)


@pytest.mark.parametrize("form", ["flattened", "varlen"])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("captured_rows", [(2, 2, 2, 2), (3, 3, 1, 1), (1,) * 8])
def test_a_replay_may_divide_its_rows_otherwise_than_the_capture(engine, form, adaptive, captured_rows):
    vllm = engine(next_n=3, decode=form, adaptive=adaptive, tokens_per_key=4)
    captured = vllm.build(make_step(*[(rows, 5) for rows in captured_rows], tokens_per_key=4))
    padding = [(0, 0)] * (len(captured_rows) - 3)
    step = make_step((3, 1000), (1, 600), (3, 700), *padding, tokens_per_key=4, seed=1)
    vllm.build(step, 1)
    assert_picks(vllm.run(step, captured, extra_rows=1), step.positions)


def test_the_graph_of_a_drafters_step_serves_later_requests(engine):
    """Its replays update the metadata without building it."""
    vllm = engine(next_n=3, decode="flattened", adaptive=True)
    captured = vllm.build(make_step(*[(1, 5)] * 3))
    step = make_step((1, 1000), (1, 300), (0, 0), seed=1)
    vllm.refill(step)
    vllm.builder.update_draft_decode_metadata(captured)
    assert_picks(vllm.run(step, captured, extra_rows=1), step.positions)


@pytest.mark.parametrize(("tokens_per_key", "format"), [(1, "fp8"), (4, "fp8"), (4, "fp4")])
def test_chunked_prefill_beside_decode_in_a_padded_piecewise_graph(engine, calls, tokens_per_key, format):
    step = make_step(*MIXED, tokens_per_key=tokens_per_key, format=format)
    picks = engine(tokens_per_key=tokens_per_key, fp4=format == "fp4").run(step, extra_rows=5)
    assert_picks(picks, step.positions)
    assert len(calls) == 2
    assert requests_of(calls[0]) == 3


def test_prompts_too_short_for_a_compressed_key(engine):
    step = make_step((3, 3), (9, 500), (2, 2), (2, 3), (7, 300), (3, 3), tokens_per_key=4)
    assert_picks(engine(tokens_per_key=4).run(step), step.positions)
    step = make_step((3, 3), (2, 2), tokens_per_key=4)
    assert_picks(engine(tokens_per_key=4).run(step), step.positions)


def test_the_chunks_of_a_long_request_become_one_call(engine, calls, monkeypatch):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "0")
    step = make_step((5, 900), (4, 300))
    vllm = engine()
    metadata = vllm.build(step)
    assert len(metadata.prefill.chunks) == 9
    assert_picks(vllm.run(step, metadata), step.positions)
    assert len(calls) == 2


def test_a_rank_scores_only_its_share_of_the_rows(engine):
    step, own = make_step((40, 900), (30, 300)), torch.tensor([*range(20, 40), *range(60, 70)])
    vllm = engine()
    metadata = vllm.build(make_step((20, 900), (10, 300)))
    metadata.prefill.chunks[0].block_table = step.batch.block_table
    metadata.prefill.shardq_gather_indices = own
    assert_picks(vllm.run(step, metadata), step.positions[own])


def test_attention_turns_the_picks_into_the_references_slots(engine):
    from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index as to_slots

    step = make_step((1, 700), (6, 400), (3, 20))
    picks = engine().run(step)
    slots = to_slots(step.request_of_row.int(), step.batch.block_table, picks, NUM_TOPK_TOKENS=K, BLOCK_N=16)
    assert_picks(slots, step.slots)


def test_new_keys_are_stored_before_they_are_scored(engine):
    """vLLM's store is a CUDA kernel, so this one writes the step's cache into an empty one."""
    step = make_step((1, 700), (6, 400))
    empty = dataclasses.replace(step, batch=step.batch.replace(cache=torch.zeros_like(step.batch.cache)))
    with mock.patch("vllm._custom_ops.indexer_k_quant_and_cache") as store:
        store.side_effect = lambda keys, cache, *rest: cache.copy_(step.batch.cache.flatten(2))
        picks = engine(skip_k_cache_insert=False).run(empty, keys=torch.zeros(7, 128))
    assert store.call_count == 1
    assert_picks(picks, step.positions)


def test_a_prefill_that_attends_densely_is_not_scored(engine, monkeypatch):
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    vllm = engine()
    vllm.layer.dense_mha_metadata_layer_name = "attention"
    dense = SimpleNamespace(prefill=SimpleNamespace(route=SparseMLAPrefillRoute.DENSE_MHA), num_decode_tokens=0)
    assert (vllm.run(make_step((30, 30)), attention=dense) == POISON).all()


def test_the_profiling_run_picks_nothing(engine):
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))
    step, vllm = make_step((4, 100)), engine()
    with vllm.running(step, None):
        vllm.layer.forward_cuda(torch.empty(4, 1), step.batch.q, None, step.batch.weights)
    assert (vllm.picks == POISON).all()


def test_a_compiled_layer_calls_the_op_at_which_vllm_splits_its_graphs(engine):
    from vllm.config import CompilationConfig

    ops = []

    def record(graph, inputs):
        ops.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph

    vllm = engine()
    compiled = torch.compile(vllm.layer.forward_cuda, backend=record, fullgraph=True)
    for step in (make_step(*MIXED), make_step((1, 500), (1, 90))):
        assert_picks(vllm.run(step, forward=compiled), step.positions)
    assert {op.replace(".", "::") for op in ops} == {"vllm::sparse_attn_indexer"}
    assert "vllm::sparse_attn_indexer" in CompilationConfig._attention_ops


def test_a_breakable_graph_leaves_the_whole_call_to_its_replays(engine):
    from vllm.compilation import breakable_cudagraph as graphs

    step, vllm = make_step(*MIXED), engine()
    metadata = vllm.build(step)
    with (
        mock.patch.object(graphs.BreakableCUDAGraphCapture, "current") as capture,
        mock.patch.object(graphs, "_weak_ref_capture_arg", lambda argument: argument),
    ):
        capture.return_value.add_eager.return_value = vllm.picks
        assert (vllm.run(step, metadata) == POISON).all()
    [replay] = [call.args[0] for call in capture.return_value.add_eager.call_args_list]
    assert_picks(vllm.run(step, metadata, forward=lambda *inputs: replay()), step.positions)


def test_the_direct_call_of_deepseek_v32_and_glm5(engine):
    from vllm.models.deepseek_v32 import attention

    step, vllm = make_step(*MIXED), engine()

    def forward(hidden, q, keys, weights):
        attention.sparse_attn_indexer(
            hidden, vllm.layer.k_cache.prefix, vllm.layer.k_cache.kv_cache, q, None, keys, weights, 128, "ue8m0", K,
            128, 4096, 4096, vllm.picks, skip_k_cache_insert=True, use_pcp=False, pcp_shard_decode_requests=False,
            dense_mha_metadata_layer_name="", skip_topk_buffer_clear=True,
        )  # fmt: skip

    assert_picks(vllm.run(step, forward=forward), step.positions)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dcp_size": 2}, "--decode-context-parallel-size above 1"),
        ({"head_dim": 64}, "head dimension of 64"),
        ({"topk_tokens": 8193}, "index_topk=8193"),
    ],
)
def test_an_unsupported_layer_is_refused_as_it_is_built(engine, keywords, message):
    with pytest.raises(UnsupportedError, match=f"vLLM plug-in does not support .*{message}.*Unset KVSIEVE_PLUGIN"):
        engine(**keywords)


def test_a_subclass_with_kernels_of_its_own_is_refused(engine):
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

    subclass = type("OtherIndexer", (SparseAttnIndexer,), {})
    with pytest.raises(UnsupportedError, match="OtherIndexer"):
        engine(layer_class=subclass)


@pytest.mark.parametrize(
    ("fact", "message"),
    [
        ("vllm.utils.deep_gemm.mqa_logits_use_mx_scales", "UE8M0 scales"),
        ("vllm.platforms.interface.Platform.is_rocm", "platforms other than CUDA"),
    ],
)
def test_an_unsupported_device_is_refused(engine, fact, message):
    from kvsieve.integrations.vllm import _refusals

    vllm = engine()
    _refusals._check_once.cache_clear()
    step = make_step((1, 100))
    metadata = vllm.build(step)
    with mock.patch(fact, return_value=True), pytest.raises(UnsupportedError, match=message):
        vllm.run(step, metadata)


def test_full_graphs_for_prefills_are_refused_only_where_they_would_hold_our_indexer(engine):
    vllm = engine(next_n=3, decode="flattened", tokens_per_key=4)
    model = make_model("V4", vllm.layer)
    with pytest.raises(UnsupportedError, match=r"cudagraph_mode=FULL,.* Use FULL_AND_PIECEWISE"):
        vllm.start(model, "FULL")
    vllm.start(model, "FULL_DECODE_ONLY")
    vllm.start(model, "FULL", support="UNIFORM_BATCH")
    vllm.start(make_model("Dense"), "FULL")


@pytest.mark.parametrize("path", ["deepseek_v32.attention:DeepseekV32Indexer", "kimi_k3.nvidia.dsa:KimiK3DSAIndexer"])
def test_a_served_model_is_logged_once(engine, vllm_log, path):
    vllm, model = engine(), make_model("Served", f"vllm.models.{path}")
    if "v32" in path:
        model[0].indexer_op = vllm.layer
    vllm.start(model)
    vllm.start(model)
    assert logged(vllm_log) == [("INFO", "The sparse-attention indexer picks its keys with kvsieve.")]


@pytest.mark.parametrize(
    "path",
    [
        "minimax_m3.common.indexer:MiniMaxM3Indexer",
        "qwen4_exp.nvidia.qsa_indexer:QSAIndexer",
    ],
)
def test_an_indexer_that_is_left_to_vllm_is_named_once(engine, vllm_log, path):
    vllm, model = engine(), make_model("Other", *[f"vllm.models.{path}"] * 2)
    vllm.start(model)
    vllm.start(model)
    name = path.partition(":")[2]
    assert logged(vllm_log) == [("WARNING", f"kvsieve does not serve {name} in Other: vLLM's own kernels pick there.")]


def test_a_model_without_an_indexer_gets_a_warning(engine, vllm_log):
    engine().start(make_model("Dense", torch.nn.Linear(1, 1)))
    warning = "kvsieve finds no indexer that it serves in Dense, which runs on vLLM's own kernels."
    assert logged(vllm_log) == [("WARNING", warning)]


def test_vllms_fused_decode_gets_a_warning(engine, vllm_log):
    vllm = engine()
    vllm.config.kernel_config.monokernel = True
    vllm.start(make_model("Served", vllm.layer))
    level, text = logged(vllm_log)[-1]
    assert level == "WARNING" and "--monokernel" in text


def picks_are_the_references():
    from vllm_steps import Engine

    step = make_step(*MIXED)
    return torch.equal(Engine().run(step), step.positions)


def test_a_spawned_worker_loads_the_plug_in(entry_points):
    assert workers.in_worker(workers.load_and_call, "vllm", __name__, "picks_are_the_references", plugin="1")


def test_installing_alone_does_not_even_import_kvsieve(entry_points):
    assert workers.in_worker(workers.load, "vllm", plugin="") == {"kvsieve_plugins"}


def test_an_earlier_version_stops_the_engine_before_anything_is_changed(entry_points):
    refusal = workers.in_worker(workers.load_under_version, "vllm", "0.35.0", plugin="1")
    assert refusal == ("UnsupportedError", "kvsieve supports vllm>=0.36.0, but 0.35.0 is installed", [])


def test_the_record_of_what_we_rely_on_is_up_to_date():
    if importlib.metadata.version("vllm") != read_record("vllm").tested[-1]:
        pytest.skip("the digests are of another release")
    assert changed_names("vllm") == []
