"""Takes most of a GPU's SMs away from the lanes, again and again.

With `batch_invariant=True` attention never splits a row. So each long row keeps one block on an SM for milliseconds,
and on `hopper` that block has nearly all of the SM's shared memory and registers. On a CPU the call takes a core.
"""

import itertools
import threading
import time

import torch

from kvsieve import mla_attention
from kvsieve.bench.harness.case import LATENT_DIM, PAGE_SIZE, ROPE_DIM

from .workers import wait_for_stream

_ROW_KEYS = {"cpu": 1 << 12, "cuda": 1 << 17}
_PAGES = 64  # which all rows read over and over
_HEADS = 16
_PAUSE = 2.0  # as a multiple of the hold before it


class Holder:
    def __init__(self, device: torch.device) -> None:
        self.holds = 0
        self.seconds = 0.0
        self._device = device
        sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        self._row_counts = itertools.cycle(max(rows, 1) for rows in (sms - 1, sms * 7 // 8, sms * 5 // 8))

        def vectors(*shape: int) -> tuple[torch.Tensor, ...]:
            zeros = torch.zeros(*shape, LATENT_DIM + ROPE_DIM, dtype=torch.bfloat16, device=device)
            return zeros[..., :LATENT_DIM], zeros[..., LATENT_DIM:]

        keys = _ROW_KEYS[device.type]
        self._queries, self._keys = vectors(sms, _HEADS), vectors(_PAGES, PAGE_SIZE)
        self._table = (torch.arange(keys // PAGE_SIZE, dtype=torch.int32, device=device) % _PAGES).repeat(sms, 1)
        self._lengths = torch.full((sms,), keys, dtype=torch.int32, device=device)

    def run(self, stop: threading.Event) -> None:
        """Holds and pauses in turn, at least once."""
        while True:
            rows, start = next(self._row_counts), time.perf_counter()
            (q_nope, q_pe), (ckv, kpe) = self._queries, self._keys
            mla_attention(
                q_nope[:rows], q_pe[:rows], ckv, kpe, None, None, self._table[:rows], 1.0,
                kv_lens=self._lengths[:rows], batch_invariant=True,
            )  # fmt: skip
            wait_for_stream(self._device)
            seconds = time.perf_counter() - start
            self.holds += 1
            self.seconds += seconds
            if stop.wait(_PAUSE * seconds):
                return
