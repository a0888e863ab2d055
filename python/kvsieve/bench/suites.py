"""The registry of suites. To add one, write a function that yields its cases and decorate it with `@suite`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import resources
from itertools import product
from typing import Any

from .case import NORMAL, Case, Metric, Target
from .patterns import PATTERNS
from .report import RIVALS, Goal

K = 1 << 10
M = 1 << 20

CaseSource = Callable[[], Iterator[Case]]


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    metric: Metric
    contenders: tuple[str, ...]
    rivals: tuple[str, ...]  # the contenders that ours are compared with
    goals: tuple[Goal, ...]
    cases: CaseSource


SUITES: dict[str, Suite] = {}


def suite(
    title: str, contenders: tuple[str, ...], *goals: Goal, metric: Metric = "time", rivals: tuple[str, ...] = RIVALS
) -> Callable[[CaseSource], CaseSource]:
    """Registers a suite under the name of the function that yields its cases."""

    def register(cases: CaseSource) -> CaseSource:
        SUITES[cases.__name__] = Suite(cases.__name__, title, metric, contenders, rivals, goals, cases)
        return cases

    return register


def workload(name: str, lengths: str = "seq_lens") -> list[tuple[int, ...]]:
    """The lengths of each batch in a file of workloads/."""
    text = (resources.files("kvsieve.bench") / "workloads" / f"{name}.jsonl").read_text()
    return [tuple(json.loads(line)[lengths]) for line in text.splitlines()]


def mooncake() -> dict[int, Case]:
    """Real decode batches, by their number of rows."""
    return {
        len(lengths): Case(f"mooncake-b{len(lengths)}", lengths, quick=len(lengths) in (8, 64))
        for lengths in workload("mooncake_decode")
    }


def _size(length: int) -> str:
    return f"{length // M}M" if length % M == 0 else f"{length // K}K" if length % K == 0 else str(length)


def uniform(rows: int, length: int, **conditions: Any) -> Case:
    """A batch of equally long rows, named like 8x32K."""
    return Case(f"{rows}x{_size(length)}", (length,) * rows, **conditions)


def causal(rows: int, length: int, **conditions: Any) -> Case:
    """The last rows of one causal prompt, named like 4096on32K."""
    return Case(f"{rows}on{_size(length)}", tuple(range(length - rows + 1, length + 1)), (rows,), **conditions)


def drafted(case: Case, rows: int) -> Case:
    """A decode batch in which each request has this many causal rows, named like 64x32K-n4."""
    seq_lens = tuple(length - back for length in case.seq_lens for back in reversed(range(rows)))
    return replace(case, shape=f"{case.shape}-n{rows}", seq_lens=seq_lens, request_rows=(rows,) * len(case.seq_lens))


def joined(*parts: Case, **conditions: Any) -> Case:
    """The requests of several cases in one batch."""
    seq_lens = tuple(length for part in parts for length in part.seq_lens)
    request_rows = tuple(len(rows) for part in parts for rows in part.requests)
    return Case("+".join(part.shape for part in parts), seq_lens, request_rows, **conditions)


def with_both_k(*cases: Case) -> list[Case]:
    """The cases, and then each with k = 512, named like 8x32K-k512."""
    return [*cases, *(replace(case, shape=f"{case.shape}-k512", k=512, quick=False) for case in cases)]


_EVERYONE = (
    *("floor", "kvsieve", "kvsieve-wide", "kvsieve-default", "kvsieve-wide-default"),
    *("torch", "deepgemm", "flashinfer", "sglang"),
)


@suite("Decode: real batches and a grid of shapes", _EVERYONE)
def decode() -> Iterator[Case]:
    real = mooncake()
    grid = [
        uniform(rows, length, quick=(rows, length) in ((1, 4 * K), (1, 128 * K), (64, 32 * K)))
        for rows in (1, 8, 64, 256)
        for length in (4 * K, 32 * K, 128 * K)
    ]
    fewer_heads = [
        replace(case, shape=f"{case.shape}-h32", heads=32, quick=False)
        for case in (real[64], uniform(1, 128 * K), uniform(64, 32 * K))
    ]
    for case in (*real.values(), *grid, uniform(1, M), *fewer_heads):
        yield replace(case, target=Target(1.15 if case.num_keys > 4 * M else 1.10, 10.0))


@suite("Short rows: none above k", _EVERYONE)
def short() -> Iterator[Case]:
    for rows in (1, 8, 64):
        yield uniform(rows, 2 * K, target=Target(extra=2.5), quick=rows == 64)


@suite("FlashInfer-Bench's indexer batches", _EVERYONE)
def dsa() -> Iterator[Case]:
    for line, lengths in enumerate(workload("dsa_topk_indexer")):
        yield Case(f"dsa-{line:02}-b{len(lengths)}", lengths, quick=line % 16 == 7)


@suite("Hard score patterns against normal scores", ("kvsieve",))
def hard() -> Iterator[Case]:
    for rows, length in ((1, 32 * K), (1, 128 * K), (8, 32 * K), (64, 32 * K), (1, M)):
        for pattern in (NORMAL, *PATTERNS):
            yield uniform(rows, length, pattern=pattern, quick=(rows, length) == (1, 32 * K))


@suite("The portable back end, forced", ("floor", "kvsieve", "kvsieve-wide", "torch"))
def portable() -> Iterator[Case]:
    tuned = uniform(64, 32 * K, target=Target(2.5), quick=True)
    for case in (uniform(1, 32 * K), uniform(8, 32 * K), tuned, replace(mooncake()[64], quick=False)):
        yield replace(case, device_type="cuda", backend="portable")


@suite("The CPU back end against float32 PyTorch on the same threads", ("floor", "kvsieve", "torch"))
def cpu() -> Iterator[Case]:
    yield uniform(8, 32 * K, device_type="cpu", quick=True)


@suite("Host time of an eager call", ("kvsieve", "kvsieve-default"), metric="host")
def host() -> Iterator[Case]:
    yield uniform(1, 64, quick=True)
    yield replace(mooncake()[8], device_type="cuda")


@suite("Peak scratch memory", ("kvsieve-default", "kvsieve-wide-default"), metric="scratch")
def scratch() -> Iterator[Case]:
    yield uniform(1, 4 * K, device_type="cuda", quick=True)
    yield replace(mooncake()[64], device_type="cuda")
    yield uniform(256, M, device_type="cuda", shared_pages=True)


@suite(
    "Causal prefill",
    ("kvsieve", "kvsieve-default", "kvsieve-flat", "flashinfer"),
    Goal("prefill, k = 2,048: mean speed against the chain", "speedup", 1.15, 1.5, "flashinfer", ["*[KM]"], mean=True),
    Goal("prefill, k = 512: mean speed against the chain", "speedup", 1.15, 1.5, "flashinfer", ["*-k512"], mean=True),
    Goal("prefill: speed against the chain on every shape", "speedup", 1.0, against="flashinfer"),
    Goal("prefill on 128K keys: TFLOP/s", "TFLOP/s", 950, 1200, cases=["*on128K*"]),
)
def prefill() -> Iterator[Case]:
    yield from with_both_k(*(causal(4 * K, keys, quick=keys == 32 * K) for keys in (8 * K, 32 * K, 128 * K, M)))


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
    "Speculative decode against one row a request",
    ("floor", "kvsieve"),
    Goal("2 rows a request: time against 1", "slowdown", 1.15, 1.05, cases=["*-n2"]),
    Goal("4 rows a request: time against 1", "slowdown", 1.9, 1.4, cases=["*-n4"]),
)
def speculative() -> Iterator[Case]:
    for plain in with_both_k(uniform(64, 32 * K, quick=True)):
        yield plain
        for rows in (2, 3, 4, 6, 8):
            yield replace(drafted(plain, rows), baseline=plain.name, quick=plain.quick and rows in (2, 4))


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


def given(rows: int, length: int, **conditions: Any) -> Case:
    """Equally long rows of float32 scores."""
    return uniform(rows, length, job="topk", format="float32", **conditions)


def with_k(case: Case, k: int) -> Case:
    return replace(case, shape=f"{case.shape}-k{k}", k=k)


def minimax_blocks(rows: int, blocks: int, **conditions: Any) -> Case:
    """Requests with four heads of block scores, named like 8x4K-blocks."""
    case = replace(given(rows, blocks, **conditions), job="minimax", heads=4, k=16)
    return replace(case, shape=f"{case.shape}-blocks")


_TOPK_RIVALS = ("flashinfer-topk", "sglang-topk", "sglang-jit")


@suite(
    "Selection on given scores",
    ("floor", "kvsieve-topk", "kvsieve-topk-default", *_TOPK_RIVALS),
    Goal("topk: mean speed against FlashInfer", "speedup", 1.5, 2.5, "flashinfer-topk", mean=True),
    Goal("topk: speed against FlashInfer on every shape", "speedup", 1.0, against="flashinfer-topk"),
    Goal("topk: mean speed against SGLang's prebuilt kernel", "speedup", None, 1.5, "sglang-topk", ["*[KM]"], True),
    Goal("topk: mean speed against SGLang's JIT kernels", "speedup", None, 1.5, "sglang-jit", mean=True),
    Goal("topk on 4096x128K: time against one read", "slowdown", 1.5, 1.1, "floor", ["4096x128K*"]),
    rivals=_TOPK_RIVALS,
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


def attending(case: Case, page_size: int, heads: int = 16, **conditions: Any) -> Case:
    """Attention by the case's rows over all the keys that they see, named like 64x8K-p64 or 64x8K-n2-h128-p1."""
    shape = f"{case.shape}{'' if heads == 16 else f'-h{heads}'}-p{page_size}"
    return replace(case, shape=shape, job="attention", format="latent", page_size=page_size, heads=heads, **conditions)


