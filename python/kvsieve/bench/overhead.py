"""The suites of what a call costs beside its kernels' time. Each has cases of several families."""

from collections.abc import Iterator
from dataclasses import replace

from .attention.suites import attending
from .harness.case import Case
from .harness.shapes import K, M, causal, mooncake, uniform, with_k
from .harness.suite import suite
from .selection.suites import given
from .sparse.suites import picking


def _topk(rows: int, length: int, k: int) -> Case:
    case = with_k(given(rows, length), k)
    return replace(case, shape=f"{case.shape}-topk")


@suite(
    "Host time of an eager call",
    (
        "kvsieve",
        "kvsieve-topk",
        "kvsieve-mla",
        "kvsieve-sparse",
        "kvsieve-default",
        "flashinfer-mla",
        "flashmla",
        "flashmla-sparse",
    ),
    metric="host",
    rivals=(),
)
def host() -> Iterator[Case]:
    tiny = uniform(1, 64, quick=True)
    yield from (tiny, replace(mooncake()[8], device_type="cuda"))
    yield from (replace(_topk(1, 64, 16), quick=True), attending(tiny, 64), picking(tiny))


@suite("Peak scratch memory of a call without a workspace", ("kvsieve-default",), metric="scratch", rivals=())
def scratch() -> Iterator[Case]:
    prompt = causal(4 * K, 32 * K)
    cases = (
        *(uniform(1, 4 * K, quick=True), mooncake()[64], uniform(256, M, shared_pages=True)),
        *(prompt, causal(16 * K, M)),
        *(replace(_topk(8, M, 8 * K), quick=True), _topk(1, 16 * M, 8 * K), _topk(4 * K, 128 * K, 8 * K)),
        *(attending(uniform(64, 8 * K, quick=True), 64), attending(uniform(1, 512 * K), 64, heads=128)),
        *(picking(uniform(64, 32 * K, quick=True), 128), picking(prompt, 128)),
    )
    for case in cases:
        yield replace(case, device_type="cuda")
