"""MiniMax-M3: selection and attention. SGLang still prepares the queries and stores the keys."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import print_info_once
from torch import Tensor

import kvsieve
from kvsieve.integrations._engines import (
    HEAD_DIMS,
    MAX_PAGE_SIZE,
    Requests,
    block_limits,
    causal_lengths,
    report_parts,
    shared_workspace,
)

from ._hooks import MODEL_LOADED, Hook, after, apply_late, around
from ._packages import why_leave_gqa
from ._refusals import check, is_minimax_layer

_BACKEND = "sglang.srt.layers.attention.minimax_sparse.bf16_backend.MiniMaxBF16SparseAttnBackend"
_CACHE_DTYPES = (torch.bfloat16, torch.float8_e4m3fn)


class _Paging(NamedTuple):
    """What the sparse layers of one step share."""

    page_size: int
    seq_lens: Tensor
    table: Tensor
    requests: Requests


def _layers(runner: Any) -> list[Any]:
    return list(filter(is_minimax_layer, runner.model.modules()))


def _prepare(_result: None, runner: Any) -> None:
    """Off Hopper, SGLang keeps selection too: some of its kernels take blocks in a form of their own."""
    if not (layers := _layers(runner)):
        return
    reason = why_leave_gqa(heads=layers[0].num_heads)
    report_parts(
        "SGLang", dict.fromkeys(("selection", "decode attention", "prefill attention"), reason), print_info_once
    )
    if not reason:
        shared_workspace(torch.device(runner.device))
        apply_late(_MODEL_HOOKS)


def _take_over(_result: None, backend: Any, runner: Any) -> None:
    if not (layers := _layers(runner)) or why_leave_gqa(heads=layers[0].num_heads):
        return
    layer, pool, keep = layers[0], backend.kv_pool, (backend.init_blocks, backend.local_blocks)
    features = block_limits(
        heads=layer.num_idx_heads, block_size=backend.block_size_k, k=backend.topk_blocks, keep=keep
    )
    features |= {
        f"sparse_score_type={backend.score_type}": backend.score_type != "max",
        "MiniMax-M3's index values": not all(each.disable_index_value for each in layers),
        "several indexer heads for a key head": layer.num_idx_heads != layer.num_kv_heads,
        f"attention heads of {layer.head_dim} values": layer.head_dim not in HEAD_DIMS,
        "MiniMax-M3 in another dtype than bfloat16": runner.model_config.dtype != torch.bfloat16,
        f"a cache of {pool.main_pool.dtype}": pool.main_pool.dtype not in _CACHE_DTYPES,
        f"the cache layout {pool.main_pool.kv_cache_layout}": pool.main_pool.kv_cache_layout != "nhd",
        "--enable-hisparse with MiniMax-M3": backend.hisparse_coordinator is not None,
    }
    check(features, head_dim=backend.idx_head_dim, k=backend.topk_blocks, has_scales=False)
    # A step of a draft model may run any one of its layers.
    layer_ids = [each.attn.layer_id for each in layers]
    backend.kvsieve_first_layers = layer_ids if runner.is_draft_worker else layer_ids[:1]


def _find_paging(backend: Any, forward_batch: Any, num_rows: int) -> _Paging:
    mode, seq_lens, lines = forward_batch.forward_mode, forward_batch.seq_lens, forward_batch.req_pool_indices
    requests: Requests = {}
    if mode.is_target_verify():
        rows_each, seq_lens = backend.speculative_num_draft_tokens, backend._linear_verify_meta.seq_lens
        requests["q_indptr"] = torch.arange(0, len(seq_lens) + 1, rows_each, device=seq_lens.device)
    elif not mode.is_decode():
        requests["q_indptr"] = torch.nn.functional.pad(forward_batch.extend_seq_lens.cumsum(0), (1, 0))
        seq_lens = causal_lengths(requests["q_indptr"], seq_lens, num_rows)
    page_size = math.gcd(backend.page_size, MAX_PAGE_SIZE)
    if page_size == 1:
        return _Paging(1, seq_lens, backend.req_to_token, {**requests, "table_rows": lines})
    return _Paging(page_size, seq_lens, backend.req_to_token[lines, ::page_size] // page_size, requests)


def _attend(
    stock: Callable[..., tuple[None, Tensor]],
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    **keywords: Any,
) -> tuple[None, Tensor]:
    """The back end's `forward_decode` and `forward_extend`. Their first result is for index values."""
    if not hasattr(backend, "kvsieve_first_layers"):
        return stock(backend, q, k, v, layer, forward_batch, save_kv_cache, **keywords)
    if not backend._is_sparse_kv_cached_by_fusion(forward_batch, layer.layer_id):
        backend.kv_pool.set_fused_kv_index_buffer(
            layer, forward_batch.out_cache_loc, k, v, keywords["idx_k"], None,
            layer.k_scale_float, layer.v_scale_float, layer.idx_k_scale_float, layer.idx_v_scale_float,
        )  # fmt: skip
    # Every run of the model does this again, so a graph's capture records it whatever its warm-up has left.
    if layer.layer_id in backend.kvsieve_first_layers:
        backend.kvsieve_paging = _find_paging(backend, forward_batch, len(q))
    page_size, seq_lens, table, requests = backend.kvsieve_paging
    caches = backend._get_layer_caches(layer.layer_id, True)[:3]
    keys, values, index_keys = (cache.unflatten(0, (-1, page_size)) for cache in caches)

    workspace, block_size = shared_workspace(q.device), backend.block_size_k
    blocks = kvsieve.index_topk_blocks(
        keywords["idx_q"].to(index_keys.dtype), index_keys[:, :, 0], seq_lens, table, backend.topk_blocks, block_size,
        keep=(backend.init_blocks, backend.local_blocks), **requests, workspace=workspace,
    )  # fmt: skip
    scales = {} if keys.dtype == q.dtype else {"k_scale": layer.k_scale_float, "v_scale": layer.v_scale_float}
    out, _ = kvsieve.block_sparse_attention(
        q, keys, values, blocks, block_size, seq_lens, table, layer.scaling, **requests, **scales,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference, workspace=workspace,
    )  # fmt: skip
    return None, out.flatten(1)


_MODEL_HOOKS: dict[str, Hook] = {
    f"{_BACKEND}.__init__": after(_take_over),
    f"{_BACKEND}.forward_decode": around(_attend),
    f"{_BACKEND}.forward_extend": around(_attend),
    f"{_BACKEND}.init_forward_metadata_out_graph": after(lambda *_, **__: kvsieve.check_errors()),
}
HOOKS: dict[str, Hook] = {MODEL_LOADED: after(_prepare)}
