"""Runs SGLang's sparse layers, between their matrix products, on kvsieve."""

import functools
import pkgutil

from kvsieve.integrations._versions import require_host


@functools.cache
def enable() -> None:
    """Registers the hooks, which SGLang's plug-in loader then applies. It calls this in each of its processes."""
    require_host("sglang")
    from sglang.srt.plugins.hook_registry import HookRegistry

    from . import _dsa, _minimax, _packages, _qwen, _refusals, _v4, _v4_parts
    from ._hooks import after

    report = ("sglang.srt.model_loader.loader._initialize_model", after(_refusals.report_model))
    modules = (_packages, _dsa, _v4, _v4_parts, _qwen, _minimax)
    hooks = [report, *(hook for module in modules for hook in module.HOOKS.items())]
    # The registry only logs a target that it cannot find, and applies the others.
    for target, _ in hooks:
        pkgutil.resolve_name(target)
    for target, (hook, kind) in hooks:
        HookRegistry.register(target, hook, kind)
