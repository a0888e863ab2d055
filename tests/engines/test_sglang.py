"""With the plug-in, SGLang's indexers give the reference's picks, in the form that its attention expects."""

import dataclasses
import importlib
import importlib.metadata
from unittest import mock

import pytest
import torch
import workers
from steps import DECODE, DRAFTS, K, assert_picks, logged, make_model, make_step, requests_of

from kvsieve import reference
from kvsieve.integrations._versions import UnsupportedError, changed_names, read_record

PREFILL = ((70, 70), (1, 20), (33, 900), (90, 400))
FRESH_PROMPTS = ((70, 70), (130, 130))
OWN_ATTENTION = {"dsa_prefill_backend": "flashmla_sparse", "dsa_decode_backend": "tilelang"}

pytestmark = pytest.mark.usefixtures("without_sglangs_kernels")
sglang = workers.after_loading("sglang_steps")


@pytest.mark.parametrize("architecture", ["DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"])
@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("EXTEND", PREFILL), ("EXTEND", FRESH_PROMPTS)])
def test_paged_attention_gets_slots(sglang, architecture, mode, requests):
    step = make_step(*requests)
    with sglang.server():
        assert_picks(sglang.Dsa(architecture=architecture).run(step, mode, extra_rows=3), step.slots)


@pytest.mark.parametrize("mode", ["TARGET_VERIFY", "DRAFT_EXTEND_V2"])
def test_speculative_rows_share_their_reads(sglang, calls, mode):
    step = make_step(*DRAFTS)
    with sglang.server(speculative_num_draft_tokens=3):
        assert_picks(sglang.Dsa().run(step, mode, extra_rows=2), step.slots)
    assert [requests_of(call) for call in calls] == [3]


@pytest.mark.parametrize("mode", ["EXTEND", "MIXED"])
def test_attention_over_gathered_keys_gets_indices_into_them(sglang, mode):
    step = make_step(*PREFILL)
    with sglang.server(**OWN_ATTENTION):
        engine = sglang.Dsa(fp8_attention=True)
        picks = engine.run(step, mode, extra_rows=3)
    gathered_slots = engine.backend.forward_metadata.page_table_1_flattened
    assert_picks(torch.where(picks < 0, picks, gathered_slots[picks.long()]), step.slots)


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS), ("EXTEND", PREFILL)])
def test_an_unfused_top_k_gets_positions_as_from_sglangs_own(sglang, monkeypatch, mode, requests):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
    step = make_step(*requests)
    with sglang.server(speculative_num_draft_tokens=3, dsa_topk_backend="torch"):
        engine = sglang.Dsa()
        batch = engine.prepare(step, mode)
        picks = engine.pick(step, batch)
        scores = step.batch.call(reference.index_scores)
        own = engine.backend.get_indexer_metadata(sglang.LAYER, batch).topk_transform(scores, K)
    assert_picks(picks, step.positions)
    assert torch.equal(picks.sort().values, own.sort().values)


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS), ("EXTEND", PREFILL)])
def test_longcat_keeps_the_ends_of_a_row_as_sglangs_own_does(sglang, monkeypatch, mode, requests):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
    step, config = make_step(*requests), {"index_init_tokens": 4, "index_local_tokens": 16, "index_k_norm_type": "rms"}
    with sglang.server(speculative_num_draft_tokens=3, dsa_topk_backend="torch"):
        engine = sglang.Dsa(architecture="LongcatFlashForCausalLM", **config)
        batch = engine.prepare(step, mode)
        picks = engine.pick(step, batch)
        scores = engine.indexer._mask_init_and_local_tokens(
            step.batch.call(reference.index_scores), step.batch.seq_lens.long()
        )
        own = engine.backend.get_indexer_metadata(sglang.LAYER, batch).topk_transform(scores, K)
    assert not torch.equal(picks, step.positions)
    assert torch.equal(picks.sort().values, own.sort().values)


def test_hisparse_gets_positions_in_decode(sglang):
    step = make_step(*DECODE)
    with sglang.server():
        engine = sglang.Dsa()
        batch = engine.prepare(step, "DECODE")
        engine.backend.hisparse_coordinator = object()
        assert_picks(engine.pick(step, batch), step.positions)


