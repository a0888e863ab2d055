"""The peers' form of a paged batch, B requests of next_n rows each, as a call of `index_scores`."""

from functools import partial

import torch
from torch import Tensor

import kvsieve
from kvsieve._core.arguments import check_tensors

from ._logits import new_logits

_NAMES = ("q", "kv_cache", "context_lens", "q's scales")


def paged_logits(
    call: str,
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    width: int,
    *,
    q_scales: Tensor | None = None,
    clean: bool = False,
    preshuffled: bool = False,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the scores [B * next_n, width] of q [B, next_n, H, D], in the top left of `out` if that is given."""
    check_tensors(call, _NAMES, (q, kv_cache, context_lens), (q_scales,))
    if q.ndim != 4 or q.shape[1] == 0:
        raise ValueError(f"{call}: q has shape {list(q.shape)}, expected [B, next_n, H, D] with next_n of 1 or more")
    if q_scales is not None and q_scales.shape != q.shape[:3]:
        raise ValueError(f"{call}: q's scales have shape {list(q_scales.shape)}, expected {list(q.shape[:3])}")
    seq_lens, q_indptr = _rows(call, context_lens, q.shape[0], q.shape[1])
    if kv_cache.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        kv_cache = kv_cache.view(torch.uint8)

    rows = q.flatten(0, 1)
    queries = rows if q_scales is None else (rows, q_scales.flatten(0, 1))
    score = partial(
        kvsieve.index_scores, queries, kv_cache, weights, seq_lens, block_table,
        q_indptr=q_indptr, max_seq_len=width, clean=clean, layout="preshuffled" if preshuffled else "plain",
    )  # fmt: skip
    return new_logits(score, rows, width, dtype) if out is None else score(out=out[: rows.shape[0], :width])


def check_page_size(call: str, name: str, page_size: int, kv_cache: Tensor) -> None:
    """For the calls that are told a page size as well as shown it."""
    check_tensors(call, ("kv_cache",), (kv_cache,))
    if kv_cache.ndim != 4 or kv_cache.shape[1] != page_size:
        raise ValueError(
            f"{call}: kv_cache has shape {list(kv_cache.shape)}, expected [pages, {page_size}, 1, 132] to match {name}"
        )


def _rows(call: str, context_lens: Tensor, num_requests: int, next_n: int) -> tuple[Tensor, Tensor | None]:
    """Returns `seq_lens`, and the `q_indptr` under which a request's rows share the reads of its keys."""
    if context_lens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{call}: context_lens has dtype {context_lens.dtype}, expected torch.int32 or torch.int64")
    if context_lens.shape != (num_requests, next_n)[: max(context_lens.ndim, 1)]:
        raise ValueError(
            f"{call}: context_lens has shape {list(context_lens.shape)}, "
            f"expected [{num_requests}] or [{num_requests}, {next_n}] to match q"
        )
    if next_n == 1:
        return context_lens, None
    # One kernel makes both each row's distance from its request's last, 1 - next_n to 0, and the requests' first rows.
    # It runs on every call: a tensor kept from an earlier one may belong to a graph that has not been replayed.
    steps = torch.arange(1 - next_n, num_requests * next_n + 1, dtype=torch.int32, device=context_lens.device)
    seq_lens = context_lens if context_lens.ndim == 2 else context_lens[:, None] + steps[:next_n]
    return seq_lens.flatten(), steps[next_n - 1 :: next_n]
