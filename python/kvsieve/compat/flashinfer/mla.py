"""FlashInfer's wrapper for paged MLA attention. `mla_attention` needs no schedule, so a plan only keeps arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve._arguments import as_int, check_tensors

from .._latent import LATENT_DIM, ROPE_DIM, refuse

__all__ = ["BatchMLAPagedAttentionWrapper"]

_INIT = "BatchMLAPagedAttentionWrapper"
_PLAN = f"{_INIT}.plan"
_RUN = f"{_INIT}.run"
_BACKENDS = ("auto", "fa2", "fa3", "cutlass")
_CUTLASS_SCALE = 192**-0.5  # that back end takes none, and has this one built in


class _Indices(NamedTuple):
    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    kv_len_arr: Tensor


class _Plan(NamedTuple):
    indices: _Indices
    num_heads: int
    page_size: int
    causal: bool
    sm_scale: float
    dtype: torch.dtype


class BatchMLAPagedAttentionWrapper:
    """Call `plan` once for a batch, and then `run` for each layer.

    Args:
        float_workspace_buffer: Only its device is used, which may be the CPU. Callers share this buffer between
            wrappers, so it cannot hold the counters that kvsieve keeps from call to call.
        use_cuda_graph: `plan` copies its four arrays into the four buffers given here, and `run` reads those. A
            captured `run` then follows every later `plan`.
        backend: "auto", "fa2" and "fa3" are the same. With "cutlass", `run` takes a block table and needs no plan.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        check_tensors(_INIT, ("float_workspace_buffer",), (float_workspace_buffer,))
        if backend not in _BACKENDS:
            raise ValueError(f"{_INIT}: backend is {backend!r}, expected one of {', '.join(map(repr, _BACKENDS))}")
        self.device = float_workspace_buffer.device
        self._takes_table = backend == "cutlass"
        self._plan: _Plan | None = None
        self._buffers: _Indices | None = None
        if use_cuda_graph and not self._takes_table:
            self._buffers = _checked_indices(_INIT, qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
    ) -> None:
        """Describes a batch of B requests. The arrays may be on the CPU, and none is read back from the device.

        Args:
            qo_indptr, kv_indptr: [B + 1] or longer, where each request's rows and page ids start.
            kv_indices: The page ids.
            kv_len_arr: [B], each request's number of keys.
        """
        given = _checked_indices(_PLAN, qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        for name, size, wanted in (
            ("head_dim_ckv", head_dim_ckv, LATENT_DIM),
            ("head_dim_kpe", head_dim_kpe, ROPE_DIM),
        ):
            if size != wanted:
                raise ValueError(f"{_PLAN}: {name} is {size}, expected {wanted}")
        if q_data_type not in (torch.bfloat16, torch.float16):
            raise TypeError(f"{_PLAN}: q_data_type is {q_data_type}, expected torch.bfloat16 or torch.float16")
        if kv_data_type != q_data_type:
            raise TypeError(f"{_PLAN}: kv_data_type is {kv_data_type}, expected {q_data_type} to match q_data_type")
        num_heads, page_size = as_int(_PLAN, "num_heads", num_heads), as_int(_PLAN, "page_size", page_size)
        causal, sm_scale = bool(causal), float(sm_scale)
        end = len(kv_len_arr) + 1
        for name, indptr in (("qo_indptr", qo_indptr), ("kv_indptr", kv_indptr)):
            if len(indptr) < end:
                raise ValueError(f"{_PLAN}: {name} has {len(indptr)} entries, expected {end} to match kv_len_arr")

        kept = _kept(given, self.device) if self._buffers is None else _filled(self._buffers, given)
        kept = kept._replace(qo_indptr=kept.qo_indptr[:end], kv_indptr=kept.kv_indptr[:end])
        self._plan = _Plan(kept, num_heads, page_size, causal, sm_scale, q_data_type)

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the output [T, H, 512], and with `return_lse` also the log-sum-exp, float32 [T, H] in base 2.

        Args:
            q_nope, q_pe: [T, H, 512] and [T, H, 64].
            ckv_cache, kpe_cache: [pages, page_size, 512] and [pages, page_size, 64].
            kv_len, page_table: [T] and [T, P], for the "cutlass" back end. The others ignore them.
        """
        refuse(
            _RUN, "FP8 caches and outputs are not supported",
            o_scale=o_scale, ckv_scale=ckv_scale, ckv_scale_arr=ckv_scale_arr, kpe_scale=kpe_scale,
        )  # fmt: skip
        if self._takes_table:
            if kv_len is None or page_table is None:
                raise ValueError(f"{_RUN}: kv_len or page_table is None, expected both with backend 'cutlass'")
            result = kvsieve.mla_attention(
                q_nope, q_pe, ckv_cache, kpe_cache, None, None, page_table, _CUTLASS_SCALE,
                kv_lens=kv_len, natural_lse=return_lse_base_on_e, out=out, lse=lse,
            )  # fmt: skip
        else:
            plan = self._plan_for(q_nope, ckv_cache)
            q_indptr, kv_indptr, kv_indices, kv_lens = plan.indices
            result = kvsieve.mla_attention(
                q_nope, q_pe, ckv_cache, kpe_cache, q_indptr, kv_indptr, kv_indices, plan.sm_scale,
                kv_lens=kv_lens, causal=plan.causal, natural_lse=return_lse_base_on_e, out=out, lse=lse,
            )  # fmt: skip
        return result if return_lse else result[0]

    def _plan_for(self, q_nope: Tensor, ckv_cache: Tensor) -> _Plan:
        """The last plan, which must have been made for such tensors."""
        plan = self._plan
        if plan is None:
            raise RuntimeError(f"{_RUN}: there is no plan yet, expected a call of plan first")
        if not isinstance(q_nope, Tensor) or not isinstance(ckv_cache, Tensor):
            check_tensors(_RUN, ("q_nope", "ckv_cache"), (q_nope, ckv_cache))
        if q_nope.dtype != plan.dtype:
            raise ValueError(f"{_RUN}: q_nope has dtype {q_nope.dtype}, expected the plan's {plan.dtype}")
        if q_nope.shape[1:2] != (plan.num_heads,):
            raise ValueError(
                f"{_RUN}: q_nope has shape {list(q_nope.shape)}, expected the plan's {plan.num_heads} heads"
            )
        if ckv_cache.shape[1:2] != (plan.page_size,):
            raise ValueError(
                f"{_RUN}: ckv_cache has shape {list(ckv_cache.shape)}, expected the plan's pages of {plan.page_size}"
            )
        return plan


def _checked_indices(call: str, *arrays: Tensor | None) -> _Indices:
    check_tensors(call, _Indices._fields, arrays)
    indices = _Indices._make(arrays)
    for name, array in zip(_Indices._fields, indices, strict=True):
        if array.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{call}: {name} has dtype {array.dtype}, expected torch.int32 or torch.int64")
        if array.ndim != 1:
            raise ValueError(f"{call}: {name} has shape {list(array.shape)}, expected one dimension")
    return indices


def _copy(target: Tensor, source: Tensor) -> Tensor:
    """Does not wait for the device, yet leaves the caller free to overwrite `source` at once."""
    if target.is_cuda and not source.is_cuda and source.is_pinned():
        source = torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)
    return target.copy_(source, non_blocking=target.is_cuda)


def _kept(given: _Indices, device: torch.device) -> _Indices:
    """As in FlashInfer, offsets and lengths are fixed here, while page ids on the device are read by each `run`."""

    def copied(array: Tensor) -> Tensor:
        return _copy(torch.empty_like(array, device=device), array)

    page_ids = given.kv_indices if given.kv_indices.device == device else copied(given.kv_indices)
    return _Indices(copied(given.qo_indptr), copied(given.kv_indptr), page_ids, copied(given.kv_len_arr))


def _filled(buffers: _Indices, given: _Indices) -> _Indices:
    targets = buffers._replace(kv_indices=buffers.kv_indices[: len(given.kv_indices)])
    for name, target, source in zip(_Indices._fields, targets, given, strict=True):
        if len(target) != len(source):
            raise ValueError(
                f"{_PLAN}: {name} has {len(source)} entries, expected {'at most ' if name == 'kv_indices' else ''}"
                f"the {len(target)} of its buffer, as use_cuda_graph is set"
            )
    for target, source in zip(targets, given, strict=True):
        _copy(target, source)
    return buffers
