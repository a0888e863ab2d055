"""The `kvsieve` command and the benchmark behind it."""

import dataclasses
import json
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import kvsieve
from kvsieve import cli
from kvsieve.bench import check, inputs, machine, measure, peers, runner
from kvsieve.bench.attention import inputs as attention
from kvsieve.bench.attention import peers as attention_peers
from kvsieve.bench.attention.check import AttentionChecker
from kvsieve.bench.case import Case
from kvsieve.bench.check import Checker, WrongResultError, check_scorer
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.patterns import PATTERNS
from kvsieve.bench.report import Report, Row, Section
from kvsieve.bench.selection.check import SelectionChecker
from kvsieve.bench.selection.inputs import ScoreBatch
from kvsieve.bench.suites import SUITES
from kvsieve.bench.suites.attention import attending
from kvsieve.bench.suites.selection import given, minimax_blocks
from kvsieve.bench.suites.shapes import causal, drafted, joined, uniform, with_prefix
from kvsieve.compat import deep_gemm, flash_mla, flashinfer, sglang

CPU = torch.device("cpu")
RAGGED = Case("ragged", (1000, 70, 256, 3001), k=256)
PROMPT = causal(40, 1000, k=64)
SMALL_CASES = [
    PROMPT,
    dataclasses.replace(PROMPT, shape="fp4", format="fp4"),
    dataclasses.replace(PROMPT, pattern="rising"),
    drafted(uniform(3, 700, k=64), 2),
    joined(uniform(2, 900), drafted(uniform(2, 300), 4), causal(20, 500), causal(30, 30), k=64),
]
ATTENTION_CASES = [
    attending(uniform(3, 100), 1, apart=True),
    attending(drafted(uniform(2, 130), 2), 64, heads=128),
    attending(joined(uniform(2, 70), causal(30, 41)), 16),
]
SMALL_RUN = ("bench", "decode", "--device", "cpu", "--filter", "1x4K", "--filter", "mooncake-b1")


@pytest.fixture
def command(capsys):
    def run(*arguments):
        try:
            code = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


def batch_of(case):
    return inputs.Batch(case, inputs.new_pool(inputs.pool_pages(case, CPU), CPU))


def result_of(name, batch):
    return CONTENDERS[name].prepare(batch)[""](batch.layers[-1])


def replace_call(monkeypatch, name, call):
    contender = dataclasses.replace(CONTENDERS[name], prepare=lambda batch: {"": lambda layer: call(batch)})
    monkeypatch.setitem(CONTENDERS, name, contender)


def test_info_names_the_version_back_end_and_peers(command):
    done = command("info")
    assert done.code == 0
    for fact in (kvsieve.__version__, kvsieve.backend(machine.best_device()), kvsieve.build_info()["cpu_simd"]):
        assert fact in done.out
    assert all(module in done.out for module in peers.PACKAGES)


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
    done = command(*SMALL_RUN, "--json", saved, "--markdown", first)
    assert done.code == 0
    report = json.loads(saved.read_text())
    assert report["stopped_at"] is None and report["machine"]["deep_gemm"] == "needs a GPU"
    rows = report["sections"][0]["rows"]
    assert [row["name"] for row in rows] == ["mooncake-b1", "1x4K"]
    for row in rows:
        assert set(row["values"]) == {name for name in SUITES["decode"].contenders if not CONTENDERS[name].peer_modules}
        assert min(row["values"].values()) > 0 and not row["errors"]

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
def test_every_measurement_works_on_a_gpu(command, tmp_path):
    saved = tmp_path / "run.json"
    cases = (f"--filter={name}" for name in ("1x4K", "8x2K", "1x64", "8x32K"))
    suites = ("decode", "short", "portable", "host", "scratch")
    done = command("bench", *suites, *cases, "--contenders", "floor,kvsieve*,torch", "--json", saved)
    report = Report.load(saved)
    assert done.code == 0 and not report.failures()
    assert all(section.rows and all(row.values for row in section.rows) for section in report.sections)


