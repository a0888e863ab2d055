"""The benchmark of the indexer: its inputs, contenders and checks."""

import dataclasses
import math
import os
import statistics
import sys
from types import SimpleNamespace

import pytest
import torch

import kvsieve
from bench.inputs import L2_BYTES, WHAT_MAKES_IT_HARD, assume_h100_l2, batch_of, install_chain, result_of
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import measure, peers
from kvsieve.bench.harness.case import Case
from kvsieve.bench.harness.shapes import causal, drafted, joined, uniform, with_prefix, with_rows_alike
from kvsieve.bench.indexer import candidates, chain, check, inputs
from kvsieve.bench.indexer.check import Checker, WrongResultError, check_scorer
from kvsieve.bench.indexer.patterns import PATTERNS
from kvsieve.bench.suites import SUITES

RAGGED = Case("ragged", (1000, 70, 256, 3001), k=256)
PROMPT = causal(40, 1000, k=64)
SMALL_CASES = [
    PROMPT,
    dataclasses.replace(PROMPT, shape="fp4", format="fp4"),
    dataclasses.replace(PROMPT, pattern="rising"),
    drafted(uniform(3, 700, k=64), 2),
    joined(uniform(2, 900), drafted(uniform(2, 300), 4), causal(20, 500), causal(30, 30), k=64),
]


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_every_contender_passes_its_check_on_rows_that_share_keys(bench_everyone, monkeypatch, case):
    monkeypatch.setattr(inputs, "num_layers", lambda case, device: 2)
    done = bench_everyone("prefill", [case])
    (row,) = done.rows
    assert "deep_gemm" not in done.report.sections[0].machine
    assert {"kvsieve", "kvsieve-default", "kvsieve-scores", "kvsieve-choosing", "kvsieve-among"} <= set(row.values)
    assert ("kvsieve-flat" in row.values) == ("kvsieve-scores-flat" in row.values) == case.is_one_prompt


@pytest.mark.parametrize("name", ["kvsieve-choosing", "kvsieve-among"])
def test_the_checks_of_candidates_refuse_the_result_for_other_blocks(monkeypatch, name):
    monkeypatch.setattr(candidates, "COUNT", 20)
    batch = batch_of(uniform(2, 700, k=64))
    result = result_of(name, batch)
    CONTENDERS[name].check(Checker(batch), result)
    monkeypatch.setattr(candidates, "COUNT", 19)
    with pytest.raises(WrongResultError):
        CONTENDERS[name].check(Checker(batch), result)


@pytest.mark.parametrize("version", ["0.1.5", "0.2.5"])
@pytest.mark.parametrize(
    ("case", "timed"),
    [
        (RAGGED, {"": [("paged scores", 1), ("paged top-k", 3008)]}),
        (uniform(1, 700, k=64), {"": [("paged scores", 1), ("paged top-k", 704)]}),
        (drafted(uniform(2, 700, k=64), 3), {"": [("paged scores", 1), ("paged top-k", 704)]}),
        (
            drafted(uniform(2, 700, k=64), 4),
            {way: [("paged scores", rows), ("paged top-k", 704)] for way, rows in (("singly", 1), ("in pairs", 2))},
        ),
        (PROMPT, {"": [(call, rows) for rows in (16, 16, 8) for call in ("flat scores", "packed top-k")]}),
    ],
    ids=["decode", "one row", "3 rows", "4 rows", "prompt"],
)
def test_the_chain_times_scores_and_exact_top_k_and_no_plan(monkeypatch, version, case, timed):
    calls = install_chain(monkeypatch, version)
    monkeypatch.setattr(chain, "_MAX_CHUNK_SCORES", 16 * 1000)
    batch = batch_of(case)
    ways = CONTENDERS["chain"].prepare(batch)
    assert list(ways) == list(timed) and os.environ["SGLANG_TOPK_V2_MODE"] == "1"
    results = []
    for way, call in ways.items():
        calls.clear()
        results.append(call(batch.layers[-1]))
        Checker(batch).near_picks(results[-1])
        assert calls == timed[way]
    assert len({result.data_ptr() for result in results}) == len(ways)
    for call in CONTENDERS["deepgemm"].prepare(batch).values():
        Checker(batch).near_scores(call(batch.layers[-1]))


