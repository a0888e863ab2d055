"""The scaling suites grow each call tenfold, and judge its time by its work."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from bench.inputs import CPU, assume_h100_l2
from kvsieve.bench import scaling
from kvsieve.bench.attention.suites import attending
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import measure, planning, runner, tables
from kvsieve.bench.harness.report import Row
from kvsieve.bench.harness.shapes import uniform
from kvsieve.bench.selection.suites import given
from kvsieve.bench.sparse.suites import picking
from kvsieve.bench.suites import SUITES

SUITE = SUITES["scaling"]
CASES = {case.name: case for case in SUITE.cases()}


def test_each_call_gets_ten_times_its_rows_and_ten_times_its_keys():
    cases = list(CASES.values())
    assert [case.job for case in cases[::3]] == ["index", "index", "topk", "attention", "sparse"]
    for usual, taller, longer in zip(cases[::3], cases[1::3], cases[2::3], strict=True):
        assert taller.baseline == longer.baseline == usual.name
        assert taller.seq_lens == 10 * usual.seq_lens and taller.growth == 10
        assert longer.request_lens == [10 * length for length in usual.request_lens]
        assert longer.growth == (1 if usual.job == "sparse" else longer.num_keys / usual.num_keys)


@pytest.mark.parametrize("name", ["10x4096on32K", "1x4096on320K"])
def test_long_calls_and_their_baseline_keep_the_card_busy_equally_long(name):
    def replay_flop(case):
        return case.flop * len(measure.launch_order(SimpleNamespace(case=case, layers=[None]), slow=False))

    assert replay_flop(CASES[name]) == pytest.approx(replay_flop(CASES[CASES[name].baseline]), rel=0.1)


def test_each_grown_case_has_one_bound_on_its_time():
    report, _ = runner.plan([(SUITE, [])], CONTENDERS, CPU)
    judged = [name for goal in report.sections[0].goals for name in goal.cases]
    assert sorted(judged) == sorted(name for name, case in CASES.items() if case.growth)


def test_each_case_has_one_bound_on_its_scratch_memory():
    report, _ = runner.plan([(SUITES["scaling_scratch"], [])], CONTENDERS, CPU)
    assert sorted(name for goal in report.sections[0].goals for name in goal.cases) == sorted(CASES)


def test_the_inputs_leave_most_of_an_h100_free(monkeypatch):
    assume_h100_l2(monkeypatch)
    sizes = [(case.job, planning._input_bytes(case, torch.device("cuda"))) for case in CASES.values()]
    assert sum(dict(sorted(sizes)).values()) < 24e9  # a job's cases share one pool


def test_time_is_judged_for_a_unit_of_work():
    report, _ = runner.plan([(SUITE, [])], CONTENDERS, CPU)
    for name, contender, time in [
        ("64x32K", "kvsieve", 100),
        ("640x32K", "kvsieve", 900),
        ("64x8K-h16-fp8", "kvsieve-sparse", 40),
        ("64x80K-h16-fp8", "kvsieve-sparse", 48),
    ]:
        compared = {"baseline": CASES[name].baseline, "growth": CASES[name].growth}
        report.sections[0].rows.append(Row(name, name, "normal", 1, 1, values={contender: time}, **compared))
    text = tables.markdown(report)
    assert "| 640x32K | 900 |  | 9.00x | 10.0x | 0.90x |" in text
    assert "| 64x80K-h16-fp8 |  | 48.0 | 1.20x | 1.00x | 1.20x |" in text
    assert "| 640x32K | 0.90x | 1.10x | 1.00x | aim |" in text
    assert "| 64x80K-h16-fp8 | 1.20x | 1.10x | 1.00x | MISSED |" in text


@pytest.mark.slow
def test_one_suite_measures_and_checks_every_kind_of_case(backend, monkeypatch):
    monkeypatch.setattr(scaling, "_PROMPT_ROWS", 12)
    kinds = [
        lambda rows, keys: uniform(rows, keys, k=64),
        lambda rows, keys: dataclasses.replace(scaling._prompts(rows, keys), k=64),
        lambda rows, keys: given(rows, 2 * keys, k=64),
        lambda rows, keys: attending(uniform(rows, keys), 64),
        lambda rows, keys: picking(uniform(rows, keys), k=64),
    ]
    cases = [case for make in kinds for case in scaling.grown(make, 1, 128)]
    report, jobs = runner.plan([(SUITE, cases)], CONTENDERS, backend.device)
    assert len(list(runner.run(report, jobs, backend.device))) == 15 and not report.failures()
    (section,) = report.sections
    assert all(section.slowdown_per_work(row, section.subject_of(row)) for row in section.rows if row.baseline)
