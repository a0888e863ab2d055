"""A case of picking or of attention, at a model's published sizes. Lengths count tokens."""

from dataclasses import dataclass

import torch

from ..harness.case import HEAD_DIM, PAGE_SIZE, Case, JobKind, pages_of

BLOCK_SIZE = 128  # MiniMax-M3's
POOL_SIZE = 4  # Qwen's


@dataclass(frozen=True)
class GqaCase(Case):
    """`heads` are those of the indexer or of attention's queries, and k counts tokens."""

    job: JobKind = "gqa"
    picks_blocks: bool = True  # as MiniMax-M3 does. Qwen picks pools.
    key_heads: int = 0  # 0 for the indexer
    dim: int = HEAD_DIM
    dtype: torch.dtype = torch.bfloat16  # of the cache

    @property
    def attends(self) -> bool:
        return self.key_heads > 0

    @property
    def tokens_per_pick(self) -> int:
        return BLOCK_SIZE if self.picks_blocks else POOL_SIZE

    @property
    def tokens_per_key(self) -> int:
        return 1 if self.attends or self.picks_blocks else POOL_SIZE

    @property
    def request_pages(self) -> list[int]:
        return [pages_of(length, PAGE_SIZE * self.tokens_per_key) for length in self.request_lens]

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * max(2 * self.key_heads, 1) * self.dim * self.dtype.itemsize

    @property
    def num_pages(self) -> int:
        return sum(self.request_pages)

    @property
    def num_scored_pages(self) -> int:
        requests = zip(self.requests, self.request_lens, self.request_pages, strict=True)
        if self.attends:
            return sum(min(pages, len(rows) * self.k // PAGE_SIZE) for rows, _, pages in requests)
        return sum(pages for _, length, pages in requests if length > self.k)

    @property
    def flop(self) -> int:
        pairs = 2 * sum(min(length, self.k) for length in self.seq_lens) if self.attends else self.num_keys
        return 2 * pairs * self.heads * self.dim // self.tokens_per_key
