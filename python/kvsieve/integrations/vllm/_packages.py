"""Lets vLLM's sparse layers run where DeepGEMM and FlashMLA are not installed, or have no kernels for the card."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.ops import flashmla

from kvsieve.integrations import _engines

_PLANNERS = ("vllm.v1.attention.backends.mla.flashmla_sparse", "vllm.v1.attention.backends.mla.sparse_swa")


@functools.cache
def _has_flashmla() -> bool:
    return bool(flashmla._is_flashmla_available()[0])


def _is_before_hopper(device: torch.device) -> bool:
    return _engines.lacks_sparse_mla(device, has_flashmla=True)


def why_leave_mla(device: torch.device, *, heads: int, is_prefill: bool) -> str | None:
    has_no_other = _engines.lacks_sparse_mla(device, _has_flashmla())
    return _engines.why_leave_attention(device, heads=heads, is_prefill=is_prefill, has_no_other=has_no_other)


def spare_deep_gemm(module: ModuleType) -> None:
    """For the module of an indexer's layer, which asks only in order to refuse."""
    vars(module)["has_deep_gemm"] = lambda: True


def leave_out_plans(device: torch.device) -> None:
    """vLLM plans DeepGEMM's scoring wherever the package is installed. Fused decode kernels may read that plan."""
    if _is_before_hopper(device):
        indexer.has_deep_gemm = lambda: False


def spare_flashmla(config: Any, device: torch.device) -> None:
    """vLLM asks FlashMLA for empty plans, whoever attends. Runs when kvsieve has taken its layers."""
    if not _has_flashmla():
        for module in filter(None, map(sys.modules.get, _PLANNERS)):
            vars(module)["get_mla_metadata"] = lambda: (object(), None)
    impls = (getattr(layer, "impl", None) for layer in config.compilation_config.static_forward_context.values())
    is_left = not all(getattr(impl, "uses_kvsieve", True) for impl in impls)
    _engines.refuse("vLLM", {"this model's attention on a card before Hopper": is_left and _is_before_hopper(device)})
