"""The benchmark's suites of preparation run, and their checks catch a wrong result."""

import json

import pytest
import torch

from kvsieve import cli
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness.contender import POISON
from kvsieve.bench.harness.shapes import causal, uniform
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.prepare.check import PrepareChecker
from kvsieve.bench.prepare.inputs import PrepareBatch
from kvsieve.bench.prepare.suites import tokens
from kvsieve.bench.suites import SUITES


@pytest.mark.slow
def test_the_small_suite_runs(backend, tmp_path):
    path = tmp_path / "run.json"
    assert cli.main(["bench", "prepare_small", "--quick", "--device", str(backend.device), "--json", str(path)]) == 0
    (section,) = json.loads(path.read_text())["sections"]
    assert [row["values"]["kvsieve-prepare"] > 0 for row in section["rows"]] == [True] * 5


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


@pytest.mark.slow
@pytest.mark.parametrize("model", ["v32", "v4"])
def test_the_layers_that_are_counted_pick_whole_rows(backend, model):
    batch = PrepareBatch(tokens(uniform(2, 1024), "layer", model, k=64), backend.device)
    slots = CONTENDERS["kvsieve-layer"].prepare(batch)[""](batch.layers[-1])
    PrepareChecker(batch).full_rows(slots)
    with pytest.raises(WrongResultError):
        PrepareChecker(batch).full_rows(torch.full_like(slots, -1))


def test_the_bandwidth_goal_has_the_cases_that_move_over_16_mb():
    suite = SUITES["prepare_large"]
    left_out = {case.name for case in suite.cases() if case.moved_bytes <= 16e6}
    assert left_out == {"8192on8K-keys-v32", "8192on8K-keys-v4"}
