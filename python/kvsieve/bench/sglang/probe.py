"""Runs in the engine's scheduler. It answers when asked for the engine's state, and between those takes no time."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_PLUGIN = "kvsieve.integrations.sglang._hooks"
_DRAFT_GRAPHS = ("cuda_graph_runner", "cuda_graph_runner_for_draft_extend")


class Probe:
    """The orders are "serve", "eager", which runs no graphs, and "check", which also compares every layer."""

    def __init__(self, order_file: Path) -> None:
        self._order_file = order_file
        self._changes = ExitStack()
        self._comparison: Any = None

    def answer(self, output: Any, scheduler: Any, _request: object) -> None:
        self._changes.close()
        output.internal_state["kvsieve"] = {
            "has_plugin": _PLUGIN in sys.modules,
            "pool_tokens": scheduler.max_total_num_tokens,
            "allocated": torch.cuda.max_memory_allocated() / 2**20,
            "reserved": torch.cuda.max_memory_reserved() / 2**20,
            "checks": self._comparison.findings() if self._comparison else {},
        }
        self._comparison = None
        if (order := self._order_file.read_text()) != "serve":
            self._follow(order, scheduler)

    def _follow(self, order: str, scheduler: Any) -> None:
        runners = [scheduler.tp_worker.model_runner]
        graphs = [runners[0].decode_cuda_graph_runner]
        if scheduler.draft_worker:
            drafter = scheduler.draft_worker.draft_worker
            runners.append(drafter.draft_runner)
            graphs += [getattr(drafter, name) for name in _DRAFT_GRAPHS]
        for graph in filter(None, graphs):
            self._changes.enter_context(mock.patch.object(graph, "can_run_graph", lambda *_, **__: False))
        for module in runners[0].model.modules():
            if hasattr(module, "decoder_replay_tail"):  # V4.1's graphs for the last rows of a chunk
                self._changes.enter_context(mock.patch.object(module, "decoder_replay_tail", None))
        if order == "check":
            from .layers import Comparison  # loads the plug-in, which a stock engine must not

            self._comparison = Comparison()
            for runner in runners:
                self._changes.enter_context(self._comparison.watching(runner.model, runner.is_draft_worker))


def run_scheduler(order_file: Path, *arguments: Any, **keywords: Any) -> None:
    """The scheduler's process. Its first step applies all hooks that are registered."""
    from sglang.srt.managers import scheduler

    HookRegistry.register(
        f"{scheduler.__name__}.Scheduler.get_internal_state", Probe(order_file).answer, HookType.AFTER
    )
    scheduler.run_scheduler_process(*arguments, **keywords)
