"""A call's parameters, as the library declares them in src/binding, and the op's schema that follows from them."""

import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvsieve._core.library import LIBRARY


class Parameter(NamedTuple):
    name: str
    label: str  # in messages
    kind: str  # Tensor, int, float, bool or str
    is_optional: bool
    is_written: bool
    may_hold_floats: bool


def parameters_of(call: str, labels: Mapping[str, str]) -> tuple[Parameter, ...]:
    parameters = []
    for line in str(getattr(LIBRARY, f"{call}_parameters")()).splitlines():
        declared, name = line.split()
        kind, may_hold_floats = declared.rstrip("!?").removeprefix("Int"), declared.startswith("Tensor")
        parameters.append(
            Parameter(name, labels.get(name, name), kind, "?" in declared, "!" in declared, may_hold_floats)
        )
    return tuple(parameters)


def defaults(parameters: Sequence[Parameter]) -> list[str]:
    """Such as "=None". Optional parameters and flags at the end have one, so a new one breaks no caller of the op."""
    found: list[str] = []
    for parameter in reversed(parameters):
        if not (parameter.is_optional or parameter.kind == "bool"):
            break
        found.insert(0, "=None" if parameter.is_optional else "=False")
    return [""] * (len(parameters) - len(found)) + found


def schema(parameters: Sequence[Parameter], float_type: str = "float") -> str:
    types, aliases = {"int": "SymInt", "float": float_type}, iter(string.ascii_lowercase)
    arguments = (
        f"{types.get(p.kind, p.kind)}{f'({next(aliases)}!)' if p.is_written else ''}{'?' * p.is_optional} {p.name}{end}"
        for p, end in zip(parameters, defaults(parameters), strict=True)
    )
    return f"({', '.join(arguments)}) -> ()"
