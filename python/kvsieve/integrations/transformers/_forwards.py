"""Replaces a module's `forward`, and tells what calling a module does.

A user may hook, wrap or swap any module at any time. So each call asks again before it takes a shortcut: skipping a
module, reading its weight, or calling it on some of the rows. The hooks of a `device_map` only move tensors, and count
as none.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_KEPT = "_kvsieve_forward"

# Each of these is a matrix product, but for a bias and for the rounding of a quantised one.
_PRODUCTS = frozenset(
    {
        "torch.nn.modules.linear.Linear",
        "torch.nn.modules.linear.Identity",
        "transformers.integrations.finegrained_fp8.FP8Linear",
        "bitsandbytes.nn.modules.Linear4bit",
    }
)
# Each of these chains or adds up the modules that it holds.
_COMBINATIONS = frozenset(
    {
        "torch.nn.modules.container.Sequential",
        "peft.tuners.lora.layer.Linear",
        "peft.tuners.lora.bnb.Linear4bit",
    }
)
_OTHERS_BY_ROW = frozenset(
    {
        "transformers.integrations.finegrained_fp8.FP8GroupedLinear",
        "transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4GroupedLinear",
        "transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4UnweightedRMSNorm",
    }
)


class Replacement:
    """A `forward` of ours. It is switched off and not just removed, since a user's wrapper may have kept it."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module, self.function, self.replaced = module, function, type(module).forward
        self.is_on = True

    def is_active(self) -> bool:
        return self.is_on and type(self.module).forward is self.replaced

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        function = self.function if self.is_active() else type(self.module).forward
        return function(self.module, *arguments, **keywords)


def replace(module: nn.Module, function: Callable[..., Any]) -> None:
    """Makes function(module, ...) its `forward`. One that the user has set stays, as ours cannot go beneath it."""
    if _KEPT in vars(module):
        vars(module)[_KEPT].is_on = True
    elif _forward(module, _slot(module)) is type(module).forward:
        vars(module)[_KEPT] = vars(module)[_slot(module)] = Replacement(module, function)


def restore(module: nn.Module) -> None:
    replacement, slot = vars(module).get(_KEPT), _slot(module)
    if replacement is None:
        return
    replacement.is_on = False
    if vars(module).get(slot) is replacement:
        del vars(module)[_KEPT], vars(module)[slot]
        if slot != "forward":
            vars(module)[slot] = MethodType(type(module).forward, module)


def is_enabled(module: nn.Module) -> bool:
    """Whether our `forward` runs for the module, beneath whatever has wrapped it since."""
    replacement = getattr(module, _KEPT, None)
    return replacement is not None and bool(replacement.is_active())


def has_our_forward(module: nn.Module) -> bool:
    return is_enabled(module) and outer_forward(module) is getattr(module, _KEPT)


def is_only_ours(module: nn.Module) -> bool:
    """Whether nothing but our `forward` sees the arguments and the result of a call."""
    return has_our_forward(module) and not _has_hooks(module)


def hooks_see_keywords(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks_with_kwargs
        or module._forward_hooks_with_kwargs
        or torch_module._global_forward_hooks_with_kwargs
    )


def outer_forward(module: nn.Module) -> Any:
    """The function that a call of the module reaches first."""
    forward = _forward(module, "forward")
    is_accelerates = isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks"
    return _forward(module, "_old_forward") if is_accelerates and _only_moves(module._hf_hook) else forward


def plain_class(module: nn.Module) -> str | None:
    """The full name of the class whose `forward` is all that a call of the module runs, or None."""
    forward = outer_forward(module)
    if _has_hooks(module) or forward is not type(module).forward or hasattr(forward, "__wrapped__"):
        return None
    # Not the function's __qualname__, which torch.compile misreads.
    heirs = [kind for kind in type(module).__mro__ if getattr(kind, "forward", None) is forward]
    return f"{forward.__module__}.{heirs[-1].__name__}"


def is_linear(module: nn.Module) -> bool:
    """Whether the module is known to multiply by one matrix, which it then shows when it is applied to the identity."""
    return all(
        name in _PRODUCTS and getattr(part, "bias", None) is None and getattr(part, "activation_scale", None) is None
        for name, part in _leaves(module)
    )


def acts_by_row(module: nn.Module) -> bool:
    """Whether the module is known to give a row the same result whichever other rows come with it."""
    return all(name in _PRODUCTS or name in _OTHERS_BY_ROW for name, _ in _leaves(module))


def _leaves(module: nn.Module) -> list[tuple[str | None, nn.Module]]:
    """The modules that do a module's work, each with its `plain_class`."""
    name = plain_class(module)
    if name == "torch.nn.modules.linear.Linear" and type(module.weight) not in (Tensor, nn.Parameter):
        name = None  # a subclass of Tensor decides what the product does
    # LoRA's variants, such as DoRA, do more than add.
    if isinstance(module, nn.ModuleDict) or (name in _COMBINATIONS and not getattr(module, "lora_variant", None)):
        return [leaf for child in module.children() for leaf in _leaves(child)]
    is_idle = isinstance(module, nn.ParameterDict) or (
        name == "torch.nn.modules.dropout.Dropout" and not module.training
    )
    return [] if is_idle else [(name, module)]


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def _only_moves(hook: Any) -> bool:
    """For a hook of `accelerate`. One that also loads the weights of the submodules cannot be skipped."""
    name = f"{type(hook).__module__}.{type(hook).__name__}"
    if name == "accelerate.hooks.SequentialHook":
        return all(_only_moves(part) for part in hook.hooks)
    return name == "accelerate.hooks.AlignDevicesHook" and not (hook.offload and hook.place_submodules)


def _slot(module: nn.Module) -> str:
    """Under a `device_map`, `forward` moves the inputs and the weights, and then calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _forward(module: nn.Module, slot: str) -> Any:
    forward = vars(module).get(slot, type(module).forward)
    return forward.__func__ if isinstance(forward, MethodType) and forward.__self__ is module else forward
