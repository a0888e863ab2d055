"""The tensors of a case whose scores are given."""

import math

import torch
from torch import Tensor

from ..harness.case import KEY_BYTES, PAGE_SIZE, Case, pages_of

BLOCK_SIZE = 128  # the keys that one of MiniMax-M3's scores stands for
_KEYS_SHORT_OF_A_BLOCK = 37
_PAGE_SHAPE = (PAGE_SIZE, 1, KEY_BYTES["fp8"])


def score_shape(case: Case) -> tuple[int, ...]:
    """[rows, length], or for MiniMax [heads, rows, blocks]. All rows are equally long."""
    return (*((case.heads,) if case.job == "minimax" else ()), len(case.seq_lens), case.seq_lens[0])


def score_bytes(case: Case) -> int:
    dtype: torch.dtype = getattr(torch, case.format)
    return math.prod(score_shape(case)) * dtype.itemsize


class ScoreBatch:
    """A case's scores, and a table of shuffled pages. Every launch reads the same scores, so L2 keeps what fits."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        self.rows, self.width = len(case.seq_lens), case.seq_lens[0]
        generator = torch.Generator(device).manual_seed(1)

        # The scores lie in whole pages of a cache, which is what the read floor can read.
        num_bytes = score_bytes(case)
        self.pages = torch.empty(
            -(-num_bytes // math.prod(_PAGE_SHAPE)), *_PAGE_SHAPE, dtype=torch.uint8, device=device
        )
        self.scores = self.pages.flatten()[:num_bytes].view(getattr(torch, case.format)).view(score_shape(case))
        self.scores.normal_(generator=generator)
        self.layers = (self.scores,)

        num_keys = self.width * BLOCK_SIZE - _KEYS_SHORT_OF_A_BLOCK if case.job == "minimax" else self.width
        self.seq_lens = torch.full((self.rows,), num_keys, dtype=torch.int32, device=device)
        page_ids = torch.randperm(self.rows * pages_of(num_keys), dtype=torch.int32, device=device, generator=generator)
        self.table = page_ids.view(self.rows, -1)

    def new_picks(self) -> Tensor:
        return torch.empty(self.rows, self.case.k, dtype=torch.int32, device=self.device)

    def slot_table(self) -> Tensor:
        """The table as SGLang keeps it, with an entry for each key."""
        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device=self.device)
        return (self.table[:, :, None] * PAGE_SIZE + offsets).flatten(1)
