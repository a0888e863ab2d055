"""Says which keys each row sees, in memory that is linear in the context.

A **column** is a token's place in its line of the batch and of the cache, padding included.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsieve.integrations._versions import UnsupportedError


class Visible(NamedTuple):
    """For B lines of S new rows and T columns. Row s of line b sees the columns order[b, starts[b, s] : ends[b, s]]."""

    columns: Tensor  # [S]: each row's own
    present: Tensor  # bool [B, T]: false for padding
    order: Tensor  # [B, T]: the columns that are present, ascending, and then the others
    starts: Tensor  # [B, S]: 0, except in packed sequences, which have no padding
    ends: Tensor  # [B, S]


class Mask:
    """What the layers of one forward pass get in place of the dense mask."""

    def __init__(self, padding: object) -> None:
        if padding is not None and not (isinstance(padding, Tensor) and padding.ndim == 2):
            got = f"shape {list(padding.shape)}" if isinstance(padding, Tensor) else f"type {type(padding).__name__}"
            raise UnsupportedError(f"attention_mask has {got}, expected [batch, tokens] or None with kvsieve enabled")
        self._padding = padding
        self._visible: dict[torch.device, Visible] = {}

    def visible(self, x: Tensor, position_ids: Tensor | None, cache: Any, layer_index: int) -> Visible:
        """Worked out by the first layer on each device, before it adds its rows to the cache."""
        if x.device not in self._visible:
            self._visible[x.device] = self._work_out(x, position_ids, cache, layer_index)
        return self._visible[x.device]

    def _work_out(self, x: Tensor, position_ids: Tensor | None, cache: Any, layer_index: int) -> Visible:
        lines, rows = x.shape[:2]
        columns, width = torch.arange(rows, device=x.device), rows
        if cache is not None:
            columns = columns + cache.get_query_offset(layer_index)
            width = sum(cache.get_mask_sizes(rows, layer_index))

        if self._padding is None:
            present = x.new_ones(lines, width, dtype=torch.bool)
        elif len(self._padding) != lines:
            raise ValueError(f"attention_mask has shape {list(self._padding.shape)}, expected [{lines}, tokens]")
        else:
            # A static cache is wider than the mask.
            present = x.new_zeros(lines, width, dtype=torch.bool)
            present[:, : self._padding.shape[1]] = self._padding[:, :width]

        starts = columns.new_zeros(lines, rows)
        if self._padding is None and cache is None and position_ids is not None:
            # As in `transformers`, a position that does not follow the last one begins a packed sequence.
            starts[:, 1:] = (columns[1:] * (position_ids.diff(dim=1) != 1)).cummax(dim=1).values
        order = (~present).to(torch.uint8).argsort(dim=1, stable=True)
        return Visible(columns, present, order, starts, present.cumsum(dim=1)[:, columns])


def as_mask(attention_mask: object) -> Mask:
    return attention_mask if isinstance(attention_mask, Mask) else Mask(attention_mask)


def without_dense_mask(
    forward: Callable[..., Any],
    config: Any,
    input_ids: Tensor | None = None,
    attention_mask: object = None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """A decoder's `forward`. Given a dict of masks by layer type, it builds none and hands them to its layers."""
    return forward(input_ids, dict.fromkeys(config.layer_types, Mask(attention_mask)), *arguments, **keywords)


def keep_padding_mask(*, attention_mask: Tensor, **_: Any) -> Tensor:
    """Stands in for the call with which `generate` makes a dense mask for a static cache."""
    return attention_mask
