"""`index_topk` and `index_scores`, on pages and on flat keys, and `find_prefix_groups`."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve import reference
from kvsieve.bench.harness.case import HEAD_DIM, pages_of
from kvsieve.bench.indexer.check import TOLERANCE, require
from kvsieve.reference._cache import _owners
from kvsieve.reference._indexer import _is_kept, _ranks
from kvsieve.reference._pools import _token_slots, _tokens_of

from ..dice import FLOATS, NAN_BYTE, Dice
from ..trial import Arguments, Trial, accept, is_near, passed
from .candidates import draw_candidates, is_in_blocks, write_best_blocks
from .keys import Vectors, draw_cache_kind, quantised
from .paging import draw_paging
from .registry import recipe

_MOST_KEYS = 4096
_MOST_PAIRS = 16_384  # of a row and a key
_FLOAT32_TOLERANCE = 1e-4
_SMALLEST_ERROR = 1e-37
_PICKING_ARGUMENTS = ("k", "offsets", "max_seq_len", "out", "out_positions", "out_scores", "prefix_groups", "keep")
_CANDIDATE_ARGUMENTS = ("out_candidates", "candidates", "candidate_size")


class _Batch(NamedTuple):
    arguments: Arguments  # those that scoring and picking share
    k: int
    lengths: Tensor  # [T], clamped
    slots: Tensor  # [T, width]: each position's slot or flat key, or -1 where it is unseen
    typical: Tensor  # [T, 1]: the size that a row's scores tend to have

    def is_right(self, scores: Tensor, wanted: Tensor) -> Tensor:
        """A score is no yardstick for its own error, as it can cancel to nothing."""
        tolerance = 2 * TOLERANCE if kvsieve.backend(scores.device) == "hopper" else _FLOAT32_TOLERANCE
        return is_near(scores, wanted, tolerance * wanted.abs().maximum(self.typical) + _SMALLEST_ERROR)


def draw_k(dice: Dice, width: int) -> int:
    """Mostly small enough to leave a choice."""
    usual = [k for k in (1, 7, 64, 512, 2048, 2051) if k < width] or [1]
    return dice.pick(dice.pick(*usual), usual[-1], dice.size(min(width + 8, 8192)))


def _draw_shape(dice: Dice, has_requests: bool) -> tuple[int, int, int, int]:
    """Returns the rows, the requests, the most keys of a row, and k."""
    rows = dice.size(dice.pick(2, 8, 16, 8 * dice.scale))
    width = dice.size(min(_MOST_KEYS * dice.scale, _MOST_PAIRS * dice.scale // rows))
    # A few rows for each request are speculative decode, and many are prefill.
    requests = dice.pick(dice.size(3), pages_of(rows, dice.pick(2, 4, 8))) if has_requests else rows
    return rows, requests, width, draw_k(dice, width)


def _draw_rows(dice: Dice, rows: int, bounds: list[int], lasts: list[int]) -> tuple[Tensor, Tensor]:
    """Returns each row's request, and its length: causal, or at times any. A row past the bounds joins the last."""
    owners = [min(bisect_right(bounds, row), len(lasts)) - 1 for row in range(rows)]
    is_causal = dice.values.random() < 0.8
    behind = [bounds[owner + 1] - 1 - row for row, owner in enumerate(owners)]
    behind = [count if is_causal or count == 0 else dice.values.randint(0, 300) for count in behind]
    lengths = dice.ints(lasts)[dice.ints(owners)] - dice.ints(behind).clamp(min=0)
    return dice.ints(owners), lengths.clamp(min=-(2**31))


