"""DeepSeek-V3.2 and its kin: decides which parts of their sparse layers kvsieve takes, and has the hooks."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool
from sglang.srt.layers.attention.dsa.utils import is_dsa_enable_prefill_cp
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, HybridLinearKVPool
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import print_info_once

import kvsieve
from kvsieve.integrations._engines import report_parts, shared_workspace

from . import _dsa_attention, _dsa_indexer, _dsa_layer, _dsa_selection, _refusals
from ._hooks import MODEL_LOADED, Hook, after, around, instead, override
from ._packages import needs_plans

_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"
_POOLED = "sglang.srt.layers.attention.dsa.dsa_indexer_kpool.IndexerKPool"
_BACKEND = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend"


def _indexers(runner: Any) -> list[Any]:
    return [module for module in runner.model.modules() if isinstance(module, Indexer | IndexerKPool)]


def _reserve_workspace(_result: None, runner: Any) -> None:
    for indexer in _indexers(runner):
        indexer.kvsieve_workspace = shared_workspace(torch.device(runner.device))


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _why_leave_pool(backend: Any) -> str | None:
    """kvsieve reads and stores by slot, straight in a pool's buffers."""
    pool = backend.token_to_kv_pool
    if backend.dsa_index_kpool > 1 and type(pool) is HybridLinearKVPool:
        pool = pool.full_kv_pool
    if type(pool) is not DSATokenToKVPool:
        return f"the cache is a {type(pool).__name__}"
    return "the cache translates its slots" if backend.runner_ids and backend.runner_ids.is_translating else None


def _take_over(_result: None, backend: Any, model_runner: Any, *_arguments: object, **_keywords: object) -> None:
    """Runs for each attention back end. A draft model has several."""
    if not (indexers := _indexers(model_runner)):
        return
    layers = [module for module in model_runner.model.modules() if getattr(module, "use_dsa", False)]
    layers = [layer for layer in layers if hasattr(layer, "forward_absorb_prepare")]
    pool = _why_leave_pool(backend)
    adapters = "LoRA is enabled" if model_runner.lora_manager is not None else None
    shared_rows = "ranks share a prompt's rows" if is_dsa_enable_prefill_cp() else None

    indexing = pool or adapters or shared_rows or _first(map(_dsa_indexer.why_leave, indexers))
    decode = pool or _dsa_attention.why_leave(backend, model_runner.model_config.dtype)
    preparing = decode or adapters or _first(map(_dsa_layer.why_leave, layers))
    parts = {
        "the indexer's preparation": indexing,
        "selection": None,
        "the attention's preparation": preparing,
        "decode attention": decode,
        "prefill attention": decode,
    }
    report_parts("SGLang", parts, print_info_once)

    backend.kvsieve_selects = True
    for indexer in indexers:
        indexer.kvsieve_prepares = not indexing
    if not decode:
        workspace = shared_workspace(torch.device(backend.device))
        backend.kvsieve_share = _dsa_attention.Share(workspace, get_exec().deterministic.enable_deterministic_inference)
        # For FA3 the back end has picks come as slots, and plans nothing.
        override(backend, dsa_prefill_impl="fa3", dsa_decode_impl="fa3", enable_auto_select_prefill_impl=False)
    for layer in () if preparing else layers:
        # Their class cannot be hooked as the plug-in loads, since its module reads settings as it is imported.
        if "forward_absorb_prepare" not in vars(layer):
            layer.forward_absorb_prepare = functools.partial(_PREPARE, layer.forward_absorb_prepare)


def _plan(stock: Callable[..., Any], backend: Any, *arguments: Any) -> Any:
    """Leaves out a kernel that plans SGLang's own selection."""
    return None if hasattr(backend, "kvsieve_selects") and not needs_plans() else stock(backend, *arguments)


_PREPARE, _ = around(_dsa_layer.prepare)

HOOKS: dict[str, Hook] = {
    MODEL_LOADED: after(_reserve_workspace),
    f"{_INDEXER}.__init__": after(_refusals.check_dsa),
    f"{_INDEXER}._aiter_fused_fp8_active": instead(_dsa_indexer.prepares),
    f"{_INDEXER}._aiter_fused_fp8_prepare_and_store": instead(_dsa_indexer.prepare_and_store),
    f"{_INDEXER}._forward_cuda_k_only": around(_dsa_indexer.store_and_pick_all),
    f"{_INDEXER}._get_topk_paged": instead(_dsa_selection.pick_for_decode),
    f"{_INDEXER}._get_topk_ragged": instead(_dsa_selection.pick_for_prefill),
    f"{_POOLED}.__init__": after(_refusals.check_dsa),
    f"{_POOLED}._forward_cuda_skip_logits": around(_dsa_selection.pool_and_pick_all),
    f"{_POOLED}._get_topk_paged": instead(_dsa_selection.pick_for_decode),
    f"{_POOLED}._get_topk_ragged_kpool_plan": instead(_dsa_selection.pick_for_prefill),
    f"{_BACKEND}.__init__": after(_take_over),
    f"{_BACKEND}._build_topk_v2_plan": around(_plan),
    f"{_BACKEND}._build_kpool_paged_mqa_schedule_metadata": around(_plan),
    f"{_BACKEND}.forward_decode": around(_dsa_attention.attend),
    f"{_BACKEND}.forward_extend": around(_dsa_attention.attend),
    # A graph's replay makes no call that could raise an earlier kernel's error.
    f"{_BACKEND}.init_forward_metadata_out_graph": after(lambda *_, **__: kvsieve.check_errors()),
}
