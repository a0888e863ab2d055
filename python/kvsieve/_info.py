"""What this build holds, and what it runs on a device."""

from typing import TypedDict

from kvsieve._arguments import DeviceLike, as_device, device_index
from kvsieve._library import LIBRARY, VERSION


class BuildInfo(TypedDict):
    version: str
    cuda: bool
    cuda_version: str | None
    cpu_simd: str


def backend(device: DeviceLike = None) -> str:
    """The back end that serves tensors on `device` now: "hopper", "portable" or "cpu"."""
    return str(LIBRARY.backend(device_index(as_device("backend", device))))


def build_info() -> BuildInfo:
    """The version, whether the GPU back ends were built and by which nvcc, and the CPU's SIMD level in use now."""
    cuda_version = str(LIBRARY.cuda_version()) or None
    return {
        "version": VERSION,
        "cuda": cuda_version is not None,
        "cuda_version": cuda_version,
        "cpu_simd": str(LIBRARY.cpu_simd()),
    }
