"""`index_topk` over a group: each rank picks from its own keys, all gather those candidates, and each merges them."""

import torch
import torch.distributed as dist
from torch import Tensor

from kvsieve._calls import indexer as _indexer
from kvsieve._core.arguments import as_int, check_tensors, count_rows
from kvsieve._core.autograd import forbid_gradients
from kvsieve._core.library import MAX_K, MAX_ROWS
from kvsieve.distributed._merge import Picks, merge_candidates, plan_merge
from kvsieve.distributed._ranks import Ranks


def index_topk(
    q: _indexer.Query,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    k: int,
    *,
    group: "dist.ProcessGroup | None" = None,
    interleave: int | None = None,
    check_ranks: bool = True,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    out: Tensor | None = None,
    out_counts: Tensor | None = None,
    out_positions: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Picks:
    """Picks exactly what `kvsieve.index_topk` would from all the ranks' keys in one cache.

    Every rank passes the same `q`, `weights`, `k`, `q_indptr` and `interleave`. The other arguments of
    `kvsieve.index_topk` describe its own keys alone.

    Args:
        seq_lens: int32 or int64 [T], the number of this rank's keys that each row sees. See `local_lengths`.
        group: of 1 to 64 ranks; by default the world.
        interleave: a request's keys are dealt to the ranks in turn, so many at a time: 1 by token, or the page size by
            page. With None each rank holds one stretch of any length, which follows that of the rank before.
        check_ranks: whether the ranks first tell each other that they are ready, so that all raise if one does. That
            is one more small collective, which the host waits for. A CUDA graph captures the call without it.
        out, out_counts, out_positions: to receive the result's `slots`, `counts` and `positions`.
        out_scores: float32 [T, k], to receive the scores of `positions`, then -inf.

    Raises:
        RankError: another rank failed.
    """
    call = "distributed.index_topk"
    values = q[0] if isinstance(q, tuple) and q else q
    ranks = Ranks(call, group, values)
    with ranks.own_part(check_ranks) as terms, torch.no_grad():
        check_tensors(call, ("q",), (values,))
        assert isinstance(values, Tensor)
        k = as_int(call, "k", k)
        rows, width = count_rows(values, 3, MAX_ROWS), k if 0 < k <= MAX_K else 0
        # Whole groups of four keep every rank's scores aligned, which the merge loads faster.
        message = values.new_empty(-(-rows * (2 * width + 1) // 4) * 4, dtype=torch.int32)
        positions, scores, lengths = _parts(message, rows, width)
        slots = _indexer.index_topk(
            q, cache, weights, seq_lens, block_table, k, q_indptr=q_indptr, table_rows=table_rows,
            max_seq_len=max_seq_len, layout=layout, out_positions=positions, out_scores=scores, workspace=workspace,
        )  # fmt: skip
        _write_lengths(seq_lens.reshape(rows), _indexer.table_capacity(cache, block_table), lengths)

        gathered = message.new_empty(ranks.size, len(message))
        positions, scores, lengths = _parts(gathered, rows, k)
        merge = plan_merge(
            call, ranks.rank, interleave, positions=positions, scores=scores, lengths=lengths, slots=slots,
            out=out, out_counts=out_counts, out_positions=out_positions, out_scores=out_scores,
        )  # fmt: skip
        terms.update(rows=rows, k=k, interleave=merge["interleave"], device=values.device.type)
    ranks.gather(message, gathered)
    forbid_gradients(call, (values, weights), (out_scores,))
    return merge_candidates(**merge)


def local_lengths(seq_lens: Tensor, rank: int, num_ranks: int, interleave: int) -> Tensor:
    """Returns how many of each row's first `seq_lens` keys a rank holds, when they are dealt `interleave` at a time."""
    call = "local_lengths"
    check_tensors(call, ("seq_lens",), (seq_lens,))
    if seq_lens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{call}: seq_lens has dtype {seq_lens.dtype}, expected int32 or int64")
    for name, value in (("num_ranks", num_ranks), ("interleave", interleave)):
        if as_int(call, name, value) < 1:
            raise ValueError(f"{call}: {name} is {value}, expected at least 1")
    if not 0 <= as_int(call, "rank", rank) < num_ranks:
        raise ValueError(f"{call}: rank is {rank}, expected 0 to {num_ranks - 1}")
    lengths, turn = seq_lens.long().clamp(min=0), num_ranks * interleave
    return (lengths // turn * interleave + (lengths % turn - rank * interleave).clamp(0, interleave)).to(seq_lens.dtype)


def _parts(message: Tensor, rows: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The positions, scores and lengths in the last dimension."""
    size = rows * k
    positions, scores = (message[..., first : first + size].unflatten(-1, (rows, k)) for first in (0, size))
    return positions, scores.view(torch.float32), message[..., 2 * size : 2 * size + rows]


def _write_lengths(seq_lens: Tensor, capacity: int, lengths: Tensor) -> None:
    """Clamps them to what the table holds, as `index_topk` has. The merge applies the row limit."""
    most = min(capacity, torch.iinfo(torch.int32).max)
    if seq_lens.dtype == lengths.dtype:
        torch.clamp(seq_lens, 0, most, out=lengths)
    else:
        lengths.copy_(seq_lens.clamp(0, most))
