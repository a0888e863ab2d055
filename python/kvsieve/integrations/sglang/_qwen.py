"""Qwen3.8-Flash-Next: selection and attention. SGLang still prepares the queries, and pools and stores the keys."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import print_info_once
from torch import Tensor

import kvsieve
from kvsieve.integrations._engines import (
    HEAD_DIMS,
    MAX_PAGE_SIZE,
    even_requests,
    first_reason,
    report_parts,
    shared_workspace,
)

from ._hooks import MODEL_LOADED, Hook, after, apply_late, around, instead
from ._packages import why_leave_gqa
from ._refusals import check, is_qwen_indexer

_INDEXER = "sglang.srt.layers.attention.qsa.qsa_indexer.QSAIndexer"
_BACKEND = "sglang.srt.layers.attention.qwen_sparse_attn_backend.QwenSparseAttnBackend"


def _take_selection(_result: None, runner: Any) -> None:
    indexer: Any
    for indexer in filter(is_qwen_indexer, runner.model.modules()):
        pool_size, keys_a_page = indexer.compress_ratio, runner.page_size // indexer.compress_ratio
        features: dict[str, object] = {
            f"indexer_compress_ratio={pool_size} (at most 64)": pool_size > 64,
            f"--page-size {runner.page_size} (only a power of two of pools, up to {MAX_PAGE_SIZE})": not keys_a_page
            or MAX_PAGE_SIZE % keys_a_page,
        }
        check(features, head_dim=indexer.index_head_dim, k=indexer.block_topk, has_scales=False)
        # The indexer may run on a side stream, but that is joined before attention and forked again after it.
        shared_workspace(torch.device(runner.device))
        apply_late(_MODEL_HOOKS)


def _take_attention(_result: None, backend: Any, runner: Any = None) -> None:
    """Runs for each attention back end. A draft model has several."""
    if runner is None:
        return
    pool = backend.token_to_kv_pool
    layers = [module.attn for module in runner.model.modules() if getattr(module, "is_qsa", False)]
    reason = why_leave_gqa(heads=max((layer.tp_q_head_num for layer in layers), default=1)) or first_reason(
        "the plug-in's attention does not serve",
        {
            "this kind or dtype of cache": not backend._supports_fused_kv_pool(pool)
            or getattr(pool, "full_kv_pool", pool).kv_cache_layout != "nhd",
            "models that are not bfloat16": runner.model_config.dtype != torch.bfloat16,
            "heads of this size": any(layer.head_dim not in HEAD_DIMS for layer in layers),
        },
    )
    report_parts(
        "SGLang", {"selection": None, "decode attention": reason, "prefill attention": reason}, print_info_once
    )
    backend.kvsieve_attends = not reason


def _pick_for_decode(
    indexer: Any,
    q: Tensor,
    cache: Tensor,
    table: Tensor,
    _pool_counts: Tensor,
    _max_pools: int,
    _positions: Tensor,
    token_lens: Tensor,
    defer_expansion: bool = False,
    rows_per_request: int = 1,
) -> Tensor:
    """The table has a line a row. Any attention takes positions, even one that could expand the pools itself."""
    return kvsieve.index_topk_pooled(
        q[:, : indexer.index_n_heads], cache[:, :, 0], None, token_lens, table, indexer.block_topk,
        indexer.compress_ratio, **even_requests(table, rows_per_request), workspace=shared_workspace(q.device),
    )  # fmt: skip


def _pick_for_prefill(
    indexer: Any,
    q: Tensor,
    keys: Tensor,
    starts: Tensor,
    ends: Tensor,
    positions: Tensor,
    token_lens: Tensor,
    max_row_keys: int | None = None,
    **_: object,
) -> Tensor:
    """SGLang has gathered the pooled keys, and under context parallelism has taken this rank's rows."""
    from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices

    pools = kvsieve.index_topk_flat(
        q, keys[:, 0], None, None, starts, ends, indexer.block_topk, max_seq_len=max_row_keys or None,
        workspace=shared_workspace(q.device),
    )  # fmt: skip
    tokens: Tensor = expand_qsa_block_indices(pools, positions, token_lens, indexer.compress_ratio, indexer.token_topk)
    return tokens


def _attend(
    stock: Callable[..., Tensor],
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    topk_indices: Tensor | None = None,
    **others: object,
) -> Tensor:
    """The picks are positions. A prompt whose rows are divided among ranks stays with SGLang."""
    is_whole = forward_batch.attn_cp_metadata is None
    if not (getattr(backend, "kvsieve_attends", False) and is_whole and save_kv_cache) or topk_indices is None:
        return stock(backend, q, k, v, layer, forward_batch, save_kv_cache, topk_indices, **others)
    backend.kv_layers.layer(layer.layer_id).store(layer, forward_batch.out_cache_loc, k, v)
    cache, metadata = (
        backend.token_to_kv_pool.layer_router.read(layer.layer_id),
        backend._resolve_metadata(forward_batch),
    )

    if metadata.is_cuda_graph:
        table, table_rows, token_lens = metadata.req_to_token, metadata.row_req_pool_indices, metadata.sequence_lengths
    else:
        table, table_rows = metadata.token_slot_table, metadata.token_to_batch_idx
        token_lens = metadata.sequence_lengths[table_rows]
    # Either the queries or a prefill graph's picks may have rows of padding.
    rows, q = len(table_rows), q.reshape(len(q), layer.tp_q_head_num, layer.head_dim)
    out = q.new_empty(q.shape)
    if rows < len(q):
        out[rows:] = 0
    # With blocks and pages of one token, the kernel turns positions into slots.
    keys, values = cache.key()[:, None], cache.value()[:, None]
    kvsieve.block_sparse_attention(
        q[:rows], keys, values, topk_indices[:rows], 1, token_lens, table, layer.scaling, table_rows=table_rows,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        out=out[:rows], workspace=shared_workspace(q.device),
    )  # fmt: skip
    return out.flatten(1)


_MODEL_HOOKS: dict[str, Hook] = {
    f"{_INDEXER}.select_decode_tokens": instead(_pick_for_decode),
    f"{_INDEXER}.select_prefill_tokens": instead(_pick_for_prefill),
    f"{_BACKEND}.__init__": after(_take_attention),
    f"{_BACKEND}._forward_decode": around(_attend),
    f"{_BACKEND}._forward_extend": around(_attend),
    f"{_BACKEND}.init_forward_metadata_out_graph": after(lambda *_, **__: kvsieve.check_errors()),
}
HOOKS: dict[str, Hook] = {MODEL_LOADED: after(_take_selection)}
