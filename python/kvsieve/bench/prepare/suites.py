"""The suites of preparing queries and keys."""

from collections.abc import Iterator
from typing import Any

import torch

from ..harness.case import Case
from ..harness.shapes import K, causal, uniform
from ..harness.suite import suite
from .case import Model, Part, PrepareCase

_MODELS: tuple[Model, ...] = ("v32", "v4")
_KERNELS: tuple[tuple[Part, Model], ...] = (("queries", "v32"), ("keys", "v32"), ("keys", "v4"))


def tokens(rows: Case, part: Part, model: Model, suffix: str = "", **conditions: Any) -> Case:
    """The rows of a case as tokens, named like 8x4K-keys-v4."""
    name = f"{rows.shape}-{part}-{model}{suffix}"
    return PrepareCase(name, rows.seq_lens, rows.request_rows, part=part, model=model, **conditions)


@suite("Preparing 1 to 64 tokens", ("kvsieve-prepare",))
def prepare_small() -> Iterator[Case]:
    for rows in (uniform(1, 4 * K), uniform(16, 4 * K), uniform(64, 4 * K), causal(64, 64)):
        for part, model in (*_KERNELS, ("both", "v32"), ("both", "v4")):
            yield tokens(rows, part, model, quick=rows.shape == "16x4K")
    for part, model in _KERNELS:
        yield tokens(uniform(64, 4 * K), part, model, "-fp4", format="fp4")


@suite("Preparing 8,192 tokens, against a copy of as many bytes", ("kvsieve-prepare", "copy"), rivals=("copy",))
def prepare_large() -> Iterator[Case]:
    prompt = causal(8 * K, 8 * K)
    for model in _MODELS:
        yield tokens(prompt, "queries", model, quick=model == "v4")
        yield tokens(prompt, "keys", model)
        yield tokens(prompt, "both", model)
    yield tokens(prompt, "queries", "v32", "-h32", heads=32)
    yield tokens(prompt, "queries", "v4", "-fp4", format="fp4")
    yield tokens(prompt, "keys", "v4", "-fp32", dtype=torch.float32)
