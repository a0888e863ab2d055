"""With the plug-in, MiniMax-M3's sparse layers in SGLang give what selection and attention in float64 do."""

from unittest import mock

import pytest
import torch
import workers
from steps import error, lines

import kvsieve
from kvsieve.integrations._versions import UnsupportedError

STEPS = (
    ("EXTEND", (9, 900), (5, 5), (4, 642)),
    ("DECODE", (1, 901), (1, 6), (1, 1024)),
    ("DECODE", (1, 769), (1, 768)),
    ("TARGET_VERIFY", (3, 897), (3, 9), (3, 642)),
    ("DRAFT_EXTEND_V2", (3, 770), (3, 3)),
)

minimax = workers.after_loading("sglang_minimax_model")


@pytest.mark.parametrize("settings", [{}, {"dtype": torch.float8_e4m3fn}, {"page_size": 16}, {"page_size": 1}])
def test_prompts_in_chunks_then_decode_and_drafts(minimax, sglang_log, settings):
    with minimax.server():
        model = minimax.Model(**settings)
        for mode, *requests in STEPS:
            assert error(*model.step(mode, *requests)) < 0.01
    assert lines(sglang_log) == ["kvsieve runs selection, decode attention and prefill attention."]


def test_padded_rows_of_a_prefill_get_zeros(minimax):
    with minimax.server():
        results, expected = minimax.Model().step("EXTEND", (5, 5), (4, 1024), padding=3)
    assert error(results[:, :9], expected) < 0.01
    assert not results[:, 9:].any()


def test_another_card_keeps_sglangs_kernels_and_says_so(minimax, sglang_log):
    with minimax.server(), mock.patch.object(kvsieve, "backend", return_value="portable"):
        model = minimax.Model(sparse_score_type="lse")
        minimax.sglang_steps.build_model(model.layers)
    assert not hasattr(model.backend, "kvsieve_first_layers")
    assert "not for this card" in lines(sglang_log)[0]
    assert lines(sglang_log)[1].endswith("runs on SGLang's own kernels.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparse_score_type": "lse"}, "sparse_score_type=lse"),
        ({"sparse_disable_index_value": [0, 1, 0]}, "index values"),
        ({"sparse_num_index_heads": 4}, "several indexer heads"),
        ({"sparse_local_block": 4}, "local blocks than a row picks"),
        ({"sparse_block_size": 16}, "blocks of 16 tokens"),
        ({"dtype": torch.float8_e5m2}, "float8_e5m2"),
    ],
)
def test_what_kvsieve_lacks_is_refused(minimax, settings, message):
    with minimax.server(), pytest.raises(UnsupportedError, match=message):
        minimax.Model(**settings)
