"""Reads a model's config: a `transformers` config, the dict of a config.json, or any object with such attributes."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve._arguments import as_int

_MAX_SIZE = 2**31 - 1
_TABLES: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


class RopeSettings(NamedTuple):
    num_positions: int
    theta: float
    scaling: dict[str, Any]

    def table(self, device: torch.device) -> Tensor:
        """One table serves all the layers on a device: for 1M positions it takes 256 MiB."""
        key = repr((self, device))
        if (table := _TABLES.get(key)) is None:
            with torch.inference_mode(False):
                table = _TABLES[key] = kvsieve.rope_table(*self, device=device)
            if table.is_cuda:
                torch.cuda.current_stream(device).synchronize()  # its layers may run on any stream
        return table


class Config:
    def __init__(self, owner: str, source: object) -> None:
        self._owner = owner
        self._source = source

    def get(self, name: str, default: Any = None) -> Any:
        source = self._source
        value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        return default if value is None else value

    def size(self, name: str, most: int = _MAX_SIZE) -> int:
        if self.get(name) is None:
            raise ValueError(f"{self._owner}: config has no {name}, expected a positive int")
        size = as_int(self._owner, f"config.{name}", self.get(name))
        if not 1 <= size <= most:
            raise ValueError(f"{self._owner}: config.{name} is {size}, expected 1 to {most}")
        return size

    def require(self, name: str, expected: int) -> None:
        """For a size that the kernels fix, and that a config may leave out."""
        if self.get(name, expected) != expected:
            raise ValueError(f"{self._owner}: config.{name} is {self.get(name)}, expected {expected}")

    def section(self, name: str) -> "Config":
        return Config(self._owner, self.get(name, {}))

    def rope_parameters(self) -> dict[str, Any]:
        parameters = self.get("rope_parameters") or self.get("rope_scaling", {})
        if not isinstance(parameters, Mapping):
            raise TypeError(
                f"{self._owner}: config.rope_parameters has type {type(parameters).__name__}, expected a dict"
            )
        return dict(parameters)

    def num_positions(self, max_positions: int | None) -> int:
        if max_positions is None:
            return self.size("max_position_embeddings")
        if as_int(self._owner, "max_positions", max_positions) < 1:
            raise ValueError(f"{self._owner}: max_positions is {max_positions}, expected 1 or more")
        return int(max_positions)
