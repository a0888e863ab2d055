"""vLLM's RoPE tables, as kvsieve takes them."""

import functools
from typing import Any

import torch
from torch import Tensor


def rope_table(rope: Any, config: Any) -> Tensor:
    """In float32. Padding and drafts may lie past a model's length, and get spare lines."""
    return _table(rope, config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens)


@functools.cache
def _table(rope: Any, max_len: int, spare: int) -> Tensor:
    lines = torch.nn.functional.pad(rope.cos_sin_cache[:max_len].float(), (0, 0, 0, spare))
    return lines.view(len(lines), 2, -1).transpose(1, 2)
