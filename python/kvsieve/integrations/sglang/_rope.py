"""SGLang's RoPE modules as kvsieve's tables."""

from typing import Any

import torch
from torch import Tensor

from kvsieve._core.library import ROPE_DIM

# These differ only in how they fill their table.
_PLAIN = ("RotaryEmbedding", "DeepseekScalingRotaryEmbedding", "YaRNScalingRotaryEmbedding")


def is_plain(rope: Any) -> bool:
    return type(rope).__name__ in _PLAIN and rope.rotary_dim == ROPE_DIM and rope.cos_sin_cache.dtype == torch.float32


def table_of(rope: Any) -> Tensor:
    """A view, to be taken for each call: SGLang replaces its table with a longer one when it needs to."""
    table: Tensor = rope.cos_sin_cache
    return table.view(-1, 2, ROPE_DIM // 2).mT
