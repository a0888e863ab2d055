"""With the plug-in, DeepSeek-V4.1 in SGLang has its own records, and each role of layer gives the model's formula."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import workers
from steps import lines, logged, requests_of

import kvsieve
from kvsieve.integrations._versions import UnsupportedError

# A first token sees no key of ratio 2. Other rows lie on either side of k keys, and of the candidates' 640.
DECODE = ((1, 2500), (1, 1), (1, 513), (1, 1027))
DRAFTS = ((3, 2500), (3, 642), (3, 257))
PREFILL = ((9, 2500), (20, 1030), (6, 6))
TAKEN = "kvsieve runs selection, decode attention and prefill attention."

v41 = workers.after_loading("sglang_v41_model")


def formats(attended):
    return {(call.kwargs["format"], call.kwargs.get("extra_format")) for call in attended}


@pytest.mark.parametrize(
    ("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS), ("EXTEND", PREFILL), ("EXTEND", ((1, 900),))]
)
def test_a_step_picks_and_attends_on_the_models_own_records(v41, calls, attended, sglang_log, mode, requests):
    with v41.server(speculative_num_draft_tokens=3):
        model = v41.Model()
        model.check(model.plan(requests, mode))
    assert formats(attended) == {("v41", None), ("v41", "v41_fp4")}
    assert [call.args[0].shape[1] for call in attended] == [16] * 6
    assert [set(call.kwargs) & {"candidates", "out_candidates"} for call in calls] == [
        set(), {"out_candidates"}, {"candidates"},
    ]  # fmt: skip
    assert all(call.kwargs["workspace"] is not None for call in [*calls, *attended])
    if len(requests) == 3:
        assert requests_of(calls[0]) == 3
    if mode == "EXTEND":
        assert len(calls[0].args[4]) == len(requests)
    assert {TAKEN, "With kvsieve, the caches have DeepSeek-V4.1's own records."} <= set(lines(sglang_log))


def test_with_64_heads_prefill_is_kvsieves_too(v41, attended):
    with v41.server(ranks=1, rank=0):
        model = v41.Model()
        model.check(model.plan(((3, 1100),), "EXTEND"), 2)
    assert [call.args[0].shape[1] for call in attended] == [64] * 2


def test_picks_agree_with_sglangs_own_pytorch_path(v41):
    """That path scores in bfloat16, so picks and blocks near the threshold differ."""
    from kvsieve.integrations.sglang._hooks import stock_kernels

    def picks():
        batch, backend = model.plan(PREFILL, "EXTEND"), model.backend
        x = v41.v4.hidden_states(len(batch.positions))
        for layer in model.layers[1::2]:
            backend.forward_low_ratio_sources(
                layer=layer, x=x, q_lora=x, positions=batch.positions, forward_batch=batch
            )
            yield backend.forward_metadata.core_metadata.sparse_page_indices(layer.compress_ratio).clone()

    with v41.server(), mock.patch.dict("os.environ", SGLANG_OPT_FLASHMLA_SPARSE_PREFILL="0"):
        model = v41.Model()
        ours = torch.cat(list(picks()))
        with stock_kernels():
            theirs = torch.cat(list(picks()))
    assert torch.equal((ours < 0).sum(1), (theirs < 0).sum(1))
    assert min(torch.isin(row, other).sum() for row, other in zip(ours, theirs, strict=True)) >= 490


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS)])
def test_a_graphs_metadata_serves_a_later_step(v41, mode, requests):
    with v41.server(speculative_num_draft_tokens=3):
        v41.Model().check_graph(requests, mode)


def test_a_breakable_prefill_graph_serves_a_later_padded_step(v41):
    with v41.server():
        v41.Model().check_breakable_graph(PREFILL)


def test_requests_verify_different_numbers_of_drafts(v41, monkeypatch):
    from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    with v41.server(speculative_num_draft_tokens=4):
        model = v41.Model()
        batch = model.batch(((4, 2500), (1, 700), (3, 1200)), "TARGET_VERIFY")
        batch.ragged_verify_layout = RaggedVerifyLayout.from_verify_lens(
            verify_lens_cpu=[4, 1, 3], device=torch.device("cpu"), grid=[8]
        )
        model.backend.init_forward_metadata(batch)
        model.check(batch)


def test_the_late_layers_run_on_the_last_tokens_of_each_chunk(v41, calls):
    with v41.server(enable_decoder_swa_bounded_replay=True):
        model = v41.TailModel()
        model.check(model.enter_tail(model.plan(((200, 2500), (6, 6), (5, 700)), "EXTEND")), first=3)
    assert calls[0].kwargs["q_indptr"].tolist() == [0, 128, 134, 139]


@pytest.mark.parametrize("model_type", ["deepseek_v41", "deepseek_v4"])
def test_a_draft_model_has_the_targets_records(v41, attended, model_type):
    with v41.server(speculative_num_draft_tokens=4, speculative_algorithm="DSPARK"):
        v41.v4.load(v41.v4.make_layers(**v41.CONFIG)[1])
        got, expected = v41.Draft(model_type=model_type).run((*DRAFTS, (3, 9)))
    assert ((got - expected).norm(dim=2) / expected.norm(dim=2)).max() < 5e-3
    assert formats(attended) == {("v41", None)}


def test_a_draft_model_that_sglang_would_attend_for_is_refused(v41):
    with v41.server(ranks=1, rank=0, speculative_num_draft_tokens=4):
        v41.v4.load(v41.v4.make_layers(**v41.CONFIG)[1])
        with pytest.raises(UnsupportedError, match=r"draft model.*SGLANG_DSV4_KV_LAYOUT=v4"):
            v41.Draft(model_type="deepseek_v4")


def test_sglangs_writers_and_its_budget_have_the_records_that_attention_reads(v41):
    from sglang.srt.mem_cache import deepseek_v4_memory_pool as pools
    from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator

    with (
        v41.server(),
        mock.patch.multiple(pools, fused_store_cache=mock.DEFAULT, fused_k_norm_rope_flashmla=mock.DEFAULT) as writers,
    ):
        model = v41.Model()
        model.pool.set_index_k_fp4 = mock.Mock()
        del model.backend._low_ratio_compress, model.layers[3]._compute_kv_to_cache
        model.forward(model.layers[3], model.plan(((2, 2),), "EXTEND"))
        sizes = SimpleNamespace(_unified=False, page_size=256)
        budget = [DSV4PoolConfigurator._get_paged_kv_bytes_per_token(sizes, ratio) for ratio in (0, 1, 2)]
    assert writers["fused_k_norm_rope_flashmla"].call_args.kwargs["layout"] == "v41"
    assert writers["fused_store_cache"].call_args.kwargs["layout"] == "v41_fp4"
    assert budget == [528, 288, 288]


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("SGLANG_DSV4_KV_LAYOUT", "v4", ("v4", "v4")),
        ("SGLANG_DSV4_KV_LAYOUT", "v41_new", ("v41_new", "v41_fp4_new")),
        ("SGLANG_DSV4_COMPRESSED_KV_LAYOUT", "fp8", ("v41", "v41")),
    ],
)
def test_a_layout_that_is_asked_for_is_served(v41, attended, monkeypatch, variable, value, expected):
    monkeypatch.setenv(variable, value)
    with v41.server():
        model = v41.Model()
        model.check(model.plan(DECODE, "DECODE"), 2)
    assert expected in formats(attended)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("disaggregation_mode", "decode"), ("enable_hierarchical_cache", True), ("enable_lmcache", True),
        ("enable_flexkv", True), ("enable_unified_cache_external_linker", True), ("radix_cache_backend", "other"),
        ("enable_unified_memory", True), ("kv_canary", "log"),
    ],
)  # fmt: skip
def test_whatever_else_handles_the_pools_keeps_sglangs_records(v41, sglang_log, name, value):
    with v41.server(**{name: value}):
        v41.v4.load(v41.v4.make_layers(**v41.CONFIG)[1])
        assert v41.v4.kv_cache_configurator.select_dsv4_kv_layout() == ("v4", None)
    texts = lines(sglang_log)
    assert TAKEN in texts
    assert any("records of 584 bytes" in text and name.replace("_", "-") in text for text in texts)


@pytest.mark.parametrize(
    ("arguments", "card", "reason"),
    [
        ({}, "portable", "not for this card"),
        ({"dsv4_prefill_backend": "flashmla_sparse"}, "cpu", "asked for by name"),
        ({"enable_prefill_cp": True}, "cpu", "context parallelism"),
        ({"dcp_size": 2}, "cpu", "context parallelism"),
        ({"enable_encoder_swa_bounded_replay": True}, "cpu", "--enable-encoder-swa-bounded-replay"),
        ({"enable_nvidia_megakernel": True}, "cpu", "--enable-nvidia-megakernel"),
    ],
)
def test_the_whole_model_may_be_left_to_sglang(v41, sglang_log, arguments, card, reason):
    from sglang_steps import build_model

    with v41.server(**arguments), mock.patch.object(kvsieve, "backend", return_value=card):
        _, layers = v41.v4.make_layers(**v41.CONFIG)
        build_model(layers)
        share = v41.v4.load(layers).kvsieve_v4
        assert layers[0]._kernel_num_heads(1) == 64
        assert v41.v4.kv_cache_configurator.select_dsv4_kv_layout() == ("v4", None)
    assert not any(share)
    (level, warning), (_, left), _ = logged(sglang_log)
    assert level == "WARNING" and "does not serve DeepseekV41Indexer" in warning
    assert "leaves selection, decode attention and prefill attention to SGLang" in left and reason in left


def test_the_indexer_is_logged_as_served(v41, sglang_log):
    from sglang_steps import build_model

    with v41.server():
        build_model(v41.v4.make_layers(**v41.CONFIG)[1])
    assert logged(sglang_log) == [("INFO", "The sparse-attention indexer picks its keys with kvsieve.")]