@pytest.mark.skipif(machine.cuda_problem() is not None, reason="needs a GPU")
def test_the_suites_with_goals_work_on_a_gpu(command, tmp_path):
    suites = [name for name, suite in SUITES.items() if suite.goals]
    done = command("bench", *suites, "--quick", "--no-peers", "--json", tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    assert done.code == 0 and not report.failures()
    assert all(section.rows and all(row.values for row in section.rows) for section in report.sections)


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_every_contender_passes_its_check_on_rows_that_share_keys(command, monkeypatch, tmp_path, case):
    monkeypatch.setattr(inputs, "num_layers", lambda case, device: 2)
    everyone = dataclasses.replace(SUITES["prefill"], contenders=tuple(CONTENDERS), cases=lambda: iter([case]))
    monkeypatch.setitem(SUITES, "prefill", everyone)
    done = command("bench", "prefill", "--device", "cpu", "--no-peers", "--json", tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    (row,) = report.sections[0].rows
    assert done.code == 0 and not row.errors and "deep_gemm" not in report.machine
    assert {"kvsieve", "kvsieve-apart", "kvsieve-scores"} <= set(row.values)
    assert ("kvsieve-flat" in row.values) == ("kvsieve-scores-flat" in row.values) == case.is_one_prompt


@pytest.mark.parametrize(("case", "chunks"), [(PROMPT, [16, 16, 8]), (SMALL_CASES[3], [6]), (RAGGED, [4])])
def test_the_chain_of_peers_cuts_a_prompt_into_chunks(monkeypatch, case, chunks):
    def top_k(scores, table, lengths, k, row_to_batch, *, page_size, out):
        seen.append(len(scores))
        scores = scores.masked_fill(torch.arange(scores.shape[1]) >= lengths[:, None], -math.inf)
        best, positions = scores.topk(k)
        pages = (table if row_to_batch is None else table[row_to_batch]).gather(1, positions // page_size)
        out.copy_((pages * page_size + positions % page_size).masked_fill(best == -math.inf, -1))

    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(top_k_page_table_transform=top_k))
    monkeypatch.setattr(peers, "_MAX_CHUNK_SCORES", 16 * 1000)
    batch, seen = batch_of(case), []
    Checker(batch).near_picks(peers.flashinfer(batch)["filtered"](batch.layers[-1]))
    Checker(batch).near_scores(result_of("deepgemm", batch))
    assert seen == chunks


def test_a_large_batch_is_checked_on_a_sample_and_for_unwritten_rows(monkeypatch):
    monkeypatch.setattr(check, "_MAX_FULLY_CHECKED_ROWS", 8)
    monkeypatch.setattr(check, "_SAMPLE_ROWS", 4)
    batch = batch_of(PROMPT)
    checker, positions = Checker(batch), result_of("kvsieve-flat", batch)
    checker.exact_positions(positions)
    for row, value in [(0, 5000), (39, -1), *((row, -2) for row in range(40))]:
        with pytest.raises(WrongResultError, match=f"row {row} "):
            checker.exact_positions(positions.index_fill(0, torch.tensor(row), value))


@pytest.mark.parametrize(
    ("suite", "times", "verdicts"),
    [
        (
            "prefill",
            {"4096on8K": {"kvsieve": 100, "flashinfer": 90}, "4096on128K": {"kvsieve": 1e4, "flashinfer": 4e4}},
            [
                "2 of 4 | 4096on8K | 1.90x | 1.15x | 1.50x | aim",
                "2 of 8 | 4096on8K | 0.90x | 1.00x |  | MISSED",
                "1 of 2 | 4096on128K | 866 | 950 | 1,200 | MISSED",
            ],
        ),
        (
            "prefill_hard",
            {"4096on8K": {"kvsieve": 10}, "4096on8K/rising": {"kvsieve": 14}, "4096on8K/falling": {"kvsieve": 9}},
            ["2 of 18 | 4096on8K/rising | 1.40x | 1.50x | 1.10x | met"],
        ),
        (
            "speculative",
            {"64x32K": {"kvsieve": 100}, "64x32K-n2": {"kvsieve": 104}, "64x32K-n4": {}},
            ["1 of 2 | 64x32K-n2 | 1.04x | 1.15x | 1.05x | aim", "0 of 2 |  |  | 1.90x | 1.40x | FAILED"],
        ),
        (
            "fp4",
            {"64x128K": {"kvsieve": 150}, "64x128K-fp4": {"kvsieve": 100}},
            ["1 of 2 | 64x128K-fp4 | 1.50x | 1.20x | 1.70x | met"],
        ),
        (
            "topk_scratch",
            {"256x1M-k8192": {"kvsieve-topk-default": 0}},
            ["1 of 6 | 256x1M-k8192 | 0.00 | 64.0 |  | met"],
        ),
        ("prefill_scratch", {"16384on1M": {"kvsieve-default": 300}}, ["1 of 2 | 16384on1M | 300 | 256 |  | MISSED"]),
        (
            "topk",
            {"4096x128K": {"floor": 700, "kvsieve-topk": 840, "flashinfer-topk": 2100, "sglang-jit": 1050}},
            [
                "1 of 34 | 4096x128K | 2.50x | 1.50x | 2.50x | aim",
                "1 of 34 | 4096x128K | 2.50x | 1.00x |  | met",
                "1 of 34 | 4096x128K | 1.25x |  | 1.50x | short of aim",
                "1 of 2 | 4096x128K | 1.20x | 1.50x | 1.10x | met",
            ],
        ),
        (
            "mla_prefill",
            {
                "prefill-14-t805": {"kvsieve-mla": 10, "flashinfer-mla": 90},
                "prefill-17-t15092": {"kvsieve-mla": 1000, "flashinfer-mla": 500},
            },
            [
                "2 of 19 | prefill-17-t15092 | 2.12x | 1.20x | 2.00x | aim",
                "2 of 19 | prefill-17-t15092 | 0.50x | 0.90x |  | MISSED",
                "1 of 5 | prefill-17-t15092 | 0.50x | 1.00x | 1.20x | MISSED",
            ],
        ),
        (
            "mla_long",
            {
                "64x8K-p1": {"floor": 190, "kvsieve-mla": 200, "flashinfer-mla": 220},
                "64x8K-n2-h128-p64": {"floor": 190, "kvsieve-mla": 400, "flashinfer-mla": 300, "flashmla": 380},
            },
            [
                "1 of 2 | 64x8K-p1 | 1.10x | 1.00x |  | met",
                "1 of 2 | 64x8K-p1 | 0.95x |  | 0.97x | short of aim",
                "1 of 1 | 64x8K-n2-h128-p64 | 0.95x | 0.90x | 1.10x | met",
            ],
        ),
        ("mla_causal", {"8192on8K-p1": {"kvsieve-mla": 2013}}, ["1 of 2 | 8192on8K-p1 | 580 | 551 | 690 | met"]),
        (
            "minimax",
            {"32x4K-blocks": {"kvsieve-minimax": 6}, "256x4K-blocks": {"kvsieve-minimax": 12}},
            ["1 of 12 | 32x4K-blocks | 6.00 | 5.00 |  | MISSED", "1 of 8 | 256x4K-blocks | 12.0 | 15.0 |  | met"],
        ),
    ],
)
def test_goals_are_judged_on_the_cases_that_were_run(command, tmp_path, suite, times, verdicts):
    report, _ = runner.plan([(SUITES[suite], [])], CONTENDERS, CPU)
    for case in SUITES[suite].cases():
        if (values := times.get(case.name)) is not None:
            figures = {"values": values, "errors": {} if values else {"kvsieve": "wrong result"}, "flop": case.flop}
            report.sections[0].rows.append(
                Row(case.name, case.shape, case.pattern, 1, 1, baseline=case.baseline, **figures)
            )
    report.save(tmp_path / "run.json")
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    lines = (tmp_path / "run.md").read_text().partition("**Goals")[2].splitlines()[4:]
    assert [line.split(" | ", 2)[2].removesuffix(" |") for line in lines if " | " in line] == verdicts


def test_results_saved_without_goals_can_be_shown(command, tmp_path):
    row = {"name": "a", "shape": "a", "pattern": "normal", "num_rows": 1, "num_keys": 1, "values": {"kvsieve": 12.5}}
    section = {"name": "decode", "title": "Decode", "metric": "time", "contenders": ["kvsieve"], "rows": [row]}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "machine": {}, "titles": {}, "sections": [section]}))
    assert "12.5" in command("bench", "--from", tmp_path / "run.json").out


