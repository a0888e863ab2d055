"""`kvsieve soak` reaches every call, passes a sound library, and catches a wrong row, a hang and a leak."""

import gc
import inspect
import itertools
import re
import subprocess
import sys
import threading

import pytest
import torch

import kvsieve
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.soak import runner
from kvsieve.soak.calls import RECIPES
from kvsieve.soak.case import VARIANTS, Case
from kvsieve.soak.memory import MIB, GrowthError, check_growth
from kvsieve.soak.runner import Settings, soak
from kvsieve.soak.workers import HangError

CPU = torch.device("cpu")
NO_KERNEL = {"backend", "build_info", "check_errors", "rope_table", "route", "sm_budget"}
SMALL_RUN = ("soak", "--device", "cpu", "--calls", "20", "--seed", "5", "--streams", "2", "--only", "remap_slots")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each round collects garbage, which would otherwise walk all that the other tests have imported."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def plant(monkeypatch, call, fault):
    """Runs fault(arguments) after each call."""
    original = getattr(kvsieve, call)

    def faulty(**arguments):
        result = original(**arguments)
        fault(arguments)
        return result

    monkeypatch.setattr(kvsieve, call, faulty)


def is_repeat():
    return threading.current_thread().name.startswith("stream")


def is_captured(backend):
    return backend.is_gpu and torch.cuda.is_current_stream_capturing()


def small_soak(backend, calls=40, **settings):
    return soak(Settings(backend.device, calls, seed=5, streams=2, only=("remap_slots",), **settings))


def test_every_public_call_has_a_recipe():
    calls = {name for name in kvsieve.__all__ if inspect.isfunction(getattr(kvsieve, name))} - NO_KERNEL
    assert {name for name in calls if not name.startswith("new_")} | {"distributed.merge_candidates"} == set(RECIPES)


def test_a_short_soak_passes_and_reaches_every_call(backend):
    calls = 5000 if backend.is_gpu else 200
    summary = soak(Settings(backend.device, calls, streams=4 if backend.is_gpu else 2))
    assert summary.error is None, summary.failure
    assert summary.calls >= calls and summary.holds > 0
    for call, recipe in RECIPES.items():
        counts = summary.counts[call]
        assert counts["calls"] > counts["in graphs"] and (counts["in graphs"] > 0) == backend.is_gpu, call
        assert 2 * counts["with a workspace"] == counts["calls"] * recipe.takes_workspace, call


def test_each_counted_call_is_made_and_meets_every_variant(monkeypatch):
    seen = []
    plant(monkeypatch, "remap_slots", lambda arguments: is_repeat() and seen.append(int(arguments["out"].sum())))
    summary = soak(Settings(CPU, 50, streams=3, only=("remap_slots",)))
    assert (summary.calls, len(seen), len(set(seen))) == (51, 51, 3)


def test_cases_run_with_and_without_a_budget(monkeypatch):
    blocks = []
    question = {"card": kvsieve.Card(), "rows": 4096, "heads": 64, "keys": 64}
    plant(monkeypatch, "topk", lambda _: blocks.append(kvsieve.route("mla_attention", **question)[0].choices["blocks"]))
    budgets = [Case("topk", seed, CPU).budget for seed in range(8)]
    assert blocks[::VARIANTS] == [budget or kvsieve.Card().num_sms for budget in budgets]
    assert None in budgets and any(budgets)


def test_a_seed_makes_the_same_case_again(backend):
    first, again, other = (Case("topk", seed, backend.device) for seed in (3, 3, 5))
    assert torch.equal(first.before, again.before) and not torch.equal(first.before, other.before)


@pytest.mark.parametrize("call", RECIPES)
def test_a_call_that_does_nothing_fails_its_first_check(monkeypatch, call):
    results = (torch.tensor(0), torch.tensor(0))
    monkeypatch.setattr(f"kvsieve.{call}", lambda **arguments: results)
    with pytest.raises(WrongResultError, match=f"of {call}/2 "):
        Case(call, 2, CPU)


@pytest.mark.parametrize(
    ("call", "fault", "complaint"),
    [
        ("index_topk", lambda given: given["out"][0, 0].add_(1), r"out is wrong in 1 of \d+ rows, \[0\]"),
        ("index_scores", lambda given: given["out"].mul_(1.001), "out is wrong"),
        ("mla_attention", lambda given: given["out"][0].mul_(1.05), r"out is wrong in 1 of \d+ rows, \[0\]"),
        ("prepare_queries", lambda given: given["out"].weights[0].mul_(1.01), "out.weights is wrong in 1 of"),
        ("remap_slots", lambda given: given["mapping"][0].add_(1), "mapping is wrong"),
        ("remap_slots", lambda given: given["out"].as_strided([given["out"].numel() + 1], [1])[-1].zero_(), "outside"),
    ],
    ids=["pick", "score", "attention", "weight", "input", "guard"],
)
def test_a_fault_in_every_call_fails_against_the_reference(monkeypatch, call, fault, complaint):
    plant(monkeypatch, call, fault)
    with pytest.raises(WrongResultError, match=f"differs from the reference: .*{complaint}"):
        Case(call, 2, CPU)


