"""Runs a soak in rounds. Each checks a new pool of cases, repeats it on every lane, drops it and reads the memory."""

import os
import random
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

import kvsieve
from kvsieve.bench.indexer.check import WrongResultError

from .calls import RECIPES
from .case import Case, case_name
from .holder import Holder
from .lane import Lane
from .memory import GrowthError, check_growth, read_memory
from .summary import Summary
from .workers import HangError, Worker, watch

_Result = TypeVar("_Result")

MAX_STREAMS = 16  # PyTorch has 32 for a device, and hands them out in turn
ROUND_CALLS = {"cpu": 4_000, "cuda": 25_000}
_BURST_PASSES = {"cpu": 6, "cuda": 48}  # of each lane, between two looks at its results
_FAILURES: dict[type, str] = {WrongResultError: "wrong result", HangError: "hang", GrowthError: "memory growth"}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    calls: int
    seed: int = 0
    streams: int = 4
    timeout: float = 120  # seconds, for checking one case or for one burst
    only: tuple[str, ...] = ()  # the calls to make; by default all

    @property
    def command(self) -> str:
        switches = [f"{name}={os.environ[name]}" for name in ("KVSIEVE_BACKEND", "KVSIEVE_CPU") if name in os.environ]
        options = f"--device {self.device} --calls {self.calls} --seed {self.seed} --streams {self.streams}"
        return " ".join([*switches, "kvsieve soak", options, *(f"--only {call}" for call in self.only)])


def soak(settings: Settings, on_progress: Callable[[Summary], None] = lambda summary: None) -> Summary:
    """Stops at the first failure, which the summary then holds."""
    run, start = _Run(settings, on_progress), time.perf_counter()
    summary = run.summary
    try:
        run.all_rounds()
    except (KeyboardInterrupt, Exception) as error:
        summary.error = error
        summary.failure = f"{_describe(error)}\nwhile {run.activity}\nto reproduce it: {settings.command}"
    finally:
        run.close()
    summary.seconds = time.perf_counter() - start
    return summary


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if kind := _FAILURES.get(type(error)):
        return f"{kind}: {error}"
    return "".join(traceback.format_exception(error)).rstrip()


class _Run:
    def __init__(self, settings: Settings, on_progress: Callable[[Summary], None]) -> None:
        self.summary = Summary()
        self.activity = "starting"
        self._settings, self._device, self._on_progress = settings, settings.device, on_progress
        self._checker, self._holder = Worker("the checker", self._device), Worker("the holder", self._device)
        self._streams = [Worker(f"stream {index}", self._device) for index in range(settings.streams)]
        self._workspaces: dict[Worker, Tensor] = {}  # for the whole run, as each call must leave its own clean

    def all_rounds(self) -> None:
        for worker in (self._checker, *self._streams):
            self._workspaces[worker] = self._on(worker, kvsieve.new_workspace, self._device)
        holder = self._on(self._holder, Holder, self._device)
        while (left := self._settings.calls - self.summary.calls) > 0:
            self._round(min(left, ROUND_CALLS[self._device.type]), holder)
            self.activity = "reading the memory in use"
            for gauge, size in self._on(self._checker, read_memory, self._device).items():
                self.summary.memory[gauge].append(size)
            self.summary.rounds += 1
        for gauge, readings in self.summary.memory.items():
            check_growth(gauge, readings)

    def close(self) -> None:
        for worker in (self._checker, self._holder, *self._streams):
            worker.close()

    def _round(self, calls: int, holder: Holder) -> None:
        cases = [
            self._new_case(call, index)
            for call in dict.fromkeys(self._settings.only or RECIPES)
            for index in range(RECIPES[call].cases)
        ]
        self.activity = f"repeating round {self.summary.rounds}: {' '.join(case.name for case in cases)}"
        lanes = {}
        for worker in self._streams:
            lanes[worker] = self._on(worker, Lane, cases, self._workspaces[worker], self._seed_of(worker.name))
            if self._device.type == "cuda":
                self._on(worker, lanes[worker].capture)

        passes, most = -(-calls // (len(cases) * len(lanes))), _BURST_PASSES[self._device.type]
        for done in range(0, passes, most):
            count, replays = min(passes - done, most), sum(lane.replays for lane in lanes.values())
            self._burst(lanes, count, holder)
            for case in cases:
                self.summary.count(case, count * len(lanes), sum(lane.replays for lane in lanes.values()) - replays)
            self._on_progress(self.summary)

    def _seed_of(self, part: str) -> int:
        """A round's cases depend on no other setting, so a run with fewer calls or streams meets the same ones."""
        return random.Random(f"{self._settings.seed}.{self.summary.rounds}.{part}").getrandbits(31)

    def _new_case(self, call: str, index: int) -> Case:
        seed = 2 * self._seed_of(f"{call}.{index}") + index % 2
        self.activity = f"checking {case_name(call, seed)} in round {self.summary.rounds}"
        case = self._on(self._checker, Case, call, seed, self._device, self._workspaces[self._checker])
        self.summary.counts[call]["cases"] += 1
        return case

    def _burst(self, lanes: dict[Worker, Lane], passes: int, holder: Holder) -> None:
        """All lanes at once, and the holder for as long as they take."""
        stop, start = threading.Event(), time.perf_counter()
        try:
            holding = self._holder.start(holder.run, stop)
            watch({worker: worker.start(lane.run, passes) for worker, lane in lanes.items()}, self._settings.timeout)
        finally:
            stop.set()
        watch({self._holder: holding}, self._settings.timeout)
        self.summary.repeating_seconds += time.perf_counter() - start
        self.summary.holds, self.summary.holding_seconds = holder.holds, holder.seconds

    def _on(self, worker: Worker, job: Callable[..., _Result], *arguments: Any) -> _Result:
        running = worker.start(job, *arguments)
        watch({worker: running}, self._settings.timeout)
        return running.result()
