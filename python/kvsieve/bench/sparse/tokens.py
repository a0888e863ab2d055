"""Attention's tokens in each format: a pool of them, and their values."""

import torch
from torch import Tensor

import kvsieve

from ..attention import inputs as dense
from ..harness.case import LATENT_DIM, PAGE_SIZE, ROPE_DIM

# A pool repeats this many pages, which saves quantising gigabytes. As it is prime, a wrong stride finds other values.
_DISTINCT_PAGES = {"cuda": 4099, "cpu": 251}
_V32_SCALES = 4


def store(cache: Tensor, format: str, vectors: Tensor, slots: Tensor) -> None:
    """Scales are powers of two, so bfloat16 holds the values exactly and a peer that converts them loses nothing."""
    rope = vectors[:, LATENT_DIM:] if format == "v32" else None
    kvsieve.store_mla_tokens(cache, vectors[:, :LATENT_DIM], rope, slots, power_of_two_scales=True, format=format)


def new_pool(num_pages: int, device: torch.device, format: str) -> Tensor:
    """A cache of pages of 64 tokens, full of normal vectors."""
    if format == "bf16":
        return dense.new_pool(num_pages, device).unsqueeze(2)
    pool = kvsieve.new_mla_cache(num_pages, PAGE_SIZE, format=format, device=device)
    vectors = dense.new_pool(min(num_pages, _DISTINCT_PAGES[device.type]), device).flatten(0, 1)
    store(pool, format, vectors, torch.arange(len(vectors), dtype=torch.int32, device=device))
    first, *others = pool.split(_DISTINCT_PAGES[device.type])
    for part in others:
        part.copy_(first[: len(part)])
    return pool


def widened(tokens: Tensor) -> Tensor:
    """The float32 values [..., 576] of bfloat16 or V3.2 tokens."""
    if tokens.dtype == dense.DTYPE:
        return tokens.float()
    values, scales, rope = tokens.split([LATENT_DIM, 4 * _V32_SCALES, 2 * ROPE_DIM], dim=-1)
    groups = values.view(torch.float8_e4m3fn).float().unflatten(-1, (_V32_SCALES, -1))
    latent = (groups * scales.view(torch.float32)[..., None]).flatten(-2)
    return torch.cat([latent, rope.view(dense.DTYPE).float()], dim=-1)
