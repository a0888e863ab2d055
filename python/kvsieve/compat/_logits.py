"""The score matrix that the peers' scoring calls allocate and return."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvsieve._core.arguments import as_int

_ROW_ALIGNMENT_BYTES = 1024  # as in DeepGEMM; the top-k kernels that come next load whole vectors


def as_size(call: str, name: str, value: int) -> int:
    size = as_int(call, name, value)
    if size < 0:
        raise ValueError(f"{call}: {name} is {size}, expected 0 or more")
    return size


def check_dtype(call: str, name: str, dtype: torch.dtype, accepted: tuple[torch.dtype, ...]) -> None:
    if dtype not in accepted:
        raise TypeError(f"{call}: {name} is {dtype!r}, expected {' or '.join(map(str, accepted))}")


def new_logits(fill: Callable[..., Tensor], q: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns [rows of q, width] with aligned rows: the float32 scores that `fill(out=...)` writes, as `dtype`."""

    def empty(dtype: torch.dtype) -> Tensor:
        padding = -width % (_ROW_ALIGNMENT_BYTES // dtype.itemsize)
        return q.new_empty(q.shape[0], width + padding, dtype=dtype)[:, :width]

    scores = fill(out=empty(torch.float32))
    return scores if dtype == torch.float32 else empty(dtype).copy_(scores)
