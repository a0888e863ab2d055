"""What the models' attention layers share: picks as slots for our kernel, or as a mask for the model's own."""

import sys
from typing import Any

import torch
from torch import Tensor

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


def own_attention(layer: Any, q: Tensor, keys: Tensor, values: Tensor, picks: Tensor, **keywords: Any) -> Tensor:
    """The model's SDPA or eager attention for q [B, H, rows, D] over the picked columns. Returns [B, rows, H, D]."""
    width, module = keys.shape[2], modeling(layer)
    marks = picks.new_zeros(*picks.shape[:2], width + 1, dtype=torch.bool)
    mask = marks.scatter_(2, torch.where(picks < 0, width, picks).long(), True)[:, None, :, :width].contiguous()
    if layer.config._attn_implementation == "sdpa":
        attend = module.ALL_ATTENTION_FUNCTIONS["sdpa"]
    else:
        attend = module.eager_attention_forward
        mask = q.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(q.dtype).min)
    out: Tensor = attend(layer, q, keys, values, mask, dropout=0.0, scaling=layer.scaling, **keywords)[0]
    return out
