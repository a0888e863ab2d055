"""Checks that run at start-up: for DeepSeek's and GLM's indexers, before the weights are loaded."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_fp4_indexer import Fp4Indexer
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.layers.dcp.layout import dsa_shards_index_k
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from sglang.srt.utils import is_cuda, is_hip, is_npu, is_xpu, print_info_once, print_warning_once
from torch import nn

from kvsieve.integrations._engines import refuse, report

from ._packages import why_leave_gqa
from ._v4_limits import why_leave_v41


def report_model(model: nn.Module, *_arguments: object, **_keywords: object) -> None:
    report("SGLang", model, _is_served, print_info_once, print_warning_once)


def _is_served(module: nn.Module) -> bool:
    if type(module).__name__ == "DeepseekV41Indexer":
        return why_leave_v41() is None
    if is_minimax_layer(module):
        return why_leave_gqa(heads=1) is None
    return isinstance(module, Indexer | IndexerKPool | C4Indexer) or is_qwen_indexer(module)


def is_minimax_layer(module: Any) -> bool:
    return type(module).__name__ == "MiniMaxM3Attention" and module.is_sparse_attention_layer


def is_qwen_indexer(module: nn.Module) -> bool:
    return type(module).__name__ == "QSAIndexer"


def check_dsa(_result: None, indexer: Any, *_arguments: object, **_keywords: object) -> None:
    parallel, kind = get_parallel(), type(indexer)
    features = {
        "an indexer cache that --dcp-size divides among ranks": dsa_shards_index_k(),
        "--enable-dsa-cache-layer-split": parallel.enable_dsa_cache_layer_split,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        # The replaced methods would never call a subclass's own way to score.
        f"{kind.__name__}, which may score in its own way": kind not in (Indexer, Fp4Indexer, IndexerKPool),
    }
    if isinstance(indexer, Indexer):
        kept = indexer.num_init_tokens + indexer.num_local_tokens
        features["more index_init_tokens and index_local_tokens than index_topk"] = kept > indexer.index_topk
        features["FlashIndexer's choice of heads"] = indexer.linear_gate is not None
    check_indexer(indexer, features)


def check_indexer(indexer: Any, features: dict[str, object]) -> None:
    features["SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK=large (ties go to the lower position)"] = (
        "flashinfer" in (get_exec().kernel.dsa_topk_backend, get_spec().speculative_dsa_topk_backend)
        and (envs.SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK.get() or "").lower() == "large"
    )
    check(features, head_dim=indexer.head_dim, k=indexer.index_topk, has_scales=True)


def check(features: dict[str, object], *, head_dim: int, k: int, has_scales: bool) -> None:
    features["accelerators other than NVIDIA's"] = is_hip() or is_npu() or is_xpu()
    refuse("SGLang", features, head_dim=head_dim, has_scales=has_scales, k=k, is_cuda=is_cuda())
