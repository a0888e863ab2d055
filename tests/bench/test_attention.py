"""The benchmark of dense attention: its inputs, contenders and checks."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch

from bench.inputs import L2_BYTES, assume_h100_l2, batch_of, measured, result_of
from kvsieve.bench.attention import inputs as attention
from kvsieve.bench.attention import peers as attention_peers
from kvsieve.bench.attention.check import AttentionChecker
from kvsieve.bench.attention.suites import attending
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import measure
from kvsieve.bench.harness.shapes import causal, drafted, joined, uniform
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.suites import SUITES
from kvsieve.compat import flash_mla, flashinfer

ATTENTION_CASES = [
    attending(uniform(3, 100), 1, apart=True),
    attending(drafted(uniform(2, 130), 2), 64, heads=128),
    attending(joined(uniform(2, 70), causal(30, 41)), 16),
]


def test_every_attention_contender_passes_its_check_and_reports_its_error(bench_everyone, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(attention, "num_layers", lambda case, device: 2)
    monkeypatch.setattr(measure, "_CPU_SECONDS", 0)
    done = bench_everyone("mla_cpu", ATTENTION_CASES, "--plot", tmp_path / "run.png")
    assert "torch-mla error" in done.out
    for case, row in zip(ATTENTION_CASES, done.rows, strict=True):
        assert ("floor" in row.values) != case.has_prefill and ("torch-mla" in row.values) != case.apart
        assert all(1e-4 < row.deviations[name] < 5e-3 for name in ("kvsieve-mla", "kvsieve-default"))


@pytest.mark.parametrize("case", ATTENTION_CASES, ids=lambda case: case.name)
def test_the_attention_peers_are_called_as_their_shims_expect(monkeypatch, case):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setitem(sys.modules, "flash_mla", flash_mla)
    monkeypatch.setattr(attention_peers, "is_hopper", lambda device: True)
    batch = batch_of(case)
    for name, ways in (("flashinfer-mla", 2), ("flashmla", int(case.page_size == 64))):
        calls = CONTENDERS[name].prepare(batch)
        assert len(calls) == ways
        assert all(CONTENDERS[name].check(AttentionChecker(batch), call(batch.layers[-1])) for call in calls.values())


def test_a_back_end_of_flashinfer_that_fails_leaves_the_other_its_figure(monkeypatch):
    def wrapper(workspace, backend):
        return flashinfer.BatchMLAPagedAttentionWrapper(workspace, backend=backend.replace("fa3", "absent"))

    peer = SimpleNamespace(mla=SimpleNamespace(BatchMLAPagedAttentionWrapper=wrapper))
    monkeypatch.setitem(sys.modules, "flashinfer", peer)
    monkeypatch.setattr(attention_peers, "is_hopper", lambda device: True)
    (row,) = measured(["flashinfer-mla"], ATTENTION_CASES[0])
    assert row.algorithms == {"flashinfer-mla": "fa2"} and "'absent'" in row.errors["flashinfer-mla"]


@pytest.mark.parametrize("output", [0, 1], ids=["out", "lse"])
def test_the_attention_check_catches_a_wrong_row_and_any_unwritten_one(output):
    batch = batch_of(ATTENTION_CASES[2])
    checker, result = AttentionChecker(batch), result_of("kvsieve-mla", batch)
    assert checker.near(result) < 5e-3
    for row, value in [(31, 0.5), *((row, value) for row in range(32) for value in (-2, math.nan))]:
        spoilt = list(result)
        spoilt[output] = result[output].index_fill(0, torch.tensor(row), value)
        with pytest.raises(WrongResultError, match=f"row {row} "):
            checker.near(tuple(spoilt))


def test_attention_on_a_gpu_finds_its_keys_cold_within_a_bounded_pool(monkeypatch):
    gpu = torch.device("cuda")
    assume_h100_l2(monkeypatch)
    for case in (case for name, suite in SUITES.items() if name.startswith("mla") for case in suite.cases()):
        count = attention._num_layers(case, gpu)
        order = measure.launch_order(SimpleNamespace(case=case, layers=tuple(range(count))), slow=False)
        assert len(order) == count or count * case.num_pages * case.page_bytes > 4 * L2_BYTES
        assert len(order) < 256 and attention.pool_pages(case, gpu) * 64 * 1152 < 1 << 30
