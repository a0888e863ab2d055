"""The benchmark's tables and summaries, stored results, and comparisons with them."""

import json
from pathlib import Path

from bench.inputs import CPU
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import runner
from kvsieve.bench.harness.report import Report, Row, Section
from kvsieve.bench.harness.tables import figure
from kvsieve.bench.suites import SUITES


def test_results_of_release_0_1_open_whole(command, tmp_path):
    stored = Path(__file__).parent / "stored" / "bench_results.json"
    done = command("bench", "--from", stored, "--json", tmp_path / "again.json", "--markdown", tmp_path / "run.md")
    assert done.code == 0 and "a card" in done.out and "1 of 34 cases skipped" in done.out
    tables = (tmp_path / "run.md").read_text()
    assert "chain" not in tables and "chain" not in done.out and "sglang-v2" not in tables
    assert "| vs flashinfer |" in tables and "| 1.42x |" in tables and "| vs flashmla-step |" in tables
    sections = json.loads(stored.read_text())["sections"]
    for old, new in zip(sections, Report.load(tmp_path / "again.json").sections, strict=True):
        assert old["contenders"] == new.contenders
        assert [row | {"findings": {}} for row in old["rows"]] == [vars(row) for row in new.rows]
        assert all(f"| {figure(value)} |" in tables for value in old["rows"][0]["values"].values())
    narrowed = command("bench", "topk", "--from", stored, "--contenders", "sglang-jit").out
    assert "2.89" in narrowed and "3.93" not in narrowed


def test_stored_results_of_suites_that_are_gone_keep_their_figures(command, tmp_path):
    def section(name, metric, *rows):
        rows = [
            {"name": name, "shape": name, "pattern": "normal", "num_rows": 1, "num_keys": 1, **row}
            for name, row in rows
        ]
        return {"name": name, "title": name, "metric": metric, "contenders": ["kvsieve-gone"], "rows": rows}

    usual, grown = {"values": {"kvsieve-gone": 12.5}}, {"values": {"kvsieve-gone": 100}, "baseline": "a", "growth": 10}
    sections = [section("scaling", "time", ("a", usual), ("b", grown)), section("layer", "launches", ("a", usual))]
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "machine": {}, "titles": {}, "sections": sections}))
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    tables = (tmp_path / "run.md").read_text()
    assert "| b | 100 | 8.00x | 10.0x |" in tables and "**layer (launches)**" in tables
    narrowed = command("bench", "scaling", "--from", tmp_path / "run.json")
    assert narrowed.code == 0 and "8.00x" in narrowed.out and "launches" not in narrowed.out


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
        Row("a", "a", "normal", 1, 1, values={"floor": 5, "kvsieve": 10, "chain": 80}),
        Row("b", "b", "normal", 1, 1, values={"floor": 5, "kvsieve": 40, "chain": 20}),
    ]
    section = Section("decode", "Decode", "time", ["floor", "kvsieve", "chain"], rows)
    Report({}, sections=[section]).save(tmp_path / "run.json")
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    summary = "| kvsieve | 2 | 25.0 | 4.00x (worst 8.00x, b) | 2.00x (worst 0.50x, b) |"
    assert summary in (tmp_path / "run.md").read_text()


def test_the_error_that_is_shown_is_that_of_the_peers_fastest_algorithm(command, tmp_path):
    report, _ = runner.plan([(SUITES["mla_long"], [])], CONTENDERS, CPU)
    row = Row("64x8K-p1", "64x8K-p1", "normal", 1, 1)
    row.record("kvsieve-mla", "", 100, 0.004)
    row.record("flashinfer-mla", "fa3", 100, 0.002)
    row.record("flashinfer-mla", "fa2", 200, 0.008)
    report.sections[0].rows.append(row)
    report.save(tmp_path / "run.json")
    assert command("bench", "--from", tmp_path / "run.json", "--markdown", tmp_path / "run.md").code == 0
    tables = (tmp_path / "run.md").read_text()
    assert "| 0.400% | 0.200% |" in tables
