"""Batches whose keys have no scales."""

import pytest
import torch

from support.inputs import Batch, FlatBatch, make_prefill, seeded

KINDS = [(dtype, dim) for dtype in (torch.bfloat16, torch.float8_e4m3fn) for dim in (128, 256)]
EVERY_KIND = pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=["bf16_128", "bf16_256", "fp8_128", "fp8_256"])


class UnscaledBatch(Batch):
    @property
    def page_size(self):
        return self.cache.shape[1]

    def flat(self):
        """Each line's keys in turn. Its pages must be valid."""
        keys = self.cache.view(torch.uint8)[self.block_table.long()].flatten(0, -2).view(self.q.dtype)
        starts = self.lines().clamp(min=0) * self.table_keys
        return FlatBatch(self.q, keys, None, self.weights, starts, starts + self.lengths())


def make_unscaled(device, *requests, dtype=torch.bfloat16, dim=128, heads=4, whole=False, seed=0, **keywords):
    """As make_prefill. With `whole` the values are -1, 0 and 1, so dot products are exact and often equal."""
    batch = make_prefill(device, *requests, heads=heads, seed=seed, **keywords)

    def draw(*shape):
        values = torch.randn(*shape, dim, device=device, generator=generator)
        return (values.round().clamp(-1, 1) if whole else values).to(dtype)

    generator = seeded(device, seed)
    vectors = {"q": draw(len(batch.q), heads), "cache": draw(len(batch.cache), batch.page_size)}
    return UnscaledBatch(**vars(batch) | vectors)
