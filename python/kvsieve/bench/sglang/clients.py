"""Two ways to start an engine and to talk to it: in this process, and through its HTTP server."""

import functools
import json
import random
import secrets
import socket
import time
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .configs import VOCABULARY

LOOPBACK = "127.0.0.1"
_FLUSH_TRIES = 100

Prompt = list[int]


class Client(ABC):
    def __init__(self, order_file: Path) -> None:
        self._order_file = order_file
        self._random = random.Random(0)

    @abstractmethod
    def _call(self, name: str, **arguments: Any) -> Any:
        """Calls what both the engine and its server know by this name."""

    @abstractmethod
    def _try_to_flush(self) -> bool: ...

    def prompt(self, length: int) -> Prompt:
        """A new one on each call, and the same sequence of them in each engine."""
        return self._random.choices(range(2, VOCABULARY), k=length)

    def generate(self, prompts: Sequence[Prompt], tokens: int, **options: Any) -> list[dict[str, Any]]:
        """Returns the `meta_info` of each greedy answer."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        answers = self._call("generate", input_ids=list(prompts), sampling_params=sampling, **options)
        facts = [answer["meta_info"] for answer in answers]
        for answer in facts:
            if answer["completion_tokens"] != tokens:
                raise RuntimeError(f"the engine ended an answer early: {answer['finish_reason']}")
        return facts

    def profile(self, work: Callable[[], object], folder: Path) -> Path:
        """Returns the trace's file."""
        options = {"activities": ["CPU", "GPU"], "with_stack": False, "record_shapes": False}
        self._call("start_profile", output_dir=str(folder), **options)
        work()
        self._call("stop_profile")
        (trace,) = folder.glob("*.json.gz")
        return trace

    def flush(self) -> None:
        """Empties the prefix cache and PyTorch's. The scheduler refuses while its last step is still under way."""
        for _ in range(_FLUSH_TRIES):
            if self._try_to_flush():
                return
            time.sleep(0.05)
        raise RuntimeError("the engine did not flush its prefix cache")

    def ask(self, order: str = "serve") -> dict[str, Any]:
        """Gives the probe its next order, and returns what it found under the last one."""
        self._order_file.write_text(order)
        findings: dict[str, Any] = self._call("get_server_info")["internal_states"][0]["kvsieve"]
        return findings


class _Direct(Client):
    def __init__(self, order_file: Path, engine: Any) -> None:
        super().__init__(order_file)
        self._engine = engine

    def _call(self, name: str, **arguments: Any) -> Any:
        return getattr(self._engine, name)(**arguments)

    def _try_to_flush(self) -> bool:
        return bool(self._engine.flush_cache().success)


class _Http(Client):
    def __init__(self, order_file: Path, port: int, admin_key: str) -> None:
        super().__init__(order_file)
        self._address = f"http://{LOOPBACK}:{port}"
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {admin_key}"}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def _call(self, name: str, **arguments: Any) -> Any:
        path, body = ("server_info", None) if name == "get_server_info" else (name, json.dumps(arguments).encode())
        request = urllib.request.Request(f"{self._address}/{path}", body, self._headers)
        with self._opener.open(request) as response:
            return json.load(response) if response.headers.get_content_type() == "application/json" else None

    def _try_to_flush(self) -> bool:
        try:
            self._call("flush_cache")
        except urllib.error.HTTPError:
            return False
        return True


def serve(arguments: dict[str, Any], order_file: Path, over_http: bool, use: Callable[[Client], None]) -> None:
    """Starts an engine with the probe in its scheduler, and calls `use` once it answers. A server does not return."""
    from sglang.srt.entrypoints.engine import Engine

    from .probe import run_scheduler

    scheduler = functools.partial(run_scheduler, order_file)
    if not over_http:
        probed = type("ProbedEngine", (Engine,), {"run_scheduler_process_func": staticmethod(scheduler)})
        return use(_Direct(order_file, probed(**arguments, host=LOOPBACK)))

    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    admin_key = secrets.token_hex()  # a server without one lets nobody profile it
    launch_server(
        ServerArgs(**arguments, host=LOOPBACK, port=port, admin_api_key=admin_key),
        run_scheduler_process_func=scheduler,
        launch_callback=lambda: use(_Http(order_file, port, admin_key)),
    )
