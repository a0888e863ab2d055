"""The peers' kernels that do not pad a few heads to 64. None takes V4's format. Each gives the ways to call it."""

from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..attention import peers as dense
from ..attention.inputs import SM_SCALE, split
from ..harness.contender import Call
from .inputs import SparseBatch

SGLANG_PREFILL = "sglang.kernels.ops.attention.dsa.triton_sparse_mla_prefill"
SGLANG_DECODE = "sglang.kernels.ops.attention.dsa.triton_sparse_mla_decode"
_SGLANG_MAX_HEADS = 32
_UNION_TILES = (16, 32)  # rows times heads. With any other, SGLang silently runs its kernel for single rows.
_SM90_CASE = ("v32", 8, 2048)  # the format, heads and k that FlashInfer's kernel is compiled for
_SM90_MAX_ROWS = 64


def _counts(batch: SparseBatch) -> list[int]:
    """How many picks each row has."""
    return [min(length, batch.case.k) for length in batch.case.seq_lens]


def _sglang_prefill(batch: SparseBatch, union: int) -> Call:
    attend = import_module(SGLANG_PREFILL).sparse_mla_prefill
    keys, counts, (out, _) = batch.bf16_keys, batch.ints(_counts(batch)), batch.new_outputs()
    return lambda layer: attend(batch.q, keys[layer], batch.slots, SM_SCALE, topk_length=counts, out=out, union=union)


def _sglang_decode(batch: SparseBatch) -> Call:
    attend = import_module(SGLANG_DECODE).triton_sparse_mla_decode_splitk
    q_nope, q_pe = split(batch.q)
    workspace: list[Any] = []  # the first call, which is never timed, fills it
    slots = batch.slots[:, None]
    return lambda layer: attend(q_nope, q_pe, layer.flatten(0, 1), slots, SM_SCALE, workspace=workspace)[0]


def sglang_triton(batch: SparseBatch) -> dict[str, Call]:
    case = batch.case
    if case.format == "v4" or case.heads > _SGLANG_MAX_HEADS:
        return {}
    return {"": _sglang_prefill(batch, union=0) if case.has_prefill else _sglang_decode(batch)}


def sglang_unions(batch: SparseBatch) -> dict[str, Call]:
    """Two or four neighbouring rows gather the union of their picks, which is found inside the timed call."""
    case = batch.case
    if case.format == "v4" or not case.has_prefill:
        return {}
    return {f"{rows} rows": _sglang_prefill(batch, rows) for rows in (2, 4) if rows * case.heads in _UNION_TILES}


def flashinfer_sm90(batch: SparseBatch) -> dict[str, Call]:
    """Each row is a request. A batch with more rows than the kernel takes is cut into several calls."""
    case, mla = batch.case, import_module("flashinfer").mla
    fits = (case.format, case.heads, case.k) == _SM90_CASE and not case.has_prefill
    if not fits or not dense.is_hopper(batch.device) or not hasattr(mla, "sparse_mla_decode_sm90"):  # new in 0.7.8
        return {}
    # By default it would fall back to PyTorch where the kernel fails to build.
    attend = partial(mla.sparse_mla_decode_sm90, sm_scale=SM_SCALE, backend="specialized")
    num_bytes = mla.get_sparse_mla_sm90_workspace_size_bytes(_SM90_MAX_ROWS, 1)
    workspace = torch.empty(num_bytes, dtype=torch.uint8, device=batch.device)
    out, _ = batch.new_outputs()
    by_row = (batch.q[:, None], batch.slots[:, None], batch.ints(_counts(batch)), out[:, None])
    parts = list(zip(*(tensor.split(_SM90_MAX_ROWS) for tensor in by_row), strict=True))

    def decode(layer: Tensor) -> Tensor:
        for q, slots, counts, part in parts:
            attend(q, layer.squeeze(2), slots, counts, workspace, out=part)
        return out

    return {"": decode}


def flashinfer_token_pages(batch: SparseBatch) -> dict[str, Call]:
    """Dense attention in which each row is a request, and its picks are that request's pages of one token."""
    if batch.case.format == "v4":
        return {}
    keys = {layer: split(tokens) for layer, tokens in batch.bf16_keys.items()}
    counts = _counts(batch)
    q_indptr, kv_indptr = batch.ints(range(batch.rows + 1)), batch.ints([0, *accumulate(counts)])
    arrays = (q_indptr, kv_indptr, batch.slots[batch.slots >= 0], batch.ints(counts))
    return dense.wrapper_calls(batch, keys, arrays, page_size=1, causal=False)
