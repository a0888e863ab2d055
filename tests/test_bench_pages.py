"""The figures in the README and in docs/performance.md are those that the committed results give."""

import re
import shutil
from pathlib import Path

import pytest

from bench_inputs import CPU
from kvsieve.bench import pages, runner
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.pages import layout
from kvsieve.bench.report import Report, Row, is_ours
from kvsieve.bench.suites import GROUPS, SUITES

ROOT = Path(__file__).parents[1]
PAGE = Path("docs/performance.md")


@pytest.fixture
def checkout(monkeypatch, tmp_path):
    """The pages, with no results."""
    pytest.importorskip("matplotlib")
    (tmp_path / "docs").mkdir()
    for page in pages.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    Report({}).save(tmp_path / pages.RESULTS)
    monkeypatch.chdir(tmp_path)
    pages.update(tmp_path, [])
    return tmp_path


def run_of(*suites, device="card A", peer_time=20.0):
    """A run in which each of ours takes 10 on every case."""
    report, _ = runner.plan([(SUITES[name], []) for name in suites], CONTENDERS, CPU)
    for section in report.sections:
        section.machine |= {"device": device, "deep_gemm": "0.2.5"}
        for case in SUITES[section.name].cases():
            values = {name: 10.0 if is_ours(name) else peer_time for name in section.contenders}
            section.rows.append(Row(case.name, case.shape, case.pattern, 1, 1, values=values, baseline=case.baseline))
    return report


def publish(command, report):
    report.save(Path("run.json"))
    done = command("pages", "run.json")
    assert done.code == 0, done.err
    return done.out


def row_of(report, name):
    return next(row for row in report.sections[0].rows if row.name == name)


def test_the_committed_pages_and_plot_are_what_the_committed_results_give():
    assert not pages.stale(ROOT), "run `kvsieve pages`"
    assert (ROOT / pages.RESULTS).stat().st_size < 150_000


def test_no_time_or_speed_up_is_typed_by_hand():
    speed = (ROOT / "README.md").read_text().partition("\n## Speed")[2].partition("\n## ")[0]
    for text in ((ROOT / PAGE).read_text(), speed):
        prose = re.sub(r"<!-- results.*?end of results -->|`[^`]*`", "", text, flags=re.DOTALL)
        assert "<!-- results" in text and not re.findall(r"\b\d+\.\d+x?|\d+(?:x\b|%| us\b| ms\b| TFLOP)", prose)


def test_one_group_of_suites_fills_every_place_and_every_line(command, checkout):
    assert sorted(GROUPS["published"]) == sorted(layout.suites())
    assert "left out" not in publish(command, run_of(*GROUPS["published"]))
    page = PAGE.read_text()
    assert "Not measured" not in page + Path("README.md").read_text() and "It loses no case." in page
    assert all(f"<!-- results: {name} -->" in page for name in layout.TABLES)
    assert all(f"| {line.work} | {line.against} |" in page for line in layout.COMPARISONS)
    assert pages.PLOT.read_bytes().startswith(b"\x89PNG") and not pages.stale(checkout)
    assert pages.RESULTS.stat().st_size < 150_000


def test_means_worst_cases_losses_and_failures_come_from_the_results(command, checkout):
    run = run_of("sparse_step")
    row_of(run, "mooncake-b1").values["chain-step"] = 5.0
    row_of(run, "mooncake-b2").values["chain-step"] = 9.0
    failed = row_of(run, "mooncake-b4")
    failed.errors["kvsieve-step"] = "OSError: /some/file is missing"
    del failed.values["kvsieve-step"]
    assert "in which 1 figures failed" in publish(command, run)
    page = PAGE.read_text()
    assert "| the chain + FlashMLA | 1.64x | 0.50x | 2 of 11 |" in Path("README.md").read_text()
    assert "| the chain + FlashMLA | 1.64x | 0.50x, `mooncake-b1` | 2 of 11 |" in page
    assert "against the chain + FlashMLA: `mooncake-b1` 0.50x, `mooncake-b2` 0.90x.\n" in page
    assert "- kvsieve failed in `sparse_step`: `mooncake-b4`." in page
    assert "| `mooncake-b4` | 20.0 | failed | 20.0 |  |" in page
    assert "/some/file" not in pages.RESULTS.read_text()


def test_a_figure_that_is_edited_on_either_side_makes_its_file_stale(command, checkout):
    publish(command, run_of("decode"))
    PAGE.write_text(PAGE.read_text().replace("2.00x", "2.50x", 1))
    assert pages.stale(checkout) == [PAGE]
    assert command("pages").out.strip() == f"updated {PAGE}"
    results = Report.load(pages.RESULTS)
    row_of(results, "1x4K").values["chain"] = 1.0
    results.save(pages.RESULTS)
    assert pages.stale(checkout) == [*pages.PAGES, pages.PLOT]


def test_a_later_run_replaces_its_own_suites_and_each_keeps_its_card(command, checkout):
    publish(command, run_of("sparse_step", "topk"))
    publish(command, run_of("topk", device="card B", peer_time=30.0))
    step, topk = Report.load(pages.RESULTS).sections
    assert (step.machine["device"], step.machine["deep_gemm"]) == ("card A", "0.2.5")
    assert topk.machine["device"] == "card B" and "deep_gemm" not in topk.machine
    readme = Path("README.md").read_text()
    assert "card A and card B" in readme and "v2 | 3.00x" in readme and "FlashMLA | 2.00x" in readme
    assert re.search(r"- card B\..*Suites: `topk`\.", PAGE.read_text())


def test_a_run_that_would_mislead_changes_nothing(command, checkout):
    publish(command, run_of("topk"))
    before = [path.read_text() for path in (pages.RESULTS, *pages.PAGES)]
    cut_short, no_peer = run_of("topk", peer_time=1.0), run_of("topk")
    cut_short.sections[0].rows.pop()
    for row in no_peer.sections[0].rows:
        del row.values["sglang-v2"]
    released = Report.load(ROOT / "tests" / "stored" / "bench_results.json")
    for run, reason in [
        (cut_short, "all of its cases"),
        (no_peer, "lose the figures of sglang-v2"),
        (released, "all of its cases"),
        (run_of("short"), "no page shows it"),
    ]:
        out = publish(command, run)
        assert reason in out and "merged" not in out
        assert [path.read_text() for path in (pages.RESULTS, *pages.PAGES)] == before


def test_what_a_results_file_says_stays_text(command, checkout):
    run = run_of("swap", device="<!-- end of results -->\n# [a](b) | $x$")
    run.sections[0].rows[0].name = "`|<b>"
    publish(command, run)
    page = PAGE.read_text()
    assert page.count("<!-- end of results -->") == page.count("<!-- results: ")
    assert "<b>" not in page and "[a]" not in page and not pages.stale(checkout)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("results: topk", "results: nosuch", "does not have"), ("<!-- end of results -->", "", "has no end")],
)
def test_a_broken_marker_is_an_error_and_nothing_is_written(command, checkout, old, new, complaint):
    PAGE.write_text(PAGE.read_text().replace(old, new, 1))
    before = [path.read_text() for path in (pages.RESULTS, *pages.PAGES)]
    run_of("topk").save(Path("run.json"))
    done = command("pages", "run.json")
    assert done.code == 1 and complaint in done.err
    assert [path.read_text() for path in (pages.RESULTS, *pages.PAGES)] == before
