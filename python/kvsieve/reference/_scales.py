"""The scales of quantised values, which every cache's format defines in float32."""

import math

import torch
from torch import Tensor

LARGEST_E4M3 = 448.0
SMALLEST_AMAX = 1e-4
_UE8M0_NAN = 255


def scale_onto(largest_code: float, values: Tensor, power_of_two: bool, floor: float = SMALLEST_AMAX) -> Tensor:
    """Returns the scales [..., 1] of groups [..., n]."""
    amax = values.abs().amax(dim=-1, keepdim=True).clamp(min=floor)
    scale = amax / torch.full_like(amax, largest_code)  # CUDA divides by a Python number through its reciprocal
    if not power_of_two:
        return scale
    mantissa, _ = torch.frexp(scale)
    return torch.where((mantissa == 0.5) | scale.isinf(), scale, scale / mantissa)


def to_ue8m0(powers_of_two: Tensor) -> Tensor:
    return torch.where(powers_of_two.isfinite(), torch.frexp(powers_of_two)[1] + 126, _UE8M0_NAN).byte()


def from_ue8m0(scale_bytes: Tensor) -> Tensor:
    """Returns float64."""
    powers = [*(2.0 ** (byte - 127) for byte in range(_UE8M0_NAN)), math.nan]
    return scale_bytes.new_tensor(powers, dtype=torch.float64)[scale_bytes.int()]
