"""MiniMax-M3: selection and attention, on the metadata of vLLM's Triton kernels."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context

import kvsieve
from kvsieve.integrations._engines import (
    HEAD_DIMS,
    Requests,
    block_limits,
    causal_lengths,
    shared_workspace,
    why_leave_attention,
)

from ._refusals import check_plain_keys

_PARTS = ("selection", "decode attention", "prefill attention")


def install(device: torch.device) -> None:
    """With FP8 caches vLLM would choose FlashInfer's kernels, which have other metadata."""
    from vllm.models.minimax_m3.nvidia import model

    if not why_leave_attention(device, heads=1, is_prefill=False):
        model.minimax_m3_use_flashinfer_msa = lambda **_: False


def take(layers: list[Any], device: torch.device) -> dict[str, str | None]:
    """Off Hopper, vLLM keeps selection too: some of its kernels take blocks in a form of their own."""
    if reason := why_leave_attention(device, heads=layers[0].num_heads, is_prefill=False):
        return dict.fromkeys(_PARTS, reason)
    for layer in layers:
        indexer, kinds = layer.indexer.impl, (type(layer.indexer.impl).__name__, type(layer.impl).__name__)
        keep = (indexer.init_blocks, indexer.local_blocks)
        features = block_limits(
            heads=indexer.num_index_heads, block_size=indexer.block_size, k=indexer.topk_blocks, keep=keep
        )
        features |= {
            " with ".join(kinds): kinds != ("MiniMaxM3IndexerTritonImpl", "MiniMaxM3SparseTritonImpl"),
            f"attention heads of {layer.head_dim} values": layer.head_dim not in HEAD_DIMS,
            "--kv-cache-dtype fp8_e5m2": layer.kv_cache_dtype == "fp8_e5m2",
        }
        check_plain_keys(features, indexer.index_head_dim, indexer.topk_blocks)
        layer.indexer.kvsieve_selects = True
        indexer.forward = functools.partial(_pick, indexer)
        layer.impl.forward = functools.partial(_attend, layer.impl)
    return dict.fromkeys(_PARTS)


def _halves(name: str) -> Iterator[tuple[slice, Tensor, Tensor, Requests]]:
    """The rows, their lengths, the table and the requests of a step's decode, and then of its prefill."""
    if not isinstance(by_layer := get_forward_context().attn_metadata, dict):
        return
    step = by_layer[name]
    if decode := step.decode:
        # vLLM promises the same number of rows for each request, in every replay of a graph.
        rows, rows_each, lengths = slice(step.num_decode_tokens), decode.decode_query_len, decode.seq_lens
        requests: Requests = {}
        if rows_each > 1:
            before_last = torch.arange(rows_each - 1, -1, -1, device=lengths.device)
            lengths = (lengths[:, None] - before_last).clamp_(min=0).flatten()
            requests["q_indptr"] = torch.arange(0, rows.stop + 1, rows_each, device=lengths.device)
        yield rows, lengths, decode.block_table, requests
    if prefill := step.prefill:
        lengths = causal_lengths(prefill.cu_seqlens_q, prefill.seq_lens, step.num_prefill_tokens)
        rows = slice(step.num_decode_tokens, step.num_actual_tokens)
        yield rows, lengths, prefill.block_table, {"q_indptr": prefill.cu_seqlens_q}


def _pick(indexer: Any, q: Tensor) -> tuple[None, None]:
    """Leaves the blocks in the buffer that all layers share."""
    q, cache = q.unflatten(1, (indexer.num_index_heads, -1)), indexer.index_cache
    for rows, lengths, table, requests in _halves(cache.prefix):
        kvsieve.index_topk_blocks(
            q[rows], cache.kv_cache, lengths, table, indexer.topk_blocks, indexer.block_size,
            keep=(indexer.init_blocks, indexer.local_blocks), **requests, out=indexer.topk_indices_buffer[rows],
            workspace=shared_workspace(q.device),
        )  # fmt: skip
    return None, None


def _attend(impl: Any, layer: Any, q: Tensor, cache: Tensor, output: Tensor) -> Tensor:
    q, out = (tensor.unflatten(1, (impl.num_heads, -1)) for tensor in (q, output))
    for rows, lengths, table, requests in _halves(layer.layer_name):
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if impl.use_fp8_kv else {}
        keys, values = (cache.view(torch.float8_e4m3fn) if scales else cache).transpose(1, 2).split(impl.head_size, 3)
        kvsieve.block_sparse_attention(
            q[rows], keys, values, layer.topk_indices_buffer[rows], impl.block_size, lengths, table, impl.scale,
            **requests, **scales, batch_invariant=envs.VLLM_BATCH_INVARIANT, out=out[rows],
            workspace=shared_workspace(q.device),
        )  # fmt: skip
    return output
