"""What a suite is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .case import Case, Metric
from .report import RIVALS

CaseSource = Callable[[], Iterator[Case]]


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    metric: Metric
    contenders: tuple[str, ...]
    rivals: tuple[str, ...]  # the contenders that ours are compared with
    cases: CaseSource


def suite(
    title: str, contenders: tuple[str, ...], *, metric: Metric = "time", rivals: tuple[str, ...] = RIVALS
) -> Callable[[CaseSource], Suite]:
    """Makes a suite of the function that yields its cases, under that function's name."""
    return lambda cases: Suite(cases.__name__, title, metric, contenders, rivals, cases)
