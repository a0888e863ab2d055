"""Gives a compressor's state a history, so that requests can go on from any position."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

import kvsieve
from kvsieve._calls.compressed_attention import prepare_latents
from kvsieve._calls.prepare import COMPRESSION_RATIO, HEAD_DIM, prepare_keys


def fill_state(
    state: Tensor,
    starts: Sequence[int],
    rotation: kvsieve.Rotation,
    ratio: int = COMPRESSION_RATIO,
    pooling: str | None = None,
) -> None:
    """Line i gets seeded random tokens for as far back as a request that goes on at starts[i] needs them."""
    device = state.device
    overlaps = ratio == COMPRESSION_RATIO and pooling is None
    runs = [range(max(start // ratio - overlaps, 0) * ratio, start) for start in starts]
    positions = torch.tensor([position for run in runs for position in run], dtype=torch.int32, device=device)
    generator = torch.Generator(device).manual_seed(len(positions))
    tokens = torch.randn(len(positions), state.shape[2], device=device, generator=generator).to(state.dtype)
    # All of their keys count as cached, so none is stored.
    ones = torch.ones(COMPRESSION_RATIO, 2 * HEAD_DIM, device=device)
    compressor = kvsieve.Compressor(ones, state, prefix_lens=positions.new_tensor(starts))
    table = positions.new_zeros(1, 1).expand(len(starts), max(starts, default=0) + 1)
    q_indptr = positions.new_tensor(list(accumulate(map(len, runs), initial=0)))
    if state.shape[2] > 4 * HEAD_DIM:  # attention's
        assert rotation.table is not None
        prepare_latents(
            kvsieve.new_mla_cache(1, 1, format="v4", device=device), tokens, positions, table, None, rotation.table,
            tokens_per_key=ratio, compressor=compressor._replace(position_bias=None), q_indptr=q_indptr,
        )  # fmt: skip
        return
    cache, norm = kvsieve.new_cache(1, 1, device=device), kvsieve.Norm(ones[0, :HEAD_DIM])
    if pooling == "gated":
        compressor = compressor._replace(position_bias=ones.new_ones(ratio, HEAD_DIM))
    elif pooling == "mean":
        cache, norm = ones.new_zeros(1, 1, state.shape[2]).bfloat16(), kvsieve.Norm(ones[0, : state.shape[2]])
        compressor, rotation = compressor._replace(position_bias=None), kvsieve.Rotation(None, hadamard=False)
    prepare_keys(
        cache, tokens, positions, table, norm, rotation, compressor=compressor, q_indptr=q_indptr,
        tokens_per_key=ratio, pooling=pooling,
    )  # fmt: skip
