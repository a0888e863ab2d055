"""The suite of seeded random shapes. It shows whether the kernels' speed holds off the grid: tune nothing on it."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product

from ..harness.case import Case
from ..harness.shapes import K, M, causal, drafted
from ..harness.suite import suite

_MOST_REQUESTS = 300
_MOST_KEYS = 24 * M  # in a batch, were all its requests as long as they may be
_RAGGEDNESS = 16  # the longest that a request may be, over the shortest
_USUAL_K = (2048, 1024, 512)


class Shapes:
    """Draws with `random()` alone, whose sequence is the same in every version of Python."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random
        self._usual_models = cycle(product((64, 32), _USUAL_K))

    def between(self, least: float, most: float) -> int:
        """Each doubling is equally likely."""
        return int(least * (most / least) ** self._random())

    def ragged(self, least: float, most: float) -> Case:
        """An odd number of decode requests, named by their mean length like 37x~12K."""
        requests = self.between(least, most) | 1
        longest = self.between(8 * K, min(256 * K, _MOST_KEYS // requests))
        lengths = tuple(self.between(longest / _RAGGEDNESS, longest) for _ in range(requests))
        return Case(f"{requests}x~{round(sum(lengths) / requests / K)}K", lengths)

    def prompt(self, least_rows: int) -> Case:
        return causal(self.between(least_rows, 4 * least_rows), self.between(8 * K, 128 * K))

    def with_usual_model(self, case: Case, quick: bool) -> Case:
        """The case with the next heads and k of those that the peers take too, named like 37x~12K-h32-k512."""
        heads, k = next(self._usual_models)
        return replace(case, shape=f"{case.shape}-h{heads}-k{k}", heads=heads, k=k, quick=quick)

    def with_any_model(self, case: Case, page_size: int, quick: bool) -> Case:
        """The case with any heads and k, named like 37x~12K-h23-k300-p16."""
        heads, k = self.between(8, 129), self.between(64, 8 * K)
        shape = f"{case.shape}-h{heads}-k{k}-p{page_size}"
        return replace(case, shape=shape, heads=heads, k=k, page_size=page_size, quick=quick)


@suite("Random ragged shapes that no kernel was tuned on", ("floor", "kvsieve", "chain", "flashinfer"))
def untuned() -> Iterator[Case]:
    shapes, steps = Shapes(seed=4), 16
    for step in range(steps):  # each from its own part of the range, so that all of it is covered
        least, most = (_MOST_REQUESTS ** (edge / steps) for edge in (step, step + 1))
        yield shapes.with_usual_model(shapes.ragged(least, most), quick=step % 8 == 4)
    for rows in (2, 3, 4):
        yield shapes.with_usual_model(drafted(shapes.ragged(4, 100), rows), quick=rows == 2)
    for least in (100, 400, 1600):
        yield shapes.with_usual_model(shapes.prompt(least), quick=least == 100)

    for page_size in (1, 4, 16, 32, 128, 256):
        yield shapes.with_any_model(shapes.ragged(4, 100), page_size, quick=page_size == 1)
    for rows, page_size in ((5, 16), (7, 128)):
        yield shapes.with_any_model(drafted(shapes.ragged(4, 100), rows), page_size, quick=False)
    for page_size in (8, 256):
        yield shapes.with_any_model(shapes.prompt(400), page_size, quick=False)
