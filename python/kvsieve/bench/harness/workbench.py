"""What the cases of one device share: its timer, its stream and its pools of keys."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..attention import inputs as attention
from ..attention.inputs import AttentionBatch
from ..distributed.inputs import MergeBatch
from ..gqa.inputs import GqaBatch
from ..indexer.inputs import Batch, new_pool, pool_pages
from ..layer import contenders as layer
from ..layer.inputs import LayerBatch
from ..model import measure as model
from ..model.inputs import ModelBatch
from ..prepare.inputs import PrepareBatch
from ..selection.inputs import ScoreBatch
from ..sparse import inputs as sparse
from ..sparse import tokens
from ..sparse.inputs import STEP_FORMAT, SparseBatch, StepBatch
from ..swap.inputs import SwapBatch, buffer_pages
from . import measure
from .case import Case, JobKind, Metric
from .contender import Call
from .floor import AnyBatch

_WITHOUT_A_POOL: dict[JobKind, Callable[[Any, torch.device], AnyBatch]] = {
    "prepare": PrepareBatch,
    "topk": ScoreBatch,
    "minimax": ScoreBatch,
    "swap": SwapBatch,
    "model": ModelBatch,
    "merge": MergeBatch,
    "gqa": GqaBatch,
    "layer": layer.new_batch,
}


def pages_by_format(case: Case, device: torch.device) -> dict[str, int]:
    """The pages that a case needs in the pool of each format."""
    if case.job == "step":
        return dict.fromkeys((case.format, STEP_FORMAT), pool_pages(case, device))
    if case.job == "swap":
        return {case.format: buffer_pages(case)}
    count = {"index": pool_pages, "attention": attention.pool_pages, "sparse": sparse.pool_pages}.get(case.job)
    return {case.format: count(case, device)} if count else {}


class Bench:
    """A device's timer and its pool of keys in each format, made once for all the cases that run on it."""

    def __init__(self, cases: Sequence[Case], device: torch.device) -> None:
        self._cases = cases
        self._device = device
        self._pools: dict[str, torch.Tensor] = {}
        self._graph_timer = measure.GraphTimer(device) if device.type == "cuda" else None

    def batch(self, case: Case) -> Any:
        """The inputs of the case's job."""
        match case.job:
            case "index":
                return Batch(case, self._pool(case.format, new_pool))
            case "attention":
                return AttentionBatch(case, self._pool(case.format, lambda pages, on, _: attention.new_pool(pages, on)))
            case "sparse":
                return SparseBatch(case, self._pool(case.format, tokens.new_pool))
            case "step":
                return StepBatch(case, self._pool(case.format, new_pool), self._pool(STEP_FORMAT, tokens.new_pool))
        return _WITHOUT_A_POOL[case.job](case, self._device)

    def _pool(self, format: str, make: Callable[[int, torch.device, str], torch.Tensor]) -> torch.Tensor:
        if format not in self._pools:
            pages = max(pages_by_format(case, self._device).get(format, 0) for case in self._cases)
            self._pools[format] = make(pages, self._device, format)
        return self._pools[format]

    def enter(
        self, metric: Metric, call: Call, batch: AnyBatch, slow: bool = False
    ) -> Callable[[], measure.Measurement]:
        """Returns what gives the call's figure after `take_turns`. A call that no graph times is measured only then."""
        timer = self._graph_timer
        if isinstance(batch, ModelBatch):
            return partial(model.peak_memory if metric == "memory" else model.eager_time, call, batch)
        if metric == "host":
            return partial(measure.host_time, call, batch.layers[-1])
        if metric == "scratch":
            return partial(measure.peak_scratch, call, batch.layers[-1])
        if timer is None:
            return partial(measure.cpu_time, call, batch.layers[-1])
        if isinstance(batch, SwapBatch | PrepareBatch):
            return timer.enter(call, batch.layers)
        if isinstance(batch, LayerBatch):
            return timer.enter(call, batch.launches)
        if isinstance(batch, MergeBatch):
            return timer.enter(call, batch.layers, cold=False)
        if isinstance(batch, ScoreBatch):
            return timer.enter(call, measure.warm_launches(batch), cold=False)
        return timer.enter(call, measure.launch_order(batch, slow), measure.num_replays(batch.case))

    def take_turns(self) -> None:
        if self._graph_timer is not None:
            self._graph_timer.take_turns()

    def measure(self, metric: Metric, call: Call, batch: AnyBatch) -> measure.Measurement:
        """Measures a call that is compared with no other."""
        measurement = self.enter(metric, call, batch)
        self.take_turns()
        return measurement()


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Makes a CUDA device current, with a stream that can capture graphs."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield
