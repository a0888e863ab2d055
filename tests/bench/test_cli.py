"""The `kvsieve` command: its options and outputs, and how a benchmark run goes on after a failure."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch

import kvsieve
from bench.inputs import measured
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import machine, peers, runner, workbench
from kvsieve.bench.harness.report import Report
from kvsieve.bench.harness.shapes import uniform
from kvsieve.bench.suites import GROUPS, SUITES

SMALL = ("--device", "cpu", "--filter", "1x4K", "--filter", "mooncake-b1")


def replace_call(monkeypatch, name, call):
    contender = dataclasses.replace(CONTENDERS[name], prepare=lambda batch: {"": lambda layer: call(batch)})
    monkeypatch.setitem(CONTENDERS, name, contender)


def figures(report):
    """By suite and case, the contenders that have one."""
    return [[list(row.values) for row in section.rows] for section in report.sections]


@pytest.fixture
def short_suite(monkeypatch):
    short = dataclasses.replace(SUITES["decode"], name="short", cases=lambda: iter([uniform(1, 2048)]))
    monkeypatch.setitem(SUITES, "short", short)


@pytest.fixture
def torch_as_rival(monkeypatch, short_suite):
    """The usual rivals need a GPU."""
    for name in ("decode", "short"):
        monkeypatch.setitem(SUITES, name, dataclasses.replace(SUITES[name], contenders=("kvsieve", "torch")))


def test_version_prints_one_line(command):
    done = command("--version")
    assert (done.code, done.out) == (0, f"kvsieve {kvsieve.__version__}\n")


def test_info_names_the_version_back_end_and_peers(command):
    done = command("info")
    assert done.code == 0
    for fact in (kvsieve.__version__, kvsieve.backend(machine.best_device()), kvsieve.build_info()["cpu_simd"]):
        assert fact in done.out
    assert all(module in done.out for module in peers.PACKAGES)


def test_info_names_the_native_code_or_why_there_is_none(command):
    build = kvsieve.build_info()
    assert (build["why_no_cuda"] or ", ".join(build["architectures"])) in command("info").out


def test_info_names_the_kernels_of_a_call(command):
    question = ("info", "--card", 80, 108, 166_912, "--route", "topk", "rows=4", "width=100000")
    assert command(*question, "k=2048").out == "one_pass_pieces_kernel blocks=100\n"
    assert [command(*question, *more).code for more in ([], ["k"], ["k=0"])] == [2, 2, 1]


def test_the_package_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "kvsieve", "--help"], capture_output=True, text=True, check=True)
    assert "demo" in done.stdout


def test_demo_checks_its_picks_and_prints_the_floor(command):
    done = command("demo", "--rows", 4)
    assert done.code == 0
    assert "mooncake-b4" in done.out and "passed" in done.out and "read floor" in done.out


def test_demo_fails_on_wrong_picks(command, monkeypatch):
    replace_call(monkeypatch, "kvsieve", lambda batch: batch.slots(torch.arange(2048)[None]))
    done = command("demo", "--rows", 1, "--device", "cpu")
    assert done.code == 1
    assert "wrong result" in done.err and "passed" not in done.out


def test_bench_saves_figures_that_can_be_shown_again(command, tmp_path):
    saved, first, second = tmp_path / "run.json", tmp_path / "first.md", tmp_path / "second.md"
    done = command("bench", "decode", *SMALL, "--json", saved, "--markdown", first)
    assert done.code == 0
    report = json.loads(saved.read_text())
    assert report["stopped_at"] is None and report["sections"][0]["machine"]["deep_gemm"] == "needs a GPU"
    rows = report["sections"][0]["rows"]
    assert [row["name"] for row in rows] == ["mooncake-b1", "1x4K"]
    for row in rows:
        assert set(row["values"]) == {name for name in SUITES["decode"].contenders if not CONTENDERS[name].peer_modules}
        assert min(row["values"].values()) > 0 and "errors" not in row

    again = command("bench", "--from", saved, "--markdown", second)
    assert again.code == 0 and again.out.strip() == done.out.strip()
    assert second.read_text() == first.read_text()
    assert " wide " in again.out and " wide " not in command("bench", "--from", saved, "--contenders", "kvsieve").out


def test_a_hard_pattern_brings_its_normal_scores_along(command, tmp_path):
    pytest.importorskip("matplotlib")
    saved, picture = tmp_path / "run.json", tmp_path / "run.png"
    done = command("bench", "hard", "host", "--filter", "1x32K/equal", "--filter", "1x64", "--json", saved)
    assert done.code == 0
    assert [row.name for row in Report.load(saved).sections[0].rows] == ["1x32K", "1x32K/equal"]
    assert command("bench", "--from", saved, "--plot", picture).code == 0
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(machine.cuda_problem() is not None, reason="needs a GPU")
@pytest.mark.parametrize(
    "arguments",
    [
        "decode portable host scratch --filter=1x4K --filter=1x64 --filter=8x32K --contenders floor,kvsieve*",
        "--quick --no-peers",
    ],
    ids=["every measurement", "every suite"],
)
def test_bench_works_on_a_gpu(bench, arguments):
    done = bench(*arguments.split())
    assert done.code == 0 and not done.report.failures()
    assert all(section.rows and all(row.values for row in section.rows) for section in done.report.sections)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("bench nosuch", "unknown suite 'nosuch'"),
        ("bench --contenders floor,nosuch", "unknown contender 'nosuch'"),
        ("bench --filter nosuch", "matches no case"),
        ("bench --device tpu", "not cpu, cuda or cuda:N"),
        ("bench --json missing/run.json", "cannot write"),
        (f"bench --json {os.devnull}", "is no plain file"),
        ("bench --compare missing.json", "cannot read"),
        ("pages", "root of a checkout"),
        ("bench --markdown .", "is a folder"),
        ("bench --plot run.svg", "does not end in .png"),
        ("bench --json run --markdown ./run", "different files"),
        ("bench --from missing.json", "cannot read"),
        (f"bench --from {os.devnull}", "was not written by"),
        ("bench portable --device cpu --json run.json", "GPU only"),
        ("bench cpu --contenders flashinfer", "none of the chosen contenders can run"),
        ("demo --rows 3", "invalid choice"),
    ],
)
def test_bad_options_are_refused_before_any_work(command, monkeypatch, tmp_path, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(workbench, "new_pool")
    done = command(*arguments.split())
    assert done.code == 2 and complaint in done.err
    assert not list(tmp_path.iterdir())


def test_a_rival_that_raises_is_reported_and_the_run_goes_on(bench, monkeypatch, torch_as_rival):
    replace_call(monkeypatch, "torch", lambda batch: 1 / 0)
    done = bench("decode", *SMALL, "--contenders", "kvsieve,torch")
    assert done.code == 0 and "decode 1x4K, torch: ZeroDivisionError" in done.out
    assert [list(row.values) for row in done.rows] == [["kvsieve"]] * 2


def test_a_wrong_result_gets_no_figure_and_fails_the_run(bench, monkeypatch):
    replace_call(monkeypatch, "kvsieve", lambda batch: batch.slots(torch.arange(2048)[None]))
    done = bench("decode", *SMALL, "--contenders", "kvsieve")
    assert done.code == 1 and "wrong result" in done.out
    assert not any(row.values for row in done.rows)


@pytest.mark.parametrize(("culprit", "code", "other"), [("torch", 0, "kvsieve"), ("kvsieve", 1, "torch")])
def test_after_a_fault_the_run_goes_on_in_a_new_process_and_loses_one_figure(
    bench, monkeypatch, torch_as_rival, culprit, code, other
):
    replace_call(monkeypatch, culprit, lambda batch: 1 / 0)
    monkeypatch.setattr(runner, "_is_usable", lambda device: False)
    done = bench("decode", "short", *SMALL, "--filter", "1x2K")
    assert done.code == code and "the device faulted" in done.out and done.report.stopped_at is None
    assert figures(done.report) == [[[other], ["kvsieve", "torch"]], [["kvsieve", "torch"]]]
    assert [name for name, _ in done.report.failures()] == [culprit]


@pytest.mark.parametrize(
    ("culprit", "expected"),
    [
        ("torch", [[["kvsieve"]] * 3, [["kvsieve"]]]),
        ("kvsieve", [[["torch"], []], [[]]]),
    ],
)
def test_a_second_fault_ends_a_rivals_run_or_our_suite(bench, monkeypatch, torch_as_rival, culprit, expected):
    replace_call(monkeypatch, culprit, lambda batch: 1 / 0)
    monkeypatch.setattr(runner, "_is_usable", lambda device: False)
    monkeypatch.setattr(runner, "_outcomes_of_new_process", runner._outcomes)
    cases = (*SMALL, "--filter", "8x4K", "--filter", "1x2K")
    done = bench("decode", "short", *cases)
    assert figures(done.report) == expected


@pytest.mark.parametrize(("seconds", "tries"), [(-1, 1), (60, 4)], ids=["slowly", "at once"])
def test_a_peer_that_fails_slowly_is_not_tried_again_nor_are_others_that_need_it(monkeypatch, seconds, tries):
    def fail(batch):
        tried.append(batch)
        raise RuntimeError("the compiler failed")

    tried, names = [], ["chain", "chain-wide", "kvsieve"]
    monkeypatch.setattr(runner, "_STALL_SECONDS", seconds)
    for name in names[:2]:
        monkeypatch.setitem(CONTENDERS, name, dataclasses.replace(CONTENDERS[name], prepare=fail))
    rows = measured(names, uniform(1, 64), uniform(1, 128))
    assert len(tried) == tries
    assert [(list(row.errors), list(row.values)) for row in rows] == [(names[:2], ["kvsieve"])] * 2


def test_a_group_runs_its_suites_in_its_own_order(bench, monkeypatch, tmp_path, short_suite):
    monkeypatch.setitem(GROUPS, "published", ("short", "decode"))
    cases = (*SMALL, "--filter", "1x2K", "--contenders", "kvsieve")
    done = bench("published", "short", *cases)
    assert done.code == 0
    assert [section.name for section in done.report.sections] == ["short", "decode"]
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_a_run_that_is_cut_short_keeps_its_figures(bench, monkeypatch):
    def interrupt_second_case(batch):
        if batch.case.name == "1x4K":
            raise KeyboardInterrupt
        return torch.empty(0)

    replace_call(monkeypatch, "floor", interrupt_second_case)
    done = bench("decode", *SMALL, "--contenders", "floor,kvsieve")
    assert done.code == 1 and done.report.stopped_at == "decode 1x4K"
    assert done.rows[0].values["kvsieve"] > 0


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_has_distinct_names_known_contenders_and_quick_cases(name):
    cases = list(SUITES[name].cases())
    assert len({case.name for case in cases}) == len(cases)
    assert set(SUITES[name].contenders) <= set(CONTENDERS)
    assert any(case.quick for case in cases)
    names = [case.name for case in cases]
    assert all(case.baseline in (None, *names[:index]) for index, case in enumerate(cases))


def test_the_help_lists_every_suite_under_its_question_and_every_contender(command):
    lines = command("bench", "--help").out.partition("suites, in groups")[2].splitlines()
    assert [line.split()[0] for line in lines if line.startswith("    ")] == list(SUITES)
    assert {line.split()[0] for line in lines if line[:2] == "  " != line[2:4]} == {*GROUPS, *CONTENDERS}
    assert not set(GROUPS) & set(SUITES)
    assert {name for suite in SUITES.values() for name in suite.contenders} == set(CONTENDERS)


def test_the_host_suite_times_and_checks_each_main_call_with_and_without_buffers(bench):
    done = bench("host", "--device", "cpu")
    assert done.code == 0
    assert [list(row.values) for row in done.rows] == [
        [name, "kvsieve-default"] for name in ("kvsieve", "kvsieve-topk", "kvsieve-mla", "kvsieve-sparse")
    ]


def test_a_wrong_result_without_buffers_gets_no_figure(command, monkeypatch):
    monkeypatch.setattr(kvsieve, "topk", lambda scores, k, *_, **__: torch.zeros(1, k, dtype=torch.int32))
    done = command("bench", "host", "--device", "cpu", "--filter", "*-topk", "--contenders", "kvsieve-default")
    assert done.code == 1 and "kvsieve-default: wrong result" in done.out


def test_a_plot_without_matplotlib_names_the_extra(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = command("bench", "decode", *SMALL, "--plot", tmp_path / "run.png")
    assert done.code == 2 and "pip install 'kvsieve[plot]'" in done.err and not list(tmp_path.iterdir())
