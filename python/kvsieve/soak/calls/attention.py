"""Dense and sparse attention, and `merge_states`."""

import math
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from kvsieve import reference
from kvsieve.bench.attention.inputs import SM_SCALE
from kvsieve.bench.harness.case import LATENT_DIM, ROPE_DIM, pages_of

from ..dice import FLOATS, Dice
from ..trial import Arguments, Trial, accept, is_near, passed
from .paging import draw_paging
from .registry import recipe
from .tokens import V41_FORMATS, cache_tokens, draw_format, split_tokens

_TOLERANCE = 0.02  # of the norm of a head's output, and of its log-sum-exp
_UNDERFLOW = 1e-5  # a sink can scale an output down to float16's subnormals
_HALVES = (torch.bfloat16, torch.bfloat16, torch.float16)
_MOST_KEYS = 256


def near_to(call: Callable[..., object]) -> Callable[[Arguments, Arguments], None]:
    def expect(got: Arguments, wanted: Arguments) -> None:
        call(**passed(wanted))
        out, exact = got["out"].float(), wanted["out"].float()
        allowed = _TOLERANCE * exact.norm(dim=2) + _UNDERFLOW * wanted["lse"].isfinite()
        accept(got["out"], wanted["out"], ((out - exact).norm(dim=2) <= allowed)[:, :, None])
        for name in ("lse", "max_logits"):
            if wanted.get(name) is not None:
                accept(got[name], wanted[name], is_near(got[name], wanted[name], _TOLERANCE))

    return expect