def _draw_operands(dice: Dice, rows: int, count: int, k: int, format: str) -> tuple[Arguments, Vectors, Tensor]:
    """Returns `q` and `weights`, so many keys, and the typical size of a row's scores.

    Keys are normal, or a few repeated so that scores tie, or such that each one's score is exactly its scale.
    """
    heads = dice.pick(64, 64, 32, 128, dice.size(128))
    dtype = torch.int8 if format == "fp4" else torch.float8_e4m3fnuz if dice.maybe(0.1) else torch.float8_e4m3fn
    weights = dice.normal(rows, heads)
    distinct = dice.values.choice((count, count, 1, 3, 200))
    keys = quantised(dice.normal(distinct, HEAD_DIM), format)
    if distinct != count:
        choices = dice.integers(distinct, count)
        keys = Vectors(keys.values[choices], keys.scales[choices])
    values, scales = (
        part.unflatten(0, (rows, heads)) for part in quantised(dice.normal(rows * heads, HEAD_DIM), format)
    )
    if not (has_weights := dice.maybe(0.85)):
        weights.fill_(1.0)
    elif format == "fp8":
        weights *= scales.view(torch.float32)[:, :, 0]
    # A dot product of normal vectors, before an FP8 query's scale of about 1 / 160.
    typical = weights.norm(dim=1, keepdim=True) * math.sqrt(HEAD_DIM) * (160 if format == "fp8" else 1)

    if format == "fp8" and has_weights and dice.values.random() < 0.5:
        one = 0x40 if dtype == torch.float8_e4m3fnuz else 0x38
        values[:, :, 0].fill_(one)
        keys.values.zero_()[:, 0].fill_(one)
        keys.scales.view(torch.float32).copy_(dice.scores(1, count, k).T)
        weights.zero_()[:, dice.values.randrange(heads)].fill_(1.0)
        typical.zero_()
    q = (values.view(dtype), scales.view(torch.int32)[:, :, 0]) if format == "fp4" else values.view(dtype)
    return {"q": q, "weights": weights.to(dice.pick(torch.float32, *FLOATS)) if has_weights else None}, keys, typical


def _draw_unscaled(dice: Dice, rows: int, is_seen: Tensor, most_heads: int) -> tuple[Arguments, Tensor, Tensor]:
    """As `_draw_operands`, with NaN in the keys that are not seen. Values are small integers, so products are exact."""
    dtype, dim = dice.pick(torch.bfloat16, torch.float8_e4m3fn), dice.pick(128, 256)
    heads = dice.pick(4, 4, dice.size(most_heads))
    keys = (2 * dice.normal(len(is_seen), dim)).round().masked_fill(~is_seen[:, None], math.nan)
    q, weights = (2 * dice.normal(rows, heads, dim)).round(), dice.normal(rows, heads)
    typical = torch.full((rows, 1), 4 * math.sqrt(heads * dim), device=dice.device)
    return {"q": q.to(dtype), "weights": dice.pick(weights, None)}, keys.to(dtype), typical


def _paged_batch(dice: Dice, has_prefix: bool = False, for_blocks: bool = False) -> _Batch:
    has_requests, kind = dice.maybe() and not has_prefix, draw_cache_kind(dice)
    rows, requests, longest, k = _draw_shape(dice, has_requests)
    if has_prefix:  # a GPU shares no reads in a small batch
        rows = requests = dice.scale + dice.size(8)
        longest = _MOST_KEYS * dice.scale // 3
    width = pages_of(longest, kind.page_size)
    capacity = width * kind.page_size
    bounds = dice.bounds(requests, rows) if has_requests else list(range(rows + 1))
    lasts = dice.lengths(requests, capacity, k, kind.page_size, 64)
    owners, seq_lens = _draw_rows(dice, rows, bounds, lasts)
    most_slots = _MOST_KEYS * dice.scale // dice.pick(1, 8)
    paging = draw_paging(dice, dice.ints(lasts), width, kind.page_size, most_slots, has_prefix=has_prefix)

    if for_blocks or dice.maybe(0.15):
        arguments, values, typical = _draw_unscaled(dice, rows, paging.is_seen, 16 if for_blocks else 32)
        arguments["cache"] = values.unflatten(0, (-1, kind.page_size))
    else:
        arguments, keys, typical = _draw_operands(dice, rows, len(paging.order), k, kind.format)
        places = paging.order.argsort()
        keys = Vectors(keys.values[places], keys.scales[places]).only(paging.is_seen)
        cache = kind.write(kind.new_cache(len(places), NAN_BYTE, dice.device), keys)
        arguments |= {"cache": cache, "layout": kind.layout}
    arguments |= {
        "seq_lens": dice.index(seq_lens),
        "block_table": paging.table,
        "q_indptr": dice.index(bounds) if has_requests else None,
        "table_rows": paging.table_rows,
    }
    if has_prefix:
        arguments["prefix_groups"] = reference.find_prefix_groups(
            seq_lens, paging.table, kind.page_size, table_rows=paging.table_rows
        )
    lengths = seq_lens.clamp(0, capacity) * (dice.arange(rows) < bounds[-1])
    if paging.table_rows is not None:
        lengths *= ((paging.table_rows >= 0) & (paging.table_rows < len(paging.table)))[owners]
    slots = paging.slots[owners].masked_fill(dice.arange(capacity) >= lengths[:, None], -1)
    return _Batch(arguments, k, lengths, slots, typical)


