"""The holders of a layer's parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.prepare import HEAD_DIM
from kvsieve._core.arguments import DeviceLike


class Float32Module(nn.Module):
    """A module whose own parameters stay in float32 when a model is cast, since the kernels read them as such."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def without_cast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(without_cast, recurse=False)  # type: ignore[no-untyped-call]


class HeadNorm(Float32Module):
    def __init__(
        self, eps: float, device: DeviceLike, *, has_bias: bool = False, unit_offset: bool = False, dim: int = HEAD_DIM
    ) -> None:
        super().__init__()
        self.eps, self.unit_offset = eps, unit_offset
        self.weight = nn.Parameter(torch.full((dim,), float(not unit_offset), dtype=torch.float32, device=device))
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None

    def argument(self) -> kvsieve.Norm:
        return kvsieve.Norm(self.weight, self.bias, self.eps, self.unit_offset)


class KeyCompressor(Float32Module):
    """Projects a token to `width` values and as many gates."""

    def __init__(self, hidden_size: int, width: int, ratio: int, norm: HeadNorm, dtype: torch.dtype) -> None:
        super().__init__()
        self.wkv_gate = nn.Linear(hidden_size, 2 * width, bias=False, device=norm.weight.device, dtype=dtype)
        self.ape = nn.Parameter(norm.weight.new_zeros(ratio, width))
        self.norm = norm


class PositionScaling(Float32Module):
    """Multiplies head h of the query at position p by scale[h] * ln(p + 1) + bias[h]."""

    def __init__(self, num_heads: int, device: DeviceLike) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(num_heads, dtype=torch.float32, device=device))
        self.bias = nn.Parameter(torch.ones_like(self.scale))

    def forward(self, q: Tensor, positions: Tensor) -> Tensor:
        factors = torch.addcmul(self.bias, self.scale, positions.reshape(-1, 1).clamp(min=0).float().log1p())
        return q * factors.to(q.dtype)[:, :, None]
