"""kvsieve has no gradients. A result that would need one gets a history whose backward pass raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kvsieve._core.registry import LIBRARY_OF_OPS, op


def forbid_gradients(call: str, tensors: Sequence[object], results: Sequence[Tensor | None]) -> None:
    """Makes the floating-point `results` depend on those of a call's `tensors` that require a gradient."""
    given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    floats = [result for result in results if result is not None and result.is_floating_point()]
    if floats and forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in given):
        raise NotImplementedError(f"{call} has no forward-mode derivative: kvsieve is for inference only")
    sources = [tensor for tensor in given if tensor.requires_grad]
    if sources and torch.is_grad_enabled():
        for result in floats:
            # A copy into none of its elements gives it the history, and launches nothing.
            nothing = result[None][:0]
            nothing.copy_(_without_backward(sources, nothing.detach(), call))


def _empty(sources: list[Tensor], like: Tensor, call: str) -> Tensor:
    return torch.empty_like(like)


def _refuse(gradient: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device, call: str) -> Tensor:
    raise NotImplementedError(
        f"{call} has no backward pass: kvsieve is for inference only. Detach its inputs to treat them as constants."
    )


def _remember(ctx: Any, inputs: tuple[list[Tensor], Tensor, str], output: Tensor) -> None:
    sources, _, ctx.call = inputs
    ctx.sources = [(source.shape, source.dtype, source.device) for source in sources]


def _backward(ctx: Any, gradient: Tensor) -> tuple[list[Tensor], None, None]:
    """It raises inside an op, since `torch.compile` traces it even for a backward pass that never runs."""
    return [_refuse_backward(gradient, *source, ctx.call) for source in ctx.sources], None, None


_without_backward = op("without_backward", "(Tensor[] sources, Tensor like, str call) -> Tensor", _empty, _empty)
_refuse_backward = op(
    "refuse_backward",
    "(Tensor gradient, SymInt[] shape, ScalarType dtype, Device device, str call) -> Tensor",
    _refuse,
    lambda gradient, shape, dtype, device, call: torch.empty(shape, dtype=dtype, device=device),
)
torch.library.register_autograd("kvsieve::without_backward", _backward, setup_context=_remember, lib=LIBRARY_OF_OPS)
