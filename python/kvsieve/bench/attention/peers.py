"""The peers' attention kernels. Each makes its plan in its first call, which is never timed."""

import inspect
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..harness.case import LATENT_DIM, ROPE_DIM
from ..harness.contender import Call, Result
from .inputs import DTYPE, SM_SCALE, AttentionBatch

_FLASHINFER_WORKSPACE_BYTES = 128 << 20
_FLASH_MLA_PAGE_SIZE = 64


@cache
def _flashinfer_workspace(device: torch.device) -> Tensor:
    return torch.empty(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def hopper_options(flash_mla_call: Any) -> dict[str, Any]:
    """sgl-flash-mla keeps its Hopper kernels behind a keyword."""
    return {"use_legacy": True} if "use_legacy" in inspect.signature(flash_mla_call).parameters else {}


def _wrapper_call(wrapper_type: Any, backend: str, batch: AttentionBatch) -> Call:
    """A call through FlashInfer's `BatchMLAPagedAttentionWrapper`."""
    case = batch.case
    out, lse = batch.new_outputs()

    @cache  # not made in advance, so that a back end which fails to load leaves the other its figure
    def planned() -> Any:
        wrapper = wrapper_type(_flashinfer_workspace(batch.device), backend=backend)
        causal = batch.rows > len(case.requests)  # a single row needs no mask
        wrapper.plan(
            batch.q_indptr, batch.kv_indptr, batch.kv_indices, batch.kv_lens,
            case.heads, LATENT_DIM, ROPE_DIM, case.page_size, causal, SM_SCALE, DTYPE, DTYPE,
        )  # fmt: skip
        return wrapper

    def run(layer: Tensor) -> Result:
        planned().run(batch.q_nope, batch.q_pe, *batch.keys[layer], out=out, lse=lse, return_lse=True)
        return out, lse

    return run


def flashinfer(batch: AttentionBatch) -> dict[str, Call]:
    wrapper_type = import_module("flashinfer").mla.BatchMLAPagedAttentionWrapper
    backends = ("fa3", "fa2") if is_hopper(batch.device) else ("fa2",)
    return {backend: _wrapper_call(wrapper_type, backend, batch) for backend in backends}


def flash_mla(batch: AttentionBatch) -> dict[str, Call]:
    case = batch.case
    is_decode = not case.has_prefill and len(set(map(len, case.requests))) == 1
    if not is_decode or case.apart or case.page_size != _FLASH_MLA_PAGE_SIZE or not is_hopper(batch.device):
        return {}
    module = import_module("flash_mla")
    attend = module.flash_mla_with_kvcache
    q = batch.q.unflatten(0, (len(case.requests), -1))
    caches = {layer: layer.unsqueeze(2) for layer in batch.layers}
    schedule = module.get_mla_metadata(batch.kv_lens, q.shape[1] * case.heads, 1)
    options = hopper_options(attend)
    return {
        "": lambda layer: attend(
            q, caches[layer], batch.table, batch.kv_lens, LATENT_DIM, *schedule, SM_SCALE, causal=True, **options
        )
    }
