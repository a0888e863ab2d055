"""Repeats checked cases on the current stream, and compares every result on the device."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from kvsieve.bench.indexer.check import WrongResultError

from .case import VARIANTS, Case
from .workers import wait_for_stream

_EAGER_PERIOD = 8  # one pass in so many is not a replay; coprime to VARIANTS, so that both kinds meet every variant
_LONGEST_CHAIN = 4


class _Copy:
    """A lane's own memory for a case. Its methods only queue work, so a graph can capture them."""

    def __init__(self, case: Case, workspace: Tensor) -> None:
        self.case = case
        self._before, self._after = case.before.view(torch.int64), case.after.view(torch.int64)
        self._memory = self._before[:1].clone()
        self._words = self._memory.view(torch.int32)
        self.was_wrong = torch.zeros_like(self._words, dtype=torch.bool)  # in any call so far
        self.run = case.bind(self._memory.view(torch.uint8)[0], workspace)

    def load(self, variant: Tensor) -> None:
        """Sets the inputs and the state, and poisons the outputs."""
        torch.index_select(self._before, 0, variant, out=self._memory)

    def compare(self, variant: Tensor) -> None:
        self.was_wrong |= self._words != self._after.index_select(0, variant).view(torch.int32)


class Lane:
    """A pass makes each case's call once. The variant follows from a count on the device, so replays change it too."""

    def __init__(self, cases: Sequence[Case], workspace: Tensor, seed: int) -> None:
        self.passes = 0
        self.replays = 0
        self._random = random.Random(seed)
        self._copies = [_Copy(case, workspace) for case in cases]
        self._finished_passes = torch.zeros(1, dtype=torch.int64, device=workspace.device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def capture(self) -> None:
        """No other thread may use the device meanwhile."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            self._queue_pass()
        self._graph = graph

    def run(self, passes: int) -> None:
        """Waits for the device only after the last pass. Raises if any result so far was wrong."""
        for _ in range(passes):
            if self._graph is None or self.passes % _EAGER_PERIOD == 0:
                self._queue_pass()
            else:
                self._graph.replay()
                self.replays += 1
            self.passes += 1
        wait_for_stream(self._finished_passes.device)
        self._check()

    def _queue_pass(self) -> None:
        """In a new order, and in short chains: a call follows the kernel that wrote its inputs, or another call."""
        variant = self._finished_passes % VARIANTS
        waiting = self._random.sample(self._copies, len(self._copies))
        while waiting:
            count = self._random.randint(1, _LONGEST_CHAIN)
            chain, waiting = waiting[:count], waiting[count:]
            for copy in reversed(chain):
                copy.load(variant)
            for copy in chain:
                copy.run()
            for copy in reversed(chain):
                copy.compare(variant)
        self._finished_passes += 1

    def _check(self) -> None:
        verdicts = torch.stack([copy.was_wrong.any() for copy in self._copies]).tolist()
        findings = [
            f"a repeat of {copy.case} differs from its checked result: "
            + copy.case.layout.locate(copy.was_wrong[0].repeat_interleave(torch.int32.itemsize))
            for copy, was_wrong in zip(self._copies, verdicts, strict=True)
            if was_wrong
        ]
        if findings:
            raise WrongResultError("\n".join(findings))
        if (finished := int(self._finished_passes)) != self.passes:
            raise RuntimeError(f"the device finished {finished} of {self.passes} passes")
