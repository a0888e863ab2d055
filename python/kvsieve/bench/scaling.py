"""The suites that give each main call ten times its usual rows, and ten times its usual keys."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from .attention.suites import attending
from .harness.case import Case
from .harness.report import Goal
from .harness.shapes import K, causal, joined, uniform
from .harness.suite import suite
from .selection.suites import given
from .sparse.suites import picking

_FACTOR = 10
_PROMPT_ROWS = 4 * K


def grown(make: Callable[[int, int], Case], requests: int, keys: int, quick: bool = False) -> Iterator[Case]:
    """The usual case, and then those with more requests and with longer ones, which are compared with it.

    A card slows down in a long run, so the usual case's replay has at least the work of one call of the others.
    """
    usual = replace(make(requests, keys), min_launches=_FACTOR, quick=quick)
    yield usual
    for case in (make(_FACTOR * requests, keys), make(requests, _FACTOR * keys)):
        yield replace(case, baseline=usual.name, growth=case.flop / usual.flop, quick=quick)


def _prompts(count: int, keys: int) -> Case:
    prompt = causal(_PROMPT_ROWS, keys)
    return replace(joined(*[prompt] * count), shape=f"{count}x{prompt.shape}")


def _given_scores(rows: int, keys: int) -> Case:
    case = given(rows, keys)
    return replace(case, shape=f"{case.shape}-topk")


def _cases() -> Iterator[Case]:
    yield from grown(uniform, 64, 32 * K, quick=True)
    yield from grown(_prompts, 1, 32 * K)
    yield from grown(_given_scores, 256, 32 * K, quick=True)
    yield from grown(lambda rows, keys: attending(uniform(rows, keys), 64), 64, 8 * K)
    yield from grown(lambda rows, keys: picking(uniform(rows, keys)), 64, 8 * K)


def _time_goal(call: str, *cases: str) -> Goal:
    """The name of a grown case has a size that ends in 0. The margin is what long runs of the tensor cores vary by."""
    return Goal(f"{call} at ten times the size: time per work", "slowdown per work", 1.1, 1.0, cases=cases)


@suite(
    "Ten times the usual rows, and ten times the usual keys",
    ("kvsieve", "kvsieve-topk", "kvsieve-mla", "kvsieve-sparse"),
    _time_goal("index_topk", "*0x*K", "*0K"),
    _time_goal("topk", "*0x*-topk", "*0K-topk"),
    _time_goal("MLA", "*0x*-p64", "*0K-p64"),
    _time_goal("sparse attention", "*0x*-fp8", "*0K-*-fp8"),
)
def scaling() -> Iterator[Case]:
    for case in _cases():
        yield replace(case, device_type="cuda")


@suite(
    "Peak scratch memory at ten times the usual rows and keys",
    ("kvsieve-default", "kvsieve-topk-default", "kvsieve-mla-default", "kvsieve-sparse-default"),
    Goal("index_topk at ten times the size: MiB of scratch memory", "MiB", 240, cases=["*K"]),
    Goal("topk at ten times the size: MiB of scratch memory", "MiB", 64, cases=["*-topk"]),
    Goal("MLA at ten times the size: MiB of scratch memory", "MiB", 128, cases=["*-p64"]),
    Goal("sparse attention at ten times the size: MiB of scratch memory", "MiB", 128, cases=["*-fp8"]),
    metric="scratch",
)
def scaling_scratch() -> Iterator[Case]:
    for case in scaling.cases():
        yield replace(case, baseline=None, growth=None)
