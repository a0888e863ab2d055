"""With the plug-in, a whole DeepSeek-V3.2 or GLM-5 layer of SGLang's gives what the layer in float64 does."""

from unittest import mock

import pytest
import torch
import workers
from steps import K, logged

import kvsieve
from kvsieve import reference

ALL_PARTS = "the indexer's preparation, selection, the attention's preparation, decode attention and prefill attention"

sglang = workers.after_loading("sglang_layers")


@pytest.fixture(autouse=True)
def server(sglang, monkeypatch):
    monkeypatch.setenv("SGLANG_ROPE_CACHE_FP32", "1")  # as on CUDA
    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "0")
    kernels = {"dsa_prefill_backend": "flashmla_auto", "dsa_decode_backend": "flashmla_kv"}
    with sglang.sglang_steps.server(attention_backend="dsa", speculative_num_draft_tokens=3, **kernels):
        yield


def assert_right(sglang, model, results):
    tolerance = 0.06 if model.backend.dsa_kv_cache_store_fp8 else 0.02
    for rows in results:
        x = model.hidden[rows.request, : rows.positions[-1] + 1]
        for layer, output, picks in zip(model.layers, rows.outputs, rows.picks, strict=True):
            is_picked = torch.zeros(len(picks), len(x) + 1, dtype=torch.bool).scatter_(1, picks % (len(x) + 1), True)
            is_picked = is_picked[:, :-1]
            assert torch.equal(is_picked.sum(1), (rows.positions + 1).clamp(max=K))
            if layer.indexer is None:
                assert torch.equal(picks, rows.picks[0])
            else:
                assert (is_picked & sglang.exact_picks(layer, x)[rows.positions]).sum() >= 0.93 * is_picked.sum()
            expected = sglang.exact_output(layer, x, rows.positions, is_picked)
            assert ((output - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize("family", ["v32", "glm5"])
def test_prompts_in_chunks_then_decode_and_drafts(sglang, family, fp8):
    model = sglang.Model(family, fp8=fp8)
    for mode, *requests in (
        ("EXTEND", (30, 30), (K, K)),
        ("EXTEND", (100, 130), (22, 70), (5, 5)),
        ("DECODE", (1, 131), (1, 71), (1, 6)),
        ("TARGET_VERIFY", (3, 134), (3, 74), (3, 9)),
        ("DRAFT_EXTEND_V2", (3, 137), (3, 77), (3, 12)),
    ):
        assert_right(sglang, model, model.step(mode, *requests))
        assert model.backend.forward_metadata.flashmla_metadata is None
        assert model.backend.forward_metadata.topk_v2_plan is None


def test_a_prefill_graphs_buffer_receives_the_result(sglang):
    model = sglang.Model()
    model.step("EXTEND", (70, 70))
    batch, _, _ = model.batch("EXTEND", [(70, 70)])
    q, picks = torch.randn(70, 4, 576).bfloat16(), model.slots[0, :K].int().expand(70, K)
    attend = lambda: model.backend.forward(q, None, None, model.layers[0].attn_mqa, batch, topk_indices=picks)  # noqa: E731
    expected, batch._attn_output = attend(), torch.empty(70, 4 * 512).bfloat16()
    assert attend().data_ptr() == batch._attn_output.data_ptr()
    assert torch.equal(batch._attn_output, expected.flatten(1))


@pytest.mark.parametrize("fp8", [True, False])
def test_a_long_chunk_with_many_heads(sglang, fp8):
    model = sglang.Model(heads=64, fp8=fp8)
    model.step("EXTEND", (60, 60))
    assert_right(sglang, model, model.step("EXTEND", (130, 190), (126, 126)))


@pytest.mark.parametrize("family", ["v32", "glm5"])
def test_the_stored_keys_are_those_that_sglangs_queries_expect(sglang, family):
    """A cache may be filled by a server without the plug-in."""
    model = sglang.Model(family)
    model.step("EXTEND", (70, 70))
    hadamard = torch.ones(1, 1)
    for _ in range(7):
        hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5)
    with mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer.rotate_activation", lambda x: x.float() @ hadamard):
        expected = model.layers[0].indexer._get_k_bf16(model.hidden[0, :70], torch.arange(70)).float()
    cache = model.runner.token_to_kv_pool.get_index_k_with_scale_buffer(0).view(-1, 64, 132)
    keys, scales = reference.gather_keys(cache, model.slots[:1, ::64] // 64, torch.tensor([0, 70]), 70)
    assert ((keys.float() * scales.view(-1, 1) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.04


def test_a_layer_that_prepares_for_itself_still_gets_the_attention(sglang, sglang_log):
    def rename(runner):
        for layer in runner.model:
            layer.__class__ = type("OtherAttention", (type(layer),), {})

    model = sglang.Model(fp8=False, change=rename)
    reason = "kvsieve leaves the attention's preparation to SGLang: OtherAttention prepares it in its own way."
    assert ("INFO", reason) in logged(sglang_log)
    assert_right(sglang, model, model.step("EXTEND", (70, 70)))


def test_the_log_names_the_parts(sglang, sglang_log):
    sglang.Model()
    assert logged(sglang_log) == [("INFO", f"kvsieve runs {ALL_PARTS}.")]


@pytest.mark.parametrize(
    ("keywords", "line"),
    [
        (
            {"change": lambda runner: setattr(runner, "lora_manager", object())},
            "the indexer's preparation and the attention's preparation to SGLang: LoRA is enabled",
        ),
        (
            {"change": lambda runner: setattr(runner.model_config, "dtype", torch.float16)},
            "prefill attention to SGLang: the plug-in's attention does not serve this dtype of model or cache",
        ),
    ],
)
def test_the_log_says_why_a_part_is_left(sglang, sglang_log, keywords, line):
    sglang.Model(**keywords)
    taken, left = (text for _, text in logged(sglang_log))
    assert "selection" in taken
    assert left.endswith(f"{line}.")


def test_another_card_keeps_sglangs_attention_and_says_so(sglang, sglang_log):
    with mock.patch.object(kvsieve, "backend", return_value="portable"):
        model = sglang.Model()
    assert model.backend.dsa_decode_impl == "flashmla_kv"
    assert "not for this card" in logged(sglang_log)[-1][1]


def test_sglangs_own_kernels_come_back_for_a_comparison(sglang):
    from kvsieve.integrations.sglang._hooks import stock_kernels

    model = sglang.Model()
    with stock_kernels():
        assert model.backend.dsa_decode_impl == "flashmla_kv"
        assert not model.layers[0].indexer._aiter_fused_fp8_active(None)
    assert model.backend.dsa_decode_impl == "fa3"
    assert model.layers[0].indexer._aiter_fused_fp8_active(None)
