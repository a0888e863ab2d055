"""The declarations of the calls of hierarchical caches."""

import torch
from torch import Tensor

from kvsieve._core.arguments import exceeds
from kvsieve._core.library import LIBRARY, MAX_ROWS
from kvsieve._core.ops import declare
from kvsieve._core.registry import op

_STATE_LABELS = {"held": "state.held", "order": "state.order"}


def _new_picks(positions: Tensor) -> Tensor:
    shape = positions.shape
    return positions.new_empty((shape[0], shape[-1]) if len(shape) > 1 else (0, 0), dtype=torch.int32)


def _new_slots(slots: Tensor) -> Tensor:
    return slots.new_empty(0 if exceeds(slots.numel(), MAX_ROWS) else slots.shape, dtype=torch.int32)


swap_in = declare(
    "swap_in",
    "Tensor(a!) cache, Tensor host_cache, Tensor positions, Tensor seq_lens, Tensor host_table, Tensor buffer_slots, "
    "Tensor? table_rows, Tensor? num_rows, SymInt? page_size, Tensor(b!) held, Tensor(c!) order, Tensor(d!) out, "
    "Tensor(e!) out_sources",
    results={"out": _new_picks, "out_sources": _new_picks},
    labels=_STATE_LABELS,
)
reset_swap_state = declare(
    "reset_swap_state", "Tensor(a!) held, Tensor(b!) order, Tensor? table_rows, SymInt resident", labels=_STATE_LABELS
)
copy_mla_tokens = declare("copy_mla_tokens", "Tensor slots, Tensor source_slots, Tensor(a!) cache, Tensor source")
remap_slots = declare("remap_slots", "Tensor slots, Tensor mapping, Tensor(a!) out", results={"out": _new_slots})


def _empty_state(
    num_lines: int, buffer_size: int, num_layers: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    shape = (num_lines, buffer_size) if num_layers is None else (num_layers, num_lines, buffer_size)
    return torch.empty(shape, dtype=torch.int32, device=device), torch.empty(shape, dtype=torch.int16, device=device)


def _new_state(num_lines: int, buffer_size: int, num_layers: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
    LIBRARY.check_swap_state_size(num_lines, buffer_size, num_layers)
    state = _empty_state(num_lines, buffer_size, num_layers, device)
    reset_swap_state(*state, None, 0)
    return state


new_swap_state = op(
    "new_swap_state",
    "(SymInt num_lines, SymInt buffer_size, SymInt? num_layers, Device device) -> (Tensor, Tensor)",
    _new_state,
    _empty_state,
)
