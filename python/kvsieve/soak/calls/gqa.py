"""Sparse grouped-query attention."""

import math

import torch
from torch import Tensor

from kvsieve import reference
from kvsieve.bench.harness.case import pages_of

from ..dice import Dice
from ..trial import Arguments, Trial
from .attention import near_to
from .paging import draw_paging
from .registry import recipe

_PAGE_SIZES = (1, 16, 64, 128)


def _draw_queries(dice: Dice) -> tuple[Arguments, int]:
    """With the outputs, and the number of key heads."""
    key_heads, dim, dtype = dice.pick(1, 1, 2, 4), dice.pick(128, 256), dice.pick(torch.bfloat16, torch.float16)
    rows, heads = dice.size(2 + 2 * dice.scale), key_heads * dice.pick(12, 16, dice.size(20))
    return {
        "q": dice.normal(rows, heads, dim, dtype=dtype),
        "sm_scale": dim**-0.5,
        "batch_invariant": dice.maybe(0.2),
        "natural_lse": dice.maybe(),
        "out": dice.output(rows, heads, dim, dtype=dtype),
        "lse": dice.output(rows, heads, dtype=torch.float32),
    }, key_heads


def _draw_caches(dice: Dice, q: Tensor, key_heads: int, is_seen: Tensor, page_size: int) -> Arguments:
    """Views of one tensor, in which the slots that no row sees hold NaN."""
    is_fp8 = dice.maybe(0.4)
    both = dice.normal(len(is_seen), 2, key_heads, q.shape[2]).masked_fill(~is_seen[:, None, None, None], math.nan)
    keys, values = both.to(torch.float8_e4m3fn if is_fp8 else q.dtype).unflatten(0, (-1, page_size)).unbind(2)
    scales = {"k_scale": 0.5 + dice.uniform(key_heads), "v_scale": dice.pick(0.3, 2.0)} if is_fp8 else {}
    return {"keys": keys, "values": values} | scales


@recipe("sparse_attention", cases=2, takes_workspace=True)
def sparse_attention(dice: Dice) -> Trial:
    arguments, key_heads = _draw_queries(dice)
    rows, k, page_size = len(arguments["q"]), dice.size(128 * dice.scale), dice.pick(6, *_PAGE_SIZES)
    num_slots = pages_of(dice.size(64 * dice.scale), page_size) * page_size
    slots = dice.spoilt(dice.integers(num_slots, rows, *dice.pick((), (key_heads,)), k), num_slots)
    is_seen = torch.isin(dice.arange(num_slots), slots)
    arguments |= _draw_caches(dice, arguments["q"], key_heads, is_seen, page_size)
    counts = dice.index(dice.lengths(rows, k, 64)) if dice.maybe() else None
    return Trial(arguments | {"slots": dice.index(slots), "slot_counts": counts}, near_to(reference.sparse_attention))


@recipe("block_sparse_attention", cases=2, takes_workspace=True)
def block_sparse_attention(dice: Dice) -> Trial:
    arguments, key_heads = _draw_queries(dice)
    rows, block_size, page_size = len(arguments["q"]), dice.pick(4, 24, 128), dice.pick(*_PAGE_SIZES)
    width = pages_of(dice.size(128 * dice.scale), page_size)
    lengths = dice.ints(dice.lengths(rows, width * page_size, block_size))
    paging = draw_paging(dice, lengths, width, page_size, 64 * dice.scale)
    num_blocks = pages_of(width * page_size, block_size)
    blocks = dice.spoilt(dice.integers(num_blocks, rows, key_heads, dice.size(8)), num_blocks)
    arguments |= _draw_caches(dice, arguments["q"], key_heads, paging.is_seen, page_size) | {
        "blocks": dice.index(blocks),
        "block_size": block_size,
        "seq_lens": dice.index(lengths),
        "block_table": paging.table,
        "table_rows": paging.table_rows,
    }
    return Trial(arguments, near_to(reference.block_sparse_attention))
