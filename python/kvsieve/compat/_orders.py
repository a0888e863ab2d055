"""Binds positional arguments whose order differs between a peer's releases or forks."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")

Kind = Callable[[object], bool]
Order = dict[str, Kind]  # parameters by position, and the values that each can take besides None


def is_flag(value: object) -> bool:
    return isinstance(value, bool)


def is_size(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def is_dtype(value: object) -> bool:
    return isinstance(value, torch.dtype)


def is_name(value: object) -> bool:
    return isinstance(value, str)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_floats(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def is_indices(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def in_orders(*orders: Order) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Lets a function's keyword-only parameters follow its others by position, in any of these orders.

    The values' kinds tell which order is meant. A call that fits none, or two that disagree, raises.
    """

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        call, leading = function.__name__, function.__code__.co_argcount

        @functools.wraps(function)
        def bound(*values: Any, **named: Any) -> _Result:
            if len(values) <= leading:
                return function(*values, **named)
            by_position = _bind(call, orders, values[leading:], leading)
            for name in by_position:
                if name in named:
                    raise TypeError(f"{call}: {name} is given by position and by name, expected one of them")
            return function(*values[:leading], **by_position, **named)

        bound.orders = orders  # type: ignore[attr-defined]  # for the comparison with the peers' signatures
        return bound

    return decorate


def _bind(call: str, orders: tuple[Order, ...], values: tuple[object, ...], leading: int) -> dict[str, object]:
    given = [(place, value) for place, value in enumerate(values) if value is not None]
    readings: list[list[str]] = []
    for order in orders:
        names = list(order)
        if len(values) <= len(names) and all(order[names[place]](value) for place, value in given):
            reading = [names[place] for place, _ in given]
            if reading not in readings:
                readings.append(reading)
    if len(readings) != 1:
        kinds = ", ".join(type(value).__name__ for value in values)
        expected = " or ".join(f"({', '.join(order)})" for order in orders)
        raise TypeError(
            f"{call}: the arguments after the first {leading} are ({kinds}), which fit "
            f"{'several orders' if readings else 'no order'} of {expected}; pass them by name"
        )
    return {name: value for name, (_, value) in zip(readings[0], given, strict=True)}
