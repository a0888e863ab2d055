"""What one line of a benchmark table measures."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

PAGE_SIZE = 64
HEAD_DIM = 128
LATENT_DIM = 512
ROPE_DIM = 64
KEY_BYTES = {
    # The indexer
    "fp8": HEAD_DIM + 4,
    "fp4": HEAD_DIM // 2 + 4,
    # Dense attention
    "latent": 2 * (LATENT_DIM + ROPE_DIM),
    # Sparse attention
    "bf16": 2 * (LATENT_DIM + ROPE_DIM),
    "v32": 656,
    "v4": 584,
    "v41_fp4_new": 288,
}
MAX_DECODE_ROWS = 8  # a request with more rows than speculative decode gives it counts as prefill
NORMAL = "normal"
_UNION_EXPONENT = 0.36  # n neighbouring rows that are alike pick about n ** 0.36 times k keys between them

Metric = Literal["time", "host", "scratch", "memory"]
# Preparing queries and keys, scoring keys, selecting on given scores, MiniMax's form of that, dense or sparse
# attention, a step (scoring keys and then attending to the picks), swapping picks in from the host, a model's layer,
# merging several ranks' candidates, picking or attending in a model with grouped-query attention, or a step at the
# sizes of a newer model's layer.
JobKind = Literal[
    "prepare", "index", "topk", "minimax", "attention", "sparse", "step", "swap", "model", "merge", "gqa", "layer"
]


def pages_of(length: int, page_size: int = PAGE_SIZE) -> int:
    return -(-length // page_size)


@dataclass(frozen=True)
class Case:
    """A batch of rows, and the conditions that it runs under."""

    shape: str
    seq_lens: tuple[int, ...]
    request_rows: tuple[int, ...] | None = None  # each request's rows, its longest last; None: no q_indptr
    heads: int = 64
    k: int = 2048
    job: JobKind = "index"
    format: str = "fp8"  # of the keys, or the name of the dtype of given scores
    page_size: int = PAGE_SIZE  # the indexer takes any, and dense attention any that divides this one
    apart: bool = False  # in attention, latent and positional values are two tensors and not views of one
    window: int = 0  # in sparse attention, a row's latest tokens in a second cache; a sink comes with them
    pattern: str = NORMAL  # or a key of patterns.PATTERNS
    alike: bool = False  # neighbouring rows pick mostly the same keys, as a model's do
    shared_pages: bool = False  # every request reads the same pages, so that a huge batch fits in memory
    prefix: int = 0  # leading keys, in whole pages, that the requests of a family share
    family: int = 1  # the requests in a family
    device_type: Literal["cuda", "cpu"] | None = None  # None: the device that the run is on
    backend: str | None = None  # a value of KVSIEVE_BACKEND
    baseline: str | None = None  # an earlier case of the suite that this one is compared with
    quick: bool = False  # part of a quick run

    @property
    def name(self) -> str:
        return self.shape if self.pattern == NORMAL else f"{self.shape}/{self.pattern}"

    @cached_property
    def requests(self) -> list[range]:
        """Each request's rows."""
        bounds = accumulate(self.request_rows or (1,) * len(self.seq_lens), initial=0)
        return [range(first, end) for first, end in pairwise(bounds)]

    @property
    def request_of_row(self) -> list[int]:
        return [request for request, rows in enumerate(self.requests) for _ in rows]

    @property
    def request_lens(self) -> list[int]:
        return [self.seq_lens[rows[-1]] for rows in self.requests]

    @property
    def has_prefill(self) -> bool:
        return any(len(rows) > MAX_DECODE_ROWS for rows in self.requests)

    @property
    def is_one_prompt(self) -> bool:
        return self.has_prefill and len(self.requests) == 1

    @property
    def num_keys(self) -> int:
        """Visible pairs of a row and a key."""
        return sum(self.seq_lens)

    @property
    def attends(self) -> bool:
        return self.job in ("attention", "sparse")

    @property
    def query_dim(self) -> int:
        return HEAD_DIM if not self.attends else LATENT_DIM + ROPE_DIM * (not self.format.startswith("v4"))

    @property
    def flop(self) -> int:
        pairs = self.num_keys
        if self.job == "sparse":
            pairs = sum(min(length, self.k) + min(length, self.window) for length in self.seq_lens)
        return 2 * pairs * self.heads * (self.query_dim + (LATENT_DIM if self.attends else 0))

    @property
    def num_read_tokens(self) -> int:
        """Distinct tokens that attention reads. Unless alike, a request's rows are taken to pick different ones."""
        if self.job == "attention":
            return sum(self.request_lens)
        picked = (round(len(rows) ** (_UNION_EXPONENT if self.alike else 1) * self.k) for rows in self.requests)
        requests = zip(picked, self.request_lens, strict=True)
        return sum(min(length, count) + min(length, self.window) for count, length in requests)

    @property
    def page_bytes(self) -> int:
        return self.page_size * KEY_BYTES[self.format]

    @property
    def num_pages(self) -> int:
        """Distinct pages that the batch holds."""
        pages = [pages_of(length, self.page_size) for length in self.request_lens]
        followers = len(pages) - pages_of(len(pages), self.family)
        return max(pages) if self.shared_pages else sum(pages) - followers * pages_of(self.prefix, self.page_size)

    @property
    def num_scored_pages(self) -> int:
        """Pages that have to be read: those of requests longer than k, or in attention all, or the picks' worth."""
        if self.job == "attention":
            return self.num_pages
        if self.job == "sparse":
            return max(self.num_read_tokens // PAGE_SIZE, 1)
        return sum(pages_of(length, self.page_size) for length in self.request_lens if length > self.k)
