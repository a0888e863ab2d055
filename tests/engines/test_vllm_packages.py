"""With the plug-in, vLLM's sparse layers need neither DeepGEMM nor FlashMLA."""

from unittest import mock

import pytest
import workers
from steps import error, lines

from kvsieve.integrations._versions import UnsupportedError

MIXED = ((1, 700), (5, 322), (4, 4))

v32 = workers.after_loading("vllm_v32_model")
v4 = workers.after_loading("vllm_v4_model")


def without_flashmla(module, *kernels):
    from vllm.v1.attention.ops.flashmla import _raise_flashmla_unavailable

    return mock.patch.multiple(module, **dict.fromkeys(kernels, _raise_flashmla_unavailable))


@pytest.mark.parametrize(("family", "generation", "cache_dtype"), [("v32", 8, "fp8"), ("glm5", 9, "auto")])
def test_v32_and_glm5(v32, bare_card, attended, family, generation, cache_dtype):
    bare_card(generation)
    kernels = ("get_mla_metadata", "flash_mla_with_kvcache", "flash_mla_sparse_fwd")
    with (
        v32.server(family, heads=64, cache_dtype=cache_dtype) as config,
        without_flashmla(v32.flashmla_sparse, *kernels),
    ):
        model, step = v32.Model(config).load(), v32.vllm_layers.Step(*MIXED)
        assert error(model.run(step), model.expected(step)) < 0.01
    assert len(attended) == 2


def test_v4s_attention(v4, bare_card, attended):
    bare_card(9)
    with v4.server(ranks=1) as config, without_flashmla(v4.sparse_swa, "get_mla_metadata"):
        model, step = v4.Model(config).load(), v4.vllm_layers.Step(*MIXED)
        assert error(model.run(step), model.expected(step)) < 5e-3
    assert len(attended) == 6


def test_the_indexer_is_built_on_cuda_without_deep_gemm(v32, bare_card):
    from vllm.model_executor.layers import sparse_attn_indexer as layer

    bare_card(8)
    with v32.server() as config:
        keys = v32.Model(config).indexer.k_cache
        with mock.patch.object(layer.current_platform, "is_cuda", lambda: True), mock.patch("kvsieve.build_info"):
            assert layer.SparseAttnIndexer(keys, 128, "ue8m0", 128, 128, 1024, 1024, None).k_cache is keys


def test_an_installed_deep_gemm_gets_no_plan_before_hopper(v32, bare_card):
    builders = v32.vllm_layers.indexer_backend
    bare_card(8)
    with v32.server() as config, mock.patch.object(builders, "has_deep_gemm", lambda: True):
        v32.Model(config).load()
        assert not builders.has_deep_gemm()


def test_ampere_and_ada_get_a_back_end(v32):
    from vllm.platforms.interface import DeviceCapability

    backend = v32.AttentionBackendEnum.FLASHMLA_SPARSE.get_class()
    cards = ((7, 5), (8, 0), (8, 9), (9, 0), (12, 0))
    taken = [card for card in cards if backend.supports_compute_capability(DeviceCapability(*card))]
    assert taken == [(8, 0), (8, 9), (9, 0)]


def test_attention_that_nobody_has_for_the_card_is_refused(v32, bare_card, vllm_log):
    bare_card(8)
    with v32.server() as config:
        model = v32.Model(config)
        config.attention_config.hisparse_config = object()
        with pytest.raises(UnsupportedError, match="on a card before Hopper"):
            model.load()
    assert "HiSparse" in lines(vllm_log)[-1]