def test_summaries_give_the_geometric_mean_and_the_worst_case(command, tmp_path):
    rows = [
        Row("a", "a", "normal", 1, 1, target=11, values={"floor": 5, "kvsieve": 10, "flashinfer": 80}),
        Row("b", "b", "normal", 1, 1, target=11, values={"floor": 5, "kvsieve": 40, "flashinfer": 20}),
    ]
    section = Section("decode", "Decode", "time", ["floor", "kvsieve", "flashinfer"], rows)
    Report({"device": "a card"}, {}, sections=[section]).save(tmp_path / "run.json")
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    summary = "| kvsieve | 2 | 25.0 | 4.00x (worst 8.00x, b) | 1 of 2 | 2.00x (worst 0.50x, b) |"
    assert summary in (tmp_path / "run.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("bench nosuch", "unknown suite 'nosuch'"),
        ("bench --contenders floor,nosuch", "unknown contender 'nosuch'"),
        ("bench --filter nosuch", "matches no case"),
        ("bench --device tpu", "not cpu, cuda or cuda:N"),
        ("bench --json missing/run.json", "cannot write"),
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
    monkeypatch.delattr(runner, "new_pool")
    done = command(*arguments.split())
    assert done.code == 2 and complaint in done.err
    assert not list(tmp_path.iterdir())


def test_a_rival_that_raises_is_reported_and_the_run_goes_on(command, monkeypatch, tmp_path):
    replace_call(monkeypatch, "torch", lambda batch: 1 / 0)
    done = command(*SMALL_RUN, "--contenders", "kvsieve,torch", "--json", tmp_path / "run.json")
    assert done.code == 0 and "decode 1x4K, torch: ZeroDivisionError" in done.out
    assert [list(row.values) for row in Report.load(tmp_path / "run.json").sections[0].rows] == [["kvsieve"]] * 2


def test_a_wrong_result_gets_no_figure_and_fails_the_run(command, monkeypatch, tmp_path):
    replace_call(monkeypatch, "kvsieve", lambda batch: batch.slots(torch.arange(2048)[None]))
    done = command(*SMALL_RUN, "--contenders", "kvsieve", "--json", tmp_path / "run.json")
    assert done.code == 1 and "wrong result" in done.out
    assert not any(row.values for row in Report.load(tmp_path / "run.json").sections[0].rows)


@pytest.mark.parametrize(
    ("culprit", "code", "measured"),
    [
        ("torch", 0, [[["kvsieve"], ["kvsieve"]], [["kvsieve"]]]),
        ("kvsieve", 1, [[[]], [["kvsieve", "torch"]]]),
    ],
)
def test_after_a_fault_the_run_goes_on_in_a_new_process(command, monkeypatch, tmp_path, culprit, code, measured):
    replace_call(monkeypatch, culprit, lambda batch: 1 / 0)
    monkeypatch.setattr(runner, "_is_usable", lambda device: False)
    arguments = ("bench", "decode", "short", *SMALL_RUN[2:], "--filter", "1x2K", "--contenders", "kvsieve,torch")
    done = command(*arguments, "--json", tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    assert done.code == code and "the device faulted" in done.out and report.stopped_at is None
    assert [[list(row.values) for row in section.rows] for section in report.sections] == measured


def test_a_run_that_is_cut_short_keeps_its_figures(command, monkeypatch, tmp_path):
    def interrupt_second_case(batch):
        if batch.case.name == "1x4K":
            raise KeyboardInterrupt
        return torch.empty(0)

    replace_call(monkeypatch, "floor", interrupt_second_case)
    done = command(*SMALL_RUN, "--contenders", "floor,kvsieve", "--json", tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    assert done.code == 1 and report.stopped_at == "decode 1x4K"
    assert report.sections[0].rows[0].values["kvsieve"] > 0


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_has_distinct_names_known_contenders_and_quick_cases(name):
    cases = list(SUITES[name].cases())
    assert len({case.name for case in cases}) == len(cases)
    assert set(SUITES[name].contenders) <= set(CONTENDERS)
    assert any(case.quick for case in cases)
    names = [case.name for case in cases]
    assert all(case.baseline in (None, *names[:index]) for index, case in enumerate(cases))
    assert all(goal.cases for goal in runner.plan([(SUITES[name], [])], [], CPU)[0].sections[0].goals)


@pytest.mark.parametrize("case", [*SUITES["decode"].cases()][::4], ids=lambda case: case.name)
def test_a_gpu_reads_four_times_its_l2_before_any_page_again(monkeypatch, case):
    l2_bytes = 50 << 20
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=l2_bytes))
    count = inputs.num_layers(case, torch.device("cuda"))
    assert count * case.num_scored_pages * case.page_bytes > 4 * l2_bytes
    order = measure.launch_order(SimpleNamespace(case=case, layers=tuple(range(count))), slow=False)
    assert len(order) > 1 and order == tuple(range(count)) * (len(order) // count)


def test_a_family_shares_its_prefix_and_no_more():
    case = with_prefix(uniform(6, 3072), 2048, family=3)
    batch = batch_of(case)
    assert len(batch.table.unique()) == case.num_pages == 2 * 32 + 6 * 16
    groups = result_of("kvsieve-find-groups", batch)
    assert groups[:, 1].tolist() == [0, 2048, 2048] * 2
    Checker(batch).exact_groups(groups)
    groups[4, 1] += 64
    with pytest.raises(WrongResultError, match="shares another number of keys"):
        Checker(batch).exact_groups(groups)


def test_a_batch_has_shuffled_pages_of_its_own_and_weights_of_both_signs():
    batch = batch_of(RAGGED)
    pages = batch.table[batch.in_use].tolist()
    assert len(set(pages)) == RAGGED.num_pages and pages != sorted(pages)
    assert batch.weights.min() < 0 < batch.weights.max()
    assert batch.wide_table.shape == (4, 16384)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda slots, unpicked: unpicked,
        lambda slots, unpicked: slots[3, 1],
        lambda slots, unpicked: slots[0, 0],
        lambda slots, unpicked: -1,
        lambda slots, unpicked: 2**30,
    ],
    ids=["worse key", "twice", "another row's key", "missing", "outside the cache"],
)
def test_the_checks_catch_one_wrong_pick(spoil):
    batch = batch_of(RAGGED)
    checker, slots = Checker(batch), result_of("kvsieve", batch)
    worst = batch.slots(batch.scores(batch.layers[-1])[:, :3001].argmin(dim=1, keepdim=True))[3, 0]
    checker.exact_picks(slots)
    checker.near_picks(slots.flip(1))
    slots[3, 0] = spoil(slots, worst)
    for judge in (checker.exact_picks, checker.near_picks):
        with pytest.raises(WrongResultError, match="row 3"):
            judge(slots)


