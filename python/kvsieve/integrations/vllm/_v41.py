"""DeepSeek-V4.1: the layers that vLLM builds with the plug-in, and the choice of their caches' records."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41 import attention
from vllm.models.deepseek_v41.nvidia import model
from vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.attention import DeepseekV41HopperAttention

import kvsieve
from kvsieve.integrations._engines import first_reason, refuse, report_records

from . import _v4_attention
from ._refusals import LOGGER
from ._v41_writers import Compressor, Indexer


class Attention(DeepseekV41HopperAttention):  # type: ignore[misc]
    """On vLLM's records. Its general indexer calls the op that kvsieve replaces, and the one for Hopper does not."""

    _forward_decode = _v4_attention.decode
    _forward_prefill = _v4_attention.prefill

    def _indexer_cls(self, _cache: object) -> Any:
        return attention.DeepseekV4Indexer

    def _indexer_cache_cls(self) -> Any:
        return attention.DeepseekV4IndexerCache

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        if get_forward_context().attn_metadata is None:
            output.zero_()  # vLLM would also reserve room to unpack whole requests
        else:
            super().forward_mqa(q, kv, positions, output)


class NativeAttention(Attention):
    """On the model's own records. vLLM still writes those of the window, which are FP8."""

    compressor_cls = Compressor
    packed_kv_cache_dtype = "nvfp4_ds_mla"

    def _indexer_cls(self, _cache: object) -> Any:
        return Indexer


def install(device: torch.device) -> None:
    model._select_dsv4_attn_cls = functools.partial(_choose_layer, device)


def _choose_layer(device: torch.device, config: Any) -> type[Attention]:
    """vLLM asks before it builds each layer, also of a draft model."""
    settings, parallel = config.attention_config, config.parallel_config
    features = {
        "DeepSeek-V4.1 on a card other than Hopper": kvsieve.backend(device) == "portable",
        "DeepSeek-V4.1 with a back end other than FLASHMLA_SPARSE_DSV41": settings.backend is not None
        and not settings.backend.name.startswith("FLASHMLA_SPARSE"),
        "DeepSeek-V4.1 with prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "DeepSeek-V4.1 with pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "DeepSeek-V4.1 with HiSparse": settings.hisparse_config is not None,
    }
    refuse("vLLM", features)
    # Otherwise the layers that pick among candidates get an op of their own.
    settings.indexer_sparse_logits = False
    is_native = report_records("vLLM", _why_leave_records(config), LOGGER.info_once)
    # vLLM answers these by the card. A layer's caches and the writers of its window follow the answers.
    attention._use_v41_mxfp8_kv_record = lambda: is_native
    attention._indexer_uses_fp4 = lambda _config: is_native
    return NativeAttention if is_native else Attention


def _why_leave_records(config: Any) -> str | None:
    """The first layer replaces a `cache_dtype` of "auto" or "fp8" with the name of its records."""
    return first_reason(
        "kvsieve does not use DeepSeek-V4.1's own records with",
        {
            "a KV connector or offloading": config.kv_transfer_config is not None,
            "an indexer_kv_dtype": config.attention_config.indexer_kv_dtype != "auto",
            "--kv-cache-dtype fp8_ds_mla": config.cache_config.cache_dtype == "fp8_ds_mla",
        },
    )
