"""Decides which parts of a loaded model's sparse layers kvsieve takes, puts them in place, and logs them."""

import functools
import sys
from typing import Any

import torch
from vllm.platforms import current_platform

from kvsieve.integrations._engines import report_parts, shared_workspace

from . import _minimax, _packages, _qwen
from ._attention import SparseAttention
from ._packages import why_leave_mla
from ._refusals import LOGGER, is_served
from ._rope import rope_table

_Parts = dict[str, str | None]  # None for a part that kvsieve takes, or else why it does not

_PREPARATION = ("the indexer's preparation", "the attention's preparation")


def before_loading(worker: Any) -> None:
    """Some models settle their caches' records or their kernels as their layers are built."""
    if current_platform.is_rocm():  # which has other modules, and is refused with the first indexer that we serve
        return
    _packages.leave_out_plans(worker.device)
    model_type = str(getattr(worker.vllm_config.model_config.hf_config, "model_type", ""))
    if model_type == "deepseek_v41":
        from . import _v41

        _v41.install(worker.device)
    elif model_type.startswith("glm5_next"):
        from . import _glm

        _glm.install(worker.vllm_config)
    elif model_type.startswith("minimax_m3"):
        _minimax.install(worker.device)


def take_over(worker: Any) -> None:
    """Runs when the weights have loaded, and before vLLM measures the memory that is left for its caches."""
    config, device = worker.vllm_config, worker.device
    selects = any(map(is_served, worker.get_model().modules()))
    parts: _Parts = {"selection": None} if selects else {}
    if layers := _layers(config, "vllm.models.deepseek_v32.attention", "DeepseekV32Attention"):
        parts |= _take_v32(layers, config, device)
    elif layers := _layers(config, "vllm.models.deepseek_v4.attention", "DeepseekV4Attention"):
        parts |= _take_v4(layers, config, device)
    elif layers := _layers(config, f"{__package__}._v41", "Attention"):
        parts |= _take_v41(layers, config)
    elif layers := _layers(config, "vllm.models.qwen4_exp.nvidia.qsa", "Qwen4ExpQSAAttention"):
        parts |= _qwen.take(layers, device)
    elif layers := _layers(config, "vllm.models.minimax_m3.nvidia.model", "MiniMaxM3SparseAttention"):
        parts |= _minimax.take(layers, device)
    elif layers := _pooled_layers(config):
        parts |= _take_glm(layers, config, device)
    elif selects:
        reason = "kvsieve does not replace this model's"
        parts |= dict.fromkeys(("preparation", "attention"), reason)
    if None in parts.values():
        shared_workspace(device)
    report_parts("vLLM", parts, LOGGER.info_once)
    _packages.spare_flashmla(config, device)


def _layers(config: Any, module: str, name: str) -> list[Any]:
    """Those of a drafter too. A model's module has needs of its own, so it is not imported for another model."""
    kinds = (getattr(sys.modules[module], name),) if module in sys.modules else ()
    return [layer for layer in config.compilation_config.static_forward_context.values() if isinstance(layer, kinds)]


def _pooled_layers(config: Any) -> list[Any]:
    """GLM-5.3-Flash's are vLLM's general layers."""
    layers = _layers(config, "vllm.model_executor.layers.attention.mla_attention", "MLAAttention")
    return [layer for layer in layers if hasattr(layer.indexer, "index_kpool") and is_served(layer.indexer.indexer_op)]


def _why_leave_any(config: Any, device: torch.device, heads: int) -> str | None:
    if reason := why_leave_mla(device, heads=heads, is_prefill=False):
        return reason
    if config.parallel_config.prefill_context_parallel_size > 1:
        return "kvsieve is not tested with prefill context parallelism"
    if config.attention_config.hisparse_config is not None:
        return "kvsieve does not read HiSparse's caches"
    return None


