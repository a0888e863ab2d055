"""What can be timed on a swap-in batch."""

from functools import partial
from itertools import cycle

import torch
from torch import Tensor

import kvsieve

from ..harness.contender import Call, Contender
from .check import SwapChecker
from .inputs import STEPS, SwapBatch


def _kvsieve(batch: SwapBatch) -> dict[str, Call]:
    out = torch.empty_like(batch.layers[0])
    swap_in = partial(kvsieve.swap_in, batch.cache, batch.host_cache, out=out)
    tables = (batch.seq_lens, batch.host_table, batch.buffer_slots, batch.state)

    def call(layer: Tensor) -> Tensor:
        step = batch.advance()
        return swap_in(batch.layers[step], *tables, out_sources=batch.sources[step])

    for layer in (*batch.layers, batch.layers[0]):  # the first call misses everything, and its step is taken again
        call(layer)
    return {"": call}


def _plain_copy(batch: SwapBatch) -> dict[str, Call]:
    if batch.missed_bytes == 0:
        return {}
    pieces = cycle(batch.host_bytes[: STEPS * batch.missed_bytes].view(STEPS, -1))
    out = torch.empty(batch.missed_bytes // 4, dtype=torch.int32, device=batch.device)
    return {"": lambda layer: out.copy_(next(pieces).view(torch.int32), non_blocking=True)}


SWAP_CONTENDERS = (
    Contender("kvsieve-swap", "kvsieve.swap_in", _kvsieve, SwapChecker.tokens_and_misses, jobs=("swap",)),
    Contender("plain-copy", "one copy of the missed bytes", _plain_copy, None, jobs=("swap",)),
)
