"""Inputs and checks for the calls that select from given scores."""

import functools
import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import POISON, assert_same, assert_unwritten, poisoned
from support.inputs import seeded
from support.patterns import PATTERNS, Row

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
EVERY_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=["float32", "float16", "bfloat16"])
MARGIN = 3  # columns after each row of an output, which must stay unwritten
PER_ROW = ("lengths", "starts", "table_rows", "table_starts", "offsets")

# A shape for each way that a GPU selects: rows, width.
PATHS = {
    "one_warp": (600, 100),
    "several_warps": (5, 900),
    "narrow_rows": (5, 4000),
    "whole_rows": (5, 8501),
    "sampled_rows": (70, 50_003),
    "small_clusters": (60, 20_001),
    "large_clusters": (5, 50_003),
    "two_blocks_an_sm": (280, 20_001),
    "split_rows": (5, 250_003),
}
EVERY_PATH = pytest.mark.parametrize(("rows", "width"), PATHS.values(), ids=PATHS)


def periodic(row, places, run, phase, height):
    """Runs at even steps, where an evenly spread sample may see nothing else, or none of them."""
    step = max(row.n // places, 2 * run) // run * run
    return row.normal() + height * ((row.position + int(phase * step)) % step < run)


MISLEADING = {
    f"{places}_runs_of_{run}_at_{phase}_by_{height}": functools.partial(
        periodic, places=places, run=run, phase=phase, height=height
    )
    for places, run in [(2048, 1), (512, 4), (256, 16), (64, 32), (16, 128)]
    for phase, height in [(0, 30), (0.5, 30), (0, -30)]
}

# Patterns made of a dtype's own bits, as (low, end) in units of its last place; casts from float32 would lose them.
BIT_PATTERNS = {
    "own_last_bits": lambda one, top: (one, one + 3),
    "own_subnormals": lambda one, top: (0, 100),
    "own_negative_subnormals": lambda one, top: (-top, -top + 5),
    "own_any_bits": lambda one, top: (-top, top),
}
NAMES = (*PATTERNS, *MISLEADING, *BIT_PATTERNS)
# One of each kind, for tests whose subject is something else.
FEW_NAMES = ("normal", "few_values", "few_pickable", "rising", "all_equal", "some_not_finite", "clustered_1")


def hard_row(name, device, width, k, dtype, seed):
    row = Row(device, width, k, seed)
    if name not in BIT_PATTERNS:
        return (PATTERNS.get(name) or MISLEADING[name])(row).to(dtype)
    bits = torch.int32 if dtype == torch.float32 else torch.int16
    one = torch.ones((), dtype=dtype).view(bits).item()
    return row.integers(*BIT_PATTERNS[name](one, torch.iinfo(bits).max + 1)).to(bits).view(dtype)


def hard_rows(device, width, k, dtype=torch.float32, names=NAMES, seed=0):
    """One row for each name."""
    return torch.stack([hard_row(name, device, width, k, dtype, seed + i) for i, name in enumerate(names)])


def mixed_rows(device, rows, width, dtype=torch.float32, seed=0):
    """Cheap rows: plain, with many ties, and with some scores that cannot be picked, in turn."""
    scores = torch.randn(rows, width, device=device, generator=seeded(device, seed))
    scores[1::3].mul_(2).round_()
    holed = scores[2::3]
    holed.masked_fill_(holed > 2, math.nan).masked_fill_(holed < -1, -math.inf)
    return scores.to(dtype)


def ints(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def random_ints(device, low, end, *shape, seed=0):
    return torch.randint(low, end, shape, dtype=torch.int32, device=device, generator=seeded(device, seed))


def random_table(device, lines, keys, page_size, seed=0):
    return random_ints(device, 0, min(1 << 20, 2**31 // page_size), lines, -(-keys // page_size), seed=seed)


def laid_out(scores, shift, gap):
    """A copy that starts `shift` elements into its memory and has `gap` between rows. What is skipped would win."""
    rows, width = scores.shape
    memory = scores.new_full((shift + rows * (width + gap) - gap,), math.inf)
    return memory.as_strided((rows, width), (width + gap, 1), shift).copy_(scores)


def with_bait(scores, lengths, starts):
    """Scores that would win, outside each row."""
    if lengths is None and starts is None:
        return scores
    width = scores.shape[1]
    positions = torch.arange(width, device=scores.device)[None]
    if starts is not None:
        positions = positions - starts.view(-1, 1).clamp(0, width)
    outside = positions < 0 if lengths is None else (positions < 0) | (positions >= lengths.view(-1, 1))
    return scores.masked_fill(outside, math.inf)


def take_rows(keywords, rows):
    """The keywords of a batch that is made of these rows of another."""
    names = PER_ROW if keywords.get("table_rows") is not None else (*PER_ROW, "block_table")
    return {name: value[rows] if name in names and value is not None else value for name, value in keywords.items()}


def run_in_batches(scores, k, batch_rows, keywords, **outputs):
    for first in range(0, len(scores), batch_rows):
        rows = slice(first, first + batch_rows)
        kvsieve.topk(scores[rows], k, **take_rows(keywords, rows), **{name: out[rows] for name, out in outputs.items()})


def check_topk(backend, scores, k, lengths=None, *, batches=(None,), shift=0, gap=0, what="", **keywords):
    """Compares topk with the reference, with and without out_positions and a workspace, and returns the results.

    `batches` lists the numbers of rows to call it with, since they choose the kernel. A smaller number takes the rows
    in several calls, and a larger one repeats them.
    """
    __tracebackhide__ = True
    keywords["lengths"] = lengths
    scores = with_bait(scores, lengths, keywords.get("starts"))
    expected = poisoned(scores.device, 2, len(scores), k + MARGIN, dtype=torch.int32)
    reference.topk(scores, k, **keywords, out=expected[0, :, :k], out_positions=expected[1, :, :k])

    for batch_rows in batches:
        batch_rows = batch_rows or len(scores)
        rows = torch.arange(max(batch_rows, len(scores)), device=scores.device) % len(scores)
        inputs = (laid_out(scores[rows], shift, gap), k, batch_rows)
        options = take_rows(keywords, rows) if batch_rows > len(scores) else keywords
        both = poisoned(scores.device, 2, len(rows), k + MARGIN, dtype=torch.int32)
        alone = poisoned(scores.device, len(rows), k, dtype=torch.int32)
        run_in_batches(
            *inputs, {**options, "workspace": backend.workspace}, out=both[0, :, :k], out_positions=both[1, :, :k]
        )
        run_in_batches(*inputs, options, out=alone)

        wanted = expected[:, rows]
        if not ((both == wanted).all() & (alone == wanted[0, :, :k]).all()):
            given = [name for name, value in keywords.items() if value is not None and value is not False]
            case = f"{what} {scores.dtype} [{batch_rows}, {scores.shape[1]}], k={k}, shift {shift}, gap {gap}, {given}"
            case += describe_row(((both != wanted).any(dim=0)[:, :k] | (alone != wanted[0, :, :k])), rows, keywords)
            assert_same(both[1, :, :k], wanted[1, :, :k], f"{case}: out_positions")
            assert_same(both[0, :, :k], wanted[0, :, :k], f"{case}: out")
            assert_unwritten(both[:, :, k:], f"{case}: past the outputs' rows")
            assert_same(alone, wanted[0, :, :k], f"{case}: out, with no workspace and no out_positions")
    return expected[0, :, :k]


def describe_row(wrong, rows, keywords):
    row = int(rows[wrong.any(dim=1).int().argmax()])
    values = [f"{name} {int(keywords[name][row])}" for name in PER_ROW if keywords.get(name) is not None]
    return f", first in input row {row} {values}"


def check_hard_rows(backend, width, k, dtype, names=NAMES, **keywords):
    __tracebackhide__ = True
    try:
        check_topk(backend, hard_rows(backend.device, width, k, dtype, names), k, **keywords)
    except AssertionError as error:
        raise AssertionError(f"{error}\nthe input rows are {dict(enumerate(names))}") from None


def minimax_paging(device, batch, keys, seed=0):
    """(req_to_token, slot_ids). Slots are random, so an entry that is read from the wrong column shows."""
    lines = min(batch + 2, 5)
    return random_ints(device, 0, 1 << 24, lines, keys, seed=seed), random_ints(device, 0, lines, batch).long()


def check_minimax(score, seq_lens, block_size, k, page_size, paging=None):
    """Compares both MiniMax calls with the reference, and returns (blocks, page table, key counts)."""
    __tracebackhide__ = True
    heads, batch, width = score.shape
    case = f"{score.dtype} {list(score.shape)}, block_size {block_size}, topk {k}, page_size {page_size}"
    paging = paging or minimax_paging(score.device, batch, width * block_size)
    blocks = poisoned(score.device, heads, batch, k, dtype=torch.int32)
    assert kvsieve.minimax_decode_topk(score, seq_lens, block_size, k, blocks) is blocks
    expected = reference.minimax_decode_topk(score, seq_lens, block_size, k)
    assert_same(blocks.flatten(0, 1), expected.flatten(0, 1), f"{case}: blocks, by head and then request")

    table, counts = reference.minimax_decode_topk_page_table(score, seq_lens, *paging, block_size, k, page_size)
    got_table, got_counts = torch.full_like(table, POISON), torch.full_like(counts, POISON)
    torch.ops.kvsieve.minimax_decode_topk_page_table(
        score if score.stride(2) == 1 else score.contiguous(),
        seq_lens,
        block_size,
        *paging,
        page_size,
        k,
        got_table,
        got_counts,
    )
    assert_same(got_table, table, f"{case}: page table")
    assert_same(got_counts[:, None], counts[:, None], f"{case}: key counts")
    public_table, _ = kvsieve.minimax_decode_topk_page_table(score, seq_lens, *paging, block_size, k, page_size)
    assert_same(public_table, table, f"{case}: page table of the public call")
    return blocks, table, counts
