"""Chooses the cases of a run, and measures them one by one into a report."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from . import machine, measure, peers
from .case import BASELINE, Case, Metric, Target
from .check import Checker, WrongResultError, check_scorer
from .contenders import CONTENDERS, Contender
from .environment import environment
from .inputs import Batch, new_pool, pool_pages
from .report import Report, Row, Section
from .suites import Suite

_MAX_CPU_KEYS = 1 << 19  # larger cases would take minutes


class Job(NamedTuple):
    section: Section
    case: Case
    device: torch.device
    contenders: list[Contender]


def select_cases(suite: Suite, filters: Sequence[str], quick: bool) -> list[Case]:
    """The cases that match a filter, with the baselines and the normal scores that they are compared with."""
    cases = [case for case in suite.cases() if case.quick or not quick]
    matches = [case for case in cases if any(fnmatchcase(case.name, glob) for glob in filters or ["*"])]
    names = {name for case in matches for name in (case.name, case.shape, case.baseline)}
    return [case for case in cases if case.name in names]


def _reason_to_skip(case: Case, device: torch.device) -> str | None:
    if device.type == "cpu":
        if case.device_type == "cuda":
            return "GPU only"
        return "too large for a CPU" if case.num_keys > _MAX_CPU_KEYS else None
    if pool_pages(case, device) * case.page_bytes > torch.cuda.mem_get_info(device)[0] // 2:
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

    def can_run(contender: Contender, device: torch.device) -> bool:
        return all(device.type == "cuda" and not peers.import_problem(module) for module in contender.peer_modules)

    jobs = []
    for suite, cases in selection:
        chosen = [name for name in suite.contenders if name in names]
        section = Section(suite.name, suite.title, suite.metric, chosen, rivals=suite.rivals)
        report.sections.append(section)
        skipped: Counter[str] = Counter()
        for case in cases:
            where = torch.device("cpu") if case.device_type == "cpu" else device
            contenders = [CONTENDERS[name] for name in section.contenders if can_run(CONTENDERS[name], where)]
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
        if case.format not in self._pools:
            pages = max(pool_pages(other, self._device) for other in self._cases if other.format == case.format)
            self._pools[case.format] = new_pool(pages, self._device, case.format)
        return Batch(case, self._pools[case.format])

    def measure(self, metric: Metric, call: peers.Call, batch: Batch, slow: bool = False) -> measure.Measurement:
        if metric == "host":
            return measure.host_time(call, batch.layers[-1])
        if metric == "scratch":
            return measure.peak_scratch(call, batch.layers[-1])
        if self._graph_timer is None:
            return measure.cpu_time(call, batch.layers[-1])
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
    """Fills the report. Yields each job's name before it starts, when the report is fit to be saved."""
    benches: dict[torch.device, Bench] = {}
    with side_stream(device):
        for job in jobs:
            report.stopped_at = f"{job.section.name} {job.case.name}"
            yield report.stopped_at
            if job.device not in benches:
                benches[job.device] = Bench([other.case for other in jobs if other.device == job.device], job.device)
            with environment("KVSIEVE_BACKEND", job.case.backend):
                _run_job(job, benches[job.device])
    report.stopped_at = None


def _run_job(job: Job, bench: Bench) -> None:
    case = job.case
    row = Row(case.name, case.shape, case.pattern, len(case.seq_lens), case.num_keys, baseline=case.baseline)
    if case.has_prefill and job.section.metric == "time":
        row.flop = case.flop
    job.section.rows.append(row)
    with _recording_errors(row, "kvsieve-inputs", job.device):
        _measure_contenders(job, bench, row)
    if case.target is not None and job.device.type == "cuda":
        row.target = _target_time(case.target, job.section, row)


def _measure_contenders(job: Job, bench: Bench, row: Row) -> None:
    batch = bench.batch(job.case)
    with _recording_errors(row, "kvsieve-scorer", job.device):
        check_scorer(batch)
    checker = Checker(batch)

    def checked_figure(contender: Contender, call: peers.Call) -> float:
        """The result, which may take gigabytes, does not outlive this call."""
        value, result = bench.measure(job.section.metric, call, batch, contender.slow)
        if contender.check is not None:
            contender.check(checker, result)
        return value

    with batch.dictated_scores():
        for contender in job.contenders:
            with _recording_errors(row, contender.name, job.device):
                for algorithm, call in contender.prepare(batch).items():
                    with _recording_errors(row, contender.name, job.device):
                        row.record(contender.name, algorithm, checked_figure(contender, call))


def _target_time(target: Target, section: Section, row: Row) -> float | None:
    """None if the time that the target refers to was not measured."""
    if target.factor == 0:
        return target.extra
    if target.of == BASELINE:
        time = next((other.values.get(section.subject) for other in section.rows if other.name == row.baseline), None)
    else:
        time = row.values.get(target.of)
    return None if time is None else target.factor * time + target.extra


@contextmanager
def _recording_errors(row: Row, name: str, device: torch.device) -> Iterator[None]:
    """Notes a failure in the row and carries on, unless it has left the device unusable."""
    try:
        yield
    except Exception as error:
        kind = "wrong result" if isinstance(error, WrongResultError) else type(error).__name__
        first_line = str(error).strip().partition("\n")[0]
        row.errors.setdefault(name, f"{kind}: {first_line}")
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # raises after a fault, which no later call would survive
