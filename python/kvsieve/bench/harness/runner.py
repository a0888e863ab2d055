"""Measures the jobs of a plan one by one into a report."""

import multiprocessing
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from ..attention.check import AttentionChecker
from ..contenders import CONTENDERS
from ..distributed.check import MergeChecker
from ..gqa.check import GqaChecker
from ..indexer.check import Checker, WrongResultError, check_scorer
from ..layer.check import LayerChecker
from ..model.check import ModelChecker
from ..prepare.check import PrepareChecker
from ..selection.check import SelectionChecker
from ..sparse.check import SparseChecker, StepChecker
from ..swap.check import SwapChecker
from .case import JobKind
from .contender import Contender
from .environment import environment
from .measure import Measurement
from .planning import Job, plan, select_cases
from .report import Report, Row, is_ours
from .workbench import Bench, side_stream

__all__ = ["Bench", "Job", "plan", "run", "select_cases", "side_stream"]

_CHECKERS: dict[JobKind, Callable[[Any], object]] = {
    "prepare": PrepareChecker,
    "index": Checker,
    "topk": SelectionChecker,
    "minimax": SelectionChecker,
    "attention": AttentionChecker,
    "sparse": SparseChecker,
    "step": StepChecker,
    "swap": SwapChecker,
    "model": ModelChecker,
    "merge": MergeChecker,
    "gqa": GqaChecker,
    "layer": LayerChecker,
}
_STALL_SECONDS = 20  # a peer that takes longer to raise has failed to compile, and would do so again for each case


class _Outcome(NamedTuple):
    row: Row
    faulted: str | None  # the contender after which the device was unusable


class _DeviceLostError(Exception):
    """A kernel faulted, which no later call in the process survives. The argument names the contender."""


def run(report: Report, jobs: Sequence[Job], device: torch.device) -> Iterator[str]:
    """Fills the report. Yields each job's name before it starts, when the report is fit to be saved.

    After a fault on the device the run goes on in a new process.
    """
    outcomes = _outcomes(jobs, device)
    culprits: list[str] = []
    try:
        while jobs:
            job, *jobs = jobs
            report.stopped_at = f"{job.section.name} {job.case.name}"
            yield report.stopped_at
            row, faulted = next(outcomes)
            job.section.add(row)
            if faulted is not None:
                with suppress(RuntimeError):
                    outcomes.close()
                jobs, left_out = _jobs_after_fault(job, jobs, faulted, again=faulted in culprits)
                culprits.append(faulted)
                report.notes.append(f"{report.stopped_at}: the device faulted, so {left_out} was left out")
                outcomes = _outcomes_of_new_process(jobs, device)
        report.stopped_at = None
    finally:
        outcomes.close()


def _jobs_after_fault(job: Job, later: Sequence[Job], faulted: str, again: bool) -> tuple[list[Job], str]:
    """The jobs to go on with, and what was left out. Each new process costs seconds, so a second fault costs more."""

    def without_it(jobs: Sequence[Job]) -> list[Job]:
        others = (job._replace(contenders=[name for name in job.contenders if name != faulted]) for job in jobs)
        return [job for job in others if job.contenders]

    retry = without_it([job]) if faulted in job.contenders else []
    if not again:
        return [*retry, *later], f"this figure of {faulted}"
    if is_ours(faulted):
        return [other for other in later if other.section is not job.section], "the rest of the suite"
    return [*retry, *without_it(later)], f"every later figure of {faulted}"


def _outcomes(jobs: Sequence[Job], device: torch.device) -> Generator[_Outcome, None, None]:
    benches: dict[torch.device, Bench] = {}
    stalled: list[Contender] = []
    with side_stream(device):
        for job in jobs:
            if job.device not in benches:
                benches[job.device] = Bench([other.case for other in jobs if other.device == job.device], job.device)
            with environment("KVSIEVE_BACKEND", job.case.backend):
                outcome = _run_job(job, benches[job.device], stalled)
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


def _run_job(job: Job, bench: Bench, stalled: list[Contender]) -> _Outcome:
    case = job.case
    row = Row(case.name, case.shape, case.pattern, len(case.seq_lens), case.num_keys, baseline=case.baseline)
    if (case.has_prefill or case.attends) and case.job not in ("prepare", "model") and job.section.metric == "time":
        row.flop = case.flop
    try:
        with _recording_errors(row, "kvsieve-inputs", job.device):
            _measure_contenders(job, bench, row, stalled)
    except _DeviceLostError as error:
        return _Outcome(row, str(error))
    return _Outcome(row, None)


def _measure_contenders(job: Job, bench: Bench, row: Row, stalled: list[Contender]) -> None:
    """Enters every way of every contender, lets them take turns, and then checks what each has left."""
    entered: list[tuple[Contender, str, Callable[[], Measurement]]] = []

    def enter(contender: Contender) -> None:
        if any(set(other.peer_modules) <= set(contender.peer_modules) for other in stalled):
            row.errors[contender.name] = "left out: its package was slow to fail before"
            return
        start = time.monotonic()
        with _recording_errors(row, contender.name, job.device):
            for way, call in contender.prepare(batch).items():
                with _recording_errors(row, contender.name, job.device):
                    entered.append((contender, way, bench.enter(job.section.metric, call, batch, contender.slow)))
        runs = any(other is contender for other, _, _ in entered)
        failed = contender.name in row.errors and not runs
        if failed and contender.peer_modules and time.monotonic() - start > _STALL_SECONDS:
            stalled.append(contender)

    def record(contender: Contender, way: str, measurement: Callable[[], Measurement]) -> None:
        """The result, which may take gigabytes, does not outlive this call."""
        with _recording_errors(row, contender.name, job.device):
            value, result = measurement()
            error = None if contender.check is None else contender.check(checker, result)
            row.record(contender.name, way, value, error)

    batch = bench.batch(job.case)
    if job.case.job in ("index", "step"):
        with _recording_errors(row, "kvsieve-scorer", job.device):
            check_scorer(batch.indexer if job.case.job == "step" else batch)
    with batch.dictated_scores() if job.case.job == "index" else nullcontext():
        checker = _CHECKERS[job.case.job](batch)
        for name in job.contenders:
            enter(CONTENDERS[name])
        with _recording_errors(row, "kvsieve-turns", job.device):
            bench.take_turns()
        while entered:
            record(*entered.pop(0))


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
