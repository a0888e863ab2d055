"""What a contender is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import kvsieve

from .case import JobKind

POISON = -2  # what a result is filled with before the calls that are timed

Result = Tensor | tuple[Tensor, ...]
Call = Callable[[Tensor], Result]  # takes one of a batch's layers


@dataclass(frozen=True)
class Contender:
    """`prepare` does the untimed work and returns the ways to make the call, by name. The fastest one counts.

    It takes the batch of one of `jobs`, and `check` takes that job's checker and the call's result. Where
    results are not exact, it returns their error against float64.
    """

    name: str
    title: str
    prepare: Callable[..., dict[str, Call]]
    check: Callable[[Any, Any], float | None] | None
    peer_modules: tuple[str, ...] = ()
    slow: bool = False  # time only a few launches
    jobs: tuple[JobKind, ...] = ("index",)


@cache
def shared_workspace(device: torch.device) -> Tensor:
    return kvsieve.new_workspace(device)
