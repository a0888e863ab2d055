"""What can be measured on a batch of projections."""

from functools import partial

import torch
from torch import Tensor

import kvsieve
from kvsieve.nn import DeepseekV4Indexer, DeepseekV32Indexer

from ..harness.contender import Call, Contender, shared_workspace
from .check import PrepareChecker
from .history import fill_state
from .inputs import PrepareBatch, fix_projections

_HIDDEN_SIZE = 128  # any will do, since the projections are left out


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


def _layer(batch: PrepareBatch, *, own_buffers: bool) -> dict[str, Call]:
    case = batch.case
    config = {
        "hidden_size": _HIDDEN_SIZE,
        "q_lora_rank": _HIDDEN_SIZE,
        "index_n_heads": case.heads,
        "index_topk": case.k,
    }
    layer_class = DeepseekV4Indexer if case.model == "v4" else DeepseekV32Indexer
    layer = layer_class(config, max_positions=max(case.seq_lens), device=batch.device, dtype=case.dtype)
    x = torch.randn(batch.rows, _HIDDEN_SIZE, device=batch.device, dtype=case.dtype)
    fix_projections(layer, x, x)
    state = None
    if isinstance(layer, DeepseekV4Indexer):
        state = layer.new_state(batch.rows)
        fill_state(state, batch.starts, batch.rotation)
    workspace = shared_workspace(batch.device) if own_buffers else None
    return {"": lambda cache: layer(x, x, batch.positions, cache, batch.table, state=state, workspace=workspace)}


_prepare = partial(Contender, jobs=("prepare",))

PREPARE_CONTENDERS = (
    _prepare("kvsieve-prepare", "kvsieve, preparation", _kvsieve, PrepareChecker.prepared),
    _prepare("copy", "a copy of as many bytes", _copy, None),
    _prepare("kvsieve-layer", "kvsieve.nn", partial(_layer, own_buffers=True), PrepareChecker.full_rows),
    _prepare(
        "kvsieve-layer-default",
        "kvsieve.nn, default scratch",
        partial(_layer, own_buffers=False),
        PrepareChecker.full_rows,
    ),
)
