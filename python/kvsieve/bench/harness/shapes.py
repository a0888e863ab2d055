"""Batches of rows, from which the suites make their cases."""

import json
from dataclasses import replace
from importlib import resources
from typing import Any

from .case import Case

K = 1 << 10
M = 1 << 20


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


def with_prefix(case: Case, keys: int, family: int | None = None) -> Case:
    """A decode batch whose requests share leading keys: all of them, as in 64x100K-s96K, or by families: -s28K-f8."""
    shape = f"{case.shape}-s{_size(keys)}" + (f"-f{family}" if family else "")
    return replace(case, shape=shape, prefix=keys, family=family or len(case.seq_lens))


def joined(*parts: Case, **conditions: Any) -> Case:
    """The requests of several cases in one batch."""
    seq_lens = tuple(length for part in parts for length in part.seq_lens)
    request_rows = tuple(len(rows) for part in parts for rows in part.requests)
    return Case("+".join(part.shape for part in parts), seq_lens, request_rows, **conditions)


def with_heads(case: Case, heads: int) -> Case:
    return replace(case, shape=f"{case.shape}-h{heads}", heads=heads, quick=False)


def with_k(case: Case, k: int) -> Case:
    return replace(case, shape=f"{case.shape}-k{k}", k=k)


def with_rows_alike(case: Case) -> Case:
    return replace(case, shape=f"{case.shape}-alike", alike=True, quick=False)


def compressed(case: Case) -> Case:
    """A decode batch with one key for every four tokens, as V4 has, named like mooncake-b8-c4."""
    return replace(case, shape=f"{case.shape}-c4", seq_lens=tuple(length // 4 for length in case.seq_lens))


def with_both_k(*cases: Case) -> list[Case]:
    """The cases, and then each with k = 512, named like 8x32K-k512."""
    return [*cases, *(replace(with_k(case, 512), quick=False) for case in cases)]
