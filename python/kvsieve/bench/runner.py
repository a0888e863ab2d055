"""Chooses the cases of a run, and measures them one by one into a report."""

import multiprocessing
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from . import machine, measure, peers
from .attention import inputs as attention
from .attention.check import AttentionChecker
from .attention.inputs import AttentionBatch
from .case import KEY_BYTES, PAGE_SIZE, Case, Metric
from .check import Checker, WrongResultError, check_scorer
from .contender import Call, Contender
from .contenders import CONTENDERS
from .distributed.check import MergeChecker
from .distributed.inputs import MergeBatch
from .environment import environment
from .floor import AnyBatch
from .inputs import Batch, new_pool, pool_pages
from .model import measure as model
from .model.check import ModelChecker
from .model.inputs import ModelBatch, ModelCase
from .prepare.case import PrepareCase
from .prepare.check import PrepareChecker
from .prepare.inputs import PrepareBatch, num_layers
from .report import Goal, Report, Row, Section, is_ours
from .selection.check import SelectionChecker
from .selection.inputs import ScoreBatch, score_bytes
from .sparse import inputs as sparse
from .sparse import tokens
from .sparse.check import SparseChecker, StepChecker
from .sparse.inputs import SparseBatch, StepBatch
from .suites import Suite
from .swap.check import SwapChecker
from .swap.inputs import SwapBatch, buffer_pages

# Pairs of a row and a key. Larger cases would take minutes.
_MAX_CPU_KEYS = {
    "prepare": 1 << 19,
    "index": 1 << 19,
    "topk": 1 << 23,
    "minimax": 1 << 23,
    "attention": 1 << 16,
    "sparse": 1 << 18,
    "step": 1 << 19,
    "swap": 1 << 16,
    "model": 1 << 16,
    "merge": 1 << 20,
}

AnyChecker = (
    PrepareChecker
    | Checker
    | SelectionChecker
    | AttentionChecker
    | SparseChecker
    | StepChecker
    | SwapChecker
    | ModelChecker
    | MergeChecker
)


class Job(NamedTuple):
    section: Section
    case: Case
    device: torch.device
    contenders: list[str]


class _Outcome(NamedTuple):
    row: Row
    faulted: str | None  # the contender after which the device was unusable


class _DeviceLostError(Exception):
    """A kernel faulted, which no later call in the process survives. The argument names the contender."""


def select_cases(suite: Suite, filters: Sequence[str], quick: bool) -> list[Case]:
    """The cases that match a filter, with the baselines and the normal scores that they are compared with."""
    cases = [case for case in suite.cases() if case.quick or not quick]
    matches = [case for case in cases if any(fnmatchcase(case.name, glob) for glob in filters or ["*"])]
    names = {name for case in matches for name in (case.name, case.shape, case.baseline)}
    return [case for case in cases if case.name in names]


def _goals(suite: Suite) -> list[Goal]:
    """The suite's goals, each with its cases by name."""
    names = [case.name for case in suite.cases()]
    return [
        replace(goal, cases=[name for name in names if any(fnmatchcase(name, glob) for glob in goal.cases)])
        for goal in suite.goals
    ]


def _pool_pages(case: Case, device: torch.device) -> dict[str, int]:
    """The pages that a case needs in the pool of each format."""
    if case.job == "step":
        return dict.fromkeys((case.format, sparse.STEP_FORMAT), pool_pages(case, device))
    if case.job == "swap":
        return {case.format: buffer_pages(case)}
    count = {"index": pool_pages, "attention": attention.pool_pages, "sparse": sparse.pool_pages}.get(case.job)
    return {case.format: count(case, device)} if count else {}


def _input_bytes(case: Case, device: torch.device) -> int:
    if isinstance(case, PrepareCase):
        return 2 * case.moved_bytes * num_layers(case)  # the copy has buffers of its own
    if isinstance(case, ModelCase):
        return case.hidden_bytes
    if pools := _pool_pages(case, device):
        return sum(pages * PAGE_SIZE * KEY_BYTES[format] for format, pages in pools.items())
    return 2 * score_bytes(case)  # beside given scores there may be a table with an entry for each key


def _reason_to_skip(case: Case, device: torch.device) -> str | None:
    if case.job == "model" and (problem := model.problem()):
        return problem
    if device.type == "cpu":
        if case.device_type == "cuda":
            return "GPU only"
        return "too large for a CPU" if case.num_keys > _MAX_CPU_KEYS[case.job] else None
    if _input_bytes(case, device) > torch.cuda.mem_get_info(device)[0] // 2:
        return "more than half of the GPU's free memory"
    return None


