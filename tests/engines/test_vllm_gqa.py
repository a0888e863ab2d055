"""With the plug-in, Qwen3.8-Flash-Next and MiniMax-M3 in vLLM give what selection and attention in float64 do."""

from unittest import mock

import pytest
import workers
from steps import error, lines

import kvsieve
from kvsieve.integrations._versions import UnsupportedError

ALL_PARTS = "kvsieve runs selection, decode attention and prefill attention."
FP8 = {"cache_dtype": "fp8", "index_dtype": "fp8"}
# Each has its requests, its rows of padding and its kind of graph. A full graph is padded with empty requests.
STEPS = (
    (((1, 900), (1, 3), (1, 640)), 0, "NONE"),
    (((3, 701), (3, 770)), 0, "NONE"),
    (((3, 701), (3, 770), (0, 0)), 3, "FULL"),
    (((1, 700), (9, 645), (5, 5)), 2, "PIECEWISE"),
)

gqa = workers.after_loading("vllm_gqa_models")


@pytest.fixture(autouse=True)
def checked_values(monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")


def assert_right(gqa, model):
    for requests, padding, graph in STEPS:
        assert error(*model.run(gqa.vllm_layers.Step(*requests, padding=padding, graph=graph))) < 0.01


@pytest.mark.parametrize("settings", [{}, FP8, {"index_dim": 256}, {"block_size": 48}, {"block_size": 512}])
def test_qwen(gqa, vllm_log, settings):
    with gqa.server("qwen4_exp", **settings) as config:
        assert_right(gqa, gqa.Qwen(config))
    assert lines(vllm_log) == [ALL_PARTS]


@pytest.mark.parametrize("settings", [{}, {"cache_dtype": "fp8"}, FP8])
def test_minimax(gqa, vllm_log, settings):
    with gqa.server("minimax_m3_vl", block_size=128, **settings) as config:
        assert_right(gqa, gqa.MiniMax(config))
    assert lines(vllm_log) == [ALL_PARTS]


def test_another_card_keeps_qwens_attention(gqa, vllm_log):
    with gqa.server("qwen4_exp") as config, mock.patch.object(kvsieve, "backend", return_value="portable"):
        assert "attend" not in vars(gqa.Qwen(config).layer.impl)
    assert lines(vllm_log)[0] == "kvsieve runs selection."


def test_another_card_keeps_all_of_minimax(gqa, vllm_log):
    with gqa.server("minimax_m3_vl") as config, mock.patch.object(kvsieve, "backend", return_value="portable"):
        layer = gqa.MiniMax(config).layer
    assert "forward" not in vars(layer.impl) | vars(layer.indexer.impl)
    assert lines(vllm_log)[0].startswith("kvsieve leaves selection, decode attention and prefill attention to vLLM")


@pytest.mark.parametrize(
    ("model", "model_type", "settings", "message"),
    [
        ("Qwen", "qwen4_exp", {"index_dim": 64}, "head dimension of 64"),
        ("MiniMax", "minimax_m3_vl", {"cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
    ],
)
def test_what_kvsieve_lacks_is_refused(gqa, model, model_type, settings, message):
    with gqa.server(model_type, **settings) as config, pytest.raises(UnsupportedError, match=message):
        getattr(gqa, model)(config)
