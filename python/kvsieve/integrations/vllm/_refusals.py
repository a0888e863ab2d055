"""Refuses the configurations that the plug-in does not serve, and logs the indexers that it leaves to vLLM."""

import functools
from types import SimpleNamespace
from typing import Any

from torch import nn
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.model_executor.layers import sparse_attn_indexer as layer
from vllm.platforms import current_platform
from vllm.utils import deep_gemm

from kvsieve.integrations._engines import refuse, report
from kvsieve.integrations._versions import UnsupportedError

# vLLM shows only the loggers under its own name.
LOGGER = init_logger("vllm.plugins.kvsieve")


def check_worker(model: nn.Module, config: Any) -> None:
    if not report("vLLM", model, is_served, LOGGER.info_once, LOGGER.warning_once):
        return
    if config.kernel_config.monokernel:
        LOGGER.warning_once("With --monokernel, vLLM's own kernels may pick the keys in decode, in place of kvsieve.")
    # Such a graph is replayed for any batch of its size. But vLLM puts a prefill's lengths into new tensors, and
    # which rows are decoded is decided on the host.
    if config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        raise UnsupportedError(
            "kvsieve's vLLM plug-in does not support cudagraph_mode=FULL, whose graphs would pick a prefill's keys "
            "with the lengths of an earlier step. Use FULL_AND_PIECEWISE or FULL_DECODE_ONLY."
        )


def is_served(module: nn.Module) -> bool:
    # Kimi-K3.1 calls the op without building its layer.
    calls_op = isinstance(module, layer.SparseAttnIndexer) or type(module).__name__ == "KimiK3DSAIndexer"
    return calls_op or hasattr(module, "kvsieve_selects")


def check_plain_keys(features: dict[str, object], head_dim: int, k: int) -> None:
    """For index keys without scales."""
    features["platforms other than CUDA"] = _is_other_platform()
    refuse("vLLM", features, head_dim=head_dim, has_scales=False, k=k, is_cuda=current_platform.is_cuda())


def _is_other_platform() -> bool:
    return bool(current_platform.is_rocm() or current_platform.is_xpu() or current_platform.is_cpu())


def check_call(call: SimpleNamespace, dcp_size: int, layer_class: type | None = None) -> None:
    """The layer and the op give the same names to the arguments that this reads."""
    _check_once(layer_class, dcp_size, call.use_fp4_cache, call.head_dim, call.topk_tokens)


@functools.cache
def _check_once(layer_class: type | None, dcp_size: int, is_fp4: bool, head_dim: int, k: int) -> None:
    features = {
        "platforms other than CUDA": _is_other_platform(),
        "--decode-context-parallel-size above 1": dcp_size > 1,
        "the FP8 cache of compute capability 10, with UE8M0 scales": not is_fp4
        and deep_gemm.mqa_logits_use_mx_scales(),
    }
    if layer_class is not None and layer_class is not layer.SparseAttnIndexer:
        features[f"{layer_class.__name__}, which has kernels of its own"] = True
    refuse("vLLM", features, head_dim=head_dim, k=k, is_cuda=current_platform.is_cuda())