def test_on_a_wide_table_the_chain_gets_scores_as_wide(monkeypatch):
    calls = install_chain(monkeypatch)
    monkeypatch.setattr(inputs, "WIDE_TABLE_PAGES", 100)
    batch = batch_of(RAGGED)
    Checker(batch).near_picks(result_of("chain-wide", batch))
    assert calls[-1] == ("paged top-k", 6400)


@pytest.mark.parametrize("change", [{"format": "fp4"}, {"heads": 16}, {"page_size": 16}, {"k": 2049}], ids=str)
def test_the_chain_is_left_out_of_a_case_that_its_kernels_refuse(monkeypatch, change):
    calls = install_chain(monkeypatch)
    assert not CONTENDERS["chain"].prepare(batch_of(dataclasses.replace(RAGGED, **change)))
    assert ("plan",) not in calls


@pytest.mark.parametrize(("case", "chunks"), [(PROMPT, [16, 16, 8]), (SMALL_CASES[3], [6]), (RAGGED, [4])])
def test_flashinfer_benchs_baseline_cuts_a_prompt_into_chunks(monkeypatch, case, chunks):
    def top_k(scores, table, lengths, k, row_to_batch, *, page_size, out):
        seen.append(len(scores))
        scores = scores.masked_fill(torch.arange(scores.shape[1]) >= lengths[:, None], -math.inf)
        best, positions = scores.topk(k)
        pages = (table if row_to_batch is None else table[row_to_batch]).gather(1, positions // page_size)
        out.copy_((pages * page_size + positions % page_size).masked_fill(best == -math.inf, -1))

    install_chain(monkeypatch)
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(top_k_page_table_transform=top_k))
    monkeypatch.setattr(chain, "_MAX_CHUNK_SCORES", 16 * 1000)
    batch, seen = batch_of(case), []
    ways = CONTENDERS["flashinfer"].prepare(batch)
    for call in ways.values():
        Checker(batch).near_picks(call(batch.layers[-1]))
    assert len(ways) >= 2 and seen == chunks * len(ways)


def test_flashinfer_without_its_kernels_sources_is_not_even_imported(monkeypatch, tmp_path):
    (tmp_path / "flashinfer").mkdir()
    (tmp_path / "flashinfer" / "__init__.py").write_text("raise RuntimeError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flashinfer", raising=False)
    assert peers.import_problem.__wrapped__("flashinfer") == "installed without the sources of its kernels"
    (tmp_path / "flashinfer" / "data" / "csrc").mkdir(parents=True)
    (tmp_path / "flashinfer" / "data" / "csrc" / "topk.cu").touch()
    assert peers.import_problem.__wrapped__("flashinfer") == "installed, but fails to import: imported"


def test_a_padded_prompt_has_as_many_requests_as_rows_and_only_the_first_has_any(monkeypatch):
    def index_topk(q, cache, weights, seq_lens, table, k, *, q_indptr, **keywords):
        seen.append((len(table), q_indptr.diff().tolist()))
        return real(q, cache, weights, seq_lens, table, k, q_indptr=q_indptr, **keywords)

    real, seen = kvsieve.index_topk, []
    monkeypatch.setattr(kvsieve, "index_topk", index_topk)
    batch = batch_of(PROMPT)
    Checker(batch).exact_picks(result_of("kvsieve-padded", batch))
    assert seen == [(40, [40] + [0] * 39)]
    assert {case.heads for case in SUITES["prefill"].cases()} == {32, 64}


def test_four_neighbouring_rows_that_are_alike_pick_mostly_the_same_keys():
    def union_of_four(case):
        picks = result_of("kvsieve", batch_of(case)).view(-1, 4 * case.k)
        return statistics.fmean(len(rows.unique()) for rows in picks) / case.k

    prompt = causal(128, 2048, k=128)
    assert 1.4 < union_of_four(with_rows_alike(prompt)) < 1.8 and union_of_four(prompt) > 3


