"""The untuned suite draws the same ragged shapes on every run, and every contender can run such shapes."""

import dataclasses
import sys

import pytest
import torch

from bench.inputs import CPU, assume_h100_l2, install_chain
from kvsieve import reference
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import measure, runner
from kvsieve.bench.harness.case import Case
from kvsieve.bench.indexer import inputs
from kvsieve.bench.suites import SUITES
from kvsieve.compat import flashinfer

SUITE = SUITES["untuned"]


def test_the_shapes_are_the_same_on_every_run():
    assert list(SUITE.cases()) == list(SUITE.cases())


def test_the_decode_batches_are_odd_and_ragged_and_cover_every_model():
    cases = [case for case in SUITE.cases() if case.page_size == 64 and case.request_rows is None]
    sizes = [len(case.seq_lens) for case in cases]
    assert all(size % 2 for size in sizes) and min(sizes) == 1 and 200 < max(sizes) < 300
    assert all(len(set(case.seq_lens)) > len(case.seq_lens) // 2 and case.num_scored_pages for case in cases)
    assert {(case.heads, case.k) for case in cases} == {(heads, k) for heads in (32, 64) for k in (512, 1024, 2048)}


def test_every_kind_of_batch_comes_on_other_pages_too():
    cases = list(SUITE.cases())
    others = [case for case in cases if case.page_size != 64]
    assert {(case.request_rows is None, case.has_prefill) for case in others} == {(1, 0), (0, 0), (0, 1)}
    assert min(case.heads for case in others) < 32 and max(case.heads for case in others) > 64


def test_on_an_h100_the_pool_and_the_graphs_stay_small(monkeypatch):
    gpu = torch.device("cuda")
    assume_h100_l2(monkeypatch)
    for case in SUITE.cases():
        assert inputs.pool_pages(case, gpu) * 64 * 132 < 2 << 30 and inputs.num_layers(case, gpu) < 1000


@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_other_pages_hold_the_keys_of_the_pool_in_every_layer(monkeypatch, page_size):
    monkeypatch.setattr(inputs, "num_layers", lambda case, device: 2)
    case = Case("ragged", (700, 33), page_size=page_size)
    pool = inputs.new_pool(inputs.pool_pages(case, CPU), CPU)
    for layer, source in zip(inputs.Batch(case, pool).layers, pool.chunk(2), strict=True):
        assert layer.shape[1] == page_size and len(layer) >= case.num_pages
        got, expected = (
            reference.gather_keys(cache, torch.arange(len(cache))[None], torch.tensor([0, 733]), 733)
            for cache in (layer, source)
        )
        assert torch.equal(got[0].view(torch.uint8), expected[0].view(torch.uint8)) and torch.equal(got[1], expected[1])


def shrunk(case):
    """Its first requests, or the last rows of its prompt, 64 times shorter."""
    if case.is_one_prompt:
        case = dataclasses.replace(case, seq_lens=case.seq_lens[-70:], request_rows=(70,))
    rows = case.requests[:13][-1].stop
    return dataclasses.replace(
        case,
        seq_lens=tuple(length // 64 for length in case.seq_lens[:rows]),
        request_rows=case.request_rows and case.request_rows[:13],
        k=case.k // 64,
    )


def test_every_contender_passes_its_check(monkeypatch):
    install_chain(monkeypatch)
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setattr(measure, "_CPU_SECONDS", 0)
    cases = [shrunk(case) for case in SUITE.cases() if case.quick or case.page_size != 64]
    report, _ = runner.plan([(SUITE, [])], CONTENDERS, CPU)
    (section,) = report.sections
    list(runner.run(report, [runner.Job(section, case, CPU, section.contenders) for case in cases], CPU))
    assert not report.failures()
    for case, row in zip(cases, section.rows, strict=True):
        assert "kvsieve" in row.values and ("chain" in row.values) == ("flashinfer" in row.values) == (
            case.page_size == 64
        )
        assert ("floor" in row.values) == (not case.has_prefill)
