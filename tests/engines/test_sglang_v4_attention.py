"""With the plug-in, DeepSeek-V4's attention in SGLang gives the model's formula, on each kind of layer."""

from unittest import mock

import pytest
import torch
import workers
from steps import lines, logged, make_model

import kvsieve

DECODE = ((1, 2500), (1, 3), (1, 128), (1, 2052))
DRAFTS = ((3, 2500), (3, 129), (3, 257))
# Chunks of prompts after cached prefixes, and a fresh prompt.
PREFILL = ((9, 2500), (20, 266), (6, 6))
COMPRESSORS = (
    "kvsieve leaves the compressors, and the preparation of queries and keys to SGLang: "
    "kvsieve does not replace DeepSeek-V4's."
)

v4 = workers.after_loading("sglang_v4_model")


def stock_attention(v4, model, batch):
    """The queries that SGLang's own kernels get from the first layer."""
    kernel = mock.Mock(side_effect=lambda q, **_: q.squeeze(1))
    model.backend._forward_prefill_sparse = model.backend._forward_prefill_sparse_q8kv8 = kernel
    model.backend._flash_mla_with_kvcache = lambda q, **_: [kernel(q=q)[:, None]]
    model.forward(model.layers[0], batch)
    return kernel.call_args.kwargs["q"]


@pytest.mark.parametrize(
    ("mode", "requests", "layers"),
    [("DECODE", DECODE, 3), ("TARGET_VERIFY", DRAFTS, 3), ("DRAFT_EXTEND_V2", DRAFTS, 1), ("EXTEND", PREFILL, 3)],
)
def test_a_step_attends_with_the_ranks_own_heads(v4, attended, mode, requests, layers):
    with v4.server(speculative_num_draft_tokens=3):
        model = v4.Model()
        batch = model.plan(requests, mode)
        model.check(batch, layers)
    assert len(attended) == layers
    for call in attended:
        assert call.args[0].is_contiguous() and call.kwargs["out"].is_contiguous()
        assert call.kwargs["workspace"] is not None


def test_a_step_plans_nothing_for_sglangs_kernels(v4):
    with v4.server():
        model = v4.Model()
        batch = model.plan(PREFILL, "EXTEND")
        model.backend._snapshot_prefill_shared_reads(batch)
    metadata = model.backend.forward_metadata
    assert metadata.sparse_prefill_cache is None
    assert metadata.indexer_metadata.deep_gemm_metadata is metadata.indexer_metadata.topk_metadata is None


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE[:3]), ("TARGET_VERIFY", DRAFTS)])
def test_a_graphs_metadata_serves_a_later_step_which_checks_for_faults(v4, mode, requests):
    with v4.server(speculative_num_draft_tokens=3):
        v4.Model().check_graph(requests, mode)


def test_a_breakable_prefill_graph_serves_a_later_padded_step(v4):
    with v4.server():
        v4.Model().check_breakable_graph(PREFILL)


def test_rows_past_the_metadata_get_zeros(v4):
    with v4.server():
        model = v4.Model()
        model.plan(DECODE, "DECODE")
        batch = model.batch(DECODE, "DECODE", padded_rows=2)
        model.check(batch)
        assert all((model.forward(layer, batch)[-2:] == 0).all() for layer in model.layers)


def test_with_64_heads_only_prefill_is_left_to_sglang(v4, attended, sglang_log):
    with v4.server(ranks=1, rank=0):
        model = v4.Model()
        batch = model.plan(PREFILL, "EXTEND")
        assert stock_attention(v4, model, batch).shape[-2] == 64
        assert not attended
        batch = model.plan(DECODE, "DECODE")
        model.check(batch)
    assert [text for text in lines(sglang_log) if text.startswith("kvsieve")] == [
        "kvsieve runs selection and decode attention.",
        "kvsieve leaves prefill attention to SGLang: with 64 or more heads on a rank, FlashMLA's prefill is as fast.",
        COMPRESSORS,
    ]


def test_a_prefill_kernel_that_is_asked_for_gets_its_padded_heads_and_decode_skips_them(v4, attended):
    with v4.server(dsv4_prefill_backend="flashmla_sparse"):
        model = v4.Model()
        batch = model.plan(PREFILL, "EXTEND")
        assert stock_attention(v4, model, batch).shape[-2] == 64
        batch = model.plan(DECODE, "DECODE")
        model.check(batch)
    assert [call.args[0].shape[1] for call in attended] == [16] * 3


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("EXTEND", PREFILL)])
def test_another_card_keeps_sglangs_attention_and_is_told_so(v4, attended, sglang_log, mode, requests):
    with v4.server(), mock.patch.object(kvsieve, "backend", return_value="portable"):
        model = v4.Model()
        batch = model.plan(requests, mode)
        assert stock_attention(v4, model, batch).shape[-2] == 64
    assert not attended
    texts = lines(sglang_log)
    assert "kvsieve runs selection." in texts
    assert any("and prefill attention to SGLang" in text and "not for this card" in text for text in texts)


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("EXTEND", PREFILL)])
def test_sglangs_own_code_runs_whole_for_a_comparison(v4, attended, without_sglangs_kernels, mode, requests):
    from kvsieve.integrations.sglang._hooks import stock_kernels

    with v4.server():
        model = v4.Model()
        batch = model.batch(requests, mode)
        with stock_kernels():
            model.backend.init_forward_metadata(batch)
            assert stock_attention(v4, model, batch).shape[-2] == 64
    assert model.backend.forward_metadata.indexer_metadata.topk_metadata is not None
    assert not attended


def test_deterministic_inference_gets_rows_that_do_not_depend_on_their_batch(v4, attended):
    with v4.server(enable_deterministic_inference=True):
        model = v4.Model()
        batch = model.plan(DECODE, "DECODE")
        model.check(batch, 1)
    assert attended[0].kwargs["batch_invariant"]


def test_another_model_is_left_alone(v4, sglang_log):
    with v4.server():
        assert not hasattr(v4.load(make_model("Dense", torch.nn.Linear(1, 1))), "kvsieve_v4")
    assert logged(sglang_log) == []
