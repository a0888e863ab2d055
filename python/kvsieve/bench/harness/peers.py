"""Finds the peers' packages. Each is imported only if a contender of the run needs it."""

import importlib
import importlib.metadata
import importlib.util
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor


class Package(NamedTuple):
    distribution: str
    module: str  # the one that holds the kernels
    source: str = ""  # a file that its JIT compiler needs, and that an install which was cut down to size may lack


PACKAGES = {
    "deep_gemm": Package("sgl-deep-gemm", "deep_gemm"),
    "sglang": Package("sglang", "sglang.kernels.ops.attention.dsv4.topk"),
    "flash_mla": Package("sgl-flash-mla", "flash_mla"),
    "flashinfer": Package("flashinfer-python", "flashinfer", "data/csrc/topk.cu"),
    "sgl_fa3": Package("sgl-fa3", "sgl_fa3"),
    "tilelang": Package("tilelang", "tilelang"),
}


@cache
def import_problem(name: str) -> str | None:
    """Why a peer cannot run, or None if it can."""
    package = PACKAGES[name]
    try:
        if (spec := importlib.util.find_spec(name)) is None:
            return f"not installed (pip install {package.distribution})"
        if package.source and not (Path(spec.origin or "").parent / package.source).exists():
            return "installed without the sources of its kernels"
        importlib.import_module(package.module)
    except Exception as error:  # a binary built for another PyTorch fails in many ways
        return f"installed, but fails to import: {error}"
    return None


def describe(name: str) -> str:
    """A peer's version, or why it cannot run."""
    return import_problem(name) or str(getattr(importlib.import_module(name), "__version__", "unknown version"))


def installed_versions() -> dict[str, str]:
    """Of the peers that are there. None is imported."""
    found = ((name, importlib.metadata.distributions(name=package.distribution)) for name, package in PACKAGES.items())
    return {name: first.version for name, copies in found if (first := next(iter(copies), None))}


def deep_gemm() -> Any:
    """DeepGEMM as SGLang sets it up: with dependent launch."""
    module = importlib.import_module(PACKAGES["deep_gemm"].module)
    module.set_pdl(True)
    return module


def with_row_stride(scores: Tensor) -> Tensor:
    """A single row of DeepGEMM's may come back through DLPack with a row stride of 1, which SGLang's top-k refuses."""
    return scores.as_strided(scores.shape, (scores.shape[1], 1)) if len(scores) == 1 else scores


def flash_attention() -> Any:
    """FlashAttention 3's call for a paged cache."""
    return importlib.import_module(PACKAGES["sgl_fa3"].module).flash_attn_with_kvcache


def sglang_topk() -> Any:
    """SGLang's top-k kernels in their default mode, which is the exact one. They read it when they are compiled."""
    os.environ["SGLANG_TOPK_V2_MODE"] = "1"
    return importlib.import_module(PACKAGES["sglang"].module)
