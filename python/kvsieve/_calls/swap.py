"""The calls of hierarchical caches: all tokens in host memory, and a small buffer a request on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve._core.arguments import DeviceLike, as_device, as_int, exceeds
from kvsieve._core.declare import Derived, declare
from kvsieve._core.library import LIBRARY, MAX_ROWS
from kvsieve._core.registry import op


class SwapState(NamedTuple):
    """What the requests' buffers hold. Both tensors may have a first dimension of layers.

    Attributes:
        held: int32 [lines, at least buffer_size], the position that each entry holds, or -1.
        order: int16 [lines, buffer_size], the entries, least recently used first.
    """

    held: Tensor
    order: Tensor

    def layer(self, index: int) -> "SwapState":
        """One layer's views, for `swap_in`."""
        return SwapState(self.held[index], self.order[index])


def _as_state(call: str, state: object) -> tuple[Tensor, Tensor]:
    if not isinstance(state, tuple) or len(state) != 2:
        raise TypeError(f"{call}: state has type {type(state).__name__}, expected a SwapState or a pair (held, order)")
    return state[0], state[1]


_STATE: Derived = {SwapState._fields: _as_state}
_LABELS = {field: f"state.{field}" for field in SwapState._fields}


def _empty_state(
    num_lines: int, buffer_size: int, num_layers: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    shape = (num_lines, buffer_size) if num_layers is None else (num_layers, num_lines, buffer_size)
    return torch.empty(shape, dtype=torch.int32, device=device), torch.empty(shape, dtype=torch.int16, device=device)


def _new_state(num_lines: int, buffer_size: int, num_layers: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
    LIBRARY.check_swap_state_size(num_lines, buffer_size, num_layers)
    state = _empty_state(num_lines, buffer_size, num_layers, device)
    reset_swap_state(state)
    return state


_new_state_op = op(
    "new_swap_state",
    "(SymInt num_lines, SymInt buffer_size, SymInt? num_layers, Device device) -> (Tensor, Tensor)",
    _new_state,
    _empty_state,
)


def new_swap_state(
    num_lines: int, buffer_size: int, *, num_layers: int | None = None, device: DeviceLike = None
) -> SwapState:
    """Returns the state of `num_lines` empty buffers, one for each request that can run at once.

    Args:
        buffer_size: the entries of a buffer, from k to 16,384.
        num_layers: adds a first dimension, so that one `reset_swap_state` serves all layers.
    """
    call = "new_swap_state"
    held, order = _new_state_op(
        as_int(call, "num_lines", num_lines),
        as_int(call, "buffer_size", buffer_size),
        None if num_layers is None else as_int(call, "num_layers", num_layers),
        as_device(call, device),
    )
    return SwapState(held, order)


@declare(_STATE, labels=_LABELS)
def reset_swap_state(state: tuple[Tensor, Tensor], table_rows: Tensor | None = None, *, resident: int = 0) -> None:
    """Readies lines for new requests, in every layer that `state` has.

    Args:
        table_rows: int32 or int64 [n], the lines; -1 is skipped. By default all of them.
        resident: says that the first so many entries already hold the positions of the same numbers, as they do when
            prefill wrote there. The other entries become empty.
    """


def _new_picks(positions: Tensor) -> Tensor:
    shape = positions.shape
    return positions.new_empty((shape[0], shape[-1]) if len(shape) > 1 else (0, 0), dtype=torch.int32)


@declare(_STATE, results={"out": _new_picks, "out_sources": _new_picks}, returns=lambda out: out, labels=_LABELS)
def swap_in(
    cache: Tensor,
    host_cache: Tensor,
    positions: Tensor,
    seq_lens: Tensor,
    host_table: Tensor,
    buffer_slots: Tensor,
    state: tuple[Tensor, Tensor],
    *,
    table_rows: Tensor | None = None,
    num_rows: Tensor | None = None,
    page_size: int | None = None,
    format: str | None = None,
    out: Tensor | None = None,
    out_sources: Tensor | None = None,
) -> Tensor:
    """Brings each row's picks into its request's buffer, and returns their slots for `sparse_mla_attention`.

    It keeps the hits, evicts the least recently used entries and copies the misses in. The newest token is never
    copied: the caller has stored it in entry min(seq_len - 1, buffer_size). A request has one row.

    Args:
        cache: [pages, page_size, n] or [pages, page_size, 1, n], in 16 bits or packed as `new_mla_cache` makes it.
        host_cache: the same kind of tokens, with its own pages and page size. Pinned, if `cache` is on CUDA.
        positions: int32 or int64 [T, k], such as `index_topk`'s `out_positions`. Any order, repeats and -1 are fine.
        seq_lens: int32 or int64 [T], the newest token included. A row of length 0 is padding.
        host_table: int32 or int64 [lines, P], each request's pages in `host_cache`.
        buffer_slots: int32 [lines, at least buffer_size + 1], each entry's slot in `cache`.
        state: one layer's, from `new_swap_state`. The call updates it.
        table_rows: [T]; row t uses line table_rows[t], and is padding if that is -1. By default it uses line t.
        num_rows: [1]; the rows from this one on are padding.
        page_size: the tokens in a page of `host_table`, by default those in a page of `host_cache`. With 1 the table
            lists slots.
        format: of both caches, as in `store_mla_tokens`.
        out: int32 [T, k], to receive the result.
        out_sources: int32 [T, k], to receive the slot in `host_cache` that each pick was copied from, or -1.

    Returns:
        int32 [T, k] slots in `cache` that line up with `positions`, and -1 where there is no pick.
    """


@declare()
def copy_mla_tokens(
    cache: Tensor, source: Tensor, slots: Tensor, source_slots: Tensor, *, format: str | None = None
) -> None:
    """Copies the token in each of `source_slots` to its counterpart in `slots`. A pair with a -1 is skipped.

    It backs tokens up to the host, and repeats the copies of a `swap_in` for another cache with the same picks.

    Args:
        cache, source: caches of one kind of token, as for `swap_in`. Each is on the slots' device or in pinned memory.
        slots, source_slots: int32 or int64 [n] or [T, k], on the device that does the copy. No slot is written twice,
            or both read and written.
        format: of both caches, as in `store_mla_tokens`.
    """


def _new_slots(slots: Tensor) -> Tensor:
    return slots.new_empty(0 if exceeds(slots.numel(), MAX_ROWS) else slots.shape, dtype=torch.int32)


@declare(results={"out": _new_slots})
def remap_slots(slots: Tensor, mapping: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns mapping[slots] as int32, and keeps -1.

    Args:
        slots: int32 or int64 [n], [T, k] or [T, 1, k], logical slots such as `index_topk` returns.
        mapping: int32 or int64 [m], each logical slot's slot on the device, or -1.
        out: int32 in the shape of `slots`, to receive the result. It may be `slots` itself.
    """
