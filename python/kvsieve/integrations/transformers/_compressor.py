"""DeepSeek-V4's compressors, on the state that the model's own cache keeps for them."""

from typing import Any

import torch
from torch import Tensor

from kvsieve.integrations._versions import UnsupportedError

_STATES = ("buffer_kv", "buffer_gate", "overlap_kv", "overlap_gate", "compressed_kv")


def pool(compressor: Any, x: Tensor, state: Any, name: str) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The windows that these tokens complete, pooled to [B, n, D] and not yet normalised, and their cosines and sines.

    Args:
        state: the layer's part of the cache, or None.
        name: the compressor's name in it.
    """
    rate, size = compressor.compress_rate, compressor.head_dim
    values, gates, first = compressor.kv_proj(x), compressor.gate_proj(x), 0
    if state is not None:
        values, gates, first = state.store_compression_weights(name, values, gates)
    count = values.shape[1] // rate
    values, gates = (part[:, : count * rate].unflatten(1, (count, rate)) for part in (values, gates))
    gates = gates + compressor.position_bias

    if count > 0 and values.shape[3] > size:
        before = (None, None) if state is None else state.update_overlap_state(name, values, gates, size)
        values, gates = _overlapped(values, before[0], 0.0), _overlapped(gates, before[1], -torch.inf)
    pooled = (values * gates.softmax(dim=2, dtype=torch.float32).to(values.dtype)).sum(dim=2)[:, :, :size]
    positions = first + rate * torch.arange(count, device=x.device)[None]
    return pooled, compressor.rotary_emb(pooled, position_ids=positions, layer_type=compressor.rope_layer_type)


def _overlapped(windows: Tensor, before: Tensor | None, absent: float) -> Tensor:
    """[B, n, rate, 2 D] as [B, n, 2 rate, D]: the first halves of the window before, then a window's second halves."""
    early, late = windows.chunk(2, dim=3)
    lead = torch.full_like(early[:, :1], absent) if before is None else before[:, None]
    return torch.cat([torch.cat([lead, early[:, :-1]], dim=1), late], dim=2)


def check_state(state: Any) -> None:
    """Cropping a cache cuts the sliding window and leaves the compressors where they were."""
    waiting = state.buffer_kv["compressor"]
    tokens = state.entry_count["compressor"] * state.compress_rate + (0 if waiting is None else waiting.shape[1])
    if tokens != state.get_seq_length():
        raise UnsupportedError(
            f"past_key_values has {state.get_seq_length()} tokens and its compressor {tokens}, expected as many: "
            "a DeepSeek-V4 cache cannot be cropped or reset"
        )


def reorder_cache(cache: Any, beams: Tensor) -> Any:
    """Follows the beams with the compressors' state too, which the cache's own `reorder_cache` leaves behind."""
    cache.reorder_cache(beams)
    for tensors in (getattr(layer, name, {}) for layer in cache.layers for name in _STATES):
        for name, tensor in tensors.items():
            if tensor is not None:
                tensors[name] = tensor.index_select(0, beams.to(tensor.device))
    return cache
