"""With the plug-in, DeepSeek-V4's indexer in SGLang gives the reference's picks."""

from unittest import mock

import pytest
import torch
import workers
from steps import DECODE, DRAFTS, POISON, K, assert_picks, logged, make_model, make_step, requests_of

from kvsieve.integrations._versions import UnsupportedError

V4_STEPS = [
    ("DECODE", DECODE),
    ("TARGET_VERIFY", DRAFTS),
    ("DRAFT_EXTEND_V2", DRAFTS),
    ("EXTEND", ((70, 300), (9, 4000), (2, 2), (33, 900))),
]

pytestmark = pytest.mark.usefixtures("without_sglangs_kernels")
sglang = workers.after_loading("sglang_v4_steps")


@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize(("mode", "requests"), V4_STEPS)
def test_v4_gets_slots_and_positions(sglang, calls, format, mode, requests):
    step = make_step(*requests, tokens_per_key=4, format=format)
    with sglang.server():
        backend = sglang.V4Backend(step, with_positions=True)
        core = backend.run(mode, extra_rows=2)
    assert_picks(core.c4_sparse_page_indices, step.slots)
    assert_picks(core.c4_sparse_raw_indices, step.positions)
    assert backend.stored == [step.num_rows]
    assert mode == "DECODE" or requests_of(calls[0]) == len(requests)


@pytest.mark.parametrize(("mode", "requests"), V4_STEPS)
def test_v4_agrees_with_sglangs_own_pytorch_path(sglang, mode, requests):
    """That path scores in bfloat16, so picks near the threshold differ."""
    step = make_step(*requests, tokens_per_key=4)
    original = sglang.C4IndexerBackendMixin.forward_c4_indexer.__wrapped__
    with sglang.server():
        ours = sglang.V4Backend(step).run(mode).c4_sparse_page_indices
        theirs = sglang.V4Backend(step).run(mode, forward=original).c4_sparse_page_indices
    assert torch.equal(ours < 0, theirs < 0)
    assert all(torch.isin(row, other).sum() >= K - 2 for row, other in zip(ours, theirs, strict=True))


def test_v4_verifies_different_numbers_of_drafts(sglang):
    step = make_step((3, 1000), (1, 600), (5, 700), tokens_per_key=4)
    with sglang.server():
        core = sglang.V4Backend(step).run("TARGET_VERIFY", ragged_layout=object())
    assert_picks(core.c4_sparse_page_indices, step.slots)


def test_v4_hands_positions_to_the_capturer(sglang):
    step = make_step(*DECODE, tokens_per_key=4)
    with sglang.server(), mock.patch("kvsieve.integrations.sglang._v4.get_global_indexer_capturer") as capturer:
        sglang.V4Backend(step).run("DECODE")
    layer, positions = capturer.return_value.capture.call_args.args
    assert layer == 0
    assert_picks(positions, step.positions)


def test_v4_prepares_on_several_streams(sglang):
    step = make_step(*DECODE, tokens_per_key=4)
    ready = object()
    with sglang.server(), mock.patch("torch.cuda.current_stream"), mock.patch("torch.cuda.stream"):
        streams = [mock.Mock(), mock.Mock()]
        core = sglang.V4Backend(step).run("DECODE", streams=streams, enable_multi_stream=True, q_lora_ready=ready)
    streams[0].wait_event.assert_any_call(ready)
    assert_picks(core.c4_sparse_page_indices, step.slots)


def test_v4_skips_what_it_is_told_to(sglang):
    step = make_step(*DECODE, tokens_per_key=4)
    with sglang.server():
        backend = sglang.V4Backend(step)
        assert (backend.run("IDLE").c4_sparse_page_indices == POISON).all()
        assert_picks(backend.run("DECODE", skip_compressor=True).c4_sparse_page_indices, step.slots)
    assert backend.stored == []


def test_v4_with_hisparse_is_refused(sglang):
    with sglang.server(enable_hisparse=True), pytest.raises(UnsupportedError, match="--enable-hisparse"):
        sglang.make_v4_indexer()


def test_v4_refuses_ties_that_go_to_the_higher_position(sglang, monkeypatch):
    monkeypatch.setenv("SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK", "large")
    with sglang.server(dsa_topk_backend="flashinfer"), pytest.raises(UnsupportedError, match="TIE_BREAK=large"):
        sglang.make_v4_indexer()


def test_v4_is_logged_once(sglang, sglang_log):
    from sglang_steps import build_model

    with sglang.server():
        build_model(build_model(make_model("Served", sglang.make_v4_indexer())))
    assert logged(sglang_log) == [("INFO", "The sparse-attention indexer picks its keys with kvsieve.")]
