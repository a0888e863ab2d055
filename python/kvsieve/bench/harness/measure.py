"""Measures a call: its time on the device, its time on the host, or its scratch memory."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention.inputs import AttentionBatch
from ..gqa.inputs import GqaBatch
from ..indexer.inputs import ENOUGH_LAUNCHES, Batch, most_launches
from ..selection.inputs import ScoreBatch, score_bytes
from ..sparse import inputs as sparse
from ..sparse.inputs import SparseBatch, StepBatch
from .case import Case
from .contender import POISON, Call, Result

_REPEATS = 5
_REPLAYS = 7
_LONG_CALL_REPLAYS = 3
_LONG_CALL_FLOP = 3e13  # tens of milliseconds
_REPLAY_BYTES = 2 << 30  # a replay with so many bytes of reads needs no more launches
_SLOW_LAUNCHES = 2
# On given scores a replay is bounded by its rows' length too, since some kernels walk a row with a single block.
_ENOUGH_WARM_LAUNCHES = 64
_REPLAY_ROW_SCORES = 1 << 24
_CPU_SECONDS = 0.1
_HOST_CALLS = 200  # few enough never to fill the driver's queue


class Measurement(NamedTuple):
    value: float
    result: Any  # of the last call that was measured, which reads the batch's last layer


def launch_order(batch: Batch | AttentionBatch | SparseBatch | StepBatch | GqaBatch, slow: bool) -> Sequence[Tensor]:
    """The layer that each launch of a graph reads: whole rotations, so that every layer waits equally long."""
    if slow:
        return batch.layers[-_SLOW_LAUNCHES:]
    case = batch.case
    enough_reads = _REPLAY_BYTES // (max(case.num_scored_pages, 1) * case.page_bytes) + 2
    enough_work = sparse.most_launches(case) if case.job == "sparse" else most_launches(case)
    launches = min(enough_reads, ENOUGH_LAUNCHES, enough_work)
    return batch.layers * -(-launches // len(batch.layers))


def warm_launches(batch: ScoreBatch) -> Sequence[Tensor]:
    """The same scores for each launch of a graph."""
    enough = min(_REPLAY_BYTES // score_bytes(batch.case), _REPLAY_ROW_SCORES // batch.width) + 2
    return batch.layers * min(enough, _ENOUGH_WARM_LAUNCHES)


def _poison(result: Result) -> None:
    for tensor in result if isinstance(result, tuple) else (result,):
        tensor.fill_(POISON)


def num_replays(case: Case) -> int:
    return _LONG_CALL_REPLAYS if case.flop > _LONG_CALL_FLOP else _REPLAYS


class _Entry(NamedTuple):
    graph: torch.cuda.CUDAGraph
    call: Call  # owns tensors, such as a peer's plan, of which the graph has only the addresses
    cold: bool
    events: list[tuple[torch.cuda.Event, torch.cuda.Event]]  # around each replay


class GraphTimer:
    """Times calls on the current CUDA stream, which must not be the default one, by replaying a graph of each.

    A card's clock falls under load, which flatters whoever goes first. So the calls that are compared take turns.
    """

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self._l2_filler = torch.ones(properties.L2_cache_size, device=device)
        self._most_cached_bytes = properties.total_memory // 4
        self._entries: list[_Entry] = []
        # Graphs that have had their turns. A new one takes over the memory pool of one of them.
        self._retired: list[torch.cuda.CUDAGraph] = []

    def enter(
        self, call: Call, layers: Sequence[Tensor], replays: int = _REPLAYS, cold: bool = True
    ) -> Callable[[], Measurement]:
        """Captures a launch on each layer. After `take_turns`, what it returns gives their median microseconds."""
        stream = torch.cuda.current_stream()
        stream.synchronize()  # a peer reads its plan before it waits for the kernels ahead of it
        call(layers[-1])  # loads kernels, and lets a peer compile its own
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > self._most_cached_bytes:
            # Score matrices have piled up in the allocator's cache, which a capture can neither use nor free.
            self._retired.clear()
            torch.cuda.empty_cache()
        graph, result = self._capture(call, layers)
        graph.replay()
        _poison(result)
        stream.synchronize()  # so that a fault is laid to this call
        new_event = partial(torch.cuda.Event, enable_timing=True)
        events = [(new_event(), new_event()) for _ in range(replays)]
        self._entries.append(_Entry(graph, call, cold, events))

        def measurement() -> Measurement:
            milliseconds = statistics.median(start.elapsed_time(end) for start, end in events)
            return Measurement(1e3 * milliseconds / len(layers), result)

        return measurement

    def take_turns(self) -> None:
        """Replays the entered graphs in rounds, each of which another one starts."""
        entries, self._entries = self._entries, []
        for turn in range(max((len(entry.events) for entry in entries), default=0)):
            first = turn % len(entries)
            for graph, _, cold, events in entries[first:] + entries[:first]:
                for start, end in events[turn : turn + 1]:
                    if cold:
                        # Reading four times L2 evicts whatever earlier work left there, and leaves no dirty line.
                        self._l2_filler.sum()
                    start.record()
                    graph.replay()
                    end.record()
        torch.cuda.current_stream().synchronize()
        self._retired[:0] = [entry.graph for entry in entries]

    def _capture(self, call: Call, layers: Sequence[Tensor]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Graphs that take turns share no pool, or one's temporaries would overwrite another's result."""
        # Not `torch.cuda.graph`, which empties the allocator's cache on every entry and so costs more than the replays.
        previous = self._retired.pop(0) if self._retired else None
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=None if previous is None else previous.pool())
        try:
            for layer in layers[:-1]:
                call(layer)
            result = call(layers[-1])
        finally:
            graph.capture_end()
        return graph, result


def cpu_time(call: Call, layer: Tensor) -> Measurement:
    """The median time of a call, in microseconds."""
    result = call(layer)
    seconds: list[float] = []
    deadline = time.perf_counter() + _CPU_SECONDS
    while len(seconds) < _REPEATS or time.perf_counter() < deadline:
        _poison(result)
        start = time.perf_counter()
        result = call(layer)
        seconds.append(time.perf_counter() - start)
    return Measurement(1e6 * statistics.median(seconds), result)


def host_time(call: Call, layer: Tensor) -> Measurement:
    """The microseconds until an eager call returns, without waiting for the device."""
    result = call(layer)
    seconds = []
    for _ in range(3 * _REPEATS):
        _poison(result)
        if layer.is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            result = call(layer)
        seconds.append((time.perf_counter() - start) / _HOST_CALLS)
    return Measurement(1e6 * statistics.median(seconds), result)


def peak_scratch(call: Call, layer: Tensor) -> Measurement:
    """The most MiB that a CUDA call takes from PyTorch's allocator and gives back before it returns."""
    torch.cuda.reset_peak_memory_stats()
    result = call(layer)
    stats = torch.cuda.memory_stats()
    return Measurement((stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]) / 2**20, result)
