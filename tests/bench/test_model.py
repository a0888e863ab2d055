"""The suites of a `transformers` layer measure both layers, check their results, and outlive a baseline that fails."""

import dataclasses
import importlib.metadata

import pytest
import torch

pytest.importorskip("transformers", minversion="5.27")

from bench.inputs import CPU, report_of
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import tables
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.model.check import ModelChecker
from kvsieve.bench.model.inputs import ModelBatch
from kvsieve.bench.model.suites import prompt
from kvsieve.bench.suites import SUITES

pytestmark = pytest.mark.slow

OURS, UNTOUCHED = "kvsieve-transformers", "transformers"
SMALL = {"hidden_size": 256, "q_lora_rank": 64, "attention_heads": 4, "heads": 16, "k": 128}
CASES = [prompt(256, **SMALL), prompt(300, **SMALL, runs_untouched=False)]


@pytest.mark.parametrize("name", ["transformers_time", "transformers_memory"])
def test_the_suites_measure_and_check_each_case(backend, name, monkeypatch):
    if not backend.is_gpu:
        for counter, value in (("reset_peak_memory_stats", None), ("memory_allocated", 5), ("max_memory_allocated", 5)):
            monkeypatch.setattr(torch.cuda, counter, lambda device, value=value: value)
    report = report_of(SUITES[name], CASES, backend.device)
    rows = report.sections[0].rows
    assert not report.failures() and [list(row.values) for row in rows] == [[OURS, UNTOUCHED], [OURS]]
    assert rows[0].values[OURS] > ModelBatch(CASES[0], CPU).held_bytes / 2**20 - 0.001
    assert f"| {OURS} | {UNTOUCHED} | vs {UNTOUCHED} |" in tables.markdown(report)


def test_a_baseline_out_of_memory_is_reported_in_its_cell(monkeypatch):
    def fail(x):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setitem(CONTENDERS, UNTOUCHED, dataclasses.replace(CONTENDERS[UNTOUCHED], prepare=lambda _: {"": fail}))
    rows = report_of(SUITES["transformers_time"], CASES, CPU).sections[0].rows
    assert all(OURS in row.values and row.errors == {UNTOUCHED: "OutOfMemoryError: no room"} for row in rows)


def test_another_version_skips_the_cases(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "4.0" if name == "transformers" else version(name))
    assert (
        "2 of 2 cases skipped (kvsieve supports transformers"
        in report_of(SUITES["transformers_time"], CASES, CPU).notes[0]
    )


@pytest.mark.parametrize("complaint", ["is not finite", "too few picks", "its best keys", "not the attention"])
def test_the_check_notices_a_wrong_result(complaint):
    batch = ModelBatch(CASES[0], CPU)
    output, picks = CONTENDERS[OURS].prepare(batch)[""](batch.x)
    ModelChecker(batch).picks_and_output((output, picks))
    if "finite" in complaint:
        output[3, 0] = torch.nan
    elif "few" in complaint:
        picks[-1, 0] = picks[-1, 1]
    elif "best" in complaint:
        picks[-1] = torch.arange(128)
    else:
        output[-1] *= 1.05
    with pytest.raises(WrongResultError, match=complaint):
        ModelChecker(batch).picks_and_output((output, picks))
