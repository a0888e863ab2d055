"""Times an engine's steps, and splits them by kernel.

A prefill is timed on the host, from prompt to first token. A decode step is the span of its CUDA graphs on the GPU: a
few layers are too quick to hide the host's work as a whole model does.
"""

import gzip
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from .clients import Client, Prompt
from .setups import BATCH, KEYS, LAYERS, LONG_KEYS

CASES = DECODE_ONE, DECODE_BATCH, PREFILL, LONG_PREFILL = ("decode-1", "decode-32", "prefill-32K", "prefill-128K")

_DECODE_TOKENS = 24
_LONG_PREFILLS = 3
_SETTLED = slice(3, -1)  # of a graph's replays
_FEWEST_MODEL_KERNELS = 20  # in a graph that runs a layer, and not only its metadata
_NAME_LENGTH = 100
_PAGE = 256  # the largest of the models'


class Kernel(NamedTuple):
    name: str
    stream: int
    start: float
    duration: float


Launch = list[Kernel]  # one kernel or a graph's, in the order of their starts


def read_launches(trace: Path) -> list[Launch]:
    launches = defaultdict(list)
    with gzip.open(trace) as file:
        events = [event for event in json.load(file)["traceEvents"] if event.get("cat") == "kernel"]
    for event in sorted(events, key=lambda event: event["ts"]):
        name = event["name"].removeprefix("void ").replace("(anonymous namespace)::", "")[:_NAME_LENGTH]
        launches[event["args"]["correlation"]].append(Kernel(name, event["args"]["stream"], event["ts"], event["dur"]))
    return list(launches.values())


def _span(launch: Launch) -> float:
    return max(kernel.start + kernel.duration for kernel in launch) - launch[0].start


def _by_kernel(launches: Sequence[Launch]) -> dict[str, float]:
    """Microseconds for each layer, the longest first."""
    totals: dict[str, float] = defaultdict(float)
    for launch in launches:
        for kernel in launch:
            totals[kernel.name] += kernel.duration / LAYERS
    return dict(sorted(totals.items(), key=lambda pair: -pair[1]))


def typical_step(launches: Sequence[Launch]) -> list[Launch]:
    """The median replay of each graph that a step runs: one, or with speculation three."""
    replays = defaultdict(list)
    for launch in launches:
        if len(launch) >= _FEWEST_MODEL_KERNELS:
            replays[tuple(sorted(kernel.name for kernel in launch))].append(launch)
    # A batch runs smaller graphs for a step or two while its requests arrive and end.
    most = max(map(len, replays.values()), default=0)
    settled = [sorted(graph[_SETTLED] or graph, key=_span) for graph in replays.values() if 2 * len(graph) > most]
    if not settled:
        raise RuntimeError("the profile shows no CUDA graph, whose span is the time of a decode step")
    return [graph[len(graph) // 2] for graph in settled]


def describe_step(step: Sequence[Launch]) -> dict[str, Any]:
    timeline = [[kernel._replace(start=kernel.start - graph[0].start) for kernel in graph] for graph in step]
    return {"us": sum(map(_span, step)), "kernels": _by_kernel(step), "timeline": timeline}


def _profile(client: Client, prompts: Sequence[Prompt], tokens: int) -> list[Launch]:
    with TemporaryDirectory() as folder:
        return read_launches(client.profile(lambda: client.generate(prompts, tokens), Path(folder)))


def _prefill_us(client: Client, prompt: Prompt) -> float:
    start = time.perf_counter()
    client.generate([prompt], 1)
    return (time.perf_counter() - start) * 1e6


def warm_up(client: Client) -> None:
    """Has the engine compile its kernels for the shapes that are timed."""
    prompt = client.prompt(KEYS)
    for batch in (1, 1, BATCH):
        client.generate([prompt] * batch, 4)


def measure(client: Client) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields figures as they come, each with its case."""
    prompts = [client.prompt(KEYS) for _ in range(BATCH)]
    yield PREFILL, {"us": median(_prefill_us(client, prompt) for prompt in prompts)}
    if any(answer["cached_tokens"] < KEYS - _PAGE for answer in client.generate(prompts, 4)):
        raise RuntimeError("the prefix cache did not keep the batch, so its requests would not decode together")
    for case, batch in ((DECODE_ONE, 1), (DECODE_BATCH, BATCH)):
        yield case, describe_step(typical_step(_profile(client, prompts[:batch], _DECODE_TOKENS)))
    yield PREFILL, {"kernels": _by_kernel(_profile(client, [client.prompt(KEYS)], 1))}
    yield LONG_PREFILL, {"us": median(_prefill_us(client, client.prompt(LONG_KEYS)) for _ in range(_LONG_PREFILLS))}
