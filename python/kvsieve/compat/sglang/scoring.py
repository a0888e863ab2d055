"""SGLang's paged scoring: its CuTe DSL runner, and its adapters over that, DeepGEMM and AITER.

An adapter takes q_fp8 [T, H, 128] and weights [T, H], whose rows from `q_offset` on are padding, and a table with a
line for each row, or for AITER each request. It returns float32 [q_offset, max_seq_len], undefined where a row does not
see a key.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvsieve._core.arguments import as_int, check_tensors

from .._logits import as_size, check_dtype
from .._paged import check_page_size, paged_logits


class CuteDSLPagedMQALogitsRunner:
    """SGLang's runner keeps compiled kernels. This one has nothing to keep."""

    @classmethod
    def forward(
        cls,
        q: Tensor,
        kv_fused: Tensor,
        weights: Tensor,
        context_lens: Tensor,
        block_table: Tensor,
        schedule_meta: Tensor | None,
        max_context_len: int,
        num_epi_subtiles: int | None = None,
        epi_dtype: torch.dtype = torch.float32,
        acc_dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Returns the scores [B * next_n, max_context_len] of q [B, next_n, H, 128], undefined where a key is unseen.

        Args:
            context_lens: [B], the last row's length, with one key fewer for each row before.
            schedule_meta, num_epi_subtiles: ignored.
            epi_dtype, acc_dtype: float32 only.
            output_dtype: float32, or float16 or bfloat16 to have the float32 scores rounded.
        """
        call = "CuteDSLPagedMQALogitsRunner.forward"
        check_dtype(call, "epi_dtype", epi_dtype, (torch.float32,))
        check_dtype(call, "acc_dtype", acc_dtype, (torch.float32,))
        check_dtype(call, "output_dtype", output_dtype, (torch.float32, torch.float16, torch.bfloat16))
        width = as_size(call, "max_context_len", max_context_len)
        return paged_logits(call, q, kv_fused, weights, context_lens, block_table, width, dtype=output_dtype)


def deepgemm_paged_mqa_logits_native(
    fp8_paged_mqa_logits_fn: Callable[..., Tensor],
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    ctx_lens_2d: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor | None,
    max_seq_len: int,
    *,
    q_offset: int,
    B: int,
    next_n: int,
) -> Tensor:
    """Calls the function given, such as `deep_gemm.fp8_paged_mqa_logits`, on B requests of next_n rows."""
    q, weights, table = _requests("deepgemm_paged_mqa_logits_native", q_fp8, weights, block_tables, q_offset, B, next_n)
    return fp8_paged_mqa_logits_fn(
        q, kv_cache_fp8, weights, ctx_lens_2d, table, schedule_metadata, max_seq_len, clean_logits=False
    )


def deepgemm_paged_mqa_logits_split(
    fp8_paged_mqa_logits_fn: Callable[..., Tensor],
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    ctx_lens_2d: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor | None,
    max_seq_len: int,
    *,
    q_offset: int,
) -> Tensor:
    """Calls the function given with each row as a request."""
    q, weights, table = _requests("deepgemm_paged_mqa_logits_split", q_fp8, weights, block_tables, q_offset, q_offset)
    return fp8_paged_mqa_logits_fn(
        q, kv_cache_fp8, weights, ctx_lens_2d, table, schedule_metadata, max_seq_len, clean_logits=False
    )


def aiter_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    max_seq_len: int,
    *,
    preshuffle: bool,
    kv_block_size: int,
    persistent_schedule: Tensor | None = None,
    next_n: int = 1,
    q_offset: int | None = None,
) -> Tensor:
    """Scores requests of next_n rows, on a cache that AITER reads. Without `q_offset` no row is padding.

    Args:
        seq_lens, block_tables: a length and a line for each request. The length is that of its last row.
        persistent_schedule: ignored.
    """
    call = "aiter_paged_mqa_logits"
    check_tensors(call, ("q_fp8",), (q_fp8,))
    check_page_size(call, "kv_block_size", kv_block_size, kv_cache_fp8)
    rows = len(q_fp8) if q_offset is None else as_int(call, "q_offset", q_offset)
    num_requests = rows // max(as_int(call, "next_n", next_n), 1)
    q, weights, _ = _requests(call, q_fp8, weights, block_tables, rows, num_requests, next_n)
    width = as_size(call, "max_seq_len", max_seq_len)
    table = block_tables[:num_requests]
    return paged_logits(call, q, kv_cache_fp8, weights, seq_lens, table, width, preshuffled=preshuffle)


def aiter_paged_mqa_logits_verify(
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    request_lens: Tensor,
    request_block_tables: Tensor,
    max_seq_len: int,
    *,
    q_offset: int,
    B: int,
    next_n: int,
    kv_block_size: int,
) -> Tensor:
    """`aiter_paged_mqa_logits` for B requests on preshuffled pages."""
    call = "aiter_paged_mqa_logits_verify"
    check_page_size(call, "kv_block_size", kv_block_size, kv_cache_fp8)
    q, weights, _ = _requests(call, q_fp8, weights, request_block_tables, q_offset, B, next_n)
    width = as_size(call, "max_seq_len", max_seq_len)
    return paged_logits(call, q, kv_cache_fp8, weights, request_lens, request_block_tables[:B], width, preshuffled=True)


def aiter_paged_mqa_logits_persistent_schedule(seq_lens: Tensor, max_seq_len: int) -> None:
    """Returns the `persistent_schedule` that says there is none, to AITER's own kernel too."""


def cutedsl_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    ctx_lens_1d: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor | None,
    max_seq_len: int,
    *,
    q_offset: int,
    B: int,
    next_n: int,
    is_target_verify: bool,
    dsl_expand_factor: int,
    dsl_atom: int,
    blocksize: int,
    sm_count: int,
    get_paged_mqa_logits_metadata_fn: Callable[..., Tensor] | None,
) -> Tensor:
    """Scores B requests, of next_n rows if `is_target_verify` and else of one. The last five arguments are ignored."""
    call = "cutedsl_paged_mqa_logits"
    q, weights, table = _requests(call, q_fp8, weights, block_tables, q_offset, B, next_n if is_target_verify else 1)
    width = as_size(call, "max_seq_len", max_seq_len)
    return paged_logits(call, q, kv_cache_fp8, weights, ctx_lens_1d, table, width)


def _requests(
    call: str, q: Tensor, weights: Tensor, tables: Tensor, q_offset: int, num_requests: int, next_n: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Views without the padding: q [B, next_n, H, D], weights [B * next_n, H] and a table with a line a request."""
    check_tensors(call, ("q_fp8", "weights", "block_tables"), (q, weights, tables))
    rows = as_int(call, "q_offset", q_offset)
    num_requests, next_n = as_int(call, "B", num_requests), as_int(call, "next_n", next_n)
    if q.ndim != 3 or weights.ndim < 2 or tables.ndim != 2:
        raise ValueError(
            f"{call}: q_fp8, weights and block_tables have shapes {list(q.shape)}, {list(weights.shape)} and "
            f"{list(tables.shape)}, expected [T, H, D], [T, H] and [T, P]"
        )
    if not 0 <= rows <= q.shape[0]:
        raise ValueError(f"{call}: q_offset is {rows}, expected 0 to {q.shape[0]}, the rows of q_fp8")
    if next_n < 1 or rows != num_requests * next_n:
        raise ValueError(f"{call}: q_offset is {rows}, expected B = {num_requests} times next_n = {next_n} (1 or more)")
    return q[:rows].unflatten(0, (num_requests, next_n)), weights[:rows], tables[:rows:next_n]
