"""The kernels that engines chain today. They are imported if they are installed, and given their best case."""

import importlib
import importlib.util
import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from .case import PAGE_SIZE, Case
from .contender import Call
from .environment import environment
from .inputs import ALL_ROWS, Batch

PACKAGES = {
    "deep_gemm": "sgl-deep-gemm",
    "flashinfer": "flashinfer-python",
    "flash_mla": "sgl-flash-mla",
    "sgl_kernel": "sglang-kernel",
    "sglang": "sglang",
}
FLASHINFER_ALGORITHMS = ("filtered", "multi_cta")

_MAX_CHUNK_SCORES = 1 << 30  # 4 GiB: at 1M keys that is still several waves of blocks
_MAX_NEXT_N = 2  # of DeepGEMM's paged kernel on Hopper
_DEEPGEMM_HEADS = (32, 64)


@cache
def import_problem(module: str) -> str | None:
    """Why a peer cannot run, or None if it can."""
    try:
        if importlib.util.find_spec(module) is None:
            return f"not installed (pip install {PACKAGES[module]})"
        importlib.import_module(module)
    except Exception as error:  # a binary built for another PyTorch fails in many ways
        return f"installed, but fails to import: {error}"
    return None


def describe(module: str) -> str:
    """A peer's version, or why it cannot run."""
    return import_problem(module) or str(getattr(importlib.import_module(module), "__version__", "unknown version"))


def _deepgemm_takes(case: Case) -> bool:
    """Its kernels for Hopper know no FP4, and one size of page."""
    return case.format == "fp8" and case.heads in _DEEPGEMM_HEADS and case.page_size == PAGE_SIZE


def _deepgemm_scorer(batch: Batch) -> Callable[..., Tensor]:
    """What an engine calls: the paged kernel on decode rows, and on a prompt the flat one, for all or some rows.

    Gathering the prompt's keys and making the paged kernel's schedule happen here, outside the timed region.
    """
    deep_gemm = importlib.import_module("deep_gemm")
    q, weights, seq_lens = batch.q, batch.weights, batch.seq_lens
    if not isinstance(q, Tensor):
        raise ValueError("the peers are timed on FP8 keys only")
    if batch.case.is_one_prompt:
        keys, starts = batch.flat_keys(), torch.zeros_like(seq_lens)
        return lambda layer, rows=ALL_ROWS: deep_gemm.fp8_mqa_logits(
            q[rows], keys[layer], weights[rows], starts[rows], seq_lens[rows], clean_logits=False
        )

    next_n = math.gcd(_MAX_NEXT_N, *map(len, batch.case.requests))
    queries, lengths = q.unflatten(0, (-1, next_n)), seq_lens.view(-1, next_n)
    table = batch.table[batch.request_of_row[::next_n]]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    return lambda layer, rows=ALL_ROWS: deep_gemm.fp8_paged_mqa_logits(
        queries, layer, weights, lengths, table, schedule, batch.width, clean_logits=False
    )


def _chunks(batch: Batch) -> list[slice]:
    """The rows that are scored and selected together. Engines cut a prompt up to bound its score matrix."""
    step = max(_MAX_CHUNK_SCORES // batch.longest, 1) if batch.case.is_one_prompt else batch.rows
    return [slice(first, first + step) for first in range(0, batch.rows, step)]


def deepgemm(batch: Batch) -> dict[str, Call]:
    return {"": _deepgemm_scorer(batch)}


def flashinfer(batch: Batch) -> dict[str, Call]:
    if not _deepgemm_takes(batch.case):
        return {}
    top_k = partial(importlib.import_module("flashinfer").top_k_page_table_transform, page_size=PAGE_SIZE)
    score = _deepgemm_scorer(batch)
    out = batch.new_picks()

    def chain(algorithm: str, layer: Tensor) -> Tensor:
        with environment("FLASHINFER_TOPK_ALGO", algorithm):
            for rows in _chunks(batch):
                lines = None if batch.q_indptr is None else batch.request_of_row[rows]
                top_k(score(layer, rows), batch.table, batch.seq_lens[rows], batch.case.k, lines, out=out[rows])
        return out

    return {algorithm: partial(chain, algorithm) for algorithm in FLASHINFER_ALGORITHMS}


def sglang(batch: Batch) -> dict[str, Call]:
    top_k = importlib.import_module("sgl_kernel").fast_topk_transform_fused
    score = _deepgemm_scorer(batch)
    positions = torch.arange(batch.width, device=batch.device).expand(batch.rows, -1)
    slot_table = batch.slots(positions).int()  # SGLang keeps a table with an entry for each key
    q_indptr = torch.arange(batch.rows + 1, dtype=torch.int32, device=batch.device)
    return {"": lambda layer: top_k(score(layer), batch.seq_lens, slot_table, q_indptr, batch.case.k)}
