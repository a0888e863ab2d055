"""FlashInfer's wrapper for paged MLA attention. `mla_attention` needs no schedule, so a plan only keeps arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve._core.arguments import as_int, check_tensors

from .._latent import KEY_DIM, LATENT_DIM, ROPE_DIM, refuse
from ._metadata import Batch, MLAPlanMetadata, checked_list, in_buffers, in_place, read_batch, snapshot, trimmed

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]

_INIT = "BatchMLAPagedAttentionWrapper"
_PLAN = f"{_INIT}.plan"
_RUN = f"{_INIT}.run"

# All run the same kernels. As in FlashInfer, they differ in when they read the batch.
_BUFFERED = ("auto", "fa2", "fa3")
_TABLE_IN_RUN = ("cutlass", "cutile")
_IN_PLACE = (*_TABLE_IN_RUN, "trtllm-gen", "xqa", "cute-dsl", "cute-dsl-monolithic", "cute-dsl-modular")
_BACKENDS = (*_BUFFERED, "autotune", *_IN_PLACE)

_UNSUPPORTED_IN_RUN = (
    *("o_scale", "ckv_scale", "ckv_scale_arr", "kpe_scale", "q_scale"),
    *("sinks", "skip_softmax_threshold_scale_factor", "bmm1_scale", "bmm2_scale"),
)

_CUTLASS_SCALE = 192**-0.5  # built into that back end, which may run without a plan


class _Plan(NamedTuple):
    batch: Batch
    num_heads: int
    page_size: int
    causal: bool
    sm_scale: float
    dtype: torch.dtype
    lse_mode: str


class BatchMLAPagedAttentionWrapper:
    """Call `plan` once for a batch, and then `run` for each layer.

    Args:
        float_workspace_buffer: Only its device is used, which may be the CPU. Callers share this buffer between
            wrappers, so it cannot hold the counters that kvsieve keeps from call to call.
        use_cuda_graph: With the four buffers, `plan` copies the batch into them and `run` reads those, so a captured
            `run` follows the batch of every later `plan`. Without them there is one plan, whose arrays `run` reads.
        backend: "auto", "fa2" and "fa3" use the buffers. With "cutlass" and "cutile", `run` may bring its own table.
        fp8q_backend: ignored, since it concerns FP8 queries alone.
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
        fp8q_backend: str = "auto",
    ) -> None:
        check_tensors(_INIT, ("float_workspace_buffer",), (float_workspace_buffer,))
        if backend not in _BACKENDS:
            raise ValueError(f"{_INIT}: backend is {backend!r}, expected one of {', '.join(map(repr, _BACKENDS))}")
        self.device = float_workspace_buffer.device
        self._backend = backend
        self._for_graph = bool(use_cuda_graph)
        self._plan: _Plan | None = None
        self._buffers: tuple[Tensor, ...] | None = None
        self._reads_in_place = backend in _IN_PLACE
        buffers = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        if use_cuda_graph and backend == "auto" and all(buffer is None for buffer in buffers):
            self._reads_in_place = True
        elif use_cuda_graph and backend in _BUFFERED:
            self._buffers = checked_list(_INIT, *buffers)

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: torch.dtype | None = None,
        kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: torch.dtype | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Describes a batch, as `metadata` or as its fields. The arrays may be on the CPU.

        Args:
            num_heads: It and all up to `kv_data_type` must be given.
            lse_mode: With "base2" or "basee", `run` refuses to give a log-sum-exp in the other base.
            output_dtype, output_scale, scale_mode, skip_softmax, use_sinks: refused unless they change nothing.
            use_profiler, query_layout, kv_cache_layout, enable_pdl: ignored.
        """
        fields = MLAPlanMetadata(qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens)
        if metadata is not None:
            refuse(_PLAN, "metadata describes the batch", **vars(fields))
            if not isinstance(metadata, MLAPlanMetadata):
                raise TypeError(f"{_PLAN}: metadata has type {type(metadata).__name__}, expected an MLAPlanMetadata")
        elif qo_indptr is not None:
            table = {"cum_seq_lens_q": cum_seq_lens_q, "block_tables": block_tables, "seq_lens": seq_lens}
            refuse(_PLAN, "qo_indptr and its like describe the batch", **table)
        if causal is None or sm_scale is None:
            raise TypeError(f"{_PLAN}: {'causal' if causal is None else 'sm_scale'} is None, expected a value")
        if q_data_type is None or q_data_type not in (torch.bfloat16, torch.float16):
            raise TypeError(f"{_PLAN}: q_data_type is {q_data_type}, expected torch.bfloat16 or torch.float16")
        for name, dtype in (("kv_data_type", kv_data_type), ("output_dtype", output_dtype or q_data_type)):
            if dtype != q_data_type:
                raise TypeError(f"{_PLAN}: {name} is {dtype}, expected {q_data_type} to match q_data_type")
        for name, value, accepted in (
            ("head_dim_ckv", head_dim_ckv, (LATENT_DIM,)),
            ("head_dim_kpe", head_dim_kpe, (ROPE_DIM,)),
            ("lse_mode", lse_mode, ("none", "base2", "basee")),
            ("output_scale", output_scale, ("none",)),
            ("scale_mode", scale_mode, ("default",)),
            ("skip_softmax", skip_softmax, (False,)),
            ("use_sinks", use_sinks, (False,)),
        ):
            if value not in accepted:
                raise ValueError(f"{_PLAN}: {name} is {value!r}, expected {' or '.join(map(repr, accepted))}")
        num_heads, page_size = as_int(_PLAN, "num_heads", num_heads), as_int(_PLAN, "page_size", page_size)
        causal, sm_scale = bool(causal), float(sm_scale)
        batch = self._keep(fields if metadata is None else metadata, page_size)
        self._plan = _Plan(trimmed(batch), num_heads, page_size, causal, sm_scale, q_data_type, lse_mode)

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: object = None,
        kv_cache: object = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: float | Tensor | None = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: float | Tensor | None = None,
        bmm2_scale: float | Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the output [T, H, 512], and with `return_lse` also the log-sum-exp, float32 [T, H] in base 2.

        Args:
            q_nope, q_pe: [T, H, 512] and [T, H, 64].
            ckv_cache, kpe_cache: [pages, page_size, 512] and [pages, page_size, 64].
            query, kv_cache: in place of those: one tensor of 576 values, a pair, or a pair of these two forms.
            kv_len, page_table: [T] and [T, P], in place of the plan's batch, for the "cutlass" and "cutile" back ends.
            o_scale, ckv_scale and all after it: refused.
        """
        unsupported = (
            o_scale, ckv_scale, ckv_scale_arr, kpe_scale, q_scale,
            sinks, skip_softmax_threshold_scale_factor, bmm1_scale, bmm2_scale,
        )  # fmt: skip
        for value in unsupported:  # quicker than naming them, on a path that runs for every layer
            if value is not None:
                refuse(_RUN, "it is not supported", **dict(zip(_UNSUPPORTED_IN_RUN, unsupported, strict=True)))
        if query is not None:
            refuse(_RUN, "query holds it", q_nope=q_nope, q_pe=q_pe)
            q_nope, q_pe = _latent_and_rope("query", query)
        if kv_cache is not None:
            refuse(_RUN, "kv_cache holds it", ckv_cache=ckv_cache, kpe_cache=kpe_cache)
            ckv_cache, kpe_cache = _latent_and_rope("kv_cache", kv_cache)
        if not isinstance(q_nope, Tensor) or q_pe is None or not isinstance(ckv_cache, Tensor) or kpe_cache is None:
            check_tensors(_RUN, ("q_nope", "q_pe", "ckv_cache", "kpe_cache"), (q_nope, q_pe, ckv_cache, kpe_cache))
        assert q_nope is not None and q_pe is not None and ckv_cache is not None and kpe_cache is not None

        plan = self._plan
        if plan is not None:
            _check_against(plan, q_nope, ckv_cache, return_lse or lse is not None, return_lse_base_on_e)
        elif self._backend != "cutlass":
            raise RuntimeError(f"{_RUN}: there is no plan yet, expected a call of plan first")
        if plan is not None and kv_len is None and page_table is None:
            q_indptr, kv_indptr, kv_indices, kv_lens = plan.batch
            result = kvsieve.mla_attention(
                q_nope, q_pe, ckv_cache, kpe_cache, q_indptr, kv_indptr, kv_indices, plan.sm_scale,
                kv_lens=kv_lens, causal=plan.causal, natural_lse=return_lse_base_on_e, out=out, lse=lse,
            )  # fmt: skip
        else:
            if self._backend not in _TABLE_IN_RUN:
                refuse(_RUN, "it needs the backend 'cutlass' or 'cutile'", kv_len=kv_len, page_table=page_table)
            if kv_len is None or page_table is None:
                raise ValueError(f"{_RUN}: kv_len or page_table is None, expected both, or neither after a plan")
            sm_scale = _CUTLASS_SCALE if plan is None else plan.sm_scale
            result = kvsieve.mla_attention(
                q_nope, q_pe, ckv_cache, kpe_cache, None, None, page_table, sm_scale,
                kv_lens=kv_len, natural_lse=return_lse_base_on_e, out=out, lse=lse,
            )  # fmt: skip
        return result if return_lse else result[0]

    def _keep(self, metadata: MLAPlanMetadata, page_size: int) -> Batch:
        batch = read_batch(_PLAN, metadata, page_size, prefer_table=self._reads_in_place)
        if self._buffers is not None:
            return in_buffers(_PLAN, batch, self._buffers, page_size)
        if self._for_graph and self._plan is not None:
            raise RuntimeError(
                f"{_PLAN}: there is a plan already, expected one only with use_cuda_graph and no buffers: "
                "a captured run would keep reading the first"
            )
        if self._reads_in_place:
            return in_place(_PLAN, batch, self.device, self._for_graph)
        return snapshot(batch, self.device)