def _draw_queries(dice: Dice, dtype: torch.dtype, dim: int) -> Arguments:
    """With the outputs, and the options that dense and sparse attention share."""
    heads = dice.pick(16, 16, 64, 128, dice.size(128))
    rows = dice.size(min(96 * dice.scale // heads, 8 * dice.scale))
    q_nope, q_pe = split_tokens(dice, dice.normal(rows, heads, dim, dtype=dtype))
    return {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "sm_scale": dice.pick(SM_SCALE, 0.04),
        "batch_invariant": dice.maybe(0.2),
        "natural_lse": dice.maybe(),
        "out": dice.output(rows, heads, LATENT_DIM, dtype=dtype),
        "lse": dice.output(rows, heads, dtype=torch.float32),
    }


@recipe("mla_attention", cases=4, takes_workspace=True)
def mla_attention(dice: Dice) -> Trial:
    format, page_size, is_list = dice.pick(None, None, "v32", "v4"), dice.pick(1, 3, 16, 64, 64, 100), dice.maybe()
    dtype, dim = torch.bfloat16 if format else dice.pick(*_HALVES), LATENT_DIM + ROPE_DIM * (format != "v4")
    arguments = _draw_queries(dice, dtype, dim)
    rows, heads = arguments["lse"].shape
    has_requests = rows > 16 or dice.maybe()  # the reference takes one request at a time
    requests = dice.size(min(rows + 1, 12)) if has_requests else rows
    width = pages_of(dice.size(_MOST_KEYS * dice.scale // dice.pick(1, 4)), page_size)
    lengths = dice.lengths(requests, width * page_size, page_size, 64)
    paging = draw_paging(dice, dice.ints(lengths), width, page_size, _MOST_KEYS * dice.scale, has_lines=not is_list)
    keys = dice.normal(len(paging.order), dim, dtype=dtype)
    may_round = arguments["batch_invariant"] or rows * heads > 32
    arguments["ckv"], arguments["kpe"] = cache_tokens(dice, keys, paging.is_seen, page_size, format, may_round)

    kv_indptr, kv_indices = None, paging.table
    if is_list:
        counts = [min(pages_of(max(length, 0), page_size), width) for length in lengths]
        listed = paging.table[dice.arange(width) < dice.ints(counts)[:, None]]
        kv_indptr = dice.index(list(accumulate(counts, initial=0)))
        kv_indices = dice.index(torch.nn.functional.pad(listed, (0, requests * width - len(listed)), value=-1))
    arguments |= {
        "q_indptr": dice.index(dice.bounds(requests, rows)) if has_requests else None,
        "kv_indptr": kv_indptr,
        "kv_indices": kv_indices,
        "kv_lens": dice.index(lengths),
        "table_rows": paging.table_rows,
        "causal": dice.maybe(0.7),
    }
    return Trial(arguments, near_to(reference.mla_attention))


def _draw_listed_keys(dice: Dice, queries: Tensor, dim: int, format: str | None, most: int) -> Arguments:
    """A cache and each row's slots in it. Every slot that no row lists holds NaN."""
    (rows, heads, _), page_size = queries.shape, dice.pick(1, 6, 64, 64)
    pages, k = pages_of(dice.size(most), page_size), dice.size(min(most, 2100, 16 * most // rows))
    num_slots = pages * page_size
    slots = dice.spoilt(dice.integers(num_slots, rows, k), num_slots)
    slots.masked_fill_(dice.uniform(rows, 1) < 0.05, -1)
    has_counts = dice.maybe()
    counts = dice.ints(dice.lengths(rows, k, 64) if has_counts else [k] * rows)
    listed = slots[(dice.arange(k) < counts[:, None]) & (slots >= 0) & (slots < num_slots)]
    is_seen = torch.zeros(num_slots, dtype=torch.bool, device=dice.device).index_fill_(0, listed, True)

    tokens = dice.normal(num_slots, dim, dtype=queries.dtype)
    ckv, kpe = cache_tokens(dice, tokens, is_seen, page_size, format, may_round=heads > 32)
    return {
        "ckv": ckv,
        "kpe": kpe,
        "slots": dice.index(slots),
        "slot_counts": dice.index(counts) if has_counts else None,
        "format": format,
    }


@recipe("sparse_mla_attention", cases=4, takes_workspace=True)
def sparse_mla_attention(dice: Dice) -> Trial:
    format = draw_format(dice, None, None, "v32", "v32", "v4")
    has_rope = format == "v32" if format else dice.maybe(0.7)
    dim = LATENT_DIM + ROPE_DIM * has_rope
    arguments = _draw_queries(dice, torch.bfloat16 if format else dice.pick(*_HALVES), dim)
    rows, heads = arguments["lse"].shape
    arguments |= _draw_listed_keys(dice, arguments["q_nope"], dim, format, 128 * dice.scale)
    if dice.maybe(0.3):
        format = dice.pick(*V41_FORMATS) if format in V41_FORMATS else format
        extra = _draw_listed_keys(dice, arguments["q_nope"], dim, format, 128)
        arguments |= {f"extra_{name}": value for name, value in extra.items()}
    arguments["sink"] = 3 + 3 * dice.normal(heads) if dice.maybe(0.3) else None
    arguments["max_logits"] = dice.optional_output(rows, heads, dtype=torch.float32)
    return Trial(arguments, near_to(reference.sparse_mla_attention))


@recipe("merge_states")
def merge_states(dice: Dice) -> Trial:
    rows, states, heads = dice.size(2 + dice.scale), dice.size(8), dice.size(16)
    dim, dtype = dice.pick(LATENT_DIM, 4 * (3 + dice.size(64))), dice.pick(*FLOATS)
    is_empty = dice.uniform(rows, states, heads) < 0.3
    arguments = {
        "v": dice.normal(rows, states, heads, dim, dtype=dtype).masked_fill(is_empty[..., None], math.nan),
        "s": (dice.values.choice((1, 300)) * dice.normal(rows, states, heads)).masked_fill(is_empty, -math.inf),
        "natural_lse": dice.maybe(),
        "out": dice.output(rows, heads, dim, dtype=dtype),
        "lse": dice.output(rows, heads, dtype=torch.float32),
    }
    return Trial(arguments, near_to(reference.merge_states))
