"""The suites of MiniMax-M3 and Qwen, whole and as one rank of eight."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from ..harness.case import Case
from ..harness.shapes import K, causal, mooncake
from ..harness.suite import suite
from .case import GqaCase

_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def sized(rows: Case, model: str, cache: str, **sizes: Any) -> GqaCase:
    """Named like mooncake-b8-minimax-h4-bf16."""
    name = f"{rows.shape}-{model}-h{sizes['heads']}-{cache}"
    sizes |= {"picks_blocks": model == "minimax", "dtype": _DTYPES[cache], "quick": rows.quick and cache == "bf16"}
    return GqaCase(name, rows.seq_lens, rows.request_rows, **sizes)


def _batches() -> list[Case]:
    return [*(mooncake()[rows] for rows in (1, 8, 32, 64, 128)), causal(4 * K, 32 * K), causal(4 * K, 128 * K)]


@suite("MiniMax-M3's blocks and Qwen's pools", ("floor", "kvsieve-gqa"))
def gqa_picks() -> Iterator[Case]:
    for (model, heads), cache, rows in product((("minimax", 4), ("minimax", 1), ("qwen", 4)), _DTYPES, _batches()):
        yield sized(rows, model, cache, heads=heads)


@suite("Sparse grouped-query attention", ("floor", "kvsieve-gqa"))
def gqa_attention() -> Iterator[Case]:
    models = (("minimax", 64, 4, 128), ("minimax", 8, 1, 128), ("qwen", 24, 2, 256), ("qwen", 3, 1, 256))
    for (model, heads, key_heads, dim), cache, rows in product(models, _DTYPES, _batches()):
        yield sized(rows, model, cache, heads=heads, key_heads=key_heads, dim=dim)
