"""The benchmark of selection from given scores: its inputs, contenders and checks."""

import sys

import pytest

from bench.inputs import CPU, install_chain, result_of
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.selection.check import SelectionChecker
from kvsieve.bench.selection.inputs import ScoreBatch
from kvsieve.bench.selection.suites import given, minimax_blocks
from kvsieve.compat import sglang


def test_the_selection_suites_run_and_plot_on_a_cpu(bench, tmp_path):
    pytest.importorskip("matplotlib")
    done = bench("topk", "minimax", "--filter=8x4K*", "--device", "cpu", "--plot", tmp_path / "run.png")
    assert done.code == 0 and not done.report.failures() and len(done.report.sections) == 2
    for section in done.report.sections:
        assert section.rows and all(section.subject in row.values for row in section.rows)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("torch-topk", given(3, 4096)),
        ("sglang-v2", given(3, 4096)),
        ("sglang-v2", given(600, 1024, k=512)),
        ("sglang-minimax", minimax_blocks(3, 20)),
    ],
)
def test_the_selection_peers_get_what_they_take_and_plan_nothing_while_timed(monkeypatch, name, case):
    calls = install_chain(monkeypatch)
    monkeypatch.setitem(sys.modules, "sglang.kernels.ops.attention.minimax_decode_topk", sglang)
    batch = ScoreBatch(case, CPU)
    (call,) = CONTENDERS[name].prepare(batch).values()
    calls.clear()
    CONTENDERS[name].check(SelectionChecker(batch), call(batch.scores))
    assert calls == ([("paged top-k", batch.width)] if name == "sglang-v2" else [])


def test_the_selection_checks_catch_one_wrong_pick():
    batch = ScoreBatch(given(4, 1024, k=64), CPU)
    checker, slots = SelectionChecker(batch), result_of("kvsieve-topk", batch)
    checker.best_slots(slots.flip(1))
    worst = batch.slot_table()[3, batch.scores[3].argmin()]
    for wrong in (worst, slots[3, 1], slots[0, 0], -1, -2, 2**30):
        spoilt = slots.clone()
        spoilt[3, 0] = wrong
        for judge in (checker.exact_slots, checker.best_slots):
            with pytest.raises(WrongResultError, match="row 3"):
                judge(spoilt)


@pytest.mark.parametrize("output", [0, 1], ids=["page table", "key counts"])
def test_the_minimax_check_covers_both_outputs(output):
    batch = ScoreBatch(minimax_blocks(2, 20), CPU)
    result = result_of("kvsieve-minimax", batch)
    SelectionChecker(batch).block_pages(result)
    result[output][5] += 1
    with pytest.raises(WrongResultError, match="row 5"):
        SelectionChecker(batch).block_pages(result)
