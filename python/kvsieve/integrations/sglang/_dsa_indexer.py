"""DeepSeek-V3.2 and GLM-5: the indexer's preparation and store, in one launch after SGLang's own projections."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.layernorm import LayerNorm
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from torch import Tensor

import kvsieve

from . import _rope
from ._dsa_selection import pick_all
from ._streams import ATTENTION_QUERIES, INDEX_KEYS


def why_leave(indexer: Any) -> str | None:
    if hasattr(indexer, "index_kpool"):
        return "its keys are pooled"
    if type(indexer) is not Indexer:
        return "its keys are not FP8"
    if type(indexer.k_norm) is not LayerNorm or not _rope.is_plain(indexer.rotary_emb):
        return "this model's indexer has a norm or a RoPE of its own"
    return None


def prepares(indexer: Any, _forward_batch: object = None) -> bool:
    """Answers SGLang's question whether one fused kernel does the preparation."""
    return getattr(indexer, "kvsieve_prepares", False) and not torch.compiler.is_compiling()


def prepare_and_store(
    indexer: Any,
    x: Tensor,
    q_lora: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    *,
    num_tokens: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the FP8 queries and their weights. A prefill graph's rows past `num_tokens` are padding."""
    rows = slice(num_tokens)
    with INDEX_KEYS.running(forward_batch):
        if indexer.use_dsa_indexer_fusion:
            keys, weights = indexer._fused_k_weights(x)
            weights = indexer._apply_ssmax_to_head_gates(weights[rows], positions[rows], forward_batch)
        else:
            keys, weights = indexer.wk(x)[0], indexer._project_head_gates(x)
    q = indexer.wq_b(q_lora)[0].view(-1, indexer.n_heads, indexer.head_dim)
    INDEX_KEYS.join()
    slots, scale = forward_batch.out_cache_loc[rows].contiguous(), indexer.softmax_scale * indexer.n_heads**-0.5
    prepared = kvsieve.prepare_step(
        q[rows], weights[rows], _cache(layer_id), keys[rows], positions[rows], None, *_transforms(indexer),
        slots=slots, weight_scale=scale,
    )  # fmt: skip
    # Selection gives each SM an equal share, so a matrix product that holds some of them would hold up all of it.
    ATTENTION_QUERIES.join()
    assert isinstance(prepared.q, Tensor)
    return prepared.q, prepared.weights


def store_and_pick_all(
    stock: Callable[..., None],
    indexer: Any,
    x: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    act_quant: object,
    metadata: Any,
    return_indices: bool = True,
    *,
    num_tokens: int | None = None,
    topk_result: Tensor | None = None,
) -> Tensor | None:
    """A step that needs no scores."""
    if prepares(indexer):
        rows = slice(num_tokens)
        keys = (indexer._fused_k_weights if indexer.use_dsa_indexer_fusion else indexer.wk)(x)[0]
        slots = forward_batch.out_cache_loc[rows].contiguous()
        kvsieve.prepare_keys(_cache(layer_id), keys[rows], positions[rows], None, *_transforms(indexer), slots=slots)
    else:
        stock(indexer, x, positions, forward_batch, layer_id, act_quant, metadata, False, num_tokens=num_tokens)
    return pick_all(indexer, forward_batch, layer_id, x, metadata, topk_result) if return_indices else None


def _cache(layer_id: int) -> Tensor:
    pool = get_token_to_kv_pool()
    cache: Tensor = pool.get_index_k_with_scale_buffer(layer_id=layer_id).unflatten(1, (pool.index_page_size, -1))
    return cache


def _transforms(indexer: Any) -> tuple[kvsieve.Norm, kvsieve.Rotation]:
    """The same as SGLang's, so that keys from either serve the queries of both."""
    norm = indexer.k_norm
    hadamard = indexer.fused_indexer_hadamard if indexer.use_dsa_indexer_fusion else indexer.apply_hadamard
    rotation = kvsieve.Rotation(_rope.table_of(indexer.rotary_emb), not indexer.is_neox_style, hadamard=bool(hadamard))
    return kvsieve.Norm(norm.weight, norm.bias, norm.variance_epsilon), rotation
