"""The suites of a DeepSeek-V3.2 attention layer of `transformers`."""

from collections.abc import Iterator
from typing import Any

from ..harness.case import Case
from ..harness.shapes import K, causal
from ..harness.suite import suite
from .inputs import ModelCase

_UNTOUCHED = "transformers"
_CONTENDERS = ("kvsieve-transformers", _UNTOUCHED)


def prompt(tokens: int, **conditions: Any) -> Case:
    rows = causal(tokens, tokens)
    return ModelCase(rows.shape, rows.seq_lens, rows.request_rows, **conditions)


def _prompts() -> Iterator[Case]:
    # A quick run's prompt is short, since at 8K the untouched layer holds 48 GiB of scores.
    yield prompt(3 * K, device_type="cuda", quick=True)
    yield prompt(8 * K, device_type="cuda")
    yield prompt(128 * K, device_type="cuda", runs_untouched=False)  # its scores alone would take 4 TiB


@suite("Prefill of a DeepSeek-V3.2 attention layer of transformers", _CONTENDERS, rivals=(_UNTOUCHED,))
def transformers_time() -> Iterator[Case]:
    return _prompts()


@suite(
    "Peak memory of a DeepSeek-V3.2 attention layer of transformers", _CONTENDERS, metric="memory", rivals=(_UNTOUCHED,)
)
def transformers_memory() -> Iterator[Case]:
    return _prompts()
