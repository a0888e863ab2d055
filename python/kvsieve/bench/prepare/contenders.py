"""What can be measured on a batch of projections."""

from functools import partial

import torch
from torch import Tensor

import kvsieve

from ..harness.contender import Call, Contender
from .check import PrepareChecker
from .inputs import PrepareBatch


def _tensors(prepared: kvsieve.PreparedQueries) -> tuple[Tensor, ...]:
    q, weights, seq_lens = prepared
    return (*(q if isinstance(q, tuple) else (q.view(torch.int8),)), weights, seq_lens)


def _kvsieve(batch: PrepareBatch) -> dict[str, Call]:
    case = batch.case
    prepare_queries = partial(kvsieve.prepare_queries, format=case.format, tokens_per_key=case.tokens_per_key)

    def queries(cache: Tensor) -> tuple[Tensor, ...]:
        layer = batch.of[cache]
        return _tensors(prepare_queries(layer.q, layer.weights, batch.positions, batch.rotation, out=layer.out))

    def keys(cache: Tensor) -> tuple[Tensor, ...]:
        kvsieve.prepare_keys(**batch.key_arguments(cache))
        return (cache,)

    def both(cache: Tensor) -> tuple[Tensor, ...]:
        layer = batch.of[cache]
        return cache, *_tensors(
            kvsieve.prepare_step(layer.q, layer.weights, **batch.key_arguments(cache), out=layer.out)
        )

    return {"": {"queries": queries, "keys": keys, "both": both}[case.part]}


def _copy(batch: PrepareBatch) -> dict[str, Call]:
    """Reads half of the case's bytes and writes the other half, in memory of each layer's own."""
    new = partial(torch.randn, batch.case.moved_bytes // 8, device=batch.device)
    buffers = {cache: (new(), new()) for cache in batch.layers}
    return {
        "copy_": lambda cache: buffers[cache][1].copy_(buffers[cache][0]),
        "neg": lambda cache: torch.neg(buffers[cache][0], out=buffers[cache][1]),
    }


_prepare = partial(Contender, jobs=("prepare",))

PREPARE_CONTENDERS = (
    _prepare("kvsieve-prepare", "kvsieve, preparation", _kvsieve, PrepareChecker.prepared),
    _prepare("copy", "a copy of as many bytes", _copy, None),
)