def test_a_wrong_row_in_one_repeat_is_caught(backend, monkeypatch):
    repeats = itertools.count()

    def fault(arguments):
        if is_repeat() and not is_captured(backend) and next(repeats) == 3:
            arguments["out"][0, 0].add_(1)

    plant(monkeypatch, "remap_slots", fault)
    summary = small_soak(backend)
    assert isinstance(summary.error, WrongResultError), summary.failure
    assert re.search(r"a repeat of remap_slots/\d+ .* out is wrong in 1 of \d+ rows, \[0\]", summary.failure)


@pytest.mark.gpu
def test_a_wrong_row_in_replays_alone_is_caught(backend, monkeypatch):
    plant(monkeypatch, "remap_slots", lambda arguments: is_captured(backend) and arguments["out"][0, 0].add_(1))
    summary = small_soak(backend)
    assert isinstance(summary.error, WrongResultError), summary.failure


def test_a_hang_is_caught(backend, monkeypatch):
    repeats, release = itertools.count(), threading.Event()

    def fault(arguments):
        if is_repeat() and not is_captured(backend) and next(repeats) == 3:
            torch.cuda._sleep(7_000_000_000) if backend.is_gpu else release.wait()  # over 3 s

    assert small_soak(backend).error is None  # loads the kernels, which may take longer than the timeout
    plant(monkeypatch, "remap_slots", fault)
    try:
        summary = small_soak(backend, timeout=2)
    finally:
        release.set()
    assert isinstance(summary.error, HangError), summary.failure
    assert re.search(r"stream \d did not finish in 2 s\nwhile .* remap_slots/\d+\n.* --seed 5", summary.failure)


@pytest.mark.parametrize("leaks", [True, False], ids=["leak", "no_leak"])
def test_a_leak_is_caught(backend, monkeypatch, leaks):
    kept = []

    def fault(arguments):
        if leaks and not is_repeat():
            kept.append(torch.ones(4 if backend.is_gpu else 6 * MIB, dtype=torch.uint8, device=backend.device))

    plant(monkeypatch, "remap_slots", fault)
    monkeypatch.setitem(runner.ROUND_CALLS, backend.device.type, 4)
    summary = small_soak(backend, calls=12 * 4)
    assert summary.rounds == 12, summary.failure
    if leaks or not backend.is_gpu:  # other processes may share the card
        assert isinstance(summary.error, GrowthError) == leaks, summary.failure


def test_warming_up_and_one_step_are_no_growth():
    for megabytes in ([0, 300, 600] + [900] * 9, [100] * 7 + [900] * 5, [100, 900, 100] * 4):
        check_growth("the driver", [size * MIB for size in megabytes])
    with pytest.raises(GrowthError, match="the driver"):
        check_growth("the driver", [3 * MIB * index for index in range(12)])


def test_the_command_prints_a_summary(command):
    done = command(*SMALL_RUN)
    assert done.code == 0 and re.search(r"remap_slots +1 +20 .*not judged.*passed", done.out, re.DOTALL)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(lambda arguments: arguments["out"].add_(1), "wrong result"), (lambda arguments: 1 / 0, "ZeroDivisionError")],
)
def test_the_command_fails_with_what_reproduces_it(command, monkeypatch, fault, complaint):
    plant(monkeypatch, "remap_slots", fault)
    done = command(*SMALL_RUN)
    assert done.code == 1 and "FAILED" in done.out
    assert complaint in done.err and f"kvsieve {' '.join(SMALL_RUN)}" in done.err


def test_the_command_exits_after_a_hang():
    program = (
        "import sys, threading, kvsieve.cli\n"
        "kvsieve.remap_slots = lambda **arguments: threading.Event().wait()\n"
        "kvsieve.cli.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, *SMALL_RUN, "--timeout", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 1 and "hang: " in done.stderr and "FAILED" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("options", "check", "message"),
    [
        (["--calls", "0"], "0", "--calls: '0' is not a whole number of at least 1"),
        (["--seed", "x"], "0", "--seed: 'x' is not a whole number"),
        (["--streams", "17"], "0", "--streams: '17' is not a whole number from 1 to 16"),
        (["--only", "sort"], "0", "--only: invalid choice"),
        (["--device", "tpu"], "0", "'tpu' is not cpu, cuda or cuda:N"),
        ([], "1", "KVSIEVE_CHECK=1 refuses"),
    ],
)
def test_bad_options_are_refused(command, monkeypatch, options, check, message):
    monkeypatch.setenv("KVSIEVE_CHECK", check)
    done = command("soak", *options)
    assert done.code == 2 and message in done.err
