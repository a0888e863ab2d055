"""Measures a layer as `transformers` runs it: eagerly, with its allocations."""

import gc
import statistics
import time

import torch

from kvsieve.integrations.transformers import UnsupportedError, check_version

from ..harness.contender import Call
from ..harness.measure import Measurement
from .inputs import ModelBatch

_REPEATS = 3


def problem() -> str | None:
    """Why no layer can be measured here, or None."""
    try:
        check_version()
    except UnsupportedError as error:
        return str(error)
    return None


def eager_time(call: Call, batch: ModelBatch) -> Measurement:
    """The median microseconds until the device has finished, after a first call that is not counted."""
    seconds = []
    for _ in range(1 + _REPEATS):
        result = None  # so that the next call can have its memory
        start = time.perf_counter()
        result = call(batch.x)
        if batch.device.type == "cuda":
            torch.cuda.synchronize(batch.device)
        seconds.append(time.perf_counter() - start)
    return Measurement(1e6 * statistics.median(seconds[1:]), result)


def peak_memory(call: Call, batch: ModelBatch) -> Measurement:
    """The MiB of the weights and the inputs, plus the most that a CUDA call holds at once of PyTorch's allocator."""
    gc.collect()  # an earlier case's tensors, freed during the call, would lower the figure
    torch.cuda.reset_peak_memory_stats(batch.device)
    before = torch.cuda.memory_allocated(batch.device)
    result = call(batch.x)
    return Measurement((batch.held_bytes + torch.cuda.max_memory_allocated(batch.device) - before) / 2**20, result)