def test_the_checks_catch_wrong_scores(monkeypatch):
    batch = batch_of(RAGGED)
    scores = batch.scores(batch.layers[-1])
    check_scorer(batch)
    Checker(batch).near_scores(scores.nan_to_num(neginf=math.nan))
    with pytest.raises(WrongResultError):
        Checker(batch).near_scores(scores * 1.1)
    monkeypatch.setattr(batch, "scores", lambda cache, rows: scores[rows] * 1.1)
    with pytest.raises(WrongResultError):
        check_scorer(batch)


def kth(scores):
    return scores.topk(256).values[-1]


WHAT_MAKES_IT_HARD = {
    "last-bits": lambda scores: scores.max() - scores.min() < 2**-15 and len(scores.unique()) == 255,
    "last-4-bits": lambda scores: scores.max() - scores.min() < 2**-19 and len(scores.unique()) == 15,
    "equal": lambda scores: len(scores.unique()) == 1,
    "mostly-zero": lambda scores: 0.98 < (scores == 0).float().mean() < 1 and kth(scores) == 0,
    "huge": lambda scores: scores.min() > 65504,
    "tiny": lambda scores: 0 < scores.abs().max() < 6e-8,
    "negative": lambda scores: scores.max() < 0,
    "signed-zeros": lambda scores: (scores == 0).all() and 0.4 < scores.signbit().float().mean() < 0.6,
    "subnormal": lambda scores: 0 < scores.abs().max() < torch.finfo(torch.float32).tiny,
    "non-finite": lambda scores: scores.isnan().any() and scores.isposinf().any() and scores.isneginf().any(),
    "few-pickable": lambda scores: 0 < scores.isfinite().sum() < 256,
    "rising": lambda scores: (scores.diff() > 0).all(),
    "falling": lambda scores: (scores.diff() < 0).all(),
    "clustered": lambda scores: ((scores >= kth(scores)).nonzero().flatten().diff() == 1).all(),
    "40-clusters": lambda scores: ((scores > 8).nonzero().flatten().diff() > 1).sum() in (39, 40),
    "recency": lambda scores: scores[-1000:].mean() > scores[:1000].mean() + 2 and (scores.diff() < 0).any(),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_is_in_the_scores_of_every_layer_and_is_then_taken_away(monkeypatch, pattern):
    monkeypatch.setattr(inputs, "num_layers", lambda case, device: 2)
    batch = batch_of(Case("2x8K", (8192, 8192), k=256, pattern=pattern))
    before = [layer.clone() for layer in batch.layers]
    with batch.dictated_scores():
        assert all(WHAT_MAKES_IT_HARD[pattern](row) for layer in batch.layers for row in batch.scores(layer))
        Checker(batch).exact_picks(result_of("kvsieve", batch))
    assert all(map(torch.equal, batch.layers, before))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_given_scores_follow_their_pattern(pattern):
    batch = ScoreBatch(given(2, 8192, k=256, pattern=pattern), CPU)
    assert all(WHAT_MAKES_IT_HARD[pattern](row) for row in batch.scores)
    SelectionChecker(batch).exact_slots(result_of("kvsieve-topk", batch))


def test_the_selection_suites_run_and_plot_on_a_cpu(command, tmp_path):
    pytest.importorskip("matplotlib")
    suites = ("topk", "minimax", "topk_hard", "topk_half", "topk_limits")
    cases = (f"--filter={name}" for name in ("8x4K*", "1x128K/equal", "1x128K-*16", "4096x1K-k32"))
    outputs = ("--json", tmp_path / "run.json", "--plot", tmp_path / "run.png")
    done = command("bench", *suites, *cases, "--device", "cpu", *outputs)
    report = Report.load(tmp_path / "run.json")
    assert done.code == 0 and not report.failures() and len(report.sections) == len(suites)
    assert all(
        section.rows and all(section.subject in row.values for row in section.rows) for section in report.sections
    )


@pytest.mark.parametrize(
    ("name", "case", "ways"),
    [
        ("torch-topk", given(3, 4096), 1),
        ("flashinfer-topk", given(3, 4096), 2),
        ("sglang-topk", given(3, 4096), 1),
        ("sglang-topk", given(3, 4096, k=512), 0),
        ("sglang-jit", given(3, 4096), 1),
        ("sglang-jit", given(600, 1024, k=512), 2),
        ("sglang-minimax", minimax_blocks(3, 20), 1),
    ],
)
def test_the_selection_peers_are_called_as_their_shims_expect(monkeypatch, name, case, ways):
    jit = SimpleNamespace(
        topk_transform_paged=sglang.topk_transform_512,
        topk_transform_paged_v2=sglang.topk_transform_512_v2,
        plan_topk_v2=sglang.plan_topk_v2,
    )
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setitem(sys.modules, "sgl_kernel", sglang)
    monkeypatch.setitem(sys.modules, "sglang.kernels.ops.attention.dsv4.topk", jit)
    monkeypatch.setitem(sys.modules, "sglang.kernels.ops.attention.minimax_decode_topk", sglang)
    batch = ScoreBatch(case, CPU)
    calls = CONTENDERS[name].prepare(batch)
    assert len(calls) == ways
    for call in calls.values():
        CONTENDERS[name].check(SelectionChecker(batch), call(batch.scores))


def test_the_selection_checks_catch_one_wrong_pick():
    batch = ScoreBatch(given(4, 1024, k=64), CPU)
    checker, slots = SelectionChecker(batch), result_of("kvsieve-topk", batch)
    checker.best_slots(slots.flip(1))
    worst = batch.slot_table()[3, batch.scores[3].argmin()]
    for wrong in (worst, slots[3, 1], slots[0, 0], -1, -2, 2**30):
        spoilt = slots.clone()
        spoilt[3, 0] = wrong
        for judge in (checker.exact_slots, checker.best_slots):
            with pytest.raises(WrongResultError, match="row 3"):
                judge(spoilt)


@pytest.mark.parametrize("output", [0, 1], ids=["page table", "key counts"])
def test_the_minimax_check_covers_both_outputs(output):
    batch = ScoreBatch(minimax_blocks(2, 20), CPU)
    result = result_of("kvsieve-minimax", batch)
    SelectionChecker(batch).block_pages(result)
    result[output][5] += 1
    with pytest.raises(WrongResultError, match="row 5"):
        SelectionChecker(batch).block_pages(result)


def attention_batch(case):
    return attention.AttentionBatch(case, attention.new_pool(attention.pool_pages(case, CPU), CPU))


def test_every_attention_contender_passes_its_check_and_reports_its_error(command, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(attention, "num_layers", lambda case, device: 2)
    monkeypatch.setattr(measure, "_CPU_SECONDS", 0)
    everyone = dataclasses.replace(SUITES["mla_cpu"], contenders=tuple(CONTENDERS), cases=lambda: iter(ATTENTION_CASES))
    monkeypatch.setitem(SUITES, "mla_cpu", everyone)
    outputs = ("--json", tmp_path / "run.json", "--plot", tmp_path / "run.png")
    done = command("bench", "mla_cpu", "--device", "cpu", "--no-peers", *outputs)
    report = Report.load(tmp_path / "run.json")
    assert done.code == 0 and not report.failures() and "torch-mla error" in done.out
    for case, row in zip(ATTENTION_CASES, report.sections[0].rows, strict=True):
        assert ("floor" in row.values) != case.has_prefill and ("torch-mla" in row.values) != case.apart
        assert all(1e-4 < row.deviations[name] < 5e-3 for name in CONTENDERS if name.startswith("kvsieve-mla"))


@pytest.mark.parametrize("case", ATTENTION_CASES, ids=lambda case: case.name)
def test_the_attention_peers_are_called_as_their_shims_expect(monkeypatch, case):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setitem(sys.modules, "flash_mla", flash_mla)
    monkeypatch.setattr(attention_peers, "is_hopper", lambda device: True)
    batch = attention_batch(case)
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
    report = Report({}, {}, sections=[Section("mla", "", "time", ["flashinfer-mla"])])
    list(runner.run(report, [runner.Job(report.sections[0], ATTENTION_CASES[0], CPU, ["flashinfer-mla"])], CPU))
    (row,) = report.sections[0].rows
    assert row.algorithms == {"flashinfer-mla": "fa2"} and "'absent'" in row.errors["flashinfer-mla"]


@pytest.mark.parametrize("output", [0, 1], ids=["out", "lse"])
def test_the_attention_check_catches_a_wrong_row_and_any_unwritten_one(output):
    batch = attention_batch(ATTENTION_CASES[2])
    checker, result = AttentionChecker(batch), result_of("kvsieve-mla", batch)
    assert checker.near(result) < 5e-3
    for row, value in [(31, 0.5), *((row, value) for row in range(32) for value in (-2, math.nan))]:
        spoilt = list(result)
        spoilt[output] = result[output].index_fill(0, torch.tensor(row), value)
        with pytest.raises(WrongResultError, match=f"row {row} "):
            checker.near(tuple(spoilt))


def test_an_error_goal_compares_with_the_peers_fastest_algorithm(command, tmp_path):
    report, _ = runner.plan([(SUITES["mla_causal"], [])], CONTENDERS, CPU)
    row = Row("8192on8K-p1", "8192on8K-p1", "normal", 1, 1)
    row.record("kvsieve-mla", "", 100, 0.004)
    row.record("flashinfer-mla", "fa3", 100, 0.002)
    row.record("flashinfer-mla", "fa2", 200, 0.008)
    report.sections[0].rows.append(row)
    report.save(tmp_path / "run.json")
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    tables = (tmp_path / "run.md").read_text()
    assert "| 0.400% | 0.200% |" in tables and "| 2.00x | 1.50x |  | MISSED |" in tables


def test_attention_on_a_gpu_finds_its_keys_cold_within_a_bounded_pool(monkeypatch):
    l2_bytes, gpu = 50 << 20, torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=l2_bytes))
    for case in (case for name, suite in SUITES.items() if name.startswith("mla") for case in suite.cases()):
        count = attention._num_layers(case, gpu)
        order = measure.launch_order(SimpleNamespace(case=case, layers=tuple(range(count))), slow=False)
        assert len(order) == count or count * case.num_pages * case.page_bytes > 4 * l2_bytes
        assert len(order) < 256 and attention.pool_pages(case, gpu) * 64 * 1152 < 1 << 30
