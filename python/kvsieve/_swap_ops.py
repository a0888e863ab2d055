"""The compiled calls of hierarchical caches, each as a plain function and as the op `torch.ops.kvsieve.<name>`."""

import torch
from torch import Tensor, get_num_threads

from kvsieve._library import LIBRARY
from kvsieve._ops import op

_swap_in = LIBRARY.swap_in
_reset_swap_state = LIBRARY.reset_swap_state
_copy_mla_tokens = LIBRARY.copy_mla_tokens
_remap_slots = LIBRARY.remap_slots


@op(
    "(Tensor(a!) cache, Tensor host_cache, Tensor positions, Tensor seq_lens, Tensor host_table, Tensor buffer_slots, "
    "Tensor? table_rows, Tensor? num_rows, SymInt? page_size, Tensor(b!) held, Tensor(c!) order, Tensor(d!) out, "
    "Tensor(e!) out_sources) -> ()"
)
def swap_in(*arguments: Tensor | int | None) -> None:
    _swap_in(*arguments, get_num_threads())


@op("(Tensor(a!) held, Tensor(b!) order, Tensor? table_rows, SymInt resident) -> ()")
def reset_swap_state(*arguments: Tensor | int | None) -> None:
    _reset_swap_state(*arguments, get_num_threads())


@op("(Tensor slots, Tensor source_slots, Tensor(a!) cache, Tensor source) -> ()")
def copy_mla_tokens(*arguments: Tensor) -> None:
    _copy_mla_tokens(*arguments, get_num_threads())


@op("(Tensor slots, Tensor mapping, Tensor(a!) out) -> ()")
def remap_slots(*arguments: Tensor) -> None:
    _remap_slots(*arguments, get_num_threads())


def _empty_state(
    num_lines: int, buffer_size: int, num_layers: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    shape = (num_lines, buffer_size) if num_layers is None else (num_layers, num_lines, buffer_size)
    return torch.empty(shape, dtype=torch.int32, device=device), torch.empty(shape, dtype=torch.int16, device=device)


@op("(SymInt num_lines, SymInt buffer_size, SymInt? num_layers, Device device) -> (Tensor, Tensor)", fake=_empty_state)
def new_swap_state(
    num_lines: int, buffer_size: int, num_layers: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    LIBRARY.check_swap_state_size(num_lines, buffer_size, num_layers)
    state = _empty_state(num_lines, buffer_size, num_layers, device)
    reset_swap_state(*state, None, 0)
    return state
