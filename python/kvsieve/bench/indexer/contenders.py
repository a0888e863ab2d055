"""What can be timed on an indexer's batch."""

import math
from functools import partial

import torch
from torch import Tensor

import kvsieve

from ..harness.contender import Call, Contender, shared_workspace
from . import chain
from .check import Checker
from .inputs import Batch, split_pages


def _kvsieve(batch: Batch, *, wide: bool = False, own_buffers: bool = True, grouped: bool = False) -> dict[str, Call]:
    q, weights, seq_lens, q_indptr, k = batch.q, batch.weights, batch.seq_lens, batch.q_indptr, batch.case.k
    table, hint = (batch.wide_table, None) if wide else (batch.table, batch.longest)
    out, workspace = (batch.new_picks(), shared_workspace(batch.device)) if own_buffers else (None, None)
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


def _flat(batch: Batch) -> dict[str, Call]:
    if not batch.case.is_one_prompt:
        return {}
    keys, starts = batch.flat_keys(), torch.zeros_like(batch.seq_lens)
    out, workspace = batch.new_picks(), shared_workspace(batch.device)
    top_k = partial(kvsieve.index_topk_flat, max_seq_len=batch.longest, out=out, workspace=workspace)
    return {"": lambda layer: top_k(batch.q, *keys[layer], batch.weights, starts, batch.seq_lens, batch.case.k)}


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

    def pick(layer: Tensor) -> Tensor:
        for first in range(0, batch.rows, step):
            rows = slice(first, first + step)
            values, scales = split_pages(layer.index_select(0, table[rows].flatten()).unflatten(0, table[rows].shape))
            logits = (values.float().flatten(1, 2) @ q[rows].float().mT).relu_()
            scores = (logits @ batch.weights[rows, :, None]).squeeze(2) * scales.flatten(1)
            best, positions = scores.masked_fill_(unseen[rows], -math.inf).topk(k, dim=1, sorted=False)
            out[rows] = batch.slots(positions, rows).masked_fill_(best == -math.inf, -1)
        return out

    return {"": pick}


def _chain(name: str, title: str, *, wide: bool) -> Contender:
    return Contender(name, title, partial(chain.chain, wide=wide), Checker.near_picks, ("deep_gemm", "sglang"))


_ours = partial(Contender, check=Checker.exact_picks)

INDEXER_CONTENDERS = (
    _ours("kvsieve", "kvsieve", _kvsieve),
    _ours("kvsieve-wide", "kvsieve, wide table", partial(_kvsieve, wide=True)),
    _ours("kvsieve-groups", "kvsieve, prefix groups", partial(_kvsieve, grouped=True)),
    _ours("kvsieve-padded", "kvsieve, as many requests as rows", _padded),
    Contender("kvsieve-flat", "kvsieve, flat keys", _flat, Checker.exact_positions),
    Contender("kvsieve-scores", "kvsieve, scores alone", _scores, Checker.exact_scores),
    Contender("kvsieve-scores-flat", "kvsieve, scores alone, flat keys", _flat_scores, Checker.exact_scores),
    Contender("torch", "float32 PyTorch", _torch, Checker.near_picks, slow=True),
    Contender("deepgemm", "DeepGEMM, scores alone", chain.scores_alone, Checker.near_scores, ("deep_gemm",)),
    _chain("chain", "the chain: DeepGEMM + SGLang's top-k v2", wide=False),
    _chain("chain-wide", "the chain, wide table", wide=True),
    Contender(
        "flashinfer", "DeepGEMM + FlashInfer", chain.with_flashinfer, Checker.near_picks, ("deep_gemm", "flashinfer")
    ),
)
