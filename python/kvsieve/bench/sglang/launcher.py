"""Starts engines side by side, as many as fit the GPU, and lets one at a time be timed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from .setups import Job, Setup
from .worker import Record

WORKER = (sys.executable, "-m", "kvsieve.bench.sglang.worker")

_SPARE_GIBIBYTES = 8  # SGLang keeps a tenth of the GPU free as it sizes a pool, and the timed engine grows
_TURN_SECONDS = 30  # what a slow start must leave for each engine that is ready
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Limits:
    gibibytes: float  # free on the GPU
    seconds: float  # of the whole run
    patience: float  # seconds for an engine's start or checks. Its timing holds up the others, and gets a third.


def waves(jobs: Sequence[Job], gibibytes: float) -> list[list[Job]]:
    """A setup's engines stay together if they can, so that they are timed within seconds of each other."""

    def fits(group: Sequence[Job]) -> bool:
        return sum(job.gibibytes for job in group) <= gibibytes - _SPARE_GIBIBYTES

    result: list[list[Job]] = []
    for _, of_setup in groupby(jobs, lambda job: job.setup_name):
        pair = list(of_setup)
        for group in [pair] if fits(pair) else [[job] for job in pair]:
            if wave := next((wave for wave in result if fits(wave + group)), None):
                wave += group
            else:
                result.append(group)
    return result


class _Engine:
    def __init__(self, job: Job, work: Path, logs: Path) -> None:
        self.job, self.log, self._record_file = job, logs / f"{job.name}.log", logs / f"{job.name}.json"
        Record().save(self._record_file)
        # What a killed engine leaves in its temporary folder goes away with `work`.
        environment = os.environ | {"TMPDIR": str(work)}
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [*WORKER, json.dumps(asdict(job)), work / job.setup.model, self._record_file], bufsize=0,
                stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True,
            )  # fmt: skip
        self.is_stopped = False

    @property
    def record(self) -> Record:
        return Record.load(self._record_file)

    def begin_step(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

    def is_busy(self, step: str) -> bool:
        has_ended = self._process.poll() is not None
        if self.is_stopped or step in self.record.seconds:
            return False
        if has_ended:
            self.fail(step, f"Crashed: {self._last_complaint()}")
        return not has_ended

    def _last_complaint(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        complaints = [line for line in lines if line.partition(": ")[0].endswith(("Error", "Exception"))]
        return (complaints or lines or ["its log is empty"])[-1][:300]

    def fail(self, step: str, reason: str) -> None:
        self.stop()
        record = self.record
        record.errors.setdefault(step, reason)
        record.save(self._record_file)

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()


def _take_step(step: str, engines: Sequence[_Engine], patience: float, deadline: float, spare: float = 0) -> None:
    """Stops those that fail or are late. Each that is done brings the others' deadline forward by `spare`."""
    engines = [engine for engine in engines if not engine.is_stopped]
    for engine in engines:
        engine.begin_step()
    began = time.monotonic()
    while busy := [engine for engine in engines if engine.is_busy(step)]:
        done = sum(not engine.is_stopped for engine in engines) - len(busy)
        if time.monotonic() > min(began + patience, deadline - done * spare):
            for engine in busy:
                engine.fail(step, f"Timeout: stopped after {time.monotonic() - began:.0f} s")
        time.sleep(_POLL_SECONDS)


def run(
    jobs: Sequence[Job], limits: Limits, logs: Path, write_model: Callable[[Setup, Path], None]
) -> Iterator[tuple[Job, Record]]:
    """Yields a job's record whenever it has grown. Each engine's log and record stay in `logs`."""
    deadline = time.monotonic() + limits.seconds
    with TemporaryDirectory(prefix="kvsieve-") as folder:
        work = Path(folder)
        for wave in waves(jobs, limits.gibibytes):
            if time.monotonic() > deadline:
                yield from ((job, Record(errors={"start": "Timeout: no time was left"})) for job in wave)
                continue
            with contextlib.ExitStack() as running:
                engines = []
                for job in wave:
                    engines.append(_Engine(job, work, logs))
                    running.callback(engines[-1].stop)
                for job in wave:
                    if not (work / job.setup.model).exists():
                        write_model(job.setup, work / job.setup.model)
                _take_step("start", engines, limits.patience, deadline, _TURN_SECONDS)
                for engine in engines:
                    _take_step("time", [engine], limits.patience / 3, deadline)
                    yield engine.job, engine.record
                _take_step("check", engines, limits.patience, deadline)
                yield from ((engine.job, engine.record) for engine in engines)
