"""Bounds the memory of a long prefill, whose queries are hundreds of times as large as its keys."""

from collections.abc import Callable

import torch
from torch import Tensor

CHUNK_ROWS = 2048  # of all lines together; their absorbed queries take 256 MiB at 128 heads


def in_chunks(x: Tensor, compute: Callable[[slice], Tensor]) -> Tensor:
    """Joins compute(rows) [B, rows, ...] over the rows of x [B, S, ...]."""
    lines, rows = x.shape[:2]
    step = max(CHUNK_ROWS // lines, 1)
    first = compute(slice(0, min(step, rows)))
    if rows <= step:
        return first
    joined = first.new_empty(lines, rows, *first.shape[2:])
    joined[:, :step] = first
    for start in range(step, rows, step):
        chunk = slice(start, min(start + step, rows))
        joined[:, chunk] = compute(chunk)
    return joined


def line_offsets(lines: int, width: int, device: torch.device) -> Tensor:
    """int32 [B, 1]: where each line begins once [B, width] is flattened."""
    return torch.arange(lines, dtype=torch.int32, device=device)[:, None] * width
