"""Refuses what a replaced attention layer cannot give: gradients and attention weights."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from kvsieve.integrations._versions import UnsupportedError

_NO_GRADIENTS = (
    "kvsieve's attention has no gradients: for inference call model.eval() or use torch.no_grad(), "
    "and to train call kvsieve.integrations.transformers.disable(model)"
)


class _RefuseBackward(torch.autograd.Function):
    """Without it a backward pass would follow the residual stream around the layer, and give wrong gradients."""

    @staticmethod
    def forward(context: Any, output: Tensor, *sources: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError(_NO_GRADIENTS)


def for_inference(
    attention: Callable[..., tuple[Any, ...]], layer: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any
) -> tuple[Any, ...]:
    """Calls `attention` as the `forward` of `layer`."""
    if keywords.get("output_attentions", layer.config.output_attentions):
        raise UnsupportedError("output_attentions is set, but kvsieve's attention forms no attention weights")
    tracked = (hidden_states, *layer.parameters()) if torch.is_grad_enabled() else ()
    sources = [tensor for tensor in tracked if tensor.requires_grad]
    if sources and layer.training:
        raise UnsupportedError(_NO_GRADIENTS)
    with torch.no_grad():
        output, *others = attention(layer, hidden_states, *arguments, **keywords)
    if sources:
        output = _RefuseBackward.apply(output, *sources)  # type: ignore[no-untyped-call]
    return (output, *others)
