"""FP4's codes, two to a byte with the even one in the low nibble."""

import torch
from torch import Tensor

LARGEST_E2M1 = 6.0
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, LARGEST_E2M1)


def to_e2m1(groups: Tensor, scales: Tensor) -> Tensor:
    """Returns uint8 [N, values / 2] from groups [N, G, n] and scales [N, G, 1]. Only a finite scale gets codes."""
    sizes = torch.tensor(_SIZES, device=groups.device)
    midpoints, scaled = (sizes[:-1] + sizes[1:]) / 2, (groups / scales).abs().contiguous()
    # The two differ only for a tie, which goes to the even code.
    down, up = torch.bucketize(scaled, midpoints), torch.bucketize(scaled, midpoints, right=True)
    codes = ((torch.where(down % 2 == 0, down, up) + 8 * groups.signbit()) * scales.isfinite()).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()


def from_e2m1(pairs: Tensor) -> Tensor:
    """Returns float64 [..., 2 n] from uint8 [..., n]."""
    numbers = pairs.new_tensor([*_SIZES, *(-size for size in _SIZES)], dtype=torch.float64)
    return numbers[torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(-2).int()]
