"""The suites of MiniMax-M3 and Qwen time what they say, and notice a wrong result."""

import pytest

from bench.inputs import batch_of, report_of, result_of
from kvsieve.bench.gqa.check import GqaChecker
from kvsieve.bench.gqa.suites import sized
from kvsieve.bench.harness.shapes import causal, uniform
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.suites import SUITES

CASES = [
    sized(uniform(2, 3072), "minimax", "fp8", heads=4),
    sized(causal(9, 3072), "qwen", "bf16", heads=4),
    sized(causal(9, 3072), "minimax", "bf16", heads=4, key_heads=2),
    sized(uniform(2, 3072), "qwen", "fp8", heads=3, key_heads=1, dim=256),
]


def test_each_call_is_measured_and_checked(backend):
    report = report_of(SUITES["gqa_picks"], CASES, backend.device)
    assert not report.failures()
    assert [len(row.values) for row in report.sections[0].rows] == [2, 1, 1, 2]


def test_the_floor_reads_the_keys_or_the_picked_tokens():
    assert CASES[0].num_scored_pages * CASES[0].page_bytes == 2 * 3072 * 128
    assert CASES[3].num_scored_pages * CASES[3].page_bytes == 2 * 2048 * 512


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_check_notices_a_wrong_result(case):
    batch = batch_of(case)
    result = result_of("kvsieve-gqa", batch)
    (result[0] if case.attends else result)[0, 0] += 1
    with pytest.raises(WrongResultError, match=r"^row 0 "):
        GqaChecker(batch).right(result)
