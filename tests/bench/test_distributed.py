"""The distributed suite times a merge whose result is checked."""

import dataclasses

import pytest

from bench.inputs import batch_of, report_of, result_of
from kvsieve.bench.distributed.check import MergeChecker
from kvsieve.bench.harness import runner
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.suites import SUITES

pytestmark = pytest.mark.slow

SUITE = SUITES["distributed"]
CASES = [dataclasses.replace(case, seq_lens=(4096, 4096), k=64) for case in runner.select_cases(SUITE, ["64x*"], False)]


def test_the_suite_measures_and_checks_each_case(backend):
    report = report_of(SUITE, CASES, backend.device)
    assert len(report.sections[0].rows) == 7 and not report.failures()
    assert all(row.values["kvsieve-merge"] > 0 for row in report.sections[0].rows)


@pytest.mark.parametrize(("part", "complaint"), [(0, "positions of one card"), (1, "own slots"), (2, "miscounts")])
def test_the_check_notices_a_wrong_result(part, complaint):
    batch = batch_of(CASES[1])
    picks = result_of("kvsieve-merge", batch)
    picks[part].view(-1)[-1] += 1
    with pytest.raises(WrongResultError, match=f"row 1 .*{complaint}"):
        MergeChecker(batch).exact_picks(picks)
