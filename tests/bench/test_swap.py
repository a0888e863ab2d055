"""The swap suite times what it says: calls that miss a fifth of their picks, and a copy of as many bytes."""

import pytest

from bench.inputs import batch_of, report_of
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import runner
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.suites import SUITES
from kvsieve.bench.swap.check import SwapChecker

pytestmark = pytest.mark.slow

CASES = runner.select_cases(SUITES["swap"], ["1x*"], quick=False)


def test_the_suite_measures_and_checks_each_case(backend):
    report = report_of(SUITES["swap"], CASES, backend.device)
    assert not report.failures()
    assert [len(row.values) for row in report.sections[0].rows] == [2, 2, 1]


def test_the_copy_moves_a_fifth_of_the_picked_bytes():
    batch = batch_of(CASES[1])
    assert CONTENDERS["plain-copy"].prepare(batch)[""](batch.layers[0]).nbytes == 410 * 1152


@pytest.mark.parametrize("complaint", ["did not miss 410 picks", "has no slot", "does not hold"])
def test_the_check_notices_a_wrong_call(complaint):
    batch = batch_of(CASES[0])
    call = CONTENDERS["kvsieve-swap"].prepare(batch)[""]
    slots = call(batch.layers[0])
    SwapChecker(batch).tokens_and_misses(slots)
    if "miss" in complaint:
        batch.step -= 1
        call(batch.layers[0])
    else:
        slots[0, 0] = -1 if "no slot" in complaint else slots[0, 1]
    with pytest.raises(WrongResultError, match=complaint):
        SwapChecker(batch).tokens_and_misses(slots)
