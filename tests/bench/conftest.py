import dataclasses

import pytest

from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness.report import Report
from kvsieve.bench.suites import SUITES


@pytest.fixture
def bench(command, tmp_path):
    """Runs `kvsieve bench`. Its result also has the `report` that it saved, and the `rows` of the first suite."""

    def run(*arguments):
        done = command("bench", *arguments, "--json", tmp_path / "run.json")
        done.report = Report.load(tmp_path / "run.json")
        done.rows = done.report.sections[0].rows
        return done

    return run


@pytest.fixture
def bench_everyone(bench, monkeypatch):
    """The same with all contenders but the peers, on the CPU and on other cases than the suite's. None may fail."""

    def run(name, cases, *arguments):
        everyone = dataclasses.replace(SUITES[name], contenders=tuple(CONTENDERS), cases=lambda: iter(cases))
        monkeypatch.setitem(SUITES, name, everyone)
        done = bench(name, "--device", "cpu", "--no-peers", *arguments)
        assert done.code == 0 and not done.report.failures()
        return done

    return run
