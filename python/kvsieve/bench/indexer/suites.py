"""The suites that score keys and pick the best."""

from collections.abc import Iterator
from dataclasses import replace

from ..harness.case import NORMAL, Case, Target
from ..harness.report import Goal
from ..harness.shapes import (
    K,
    M,
    causal,
    compressed,
    drafted,
    joined,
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

_EVERYONE = (
    *("floor", "kvsieve", "kvsieve-wide", "kvsieve-default", "kvsieve-wide-default"),
    *("deepgemm", "chain", "chain-wide", "flashinfer"),
)
_SAMPLE_BATCHES = (1, 4, 16, 32, 64, 128)  # the Mooncake batches that also run in other models' shapes


def with_decode_target(case: Case) -> Case:
    return replace(case, target=Target(1.15 if case.num_keys > 4 * M else 1.10, 10.0))


@suite(
    "Decode: real batches and a grid of shapes",
    _EVERYONE,
    Goal("decode: time against the target", "share of target", 1.0),
    Goal("decode: mean speed against the chain", "speedup", 1.5, 2.0, "chain", mean=True),
    Goal("decode: speed against the chain on every shape", "speedup", 1.0, against="chain"),
)
def decode() -> Iterator[Case]:
    real = mooncake()
    grid = [
        uniform(rows, length, quick=(rows, length) in ((1, 4 * K), (1, 128 * K), (64, 32 * K)))
        for rows in (1, 8, 64, 256)
        for length in (4 * K, 32 * K, 128 * K)
    ]
    fewer_heads = [with_heads(case, 32) for case in (real[64], uniform(1, 128 * K), uniform(64, 32 * K))]
    fewer_keys = [with_k(with_heads(compressed(real[rows]), 32), 512) for rows in _SAMPLE_BATCHES]
    yield from map(with_decode_target, (*real.values(), *grid, uniform(1, M), *fewer_heads, *fewer_keys))


@suite("Short rows: none above k", _EVERYONE, Goal("short rows: us", "us", 2.5, 1.5))
def short() -> Iterator[Case]:
    for rows in (1, 8, 64):
        yield uniform(rows, 2 * K, target=Target(extra=2.5), quick=rows == 64)


@suite("FlashInfer-Bench's indexer batches", _EVERYONE, Goal("indexer batches: mean us", "us", 5, 3, mean=True))
def dsa() -> Iterator[Case]:
    for line, lengths in enumerate(workload("dsa_topk_indexer")):
        yield Case(f"dsa-{line:02}-b{len(lengths)}", lengths, quick=line % 16 == 7)


@suite(
    "Hard score patterns against normal scores",
    ("kvsieve",),
    Goal("hard patterns in decode: time against normal scores", "slowdown", 2.0, 1.2, cases=["*/*"]),
)
def hard() -> Iterator[Case]:
    for rows, length in ((1, 32 * K), (1, 128 * K), (8, 32 * K), (64, 32 * K), (1, M)):
        for pattern in (NORMAL, *PATTERNS):
            yield uniform(rows, length, pattern=pattern, quick=(rows, length) == (1, 32 * K))


@suite(
    "The portable back end, forced",
    ("floor", "kvsieve", "kvsieve-wide"),
    Goal("portable decode: time against the floor", "slowdown", 2.5, 1.5, "floor", ["64x32K"]),
)
def portable() -> Iterator[Case]:
    tuned = uniform(64, 32 * K, target=Target(2.5), quick=True)
    for case in (uniform(1, 32 * K), uniform(8, 32 * K), tuned, replace(mooncake()[64], quick=False)):
        yield replace(case, device_type="cuda", backend="portable")


@suite(
    "The CPU back end against float32 PyTorch on the same threads",
    ("floor", "kvsieve", "torch"),
    Goal("CPU decode: speed against PyTorch", "speedup", 3.0, 8.0, "torch"),
)
def cpu() -> Iterator[Case]:
    yield uniform(8, 32 * K, device_type="cpu", quick=True)


@suite(
    "Host time of an eager call",
    ("kvsieve", "kvsieve-default"),
    Goal("index_topk: us on the host", "us", 20, 8),
    metric="host",
)
def host() -> Iterator[Case]:
    yield uniform(1, 64, quick=True)
    yield replace(mooncake()[8], device_type="cuda")


@suite(
    "Peak scratch memory",
    ("kvsieve-default", "kvsieve-wide-default"),
    Goal("decode: MiB of scratch memory", "MiB", 256),
    metric="scratch",
)
def scratch() -> Iterator[Case]:
    yield uniform(1, 4 * K, device_type="cuda", quick=True)
    yield replace(mooncake()[64], device_type="cuda")
    yield uniform(256, M, device_type="cuda", shared_pages=True)


@suite(
    "Shared prefixes: with groups against without",
    ("kvsieve-groups", "kvsieve", "chain", "flashinfer"),
    Goal("a common prefix: speed against no groups", "speedup", 2.0, 3.0, "kvsieve", ["64x100K-s96K"]),
    Goal("nothing shared: time against no groups", "slowdown", 1.03, against="kvsieve", cases=["64x100K"]),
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


@suite("Finding prefix groups, once a step", ("kvsieve-find-groups",))
def prefix_find() -> Iterator[Case]:
    yield with_prefix(uniform(64, 100 * K, quick=True), 96 * K)
    yield with_prefix(uniform(512, 32 * K), 28 * K)
    yield uniform(64, 100 * K)


@suite(
    "Causal prefill",
    ("kvsieve", "kvsieve-padded", "kvsieve-default", "kvsieve-flat", "chain", "flashinfer"),
    Goal("prefill, k = 2,048: mean speed against the chain", "speedup", 1.15, 1.5, "chain", ["*[KM]"], mean=True),
    Goal("prefill, k = 512: mean speed against the chain", "speedup", 1.15, 1.5, "chain", ["*[KM]-k512"], mean=True),
    Goal("prefill: speed against the chain on every shape", "speedup", 1.0, against="chain"),
    Goal("prefill on 128K keys: TFLOP/s", "TFLOP/s", 950, 1200, cases=["*on128K", "*on128K-k512"]),
    Goal("padded prefill: time against unpadded", "slowdown", 1.1, against="kvsieve", contender="kvsieve-padded"),
)
def prefill() -> Iterator[Case]:
    short, usual, long, longest = (causal(4 * K, keys, quick=keys == 32 * K) for keys in (8 * K, 32 * K, 128 * K, M))
    yield from with_both_k(short, usual, long, longest)
    yield from map(with_rows_alike, (usual, long))
    short, usual, long = (with_heads(case, 32) for case in (short, usual, long))
    yield from (with_rows_alike(short), usual, with_k(usual, 512), long, with_rows_alike(with_k(long, 512)))


@suite(
    "Prefill on scores that follow position, against normal scores",
    ("kvsieve",),
    Goal("rising or falling scores: time against normal ones", "slowdown", 1.5, 1.1, cases=["*/*"]),
)
def prefill_hard() -> Iterator[Case]:
    for case in with_both_k(*(causal(4 * K, keys, quick=keys == 32 * K) for keys in (8 * K, 32 * K, 128 * K))):
        for pattern in (NORMAL, "rising", "falling", "recency"):
            yield replace(case, pattern=pattern)


@suite(
    "Speculative decode",
    ("floor", "kvsieve", "kvsieve-wide", "chain", "chain-wide", "flashinfer"),
    Goal("2 rows a request: time against 1", "slowdown", 1.15, 1.05, cases=["*-n2"]),
    Goal("4 rows a request: time against 1", "slowdown", 1.9, 1.4, cases=["*-n4"]),
    Goal("speculative decode: speed against the chain on every shape", "speedup", 1.0, against="chain"),
)
def speculative() -> Iterator[Case]:
    for plain in with_both_k(uniform(64, 32 * K, quick=True)):
        yield plain
        for rows in (2, 3, 4, 6, 8):
            yield replace(drafted(plain, rows), baseline=plain.name, quick=plain.quick and rows in (2, 4))
    real = mooncake()
    yield from (with_heads(drafted(real[rows], 4), 32) for rows in _SAMPLE_BATCHES)


@suite(
    "Mixed batches against their parts called apart",
    ("kvsieve", "kvsieve-apart"),
    Goal("mixed batches: speed against their parts", "speedup", 1.0, against="kvsieve-apart"),
    rivals=("kvsieve-apart",),
)
def mixed() -> Iterator[Case]:
    yield from with_both_k(
        joined(uniform(8, 128 * K), causal(128, 8 * K)),
        joined(uniform(64, 32 * K), causal(512, 32 * K), quick=True),
        joined(drafted(uniform(64, 32 * K), 4), causal(K, 8 * K)),
        joined(mooncake()[64], causal(2 * K, 32 * K), causal(2 * K, 4 * K)),
    )


@suite(
    "FP4 against FP8",
    ("floor", "kvsieve"),
    Goal("FP4 decode: speed against FP8", "speedup", 1.2, 1.7, cases=["64x128K*-fp4"]),
)
def fp4() -> Iterator[Case]:
    for fp8 in with_both_k(uniform(64, 128 * K, quick=True), causal(4 * K, 32 * K)):
        yield fp8
        yield replace(fp8, shape=f"{fp8.shape}-fp4", format="fp4", baseline=fp8.name)


@suite(
    "Scores alone",
    ("kvsieve-scores", "kvsieve-scores-flat", "deepgemm"),
    Goal("decode scores: speed against DeepGEMM", "speedup", 0.95, 1.15, "deepgemm", ["*x*", "mooncake*"]),
    Goal("prefill scores: speed against DeepGEMM", "speedup", 0.95, 1.15, "deepgemm", ["*[0-9]on*"]),
    rivals=("deepgemm",),
)
def scores() -> Iterator[Case]:
    yield from (uniform(1, 128 * K), uniform(8, 32 * K), uniform(64, 32 * K), uniform(64, 128 * K), mooncake()[64])
    yield drafted(uniform(64, 32 * K), 2)
    yield from (causal(4 * K, keys, quick=keys == 32 * K) for keys in (8 * K, 32 * K, 128 * K))
    yield causal(K, M)


@suite(
    "Prefill on the portable back end, forced",
    ("kvsieve", "kvsieve-flat"),
    Goal("portable prefill: TFLOP/s", "TFLOP/s", 250, 450),
)
def prefill_portable() -> Iterator[Case]:
    for case in with_both_k(causal(4 * K, 32 * K, quick=True), causal(4 * K, 128 * K)):
        yield replace(case, device_type="cuda", backend="portable")


@suite(
    "Peak scratch memory in prefill",
    ("kvsieve-default", "kvsieve-flat-default"),
    Goal("prefill: MiB of scratch memory", "MiB", 256),
    metric="scratch",
)
def prefill_scratch() -> Iterator[Case]:
    yield causal(4 * K, 32 * K, device_type="cuda", quick=True)
    yield causal(16 * K, M, device_type="cuda")
