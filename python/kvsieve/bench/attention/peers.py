"""The peers' attention kernels. Each makes its plan in its first call, which is never timed."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..harness.case import LATENT_DIM, ROPE_DIM
from ..harness.contender import Call, Result
from .inputs import DTYPE, SM_SCALE, AttentionBatch, MlaBatch, split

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


def wrapper_calls(
    batch: MlaBatch, keys: Mapping[Tensor, Sequence[Tensor]], arrays: Sequence[Tensor], page_size: int, causal: bool
) -> dict[str, Call]:
    """A call through each back end of FlashInfer's `BatchMLAPagedAttentionWrapper`. `arrays` are its plan's four."""
    wrapper_type = import_module("flashinfer").mla.BatchMLAPagedAttentionWrapper
    q_nope, q_pe = split(batch.q, batch.case.apart)

    @cache  # not made in advance, so that a back end which fails to load leaves the other its figure
    def planned(backend: str) -> Any:
        wrapper = wrapper_type(_flashinfer_workspace(batch.device), backend=backend)
        wrapper.plan(
            *arrays, num_heads=batch.case.heads, head_dim_ckv=LATENT_DIM, head_dim_kpe=ROPE_DIM, page_size=page_size,
            causal=causal, sm_scale=SM_SCALE, q_data_type=DTYPE, kv_data_type=DTYPE,
        )  # fmt: skip
        return wrapper

    def run(backend: str, out: Tensor, lse: Tensor, layer: Tensor) -> Result:
        planned(backend).run(q_nope, q_pe, *keys[layer], out=out, lse=lse, return_lse=True)
        return out, lse

    backends = ("fa3", "fa2") if is_hopper(batch.device) else ("fa2",)
    return {backend: partial(run, backend, *batch.new_outputs()) for backend in backends}


def flashinfer(batch: AttentionBatch) -> dict[str, Call]:
    arrays = (batch.q_indptr, batch.kv_indptr, batch.kv_indices, batch.kv_lens)
    causal = batch.rows > len(batch.case.requests)  # a single row needs no mask
    return wrapper_calls(batch, batch.keys, arrays, batch.case.page_size, causal)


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
