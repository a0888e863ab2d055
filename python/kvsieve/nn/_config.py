"""Reads a model's config: a `transformers` config, the dict of a config.json, or any object with such attributes."""

from collections.abc import Mapping
from typing import Any

from kvsieve._core.arguments import as_int

_MAX_SIZE = 2**31 - 1


class Config:
    def __init__(self, owner: str, source: object) -> None:
        self.owner = owner
        self._source = source

    def get(self, name: str, default: Any = None) -> Any:
        source = self._source
        value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        return default if value is None else value

    def size(self, name: str, most: int = _MAX_SIZE) -> int:
        if self.get(name) is None:
            raise self.error(f"config has no {name}, expected a positive int")
        size = as_int(self.owner, f"config.{name}", self.get(name))
        if not 1 <= size <= most:
            raise self.error(f"config.{name} is {size}, expected 1 to {most}")
        return size

    def require(self, name: str, *expected: Any) -> None:
        """For a setting that the kernels fix, and that a config may leave out."""
        if self.get(name, expected[0]) not in expected:
            raise self.error(f"config.{name} is {self.get(name)!r}, expected {' or '.join(map(repr, expected))}")

    def section(self, name: str) -> "Config":
        return Config(self.owner, self.get(name, {}))

    def with_text(self) -> "Config":
        """The config.json of a model that also sees images has the language model's settings in `text_config`."""
        source, text = self._source, self.get("text_config")
        if isinstance(source, Mapping) and isinstance(text, Mapping):
            return Config(self.owner, {**text, **source})
        return self

    def names(self) -> list[str]:
        source = self._source
        return [str(name) for name in source] if isinstance(source, Mapping) else dir(source)

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.owner}: {message}")
