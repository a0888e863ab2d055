"""The registry of suites. To add one, write a function that yields its cases and decorate it with `@suite`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from .case import NORMAL, Case, Metric
from .patterns import PATTERNS

K = 1 << 10
M = 1 << 20

CaseSource = Callable[[], Iterator[Case]]


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    metric: Metric
    contenders: tuple[str, ...]
    cases: CaseSource


SUITES: dict[str, Suite] = {}


def suite(title: str, contenders: tuple[str, ...], metric: Metric = "time") -> Callable[[CaseSource], CaseSource]:
    """Registers a suite under the name of the function that yields its cases."""

    def register(cases: CaseSource) -> CaseSource:
        SUITES[cases.__name__] = Suite(cases.__name__, title, metric, contenders, cases)
        return cases

    return register


def workload(name: str) -> list[tuple[int, ...]]:
    """The row lengths of each batch in a file of workloads/."""
    text = (resources.files("kvsieve.bench") / "workloads" / f"{name}.jsonl").read_text()
    return [tuple(json.loads(line)["seq_lens"]) for line in text.splitlines()]


def mooncake() -> dict[int, Case]:
    """Real decode batches, by their number of rows."""
    return {
        len(lengths): Case(f"mooncake-b{len(lengths)}", lengths, quick=len(lengths) in (8, 64))
        for lengths in workload("mooncake_decode")
    }


def uniform(rows: int, length: int, **conditions: Any) -> Case:
    """A batch of equally long rows, named like 8x32K."""
    size = f"{length // M}M" if length % M == 0 else f"{length // K}K" if length % K == 0 else length
    return Case(f"{rows}x{size}", (length,) * rows, **conditions)


_EVERYONE = (
    *("floor", "kvsieve", "kvsieve-wide", "kvsieve-default", "kvsieve-wide-default"),
    *("torch", "deepgemm", "flashinfer", "sglang"),
)


@suite("Decode: real batches and a grid of shapes", _EVERYONE)
def decode() -> Iterator[Case]:
    real = mooncake()
    grid = [
        uniform(rows, length, quick=(rows, length) in ((1, 4 * K), (1, 128 * K), (64, 32 * K)))
        for rows in (1, 8, 64, 256)
        for length in (4 * K, 32 * K, 128 * K)
    ]
    fewer_heads = [
        replace(case, shape=f"{case.shape}-h32", heads=32, quick=False)
        for case in (real[64], uniform(1, 128 * K), uniform(64, 32 * K))
    ]
    for case in (*real.values(), *grid, uniform(1, M), *fewer_heads):
        yield replace(case, target=(1.15 if case.num_keys > 4 * M else 1.10, 10.0))


@suite("Short rows: none above k", _EVERYONE)
def short() -> Iterator[Case]:
    for rows in (1, 8, 64):
        yield uniform(rows, 2 * K, target=(0.0, 2.5), quick=rows == 64)


@suite("FlashInfer-Bench's indexer batches", _EVERYONE)
def dsa() -> Iterator[Case]:
    for line, lengths in enumerate(workload("dsa_topk_indexer")):
        yield Case(f"dsa-{line:02}-b{len(lengths)}", lengths, quick=line % 16 == 7)


@suite("Hard score patterns against normal scores", ("kvsieve",))
def hard() -> Iterator[Case]:
    for rows, length in ((1, 32 * K), (1, 128 * K), (8, 32 * K), (64, 32 * K), (1, M)):
        for pattern in (NORMAL, *PATTERNS):
            yield uniform(rows, length, pattern=pattern, quick=(rows, length) == (1, 32 * K))


@suite("The portable back end, forced", ("floor", "kvsieve", "kvsieve-wide", "torch"))
def portable() -> Iterator[Case]:
    tuned = uniform(64, 32 * K, target=(2.5, 0.0), quick=True)
    for case in (uniform(1, 32 * K), uniform(8, 32 * K), tuned, replace(mooncake()[64], quick=False)):
        yield replace(case, device_type="cuda", backend="portable")


@suite("The CPU back end against float32 PyTorch on the same threads", ("floor", "kvsieve", "torch"))
def cpu() -> Iterator[Case]:
    yield uniform(8, 32 * K, device_type="cpu", quick=True)


@suite("Host time of an eager call", ("kvsieve", "kvsieve-default"), metric="host")
def host() -> Iterator[Case]:
    yield uniform(1, 64, quick=True)
    yield replace(mooncake()[8], device_type="cuda")


@suite("Peak scratch memory", ("kvsieve-default", "kvsieve-wide-default"), metric="scratch")
def scratch() -> Iterator[Case]:
    yield uniform(1, 4 * K, device_type="cuda", quick=True)
    yield replace(mooncake()[64], device_type="cuda")
    yield uniform(256, M, device_type="cuda", shared_pages=True)
