"""The indexer's cache: its formats, and the way from a request to its pages."""

import math

import torch
from torch import Tensor

from kvsieve.reference._e2m1 import LARGEST_E2M1, from_e2m1, to_e2m1
from kvsieve.reference._scales import LARGEST_E4M3, SMALLEST_AMAX, from_ue8m0, scale_onto, to_ue8m0

_HEAD_DIM = 128
_SCALE_BYTES = 4
_VALUE_BYTES = {"fp8": _HEAD_DIM, "fp4": _HEAD_DIM // 2}
_MAX_ROW_KEYS = 1 << 24


def new_cache(
    num_pages: int, page_size: int = 64, *, format: str = "fp8", device: torch.device | str | int | None = None
) -> Tensor:
    """Returns a zeroed uint8 cache [num_pages, page_size, 1, 132 or 68]."""
    if format not in _VALUE_BYTES:
        raise ValueError(f"new_cache: format is {format!r}, expected 'fp8' or 'fp4'")
    return torch.zeros(num_pages, page_size, 1, _VALUE_BYTES[format] + _SCALE_BYTES, dtype=torch.uint8, device=device)


def store_keys(
    cache: Tensor, keys: Tensor, slots: Tensor, *, power_of_two_scales: bool = False, layout: str = "plain"
) -> None:
    """Quantises keys [N, 128] into slots [N] of the cache, and skips slots outside it.

    The format defines this arithmetic in float32, so the bytes are the same on every device.
    """
    pages = _Pages(cache, layout)
    slots = slots.flatten().long()
    inside = (slots >= 0) & (slots < pages.count * pages.size)
    keys = keys[inside].float()
    pages.write(slots[inside], *(_to_fp4(keys) if pages.is_fp4 else _to_fp8(keys, power_of_two_scales)))


def gather_keys(
    cache: Tensor,
    block_table: Tensor,
    key_indptr: Tensor,
    num_keys: int | None = None,
    *,
    table_rows: Tensor | None = None,
    layout: str = "plain",
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns flat (keys, scales). A flat key with no key of the cache to copy has zeros, and a scale of all ones."""
    pages = _Pages(cache, layout)
    count = (num_keys or 0) if out is None else len(out[0])
    values = torch.zeros(count, pages.value_bytes, dtype=torch.uint8, device=cache.device)
    scales = torch.full((count, _SCALE_BYTES), 0xFF, dtype=torch.uint8, device=cache.device)

    requests, lines = _owners(count, key_indptr, table_rows, block_table)
    positions = torch.arange(count, device=cache.device) - key_indptr.long()[requests]
    (held,) = ((lines >= 0) & (positions < _capacity(pages, block_table))).nonzero(as_tuple=True)
    slots = pages.slots(block_table, lines[held], positions[held])
    values[held[slots >= 0]], scales[held[slots >= 0]] = pages.read(slots[slots >= 0])

    dtypes = (torch.int8, torch.int32) if pages.is_fp4 else (torch.float8_e4m3fn, torch.float32)
    if out is None:
        return values.view(dtypes[0]), scales.view(dtypes[1])[:, 0]
    out[0].view(torch.uint8).copy_(values)
    out[1].view(torch.int32).copy_(scales.view(torch.int32).view(out[1].shape))
    return out


def _to_fp8(keys: Tensor, power_of_two_scales: bool) -> tuple[Tensor, Tensor]:
    """Returns the bytes of the values [N, 128] and of the scales [N, 4]."""
    scale = scale_onto(LARGEST_E4M3, keys, power_of_two_scales)
    return (keys / scale).to(torch.float8_e4m3fn).view(torch.uint8), scale.view(torch.uint8)


def _to_fp4(keys: Tensor, smallest_amax: float = SMALLEST_AMAX) -> tuple[Tensor, Tensor]:
    """Returns the bytes of the values [N, 64] and of the scales [N, 4]. A group that is not finite is NaN and zeros."""
    groups = keys.unflatten(1, (_SCALE_BYTES, -1))
    scale = scale_onto(LARGEST_E2M1, groups, power_of_two=True, floor=smallest_amax)
    return to_e2m1(groups, scale), to_ue8m0(scale[:, :, 0])


def _from_fp4(values: Tensor, scales: Tensor) -> Tensor:
    """Returns float64 [..., 128] from the bytes of the values [..., 64] and of the scales [..., 4]."""
    return from_e2m1(values) * from_ue8m0(scales).repeat_interleave(_HEAD_DIM // _SCALE_BYTES, dim=-1)


def _scale_bytes(scales: Tensor) -> Tensor:
    """Returns uint8 [..., 4] from float32 or int32 [...]."""
    return torch.stack([scales.view(torch.int32) >> shift & 0xFF for shift in (0, 8, 16, 24)], dim=-1).byte()


class _Pages:
    """Reads and writes a cache's keys by slot, as the bytes of their values and of their scales."""

    def __init__(self, cache: Tensor, layout: str) -> None:
        page_bytes = math.prod(cache.shape[1:])
        format = next(name for name, size in _VALUE_BYTES.items() if page_bytes % (size + _SCALE_BYTES) == 0)
        self.is_fp4, self.value_bytes = format == "fp4", _VALUE_BYTES[format]
        self.count, self.size = len(cache), page_bytes // (self.value_bytes + _SCALE_BYTES)
        pages = cache.view(torch.uint8).view(self.count, page_bytes)
        values, scales = pages.split([self.size * self.value_bytes, self.size * _SCALE_BYTES], dim=1)
        self.scales = scales.unflatten(1, (self.size, _SCALE_BYTES))
        # [page, block of keys, key in the block, run of 16 bytes, byte]. A preshuffled block interleaves its 16 keys.
        self.block = {"plain": 1, "preshuffled": 16}[layout]
        self.values = values.unflatten(1, (self.size // self.block, -1, self.block, 16)).transpose(2, 3)

    def slots(self, table: Tensor, lines: Tensor, positions: Tensor) -> Tensor:
        """The slots of positions that the table holds, or -1 on a page outside the cache."""
        pages = table[lines, positions // self.size].long()
        return torch.where((pages >= 0) & (pages < self.count), pages * self.size + positions % self.size, -1)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        page, key = slots // self.size, slots % self.size
        return self.values[page, key // self.block, key % self.block].flatten(-2), self.scales[page, key]

    def write(self, slots: Tensor, values: Tensor, scales: Tensor) -> None:
        page, key = slots // self.size, slots % self.size
        self.values[page, key // self.block, key % self.block] = values.unflatten(1, (-1, 16))
        self.scales[page, key] = scales


def _owners(count: int, indptr: Tensor | None, table_rows: Tensor | None, table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the request of each of `count` rows, and its line of the table; -1 where there is none."""
    requests = torch.arange(count, device=table.device)
    if indptr is not None:
        requests = torch.searchsorted(indptr.long().contiguous(), requests, right=True) - 1
        requests = requests.masked_fill(requests >= len(indptr) - 1, -1)
    lines = requests.clone()
    if table_rows is not None:
        lines[requests >= 0] = table_rows.long()[requests[requests >= 0]]
    return requests, lines.masked_fill((lines < 0) | (lines >= len(table)), -1)


def _capacity(pages: _Pages, table: Tensor) -> int:
    return min(table.shape[1] * pages.size, _MAX_ROW_KEYS) if pages.count > 0 else 0
