"""The tensors of an attention case: one pool of normal keys for the whole run, and a batch that reads from it."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..harness.case import LATENT_DIM, PAGE_SIZE, ROPE_DIM, Case, pages_of
from ..indexer.inputs import ENOUGH_LAUNCHES, num_layers

DTYPE = torch.bfloat16
KEY_DIM = LATENT_DIM + ROPE_DIM
SM_SCALE = 0.1352337747812271  # DeepSeek-V3's


def _num_layers(case: Case, device: torch.device) -> int:
    """A batch of a few keys would need thousands to fill L2, so each launch gets one of its own."""
    return min(num_layers(case, device), ENOUGH_LAUNCHES)


def pool_pages(case: Case, device: torch.device) -> int:
    """The pool's pages have 64 keys, which every case's page size divides."""
    return pages_of(case.num_pages * case.page_size) * _num_layers(case, device)


def new_pool(num_pages: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(num_pages, PAGE_SIZE, KEY_DIM, dtype=DTYPE, device=device, generator=generator)


def split(vectors: Tensor, apart: bool = False) -> tuple[Tensor, Tensor]:
    """Latent and positional values [n, m, 512 | 64] in the memory of `vectors`: side by side, or each contiguous."""
    if not apart:
        return vectors[..., :LATENT_DIM], vectors[..., LATENT_DIM:]
    n, m, _ = vectors.shape
    latent, rope = vectors.flatten().split([n * m * LATENT_DIM, n * m * ROPE_DIM])
    return latent.view(n, m, LATENT_DIM), rope.view(n, m, ROPE_DIM)


class MlaBatch:
    """What the batches of dense and of sparse attention share."""

    q: Tensor

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.rows = case, device, len(case.seq_lens)

    def ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        shape = (self.rows, self.case.heads)
        return self.q.new_empty(*shape, LATENT_DIM), self.q.new_empty(shape, dtype=torch.float32)


class AttentionBatch(MlaBatch):
    """A case's inputs. One list of shuffled pages serves many layers: slices [pages, page_size, 576] of the pool."""

    def __init__(self, case: Case, pool: Tensor) -> None:
        super().__init__(case, pool.device)
        self.longest = max(case.seq_lens)
        generator = torch.Generator(self.device).manual_seed(1)

        count = _num_layers(case, self.device)
        self.layers = pool[: len(pool) // count * count].view(count, -1, case.page_size, KEY_DIM).unbind()
        self.keys = {layer: split(layer, case.apart) for layer in self.layers}  # ckv and kpe

        self.q = torch.randn(self.rows, case.heads, KEY_DIM, dtype=DTYPE, device=self.device, generator=generator)
        self.q_nope, self.q_pe = split(self.q, case.apart)
        self.q_indptr = self.ints([0, *(rows.stop for rows in case.requests)])

        pages = [pages_of(length, case.page_size) for length in case.request_lens]
        shuffled = torch.randperm(len(self.layers[0]), dtype=torch.int32, device=self.device, generator=generator)
        self.kv_indices = shuffled[: sum(pages)]
        self.kv_indptr = self.ints([0, *accumulate(pages)])
        self.kv_lens = self.ints(case.request_lens)
        self.table = torch.zeros(len(pages), max(pages), dtype=torch.int32, device=self.device)  # the same pages
        self.table[torch.arange(max(pages), device=self.device) < self.ints(pages)[:, None]] = self.kv_indices
