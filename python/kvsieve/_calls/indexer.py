"""The indexer's public calls."""

import torch
from torch import Tensor

from kvsieve._calls import indexer_ops as _indexer_ops
from kvsieve._core.arguments import DeviceLike, as_device, as_pair, is_preshuffled
from kvsieve._core.ops import mark_clean

Query = Tensor | tuple[Tensor, Tensor | None]


def index_topk(
    q: Query,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    k: int,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    out: Tensor | None = None,
    out_positions: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
    prefix_groups: Tensor | None = None,
) -> Tensor:
    """Scores the keys that each row sees and returns the cache slots of the k best.

        score[t, s] = scale[s] * sum_h weights[t, h] * relu(q[t, h, :] . key[s, :])

    The choice is exact, and equal scores go to the lower position. A row of at most k keys gets them all.

    Args:
        q: float8_e4m3fn or float8_e4m3fnuz [T, H, 128], with 1 to 128 heads. For FP4, whose scales apply inside the dot
            product, the pair (int8 or uint8 [T, H, 64], int32 [T, H]).
        cache: uint8 or int8 [pages, page_size, 1, 132 or 68], as `new_cache` makes it, in the format of q.
        weights: float32, float16 or bfloat16 [T, H], with the query's scale folded in.
        seq_lens: int32 or int64 [T], the number of keys that each row sees.
        block_table: int32 or int64 [B, P], each request's page ids.
        k: 1 to 8192.
        q_indptr: [B + 1]; request b owns rows q_indptr[b] .. q_indptr[b + 1]. By default each row is a request.
        table_rows: [B]; request b uses block_table[table_rows[b]].
        max_seq_len: a hint that sizes the launch and never changes the result.
        layout: "plain", or "preshuffled" for AITER's pages.
        out: int32 [T, k], to receive the result.
        out_positions: int32 [T, k], to receive each pick's position in its request, then -1.
        out_scores: float32 [T, k], to receive each pick's score, then -inf.
        workspace: uint8, best from `new_workspace`, used by one call at a time. By default PyTorch allocates it.
        prefix_groups: from `find_prefix_groups`. Without q_indptr, a GPU then reads shared pages once for several rows.
            It never changes the result, whatever it holds.

    Returns:
        int32 [T, k] slots, page * page_size + offset, in ascending position and then -1.
    """
    q, q_scales = as_pair("index_topk", "q", q) if isinstance(q, tuple) else (q, None)
    return _indexer_ops.index_topk(
        q, cache, weights, seq_lens, block_table, q_indptr, table_rows, max_seq_len, k, out, out_positions, out_scores,
        workspace, q_scales, is_preshuffled("index_topk", layout), prefix_groups,
    )  # fmt: skip


def index_scores(
    q: Query,
    cache: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    clean: bool = True,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns the scores that `index_topk` picks from, bit for bit. Arguments of the same name mean the same.

    Args:
        max_seq_len: the result's width, P * page_size by default. Longer rows are cut to it.
        clean: whether keys that a row does not see get -inf. Otherwise their scores are undefined.
        out: float32 [T, width], to receive the result.
        workspace: accepted and not needed.

    Returns:
        float32 [T, width], by position.
    """
    q, q_scales = as_pair("index_scores", "q", q) if isinstance(q, tuple) else (q, None)
    return _indexer_ops.index_scores(
        q, cache, weights, seq_lens, block_table, q_indptr, table_rows, max_seq_len, clean, out, workspace,
        q_scales, is_preshuffled("index_scores", layout),
    )  # fmt: skip


def index_topk_flat(
    q: Query,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    offsets: Tensor | None = None,
    max_seq_len: int | None = None,
    out: Tensor | None = None,
    out_scores: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`index_topk` on keys in one array, of which row t sees starts[t] .. ends[t]. Other arguments mean the same.

    Args:
        keys: [N, 128] in the dtype of q; for FP4, int8 or uint8 [N, 64].
        scales: float32 [N]; for FP4, int32 [N].
        starts: int32 or int64 [T]. Neighbouring rows with the same start share the reads of their keys.
        ends: int32 or int64 [T].
        offsets: int32 or int64 [T], added to each row's picks. Pass `starts` to get indices into `keys`.

    Returns:
        int32 [T, k] positions, counted from starts[t], plus offsets[t], in ascending order and then -1.
    """
    q, q_scales = as_pair("index_topk_flat", "q", q) if isinstance(q, tuple) else (q, None)
    return _indexer_ops.index_topk_flat(
        q, keys, scales, weights, starts, ends, max_seq_len, q_scales, offsets, k, out, out_scores, workspace
    )


def index_scores_flat(
    q: Query,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    max_seq_len: int | None = None,
    clean: bool = True,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns the scores that `index_topk_flat` picks from, bit for bit. Other arguments are as in `index_scores`.

    Args:
        max_seq_len: the result's width, with column 0 at each row's start. Longer rows are cut to it.

    Returns:
        float32 [T, N] with each key in its own column, or [T, max_seq_len] by position.
    """
    q, q_scales = as_pair("index_scores_flat", "q", q) if isinstance(q, tuple) else (q, None)
    return _indexer_ops.index_scores_flat(
        q, keys, scales, weights, starts, ends, max_seq_len, q_scales, clean, out, workspace
    )


def new_workspace(device: DeviceLike = None) -> Tensor:
    """Returns zeroed scratch memory, uint8, large enough for any call on `device`. On the CPU it is empty.

    Passing it as `workspace=` saves an allocation and a small kernel. Use it for one call at a time: every call leaves
    it ready for the next.
    """
    resolved = as_device("new_workspace", device)
    if torch.compiler.is_dynamo_compiling():
        traced: Tensor = _indexer_ops.new_workspace(resolved)
        return traced
    with torch.inference_mode(False):  # the mark needs a version
        workspace: Tensor = _indexer_ops.new_workspace(resolved)
    if workspace.is_cuda and not torch.cuda.is_current_stream_capturing():  # a graph zeroes it only when it replays
        mark_clean(workspace)
    return workspace
