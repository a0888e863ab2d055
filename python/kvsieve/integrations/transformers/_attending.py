"""What the models' attention layers share: picks as slots for our kernel, or as a mask for the model's own."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from kvsieve.integrations.transformers._chunks import line_offsets

MAX_HEADS = 128
_LATENT_VALUES = 512


def modeling(layer: object) -> Any:
    """The module of `transformers` that defines a layer."""
    return next(
        sys.modules[kind.__module__] for kind in type(layer).__mro__ if kind.__module__.startswith("transformers.")
    )


def fits_kernel(latent_values: int, heads: int, dtype: torch.dtype) -> bool:
    return latent_values == _LATENT_VALUES and heads <= MAX_HEADS and dtype in (torch.bfloat16, torch.float16)


def as_pages(keys: Tensor) -> Tensor:
    """[B, 1, T, D] as B * T pages of one key."""
    return keys.reshape(-1, 1, keys.shape[3])


def as_slots(picks: Tensor, keys: Tensor) -> Tensor:
    """Columns [B, rows, k] of keys [B, 1, T, D], as slots [B * rows, k] of their pages."""
    offsets = line_offsets(len(keys), keys.shape[2], keys.device)[:, :, None]
    return torch.where(picks < 0, -1, picks + offsets).flatten(0, 1)


def distinct(picks: Tensor, width: int) -> Tensor:
    """Picks [..., k] that others have had in hand, as the model's mask reads them: each of `width` columns once."""
    picks = torch.where((picks >= 0) & (picks < width), picks, width).int().sort(dim=-1).values
    is_repeated = nn.functional.pad(picks.diff(dim=-1) == 0, (1, 0))[..., : picks.shape[-1]]
    return picks.masked_fill(is_repeated | (picks == width), -1)


def attention_function(layer: Any) -> Any:
    module = modeling(layer)
    return module.ALL_ATTENTION_FUNCTIONS.get(layer.config._attn_implementation, module.eager_attention_forward)


def own_attention(layer: Any, q: Tensor, keys: Tensor, values: Tensor, picks: Tensor) -> Tensor:
    """The model's SDPA or eager attention for q [B, H, rows, D] over the picked columns. Returns [B, rows, H, D]."""
    from transformers.masking_utils import build_attention_mask_from_topk

    mask = build_attention_mask_from_topk(layer.config, picks, q, keys.shape[2])
    out: Tensor = attention_function(layer)(layer, q, keys, values, mask, dropout=0.0, scaling=layer.scaling)[0]
    return out
