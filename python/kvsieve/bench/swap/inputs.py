"""The tensors of a swap-in case, with picks that rotate so that every call misses equally many."""

from dataclasses import dataclass

import torch
from torch import Tensor

import kvsieve

from ..harness.case import KEY_BYTES, PAGE_SIZE, Case, pages_of

STEPS = 24  # of a rotation


@dataclass(frozen=True)
class SwapCase(Case):
    """Equally long requests with one row each, and buffers of 2k entries."""

    misses: int = 0  # of each row in each call; 0, or so many that a rotation's do not fit the buffer


def buffer_pages(case: Case) -> int:
    return len(case.seq_lens) * pages_of(2 * case.k + 1)


def _tokens(memory: Tensor, case: Case) -> Tensor:
    pages = memory.view(-1, PAGE_SIZE, 1, KEY_BYTES[case.format])
    return pages.view(torch.bfloat16) if case.format == "bf16" else pages


class SwapBatch:
    """In each step a row picks the same tokens but for `misses` of them, which come back only after a whole rotation.

    By then they have been evicted. `layers` has each step's picks, so a graph of them all can be replayed.
    """

    def __init__(self, case: SwapCase, device: torch.device) -> None:
        self.case, self.device = case, device
        rows, length, k, misses = len(case.seq_lens), case.seq_lens[0], case.k, case.misses
        generator = torch.Generator(device).manual_seed(1)

        def shuffled(count: int) -> Tensor:
            return torch.randperm(count, dtype=torch.int32, device=device, generator=generator)

        noise = torch.empty(case.num_pages * case.page_bytes, dtype=torch.uint8, device=device)
        self.host_bytes = torch.empty(len(noise), dtype=torch.uint8, pin_memory=noise.is_cuda)
        self.host_bytes.copy_(noise.random_(generator=generator))
        self.host_cache = _tokens(self.host_bytes, case)
        self.host_table = shuffled(case.num_pages).view(rows, -1)

        pages = shuffled(buffer_pages(case)).view(rows, -1, 1)
        self.cache = _tokens(torch.zeros(pages.numel() * case.page_bytes, dtype=torch.uint8, device=device), case)
        self.buffer_slots = (pages * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten(1).int()
        self.state = kvsieve.new_swap_state(rows, 2 * k, device=device)
        self.seq_lens = torch.full((rows,), length, dtype=torch.int32, device=device)

        older = torch.rand(rows, length - 1, device=device, generator=generator).argsort(dim=1).int()
        steady, passing = older[:, : k - misses], older[:, k - misses : k + (STEPS - 1) * misses]
        groups = passing.unflatten(1, (STEPS, misses)).unbind(1)
        self.layers = tuple(torch.cat([steady, group], dim=1).sort(dim=1).values for group in groups)
        self.sources = torch.empty(STEPS, rows, k, dtype=torch.int32, device=device)  # of each step's latest call
        self.step = 0  # the latest
        self.missed_bytes = rows * misses * KEY_BYTES[case.format]

    def advance(self) -> int:
        """`swap_in` takes its step from here, since a timer may name the same layer again and again."""
        self.step = (self.step + 1) % STEPS
        return self.step
