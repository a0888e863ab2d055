"""The kernels that engines chain today. They are imported if they are installed, and given their best case."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from .case import PAGE_SIZE
from .environment import environment
from .inputs import Batch

PACKAGES = {"deep_gemm": "sgl-deep-gemm", "flashinfer": "flashinfer-python", "sgl_kernel": "sglang-kernel"}

Call = Callable[[Tensor], Tensor]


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


def _deepgemm_scorer(batch: Batch) -> Call:
    """What an engine calls: the flat kernel on a prompt, and the paged one on decode rows.

    The prompt's keys are gathered here, outside the timed region, and so is the paged kernel's schedule made.
    """
    deep_gemm = importlib.import_module("deep_gemm")
    q, weights, seq_lens = batch.q, batch.weights, batch.seq_lens
    if not isinstance(q, Tensor):
        raise ValueError("the peers are timed on FP8 keys only")
    if batch.case.is_one_prompt:
        keys, starts = batch.flat_keys(), torch.zeros_like(seq_lens)
        return lambda layer: deep_gemm.fp8_mqa_logits(q, keys[layer], weights, starts, seq_lens, clean_logits=False)

    queries, lengths, table = q.unsqueeze(1), seq_lens.unsqueeze(1), batch.table[batch.request_of_row]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    width = table.shape[1] * PAGE_SIZE
    return lambda layer: deep_gemm.fp8_paged_mqa_logits(
        queries, layer, weights, lengths, table, schedule, width, clean_logits=False
    )


def deepgemm(batch: Batch) -> dict[str, Call]:
    return {"": _deepgemm_scorer(batch)}


def flashinfer(batch: Batch) -> dict[str, Call]:
    top_k = importlib.import_module("flashinfer").top_k_page_table_transform
    score = _deepgemm_scorer(batch)
    out = batch.new_picks()
    lines = None if batch.q_indptr is None else batch.request_of_row

    def chain(algorithm: str, layer: Tensor) -> Tensor:
        with environment("FLASHINFER_TOPK_ALGO", algorithm):
            top_k(score(layer), batch.table, batch.seq_lens, batch.case.k, lines, page_size=PAGE_SIZE, out=out)
        return out

    return {algorithm: partial(chain, algorithm) for algorithm in ("filtered", "multi_cta")}


def sglang(batch: Batch) -> dict[str, Call]:
    top_k = importlib.import_module("sgl_kernel").fast_topk_transform_fused
    score = _deepgemm_scorer(batch)
    positions = torch.arange(batch.table.shape[1] * PAGE_SIZE, device=batch.device).expand(batch.rows, -1)
    slot_table = batch.slots(positions).int()  # SGLang keeps a table with an entry for each key
    q_indptr = torch.arange(batch.rows + 1, dtype=torch.int32, device=batch.device)
    return {"": lambda layer: top_k(score(layer), batch.seq_lens, slot_table, q_indptr, batch.case.k)}