def _recorded(shape: str, rows: Case) -> Case:
    """A batch as FlashInfer-Bench runs it."""
    return replace(attending(rows, 1, apart=True), shape=shape)


def recorded_decode() -> list[Case]:
    return [
        _recorded(f"decode-{line:02}-b{len(lengths)}", Case("", lengths, quick=line in (1, 8, 23)))
        for line, lengths in enumerate(workload("mla_paged_decode", "kv_lens"))
    ]


def recorded_prefill() -> list[Case]:
    batches = zip(workload("mla_paged_prefill", "q_lens"), workload("mla_paged_prefill", "kv_lens"), strict=True)
    return [
        _recorded(f"prefill-{line:02}-t{sum(rows)}", joined(*map(causal, rows, lengths), quick=line in (9, 10, 12)))
        for line, (rows, lengths) in enumerate(batches)
    ]


def _attention_samples() -> list[Case]:
    """One case of each kind."""
    return [
        recorded_decode()[8],
        replace(recorded_prefill()[10], quick=False),
        attending(uniform(64, 8 * K), 1),
        attending(uniform(1, 128 * K), 64),
        attending(drafted(uniform(64, 8 * K), 2), 64, heads=128),
        attending(causal(8 * K, 8 * K), 1),
    ]


_MLA_PEER = "flashinfer-mla"
_MLA = ("kvsieve-mla", "kvsieve-mla-default", _MLA_PEER)


