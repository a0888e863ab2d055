"""What the exported solutions run. Each takes a definition's inputs, then its outputs, under the definition's names."""

from torch import Tensor

import kvsieve


def indexer(
    q_index_fp8: Tensor, k_index_cache_fp8: Tensor, weights: Tensor, seq_lens: Tensor, block_table: Tensor,
    topk_indices: Tensor,
) -> None:  # fmt: skip
    k = topk_indices.shape[-1]
    kvsieve.index_topk(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table, k, out=topk_indices)


def sparse_attention(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, sparse_indices: Tensor, sm_scale: float,
    output: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    kvsieve.sparse_mla_attention(
        q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, float(sm_scale), out=output, lse=lse
    )


def decode(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, kv_indptr: Tensor, kv_indices: Tensor,
    sm_scale: float, output: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    kvsieve.mla_attention(
        q_nope, q_pe, ckv_cache, kpe_cache, None, kv_indptr, kv_indices, float(sm_scale), out=output, lse=lse
    )


def prefill(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, qo_indptr: Tensor, kv_indptr: Tensor,
    kv_indices: Tensor, sm_scale: float, output: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    kvsieve.mla_attention(
        q_nope, q_pe, ckv_cache, kpe_cache, qo_indptr, kv_indptr, kv_indices, float(sm_scale), out=output, lse=lse
    )


def paged_decode(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, kv_indptr: Tensor, kv_indices: Tensor,
    kv_last_page_len: Tensor, sm_scale: float, output: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    kvsieve.mla_attention(
        q_nope, q_pe, ckv_cache, kpe_cache, None, kv_indptr, kv_indices, float(sm_scale),
        kv_lens=_lengths(kv_indptr, kv_last_page_len, ckv_cache.shape[1]), out=output, lse=lse,
    )  # fmt: skip


def paged_prefill(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, qo_indptr: Tensor, kv_indptr: Tensor,
    kv_indices: Tensor, kv_last_page_len: Tensor, sm_scale: float, output: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    kvsieve.mla_attention(
        q_nope, q_pe, ckv_cache, kpe_cache, qo_indptr, kv_indptr, kv_indices, float(sm_scale),
        kv_lens=_lengths(kv_indptr, kv_last_page_len, ckv_cache.shape[1]), out=output, lse=lse,
    )  # fmt: skip


def _lengths(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    return kv_last_page_len.add(kv_indptr.diff(), alpha=page_size).sub_(page_size).clamp_(min=0)
