"""Threads with a stream each, and the watchdog. The main thread only waits for them, so no hang can stop it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")


class HangError(Exception):
    """A job did not end in time. Its thread cannot be stopped, and Python would wait for it at exit."""


def wait_for_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Worker:
    """A job ends only when its stream is idle, so another worker may then use or free what it made."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)

    def start(self, job: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        def run() -> _Result:
            if self._stream is not None:
                torch.cuda.set_device(self._device)
                torch.cuda.set_stream(self._stream)
            try:
                return job(*arguments)
            finally:
                wait_for_stream(self._device)

        return self._thread.submit(run)

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def watch(jobs: dict[Worker, Future[Any]], timeout: float) -> None:
    """Waits for all the jobs. Raises HangError if one takes longer than so many seconds, or else the first's error."""
    wait(jobs.values(), timeout)
    if stuck := [worker.name for worker, job in jobs.items() if not job.done()]:
        raise HangError(f"{', '.join(stuck)} did not finish in {timeout:g} s")
    for job in jobs.values():
        job.result()