def _why_leave_layers(layers: list[Any], kind: Any, rope_dim: int) -> str | None:
    """All layers or none: in vLLM's attention, those that share picks also share their conversion to slots."""
    for layer in layers:
        if type(layer) is not kind:
            return f"kvsieve does not know {type(layer).__name__}"
        if not isinstance(layer.impl, SparseAttention):
            return "kvsieve stands in only for vLLM's own FLASH_ATTN_MLA_SPARSE and FLASHMLA_SPARSE, and FlashInfer's"
        if type(layer.impl) is not type(layers[0].impl):
            return "the layers have different attention back ends"
        if (layer.kv_lora_rank, layer.qk_rope_head_dim) != (512, rope_dim):
            return f"kvsieve takes this model's tokens with 512 latent and {rope_dim} positional values"
        if layer.impl.kv_cache_dtype not in ("auto", "bfloat16", "float16", "fp8_ds_mla"):
            return f"kvsieve does not read this back end's {layer.impl.kv_cache_dtype} cache"
    return None


def _why_leave_preparation(layers: list[Any], max_len: int) -> str | None:
    if layers[0].use_sp_shardq:
        return "kvsieve is not tested with sparse_mla_shard_q_mode=fuse_sp"
    if any(layer.rotary_emb.cos_sin_cache.shape[0] < max_len for layer in layers):
        return "--max-model-len is past the model's RoPE table"
    return None


def _take_mla(layers: list[Any], config: Any, device: torch.device, kind: type, rope_dim: int) -> _Parts:
    heads = layers[0].impl.num_heads
    decode = _why_leave_any(config, device, heads) or _why_leave_layers(layers, kind, rope_dim)
    parts = {"decode attention": decode}
    parts["prefill attention"] = decode or why_leave_mla(device, heads=heads, is_prefill=True)
    if layers[0].use_shardq:
        all_heads = heads * config.parallel_config.tensor_parallel_size
        sharded = decode or why_leave_mla(device, heads=all_heads, is_prefill=True)
        parts["the attention of long prefills, in which a rank has all heads (sparse_mla_shard_q)"] = sharded
    for layer in () if decode else layers:
        layer.impl.uses_kvsieve = True
    return parts


def _take_v32(layers: list[Any], config: Any, device: torch.device) -> _Parts:
    from vllm.models.deepseek_v32.attention import DeepseekV32Attention

    from . import _preparation

    parts = _take_mla(layers, config, device, DeepseekV32Attention, 64)
    preparation = parts["decode attention"] or _why_leave_preparation(layers, config.model_config.max_model_len)
    for layer in () if preparation else layers:
        # The indexer's RoPE has the same table.
        layer.forward = functools.partial(_preparation.forward, layer, rope_table(layer.rotary_emb, config))
    return dict.fromkeys(_PREPARATION, preparation) | parts


def _take_glm(layers: list[Any], config: Any, device: torch.device) -> _Parts:
    from vllm.model_executor.layers.attention.mla_attention import MLAAttention

    return _take_mla(layers, config, device, MLAAttention, 0)


def _take_v4(layers: list[Any], config: Any, device: torch.device) -> _Parts:
    from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

    from . import _v4_attention

    heads = layers[0].n_local_heads
    decode = _why_leave_any(config, device, heads)
    if not decode and any(type(layer) is not DeepseekV4FlashMLAAttention for layer in layers):
        decode = "kvsieve stands in only for FLASHMLA_SPARSE_DSV4"
    prefill = decode or why_leave_mla(device, heads=heads, is_prefill=True)
    if not prefill and layers[0].max_image_tokens:
        prefill = "kvsieve is not tested with images in the window"
    for layer in layers:
        if not decode:
            layer._forward_decode = functools.partial(_v4_attention.decode, layer)
        if not prefill:
            layer._forward_prefill = functools.partial(_v4_attention.prefill, layer)
    return {
        "decode attention": decode,
        "prefill attention": prefill,
        "the compressors, and the preparation of queries and keys": "kvsieve does not replace DeepSeek-V4's",
    }


def _take_v41(layers: list[Any], config: Any) -> _Parts:
    """These layers are kvsieve's already."""
    from ._v41_writers import Compressor, Indexer

    for layer in layers:
        for writer in (layer.compressor, layer.indexer):
            if isinstance(writer, Compressor | Indexer):
                writer.table = rope_table(layer.rotary_emb, config)
    return {"decode attention": None, "prefill attention": None}
