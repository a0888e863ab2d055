"""The registry of what can be timed on a batch."""

import math
from functools import partial
from itertools import groupby
from typing import get_args

import torch
from torch import Tensor

import kvsieve

from .attention.contenders import ATTENTION_CONTENDERS
from .distributed.contenders import MERGE_CONTENDERS
from .harness.case import MAX_DECODE_ROWS, JobKind
from .harness.contender import Call, Contender, shared_workspace
from .harness.floor import floor
from .indexer import chain
from .indexer.check import Checker
from .indexer.inputs import Batch, split_pages
from .model.contenders import MODEL_CONTENDERS
from .prepare.contenders import PREPARE_CONTENDERS
from .selection.contenders import SELECTION_CONTENDERS
from .sparse.contenders import SPARSE_CONTENDERS, step_contenders
from .swap.contenders import SWAP_CONTENDERS


def _buffers(batch: Batch, own: bool) -> tuple[Tensor | None, Tensor | None]:
    """The arguments `out` and `workspace`."""
    return (batch.new_picks(), shared_workspace(batch.device)) if own else (None, None)


def _kvsieve(batch: Batch, *, wide: bool, own_buffers: bool, grouped: bool) -> dict[str, Call]:
    q, weights, seq_lens, q_indptr, k = batch.q, batch.weights, batch.seq_lens, batch.q_indptr, batch.case.k
    table, hint = (batch.wide_table, None) if wide else (batch.table, batch.longest)
    out, workspace = _buffers(batch, own_buffers)
    # Not timed, as a step finds them once for all its layers.
    groups = kvsieve.find_prefix_groups(batch.request_lens, table, batch.case.page_size) if grouped else None
    return {
        "": lambda layer: kvsieve.index_topk(
            q, layer, weights, seq_lens, table, k,
            q_indptr=q_indptr, max_seq_len=hint, out=out, workspace=workspace, prefix_groups=groups,
        )
    }  # fmt: skip


def _padded(batch: Batch) -> dict[str, Call]:
    """A prompt as an engine pads it for a graph: as many requests as rows, of which all but the first are empty."""
    if not batch.case.is_one_prompt:
        return {}
    table = torch.nn.functional.pad(batch.table, (0, 0, 0, batch.rows - 1))
    top_k = partial(
        kvsieve.index_topk,
        q_indptr=batch.ints([0] + [batch.rows] * batch.rows),
        max_seq_len=batch.longest,
        out=batch.new_picks(),
        workspace=shared_workspace(batch.device),
    )
    return {"": lambda layer: top_k(batch.q, layer, batch.weights, batch.seq_lens, table, batch.case.k)}


def _find_groups(batch: Batch) -> dict[str, Call]:
    out = batch.table.new_empty(len(batch.table), 2)
    return {"": lambda _: kvsieve.find_prefix_groups(batch.request_lens, batch.table, batch.case.page_size, out=out)}


def _flat(batch: Batch, *, own_buffers: bool) -> dict[str, Call]:
    if not batch.case.is_one_prompt:
        return {}
    keys, starts = batch.flat_keys(), torch.zeros_like(batch.seq_lens)
    out, workspace = _buffers(batch, own_buffers)
    top_k = partial(kvsieve.index_topk_flat, max_seq_len=batch.longest, out=out, workspace=workspace)
    return {"": lambda layer: top_k(batch.q, *keys[layer], batch.weights, starts, batch.seq_lens, batch.case.k)}


def _part(batch: Batch, requests: list[range], first_request: int, out: Tensor) -> Call:
    """The call that these neighbouring requests would get as a batch of their own."""
    rows = slice(requests[0].start, requests[-1].stop)
    q, weights, seq_lens = batch.queries(rows), batch.weights[rows], batch.seq_lens[rows]
    table = batch.table[first_request : first_request + len(requests)]
    bounds = [0, *(request.stop - rows.start for request in requests)]
    top_k = partial(
        kvsieve.index_topk,
        q_indptr=batch.ints(bounds) if len(seq_lens) > len(requests) else None,
        max_seq_len=max(batch.case.seq_lens[rows]),
        out=out[rows],
        workspace=shared_workspace(batch.device),
    )
    return lambda layer: top_k(q, layer, weights, seq_lens, table, batch.case.k)


def _apart(batch: Batch) -> dict[str, Call]:
    out, requests = batch.new_picks(), batch.case.requests
    runs = [list(run) for _, run in groupby(requests, key=lambda rows: len(rows) > MAX_DECODE_ROWS)]
    parts = [_part(batch, run, requests.index(run[0]), out) for run in runs]

    def call_each(layer: Tensor) -> Tensor:
        for part in parts:
            part(layer)
        return out

    return {"": call_each}


def _scores(batch: Batch) -> dict[str, Call]:
    score = partial(kvsieve.index_scores, q_indptr=batch.q_indptr, clean=False)
    return {"": lambda layer: score(batch.q, layer, batch.weights, batch.seq_lens, batch.table)}


