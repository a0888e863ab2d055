"""The order of requests that share leading pages."""

import itertools

import torch
from torch import Tensor

from kvsieve.reference._cache import _MAX_ROW_KEYS

_WINDOW = 512
_DEPTHS = [eighths << shift for shift in range(8, 22) for eighths in range(8, 16)]


def find_prefix_groups(
    seq_lens: Tensor,
    block_table: Tensor,
    page_size: int = 64,
    *,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sorts each window by the pages that hold the last key of 2,048, 2,304, 2,560 and so on, and then by index."""
    table, most = block_table.cpu(), min(block_table.shape[1] * page_size, _MAX_ROW_KEYS)
    lengths = seq_lens.flatten().tolist()
    lines = list(range(len(lengths))) if table_rows is None else table_rows.tolist()
    lengths = [min(max(n, 0), most) if 0 <= line < len(table) else 0 for n, line in zip(lengths, lines, strict=True)]

    def sampled_pages(request: int) -> list[int]:
        columns = [(depth - 1) // page_size for depth in _DEPTHS if depth <= lengths[request]]
        return table[lines[request], columns].tolist() if columns else []

    def shared_keys(a: int, b: int) -> int:
        if (common := min(lengths[a], lengths[b])) == 0:
            return 0
        return min(int((table[lines[a]] == table[lines[b]]).cumprod(dim=0).sum()) * page_size, common)

    entries = []
    for first in range(0, len(lengths), _WINDOW):
        order = sorted(range(first, min(first + _WINDOW, len(lengths))), key=sampled_pages)
        entries += [(order[0], 0), *((b, shared_keys(a, b)) for a, b in itertools.pairwise(order))]
    groups = torch.tensor(entries, dtype=torch.int32, device=seq_lens.device).view(-1, 2)
    return groups if out is None else out.copy_(groups)
