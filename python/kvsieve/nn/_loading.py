"""Turns a checkpoint's tensors into a layer's parameters."""

from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

import torch
from torch import Tensor

_SCALE_SUFFIXES = (".weight_scale_inv", ".scale")
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)

# For a parameter, the parts whose rows it joins, each by all the names that it may have.
Sources = Mapping[str, tuple[tuple[str, ...], ...]]


class Loader(NamedTuple):
    owner: str
    parameters: Mapping[str, Tensor]
    sources: Sources
    block_size: tuple[int, int]  # of the weights that share a scale

    def translate(self, tensors: MutableMapping[str, Tensor], prefix: str, *, require_all: bool) -> None:
        """Gives the tensors under `prefix` the parameters' names and dtypes. Those that it does not know stay."""
        for name, parameter in self.parameters.items():
            parts = ((name,),) if prefix + name in tensors else self.sources.get(name, ((name,),))
            found = [next((prefix + alias for alias in part if prefix + alias in tensors), None) for part in parts]
            if not any(found) and not require_all:
                continue
            if None in found:
                names = " or ".join(prefix + alias for alias in parts[found.index(None)])
                raise ValueError(f"{self.owner}: the parameter {names} is missing")
            shape = [len(parameter) // len(parts), *parameter.shape[1:]]
            pieces = [self._take(tensors, key, shape).to(parameter.dtype) for key in found if key is not None]
            tensors[prefix + name] = torch.cat(pieces)

    def _take(self, tensors: MutableMapping[str, Tensor], key: str, shape: list[int]) -> Tensor:
        values = self._pop(tensors, key, shape)
        if not values.is_floating_point():
            raise TypeError(f"{self.owner}: {key} has dtype {values.dtype}, expected a floating-point dtype")
        scale_keys = [key.removesuffix(".weight") + suffix for suffix in _SCALE_SUFFIXES]
        scale_key = next((name for name in scale_keys if name in tensors), None)
        if values.dtype not in _FLOAT8 or len(shape) != 2:
            if scale_key is not None:
                raise TypeError(
                    f"{self.owner}: {key} has dtype {values.dtype}, expected FP8 weights beside {scale_key}"
                )
            return values
        if scale_key is None:
            raise ValueError(
                f"{self.owner}: the parameter {' or '.join(scale_keys)} is missing, which FP8 weights need"
            )

        blocks = [-(-size // block) for size, block in zip(shape, self.block_size, strict=True)]
        scales = self._pop(tensors, scale_key, blocks)
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        for dim, block in enumerate(self.block_size):
            scales = scales.repeat_interleave(block, dim).narrow(dim, 0, shape[dim])
        return values.float() * scales.to(values.device)

    def _pop(self, tensors: MutableMapping[str, Tensor], key: str, shape: list[int]) -> Tensor:
        tensor = tensors.pop(key)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.owner}: {key} has type {type(tensor).__name__}, expected a torch.Tensor")
        if list(tensor.shape) != shape:
            raise ValueError(f"{self.owner}: {key} has shape {list(tensor.shape)}, expected {shape}")
        return tensor.detach()
