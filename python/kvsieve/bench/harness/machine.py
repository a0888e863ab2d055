"""Finds the device to run on, and describes it."""

import platform
from pathlib import Path

import torch

import kvsieve


def cuda_problem() -> str | None:
    """Why CUDA cannot be used, or None if it can."""
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    if not kvsieve.build_info()["cuda"]:
        return "this kvsieve was built without CUDA"
    return None


def best_device() -> torch.device:
    return torch.device("cpu") if cuda_problem() else torch.device("cuda", torch.cuda.current_device())


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe(device: torch.device) -> dict[str, str]:
    build = kvsieve.build_info()
    return {
        "kvsieve": f"{build['version']}, built {'with' if build['cuda'] else 'without'} CUDA",
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "back end": kvsieve.backend(device),
        "cpu": f"{_processor()}, {torch.get_num_threads()} threads",
        "cpu simd": str(build["cpu_simd"]),
    }
