"""The distributed suite times a merge whose result is checked."""

import dataclasses

import pytest
import torch

from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.distributed.check import MergeChecker
from kvsieve.bench.distributed.inputs import MergeBatch
from kvsieve.bench.harness import runner
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.suites import SUITES

pytestmark = pytest.mark.slow

SUITE = SUITES["distributed"]
CASES = [dataclasses.replace(case, seq_lens=(4096, 4096), k=64) for case in runner.select_cases(SUITE, ["64x*"], False)]


def test_the_suite_measures_and_checks_each_case(backend):
    report, jobs = runner.plan([(SUITE, CASES)], CONTENDERS, backend.device)
    assert len(list(runner.run(report, jobs, backend.device))) == 7 and not report.failures()
    assert all(row.values["kvsieve-merge"] > 0 for row in report.sections[0].rows)


@pytest.mark.parametrize(("part", "complaint"), [(0, "positions of one card"), (1, "own slots"), (2, "miscounts")])
def test_the_check_notices_a_wrong_result(part, complaint):
    batch = MergeBatch(CASES[1], torch.device("cpu"))
    picks = CONTENDERS["kvsieve-merge"].prepare(batch)[""](batch.layers[0])
    picks[part].view(-1)[-1] += 1
    with pytest.raises(WrongResultError, match=f"row 1 .*{complaint}"):
        MergeChecker(batch).exact_picks(picks)
