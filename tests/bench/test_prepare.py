"""The benchmark's suites of preparation run, and their checks catch a wrong result."""

import pytest

from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness.contender import POISON
from kvsieve.bench.harness.shapes import causal
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.prepare.check import PrepareChecker
from kvsieve.bench.prepare.inputs import PrepareBatch
from kvsieve.bench.prepare.suites import tokens


@pytest.mark.slow
def test_the_small_suite_runs(backend, bench):
    done = bench("prepare_small", "--quick", "--device", backend.device)
    assert done.code == 0 and [row.values["kvsieve-prepare"] > 0 for row in done.rows] == [True] * 5


@pytest.mark.slow
@pytest.mark.parametrize(("model", "format"), [("v32", "fp8"), ("v4", "fp4")])
def test_the_check_catches_any_result_left_unwritten(backend, model, format):
    batch = PrepareBatch(tokens(causal(100, 100), "both", model, format=format), backend.device)
    contender, cache = CONTENDERS["kvsieve-prepare"], batch.layers[-1].fill_(POISON)
    result = contender.prepare(batch)[""](cache)
    contender.check(PrepareChecker(batch), result)
    for tensor in result:
        kept = tensor.clone()
        tensor.fill_(POISON)
        with pytest.raises(WrongResultError):
            contender.check(PrepareChecker(batch), result)
        tensor.copy_(kept)
    for copy in CONTENDERS["copy"].prepare(batch).values():
        assert 2 * copy(cache).nbytes == pytest.approx(batch.case.moved_bytes, abs=8)
