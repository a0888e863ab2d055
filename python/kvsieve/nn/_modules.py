"""The holders of a layer's parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.prepare import COMPRESSION_RATIO, HEAD_DIM
from kvsieve._core.arguments import DeviceLike

TOKEN_VALUES = 4 * HEAD_DIM  # two halves of values, then two of gates


class Float32Module(nn.Module):
    """A module whose own parameters stay in float32 when a model is cast, since the kernels read them as such."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def without_cast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(without_cast, recurse=False)  # type: ignore[no-untyped-call]


class KeyNorm(Float32Module):
    def __init__(self, eps: float, has_bias: bool, device: DeviceLike) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(HEAD_DIM, dtype=torch.float32, device=device))
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None

    def argument(self) -> kvsieve.Norm:
        return kvsieve.Norm(self.weight, self.bias, self.eps)


class KeyCompressor(Float32Module):
    def __init__(self, hidden_size: int, eps: float, device: DeviceLike, dtype: torch.dtype) -> None:
        super().__init__()
        self.wkv_gate = nn.Linear(hidden_size, TOKEN_VALUES, bias=False, device=device, dtype=dtype)
        self.ape = nn.Parameter(torch.zeros(COMPRESSION_RATIO, TOKEN_VALUES // 2, dtype=torch.float32, device=device))
        self.norm = KeyNorm(eps, has_bias=False, device=device)
