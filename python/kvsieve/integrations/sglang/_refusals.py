"""Checks that run as each indexer is built, before its weights are loaded."""

from typing import Any

from sglang.srt.layers.dcp.layout import dsa_shards_index_k
from sglang.srt.runtime_context import get_memory, get_parallel
from sglang.srt.utils import is_cuda, is_hip, is_npu, is_xpu, print_info_once

from kvsieve.integrations._engines import refuse


def check_dsa(_result: None, indexer: Any, *_arguments: object, **_keywords: object) -> None:
    parallel = get_parallel()
    features = {
        "an indexer cache that --dcp-size divides among ranks": dsa_shards_index_k(),
        "--enable-dsa-cache-layer-split": parallel.enable_dsa_cache_layer_split,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "models with index_init_tokens or index_local_tokens": indexer.num_init_tokens or indexer.num_local_tokens,
        "FlashIndexer's choice of heads": indexer.linear_gate is not None,
    }
    _check(indexer, features)


def check_v4(_result: None, indexer: Any, *_arguments: object, **_keywords: object) -> None:
    _check(indexer, {"--enable-hisparse with DeepSeek-V4": get_memory().enable_hisparse})


def _check(indexer: Any, features: dict[str, object]) -> None:
    features["accelerators other than NVIDIA's"] = is_hip() or is_npu() or is_xpu()
    refuse("SGLang", features, head_dim=indexer.head_dim, k=indexer.index_topk, is_cuda=is_cuda())
    print_info_once("The sparse-attention indexer picks its keys with kvsieve.")
