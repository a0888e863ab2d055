"""Reads a model's config: a `transformers` config, the dict of a config.json, or any object with such attributes."""

from collections.abc import Mapping
from typing import Any

from kvsieve._core.arguments import as_int

_MAX_SIZE = 2**31 - 1


class Config:
    """The first of its sources that has a setting decides it."""

    def __init__(self, owner: str, *sources: object) -> None:
        self.owner = owner
        self._sources = sources

    def get(self, name: str, default: Any = None) -> Any:
        for source in self._sources:
            value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
            if value is not None:
                return value
        return default

    def size(self, name: str, most: int = _MAX_SIZE) -> int:
        if self.get(name) is None:
            raise self.error(f"config has no {name}, expected a positive int")
        size = as_int(self.owner, f"config.{name}", self.get(name))
        if not 1 <= size <= most:
            raise self.error(f"config.{name} is {size}, expected 1 to {most}")
        return size

    def ends(self, first: str, last: str, k: int) -> tuple[int, int]:
        """A `keep` within k picks, from two counts that are 0 by default."""
        counts = [as_int(self.owner, f"config.{name}", self.get(name, 0)) for name in (first, last)]
        if min(counts) < 0 or sum(counts) > k:
            raise self.error(f"config.{first} and config.{last} are {counts}, expected counts within the {k} picks")
        return counts[0], counts[1]

    def require(self, name: str, *expected: Any) -> None:
        """For a setting that the kernels fix, and that a config may leave out."""
        if self.get(name, expected[0]) not in expected:
            raise self.error(f"config.{name} is {self.get(name)!r}, expected {' or '.join(map(repr, expected))}")

    def section(self, name: str) -> "Config":
        return Config(self.owner, self.get(name, {}))

    def with_text(self) -> "Config":
        """The config of a model that also sees images has the language model's settings in `text_config`."""
        return Config(self.owner, *self._sources, self.get("text_config", {}))

    def with_section(self, name: str, renames: Mapping[str, str | None]) -> "Config":
        """With the settings of a nested dict first, under new names. None drops one, and others become "name.key"."""
        section = self.section(name)
        names = {key: renames.get(key, f"{name}.{key}") for key in section.names()}
        return Config(self.owner, {new: section.get(key) for key, new in names.items() if new}, *self._sources)

    def names(self) -> list[str]:
        return [
            str(name) for source in self._sources for name in (source if isinstance(source, Mapping) else dir(source))
        ]

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.owner}: {message}")
