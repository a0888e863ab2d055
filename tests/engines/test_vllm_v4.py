"""With the plug-in, DeepSeek-V4's attention in vLLM gives the model's formula, on each kind of layer."""

from unittest import mock

import pytest
import workers
from steps import error, lines

import kvsieve

DECODE = ((1, 1000), (1, 3), (1, 128), (1, 516))
DRAFTS = ((3, 1000), (3, 129), (3, 257))
# A decode, chunks of prompts after cached prefixes, and a fresh prompt.
MIXED = ((1, 700), (6, 600), (7, 259), (5, 5))
COMPRESSORS = (
    "kvsieve leaves the compressors, and the preparation of queries and keys to vLLM: "
    "kvsieve does not replace DeepSeek-V4's."
)

v4 = workers.after_loading("vllm_v4_model")


def check(v4, model, step, metadata=None):
    got, expected = model.run(step, metadata), model.expected(step)
    assert error(got[:, : expected.shape[1], : expected.shape[2]], expected) < 5e-3
    return got


@pytest.mark.parametrize(
    ("requests", "graph", "launches"),
    [(DECODE, "NONE", 3), (DRAFTS, "PIECEWISE", 3), (MIXED, "NONE", 6), (MIXED, "PIECEWISE", 6)],
)
def test_a_step_attends_with_the_ranks_own_heads(v4, attended, vllm_log, requests, graph, launches):
    step = v4.vllm_layers.Step(*requests, padding=3 * (graph != "NONE"), graph=graph)
    with v4.server(drafts=2) as config:
        got = check(v4, v4.Model(config).load(), step)
    assert got[:, :, 16:].isnan().all()
    assert len(attended) == launches and all(call.kwargs["workspace"] is not None for call in attended)
    assert lines(vllm_log) == ["kvsieve runs selection, decode attention and prefill attention.", COMPRESSORS]


def test_vllms_own_gather_gives_the_same_formula(v4, attended):
    with v4.server() as config:
        check(v4, v4.Model(config), v4.vllm_layers.Step((1, 300), (4, 131)))
    assert not attended


@pytest.mark.parametrize("requests", [DECODE[:3], DRAFTS])
def test_a_full_graphs_metadata_serves_a_later_padded_step(v4, requests):
    rows = requests[0][0]
    with v4.server(drafts=2) as config:
        model = v4.Model(config).load()
        captured = model.build(v4.vllm_layers.Step(*[(rows, 1024)] * 4, graph="FULL"))
        step = v4.vllm_layers.Step(*requests, (0, 0), padding=rows, graph="FULL")
        model.build(step)
        got = check(v4, model, step, captured)
    assert (got[:, -rows:, :16] == 0).all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"ranks": 1}, "with 64 or more heads on a rank, FlashMLA's prefill is as fast"),
        ({"vision_n_layers": 1, "vision_max_n_token": 8}, "kvsieve is not tested with images in the window"),
    ],
)
def test_prefill_alone_may_be_left_to_vllm(v4, attended, vllm_log, settings, reason):
    with v4.server(**settings) as config:
        check(v4, v4.Model(config).load(), v4.vllm_layers.Step((1, 700), (4, 9)))
    assert [len(call.args[0]) for call in attended] == [1] * 3
    assert lines(vllm_log)[:2] == [
        "kvsieve runs selection and decode attention.",
        f"kvsieve leaves prefill attention to vLLM: {reason}.",
    ]


@pytest.mark.parametrize(
    ("card", "is_flashmla", "reason"), [("portable", True, "not for this card"), ("cpu", False, "FLASHMLA_SPARSE_DSV4")]
)
def test_another_card_or_back_end_keeps_vllms_attention(v4, attended, vllm_log, card, is_flashmla, reason):
    stock = v4.flashmla.DeepseekV4FlashMLAAttention
    with v4.server() as config, mock.patch.object(kvsieve, "backend", return_value=card):
        model = v4.Model(config, stock if is_flashmla else type("Other", (stock,), {})).load()
        check(v4, model, v4.vllm_layers.Step((1, 700)))
    assert not attended
    taken, left, _ = lines(vllm_log)
    assert taken == "kvsieve runs selection."
    assert "decode attention and prefill attention to vLLM" in left and reason in left