def _error_goal(work: str) -> Goal:
    return Goal(f"{work}: error against FlashInfer's", "error", 1.5, against=_MLA_PEER)


def _recorded_goals(work: str) -> tuple[Goal, ...]:
    return (
        Goal(f"{work}: mean speed against FlashInfer", "speedup", 1.2, 2, _MLA_PEER, mean=True),
        Goal(f"{work}: speed against FlashInfer on every batch", "speedup", 0.9, against=_MLA_PEER),
        _error_goal(work),
    )


@suite(
    "Attention: FlashInfer-Bench's prefill batches",
    _MLA,
    *_recorded_goals("MLA prefill"),
    Goal("MLA prefill above 1,000 rows: mean speed", "speedup", 1.0, 1.2, _MLA_PEER, ["*-t????*"], mean=True),
    rivals=(_MLA_PEER,),
)
def mla_prefill() -> Iterator[Case]:
    yield from recorded_prefill()


@suite(
    "Attention: FlashInfer-Bench's decode batches",
    ("floor", *_MLA),
    *_recorded_goals("MLA decode"),
    rivals=(_MLA_PEER,),
)
def mla_decode() -> Iterator[Case]:
    yield from recorded_decode()


@suite(
    "Attention: decode on long requests",
    ("floor", *_MLA, "flashmla"),
    Goal("MLA on 64x8K: speed against FlashInfer", "speedup", 1.0, against=_MLA_PEER, cases=["64x8K-p*"]),
    Goal("MLA on 64x8K: speed against the read floor", "speedup", None, 0.97, "floor", ["64x8K-p*"]),
    Goal("MLA, 128 heads and 2 rows: speed against FlashMLA", "speedup", 0.9, 1.1, "flashmla", ["*-n2-h128-*"]),
    _error_goal("MLA on long requests"),
    rivals=(_MLA_PEER, "flashmla"),
)
def mla_long() -> Iterator[Case]:
    many = uniform(64, 8 * K)
    for rows, page_size in product((many, uniform(1, 128 * K)), (1, 64)):
        yield attending(rows, page_size, quick=rows is many)
    yield from (attending(drafted(many, rows), 64) for rows in (2, 4))
    yield attending(many, 64, heads=128)
    yield attending(drafted(many, 2), 64, heads=128, quick=True)


