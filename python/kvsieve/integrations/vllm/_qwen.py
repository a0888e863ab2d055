"""Qwen3.8-Flash-Next: selection and attention. Between them, vLLM keeps each row's picks as pools."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from vllm import envs

import kvsieve
from kvsieve.integrations._engines import (
    HEAD_DIMS,
    MAX_PAGE_SIZE,
    first_reason,
    shared_workspace,
    why_leave_attention,
)

from ._refusals import check_plain_keys


def take(layers: list[Any], device: torch.device) -> dict[str, str | None]:
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer

    indexer = layers[0].indexer
    check_plain_keys({}, indexer.index_head_dim, indexer.block_topk)
    qsa_indexer.qsa_select_paged_decode, qsa_indexer.qsa_select_paged_prefill = _pick_for_decode, _pick_for_prefill
    reason = why_leave_attention(device, heads=layers[0].num_heads, is_prefill=False) or first_reason(
        "the plug-in's attention does not serve",
        {
            "an NVFP4 cache": any(layer.impl.is_nvfp4 for layer in layers),
            "HiSparse": any(layer.index_group is not None for layer in layers),
            "heads of this size": any(layer.head_dim not in HEAD_DIMS for layer in layers),
        },
    )
    for layer in layers:
        layer.indexer.kvsieve_selects = True
        if not reason:
            layer.impl.attend = functools.partial(_attend, layer.impl)
    return {"selection": None, "decode attention": reason, "prefill attention": reason}


def _in_pages(cache: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The same keys in pages of a power of two, with their table.

    vLLM sizes a block to hold a linear-attention state, and other layers' blocks lie between this layer's. Where that
    gap is no whole number of tokens, the view also has pages that overlap the real ones. The table lists none of them.
    """
    blocks, block_size, *key_shape = cache.shape
    if MAX_PAGE_SIZE % block_size == 0:
        return cache, table
    block_stride, key_stride, *inner_strides = cache.stride()
    page_size = math.gcd(block_size, MAX_PAGE_SIZE, block_stride // math.gcd(block_stride, key_stride))
    step = math.gcd(block_stride, page_size * key_stride)
    a_block, a_page, pages_each = block_stride // step, page_size * key_stride // step, block_size // page_size
    count = (blocks - 1) * a_block + (pages_each - 1) * a_page + 1
    pages = cache.as_strided((count, page_size, *key_shape), (step, key_stride, *inner_strides))
    offsets = torch.arange(0, pages_each * a_page, a_page, dtype=table.dtype, device=table.device)
    return pages, offsets.add(table[:, :, None], alpha=a_block).flatten(1)


def _pick(q: Tensor, cache: Tensor, table: Tensor, pool_counts: Tensor, out: Tensor, **keywords: Any) -> None:
    pages, table = _in_pages(cache[:, :, 0], table)
    kvsieve.index_topk(
        q, pages, None, pool_counts, table, out.shape[1], **keywords, out_positions=out,
        workspace=shared_workspace(q.device),
    )  # fmt: skip


def _pick_for_decode(
    q: Tensor, cache: Tensor, table: Tensor, pool_counts: Tensor, _budget: int, _pool_size: int, rows_each: int,
    out: Tensor, _topk_backend: str,
) -> None:  # fmt: skip
    """vLLM promises the same number of rows for each request, in every replay of a graph."""
    q_indptr = torch.arange(0, len(q) + 1, rows_each, device=q.device) if rows_each > 1 else None
    _pick(q, cache, table, pool_counts, out, q_indptr=q_indptr)


def _pick_for_prefill(
    q: Tensor, cache: Tensor, table: Tensor, bounds: Tensor, pool_counts: Tensor, _budget: int, pool_size: int,
    _max_rows: int, out: Tensor, max_tokens: int, _topk_backend: str,
) -> None:  # fmt: skip
    """The bounds also count the step's decode rows."""
    _pick(q, cache, table, pool_counts, out, q_indptr=bounds - bounds[:1], max_seq_len=-(-max_tokens // pool_size))


def _attend(
    impl: Any, layer: Any, q: Tensor, cache: Tensor, pools: Tensor, table: Tensor, request_of_row: Tensor,
    _is_prefill: bool, out: Tensor, gate: Tensor, positions: Tensor,
) -> None:  # fmt: skip
    """A pool is a block of tokens. The open one follows the picks, and a row's length cuts it short."""
    if not len(q):
        return
    scales = {}
    if cache.dtype != out.dtype:
        cache, scales = (
            cache.view(torch.float8_e4m3fn),
            {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float},
        )
    pages, table = _in_pages(cache.transpose(1, 2), table)
    keys, values = pages.split(impl.head_size, 3)
    pool_size, token_lens = layer.indexer.compress_ratio, positions + 1
    open_pool = torch.where(token_lens % pool_size > 0, token_lens // pool_size, -1)
    blocks = torch.cat([pools, open_pool[:, None]], 1)
    kvsieve.block_sparse_attention(
        q.to(out.dtype), keys, values, blocks, pool_size, token_lens, table, impl.scale, table_rows=request_of_row,
        **scales, batch_invariant=envs.VLLM_BATCH_INVARIANT, out=out, workspace=shared_workspace(q.device),
    )  # fmt: skip
    out *= gate.sigmoid().reshape(out.shape)
