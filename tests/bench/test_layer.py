"""The suites of the newer models' layers time what they say, and notice wrong picks and a wrong output."""

import pytest

from bench.inputs import batch_of, report_of, result_of
from kvsieve.bench.harness.case import Case
from kvsieve.bench.harness.shapes import causal
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.layer.case import GLM_FLASH, MINIMAX, QWEN, V41, V41_PAIRS
from kvsieve.bench.layer.check import LayerChecker
from kvsieve.bench.layer.suites import layer
from kvsieve.bench.suites import SUITES

DECODE, PREFILL = Case("decode", (3071, 901)), causal(9, 3072)
CASES = {
    "v41": layer(PREFILL, V41_PAIRS, 8, index_heads=2),
    "v41 among": layer(Case("long", (17001, 901)), V41, 8, index_heads=2, candidates="among"),
    "minimax": layer(DECODE, MINIMAX, 4, index_heads=2, key_heads=2),
    "qwen": layer(PREFILL, QWEN, 3, index_heads=4, key_heads=1),
    "glmflash": layer(DECODE, GLM_FLASH, 8, index_heads=2),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_layer_is_measured_and_checked(backend, case):
    report = report_of(SUITES[f"layer_{case.model.name}"], [case], backend.device)
    assert not report.failures()
    assert "kvsieve-layer" in report.sections[0].rows[0].values


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_check_notices_wrong_picks_and_a_wrong_output(case):
    batch = batch_of(case)
    picks, out = result_of("kvsieve-layer", batch)
    LayerChecker(batch).right((picks.flip(-1), out))
    with pytest.raises(WrongResultError, match=r"^row 0 has an output"):
        LayerChecker(batch).right((picks, out * 1.1))
    with pytest.raises(WrongResultError, match=r"^row \d (picks|has the wrong number)"):
        LayerChecker(batch).right((picks.roll(1, dims=0), out))

    batch.layers[-1].copy_(batch.layers[-1].flip(0))
    with pytest.raises(WrongResultError, match=r"^row 0 picks a key that is not among the best"):
        LayerChecker(batch).right((picks, out))
