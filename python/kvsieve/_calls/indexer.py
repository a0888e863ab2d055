"""The indexer's calls."""

import torch
from torch import Tensor

from kvsieve._calls.cache import key_bytes_of
from kvsieve._core.arguments import as_int, as_pair, count_rows, is_preshuffled
from kvsieve._core.declare import Derived, bind, declare
from kvsieve._core.library import MAX_K, MAX_ROWS
from kvsieve._core.workspace import indexer_bytes

Query = Tensor | tuple[Tensor, Tensor | None]

_MAX_POOL_SIZE = 64
_MAX_BLOCK_HEADS = 16


def _split_query(call: str, q: Query) -> tuple[Tensor, Tensor | None]:
    return as_pair(call, "q", q) if isinstance(q, tuple) else (q, None)


def _candidate_size(call: str, candidate_size: int) -> int:
    """The op takes None for the default, so that its callers may leave it out."""
    return as_int(call, "candidate_size", candidate_size)


def _split_keep(call: str, keep: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(keep, (tuple, list)):
        raise TypeError(f"{call}: keep has type {type(keep).__name__}, expected the pair (first, last)")
    first, last = as_pair(call, "keep", keep, "first, last")
    if type(first) is int and type(last) is int:
        return first, last
    return as_int(call, "keep", first), as_int(call, "keep", last)


_KEEP: Derived = {("keep_first", "keep_last"): _split_keep}
_FLAT: Derived = {("q", "q_scales"): _split_query}
_PAGED: Derived = {**_FLAT, "preshuffled": is_preshuffled}


def table_capacity(cache: Tensor, block_table: Tensor) -> int:
    """The keys that a line of the table holds, or 0 for shapes that the library will refuse."""
    if cache.ndim < 2 or block_table.ndim != 2:
        return 0
    page_size = cache.shape[1] // key_bytes_of(cache) if cache.ndim == 2 else cache.shape[1]
    return block_table.shape[1] * page_size


def _new_picks(q: Tensor, k: int) -> Tensor:
    return q.new_empty(count_rows(q, 3, MAX_ROWS), k if 0 < k <= MAX_K else 0, dtype=torch.int32)


def _new_tokens(q: Tensor, k: int, pool_size: int) -> Tensor:
    width = (k + 1) * pool_size - 1 if 0 < k <= MAX_K and 0 < pool_size <= _MAX_POOL_SIZE else 0
    return q.new_empty(count_rows(q, 3, MAX_ROWS), width, dtype=torch.int32)


def _new_blocks(q: Tensor, k: int) -> Tensor:
    heads = q.shape[1] if q.ndim == 3 and q.shape[1] <= _MAX_BLOCK_HEADS else 0
    return q.new_empty(count_rows(q, 3, MAX_ROWS), heads, k if 0 < k <= MAX_K else 0, dtype=torch.int32)


def _new_scores(q: Tensor, cache: Tensor, block_table: Tensor, max_seq_len: int | None) -> Tensor:
    width = table_capacity(cache, block_table) if max_seq_len is None else max(max_seq_len, 0)
    return q.new_empty(count_rows(q, 3, MAX_ROWS), width, dtype=torch.float32)


def _new_flat_scores(q: Tensor, keys: Tensor, max_seq_len: int | None) -> Tensor:
    width = count_rows(keys, 2, MAX_ROWS) if max_seq_len is None else max(max_seq_len, 0)
    return q.new_empty(count_rows(q, 3, MAX_ROWS), width, dtype=torch.float32)


def _new_groups(seq_lens: Tensor) -> Tensor:
    return seq_lens.new_empty(count_rows(seq_lens, max(seq_lens.ndim, 1), MAX_ROWS), 2, dtype=torch.int32)


def _scratch_bytes(
    q: Tensor,
    k: int,
    q_indptr: Tensor | None,
    prefix_groups: Tensor | None,
    out_candidates: Tensor | None,
    candidates: Tensor | None,
    keep_first: int | None,
    keep_last: int | None,
) -> int:
    is_decode = q_indptr is None and prefix_groups is None and out_candidates is None and candidates is None
    is_decode = is_decode and not keep_first and not keep_last
    return indexer_bytes(q.get_device(), k, is_decode) if 0 < k <= MAX_K else 0  # the call itself names a bad k


def _pooled_scratch_bytes(q: Tensor, k: int, q_indptr: Tensor | None, prefix_groups: Tensor | None) -> int:
    return indexer_bytes(q.get_device(), k, q_indptr is None and prefix_groups is None) if 0 < k <= MAX_K else 0


def _full_scratch_bytes(q: Tensor, k: int) -> int:
    return indexer_bytes(q.get_device(), k, False) if 0 < k <= MAX_K else 0


@declare(
    {**_PAGED, "candidate_size": _candidate_size, **_KEEP}, results={"out": _new_picks}, scratch_bytes=_scratch_bytes
)
def index_topk(
    q: Query,
    cache: Tensor,
    weights: Tensor | None,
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
    out_candidates: Tensor | None = None,
    candidates: Tensor | None = None,
    candidate_size: int = 8,
    keep: tuple[int, int] = (0, 0),
) -> Tensor:
    """Scores the keys that each row sees and returns the cache slots of the k best.

        score[t, s] = scale[s] * sum_h weights[t, h] * relu(q[t, h, :] . key[s, :])

    The choice is exact, and equal scores go to the lower position. A row of at most k keys gets them all.

    Args:
        q: float8_e4m3fn or float8_e4m3fnuz [T, H, 128], with 1 to 128 heads. For FP4, whose scales apply inside the dot
            product, the pair (int8 or uint8 [T, H, 64], int32 [T, H]).
        cache: uint8 or int8 [pages, page_size, 1, 132 or 68], as `new_cache` makes it, in the format of q. Or keys
            without scales: bfloat16 or float8_e4m3fn [pages, page_size, 128 or 256], with q like them.
        weights: float32, float16 or bfloat16 [T, H], with the query's scale folded in. None means ones.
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
        out_candidates: int32 [T, n], with n up to 4096, to receive each row's last block and the n - 1 others with the
            highest maximum, ascending and then -1. Equal maxima go to the lower block.
        candidates: int32 or int64 [T, n]; a row then sees only the keys of these blocks, each once. They come in any
            order, with -1 anywhere. Not together with out_candidates.
        candidate_size: a power of two up to 64. Block b is so many positions from b * candidate_size on.
        keep: (first, last). A row's first and last so many keys are picked whatever they score, and count within k.
            Not together with candidate blocks.

    Returns:
        int32 [T, k] slots, page * page_size + offset, in ascending position and then -1.
    """


@declare(_PAGED, results={"out": _new_tokens}, scratch_bytes=_pooled_scratch_bytes)
def index_topk_pooled(
    q: Query,
    cache: Tensor,
    weights: Tensor | None,
    token_lens: Tensor,
    block_table: Tensor,
    k: int,
    pool_size: int,
    *,
    token_table: Tensor | None = None,
    token_page_size: int = 64,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    prefix_groups: Tensor | None = None,
) -> Tensor:
    """`index_topk` on a cache with one key for each pool of tokens. Other arguments mean the same.

    Args:
        token_lens: int32 or int64 [T], each row's tokens. It sees the keys of its token_lens // pool_size full pools.
        k: the pools to pick.
        pool_size: 2 to 64.
        token_table: int32 or int64, with the lines of block_table: the ids of the pages that hold the tokens. A token
            whose page id is negative, or too large for int32 slots, becomes -1 in its place.
        token_page_size: the tokens in one of those pages, 1 to 65536.
        max_seq_len: the hint, in tokens.

    Returns:
        int32 [T, k * pool_size + pool_size - 1]: the tokens of the k best pools and then of the open pool, ascending
        and then -1. They are positions, or with token_table slots.
    """


@declare(_KEEP, results={"out": _new_blocks}, scratch_bytes=_full_scratch_bytes)
def index_topk_blocks(
    q: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    k: int,
    block_size: int,
    *,
    keep: tuple[int, int] = (0, 1),
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Picks each head's k best blocks. A block scores the maximum of q[t, h] . key over the keys that the row sees.

    Arguments that `index_topk` has too mean the same.

    Args:
        q: [T, H, D] in the dtype of the cache, with 1 to 16 heads.
        cache: bfloat16 or float8_e4m3fn [pages, page_size, D], keys without scales.
        block_size: a power of two, 32 to 65536.
        keep: (first, last). A row's first and last so many blocks are picked whatever they score, and count within k.

    Returns:
        int32 [T, H, k]: the blocks, ascending and then -1.
    """


@declare(_PAGED, results={"out": _new_scores})
def index_scores(
    q: Query,
    cache: Tensor,
    weights: Tensor | None,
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


@declare(_FLAT, results={"out": _new_picks}, scratch_bytes=_full_scratch_bytes)
def index_topk_flat(
    q: Query,
    keys: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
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
        scales: float32 [N]; for FP4, int32 [N]. None for keys without scales, which are as in such a cache.
        starts: int32 or int64 [T]. Neighbouring rows with the same start share the reads of their keys.
        ends: int32 or int64 [T].
        offsets: int32 or int64 [T], added to each row's picks. Pass `starts` to get indices into `keys`.

    Returns:
        int32 [T, k] positions, counted from starts[t], plus offsets[t], in ascending order and then -1.
    """


@declare(_FLAT, results={"out": _new_flat_scores})
def index_scores_flat(
    q: Query,
    keys: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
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


@declare(results={"out": _new_groups})
def find_prefix_groups(
    seq_lens: Tensor,
    block_table: Tensor,
    page_size: int = 64,
    *,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `prefix_groups` for `index_topk`. Call it once a step, and hand the result to every layer.

    Args:
        seq_lens: int32 or int64 [B], each request's keys.
        block_table, table_rows: as in `index_topk`.
        page_size: that of the cache.
        out: int32 [B, 2], to receive the result.

    Returns:
        int32 [B, 2]. Each run of 512 requests is put in an order in which those that share long prefixes are
        neighbours. Entry i is a request, and the leading keys that it shares with the request of entry i - 1.
    """


_check_picks = bind("check_picks")


def check_picks(k: int, **tensors: Tensor | None) -> None:
    """Raises what `index_topk` would for its outputs and groups. Of `q`, only the rows and the device count."""
    if torch.compiler.is_dynamo_compiling() or any(type(t) is not Tensor for t in tensors.values() if t is not None):
        return  # they may have no memory
    _check_picks(k=k, **tensors)
