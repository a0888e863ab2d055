"""What one line of a benchmark table measures."""

from dataclasses import dataclass
from typing import Literal

PAGE_SIZE = 64
HEAD_DIM = 128
PAGE_BYTES = PAGE_SIZE * (HEAD_DIM + 4)
NORMAL = "normal"

Metric = Literal["time", "host", "scratch"]


def pages_of(length: int) -> int:
    return -(-length // PAGE_SIZE)


@dataclass(frozen=True)
class Case:
    """A batch of decode rows, and the conditions that it runs under."""

    shape: str
    seq_lens: tuple[int, ...]
    heads: int = 64
    k: int = 2048
    pattern: str = NORMAL  # or a key of patterns.PATTERNS
    shared_pages: bool = False  # every row reads the same pages, so that a huge batch fits in memory
    device_type: Literal["cuda", "cpu"] | None = None  # None: the device that the run is on
    backend: str | None = None  # a value of KVSIEVE_BACKEND
    target: tuple[float, float] | None = None  # (a, b): the time to stay under is a * floor + b microseconds
    quick: bool = False  # part of a quick run

    @property
    def name(self) -> str:
        return self.shape if self.pattern == NORMAL else f"{self.shape}/{self.pattern}"

    @property
    def num_keys(self) -> int:
        return sum(self.seq_lens)

    @property
    def num_pages(self) -> int:
        """Distinct pages that the batch holds."""
        return (max if self.shared_pages else sum)(pages_of(length) for length in self.seq_lens)

    @property
    def num_scored_pages(self) -> int:
        """Pages that have to be read: those of rows longer than k."""
        return sum(pages_of(length) for length in self.seq_lens if length > self.k)
