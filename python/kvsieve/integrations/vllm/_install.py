"""Puts kvsieve's indexer where vLLM's was, and refuses the configurations that it does not serve."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers import sparse_attn_indexer as layer
from vllm.platforms import current_platform
from vllm.utils import deep_gemm

from kvsieve.integrations._engines import refuse

from ._indexer import run_indexer

# The kernel stays registered for as long as this object lives.
_KERNELS = torch.library.Library("vllm", "IMPL")
# vLLM shows only the loggers under its own name.
_LOGGER = init_logger("vllm.plugins.kvsieve")


def install() -> None:
    original = layer.sparse_attn_indexer
    replacement = eager_break_during_capture(_replace(original))

    # Compiled models call the op. It keeps its name, so the graph is split at it as before and compile caches hold.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _KERNELS.impl("sparse_attn_indexer", replacement, current_platform.dispatch_key, allow_override=True)
    # DeepSeek-V3.2 and GLM-5 call the function, under the name that their module imported.
    for module in (layer, sys.modules.get("vllm.models.deepseek_v32.attention")):
        if module is not None:
            vars(module)["sparse_attn_indexer"] = replacement
    layer.SparseAttnIndexer.__init__ = _checked(layer.SparseAttnIndexer.__init__)


def _replace(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    name_arguments = _argument_namer(original)

    @functools.wraps(original)
    def sparse_attn_indexer(*arguments: Any, **keywords: Any) -> torch.Tensor:
        call = name_arguments(arguments, keywords)
        # Some models call the op without building its layer. Their first call is the engine's profiling run.
        _check(call, call.dcp_world_size)
        run_indexer(functools.partial(original, *arguments, **keywords), call)
        picks: torch.Tensor = call.topk_indices_buffer
        return picks

    return sparse_attn_indexer


def _checked(construct: Callable[..., None]) -> Callable[..., None]:
    name_arguments = _argument_namer(construct)

    @functools.wraps(construct)
    def checked(*arguments: Any, **keywords: Any) -> None:
        call = name_arguments(arguments, keywords)
        _check(call, get_current_vllm_config().parallel_config.decode_context_parallel_size, type(call.self))
        construct(*arguments, **keywords)
        _LOGGER.info_once("The sparse-attention indexer picks its keys with kvsieve.")

    return checked


def _argument_namer(function: Callable[..., object]) -> Callable[[tuple[Any, ...], dict[str, Any]], SimpleNamespace]:
    """Does what `Signature.bind` and `apply_defaults` do, without their cost on every call of every layer."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return lambda arguments, keywords: SimpleNamespace(
        **(defaults | dict(zip(defaults, arguments, strict=False)) | keywords)
    )


def _check(call: SimpleNamespace, dcp_size: int, layer_class: type | None = None) -> None:
    """The layer and the op give the same names to the arguments that this reads."""
    _check_once(
        layer_class, dcp_size, call.candidate_blocks is not None, call.use_fp4_cache, call.head_dim, call.topk_tokens
    )


@functools.cache
def _check_once(
    layer_class: type | None, dcp_size: int, has_candidates: bool, is_fp4: bool, head_dim: int, k: int
) -> None:
    platform = current_platform
    features = {
        "platforms other than CUDA": platform.is_rocm() or platform.is_xpu() or platform.is_cpu(),
        "--decode-context-parallel-size above 1": dcp_size > 1,
        "DeepSeek-V4.1's candidate blocks": has_candidates,
        "the FP8 cache of compute capability 10, with UE8M0 scales": not is_fp4
        and deep_gemm.mqa_logits_use_mx_scales(),
    }
    if layer_class is not None and layer_class is not layer.SparseAttnIndexer:
        features[f"{layer_class.__name__}, which has kernels of its own"] = True
    refuse("vLLM", features, head_dim=head_dim, k=k, is_cuda=platform.is_cuda())
