"""The indexer's public calls.

A plain eager call goes straight to the library, and looks at what kind of objects it was given only if that fails.
Any other call looks first and then goes through the registered op, so that tracers and tensor subclasses see it.
"""

import torch
from torch import Tensor

from kvsieve import _indexer_ops
from kvsieve._arguments import (
    DeviceLike,
    as_device,
    as_int,
    as_pair,
    check_tensors,
    exceeds,
    is_plain_eager,
    is_preshuffled,
)
from kvsieve._cache import key_bytes_of
from kvsieve._library import MAX_K, MAX_ROWS

Query = Tensor | tuple[Tensor, Tensor | None]

_NAMES = (
    *("q", "cache", "weights", "seq_lens", "block_table"),
    *("q_scales", "q_indptr", "table_rows", "out", "workspace", "out_positions", "out_scores", "prefix_groups"),
)
_FLAT_NAMES = (
    *("q", "keys", "scales", "weights", "starts", "ends"),
    *("q_scales", "out", "workspace", "offsets", "out_scores"),
)
_OPTIONAL_INT = (int, type(None))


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
        workspace: from `new_workspace`, used by one call at a time. By default PyTorch allocates scratch memory.
        prefix_groups: from `find_prefix_groups`. Without q_indptr, a GPU then reads shared pages once for several rows.
            It never changes the result, whatever it holds.

    Returns:
        int32 [T, k] slots, page * page_size + offset, in ascending position and then -1.
    """
    q, q_scales = as_pair("index_topk", "q", q) if isinstance(q, tuple) else (q, None)
    preshuffled = is_preshuffled("index_topk", layout)
    inputs = (q, cache, weights, seq_lens, block_table)
    options = (q_scales, q_indptr, table_rows, out, workspace, out_positions, out_scores, prefix_groups)
    if is_plain_eager(inputs, options) and type(k) is int and type(max_seq_len) in _OPTIONAL_INT:
        run = _indexer_ops.index_topk
    else:
        max_seq_len = _check_kinds("index_topk", inputs, options, max_seq_len)
        k = as_int("index_topk", "k", k)
        run = torch.ops.kvsieve.index_topk.default
    try:
        if out is None:
            out = q.new_empty(_num_rows(q), k if 0 < k <= MAX_K else 0, dtype=torch.int32)
        run(
            q, cache, weights, seq_lens, block_table, q_indptr, table_rows, max_seq_len,
            k, out, out_positions, out_scores, workspace, q_scales, preshuffled, prefix_groups,
        )  # fmt: skip
    except Exception:
        _check_kinds("index_topk", inputs, options, max_seq_len)
        as_int("index_topk", "k", k)
        raise
    return out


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
    preshuffled = is_preshuffled("index_scores", layout)
    inputs = (q, cache, weights, seq_lens, block_table)
    options = (q_scales, q_indptr, table_rows, out, workspace)
    if is_plain_eager(inputs, options) and type(max_seq_len) in _OPTIONAL_INT:
        run = _indexer_ops.index_scores
    else:
        max_seq_len = _check_kinds("index_scores", inputs, options, max_seq_len)
        run = torch.ops.kvsieve.index_scores.default
    try:
        if out is None:
            width = _table_capacity(cache, block_table) if max_seq_len is None else max(max_seq_len, 0)
            out = q.new_empty(_num_rows(q), width, dtype=torch.float32)
        run(*inputs, q_indptr, table_rows, max_seq_len, bool(clean), out, workspace, q_scales, preshuffled)
    except Exception:
        _check_kinds("index_scores", inputs, options, max_seq_len)
        raise
    return out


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
    inputs = (q, keys, scales, weights, starts, ends)
    options = (q_scales, out, workspace, offsets, out_scores)
    if is_plain_eager(inputs, options) and type(k) is int and type(max_seq_len) in _OPTIONAL_INT:
        run = _indexer_ops.index_topk_flat
    else:
        max_seq_len = _check_kinds("index_topk_flat", inputs, options, max_seq_len)
        k = as_int("index_topk_flat", "k", k)
        run = torch.ops.kvsieve.index_topk_flat.default
    try:
        if out is None:
            out = q.new_empty(_num_rows(q), k if 0 < k <= MAX_K else 0, dtype=torch.int32)
        run(*inputs, max_seq_len, q_scales, offsets, k, out, out_scores, workspace)
    except Exception:
        _check_kinds("index_topk_flat", inputs, options, max_seq_len)
        as_int("index_topk_flat", "k", k)
        raise
    return out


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
    inputs = (q, keys, scales, weights, starts, ends)
    options = (q_scales, out, workspace)
    if is_plain_eager(inputs, options) and type(max_seq_len) in _OPTIONAL_INT:
        run = _indexer_ops.index_scores_flat
    else:
        max_seq_len = _check_kinds("index_scores_flat", inputs, options, max_seq_len)
        run = torch.ops.kvsieve.index_scores_flat.default
    try:
        if out is None:
            width = _num_keys(keys) if max_seq_len is None else max(max_seq_len, 0)
            out = q.new_empty(_num_rows(q), width, dtype=torch.float32)
        run(*inputs, max_seq_len, q_scales, bool(clean), out, workspace)
    except Exception:
        _check_kinds("index_scores_flat", inputs, options, max_seq_len)
        raise
    return out


def new_workspace(device: DeviceLike = None) -> Tensor:
    """Returns zeroed scratch memory, uint8, large enough for any call on `device`. On the CPU it is empty.

    Passing it as `workspace=` saves an allocation and a small kernel. Use it for one call at a time and never write to
    it: every call leaves it ready for the next.
    """
    workspace: Tensor = torch.ops.kvsieve.new_workspace.default(as_device("new_workspace", device))
    return workspace


def _check_kinds(call: str, inputs: tuple[object, ...], options: tuple[object, ...], max_seq_len: object) -> int | None:
    """Returns max_seq_len as an int."""
    check_tensors(call, _FLAT_NAMES if call.endswith("_flat") else _NAMES, inputs, options)
    return None if max_seq_len is None else as_int(call, "max_seq_len", max_seq_len)


# Outputs are allocated before the library has checked anything. Where an argument is bad they get a size of 0, and the
# library then names that argument.


def _num_rows(q: Tensor) -> int:
    shape = q.shape
    return shape[0] if len(shape) == 3 and not exceeds(shape[0], MAX_ROWS) else 0


def _num_keys(keys: Tensor) -> int:
    shape = keys.shape
    return shape[0] if len(shape) == 2 else 0


def _table_capacity(cache: Tensor, block_table: Tensor) -> int:
    if cache.ndim < 2 or block_table.ndim != 2:
        return 0
    page_size = cache.shape[1] // key_bytes_of(cache) if cache.ndim == 2 else cache.shape[1]
    return block_table.shape[1] * page_size