def plan(
    selection: Sequence[tuple[Suite, list[Case]]], wanted: Collection[str], device: torch.device
) -> tuple[Report, list[Job]]:
    """Returns an empty report that notes what cannot run here, and the jobs that fill it."""
    names = [name for name in CONTENDERS if name in wanted and any(name in suite.contenders for suite, _ in selection)]
    report = Report(machine.describe(device), {name: CONTENDERS[name].title for name in names})
    modules = [module for module in peers.PACKAGES if any(module in CONTENDERS[name].peer_modules for name in names)]
    report.machine |= {module: peers.describe(module) if device.type == "cuda" else "needs a GPU" for module in modules}

    def can_run(contender: Contender, case: Case, device: torch.device) -> bool:
        importable = (device.type == "cuda" and not peers.import_problem(module) for module in contender.peer_modules)
        return case.job in contender.jobs and all(importable)

    jobs = []
    for suite, cases in selection:
        chosen = [name for name in suite.contenders if name in names]
        section = Section(suite.name, suite.title, suite.metric, chosen, rivals=suite.rivals, goals=_goals(suite))
        report.sections.append(section)
        skipped: Counter[str] = Counter()
        for case in cases:
            where = torch.device("cpu") if case.device_type == "cpu" else device
            contenders = [name for name in section.contenders if can_run(CONTENDERS[name], case, where)]
            reason = _reason_to_skip(case, where) if contenders else "none of the chosen contenders can run"
            if reason:
                skipped[reason] += 1
            else:
                jobs.append(Job(section, case, where, contenders))
        report.notes += [
            f"{suite.name}: {count} of {len(cases)} cases skipped ({why})" for why, count in skipped.items()
        ]
    return report, jobs


class Bench:
    """A device's timer and its pool of keys in each format, made once for all the cases that run on it."""

    def __init__(self, cases: Sequence[Case], device: torch.device) -> None:
        self._cases = cases
        self._device = device
        self._pools: dict[str, torch.Tensor] = {}
        self._graph_timer = measure.GraphTimer(device) if device.type == "cuda" else None

    def batch(self, case: Case) -> Batch:
        return Batch(case, self._pool(case.format, new_pool))

    def attention_batch(self, case: Case) -> AttentionBatch:
        return AttentionBatch(case, self._pool(case.format, lambda pages, device, _: attention.new_pool(pages, device)))

    def sparse_batch(self, case: Case) -> SparseBatch:
        return SparseBatch(case, self._pool(case.format, tokens.new_pool))

    def step_batch(self, case: Case) -> StepBatch:
        return StepBatch(case, self._pool(case.format, new_pool), self._pool(sparse.STEP_FORMAT, tokens.new_pool))

    def _pool(self, format: str, make: Callable[[int, torch.device, str], torch.Tensor]) -> torch.Tensor:
        if format not in self._pools:
            pages = max(_pool_pages(case, self._device).get(format, 0) for case in self._cases)
            self._pools[format] = make(pages, self._device, format)
        return self._pools[format]

    def measure(self, metric: Metric, call: Call, batch: AnyBatch, slow: bool = False) -> measure.Measurement:
        if isinstance(batch, ModelBatch):
            return model.peak_memory(call, batch) if metric == "memory" else model.eager_time(call, batch)
        if metric == "host":
            return measure.host_time(call, batch.layers[-1])
        if metric == "scratch":
            return measure.peak_scratch(call, batch.layers[-1])
        if metric == "launches":
            return measure.count_launches(lambda: call(batch.layers[-1]))
        if self._graph_timer is None:
            return measure.cpu_time(call, batch.layers[-1])
        if isinstance(batch, SwapBatch):
            return self._graph_timer(call, batch.layers)
        if isinstance(batch, PrepareBatch):
            return self._graph_timer(call, batch.layers)
        if isinstance(batch, MergeBatch):
            return self._graph_timer(call, batch.layers, cold=False)
        if isinstance(batch, ScoreBatch):
            return self._graph_timer(call, measure.warm_launches(batch), cold=False)
        return self._graph_timer(call, measure.launch_order(batch, slow), measure.num_replays(batch.case))


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Makes a CUDA device current, with a stream that can capture graphs."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield


def run(report: Report, jobs: Sequence[Job], device: torch.device) -> Iterator[str]:
    """Fills the report. Yields each job's name before it starts, when the report is fit to be saved.

    After a fault on the device the run goes on in a new process.
    """
    outcomes = _outcomes(jobs, device)
    try:
        while jobs:
            job, *jobs = jobs
            report.stopped_at = f"{job.section.name} {job.case.name}"
            yield report.stopped_at
            row, faulted = next(outcomes)
            job.section.rows.append(row)
            if faulted is not None:
                with suppress(RuntimeError):
                    outcomes.close()
                jobs, left_out = _jobs_after_fault(jobs, job.section, faulted)
                report.notes.append(f"{report.stopped_at}: the device faulted, so {left_out} was left out")
                outcomes = _outcomes_of_new_process(jobs, device)
        report.stopped_at = None
    finally:
        outcomes.close()


