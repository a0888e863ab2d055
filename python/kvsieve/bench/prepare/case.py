"""A case of preparation. Row t is the token at position seq_lens[t] - 1."""

from dataclasses import dataclass
from typing import Literal

import torch

from ..harness.case import HEAD_DIM, KEY_BYTES, Case, JobKind

Model = Literal["v32", "v4"]
Part = Literal["queries", "keys", "both"]


@dataclass(frozen=True)
class PrepareCase(Case):
    job: JobKind = "prepare"
    part: Part = "both"
    model: Model = "v32"
    dtype: torch.dtype = torch.bfloat16  # of the projections

    @property
    def tokens_per_key(self) -> int:
        return 4 if self.model == "v4" else 1

    @property
    def token_values(self) -> int:
        return HEAD_DIM * self.tokens_per_key

    @property
    def moved_bytes(self) -> int:
        """The vectors that are read, and the quantised ones that are written with their scales or weights."""
        queries = self.heads * (HEAD_DIM * self.dtype.itemsize + KEY_BYTES[self.format])
        keys = self.token_values * self.dtype.itemsize + KEY_BYTES[self.format] // self.tokens_per_key
        return len(self.seq_lens) * ((self.part != "keys") * queries + (self.part != "queries") * keys)