def test_a_large_batch_is_checked_on_a_sample_and_for_unwritten_rows(monkeypatch):
    monkeypatch.setattr(check, "_MAX_FULLY_CHECKED_ROWS", 8)
    monkeypatch.setattr(check, "_SAMPLE_ROWS", 4)
    batch = batch_of(PROMPT)
    checker, positions = Checker(batch), result_of("kvsieve-flat", batch)
    checker.exact_positions(positions)
    for row, value in [(0, 5000), (39, -1), *((row, -2) for row in range(40))]:
        with pytest.raises(WrongResultError, match=f"row {row} "):
            checker.exact_positions(positions.index_fill(0, torch.tensor(row), value))


@pytest.mark.parametrize("case", [*SUITES["decode"].cases()][::4], ids=lambda case: case.name)
def test_a_gpu_reads_four_times_its_l2_before_any_page_again(monkeypatch, case):
    assume_h100_l2(monkeypatch)
    count = inputs.num_layers(case, torch.device("cuda"))
    assert count * case.num_scored_pages * case.page_bytes > 4 * L2_BYTES
    order = measure.launch_order(SimpleNamespace(case=case, layers=tuple(range(count))), slow=False)
    assert len(order) > 1 and order == tuple(range(count)) * (len(order) // count)


def test_a_family_shares_its_prefix_and_no_more():
    case = with_prefix(uniform(6, 3072), 2048, family=3)
    batch = batch_of(case)
    assert len(batch.table.unique()) == case.num_pages == 2 * 32 + 6 * 16
    assert kvsieve.find_prefix_groups(batch.request_lens, batch.table)[:, 1].tolist() == [0, 2048, 2048] * 2


def test_a_batch_has_shuffled_pages_of_its_own_and_weights_of_both_signs():
    batch = batch_of(RAGGED)
    pages = batch.table[batch.in_use].tolist()
    assert len(set(pages)) == RAGGED.num_pages and pages != sorted(pages)
    assert batch.weights.min() < 0 < batch.weights.max()
    assert batch.wide_table.shape == (4, 16384)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda slots, unpicked: unpicked,
        lambda slots, unpicked: slots[3, 1],
        lambda slots, unpicked: slots[0, 0],
        lambda slots, unpicked: -1,
        lambda slots, unpicked: 2**30,
    ],
    ids=["worse key", "twice", "another row's key", "missing", "outside the cache"],
)
def test_the_checks_catch_one_wrong_pick(spoil):
    batch = batch_of(RAGGED)
    checker, slots = Checker(batch), result_of("kvsieve", batch)
    worst = batch.slots(batch.scores(batch.layers[-1])[:, :3001].argmin(dim=1, keepdim=True))[3, 0]
    checker.exact_picks(slots)
    checker.near_picks(slots.flip(1))
    slots[3, 0] = spoil(slots, worst)
    for judge in (checker.exact_picks, checker.near_picks):
        with pytest.raises(WrongResultError, match="row 3"):
            judge(slots)


def test_the_checks_catch_wrong_scores(monkeypatch):
    batch = batch_of(RAGGED)
    scores = batch.scores(batch.layers[-1])
    check_scorer(batch)
    Checker(batch).near_scores(scores.nan_to_num(neginf=math.nan))
    with pytest.raises(WrongResultError):
        Checker(batch).near_scores(scores * 1.1)
    monkeypatch.setattr(batch, "scores", lambda cache, rows: scores[rows] * 1.1)
    with pytest.raises(WrongResultError):
        check_scorer(batch)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_is_in_the_scores_of_every_layer_and_is_then_taken_away(monkeypatch, pattern):
    monkeypatch.setattr(inputs, "num_layers", lambda case, device: 2)
    batch = batch_of(Case("2x8K", (8192, 8192), k=256, pattern=pattern))
    before = [layer.clone() for layer in batch.layers]
    with batch.dictated_scores():
        assert all(WHAT_MAKES_IT_HARD[pattern](row) for layer in batch.layers for row in batch.scores(layer))
        Checker(batch).exact_picks(result_of("kvsieve", batch))
    assert all(map(torch.equal, batch.layers, before))
