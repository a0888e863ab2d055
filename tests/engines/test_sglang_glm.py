"""With the plug-in, a sparse layer of GLM-5.3-Flash in SGLang gives what the layer in float64 does."""

from unittest import mock

import pytest
import torch
import workers
from steps import K, error, lines

import kvsieve
from kvsieve.integrations._versions import UnsupportedError

pytestmark = pytest.mark.usefixtures("without_sglangs_kernels")
glm = workers.after_loading("sglang_glm_model")


@pytest.fixture(autouse=True)
def without_dense_attention(monkeypatch):
    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "0")


def assert_right(glm, model, results):
    (layer,) = model.layers
    for rows in results:
        (output,), (picks,), lengths = rows.outputs, rows.picks, rows.positions + 1
        x = model.hidden[rows.request, : lengths[-1]]
        is_picked = torch.stack([torch.isin(torch.arange(len(x)), row) for row in picks])
        exact = glm.sglang_layers.exact_pooled_picks(layer, x, glm.POOL)[rows.positions]
        assert picks.shape[1] == K + glm.POOL - 1
        assert torch.equal(is_picked.sum(1), exact.sum(1))
        assert (is_picked & exact).sum() >= 0.9 * exact.sum()
        assert error(output, glm.sglang_layers.exact_output(layer, x, rows.positions, is_picked)) < 0.02


def test_prompts_in_chunks_then_decode_and_drafts(glm, attended, sglang_log):
    steps = (
        ("EXTEND", (30, 30), (K, K)),
        ("EXTEND", (248, 278), (21, 69), (2, 2)),
        ("DECODE", (1, 279), (1, 70), (1, 3)),
        ("DECODE", (1, 280), (1, 71), (1, 4)),
        ("TARGET_VERIFY", (3, 283), (3, 74), (3, 7)),
        ("DRAFT_EXTEND_V2", (3, 286), (3, 77), (3, 10)),
    )
    with glm.server():
        model = glm.Model()
        for mode, *requests in steps:
            assert_right(glm, model, model.step(mode, *requests))
    assert len(attended) == len(steps)
    assert lines(sglang_log)[0] == "kvsieve runs selection, decode attention and prefill attention."


@pytest.mark.parametrize(("mode", "rows"), [("DECODE", 1), ("TARGET_VERIFY", 3)])
def test_a_graphs_metadata_serves_later_steps(glm, mode, rows):
    with glm.server():
        model = glm.Model()
        model.step("EXTEND", (270, 270), (63, 63))
        model.capture(mode, rows, 2)
        for done in (rows, 2 * rows):
            assert_right(glm, model, model.step(mode, (rows, 270 + done), (rows, 63 + done)))


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", ((1, 63),)), ("EXTEND", ((6, 70), (3, 3)))])
def test_an_unfused_top_k_gets_positions(glm, monkeypatch, mode, requests):
    with glm.server():
        model = glm.Model()
        expected = torch.cat([rows.picks[0] for rows in model.step(mode, *requests)])
        monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
        with mock.patch.object(kvsieve, "index_topk_pooled", wraps=kvsieve.index_topk_pooled) as pick:
            model.step(mode, *requests)
    assert torch.equal(pick.call_args.kwargs["out"].long(), expected)


def test_an_fp8_cache_keeps_sglangs_attention(glm, sglang_log):
    with glm.server():
        glm.Model(fp8=True)
    assert lines(sglang_log)[0] == "kvsieve runs selection."
    assert lines(sglang_log)[-1].endswith("does not serve FP8 tokens without positional values.")


def test_a_cache_that_is_divided_among_ranks_is_refused(glm):
    with glm.server(enable_dsa_cache_layer_split=True), pytest.raises(UnsupportedError, match="layer-split"):
        glm.Model()