@suite(
    "Attention: one causal prompt",
    _MLA,
    Goal("MLA on a prompt: speed against FlashInfer", "speedup", 0.95, against=_MLA_PEER),
    Goal("MLA on a prompt: TFLOP/s", "TFLOP/s", 551, 690),
    _error_goal("MLA on a prompt"),
    rivals=(_MLA_PEER,),
)
def mla_causal() -> Iterator[Case]:
    for page_size in (1, 64):
        yield attending(causal(8 * K, 8 * K), page_size, quick=page_size == 1)


@suite(
    "Attention: batch-invariant, and through the drop-in wrapper",
    ("kvsieve-mla-invariant", "kvsieve-mla-wrapper", "kvsieve-mla"),
    rivals=("kvsieve-mla",),
)
def mla_options() -> Iterator[Case]:
    yield from _attention_samples()


@suite("Attention on the portable back end, forced", ("floor", "kvsieve-mla", _MLA_PEER), rivals=(_MLA_PEER,))
def mla_portable() -> Iterator[Case]:
    for case in _attention_samples():
        yield replace(case, device_type="cuda", backend="portable")


@suite(
    "Attention on the CPU against PyTorch on the same threads",
    ("floor", "kvsieve-mla", "torch-mla"),
    Goal("MLA on the CPU: speed against PyTorch", "speedup", 2, 5, "torch-mla"),
    rivals=("torch-mla",),
)
def mla_cpu() -> Iterator[Case]:
    for page_size in (1, 64):
        yield attending(uniform(8, 4 * K), page_size, device_type="cpu", quick=page_size == 64)


@suite(
    "Host time of an eager attention call",
    ("kvsieve-mla", "kvsieve-mla-default", "kvsieve-mla-wrapper", _MLA_PEER, "flashmla"),
    metric="host",
    rivals=(_MLA_PEER,),
)
def mla_host() -> Iterator[Case]:
    yield attending(uniform(1, 64), 64, quick=True)


@suite(
    "Peak scratch memory in attention",
    ("kvsieve-mla-default",),
    Goal("MLA: MiB of scratch memory", "MiB", 128),
    metric="scratch",
)
def mla_scratch() -> Iterator[Case]:
    for case in (*_attention_samples(), attending(uniform(1, 512 * K), 64, heads=128)):
        yield replace(case, device_type="cuda")
