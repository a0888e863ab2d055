"""What stands for a peer's schedule. kvsieve divides the work on the device, and reads none."""

import torch
from torch import Tensor


def unused_schedule(like: Tensor, *shape: int) -> Tensor:
    """int32 of the peer's shape, so that callers can keep and copy it.

    It is not contiguous, so the peer's own kernels refuse it and do not follow whatever its memory holds.
    """
    return like.new_empty(*shape, 2, dtype=torch.int32)[..., 0]
