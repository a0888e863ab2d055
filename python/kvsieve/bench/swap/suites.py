"""The suite of hierarchical caches."""

from collections.abc import Iterator
from itertools import product

from ..harness.case import Case
from ..harness.shapes import K, uniform
from ..harness.suite import suite
from .inputs import SwapCase

_FORMATS = {"fp8": "v32", "bf16": "bf16"}
_PICKS = 2048


@suite("Swap-in from pinned host memory", ("kvsieve-swap", "plain-copy"), rivals=("plain-copy",))
def swap() -> Iterator[Case]:
    for rows, (cache, percent) in product((32, 1), (("fp8", 20), ("bf16", 20), ("fp8", 0))):
        batch = uniform(rows, 12 * K)
        yield SwapCase(
            f"{batch.shape}-{cache}-miss{percent}",
            batch.seq_lens,
            k=_PICKS,
            job="swap",
            format=_FORMATS[cache],
            quick=(cache, percent) == ("fp8", 20),
            misses=round(_PICKS * percent / 100),
        )
