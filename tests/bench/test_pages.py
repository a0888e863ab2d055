"""The figures in the README and in docs/performance.md are those that the committed results give."""

import re
import shutil
from pathlib import Path

import pytest

from bench.engine_runs import report_of, runs_of
from bench.inputs import CPU
from kvsieve.bench import pages
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import runner
from kvsieve.bench.harness.report import Report, Row, is_ours
from kvsieve.bench.pages import engine, layout
from kvsieve.bench.sglang.judge import Finding
from kvsieve.bench.suites import GROUPS, SUITES

ROOT = Path(__file__).parents[2]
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


def check_size(path):
    """The engine's sections come last."""
    suites, _, engines = path.read_bytes().partition(b'{"name": "sglang/')
    assert len(suites) < 150_000 and len(engines) < 100_000


def row_of(report, name):
    return next(row for row in report.sections[0].rows if row.name == name)


def test_the_committed_pages_and_plot_are_what_the_committed_results_give():
    assert not pages.stale(ROOT), "run `kvsieve pages`"
    check_size(ROOT / pages.RESULTS)


def test_no_time_or_speed_up_is_typed_by_hand():
    speed = (ROOT / "README.md").read_text().partition("\n## The kernels alone")[2].partition("\n## ")[0]
    for text in ((ROOT / PAGE).read_text(), speed):
        prose = re.sub(r"<!-- results.*?end of results -->|`[^`]*`", "", text, flags=re.DOTALL)
        assert "<!-- results" in text and not re.findall(r"\b\d+\.\d+x?|\d+(?:x\b|%| us\b| ms\b| TFLOP)", prose)


def test_one_group_of_suites_and_the_engines_fill_every_place_and_every_line(command, checkout):
    assert sorted(GROUPS["published"]) == sorted(layout.suites())
    assert "left out" not in publish(command, run_of(*GROUPS["published"]))
    publish(command, report_of(runs_of()))
    page = PAGE.read_text()
    assert "Not measured" not in page + Path("README.md").read_text() and "It loses no case." in page
    assert all(f"<!-- results: {name} -->" in page for name in {*layout.TABLES, *engine.BLOCKS} - {"engine_headlines"})
    assert all(f"| {line.work} | {line.against} |" in page for line in layout.COMPARISONS)
    assert pages.PLOT.read_bytes().startswith(b"\x89PNG") and not pages.stale(checkout)
    check_size(pages.RESULTS)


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


def test_the_means_by_heads_cover_their_batches_and_say_when_a_peer_lacks_one(command, checkout):
    run = run_of("sparse_decode")
    row_of(run, "1x32K-h8-fp8").values["flashmla-sparse"] = 20.0 * 2**5
    row_of(run, "256x32K-h8-fp8").values["flashmla-sparse"] = 1.0
    del row_of(run, "8x32K-h8-fp8").values["sglang-triton"]
    for row in run.sections[0].rows:
        if "-h8-" not in row.name:
            del row.values["flashinfer-sm90"]
    publish(command, run)
    assert "| 8 | 4.00x | 2.00x (4 of 5 cases) | 2.00x | 2.00x |\n| 16 | 2.00x | 2.00x | 2.00x |  |" in PAGE.read_text()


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
    released = Report.load(Path(__file__).parent / "stored" / "bench_results.json")
    for run, reason in [
        (cut_short, "all of its cases"),
        (no_peer, "lose the figures of sglang-v2"),
        (released, "all of its cases"),
        (run_of("scores"), "no page shows it"),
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


def test_the_readme_leads_with_the_engine_and_shows_its_losses(command, checkout):
    runs = runs_of(settings=["*-bf16:dsa_decode_backend=flashmla_sparse"])
    _, slower = runs["v32-h128-bf16.kvsieve"]
    slower.cases["decode-32"]["us"], slower.memory["reserved"] = 2500.0, 5064.0
    publish(command, report_of(runs))
    readme, page = Path("README.md").read_text(), PAGE.read_text()
    assert readme.index("SGLang 1.0.1 on card A") < readme.index("results: headlines")
    assert "| FP8 | 16 | 2.00x | 2.00x | 2.00x | 2.00x |" in readme
    assert "| bfloat16 | 128 | 2.00x | 0.80x | 2.00x | 2.00x |" in readme and "slower in 1 of these 16" in readme
    assert all(re.search("FA3.* was not timed.*`flashmla_sparse`", text) for text in (readme, page))
    assert "| `v32-h128-bf16` | 1,000 / 2,000 (2.00x) | 2,500 / 2,000 (0.80x) | 1.00 / 2.00 (2.00x) |" in page
    assert "| `v32-h128-bf16` | 4,000 / 4,100 | 5,064 / 5,000 |" in page
    assert re.findall("- SGLang as .*", page) == [
        "- SGLang as `v32-h128-bf16`, against stock: `decode-32` 0.80x.",
        "- SGLang as `v32-h128-bf16`, peak memory against stock's: 64 MiB more reserved.",
    ]
    assert not pages.stale(checkout)

    publish(command, report_of(runs_of()))
    assert "FA3" not in Path("README.md").read_text()


def test_the_engines_parts_merge_from_separate_runs_and_failed_checks_are_shown(command, checkout):
    publish(command, report_of(runs_of("v32-h128-fp8:time", "glm5-h16-fp8-mtp-http:repeat")))
    publish(command, run_of("topk"))
    runs = runs_of("v32-h16-fp8:time", "v32-h128-fp8:check")
    runs["v32-h128-fp8.kvsieve"][1].findings["draft extend control"] = Finding("caught 3 of 4", False)
    publish(command, report_of(runs, device="card B"))
    readme, page = Path("README.md").read_text(), PAGE.read_text()
    assert re.findall(r"\| FP8 \| (\d+) \| 2.00x", readme) == ["16", "128"] and "v2 | 2.00x" in readme
    assert "on card B and SGLang 1.0.1 on card A" in readme
    assert "| `glm5-h16-fp8-mtp-http` | repeats | 3 of 3 runs | 1 of 3 runs |" in page
    assert "| `v32-h128-fp8` | draft extend | 99.9% are stock's; margin 0.01 | **failed:** caught 3 of 4 |  |" in page
    assert "- kvsieve failed in `sglang/v32-h128-fp8/check`: `draft extend control`." in page


def test_an_engine_that_is_alone_or_did_not_finish_changes_nothing(command, checkout):
    publish(command, report_of(runs_of("v32-h16-fp8")))
    before = [path.read_text() for path in (pages.RESULTS, *pages.PAGES)]
    failed, cut_short, raised = (runs_of(f"v32-h16-fp8:{part}") for part in ("time", "repeat", "check"))
    failed["v32-h16-fp8.stock"][1].errors["time"] = "RuntimeError: /some/file"
    del cut_short["v32-h16-fp8.kvsieve"][1].seconds["check"]
    raised["v32-h16-fp8.kvsieve"][1].findings["decode comparison"] = Finding("OSError: /some/file", False)
    for runs in (runs_of("v32-h16-fp8:kvsieve,time"), failed, cut_short, raised):
        out = publish(command, report_of(runs, device="card B"))
        assert "did not get to its end" in out and "merged" not in out
        assert [path.read_text() for path in (pages.RESULTS, *pages.PAGES)] == before
