"""The chain that an engine runs by default: DeepGEMM's scores, and then SGLang's top-k v2.

What an engine does once for all layers happens outside the timed region: DeepGEMM's schedule and the top-k's plan.
So does gathering a prompt's keys.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from ..harness import peers
from ..harness.case import PAGE_SIZE, Case
from ..harness.contender import Call
from ..harness.environment import environment
from .inputs import ALL_ROWS, Batch

Scorer = Callable[[Tensor, slice], Tensor]  # takes one of a batch's layers, and one of the batch's chunks

_MAX_CHUNK_SCORES = 1 << 30  # 4 GiB: at 1M keys that is still several waves of blocks
_DEEPGEMM_HEADS = (32, 64)
_SGLANG_MAX_K = 2048
_FLASHINFER_ALGORITHMS = ("filtered", "multi_cta")


def _deepgemm_takes(case: Case) -> bool:
    """Its kernels for Hopper know no FP4, and one size of page."""
    return case.format == "fp8" and case.heads in _DEEPGEMM_HEADS and case.page_size == PAGE_SIZE


def _flat_scorer(batch: Batch, q: Tensor) -> Scorer:
    score = partial(peers.deep_gemm().fp8_fp4_mqa_logits, max_seqlen_k=batch.width)
    keys, starts = batch.flat_keys(), torch.zeros_like(batch.seq_lens)
    return lambda layer, rows: score(
        (q[rows], None), keys[layer], batch.weights[rows], starts[rows], batch.seq_lens[rows]
    )


def _paged_scorer(batch: Batch, q: Tensor, table: Tensor, next_n: int) -> Scorer:
    """Each `next_n` neighbouring rows are a request to DeepGEMM, and share one read of their keys."""
    deep_gemm = peers.deep_gemm()
    queries, lengths = q.unflatten(0, (-1, next_n)), batch.seq_lens.view(-1, next_n)
    lines, width = table[batch.request_of_row[::next_n]], table.shape[1] * PAGE_SIZE
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())

    def score(layer: Tensor, _: slice) -> Tensor:
        scores = deep_gemm.fp8_fp4_paged_mqa_logits(
            (queries, None), layer, batch.weights, lengths, lines, schedule, width
        )
        return peers.with_row_stride(scores)

    return score


def _scorers(batch: Batch, table: Tensor) -> dict[str, Scorer]:
    """The flat kernel on a prompt, and otherwise the paged one, through calls that DeepGEMM 0.1 and 0.2 both have.

    On Hopper, SGLang passes speculative rows one by one. The kernel can also take them in pairs, so both are timed.
    """
    if not _deepgemm_takes(batch.case):
        return {}
    assert isinstance(batch.q, Tensor)
    if batch.case.is_one_prompt:
        return {"": _flat_scorer(batch, batch.q)}
    if any(len(rows) % 2 for rows in batch.case.requests):
        return {"": _paged_scorer(batch, batch.q, table, 1)}
    return {way: _paged_scorer(batch, batch.q, table, next_n) for way, next_n in (("singly", 1), ("in pairs", 2))}


def _chunks(batch: Batch) -> list[slice]:
    """The rows that are scored and selected together. Engines cut a prompt up to bound its score matrix."""
    step = max(_MAX_CHUNK_SCORES // batch.longest, 1) if batch.case.is_one_prompt else batch.rows
    return [slice(first, first + step) for first in range(0, batch.rows, step)]


def _chained(batch: Batch, score: Scorer, select: Callable[[Tensor, slice, Tensor], object]) -> Call:
    out, chunks = batch.new_picks(), _chunks(batch)

    def call(layer: Tensor) -> Tensor:
        for rows in chunks:
            select(score(layer, rows), rows, out[rows])
        return out

    return call


def scores_alone(batch: Batch) -> dict[str, Call]:
    def call(score: Scorer, layer: Tensor) -> Tensor:
        return score(layer, ALL_ROWS)

    return {way: partial(call, score) for way, score in _scorers(batch, batch.table).items()}


def chain(batch: Batch, *, wide: bool = False) -> dict[str, Call]:
    """The table's width is that of the scores, by which the top-k chooses its kernels."""
    table = batch.wide_table if wide else batch.table
    if batch.case.k > _SGLANG_MAX_K or not (scorers := _scorers(batch, table)):
        return {}
    ops, seq_lens = peers.sglang_topk(), batch.seq_lens
    if batch.case.is_one_prompt:
        starts = torch.zeros_like(seq_lens)

        def select(scores: Tensor, rows: slice, out: Tensor) -> None:
            ops.topk_transform_packed_v2(
                scores, seq_lens[rows], table, out, PAGE_SIZE,
                row_starts=starts[rows], row_to_batch=batch.request_of_row[rows],
            )  # fmt: skip
    else:
        lines, plan = table[batch.request_of_row], ops.plan_topk_v2(seq_lens)

        def select(scores: Tensor, rows: slice, out: Tensor) -> None:
            ops.topk_transform_paged_v2(scores, seq_lens, lines, out, PAGE_SIZE, plan)

    return {way: _chained(batch, score, select) for way, score in scorers.items()}


def with_flashinfer(batch: Batch) -> dict[str, Call]:
    """FlashInfer-Bench's baseline: the same scores, and then FlashInfer's top-k."""
    top_k = partial(import_module("flashinfer").top_k_page_table_transform, page_size=PAGE_SIZE)

    def select(algorithm: str, scores: Tensor, rows: slice, out: Tensor) -> None:
        lines = None if batch.q_indptr is None else batch.request_of_row[rows]
        with environment("FLASHINFER_TOPK_ALGO", algorithm):
            top_k(scores, batch.table, batch.seq_lens[rows], batch.case.k, lines, out=out)

    return {
        f"{algorithm} {way}".strip(): _chained(batch, score, partial(select, algorithm))
        for way, score in _scorers(batch, batch.table).items()
        for algorithm in _FLASHINFER_ALGORITHMS
    }
