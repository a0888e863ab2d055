"""The peers' selection kernels, each with its tables and plans made outside the timed region."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from ..case import PAGE_SIZE
from ..contender import Call
from ..environment import environment
from ..peers import FLASHINFER_ALGORITHMS
from .inputs import BLOCK_SIZE, ScoreBatch

_SGLANG_OPS = "sglang.kernels.ops.attention"
_FAST_TOPK_K = 2048
_JIT_V1_MAX_K = 1024


def flashinfer(batch: ScoreBatch) -> dict[str, Call]:
    top_k = import_module("flashinfer").top_k_page_table_transform
    out = batch.new_picks()

    def select(algorithm: str, scores: Tensor) -> Tensor:
        with environment("FLASHINFER_TOPK_ALGO", algorithm):
            top_k(scores, batch.table, batch.seq_lens, batch.case.k, page_size=PAGE_SIZE, out=out)
        return out

    return {algorithm: partial(select, algorithm) for algorithm in FLASHINFER_ALGORITHMS}


def sglang(batch: ScoreBatch) -> dict[str, Call]:
    if batch.case.k != _FAST_TOPK_K:
        return {}
    top_k = import_module("sgl_kernel").fast_topk_transform_fused
    slot_table = batch.slot_table()
    q_indptr = torch.arange(batch.rows + 1, dtype=torch.int32, device=batch.device)
    return {"": lambda scores: top_k(scores, batch.seq_lens, slot_table, q_indptr, batch.case.k)}


def sglang_jit(batch: ScoreBatch) -> dict[str, Call]:
    """The kernels that earlier versions of SGLang call `topk_transform_512` and `topk_transform_512_v2`."""
    ops = import_module(f"{_SGLANG_OPS}.dsv4.topk")
    out, plan = batch.new_picks(), ops.plan_topk_v2(batch.seq_lens)

    def v1(scores: Tensor) -> Tensor:
        ops.topk_transform_paged(scores, batch.seq_lens, batch.table, out, PAGE_SIZE)
        return out

    def v2(scores: Tensor) -> Tensor:
        ops.topk_transform_paged_v2(scores, batch.seq_lens, batch.table, out, PAGE_SIZE, plan)
        return out

    return {"v1": v1, "v2": v2} if batch.case.k <= _JIT_V1_MAX_K else {"v2": v2}


def minimax_arguments(batch: ScoreBatch) -> tuple[Tensor, Tensor, Tensor, int, int, int]:
    """Those that follow the scores in `minimax_decode_topk_page_table`, SGLang's and ours."""
    slot_ids = torch.arange(batch.rows, device=batch.device)
    return batch.seq_lens, batch.slot_table(), slot_ids, BLOCK_SIZE, batch.case.k, PAGE_SIZE


def sglang_minimax(batch: ScoreBatch) -> dict[str, Call]:
    top_k = import_module(f"{_SGLANG_OPS}.minimax_decode_topk").minimax_decode_topk_page_table
    arguments = minimax_arguments(batch)
    return {"": lambda scores: top_k(scores, *arguments)}
