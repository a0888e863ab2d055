"""Puts kvsieve's indexer and back ends where vLLM's were, and its checks where vLLM builds and starts a model."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import sparse_attn_indexer as layer
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ._indexer import argument_namer, run_indexer
from ._packages import spare_deep_gemm
from ._parts import before_loading, take_over
from ._refusals import check_call, check_worker

# The kernel stays registered for as long as this object lives.
_KERNELS = torch.library.Library("vllm", "IMPL")
# A module each, since any of vLLM's may fail to import.
_BACKENDS = {
    AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE: "_flashattn",
    AttentionBackendEnum.FLASHMLA_SPARSE: "_flashmla",
    AttentionBackendEnum.FLASHINFER_MLA_SPARSE_SM90: "_flashinfer",
}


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
    spare_deep_gemm(layer)
    layer.SparseAttnIndexer.__init__ = _checked_layer(layer.SparseAttnIndexer.__init__)
    for backend, module in _BACKENDS.items():
        if not backend.is_overridden():
            register_backend(backend, f"{__package__}.{module}.Backend")
    WorkerWrapperBase.init_device = _taking_over(WorkerWrapperBase.init_device)
    WorkerWrapperBase.initialize_from_config = _checked_worker(WorkerWrapperBase.initialize_from_config)


def _replace(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    name_arguments = argument_namer(original)

    @functools.wraps(original)
    def sparse_attn_indexer(*arguments: Any, **keywords: Any) -> torch.Tensor:
        call = name_arguments(arguments, keywords)
        # Some models call the op without building its layer. Their first call is the engine's profiling run.
        check_call(call, call.dcp_world_size)
        run_indexer(functools.partial(original, *arguments, **keywords), call)
        picks: torch.Tensor = call.topk_indices_buffer
        return picks

    return sparse_attn_indexer


def _checked_layer(construct: Callable[..., None]) -> Callable[..., None]:
    name_arguments = argument_namer(construct)

    @functools.wraps(construct)
    def checked(*arguments: Any, **keywords: Any) -> None:
        call = name_arguments(arguments, keywords)
        check_call(call, get_current_vllm_config().parallel_config.decode_context_parallel_size, type(call.self))
        construct(*arguments, **keywords)

    return checked


def _taking_over(init_device: Callable[[Any], None]) -> Callable[[Any], None]:
    """A worker's class is known only here, and not every caller loads the model through the wrapper."""

    @functools.wraps(init_device)
    def init_and_hook(wrapper: Any) -> None:
        init_device(wrapper)
        worker, load = wrapper.worker, wrapper.worker.load_model

        def load_and_take_over(*arguments: Any, **keywords: Any) -> None:
            before_loading(worker)
            load(*arguments, **keywords)
            take_over(worker)

        worker.load_model = load_and_take_over

    return init_and_hook


def _checked_worker(initialize: Callable[..., None]) -> Callable[..., None]:
    """Every worker passes here with its model. It settles its kind of graphs as it makes its caches."""

    @functools.wraps(initialize)
    def checked(wrapper: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(wrapper, *arguments, **keywords)
        check_worker(wrapper.worker.get_model(), wrapper.vllm_config)

    return checked
