"""The suites of selection on given scores."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from ..harness.case import Case
from ..harness.shapes import K, M, uniform, with_both_k
from ..harness.suite import suite


def given(rows: int, length: int, **conditions: Any) -> Case:
    """Equally long rows of float32 scores."""
    return uniform(rows, length, job="topk", format="float32", **conditions)


def minimax_blocks(rows: int, blocks: int, **conditions: Any) -> Case:
    """Requests with four heads of block scores, named like 8x4K-blocks."""
    case = replace(given(rows, blocks, **conditions), job="minimax", heads=4, k=16)
    return replace(case, shape=f"{case.shape}-blocks")


@suite("Selection on given scores", ("floor", "kvsieve-topk", "sglang-v2"), rivals=("sglang-v2",))
def topk() -> Iterator[Case]:
    shapes = [*product((1, 8, 64, 256, 4 * K), (4 * K, 32 * K, 128 * K)), (1, M), (8, M)]
    quick = ((1, 128 * K), (64, 32 * K), (4 * K, 4 * K))
    yield from with_both_k(*(given(*shape, quick=shape in quick) for shape in shapes))


@suite(
    "MiniMax-M3's block selection, with its page table",
    ("floor", "kvsieve-minimax", "sglang-minimax"),
    rivals=("sglang-minimax",),
)
def minimax() -> Iterator[Case]:
    for rows, blocks in product((1, 8, 32, 64, 256), (64, 256, K, 4 * K)):
        yield minimax_blocks(rows, blocks, quick=(rows, blocks) in ((8, K), (256, 4 * K)))


@suite(
    "Selection on the CPU against torch.topk on the same threads",
    ("floor", "kvsieve-topk", "torch-topk"),
    rivals=("torch-topk",),
)
def topk_cpu() -> Iterator[Case]:
    yield from with_both_k(given(64, 128 * K, device_type="cpu", quick=True))