def _flat_batch(dice: Dice) -> _Batch:
    format = dice.pick("fp8", "fp8", "fp4")
    rows, requests, count, k = _draw_shape(dice, has_requests=True)
    owners, lengths = _draw_rows(dice, rows, dice.bounds(requests, rows), dice.lengths(requests, count, k, 64))
    starts = dice.spoilt(dice.integers(count // 2 + 1, requests), count)[owners]
    ends = (starts + lengths).clamp(-(2**31), 2**31 - 1)
    firsts = starts.clamp(0, count)
    lengths, columns = (ends.clamp(0, count) - firsts).clamp(min=0), dice.arange(count)

    arguments, keys, typical = _draw_operands(dice, rows, count, k, format)
    keys = keys.only(((columns >= starts[:, None]) & (columns < ends[:, None])).any(dim=0))
    arguments |= {
        "keys": keys.values.view(torch.int8 if format == "fp4" else arguments["q"].dtype),
        "scales": keys.scales.view(torch.int32 if format == "fp4" else torch.float32)[:, 0],
        "starts": dice.index(starts),
        "ends": dice.index(ends),
    }
    return _Batch(
        arguments, k, lengths, (firsts[:, None] + columns).masked_fill(columns >= lengths[:, None], -1), typical
    )


def _scoring(dice: Dice, batch: _Batch, call: str, is_unseen: Tensor, max_seq_len: int | None) -> Trial:
    def expect(got: Arguments, wanted: Arguments) -> None:
        getattr(reference, call)(**passed(wanted))
        accept(got["out"], wanted["out"], batch.is_right(got["out"], wanted["out"]))

    def define_unseen(arguments: Arguments, result: Any) -> None:
        arguments["out"].masked_fill_(arguments["_is_unseen"], -math.inf)

    out = dice.output(*is_unseen.shape, dtype=torch.float32)
    arguments = batch.arguments | {"max_seq_len": max_seq_len, "out": out}
    if dice.maybe(0.7):
        return Trial(arguments, expect)
    return Trial(arguments | {"clean": False, "_is_unseen": is_unseen.clone()}, expect, define_unseen)


def _picking(dice: Dice, batch: _Batch, scorer: str, more: Arguments, pick: Callable[..., object]) -> Trial:
    """Picks must be exactly those of the back end's own scores, which must be near the reference's."""
    (rows, width), k = batch.slots.shape, batch.k

    def expect(got: Arguments, wanted: Arguments) -> None:
        inputs = passed(wanted, *_PICKING_ARGUMENTS, *_CANDIDATE_ARGUMENTS) | {"max_seq_len": width}
        scores, exact = (getattr(module, scorer)(**inputs) for module in (kvsieve, reference))
        require(batch.is_right(scores, exact), dice.arange(rows), f"of {scorer} differs from the reference")
        positions = torch.empty_like(wanted["out"])
        is_listed = dice.arange(width) < batch.lengths[:, None]
        if "candidates" in wanted:
            is_listed &= is_in_blocks(wanted["candidates"], wanted["candidate_size"], width)
        if "out_candidates" in wanted:
            write_best_blocks(scores, batch.lengths, wanted["candidate_size"], wanted["out_candidates"])
        ranked = scores.masked_fill(is_listed.sum(dim=1, keepdim=True) <= k, 0.0)  # a short row gets all of its keys
        if "keep" in wanted:  # in float64, where a rank above float32's +inf is left
            ranked = _ranks(ranked.double(), _is_kept(batch.lengths, width, wanted["keep"]) & (batch.slots >= 0))
        pick(ranked.masked_fill(~is_listed, -math.inf), k, batch.lengths, out=wanted["out"], out_positions=positions)
        if wanted.get("out_positions") is not None:
            wanted["out_positions"].copy_(positions)
        if (picked := wanted["out_scores"]) is not None:
            picked.copy_(scores.gather(1, positions.long().clamp(min=0)).masked_fill(positions < 0, -math.inf))
            accept(got["out_scores"], picked, is_near(got["out_scores"], picked, 0.0))

    arguments = {
        "k": k,
        "max_seq_len": dice.pick(None, width, dice.size(width)),  # a hint, which may be wrong
        "out": dice.output(rows, k),
        "out_scores": dice.optional_output(rows, k, dtype=torch.float32),
    }
    return Trial(batch.arguments | arguments | more, expect)


@recipe("index_topk", cases=10, takes_workspace=True)
def index_topk(dice: Dice) -> Trial:
    batch = _paged_batch(dice, has_prefix=dice.maybe(0.15))
    more = {"out_positions": dice.optional_output(len(batch.slots), batch.k)}
    trial = _picking(dice, batch, "index_scores", more, partial(reference.topk, block_table=batch.slots))
    options = draw_candidates(dice, *batch.slots.shape)
    if not options and dice.maybe(0.3):
        last = dice.size(batch.k + 1) - 1
        options = {"keep": (dice.size(batch.k - last + 1) - 1, last)}
    return trial._replace(arguments=trial.arguments | options)


@recipe("index_topk_pooled", cases=2, takes_workspace=True)
def index_topk_pooled(dice: Dice) -> Trial:
    """The pools must be those that `index_topk` picks."""
    batch = _paged_batch(dice)
    (rows, width), k = batch.slots.shape, batch.k
    size, page_size = dice.pick(4, 4, 2, 3, 16), dice.pick(64, 1, 48)
    arguments = dict(batch.arguments)
    most = (width + 1) * size - 1
    token_lens = (arguments.pop("seq_lens").long() * size + dice.integers(size, rows)).clamp(-(2**31), 2**31 - 1)
    if dice.maybe():
        pages = dice.integers(1000, len(arguments["block_table"]), pages_of(most, page_size))
        arguments |= {"token_table": dice.index(dice.spoilt(pages, 1000)), "token_page_size": page_size}

    def expect(got: Arguments, wanted: Arguments) -> None:
        _, lines = _owners(rows, wanted["q_indptr"], wanted["table_rows"], wanted["block_table"])
        lengths = wanted["token_lens"].long().clamp(0, most) * (lines >= 0)
        inputs = passed(wanted, "token_lens", "pool_size", "token_table", "token_page_size", "out")
        kvsieve.index_topk(**inputs, seq_lens=lengths // size, out_positions=(pools := dice.output(rows, k)))
        tokens = _tokens_of(pools, lengths, size)
        table = wanted.get("token_table")
        wanted["out"].copy_(tokens if table is None else _token_slots(tokens, table, lines, page_size))

    out = dice.output(rows, (k + 1) * size - 1)
    return Trial(arguments | {"token_lens": dice.index(token_lens), "k": k, "pool_size": size, "out": out}, expect)


@recipe("index_topk_blocks", cases=2, takes_workspace=True)
def index_topk_blocks(dice: Dice) -> Trial:
    """The products are exact, so the picks must be the reference's."""
    arguments = passed(_paged_batch(dice, for_blocks=True).arguments, "weights")
    k = dice.pick(16, 2, dice.size(40))
    arguments |= {"k": k, "block_size": dice.pick(128, 32, 32, 64), "keep": (k // dice.pick(2, 50), min(k // 2, 1))}

    def expect(got: Arguments, wanted: Arguments) -> None:
        reference.index_topk_blocks(**passed(wanted))

    return Trial(arguments | {"out": dice.output(*arguments["q"].shape[:2], k)}, expect)


@recipe("find_prefix_groups")
def find_prefix_groups(dice: Dice) -> Trial:
    requests, page_size = dice.size(20 * dice.scale), dice.pick(16, 64, 256)
    width = pages_of(dice.size(4 * _MOST_KEYS), page_size)
    lengths = dice.ints(dice.lengths(requests, width * page_size, 2048, page_size))
    paging = draw_paging(dice, lengths, width, page_size, _MOST_KEYS * dice.scale, has_prefix=True)
    table = {"block_table": paging.table, "page_size": page_size, "table_rows": paging.table_rows}
    return Trial({"seq_lens": dice.index(lengths), **table, "out": dice.output(requests, 2)})


@recipe("index_scores", cases=2, takes_workspace=True)
def index_scores(dice: Dice) -> Trial:
    batch = _paged_batch(dice)
    width = dice.pick(None, dice.size(batch.slots.shape[1]))
    return _scoring(dice, batch, "index_scores", batch.slots[:, :width] < 0, width)


@recipe("index_topk_flat", cases=2, takes_workspace=True)
def index_topk_flat(dice: Dice) -> Trial:
    batch = _flat_batch(dice)
    more: Arguments = {"offsets": dice.index(dice.integers(1 << 30, len(batch.slots))) if dice.maybe() else None}
    return _picking(dice, batch, "index_scores_flat", more, partial(reference.topk, **more))


@recipe("index_scores_flat", cases=2, takes_workspace=True)
def index_scores_flat(dice: Dice) -> Trial:
    batch = _flat_batch(dice)
    count = batch.slots.shape[1]
    if width := dice.pick(None, dice.size(count)):
        return _scoring(dice, batch, "index_scores_flat", batch.slots[:, :width] < 0, width)
    positions = dice.arange(count) - batch.slots[:, :1]
    return _scoring(dice, batch, "index_scores_flat", (positions < 0) | (positions >= batch.lengths[:, None]), None)
