"""The suites of dense attention."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from ..harness.case import Case
from ..harness.report import Goal
from ..harness.shapes import K, causal, drafted, joined, uniform, workload
from ..harness.suite import suite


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
