"""The suites of sparse attention, alone and after the indexer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from ..harness.case import Case
from ..harness.shapes import K, causal, drafted, mooncake, uniform, with_rows_alike, workload
from ..harness.suite import suite

_FORMATS = {"fp8": "v32", "bf16": "bf16", "v4": "v4", "v41": "v41_fp4_new"}
_CONTEXT = 32 * K
_PEER = "flashmla-sparse"
_DECODE_PEERS = (_PEER, "sglang-triton", "flashinfer-sm90", "flashinfer-p1")
_PREFILL_PEERS = (_PEER, "sglang-triton", "sglang-unions", "flashinfer-p1")
_DECODE = ("floor", "kvsieve-sparse", *_DECODE_PEERS)


def picking(case: Case, heads: int = 16, cache: str = "fp8", **conditions: Any) -> Case:
    """Attention by each of the case's rows over k of the keys that it sees, named like 8x32K-h16-fp8."""
    shape = f"{case.shape}-h{heads}-{cache}"
    return replace(case, shape=shape, job="sparse", format=_FORMATS[cache], heads=heads, **conditions)


def stepping(case: Case) -> Case:
    """The case's indexer, and then attention over its picks."""
    return replace(case, job="step")


def _decode(rows: int, heads: int = 16, cache: str = "fp8", **conditions: Any) -> Case:
    return picking(uniform(rows, _CONTEXT), heads, cache, **conditions)


def _v4(rows: int, heads: int, **conditions: Any) -> Case:
    """V4 picks among compressed keys, one for every four tokens."""
    return picking(uniform(rows, _CONTEXT // 4), heads, "v4", k=512, window=128, **conditions)


@suite("Sparse attention: FlashInfer-Bench's batches", ("floor", "kvsieve-sparse", _PEER), rivals=(_PEER,))
def sparse_dsa() -> Iterator[Case]:
    for cache, (line, lengths) in product(("fp8", "bf16"), enumerate(workload("dsa_sparse_attention", "context_lens"))):
        yield picking(Case(f"dsa-{line:02}-b{len(lengths)}", lengths), cache=cache, quick=line in (2, 8))


@suite("Sparse attention: decode on an FP8 cache", _DECODE, rivals=_DECODE_PEERS)
def sparse_decode() -> Iterator[Case]:
    for heads, rows in product((8, 16, 64, 128), (1, 8, 32, 64, 128, 256)):
        yield _decode(rows, heads, quick=(rows, heads) in ((1, 16), (64, 16), (64, 128)))


@suite("Sparse attention: speculative decode on an FP8 cache", _DECODE, rivals=_DECODE_PEERS)
def sparse_speculative() -> Iterator[Case]:
    for heads, requests in product((8, 16, 64), (1, 8, 32)):
        case = picking(drafted(uniform(requests, _CONTEXT), 4), heads)
        yield replace(with_rows_alike(case), quick=(requests, heads) == (8, 16))
        if requests == 32:
            yield case


@suite("Sparse attention: prefill", ("kvsieve-sparse", *_PREFILL_PEERS), rivals=_PREFILL_PEERS)
def sparse_prefill() -> Iterator[Case]:
    for cache, heads in product(("bf16", "fp8"), (128, 64, 16, 8)):
        case = picking(causal(4 * K, _CONTEXT), heads, cache, quick=(heads, cache) in ((128, "bf16"), (16, "fp8")))
        yield from (case, with_rows_alike(case))


@suite("The whole decode step: pick, then attend", ("floor", "kvsieve-step", "chain-step"), rivals=("chain-step",))
def sparse_step() -> Iterator[Case]:
    yield from map(stepping, mooncake().values())


@suite("Sparse attention: decode with other caches and heads", _DECODE, rivals=_DECODE_PEERS)
def sparse_variants() -> Iterator[Case]:
    yield from (_decode(rows, heads, "bf16") for rows, heads in ((1, 16), (64, 16), (64, 128)))
    yield from (_decode(rows, 32) for rows in (1, 64))
    yield from (_v4(rows, heads, quick=(rows, heads) == (64, 64)) for heads, rows in product((16, 64), (1, 64)))


@suite("Sparse attention: DeepSeek-V4.1's tokens against V4's", ("kvsieve-sparse",))
def sparse_v41() -> Iterator[Case]:
    prompt = with_rows_alike(causal(4 * K, _CONTEXT // 2))
    for heads, batch in product((8, 16, 64), (*(uniform(rows, _CONTEXT // 4) for rows in (1, 8, 32, 64, 128)), prompt)):
        v4 = picking(batch, heads, "v4", k=512, window=128, quick=(len(batch.seq_lens), heads) == (64, 16))
        yield from (v4, picking(batch, heads, "v41", k=512, window=128, quick=v4.quick, baseline=v4.name))


@suite(
    "Sparse attention on the CPU against PyTorch on the same threads",
    ("floor", "kvsieve-sparse", "torch-sparse"),
    rivals=("torch-sparse",),
)
def sparse_cpu() -> Iterator[Case]:
    for cache in ("fp8", "bf16"):
        yield picking(uniform(8, 8 * K), cache=cache, device_type="cpu", quick=cache == "fp8")
