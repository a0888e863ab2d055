"""With the plug-in, SGLang's sparse layers need neither DeepGEMM nor FlashMLA, also where SGLang believes in a GPU."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import workers
from steps import lines
from test_sglang_layers import assert_right

ATTENTION = "sglang.srt.layers.attention"
KERNELS = {"dsa_prefill_backend": "flashmla_sparse", "dsa_decode_backend": "flashmla_kv"}

sglang = workers.after_loading("sglang_layers")
v4 = workers.after_loading("sglang_v4_model")
glm = workers.after_loading("sglang_glm_model")


@pytest.fixture(autouse=True)
def gpu(entry_points, monkeypatch):
    monkeypatch.setenv("SGLANG_ROPE_CACHE_FP32", "1")
    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "0")
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(multi_processor_count=108))
    yield
    sys.modules.pop("sglang.kernels.ops.attention.flash_mla_interface", None)


@pytest.mark.parametrize(("family", "generation"), [("v32", 8), ("glm5", 9)])
def test_v32_and_glm5(sglang, bare_card, monkeypatch, family, generation):
    bare_card(generation)
    monkeypatch.setattr(f"{ATTENTION}.dsa.dsa_indexer._is_cuda", True)
    with sglang.sglang_steps.server(attention_backend="dsa", speculative_num_draft_tokens=3, **KERNELS):
        model = sglang.Model(family, heads=64)
        assert model.layers[0].indexer.sm_count == 108
        monkeypatch.setattr(f"{ATTENTION}.dsa_backend.is_cuda", lambda: True)
        for mode, request in (("EXTEND", (70, 70)), ("DECODE", (1, 71)), ("TARGET_VERIFY", (3, 74))):
            assert_right(sglang, model, model.step(mode, request))
        model.capture("DECODE", 1, 1)
        model.plan = mock.patch("torch.Tensor.is_cuda", True)(model.plan)
        assert_right(sglang, model, model.step("DECODE", (1, 75)))


def test_glm53_flash_builds_its_indexer(glm, bare_card, monkeypatch):
    bare_card(8)
    monkeypatch.setattr(glm.dsa_indexer_kpool, "deep_gemm", ImportError(), raising=False)
    monkeypatch.setattr(glm.dsa_indexer_kpool, "is_cuda", lambda: True)
    with glm.server():
        assert glm.Model().layers[0].indexer.sm_count == 108


@pytest.mark.parametrize("generation", [8, 9])
def test_v4(v4, bare_card, attended, generation):
    bare_card(generation)
    backend = v4.deepseek_v4_backend
    plan = backend._create_flashmla_metadata
    with v4.server(ranks=1, rank=0), mock.patch.multiple(backend, _create_flashmla_metadata=plan, is_cuda=lambda: True):
        model = v4.Model()
        model.check(model.plan(((1, 2500), (1, 3)), "DECODE"))
        model.check(model.plan(((4, 2500), (2, 2)), "EXTEND"))
    assert [call.args[0].shape[1] for call in attended] == [64] * 6


def test_a_later_card_keeps_sglangs_other_kernels(sglang, bare_card, sglang_log):
    bare_card(10)
    with sglang.sglang_steps.server(attention_backend="dsa", **KERNELS):
        sglang.Model()
    assert "not for this card" in lines(sglang_log)[-1]


def test_fused_decode_kernels_keep_their_plans(sglang, monkeypatch):
    deep_gemm, plan = mock.Mock(), mock.Mock()
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    monkeypatch.setattr("sglang.kernels.ops.attention.dsv4.topk.plan_topk_v2", plan)
    with sglang.sglang_steps.server(attention_backend="dsa", enable_nvidia_megakernel=True, **KERNELS):
        model = sglang.Model()
        monkeypatch.setattr(f"{ATTENTION}.dsa_backend.is_cuda", lambda: True)
        model.batch("DECODE", [(1, 5)])
    metadata = model.backend.forward_metadata
    assert metadata.paged_mqa_schedule_metadata is deep_gemm.get_paged_mqa_logits_metadata.return_value
    assert metadata.topk_v2_plan is plan.return_value
