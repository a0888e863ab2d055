"""With the plug-in, Qwen3.8-Flash-Next in SGLang picks and attends as SGLang's own PyTorch path does."""

from unittest import mock

import pytest
import torch
import workers
from steps import error, lines, requests_of

import kvsieve
from kvsieve.integrations._versions import UnsupportedError

FP8 = torch.float8_e4m3fn
DECODE = ((1, 3000), (1, 3), (1, 2563))
DRAFTS = ((3, 3000), (3, 5), (3, 2562))
PREFILL = ((9, 2909), (7, 7), (2, 2502))

qwen = workers.after_loading("sglang_qwen_model")


def assert_as_stock(model, mode, requests, padding=0):
    from kvsieve.integrations.sglang._hooks import stock_kernels

    with mock.patch.object(kvsieve, "block_sparse_attention", wraps=kvsieve.block_sparse_attention) as attend:
        picks, out = model.step(mode, *requests, padding=padding)
        with stock_kernels():
            own_picks, own_out = model.step(mode, *requests, padding=padding)
    assert attend.call_count == 1
    assert torch.equal(picks.sort().values, own_picks.sort().values)
    assert error(out[: len(picks)], own_out[: len(picks)]) < 0.01
    assert not out[len(picks) :].any()


@pytest.mark.parametrize("settings", [{}, {"dtype": FP8, "index_dtype": FP8}, {"index_dim": 256}])
@pytest.mark.parametrize(
    ("mode", "requests"),
    [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS), ("DRAFT_EXTEND_V2", DRAFTS), ("EXTEND", PREFILL)],
)
def test_picks_and_attention_are_sglangs(qwen, mode, requests, settings):
    with qwen.server():
        assert_as_stock(qwen.Model(**settings), mode, requests)


def test_padded_rows_of_a_prefill_get_zeros(qwen):
    with qwen.server():
        assert_as_stock(qwen.Model(), "EXTEND", PREFILL, padding=3)


def test_a_prompt_that_is_shorter_than_a_pool(qwen):
    with qwen.server():
        assert_as_stock(qwen.Model(), "EXTEND", [(3, 3)])


@pytest.mark.parametrize(("mode", "requests"), [("DECODE", DECODE), ("TARGET_VERIFY", DRAFTS)])
def test_a_graphs_metadata_serves_a_later_step(qwen, mode, requests):
    with qwen.server(), mock.patch.object(kvsieve, "index_topk_pooled", wraps=kvsieve.index_topk_pooled) as pick:
        model = qwen.Model()
        model.capture(mode, requests[0][0], len(requests))
        assert_as_stock(model, mode, requests)
    assert mode == "DECODE" or requests_of(pick.call_args) == len(requests)


def test_a_draft_reuses_earlier_picks_with_the_tokens_since(qwen):
    with qwen.server():
        model = qwen.Model()
        model.share_picks(model.step("DECODE", *DECODE)[0], [tokens for _, tokens in DECODE])
        assert_as_stock(model, "DECODE", [(1, tokens + 2) for _, tokens in DECODE])


@pytest.mark.parametrize(
    ("dtype", "taken"),
    [(torch.bfloat16, "selection, decode attention and prefill attention"), (torch.half, "selection")],
)
def test_the_log_names_the_parts(qwen, sglang_log, dtype, taken):
    with qwen.server():
        qwen.sglang_steps.build_model(qwen.Model(dtype=dtype).layer)
    assert lines(sglang_log)[0] == f"kvsieve runs {taken}."
    assert lines(sglang_log)[-1] == "The sparse-attention indexer picks its keys with kvsieve."


@pytest.mark.parametrize(
    ("settings", "message"), [({"index_dim": 64}, "head dimension of 64"), ({"page_size": 48}, "--page-size 48")]
)
def test_what_kvsieve_lacks_is_refused(qwen, settings, message):
    with qwen.server(), pytest.raises(UnsupportedError, match=message):
        qwen.Model(**settings)
