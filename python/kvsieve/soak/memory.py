"""Reads how much memory is in use between rounds, and tells growth from warming up."""

import ctypes
import gc
import mmap
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

MIB = 1 << 20
FEWEST_READINGS = 12
# The rise that a quarter of a run may show. The allocator's count is exact, and malloc keeps tens of MiB that are free.
SLACK_BYTES = {"PyTorch's allocator": 0, "the driver": 8 * MIB, "resident": 32 * MIB}


class GrowthError(Exception):
    """Memory in use keeps rising."""


def read_memory(device: torch.device) -> dict[str, int]:
    """The bytes in use, by gauge, once everything that is only cached has been given back."""
    gc.collect()
    reading: dict[str, int] = {}
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        reading |= {"PyTorch's allocator": torch.cuda.memory_allocated(device), "the driver": total - free}
    if (statm := Path("/proc/self/statm")).exists():
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(ctypes.c_size_t(0))
        reading["resident"] = int(statm.read_text().split()[1]) * mmap.PAGESIZE
    return reading


def quarters(readings: Sequence[int]) -> list[int]:
    """The median of each quarter of at least four readings."""
    count = len(readings)
    return [statistics.median_low(readings[count * part // 4 : count * (part + 1) // 4]) for part in range(4)]


def check_growth(gauge: str, readings: Sequence[int]) -> None:
    """The first quarter warms up. A leak shows in both steps after it, and a kernel that loads late in only one."""
    if len(readings) < FEWEST_READINGS:
        return
    _, second, third, fourth = quarters(readings)
    if min(third - second, fourth - third) > SLACK_BYTES[gauge]:
        raise GrowthError(f"{gauge}: {second:,}, {third:,} and then {fourth:,} bytes in the run's last three quarters")
