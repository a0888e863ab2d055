"""The suites of selection on given scores."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from ..harness.case import NORMAL, Case
from ..harness.report import Goal
from ..harness.shapes import K, M, uniform, with_both_k, with_k
from ..harness.suite import suite
from ..indexer.patterns import PATTERNS


def given(rows: int, length: int, **conditions: Any) -> Case:
    """Equally long rows of float32 scores."""
    return uniform(rows, length, job="topk", format="float32", **conditions)


def minimax_blocks(rows: int, blocks: int, **conditions: Any) -> Case:
    """Requests with four heads of block scores, named like 8x4K-blocks."""
    case = replace(given(rows, blocks, **conditions), job="minimax", heads=4, k=16)
    return replace(case, shape=f"{case.shape}-blocks")


@suite(
    "Selection on given scores",
    ("floor", "kvsieve-topk", "kvsieve-topk-default", "sglang-v2"),
    Goal("topk: mean speed against SGLang's v2", "speedup", None, 1.5, "sglang-v2", mean=True),
    Goal("topk: speed against SGLang's v2 on every shape", "speedup", 1.0, against="sglang-v2"),
    Goal("topk on 4096x128K: time against one read", "slowdown", 1.5, 1.1, "floor", ["4096x128K*"]),
    rivals=("sglang-v2",),
)
def topk() -> Iterator[Case]:
    shapes = [*product((1, 8, 64, 256, 4 * K), (4 * K, 32 * K, 128 * K)), (1, M), (8, M)]
    quick = ((1, 128 * K), (64, 32 * K), (4 * K, 4 * K))
    yield from with_both_k(*(given(*shape, quick=shape in quick) for shape in shapes))


@suite(
    "MiniMax-M3's block selection, with its page table",
    ("floor", "kvsieve-minimax", "sglang-minimax"),
    Goal("MiniMax up to batch 32: us", "us", 5, cases=["[18]x*", "32x*"]),
    Goal("MiniMax up to batch 256: us", "us", 15, cases=["64x*", "256x*"]),
    Goal("MiniMax: mean speed against SGLang", "speedup", None, 1.5, "sglang-minimax", mean=True),
    rivals=("sglang-minimax",),
)
def minimax() -> Iterator[Case]:
    for rows, blocks in product((1, 8, 32, 64, 256), (64, 256, K, 4 * K)):
        yield minimax_blocks(rows, blocks, quick=(rows, blocks) in ((8, K), (256, 4 * K)))


@suite("Selection on hard score patterns against normal scores", ("kvsieve-topk",))
def topk_hard() -> Iterator[Case]:
    for rows, length in ((1, 128 * K), (1, M), (64, 32 * K), (256, 128 * K), (4 * K, 4 * K)):
        for pattern in (NORMAL, *PATTERNS):
            yield given(rows, length, pattern=pattern, quick=(rows, length) == (1, 128 * K))


@suite("Selection on 16-bit scores against float32", ("floor", "kvsieve-topk"))
def topk_half() -> Iterator[Case]:
    for wide in (given(1, 128 * K, quick=True), given(8, M), given(64, 32 * K), given(4 * K, 32 * K)):
        yield wide
        for dtype in ("float16", "bfloat16"):
            yield replace(wide, shape=f"{wide.shape}-{dtype}", format=dtype, baseline=wide.name)


@suite("Selection at the limits of k and of a row's length", ("floor", "kvsieve-topk"))
def topk_limits() -> Iterator[Case]:
    yield with_k(given(16 * K, 256, quick=True), 8)
    yield with_k(given(4 * K, K), 32)
    yield from (with_k(given(64, 32 * K), k) for k in (1, 8 * K))
    yield given(1, 16 * M)


@suite(
    "Selection on the CPU against torch.topk on the same threads",
    ("floor", "kvsieve-topk", "torch-topk"),
    Goal("topk on the CPU: speed against torch.topk", "speedup", 3, 8, "torch-topk"),
    rivals=("torch-topk",),
)
def topk_cpu() -> Iterator[Case]:
    yield from with_both_k(given(64, 128 * K, device_type="cpu", quick=True))


@suite(
    "Peak scratch memory in selection",
    ("kvsieve-topk-default", "kvsieve-minimax"),
    Goal("selection: MiB of scratch memory", "MiB", 64),
    metric="scratch",
)
def topk_scratch() -> Iterator[Case]:
    for rows, length in ((1, 16 * M), (8, M), (64, 128 * K), (256, M), (4 * K, 128 * K)):
        yield with_k(given(rows, length, device_type="cuda", quick=rows == 8), 8 * K)
    yield minimax_blocks(256, 4 * K, device_type="cuda")
