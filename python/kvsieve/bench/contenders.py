"""The registry of what can be timed on a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

import kvsieve
from kvsieve import _ops

from . import peers
from .case import PAGE_SIZE
from .check import Checker
from .inputs import Batch, split_pages
from .peers import Call


@dataclass(frozen=True)
class Contender:
    """`prepare` does the untimed work and returns the ways to make the call, by name. The fastest one counts."""

    name: str
    title: str
    prepare: Callable[[Batch], dict[str, Call]]
    check: Callable[[Checker, Tensor], None] | None
    peer_modules: tuple[str, ...] = ()
    slow: bool = False  # time only a few launches


def _floor(batch: Batch) -> dict[str, Call]:
    if batch.case.num_scored_pages == 0:
        return {}
    page_ids = batch.table[batch.in_use & (batch.seq_lens > batch.case.k)[:, None]]
    nothing = page_ids.new_empty(0)

    def read(layer: Tensor) -> Tensor:
        _ops.read_pages(layer, page_ids)
        return nothing

    return {"": read}


@cache
def _workspace(device: torch.device) -> Tensor:
    return kvsieve.new_workspace(device)


def _kvsieve(batch: Batch, *, wide: bool, own_buffers: bool) -> dict[str, Call]:
    q, weights, seq_lens, k = batch.q, batch.weights, batch.seq_lens, batch.case.k
    table, hint = (batch.wide_table, None) if wide else (batch.table, batch.longest)
    out = torch.empty(batch.rows, k, dtype=torch.int32, device=batch.device) if own_buffers else None
    workspace = _workspace(batch.device) if own_buffers else None
    return {
        "": lambda layer: kvsieve.index_topk(
            q, layer, weights, seq_lens, table, k, max_seq_len=hint, out=out, workspace=workspace
        )
    }


def _torch(batch: Batch) -> dict[str, Call]:
    """Gathers, scores and selects in float32, as many rows at a time as keep the temporaries bounded."""
    width = batch.table.shape[1] * PAGE_SIZE
    step = max((1 << 21 if batch.device.type == "cuda" else 1 << 15) // width, 1)
    k = min(batch.case.k, width)
    table = batch.table.long()
    unseen = torch.arange(width, device=batch.device) >= batch.seq_lens[:, None]
    out = torch.empty(batch.rows, k, dtype=torch.int32, device=batch.device)

    def index_topk(layer: Tensor) -> Tensor:
        for first in range(0, batch.rows, step):
            rows = slice(first, first + step)
            values, scales = split_pages(layer.index_select(0, table[rows].flatten()).unflatten(0, table[rows].shape))
            logits = (values.float().flatten(1, 2) @ batch.q[rows].float().mT).relu_()
            scores = (logits @ batch.weights[rows, :, None]).squeeze(2) * scales.flatten(1)
            best, positions = scores.masked_fill_(unseen[rows], -math.inf).topk(k, dim=1, sorted=False)
            out[rows] = batch.slots(positions, rows).masked_fill_(best == -math.inf, -1)
        return out

    return {"": index_topk}


def _variant(name: str, title: str, *, wide: bool, own_buffers: bool) -> Contender:
    return Contender(name, title, partial(_kvsieve, wide=wide, own_buffers=own_buffers), Checker.exact_picks)


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("floor", "read floor", _floor, None),
        _variant("kvsieve", "kvsieve", wide=False, own_buffers=True),
        _variant("kvsieve-wide", "kvsieve, wide table", wide=True, own_buffers=True),
        _variant("kvsieve-default", "kvsieve, default scratch", wide=False, own_buffers=False),
        _variant("kvsieve-wide-default", "kvsieve, wide table, default scratch", wide=True, own_buffers=False),
        Contender("torch", "float32 PyTorch", _torch, Checker.near_picks, slow=True),
        Contender("deepgemm", "DeepGEMM, scores alone", peers.deepgemm, Checker.near_scores, ("deep_gemm",)),
        Contender(
            "flashinfer", "DeepGEMM + FlashInfer", peers.flashinfer, Checker.near_picks, ("deep_gemm", "flashinfer")
        ),
        Contender("sglang", "DeepGEMM + SGLang", peers.sglang, Checker.near_picks, ("deep_gemm", "sgl_kernel")),
    )
}
