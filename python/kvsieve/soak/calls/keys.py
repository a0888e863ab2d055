"""The indexer's quantised queries and keys, as bytes and in caches."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve import reference
from kvsieve.bench.harness.case import HEAD_DIM
from kvsieve.reference._cache import _from_fp4, _Pages, _to_fp4, _to_fp8

from ..dice import NAN_BYTE, Dice

_NEGATIVE_ZERO = 0x80  # which is NaN in e4m3fnuz


class Vectors(NamedTuple):
    values: Tensor  # uint8 [..., 128], or for FP4 [..., 64]
    scales: Tensor  # uint8 [..., 4]

    def only(self, is_seen: Tensor) -> "Vectors":
        """With NaN in every byte of the other vectors."""
        return Vectors(*(part.masked_fill(~is_seen[:, None], NAN_BYTE) for part in self))

    def widened(self) -> Tensor:
        if self.values.shape[-1] < HEAD_DIM:
            return _from_fp4(*self)
        return self.values.view(torch.float8_e4m3fn).double() * self.scales.view(torch.float32).double()


class CacheKind(NamedTuple):
    format: str
    page_size: int
    layout: str

    def new_cache(self, num_slots: int, byte: int, device: torch.device) -> Tensor:
        pages = num_slots // self.page_size
        return reference.new_cache(pages, self.page_size, format=self.format, device=device).fill_(byte)

    def read(self, cache: Tensor) -> Vectors:
        return Vectors(*_Pages(cache, self.layout).read(self._every_slot(cache)))

    def write(self, cache: Tensor, keys: Vectors) -> Tensor:
        _Pages(cache, self.layout).write(self._every_slot(cache), *keys)
        return cache

    def _every_slot(self, cache: Tensor) -> Tensor:
        return torch.arange(len(cache) * self.page_size, device=cache.device)


def draw_cache_kind(dice: Dice) -> CacheKind:
    format, page_size = dice.pick("fp8", "fp8", "fp4"), dice.pick(1, 2, 4, 8, 16, 32, 64, 64, 64, 64, 128, 256)
    is_preshuffled = format == "fp8" and page_size >= 16 and dice.maybe(0.2)
    return CacheKind(format, page_size, "preshuffled" if is_preshuffled else "plain")


def quantised(vectors: Tensor, format: str) -> Vectors:
    """Of float32 [n, 128]. FP8 values are also valid as e4m3fnuz."""
    if format == "fp4":
        return Vectors(*_to_fp4(vectors))
    values, scales = _to_fp8(vectors, power_of_two_scales=False)
    return Vectors(values.masked_fill(values == _NEGATIVE_ZERO, 0), scales)
