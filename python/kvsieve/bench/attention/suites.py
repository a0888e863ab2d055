"""The suites of dense attention."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from ..harness.case import Case
from ..harness.shapes import K, causal, drafted, joined, uniform, workload
from ..harness.suite import suite


def attending(case: Case, page_size: int, heads: int = 16, **conditions: Any) -> Case:
    """Attention by the case's rows over all the keys that they see, named like 64x8K-p64 or 64x8K-n2-h128-p1."""
    shape = f"{case.shape}{'' if heads == 16 else f'-h{heads}'}-p{page_size}"
    return replace(case, shape=shape, job="attention", format="latent", page_size=page_size, heads=heads, **conditions)


def _recorded(shape: str, rows: Case) -> Case:
    """A batch as FlashInfer-Bench runs it."""
    return replace(attending(rows, 1, apart=True), shape=shape)


_MLA_PEER = "flashinfer-mla"
_MLA = ("kvsieve-mla", _MLA_PEER)


@suite("Attention: FlashInfer-Bench's prefill batches", _MLA, rivals=(_MLA_PEER,))
def mla_prefill() -> Iterator[Case]:
    batches = zip(workload("mla_paged_prefill", "q_lens"), workload("mla_paged_prefill", "kv_lens"), strict=True)
    for line, (rows, lengths) in enumerate(batches):
        yield _recorded(
            f"prefill-{line:02}-t{sum(rows)}", joined(*map(causal, rows, lengths), quick=line in (9, 10, 12))
        )


@suite("Attention: FlashInfer-Bench's decode batches", ("floor", *_MLA), rivals=(_MLA_PEER,))
def mla_decode() -> Iterator[Case]:
    for line, lengths in enumerate(workload("mla_paged_decode", "kv_lens")):
        yield _recorded(f"decode-{line:02}-b{len(lengths)}", Case("", lengths, quick=line in (1, 8, 23)))


@suite("Attention: decode on long requests", ("floor", *_MLA, "flashmla"), rivals=(_MLA_PEER, "flashmla"))
def mla_long() -> Iterator[Case]:
    many = uniform(64, 8 * K)
    for rows, page_size in product((many, uniform(1, 128 * K)), (1, 64)):
        yield attending(rows, page_size, quick=rows is many)
    yield from (attending(drafted(many, rows), 64) for rows in (2, 4))
    yield attending(many, 64, heads=128)
    yield attending(drafted(many, 2), 64, heads=128, quick=True)


@suite(
    "Attention on the CPU against PyTorch on the same threads",
    ("floor", "kvsieve-mla", "torch-mla"),
    rivals=("torch-mla",),
)
def mla_cpu() -> Iterator[Case]:
    for page_size in (1, 64):
        yield attending(uniform(8, 4 * K), page_size, device_type="cpu", quick=page_size == 64)
