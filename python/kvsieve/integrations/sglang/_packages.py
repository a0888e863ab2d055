"""Lets SGLang's sparse layers run where DeepGEMM and FlashMLA are not installed, or have no kernels for the card."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import NoReturn

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer_kpool
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_device, get_exec

from kvsieve.integrations._engines import lacks_sparse_mla, why_leave_attention
from kvsieve.integrations._versions import UnsupportedError

from ._hooks import Hook, around

_UTILS = "sglang.srt.layers.attention.dsa.utils"
_FLASHMLA_INTERFACE = "sglang.kernels.ops.attention.flash_mla_interface"


@functools.cache
def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def why_leave_mla(*, heads: int, is_prefill: bool) -> str | None:
    device = torch.device(get_device().device)
    has_no_other = lacks_sparse_mla(device, _has("flash_mla"))
    return why_leave_attention(device, heads=heads, is_prefill=is_prefill, has_no_other=has_no_other)


def why_leave_gqa(*, heads: int) -> str | None:
    """SGLang has Triton kernels for every card."""
    return why_leave_attention(torch.device(get_device().device), heads=heads, is_prefill=False)


def spare_flashmla() -> None:
    """DeepSeek-V4's back end imports FlashMLA and asks it for empty plans, whoever attends."""
    if _has("flash_mla"):
        return

    def attend(*_arguments: object, **_keywords: object) -> NoReturn:
        raise UnsupportedError("This attention is left to SGLang, which needs FlashMLA for it.")

    interface = ModuleType(_FLASHMLA_INTERFACE)
    vars(interface).update(get_mla_metadata=lambda: (None, None), flash_mla_with_kvcache=attend, SPLIT_KV_MIN_TOPK=0)
    sys.modules.setdefault(_FLASHMLA_INTERFACE, interface)


def _count_sms() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def _sms_for_products(stock: Callable[[], int]) -> int:
    """An indexer gives DeepGEMM's matrix products half of this number."""
    return stock() if _has("deep_gemm") else _count_sms()


def needs_plans() -> bool:
    """Beside the scoring and top-k that kvsieve replaces, only fused decode kernels read their plans."""
    return bool(get_exec().kernel.enable_nvidia_megakernel)


def _find_planner(stock: Callable[[], Callable[..., object]]) -> Callable[..., object]:
    return stock() if needs_plans() else lambda *_: None


def _before_pooled_indexer(*_arguments: object, **_keywords: object) -> None:
    """Its module holds the error of the import in place of a missing package."""
    if isinstance(getattr(dsa_indexer_kpool, "deep_gemm", None), ImportError):
        dsa_indexer_kpool.deep_gemm = SimpleNamespace(get_num_sms=_count_sms)


HOOKS: dict[str, Hook] = {
    f"{_UTILS}.resolve_num_sms": (_sms_for_products, HookType.AROUND),
    f"{_UTILS}.resolve_paged_mqa_logits_metadata_fn": around(_find_planner),
    f"{dsa_indexer_kpool.__name__}.IndexerKPool.__init__": (_before_pooled_indexer, HookType.BEFORE),
}
