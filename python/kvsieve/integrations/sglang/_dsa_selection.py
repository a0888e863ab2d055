"""The methods of SGLang's `Indexer` and `IndexerKPool` that score and select. The arguments are theirs."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

import kvsieve
from kvsieve.integrations._engines import Requests, even_requests


def pick_for_decode(
    indexer: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Tensor:
    """Decode, the verification of drafts and their extension. The table has a line a row."""
    # Data-parallel attention pads the queries, and not the metadata.
    num_rows = sum(metadata.get_dsa_extend_len_cpu())
    picks = _new_picks(indexer, q_fp8)
    if num_rows < picks.shape[0]:
        picks[num_rows:] = -1
    table = metadata.get_page_table_64()[:num_rows]
    num_requests = max(metadata.get_seqlens_int32().shape[0], 1)
    requests = {} if num_rows % num_requests else even_requests(table, num_rows // num_requests)
    _pick(indexer, layer_id, q_fp8, weights, metadata, slice(0, num_rows), table, requests, picks)
    return picks


def pick_for_prefill(
    indexer: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor:
    """The table has a line a request. Piecewise graphs pass `topk_result`, padded and already filled with -1."""
    attention = metadata.attn_metadata
    first, end = 0, metadata.get_seqlens_expanded().shape[0]
    q_indptr = attention.cu_seqlens_q
    if attention.shard_q_bounds is not None:
        # This rank attends for its own rows only.
        rank = get_parallel().attn_tp_rank
        first, end = attention.shard_q_bounds[rank : rank + 2]
        q_indptr = q_indptr.clamp(first, end) - first
    if topk_result is None:
        topk_result = _new_picks(indexer, q_fp8)
        topk_result[:first] = -1
        topk_result[end:] = -1
    table = metadata.get_page_table_64()
    _pick(indexer, layer_id, q_fp8, weights, metadata, slice(first, end), table, {"q_indptr": q_indptr}, topk_result)
    return topk_result


def pick_all(
    indexer: Any, forward_batch: Any, layer_id: int, x: Tensor, metadata: Any, topk_result: Tensor | None
) -> Tensor:
    """For a step in which no row sees more than k keys. Any query then picks them all."""
    dtype = torch.bfloat16 if _has_fp4_keys(indexer) else torch.float8_e4m3fn
    q, weights = x.new_zeros(len(x), 1, indexer.head_dim, dtype=dtype), x.new_zeros(len(x), 1, dtype=torch.float32)
    if forward_batch.forward_mode.is_decode_or_idle():
        return pick_for_decode(indexer, forward_batch, layer_id, q, weights, metadata)
    return pick_for_prefill(indexer, forward_batch, layer_id, q, weights, metadata, topk_result)


def pool_and_pick_all(
    stock: Callable[..., None],
    indexer: Any,
    x: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    metadata: Any,
    return_indices: bool = True,
) -> Tensor | None:
    """A step of `IndexerKPool` that needs no scores."""
    stock(indexer, x, positions, forward_batch, layer_id, metadata, False)
    return pick_all(indexer, forward_batch, layer_id, x, metadata, None) if return_indices else None


def _pool_size(indexer: Any) -> int:
    return getattr(indexer, "index_kpool", 1)


def _has_fp4_keys(indexer: Any) -> bool:
    return _pool_size(indexer) == 1 and indexer._INDEX_K_DTYPE == "mxfp4"


def _new_picks(indexer: Any, q: Tensor) -> Tensor:
    """The tokens of an open pool come on top of `index_topk`."""
    return q.new_empty(q.shape[0], indexer.index_topk + _pool_size(indexer) - 1, dtype=torch.int32)


def _pick(
    indexer: Any,
    layer_id: int,
    q: Tensor,
    weights: Tensor,
    metadata: Any,
    rows: slice,
    table: Tensor,
    requests: Requests,
    result: Tensor,
) -> None:
    """Fills result[rows] with what this batch's attention expects: slots, positions, or indices into gathered keys."""
    if rows.start == rows.stop:
        return
    pool = get_token_to_kv_pool()
    cache = indexer._get_index_k_read_buffer(pool, layer_id).unflatten(1, (pool.index_page_size, -1))
    # The FP4 indexer keeps its queries in bfloat16 until they are scored.
    queries = indexer._quantize_fp4(q[rows]) if _has_fp4_keys(indexer) else q[rows]
    inputs = (queries, cache, weights[rows], metadata.get_seqlens_expanded()[rows])
    keywords: dict[str, Any] = {**requests, "workspace": getattr(indexer, "kvsieve_workspace", None)}

    picks = result[rows]
    is_fused = not metadata.force_unfused_topk and envs.SGLANG_DSA_FUSE_TOPK.get()
    as_slots = is_fused and metadata.topk_transform_method == TopkTransformMethod.PAGED
    if (pool_size := _pool_size(indexer)) > 1:
        kvsieve.index_topk_pooled(
            *inputs, _pool_table(metadata.attn_metadata, table, pool_size), indexer.index_topk // pool_size, pool_size,
            token_table=table if as_slots else None, token_page_size=pool.index_page_size, out=picks, **keywords,
        )  # fmt: skip
    else:
        keywords["out" if as_slots else "out_positions"] = picks
        keep = (indexer.num_init_tokens, indexer.num_local_tokens)
        kvsieve.index_topk(*inputs, table, indexer.index_topk, keep=keep, **keywords)
    if is_fused and not as_slots:
        # Context parallelism may add empty rows, which have no offset.
        offsets = metadata.attn_metadata.topk_indices_offset[rows]
        picks = picks[: offsets.shape[0]]
        picks.addcmul_(picks >= 0, offsets[:, None])


def _pool_table(attention: Any, table: Tensor, pool_size: int) -> Tensor:
    """A page of pooled keys stands for `pool_size` adjacent pages of tokens. Some steps come with this table."""
    given: Tensor | None = attention.pooled_real_page_table
    return table[:, ::pool_size] // pool_size if given is None else given[: table.shape[0]]