def test_a_piecewise_graphs_padded_buffer_is_filled_in_place(sglang):
    step = make_step(*PREFILL)
    buffer = torch.full((step.num_rows + 6, K), -1, dtype=torch.int32)
    with sglang.server():
        assert sglang.Dsa().run(step, "EXTEND", buffer, extra_rows=6) is buffer
    assert_picks(buffer, step.slots)


@pytest.mark.parametrize("is_fp4", [False, True])
@pytest.mark.parametrize(("mode", "requests"), [("DECODE", ((1, 3), (1, K))), ("EXTEND", ((K, K), (5, 20)))])
def test_short_rows_get_all_their_keys_without_queries(sglang, mode, requests, is_fp4):
    from sglang.srt.layers.attention.dsa.dsa_fp4_indexer import Fp4Indexer

    from kvsieve.integrations.sglang._dsa_selection import pick_all

    step = make_step(*requests, format="fp4" if is_fp4 else "fp8")
    with sglang.server():
        engine = sglang.Dsa(Fp4Indexer if is_fp4 else sglang.Indexer)
        batch = engine.prepare(step, mode)
        with sglang.forward_context(sglang.ForwardContext(engine.backend)):
            metadata = engine.backend.get_indexer_metadata(sglang.LAYER, batch)
            picks = pick_all(engine.indexer, batch, sglang.LAYER, torch.empty(step.num_rows + 2, 1), metadata, None)
    assert_picks(picks, step.slots)


def with_prepared_queries(engine, step):
    """This indexer has no RoPE, so SGLang prepares for it. That takes CUDA, so it is handed the step's queries."""
    engine.indexer.use_dsa_indexer_fusion = True
    engine.indexer._fused_q_prepare_and_store = lambda *_, **__: (step.batch.q, step.batch.weights[:, :, None])
    return engine.indexer


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS), ("EXTEND", PREFILL)])
def test_the_indexers_own_forward_reaches_the_plug_in(sglang, monkeypatch, mode, requests):
    step = make_step(*requests)
    x = torch.zeros(step.num_rows, 1)
    with sglang.server(speculative_num_draft_tokens=3):
        engine = sglang.Dsa()
        batch = engine.prepare(step, mode)
        monkeypatch.setattr("sglang.srt.layers.attention.dsa.dsa_indexer._is_cuda", True)
        with sglang.forward_context(sglang.ForwardContext(engine.backend)):
            assert_picks(with_prepared_queries(engine, step).forward_cuda(x, x, x, batch, sglang.LAYER), step.slots)


def test_the_op_at_which_prefill_graphs_split_reaches_the_plug_in(sglang, monkeypatch):
    from sglang.srt.layers.attention.dsa import dsa_prefill_cuda_graph as graphs
    from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import set_tc_piecewise_forward_context

    monkeypatch.setattr(graphs, "_is_cuda", True)
    step = make_step(*PREFILL)
    x, picks = torch.zeros(256, 1), torch.full((256, K), -1, dtype=torch.int32)
    with sglang.server():
        engine = sglang.Dsa()
        batch = engine.prepare(step, "EXTEND")
        indexers = {sglang.LAYER: with_prepared_queries(engine, step)}
        with (
            sglang.forward_context(sglang.ForwardContext(engine.backend)),
            set_tc_piecewise_forward_context(batch, [], None, [], [], dsa_indexers=indexers),
        ):
            # The op has a kernel for CUDA tensors only.
            op = torch.ops.sglang.pcg_dsa_indexer_prefill_split.default
            op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), sglang.LAYER, x, x, x, picks)
    assert_picks(picks, step.slots)


@pytest.mark.parametrize(("mode", "rows"), [("DECODE", 1), ("TARGET_VERIFY", 3), ("DRAFT_EXTEND_V2", 3)])
def test_a_graphs_metadata_serves_a_later_padded_step(sglang, mode, rows):
    """SGLang pads a batch with requests of the shortest length."""
    step = make_step((rows, 1000), (rows, 300), (rows, rows + 1), (rows, rows + 1))
    with sglang.server(speculative_num_draft_tokens=3):
        engine = sglang.Dsa()
        engine.backend.init_cuda_graph_state(4, 4 * rows)
        engine.backend.init_forward_metadata_out_graph(
            sglang.make_batch(make_step(*[(rows, 4)] * 4), mode), in_capture=True
        )
        captured = engine.backend.forward_metadata
        engine.load(step)
        batch = sglang.make_batch(step, mode)
        engine.backend.init_forward_metadata_out_graph(batch)
        assert engine.backend.forward_metadata is captured
        assert_picks(engine.pick(step, batch), step.slots)


