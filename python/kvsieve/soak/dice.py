"""The random choices of a recipe."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from kvsieve.bench.indexer.patterns import PATTERNS, Draw

_Option = TypeVar("_Option")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
POISON_BYTE = 0xF5  # a large negative number in every dtype, which no tolerance lets through
NAN_BYTE = 0xFF  # NaN as a value or a scale of every format
_INT32_MAX = 2**31 - 1


class Dice:
    """A case's variants share one graph, so they must have the same shapes, dtypes and options.

    `pick`, `maybe` and `size` choose those, and fall alike in every variant. All else differs between variants, and
    must not decide whether one of those three is called.
    """

    def __init__(self, seed: int, variant: int, device: torch.device, scale: int) -> None:
        self.device = device
        self.scale = scale  # what recipes multiply their largest sizes by
        self.values = random.Random(f"{seed}.{variant}")
        self._shapes = random.Random(seed)
        self._generator = torch.Generator(device).manual_seed(self.values.getrandbits(63))

    def pick(self, *options: _Option) -> _Option:
        return self._shapes.choice(options)

    def maybe(self, chance: float = 0.5) -> bool:
        return self._shapes.random() < chance

    def size(self, most: int) -> int:
        """From 1 to `most`, with both the large sizes and every order of magnitude likely."""
        most = max(most, 1)
        return round(most ** self._shapes.random()) if self.maybe(1 / 3) else self._shapes.randint(1, most)

    def lengths(self, count: int, most: int, *edges: int) -> list[int]:
        """Ragged lengths. Some are beside 0, `most` or an edge, and a few are far out of range."""
        draw = self.values

        def length() -> int:
            if (kind := draw.random()) < 0.05:
                return draw.choice((-_INT32_MAX, -5, most + 77, _INT32_MAX))
            return draw.choice((0, most, *edges)) + draw.randint(-1, 1) if kind < 0.35 else draw.randint(0, most)

        return [length() for _ in range(count)]

    def bounds(self, parts: int, total: int) -> list[int]:
        """An indptr. Parts may be empty, and at times the last rows belong to none."""
        end = total if self.values.random() < 0.8 else self.values.randint(0, total)
        return [0, *sorted(self.values.randint(0, end) for _ in range(parts - 1)), end]

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self._generator)

    def integers(self, end: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(end, shape, dtype=dtype, device=self.device, generator=self._generator)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, device=self.device, generator=self._generator)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def vectors(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Normal vectors to quantise. A few are all zeros, and a few have one huge value."""
        vectors, kind = self.normal(*shape), self.uniform(*shape[:-1])
        vectors[..., self.values.randrange(shape[-1])].masked_fill_(kind > 0.95, 3e4)
        return vectors.masked_fill((kind < 0.05)[..., None], 0.0).to(dtype)

    def scores(self, rows: int, width: int, k: int) -> Tensor:
        """float32 [rows, width]: normal, or in one of the patterns that are hard to select from."""
        normal, pattern = self.normal(rows, width), self.values.choice([None, None, *PATTERNS.values()])
        if pattern is None:
            return normal
        position = self.arange(width).float().expand(rows, width)
        return pattern(Draw(position, normal, self.uniform(rows, width), k)).contiguous()

    def outside(self, end: int, *shape: int) -> Tensor:
        """Indices that are not in 0 .. end - 1."""
        options = self.ints([-1, -1, -1, -2, -_INT32_MAX - 1, end, end + 1, _INT32_MAX])
        return options[self.integers(len(options), *shape)]

    def spoilt(self, indices: Tensor, end: int) -> Tensor:
        """The indices, of which none, a few or many are moved outside 0 .. end - 1."""
        is_spoilt = self.uniform(*indices.shape) < self.values.choice((0.0, 0.0, 0.02, 0.2))
        return torch.where(is_spoilt, self.outside(end, *indices.shape), indices)

    def padded(self, indices: Tensor, end: int) -> Tensor:
        """The same, but only to below 0, for indices of which one from `end` on would be an error."""
        spoilt = self.spoilt(indices, end)
        return spoilt.masked_fill(spoilt >= end, -1)

    def index(self, indices: Tensor | Sequence[int]) -> Tensor:
        """The indices as an argument: int32 or int64, and at times strided."""
        tensor = indices if isinstance(indices, Tensor) else self.ints(indices)
        tensor = tensor.to(self.pick(torch.int32, torch.int32, torch.int64))
        return torch.stack([tensor] * self.pick(1, 1, 1, 2), dim=-1)[..., 0]

    def output(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return torch.full((size,), POISON_BYTE, dtype=torch.uint8, device=self.device).view(dtype).view(shape)

    def optional_output(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor | None:
        return self.output(*shape, dtype=dtype) if self.maybe() else None
