"""GLM-5.3-Flash: puts kvsieve's selection where vLLM's pooled indexer was."""

import functools
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.models.glm5next.nvidia import sparse_indexer

from kvsieve.integrations._engines import refuse

from ._indexer import argument_namer, run_pooled_indexer
from ._packages import spare_deep_gemm
from ._refusals import check_call

_STOCK = sparse_indexer.sparse_attn_indexer_kpool
_name_arguments = argument_namer(_STOCK)


def install(config: Any) -> None:
    model = config.model_config.hf_text_config
    if model.index_topk is None:
        return
    features = {
        "GLM-5.3-Flash with --monokernel": config.kernel_config.monokernel,
        "--decode-context-parallel-size above 1": config.parallel_config.decode_context_parallel_size > 1,
        f"index_kpool={model.index_kpool} (at most 64)": model.index_kpool > 64,
    }
    refuse("vLLM", features)
    spare_deep_gemm(sparse_indexer)
    sparse_indexer.sparse_attn_indexer_kpool = eager_break_during_capture(_select)
    sparse_indexer.SparseAttnIndexerKpool.kvsieve_selects = True


@functools.wraps(_STOCK)
def _select(*arguments: Any, **keywords: Any) -> Tensor:
    call = _name_arguments(arguments, keywords)
    check_call(call, call.dcp_world_size)  # the first call is the engine's profiling run
    run_pooled_indexer(_STOCK, call)
    picks: Tensor = call.topk_indices_buffer
    return picks
