"""The calls of attention."""

import torch
from torch import Tensor

from kvsieve._core.arguments import check_hint, exceeds, rows_and_heads
from kvsieve._core.declare import declare
from kvsieve._core.library import LATENT_DIM, MAX_MERGE_DIM, MAX_REQUESTS
from kvsieve._core.workspace import attention_bytes


def _width(vectors: Tensor, rank: int, most: int) -> int:
    """The library names a bad shape."""
    shape = vectors.shape
    return shape[-1] if len(shape) == rank and shape[-1] <= most else 0


def _new_out(q_nope: Tensor) -> Tensor:
    return q_nope.new_empty(*rows_and_heads(q_nope, 3), _width(q_nope, 3, LATENT_DIM))


def _new_lse(q_nope: Tensor) -> Tensor:
    return q_nope.new_empty(*rows_and_heads(q_nope, 3), dtype=torch.float32)


def _dense_queries(q_nope: Tensor, q_indptr: Tensor | None) -> tuple[int, int]:
    rows, heads = rows_and_heads(q_nope, 3)
    return 0 if q_indptr is None and exceeds(rows, MAX_REQUESTS) else rows, heads


def _new_dense_out(q_nope: Tensor, q_indptr: Tensor | None) -> Tensor:
    return q_nope.new_empty(*_dense_queries(q_nope, q_indptr), _width(q_nope, 3, LATENT_DIM))


def _new_dense_lse(q_nope: Tensor, q_indptr: Tensor | None) -> Tensor:
    return q_nope.new_empty(*_dense_queries(q_nope, q_indptr), dtype=torch.float32)


def _new_merged_out(v: Tensor) -> Tensor:
    return v.new_empty(*rows_and_heads(v, 4), _width(v, 4, MAX_MERGE_DIM))


def _new_merged_lse(v: Tensor) -> Tensor:
    return v.new_empty(*rows_and_heads(v, 4), dtype=torch.float32)


def _scratch_bytes(q_nope: Tensor) -> int:
    return attention_bytes(q_nope.get_device())


@declare({(): check_hint}, results={"out": _new_dense_out, "lse": _new_dense_lse}, scratch_bytes=_scratch_bytes)
def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv: Tensor,
    kpe: Tensor | None,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float,
    *,
    kv_lens: Tensor | None = None,
    causal: bool = True,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Absorbed multi-head latent attention over a paged cache, for any mix of prefill and decode.

        logit[t, h, s] = sm_scale * (q_nope[t, h] . ckv[s] + q_pe[t, h] . kpe[s])
        out[t, h] = sum over s of softmax(logit[t, h])[s] * ckv[s]

    Args:
        q_nope: bfloat16 or float16 [T, H, 512], with 1 to 128 heads.
        q_pe: [T, H, 64] in the same dtype, or None for DeepSeek-V4's packed cache.
        ckv: [pages, page_size, 512] in the same dtype, or a packed FP8 cache as `new_mla_cache` makes it, which needs
            bfloat16 queries. Either may have any page size, and a dimension of 1 before the last.
        kpe: the same with 64 values, or None for a packed cache. The two may be views of one tensor.
        q_indptr: int32 or int64 [B + 1], as all indices are; request b owns rows q_indptr[b] .. q_indptr[b + 1].
            With None each row is a request.
        kv_indptr: [B + 1]; request b's pages are kv_indices[kv_indptr[b] : kv_indptr[b + 1]]. None for a block table.
        kv_indices: a list of page ids, or a block table [B, P].
        sm_scale: positive and finite.
        kv_lens: [B], each request's keys. Only a list of pages of one key may leave it out.
        causal: whether a request's last row sees all of its keys, and each row before it one key fewer.
        table_rows: [B]; request b uses line table_rows[b] of the table.
        max_seq_len: accepted and not needed.
        batch_invariant: whether a row's bits must not depend on the rest of the batch. A GPU then never splits a row,
            so a few long rows are slow.
        natural_lse: whether lse is in base e instead of base 2.
        out: [T, H, 512], to receive the result.
        lse: float32 [T, H], to receive the log-sum-exp of the logits.
        workspace: from `new_workspace`, used by one call at a time.

    Returns:
        (out, lse). A row that sees no key gets zeros and -inf.
    """


@declare({(): check_hint}, results={"out": _new_out, "lse": _new_lse}, scratch_bytes=_scratch_bytes)
def sparse_mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv: Tensor,
    kpe: Tensor | None,
    slots: Tensor,
    sm_scale: float,
    *,
    slot_counts: Tensor | None = None,
    sink: Tensor | None = None,
    extra_ckv: Tensor | None = None,
    extra_kpe: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_slot_counts: Tensor | None = None,
    format: str | None = None,
    extra_format: str | None = None,
    max_seq_len: int | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_logits: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The attention of `mla_attention`, each row over its own slots of the cache.

    Args:
        q_nope: bfloat16 or float16 [T, H, 512], with 1 to 128 heads.
        q_pe: [T, H, 64] in the same dtype, or None for keys of 512 values, such as DeepSeek-V4's.
        ckv: [pages, page_size, 512] in the same dtype, or a packed FP8 cache as `new_mla_cache` makes it, which needs
            bfloat16 queries. Either may have any page size, and a dimension of 1 before the last.
        kpe: the same with 64 values. None for a packed cache, and for keys of 512 values.
        slots: int32 or int64 [T, k] or [T, 1, k], as `index_topk` returns them. One outside the cache, such as -1, is
            unseen, and one that is repeated counts each time.
        sm_scale: positive and finite.
        slot_counts: int32 or int64 [T]; only so many of a row's first slots count.
        sink: float32 [H], in base e. It multiplies `out` by 1 / (1 + exp(sink - lse)), and leaves lse as it is.
        extra_ckv, extra_kpe, extra_slots, extra_slot_counts: more keys for the same softmax, from a second cache with
            a page size of its own. Both caches have one format, or any two of DeepSeek-V4.1's.
        format, extra_format: as in `new_mla_cache`. V4.1's caches need them, since their shape does not tell them.
        max_seq_len: accepted and not needed.
        batch_invariant, natural_lse, out, lse, workspace: as in `mla_attention`.
        max_logits: float32 [T, H], to receive the largest logit in the unit of lse.

    Returns:
        (out [T, H, 512], lse float32 [T, H]). A row that sees no key gets zeros and -inf.
    """


@declare(results={"out": _new_merged_out, "lse": _new_merged_lse})
def merge_states(
    v: Tensor, s: Tensor, *, natural_lse: bool = False, out: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Joins results of attention over disjoint sets of keys into the result over all of them.

    Args:
        v: float32, float16 or bfloat16 [T, states, H, D], each state's output. D is a multiple of 4.
        s: float32 [T, states, H], each state's lse. A state with -inf or +inf is left out, whatever its values.
        natural_lse: whether `s` and the returned lse are in base e instead of base 2.
        out: [T, H, D] in the dtype of v, to receive the result.
        lse: float32 [T, H], to receive its log-sum-exp.

    Returns:
        (out, lse). With no state left, they are zeros and -inf.
    """