def test_an_idle_rank_gets_empty_rows(sglang):
    step = make_step((1, 100))
    with sglang.server():
        engine = sglang.Dsa()
        batch = engine.prepare(step, "DECODE")
        metadata = engine.backend.forward_metadata
        engine.backend.forward_metadata = dataclasses.replace(
            metadata, dsa_extend_seq_lens_list=[], cache_seqlens_int32=metadata.cache_seqlens_int32[:0]
        )
        assert (engine.pick(step, batch, extra_rows=2) == -1).all()


@pytest.mark.parametrize("arguments", [{}, OWN_ATTENTION])
def test_a_rank_scores_only_its_share_of_the_rows(sglang, arguments):
    step = make_step(*PREFILL)
    with sglang.server(**arguments):
        engine = sglang.Dsa(fp8_attention=True)
        batch = engine.prepare(step, "EXTEND")
        expected = engine.pick(step, batch)
        bounds = [0, 80, 150, step.num_rows]
        engine.backend.forward_metadata = dataclasses.replace(engine.backend.forward_metadata, shard_q_bounds=bounds)
        with mock.patch(
            "kvsieve.integrations.sglang._dsa_selection.get_parallel", return_value=mock.Mock(attn_tp_rank=1)
        ):
            picks = engine.pick(step, batch)
    assert_picks(picks[80:], expected[80:150])
    assert (picks[:80] == -1).all()


@pytest.mark.parametrize("rank", [0, 3])
def test_a_context_parallel_rank_scores_every_fourth_row(sglang, monkeypatch, rank):
    """The request of one row belongs to another rank."""
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.layers.cp.interleave import InterleaveCPStrategy

    monkeypatch.setattr(dsa_backend, "can_dsa_prefill_cp_interleave", lambda batch: True)
    monkeypatch.setattr(dsa_backend, "get_cp_strategy", lambda: InterleaveCPStrategy(4))
    monkeypatch.setattr(InterleaveCPStrategy, "cp_rank", rank)
    step = make_step(*PREFILL)
    own = torch.arange(rank, step.num_rows, 4)
    share = dataclasses.replace(step, rows=[len(own)], batch=step.batch.replace(**step.batch.query_rows(own)))
    with sglang.server():
        engine = sglang.Dsa()
        assert_picks(engine.pick(share, engine.prepare(step, "EXTEND"), extra_rows=2), step.slots[own])


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS), ("EXTEND", PREFILL)])
def test_ernies_window_is_left_out_of_the_picks(sglang, mode, requests):
    from sglang.srt.layers.attention.ernie55_backend import Ernie5_5MlaAttnBackend

    step, window = make_step(*requests), 16
    with sglang.server(speculative_num_draft_tokens=3):
        engine = sglang.Dsa()
        batch = engine.prepare(step, mode)
        engine.backend.__class__ = Ernie5_5MlaAttnBackend
        engine.backend.window, engine.backend._read_rows = window, None
        picks = engine.pick(step, batch)
    before_window = step.batch.replace(seq_lens=(step.batch.seq_lens - window).clamp(min=0))
    assert_picks(picks, before_window.call(reference.index_topk, K))


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("EXTEND", ((5, 70), (3, 900)))])
def test_the_fp4_indexer(sglang, mode, requests):
    from sglang.srt.layers.attention.dsa.dsa_fp4_indexer import Fp4Indexer

    step = make_step(*requests, format="fp4")
    q = torch.randn(step.num_rows, 32, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    with sglang.server():
        engine = sglang.Dsa(Fp4Indexer)
        picks = engine.run(step, mode, q=q)
    values, scales = engine.indexer._quantize_fp4(q)
    assert_picks(picks, step.batch.replace(q=values, q_scales=scales).call(reference.index_topk, K))


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS)])
def test_decode_compiles_into_one_graph(sglang, mode, requests):
    step = make_step(*requests)
    with sglang.server(speculative_num_draft_tokens=3):
        picks = sglang.Dsa().run(step, mode, wrap=lambda f: torch.compile(f, backend="aot_eager", fullgraph=True))
    assert_picks(picks, step.slots)


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        ({"dcp_size": 2, "tp_size": 2}, {}, "--dcp-size divides"),
        ({"enable_dsa_cache_layer_split": True}, {}, "--enable-dsa-cache-layer-split"),
        ({"enable_kv_cache_sharding": True}, {}, "--enable-kv-cache-sharding"),
        ({}, {"index_init_tokens": 1, "index_local_tokens": K}, "index_local_tokens than index_topk"),
        ({}, {"head_dim": 256}, "head dimension of 256"),
        ({}, {"k": 8193}, "index_topk=8193"),
    ],
)
def test_an_unsupported_indexer_is_refused_as_it_is_built(sglang, monkeypatch, arguments, model, message):
    monkeypatch.setattr("sglang.srt.layers.dcp.layout._dsa_shards_index_k", True)
    refusal = f"SGLang plug-in does not support .*{message}.*Unset KVSIEVE_PLUGIN"
    with sglang.server(**arguments), pytest.raises(UnsupportedError, match=refusal):
        sglang.make_indexer(**model)


