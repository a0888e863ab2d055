"""Says which keys each row sees, in memory that is linear in the context.

A **column** is a token's place in its line of the batch and of the cache, padding included. An indexer's keys leave the
padding out. For them the model makes **counts**, [B, columns + 1]: how many tokens come before each column. Counts are
negative where a static cache is still unused. For packed sequences they have one dimension, and jump at each start.
"""

from typing import Any

import torch
from torch import Tensor

from kvsieve.integrations._versions import UnsupportedError


def check_padding(padding: object, lines: int) -> None:
    if not (isinstance(padding, Tensor) and padding.ndim == 2):
        raise UnsupportedError(f"attention_mask has {_described(padding)}, expected [batch, tokens] or None")
    if len(padding) != lines:
        raise ValueError(f"attention_mask has shape {list(padding.shape)}, expected [{lines}, tokens]")


def cached_width(layer: Any, x: Tensor, cache: Any) -> int:
    """The columns that a layer has once its cache has taken the rows x [B, S, ...]."""
    width: int = x.shape[1] if cache is None else cache.get_mask_sizes(x.shape[1], layer.layer_idx)[0]
    return width


def check_counts(counts: object, x: Tensor, width: int) -> None:
    """For rows x [B, S, ...] that see `width` columns. A layer that is called by itself may have got any mask."""
    if isinstance(counts, Tensor) and counts.dtype in (torch.int32, torch.int64):
        is_packed = counts.ndim == 1 and len(x) == 1 and len(counts) > x.shape[1]
        if is_packed or counts.shape == (len(x), width + 1):
            return
    raise UnsupportedError(
        f"a layer's attention_mask has {_described(counts)}, expected integers [{len(x)}, {width + 1}] from "
        "transformers.masking_utils.create_compression_mask"
    )


def _described(mask: object) -> str:
    return f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"type {type(mask).__name__}"


def seen_tokens(counts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """[B, rows] twice: the first token that each of the last rows sees, and the end. Padding sees none."""
    counts = torch.atleast_2d(counts)[:, -(rows + 1) :]
    steps = counts.diff(dim=1)
    ends = counts[:, 1:] * (steps != 0)
    return ((ends - 1) * (steps > 1)).cummax(dim=1).values, ends


def first_column(counts: Tensor, rows: int) -> int:
    """The column of the first of the last rows. It reads the counts on the host."""
    return counts.shape[-1] - 1 + int(counts.flatten()[0]) - rows


def token_columns(counts: Tensor, num_tokens: int) -> Tensor:
    """int32 [B, num_tokens]: the column of each token."""
    counts = torch.atleast_2d(counts).contiguous()
    tokens = torch.arange(num_tokens, device=counts.device).expand(len(counts), -1).contiguous()
    return (torch.searchsorted(counts, tokens, right=True) + (counts[:1, :1] - 1)).int()


def windows(size: int, x: Tensor, padding: Tensor | None, position_ids: Tensor | None, cache: Any) -> Tensor:
    """int32 [B, S, size]: the sliding window of each row of x, as places in the keys that the cache returns, or -1."""
    lines, rows = x.shape[:2]
    first_row = first_key = 0
    if cache is not None:
        layer_index = cache.is_sliding.index(True) if True in cache.is_sliding else 0
        first_row, first_key = cache.get_query_offset(layer_index), cache.get_mask_sizes(rows, layer_index)[1]
    own = torch.arange(rows, dtype=torch.int32, device=x.device) + first_row
    columns = own[:, None] + torch.arange(1 - size, 1, dtype=torch.int32, device=x.device)
    is_seen = (columns >= first_key).expand(lines, -1, -1)

    if padding is not None:
        # The columns past the mask's end are padding.
        present = torch.nn.functional.pad(padding.to(x.device, torch.bool), (0, 1))
        is_seen = is_seen & present[:, columns.clamp(0, padding.shape[1])]
    elif cache is None and position_ids is not None:
        # A position that does not follow the last one begins a packed sequence.
        jumps = position_ids.to(x.device).diff(dim=1, prepend=position_ids[:, :1].to(x.device)) != 1
        is_seen = is_seen & (columns >= (own * jumps).cummax(dim=1).values[:, :, None])
    return torch.where(is_seen, columns - first_key, -1)