def _check_against(plan: _Plan, q_nope: Tensor, ckv_cache: Tensor, gives_lse: bool, in_base_e: bool) -> None:
    """The plan must have been made for such a run."""
    if q_nope.dtype != plan.dtype:
        raise ValueError(f"{_RUN}: q_nope has dtype {q_nope.dtype}, expected the plan's {plan.dtype}")
    if q_nope.shape[1:2] != (plan.num_heads,):
        raise ValueError(f"{_RUN}: q_nope has shape {list(q_nope.shape)}, expected the plan's {plan.num_heads} heads")
    if ckv_cache.shape[1:2] != (plan.page_size,):
        raise ValueError(
            f"{_RUN}: ckv_cache has shape {list(ckv_cache.shape)}, expected the plan's pages of {plan.page_size}"
        )
    if gives_lse and plan.lse_mode == ("base2" if in_base_e else "basee"):
        raise ValueError(
            f"{_RUN}: return_lse_base_on_e is {in_base_e}, expected {not in_base_e} for the plan's lse_mode "
            f"{plan.lse_mode!r}"
        )


def _latent_and_rope(name: str, value: Any) -> tuple[Tensor, Tensor]:
    if isinstance(value, Tensor):
        if value.ndim != 3 or value.shape[2] != KEY_DIM:
            raise ValueError(f"{_RUN}: {name} has shape {list(value.shape)}, expected three sizes, the last {KEY_DIM}")
        latent, rope = value.split_with_sizes((LATENT_DIM, ROPE_DIM), 2)
        return latent, rope
    if isinstance(value, tuple) and len(value) == 2:
        first, second = value
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return first, second
        for joined, pair in ((first, second), (second, first)):
            if isinstance(joined, Tensor) and isinstance(pair, tuple):
                return _latent_and_rope(name, pair)
    raise TypeError(f"{_RUN}: {name} has type {type(value).__name__}, expected a tensor, a pair of them, or both")
