"""Decides which parts of a loaded DeepSeek-V4 or V4.1 kvsieve takes, puts them in place, and logs them."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import print_info_once

from kvsieve.integrations._engines import report_parts, report_records, shared_workspace
from kvsieve.integrations._versions import UnsupportedError

from . import _packages, _v4_attention
from ._hooks import MODEL_LOADED, Hook, after, apply_late
from ._v4_attention import MODEL, Share
from ._v4_limits import why_leave_v4_attention, why_leave_v41, why_leave_v41_records

# SGLang asks one function for the layout of every pool in a process. So the target model decides for its draft too.
_has_v41_records = False


def _take_over(_result: None, runner: Any) -> None:
    """Runs when a model has loaded, before its pools are sized and its attention back ends are made."""
    global _has_v41_records
    kinds = (sys.modules[MODEL].MqaAttentionBase,) if MODEL in sys.modules else ()
    layers: list[Any] = [module for module in runner.model.modules() if isinstance(module, kinds)]
    if not layers:
        return
    is_v41 = layers[0].is_dsv41
    decode, prefill = (
        why_leave_v41() if is_v41 else why_leave_v4_attention(heads=layers[0].n_local_heads, is_prefill=is_prefill)
        for is_prefill in (False, True)
    )
    parts: dict[str, str | None] = {}
    if any(layer.compress_ratio in (1, 2, 4) for layer in layers):
        parts["selection"] = decode if is_v41 else None
    parts |= {"decode attention": decode, "prefill attention": prefill}
    parts["the compressors, and the preparation of queries and keys"] = "kvsieve does not replace DeepSeek-V4's"
    report_parts("SGLang", parts, print_info_once)

    if not runner.is_draft_worker:
        _has_v41_records = is_v41 and not decode and report_records("SGLang", why_leave_v41_records(), print_info_once)
    elif _has_v41_records and (reason := decode or prefill):
        raise UnsupportedError(
            f"This draft model would have DeepSeek-V4.1's records, which only kvsieve reads on this card, "
            f"but {reason}. Set SGLANG_DSV4_KV_LAYOUT=v4."
        )

    _apply_hooks()
    if not decode and not prefill:
        _packages.spare_flashmla()
    # The indexer may run on a side stream, but that is joined before attention and forked again after it.
    workspace = shared_workspace(torch.device(runner.device)) if None in parts.values() else None
    is_deterministic = get_exec().deterministic.enable_deterministic_inference
    runner.kvsieve_v4 = Share(not decode, not prefill, is_deterministic, workspace, is_v41 and not decode)
    for layer in layers:
        # A layer lays out its queries before it knows who will attend.
        layer.kvsieve_unpadded = not decode and not prefill


def _choose_layout(stock: Callable[[], tuple[KVLayout, str | None]]) -> tuple[KVLayout, str | None]:
    """The pools, their budget and SGLang's writers all follow this choice, also under `stock_kernels`."""
    if not _has_v41_records:
        return stock()
    name = envs.SGLANG_DSV4_KV_LAYOUT.get().lower()
    # "v4" is only the default here.
    layout = KVLayout.V41 if name in ("v4", "auto") else KVLayout.parse(name)
    return layout, envs.SGLANG_DSV4_COMPRESSED_KV_LAYOUT.get().lower()


def _apply_hooks() -> None:
    from . import _v41

    layout = {"sglang.srt.mem_cache.deepseek_v4_memory_pool.select_dsv4_kv_layout": (_choose_layout, HookType.AROUND)}
    apply_late(_v4_attention.HOOKS | _v41.HOOKS | layout)


HOOKS: dict[str, Hook] = {MODEL_LOADED: after(_take_over)}