def _flat_scores(batch: Batch) -> dict[str, Call]:
    if not batch.case.is_one_prompt:
        return {}
    keys, starts = batch.flat_keys(), torch.zeros_like(batch.seq_lens)
    score = partial(kvsieve.index_scores_flat, clean=False)
    return {"": lambda layer: score(batch.q, *keys[layer], batch.weights, starts, batch.seq_lens)}


def _torch(batch: Batch) -> dict[str, Call]:
    """Gathers, scores and selects in float32, as many rows at a time as keep the temporaries bounded."""
    q = batch.q
    if not isinstance(q, Tensor):
        return {}  # PyTorch has no FP4 arithmetic
    width = batch.width
    step = max((1 << 21 if batch.device.type == "cuda" else 1 << 15) // width, 1)
    k = min(batch.case.k, width)
    table = batch.table[batch.request_of_row].long()
    unseen = torch.arange(width, device=batch.device) >= batch.seq_lens[:, None]
    out = torch.empty(batch.rows, k, dtype=torch.int32, device=batch.device)

    def index_topk(layer: Tensor) -> Tensor:
        for first in range(0, batch.rows, step):
            rows = slice(first, first + step)
            values, scales = split_pages(layer.index_select(0, table[rows].flatten()).unflatten(0, table[rows].shape))
            logits = (values.float().flatten(1, 2) @ q[rows].float().mT).relu_()
            scores = (logits @ batch.weights[rows, :, None]).squeeze(2) * scales.flatten(1)
            best, positions = scores.masked_fill_(unseen[rows], -math.inf).topk(k, dim=1, sorted=False)
            out[rows] = batch.slots(positions, rows).masked_fill_(best == -math.inf, -1)
        return out

    return {"": index_topk}


def _variant(name: str, title: str, *, wide: bool, own_buffers: bool, grouped: bool = False) -> Contender:
    prepare = partial(_kvsieve, wide=wide, own_buffers=own_buffers, grouped=grouped)
    return Contender(name, title, prepare, Checker.exact_picks)


def _flat_variant(name: str, title: str, *, own_buffers: bool) -> Contender:
    return Contender(name, title, partial(_flat, own_buffers=own_buffers), Checker.exact_positions)


def _chain(name: str, title: str, *, wide: bool) -> Contender:
    return Contender(name, title, partial(chain.chain, wide=wide), Checker.near_picks, ("deep_gemm", "sglang"))


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("floor", "read floor", floor, None, jobs=get_args(JobKind)),
        _variant("kvsieve", "kvsieve", wide=False, own_buffers=True),
        _variant("kvsieve-wide", "kvsieve, wide table", wide=True, own_buffers=True),
        _variant("kvsieve-default", "kvsieve, default scratch", wide=False, own_buffers=False),
        _variant("kvsieve-wide-default", "kvsieve, wide table, default scratch", wide=True, own_buffers=False),
        _variant("kvsieve-groups", "kvsieve, prefix groups", wide=False, own_buffers=True, grouped=True),
        Contender("kvsieve-padded", "kvsieve, as many requests as rows", _padded, Checker.exact_picks),
        Contender("kvsieve-find-groups", "kvsieve, finding prefix groups", _find_groups, Checker.exact_groups),
        _flat_variant("kvsieve-flat", "kvsieve, flat keys", own_buffers=True),
        _flat_variant("kvsieve-flat-default", "kvsieve, flat keys, default scratch", own_buffers=False),
        Contender("kvsieve-apart", "kvsieve, decode and prefill apart", _apart, Checker.exact_picks),
        Contender("kvsieve-scores", "kvsieve, scores alone", _scores, Checker.exact_scores),
        Contender("kvsieve-scores-flat", "kvsieve, scores alone, flat keys", _flat_scores, Checker.exact_scores),
        Contender("torch", "float32 PyTorch", _torch, Checker.near_picks, slow=True),
        Contender("deepgemm", "DeepGEMM, scores alone", chain.scores_alone, Checker.near_scores, ("deep_gemm",)),
        _chain("chain", "the chain: DeepGEMM + SGLang's top-k v2", wide=False),
        _chain("chain-wide", "the chain, wide table", wide=True),
        Contender(
            "flashinfer",
            "DeepGEMM + FlashInfer",
            chain.with_flashinfer,
            Checker.near_picks,
            ("deep_gemm", "flashinfer"),
        ),
        *PREPARE_CONTENDERS,
        *SELECTION_CONTENDERS,
        *ATTENTION_CONTENDERS,
        *SPARSE_CONTENDERS,
        *SWAP_CONTENDERS,
        *MODEL_CONTENDERS,
        *MERGE_CONTENDERS,
    )
}
CONTENDERS |= {contender.name: contender for contender in step_contenders(CONTENDERS)}
