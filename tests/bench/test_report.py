"""The benchmark's tables: verdicts on goals, and summaries."""

import json
from pathlib import Path

import pytest

from bench.inputs import CPU
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import runner
from kvsieve.bench.harness.report import Report, Row, Section
from kvsieve.bench.harness.tables import figure
from kvsieve.bench.suites import SUITES


@pytest.mark.parametrize(
    ("suite", "times", "verdicts"),
    [
        (
            "hard",
            {"1x32K": {"kvsieve": 10}, "1x32K/rising": {"kvsieve": 21}},
            ["1 of 80 | 1x32K/rising | 2.10x | 2.00x | 1.20x | MISSED"],
        ),
        (
            "prefill",
            {"4096on8K": {"kvsieve": 100, "chain": 90}, "4096on128K": {"kvsieve": 1e4, "chain": 4e4}},
            [
                "2 of 4 | 4096on8K | 1.90x | 1.15x | 1.50x | aim",
                "2 of 15 | 4096on8K | 0.90x | 1.00x |  | MISSED",
                "1 of 2 | 4096on128K | 866 | 950 | 1,200 | MISSED",
            ],
        ),
        (
            "prefill",
            {"4096on32K-h32": {"kvsieve": 100, "kvsieve-padded": 111}},
            [*["0 of 15 |  |  | 1.00x |  | not compared"] * 2, "1 of 15 | 4096on32K-h32 | 1.11x | 1.10x |  | MISSED"],
        ),
        (
            "prefill_hard",
            {"4096on8K": {"kvsieve": 10}, "4096on8K/rising": {"kvsieve": 14}, "4096on8K/falling": {"kvsieve": 9}},
            ["2 of 18 | 4096on8K/rising | 1.40x | 1.50x | 1.10x | met"],
        ),
        (
            "speculative",
            {"64x32K": {"kvsieve": 100}, "64x32K-n2": {"kvsieve": 104}, "64x32K-n4": {}},
            [
                "1 of 2 | 64x32K-n2 | 1.04x | 1.15x | 1.05x | aim",
                "0 of 2 |  |  | 1.90x | 1.40x | FAILED",
                "0 of 18 |  |  | 1.00x |  | FAILED",
            ],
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
            {"4096x128K": {"floor": 700, "kvsieve-topk": 840, "sglang-v2": 1050}},
            [
                "1 of 34 | 4096x128K | 1.25x |  | 1.50x | short of aim",
                "1 of 34 | 4096x128K | 1.25x | 1.00x |  | met",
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
                "0 of 19 |  |  | 1.50x |  | not compared",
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
                "0 of 8 |  |  | 1.50x |  | not compared",
            ],
        ),
        (
            "mla_causal",
            {"8192on8K-p1": {"kvsieve-mla": 2013}},
            [
                "0 of 2 |  |  | 0.95x |  | not compared",
                "1 of 2 | 8192on8K-p1 | 580 | 551 | 690 | met",
                "0 of 2 |  |  | 1.50x |  | not compared",
            ],
        ),
        (
            "minimax",
            {"32x4K-blocks": {"kvsieve-minimax": 6}, "256x4K-blocks": {"kvsieve-minimax": 12}},
            [
                "1 of 12 | 32x4K-blocks | 6.00 | 5.00 |  | MISSED",
                "1 of 8 | 256x4K-blocks | 12.0 | 15.0 |  | met",
                "0 of 20 |  |  |  | 1.50x | not compared",
            ],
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


def test_a_goal_whose_peer_did_not_run_is_shown_as_not_compared(command, tmp_path):
    report, _ = runner.plan([(SUITES["decode"], [])], CONTENDERS, CPU)
    report.sections[0].rows.append(Row("1x4K", "1x4K", "normal", 1, 1, target=12, values={"kvsieve": 15}))
    report.save(tmp_path / "run.json")
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    tables = (tmp_path / "run.md").read_text()
    assert "| kvsieve | 1 of 34 | 1x4K | 1.25x | 1.00x |  | MISSED |" in tables
    assert "| kvsieve | 0 of 34 |  |  | 1.50x | 2.00x | not compared |" in tables
    assert "kvsieve-wide" not in tables


def test_results_saved_without_goals_can_be_shown(command, tmp_path):
    row = {"name": "a", "shape": "a", "pattern": "normal", "num_rows": 1, "num_keys": 1, "values": {"kvsieve": 12.5}}
    section = {"name": "decode", "title": "Decode", "metric": "time", "contenders": ["kvsieve"], "rows": [row]}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "machine": {}, "titles": {}, "sections": [section]}))
    assert "12.5" in command("bench", "--from", tmp_path / "run.json").out


