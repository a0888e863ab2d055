"""The suite of keys that are spread over ranks."""

from collections.abc import Iterator

from ..harness.case import PAGE_SIZE, Case
from ..harness.shapes import K, uniform
from ..harness.suite import suite
from .inputs import MergeCase

_INTERLEAVES = {"contiguous": None, "page": PAGE_SIZE, "token": 1}


def _case(rows: int, ranks: int, sharding: str, ties: bool = False) -> MergeCase:
    batch = uniform(rows, 128 * K)
    return MergeCase(
        f"{batch.shape}-{ranks}ranks-{'ties-' * ties}{sharding}",
        batch.seq_lens,
        job="merge",
        format="float32",
        quick=(ranks, sharding, ties) == (8, "page", False),
        ranks=ranks,
        interleave=_INTERLEAVES[sharding],
        ties=ties,
    )


@suite("Merge of the ranks' candidates", ("kvsieve-merge",), rivals=())
def distributed() -> Iterator[Case]:
    yield from (_case(64, 8, sharding) for sharding in _INTERLEAVES)
    yield _case(64, 8, "token", ties=True)
    yield from (_case(rows, 8, "page") for rows in (1, 256))
    yield from (_case(64, ranks, "page") for ranks in (2, 4, 16))
