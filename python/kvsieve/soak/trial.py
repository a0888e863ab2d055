"""One call's arguments, and how to tell its right result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = dict[str, Any]


class Trial(NamedTuple):
    """What a recipe returns.

    Attributes:
        arguments: the call's keywords, poisoned outputs among them. Names that start with "_" are not passed.
        expect: takes the arguments as the call left them and an untouched copy, and writes the right result to the
            copy. The two must then agree in every byte. By default it is the reference's call of the same name.
        finish: takes the arguments and what the call returned, after every call. It is captured in graphs.
    """

    arguments: Arguments
    expect: Callable[[Arguments, Arguments], None] | None = None
    finish: Callable[[Arguments, Any], None] | None = None


class Fixed(NamedTuple):
    """A tensor that is the same in every variant and is only read. It is passed as it is, wherever it lives."""

    tensor: Tensor


def passed(arguments: Arguments, *left_out: str) -> Arguments:
    return {name: value for name, value in arguments.items() if not name.startswith("_") and name not in left_out}


def is_near(got: Tensor, wanted: Tensor, allowed: Tensor | float) -> Tensor:
    """An infinity is near only to itself, and NaN to any NaN."""
    is_close = ((got - wanted).abs() <= allowed) & wanted.isfinite()
    return is_close | (got == wanted) | (got.isnan() & wanted.isnan())


def accept(got: Tensor, wanted: Tensor, is_right: Tensor) -> None:
    """Takes the call's own bits as the right ones wherever they are good enough."""
    wanted.copy_(torch.where(is_right, got, wanted))