def _jobs_after_fault(jobs: Sequence[Job], section: Section, faulted: str) -> tuple[list[Job], str]:
    """The jobs without those likely to fault again, as each new process costs seconds; and what was left out."""
    if is_ours(faulted):
        return [job for job in jobs if job.section is not section], "the rest of the suite"
    others = (job._replace(contenders=[name for name in job.contenders if name != faulted]) for job in jobs)
    return [job for job in others if job.contenders], f"every later figure of {faulted}"


def _outcomes(jobs: Sequence[Job], device: torch.device) -> Generator[_Outcome, None, None]:
    benches: dict[torch.device, Bench] = {}
    with side_stream(device):
        for job in jobs:
            if job.device not in benches:
                benches[job.device] = Bench([other.case for other in jobs if other.device == job.device], job.device)
            with environment("KVSIEVE_BACKEND", job.case.backend):
                outcome = _run_job(job, benches[job.device])
            yield outcome


def _outcomes_of_new_process(jobs: Sequence[Job], device: torch.device) -> Generator[_Outcome, None, None]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_outcomes, args=(jobs, device, sender))
    process.start()
    sender.close()  # so that recv raises if the process dies
    try:
        for _ in jobs:
            yield receiver.recv()
    finally:
        process.kill()
        process.join()


def _send_outcomes(jobs: Sequence[Job], device: torch.device, sender: Connection) -> None:
    for outcome in _outcomes(jobs, device):
        sender.send(outcome)
        if outcome.faulted is not None:
            return


def _run_job(job: Job, bench: Bench) -> _Outcome:
    case = job.case
    row = Row(case.name, case.shape, case.pattern, len(case.seq_lens), case.num_keys)
    row.baseline, row.growth = case.baseline, case.growth
    if (case.has_prefill or case.attends) and case.job not in ("prepare", "model") and job.section.metric == "time":
        row.flop = case.flop
    try:
        with _recording_errors(row, "kvsieve-inputs", job.device):
            _measure_contenders(job, bench, row)
    except _DeviceLostError as error:
        return _Outcome(row, str(error))
    if case.target is not None and job.device.type == "cuda" and (case.target.factor == 0 or "floor" in row.values):
        row.target = case.target.factor * row.values.get("floor", 0.0) + case.target.extra
    return _Outcome(row, None)


@contextmanager
def _inputs(job: Job, bench: Bench, row: Row) -> Iterator[tuple[AnyBatch, AnyChecker]]:
    if isinstance(job.case, PrepareCase):
        projections = PrepareBatch(job.case, job.device)
        yield projections, PrepareChecker(projections)
        return
    if job.case.job == "attention":
        latent = bench.attention_batch(job.case)
        yield latent, AttentionChecker(latent)
        return
    if job.case.job == "sparse":
        picked = bench.sparse_batch(job.case)
        yield picked, SparseChecker(picked, picked.slots)
        return
    if job.case.job == "step":
        step = bench.step_batch(job.case)
        with _recording_errors(row, "kvsieve-scorer", job.device):
            check_scorer(step.indexer)
        yield step, StepChecker(step)
        return
    if job.case.job == "swap":
        tiers = SwapBatch(job.case, job.device)
        yield tiers, SwapChecker(tiers)
        return
    if job.case.job == "model":
        prompt = ModelBatch(job.case, job.device)
        yield prompt, ModelChecker(prompt)
        return
    if job.case.job == "merge":
        gathered = MergeBatch(job.case, job.device)
        yield gathered, MergeChecker(gathered)
        return
    if job.case.job != "index":
        given = ScoreBatch(job.case, job.device)
        yield given, SelectionChecker(given)
        return
    batch = bench.batch(job.case)
    with _recording_errors(row, "kvsieve-scorer", job.device):
        check_scorer(batch)
    with batch.dictated_scores():
        yield batch, Checker(batch)


def _measure_contenders(job: Job, bench: Bench, row: Row) -> None:
    def checked_figure(contender: Contender, call: Call) -> tuple[float, float | None]:
        """The figure and the result's error. The result, which may take gigabytes, does not outlive this call."""
        value, result = bench.measure(job.section.metric, call, batch, contender.slow)
        return value, None if contender.check is None else contender.check(checker, result)

    with _inputs(job, bench, row) as (batch, checker):
        for contender in (CONTENDERS[name] for name in job.contenders):
            with _recording_errors(row, contender.name, job.device):
                for algorithm, call in contender.prepare(batch).items():
                    with _recording_errors(row, contender.name, job.device):
                        row.record(contender.name, algorithm, *checked_figure(contender, call))


def _is_usable(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


@contextmanager
def _recording_errors(row: Row, name: str, device: torch.device) -> Iterator[None]:
    """Notes a failure in the row and carries on, unless it has left the device unusable."""
    try:
        yield
    except _DeviceLostError:
        raise
    except Exception as error:
        kind = "wrong result" if isinstance(error, WrongResultError) else type(error).__name__
        first_line = str(error).strip().partition("\n")[0]
        row.errors.setdefault(name, f"{kind}: {first_line}")
        if not _is_usable(device):
            raise _DeviceLostError(name) from error
