"""The suites that score keys and pick the best."""

from collections.abc import Iterator
from dataclasses import replace

from ..harness.case import NORMAL, Case
from ..harness.shapes import (
    K,
    M,
    causal,
    compressed,
    drafted,
    mooncake,
    uniform,
    with_both_k,
    with_heads,
    with_k,
    with_prefix,
    with_rows_alike,
    workload,
)
from ..harness.suite import suite
from .patterns import PATTERNS

_DECODE = ("floor", "kvsieve", "kvsieve-wide", "kvsieve-default", "deepgemm", "chain", "chain-wide", "flashinfer")
_SAMPLE_BATCHES = (1, 4, 16, 32, 64, 128)  # the Mooncake batches that also run in other models' shapes


@suite("Decode: real batches and a grid of shapes", _DECODE)
def decode() -> Iterator[Case]:
    real = mooncake()
    grid = [
        uniform(rows, length, quick=(rows, length) in ((1, 4 * K), (1, 128 * K), (64, 32 * K)))
        for rows in (1, 8, 64, 256)
        for length in (4 * K, 32 * K, 128 * K)
    ]
    fewer_heads = [with_heads(case, 32) for case in (real[64], uniform(1, 128 * K), uniform(64, 32 * K))]
    fewer_keys = [with_k(with_heads(compressed(real[rows]), 32), 512) for rows in _SAMPLE_BATCHES]
    yield from (*real.values(), *grid, uniform(1, M), *fewer_heads, *fewer_keys)


@suite("FlashInfer-Bench's indexer batches", _DECODE)
def dsa() -> Iterator[Case]:
    for line, lengths in enumerate(workload("dsa_topk_indexer")):
        yield Case(f"dsa-{line:02}-b{len(lengths)}", lengths, quick=line % 16 == 7)


@suite("Hard score patterns against normal scores", ("kvsieve",))
def hard() -> Iterator[Case]:
    for rows, length in ((1, 32 * K), (1, 128 * K), (8, 32 * K), (64, 32 * K), (1, M)):
        for pattern in (NORMAL, *PATTERNS):
            yield uniform(rows, length, pattern=pattern, quick=(rows, length) == (1, 32 * K))


@suite("The portable back end, forced", ("floor", "kvsieve", "kvsieve-wide"))
def portable() -> Iterator[Case]:
    tuned = uniform(64, 32 * K, quick=True)
    for case in (uniform(1, 32 * K), uniform(8, 32 * K), tuned, replace(mooncake()[64], quick=False)):
        yield replace(case, device_type="cuda", backend="portable")


@suite("The CPU back end against float32 PyTorch on the same threads", ("floor", "kvsieve", "torch"))
def cpu() -> Iterator[Case]:
    yield uniform(8, 32 * K, device_type="cpu", quick=True)


@suite(
    "Shared prefixes: with groups against without",
    ("kvsieve-groups", "kvsieve", "chain", "flashinfer"),
    rivals=("kvsieve", "chain", "flashinfer"),
)
def prefix() -> Iterator[Case]:
    apart = uniform(64, 100 * K, quick=True)
    shared = with_prefix(apart, 96 * K)
    yield shared
    yield with_heads(shared, 32)
    yield replace(shared, shape=f"{shared.shape}-fp4", format="fp4", quick=False)
    yield with_prefix(uniform(256, 32 * K), 28 * K, family=8)
    yield with_prefix(uniform(64, 64 * K), 60 * K, family=2)
    yield with_prefix(uniform(64, 64 * K), 32 * K)
    yield with_prefix(uniform(16, 32 * K), 30 * K)
    yield with_prefix(uniform(64, M), 1020 * K)
    yield from (apart, uniform(64, 32 * K), replace(mooncake()[64], quick=False))


@suite("Causal prefill", ("kvsieve", "kvsieve-padded", "kvsieve-default", "kvsieve-flat", "chain", "flashinfer"))
def prefill() -> Iterator[Case]:
    short, usual, long, longest = (causal(4 * K, keys, quick=keys == 32 * K) for keys in (8 * K, 32 * K, 128 * K, M))
    yield from with_both_k(short, usual, long, longest)
    yield from map(with_rows_alike, (usual, long))
    short, usual, long = (with_heads(case, 32) for case in (short, usual, long))
    yield from (with_rows_alike(short), usual, with_k(usual, 512), long, with_rows_alike(with_k(long, 512)))


@suite("Speculative decode", ("floor", "kvsieve", "kvsieve-wide", "chain", "chain-wide", "flashinfer"))
def speculative() -> Iterator[Case]:
    for plain in with_both_k(uniform(64, 32 * K, quick=True)):
        yield plain
        for rows in (2, 3, 4, 6, 8):
            yield replace(drafted(plain, rows), baseline=plain.name, quick=plain.quick and rows in (2, 4))
    real = mooncake()
    yield from (with_heads(drafted(real[rows], 4), 32) for rows in _SAMPLE_BATCHES)


@suite("FP4 against FP8", ("floor", "kvsieve"))
def fp4() -> Iterator[Case]:
    for fp8 in with_both_k(uniform(64, 128 * K, quick=True), causal(4 * K, 32 * K)):
        yield fp8
        yield replace(fp8, shape=f"{fp8.shape}-fp4", format="fp4", baseline=fp8.name)


@suite("DeepSeek-V4.1's 2,048 candidate blocks of 8 keys", ("kvsieve", "kvsieve-choosing", "kvsieve-among"))
def candidates() -> Iterator[Case]:
    """Rows of 16K keys are as long as the candidates together."""
    batches = [*(uniform(rows, keys) for rows in (1, 64) for keys in (16 * K, 128 * K)), uniform(1, M), uniform(8, M)]
    for case in (*batches, causal(4 * K, 18 * K), causal(4 * K, 128 * K)):
        yield replace(
            case, shape=f"{case.shape}-h32-fp4", heads=32, k=512, format="fp4", quick=case.seq_lens == (128 * K,)
        )


@suite("Scores alone", ("kvsieve-scores", "kvsieve-scores-flat", "deepgemm"), rivals=("deepgemm",))
def scores() -> Iterator[Case]:
    yield from (uniform(1, 128 * K), uniform(8, 32 * K), uniform(64, 32 * K), uniform(64, 128 * K), mooncake()[64])
    yield drafted(uniform(64, 32 * K), 2)
    yield from (causal(4 * K, keys, quick=keys == 32 * K) for keys in (8 * K, 32 * K, 128 * K))
    yield causal(K, M)
