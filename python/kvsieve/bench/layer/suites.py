"""A layer of each model, whole and as one rank of eight, on the caches that SGLang gives it by default."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from ..harness.case import Case
from ..harness.shapes import K, causal, mooncake, with_rows_alike
from ..harness.suite import CaseSource, Suite, suite
from .case import GLM_FLASH, MINIMAX, QWEN, V41, V41_PAIRS, LayerCase, Model


def layer(rows: Case, model: Model, heads: int, role: str = "", **sizes: Any) -> LayerCase:
    """Named like mooncake-b8-h64."""
    name = f"{rows.shape}-h{heads}{role}"
    return LayerCase(
        name, rows.seq_lens, rows.request_rows, heads, alike=rows.alike, quick=rows.quick, model=model, **sizes
    )


def _decode() -> list[Case]:
    return [mooncake()[rows] for rows in (1, 8, 32, 64, 128)]


def _batches() -> list[Case]:
    return [*_decode(), causal(4 * K, 32 * K), with_rows_alike(causal(4 * K, 32 * K)), causal(4 * K, 128 * K)]


def _against_sglang(title: str, model: Model) -> Callable[[CaseSource], Suite]:
    peer = f"sglang-{model.name}-layer"
    return suite(f"A layer of {title}: pick, then attend", ("kvsieve-layer", peer), rivals=(peer,))


@_against_sglang("DeepSeek-V4.1", V41)
def layer_v41() -> Iterator[Case]:
    """The layers with candidates have no prefill cases: SGLang runs them only on the last 128 rows of a chunk."""
    for heads in (64, 8):
        sized = partial(layer, heads=heads)
        yield from (sized(rows, V41_PAIRS, role="-c2") for rows in _batches())
        yield from (sized(rows, V41, role="-choosing", candidates="choosing") for rows in _decode())
        yield from (sized(rows, V41, role="-among", candidates="among") for rows in _decode())


@_against_sglang("MiniMax-M3", MINIMAX)
def layer_minimax() -> Iterator[Case]:
    for (heads, key_heads), rows in product(((64, 4), (8, 1)), _batches()):
        yield layer(rows, MINIMAX, heads, index_heads=key_heads, key_heads=key_heads)


@_against_sglang("Qwen3.8-Flash-Next", QWEN)
def layer_qwen() -> Iterator[Case]:
    for (heads, key_heads), rows in product(((24, 2), (3, 1)), _batches()):
        yield layer(rows, QWEN, heads, index_heads=4, key_heads=key_heads)


@_against_sglang("GLM-5.3-Flash", GLM_FLASH)
def layer_glmflash() -> Iterator[Case]:
    yield from (layer(rows, GLM_FLASH, heads) for heads, rows in product((64, 8), _batches()))