def test_a_subclass_that_may_score_in_its_own_way_is_refused(sglang):
    with sglang.server(), pytest.raises(UnsupportedError, match="OtherIndexer"):
        sglang.make_indexer(type("OtherIndexer", (sglang.Indexer,), {}))


@pytest.mark.parametrize("option", ["dsa_topk_backend", "speculative_dsa_topk_backend"])
def test_asking_for_ties_to_go_to_the_higher_position_is_refused(sglang, monkeypatch, option):
    with sglang.server(**{option: "flashinfer"}):
        monkeypatch.setenv("SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK", "small")
        sglang.make_indexer()
        monkeypatch.setenv("SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK", "large")
        with pytest.raises(UnsupportedError, match="TIE_BREAK=large"):
            sglang.make_indexer()


def test_a_served_model_is_logged_once(sglang, sglang_log):
    with sglang.server():
        model = make_model("Served", sglang.make_indexer())
        assert sglang.build_model(model) is sglang.build_model(model) is model
    assert logged(sglang_log) == [("INFO", "The sparse-attention indexer picks its keys with kvsieve.")]


@pytest.mark.parametrize("name", ["OtherIndexer", "OtherIndexerKPool"])
@pytest.mark.parametrize("beside_ours", [False, True])
def test_an_indexer_that_is_left_to_sglang_is_named_once(sglang, sglang_log, name, beside_ours):
    with sglang.server():
        model = make_model("Other", make_model(name), *[sglang.make_indexer()] * beside_ours)
        sglang.build_model(sglang.build_model(model))
    warning = f"kvsieve does not serve {name} in Other: SGLang's own kernels pick there."
    assert logged(sglang_log)[beside_ours:] == [("WARNING", warning)]


def test_a_model_without_an_indexer_gets_a_warning(sglang, sglang_log):
    with sglang.server():
        sglang.build_model(make_model("Dense", torch.nn.Linear(1, 1)))
    warning = "kvsieve finds no indexer that it serves in Dense, which runs on SGLang's own kernels."
    assert logged(sglang_log) == [("WARNING", warning)]


def picks_are_the_references():
    import sglang_steps

    step = make_step(*PREFILL)
    with sglang_steps.server():
        return torch.equal(sglang_steps.Dsa().run(step, "EXTEND"), step.slots)


def test_a_spawned_worker_loads_the_plug_in(entry_points):
    assert workers.in_worker(workers.load_and_call, "sglang", __name__, "picks_are_the_references", plugin="1")


def test_installing_alone_does_not_even_import_kvsieve(entry_points):
    assert workers.in_worker(workers.load, "sglang", plugin="") == {"kvsieve_plugins"}


def test_an_earlier_version_stops_the_engine_before_anything_is_changed(entry_points):
    kind, message, loaded = workers.in_worker(workers.load_under_version, "sglang", "0.5.23", plugin="1")
    assert (kind, loaded) == ("SystemExit", [])
    assert message.endswith("kvsieve supports sglang>=1.0.1, but 0.5.23 is installed")


def test_the_record_of_what_we_rely_on_is_up_to_date():
    if importlib.metadata.version("sglang") != read_record("sglang").tested[-1]:
        pytest.skip("the digests are of another release")
    assert changed_names("sglang") == []
