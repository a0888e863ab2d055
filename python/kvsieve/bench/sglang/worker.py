"""One engine's process: `python -m kvsieve.bench.sglang.worker JOB MODEL RECORD`.

It takes three steps, each when the launcher sends a line: it starts the engine, times it, and checks it. All that it
finds goes into the record at once, so a crash loses nothing that came before.
"""

import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import clients, repeats, timing
from .clients import Client
from .judge import Finding
from .setups import CHUNK, OURS, Job

STEPS = ("start", "time", "check")


@dataclass
class Record:
    seconds: dict[str, float] = field(default_factory=dict)  # of each step that has ended
    cases: dict[str, dict[str, Any]] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)  # MiB
    findings: dict[str, Finding] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # by step or part

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> "Record":
        record = Record(**json.loads(path.read_text()))
        record.findings = {name: Finding(*finding) for name, finding in record.findings.items()}
        return record


def compare_layers(client: Client, job: Job) -> dict[str, Finding]:
    """The prompts take several chunks, share one, and then come from the prefix cache with a new end."""
    longest = CHUNK * (7 if job.setup.family == "v41" else 3) // 2 + 5  # V4.1's candidates hold two chunks
    prompts = [client.prompt(length) for length in (longest, CHUNK // 3, 62)]
    client.ask("check")
    client.generate(prompts, 5)
    client.generate([prompts[0] + client.prompt(100)], 3)
    findings = {name: Finding(*finding) for name, finding in client.ask()["checks"].items()}
    for kind in ("prefill", *(("verify", "draft extend") if job.setup.speculates else ("decode",))):
        findings.setdefault(f"{kind} picks", Finding("none were compared", False))
    return findings


class Worker:
    def __init__(self, job: Job, record_file: Path) -> None:
        self.job, self.record, self.record_file = job, Record(), record_file
        self._began = 0.0

    def wait_for_turn(self) -> None:
        if not sys.stdin.readline():
            _end()
        self._began = time.monotonic()

    def _finish(self, step: str) -> None:
        self.record.seconds[step] = round(time.monotonic() - self._began, 1)
        self.record.save(self.record_file)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.record.errors[name] = f"{type(error).__name__}: {error}"
        self.record.save(self.record_file)

    def _start(self, client: Client) -> None:
        state, wanted = client.ask(), self.job.engine_arguments()["max_total_tokens"]
        if state["has_plugin"] != (self.job.side == OURS):
            raise RuntimeError("SGLang did not find the plug-in's entry point; install kvsieve beside it")
        if state["pool_tokens"] < wanted - 256:
            raise RuntimeError(f"the GPU had room for {state['pool_tokens']:,} of the pool's {wanted:,} tokens")
        if "time" in self.job.parts:
            timing.warm_up(client)
            client.flush()

    def _time(self, client: Client) -> None:
        for case, figures in timing.measure(client):
            self.record.cases.setdefault(case, {}).update(figures)
            self.record.save(self.record_file)
        state = client.ask()
        self.record.memory = {name: state[name] for name in ("allocated", "reserved")}
        client.flush()

    def _check(self, client: Client) -> None:
        if "repeat" in self.job.parts:
            with self.attempt("repeat"):
                for name, finding in repeats.compare_runs(client):
                    self.record.findings[name] = finding
                    self.record.save(self.record_file)
        if "check" in self.job.parts:
            with self.attempt("check"):
                self.record.findings |= compare_layers(client, self.job)

    def use(self, client: Client) -> None:
        with self.attempt("start"):
            self._start(client)
        if self.record.errors:
            _end()
        self._finish("start")
        self.wait_for_turn()
        if "time" in self.job.parts:
            with self.attempt("time"):
                self._time(client)
        self._finish("time")
        self.wait_for_turn()
        self._check(client)
        self._finish("check")
        _end()


def _end() -> None:
    """The launcher made this process the leader of a group, which the engine's processes are in."""
    sys.stdout.flush()
    os.killpg(os.getpid(), signal.SIGKILL)


def main(job_fields: str, model: str, record_file: str) -> None:
    job = Job(**json.loads(job_fields))
    worker = Worker(job, Path(record_file))
    with worker.attempt("start"), TemporaryDirectory() as folder:
        os.environ["KVSIEVE_PLUGIN"] = str(int(job.side == OURS))
        # The engine's ranks would otherwise meet on a port that is open to all of the machine's addresses.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = Path(folder, "ranks").as_uri()
        os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        os.environ |= {"SGLANG_HOST_IP": clients.LOOPBACK, "HF_HUB_OFFLINE": "1"}
        if job.setup.is_v4:
            os.environ["SGLANG_DSV4_FP4_EXPERTS"] = "0"
        import sglang.srt.entrypoints.engine  # noqa: F401 (slow, and needs no model yet)

        worker.wait_for_turn()
        arguments = job.engine_arguments() | {"model_path": model}
        clients.serve(arguments, Path(folder, "order"), job.setup.over_http, worker.use)


if __name__ == "__main__":
    main(*sys.argv[1:])
