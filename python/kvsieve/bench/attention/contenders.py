"""What can be timed on an attention batch."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import kvsieve

from ..harness.case import LATENT_DIM, pages_of
from ..harness.contender import Call, Contender, Result, shared_workspace
from . import peers
from .check import AttentionChecker
from .inputs import SM_SCALE, AttentionBatch


def _kvsieve(batch: AttentionBatch, *, own_buffers: bool = True) -> dict[str, Call]:
    out, lse = batch.new_outputs() if own_buffers else (None, None)
    attend = partial(
        kvsieve.mla_attention,
        kv_lens=batch.kv_lens,
        max_seq_len=batch.longest,
        out=out,
        lse=lse,
        workspace=shared_workspace(batch.device) if own_buffers else None,
    )
    indices = (batch.q_indptr if batch.case.request_rows else None, batch.kv_indptr, batch.kv_indices)
    return {"": lambda layer: attend(batch.q_nope, batch.q_pe, *batch.keys[layer], *indices, SM_SCALE)}


def _torch(batch: AttentionBatch) -> dict[str, Call]:
    """Gathers one request's keys at a time, and attends with all of its rows and heads as the queries."""
    case = batch.case
    if case.apart:
        return {}
    out, lse = batch.new_outputs()

    def requests(layer: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Each request's rows, its keys, and which of them each query sees if that is not all."""
        for line, request, length in zip(batch.table, case.requests, case.request_lens, strict=True):
            keys = layer.index_select(0, line[: pages_of(length, case.page_size)]).flatten(0, 1)[:length]
            seen = None
            if len(request) > 1:
                seen = keys.new_ones(len(request), length, dtype=torch.bool).tril_(length - len(request))
                seen = seen.repeat_interleave(case.heads, dim=0)
            yield slice(request.start, request.stop), keys, seen

    def in_float32(layer: Tensor) -> Result:
        for rows, keys, seen in requests(layer):
            keys = keys.float()
            logits = (batch.q[rows].flatten(0, 1).float() * SM_SCALE) @ keys.T
            if seen is not None:
                logits.masked_fill_(~seen, -math.inf)
            out[rows] = (logits.softmax(dim=1) @ keys[:, :LATENT_DIM]).view_as(out[rows])
            lse[rows] = logits.logsumexp(dim=1).view_as(lse[rows]) / math.log(2)
        return out, lse

    def fused(layer: Tensor) -> Result:
        """The fused kernel needs values as wide as the keys, and returns no log-sum-exp."""
        for rows, keys, seen in requests(layer):
            q, keys = batch.q[rows].flatten(0, 1)[None, None], keys[None, None]
            wide = torch.nn.functional.scaled_dot_product_attention(q, keys, keys, seen, scale=SM_SCALE)
            out[rows] = wide.reshape_as(batch.q[rows])[..., :LATENT_DIM]
        return out

    return {"float32": in_float32, "sdpa": fused}


_attention = partial(Contender, check=AttentionChecker.near, jobs=("attention",))

ATTENTION_CONTENDERS = (
    _attention("kvsieve-mla", "kvsieve.mla_attention", _kvsieve),
    _attention("torch-mla", "PyTorch's attention", _torch, slow=True),
    _attention("flashinfer-mla", "FlashInfer's MLA", peers.flashinfer, peer_modules=("flashinfer",)),
    _attention(
        "flashmla", "FlashMLA", peers.flash_mla, check=AttentionChecker.near_by_request, peer_modules=("flash_mla",)
    ),
)
