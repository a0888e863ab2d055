"""Bounds the memory of a long prefill, whose queries are hundreds of times as large as its keys."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from kvsieve.integrations.transformers._forwards import acts_by_row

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


def projected_rows(
    x: Tensor, project: Callable[[Tensor], Tensor], modules: Sequence[nn.Module]
) -> Callable[[slice], Tensor]:
    """Gives project(x)[:, rows] for any rows. If the `modules` that it calls may mix or count rows, they get all."""
    if _is_cut(x) and all(acts_by_row(module) for module in modules):
        return lambda rows: project(x[:, rows].contiguous())
    whole = project(x)
    return lambda rows: whole[:, rows]


def projected_chunks(
    x: Tensor, compute: Callable[[slice], Tensor], project: Callable[[Tensor], Tensor], modules: Sequence[nn.Module]
) -> Tensor:
    """project(in_chunks(x, compute)), with `modules` as in `projected_rows`."""
    if _is_cut(x) and all(acts_by_row(module) for module in modules):
        return in_chunks(x, lambda rows: project(compute(rows)))
    return project(in_chunks(x, compute))


def _is_cut(x: Tensor) -> bool:
    return x.shape[1] > max(CHUNK_ROWS // len(x), 1)


def line_offsets(lines: int, width: int, device: torch.device) -> Tensor:
    """int32 [B, 1]: where each line begins once [B, width] is flattened."""
    return torch.arange(lines, dtype=torch.int32, device=device)[:, None] * width