def test_results_of_release_0_1_open_whole_and_their_chain_goes_by_its_own_name(command, tmp_path):
    stored = Path(__file__).parent / "stored" / "bench_results.json"
    done = command("bench", "--from", stored, "--json", tmp_path / "again.json", "--markdown", tmp_path / "run.md")
    assert done.code == 0 and "a card" in done.out and "1 of 34 cases skipped" in done.out
    tables = (tmp_path / "run.md").read_text()
    assert "chain" not in tables and "chain" not in done.out and "sglang-v2" not in tables
    assert "| decode: mean speed against DeepGEMM + FlashInfer | kvsieve | 1 of 1 | 1x4K | 1.42x |" in tables
    assert "| decode step: mean speed against DeepGEMM + FlashInfer + FlashMLA |" in tables
    sections = json.loads(stored.read_text())["sections"]
    for old, new in zip(sections, Report.load(tmp_path / "again.json").sections, strict=True):
        assert old["contenders"] == new.contenders
        assert [row | {"findings": {}} for row in old["rows"]] == [vars(row) for row in new.rows]
        assert all(f"| {figure(value)} |" in tables for value in old["rows"][0]["values"].values())
    narrowed = command("bench", "topk", "--from", stored, "--contenders", "sglang-jit").out
    assert "2.89" in narrowed and "3.93" not in narrowed


def saved(path, device, **rows):
    contenders = ["floor", "kvsieve", "chain"]
    rows = [Row(name, name, "normal", 1, 1, **fields) for name, fields in rows.items()]
    Report({}, sections=[Section("decode", "", "time", contenders, rows, machine={"device": device})]).save(path)
    return path


def test_compare_lists_what_of_ours_got_over_5_percent_worse_or_failed(command, tmp_path):
    usual = {"values": {"floor": 50, "kvsieve": 100, "chain": 120}}
    before = saved(tmp_path / "before.json", "one card", level=usual, slower=usual, broken=usual, gone=usual)
    now = saved(
        tmp_path / "now.json",
        "another card",
        level={"values": {"floor": 90, "kvsieve": 104.9, "chain": 200}},
        slower={"values": {"floor": 51, "kvsieve": 106}},
        broken={"errors": {"kvsieve": "wrong result"}},
        new=usual,
    )
    done = command("bench", "--from", now, "--compare", before)
    losses = [line.split() for line in done.out.partition("2 of 3 figures are more than 5% worse")[2].splitlines()]
    assert done.code == 1 and [line for line in losses if "kvsieve" in line] == [
        ["decode", "slower", "kvsieve", "100", "106", "1.06x", "floor", "1.02x"],
        ["decode", "broken", "kvsieve", "100", "failed"],
    ]
    assert "ran on another card, and before on one card" in done.out
    same = command("bench", "--from", before, "--compare", before)
    assert same.code == 0 and "0 of 4 figures" in same.out
    apart = command("bench", "--from", now, "--compare", saved(tmp_path / "other.json", "one card", other=usual))
    assert apart.code == 1 and "no figure of kvsieve in common" in apart.err


def test_summaries_give_the_geometric_mean_and_the_worst_case(command, tmp_path):
    rows = [
        Row("a", "a", "normal", 1, 1, target=11, values={"floor": 5, "kvsieve": 10, "chain": 80}),
        Row("b", "b", "normal", 1, 1, target=11, values={"floor": 5, "kvsieve": 40, "chain": 20}),
    ]
    section = Section("decode", "Decode", "time", ["floor", "kvsieve", "chain"], rows)
    Report({}, sections=[section]).save(tmp_path / "run.json")
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    summary = "| kvsieve | 2 | 25.0 | 4.00x (worst 8.00x, b) | 1 of 2 | 2.00x (worst 0.50x, b) |"
    assert summary in (tmp_path / "run.md").read_text()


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
