"""MiniMax-M3's block selection, as blocks and as a page table."""

import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import assert_same
from support.given_scores import (
    DTYPES,
    EVERY_DTYPE,
    EVERY_PATH,
    check_minimax,
    hard_rows,
    ints,
    minimax_paging,
    mixed_rows,
    random_ints,
)

pytestmark = pytest.mark.simd("scalar")  # every other level has the same scan

INF, NAN = math.inf, math.nan


def block_scores(device, heads, batch, blocks, dtype=torch.float32):
    return mixed_rows(device, heads * batch, blocks, dtype).view(heads, batch, blocks)


@pytest.mark.parametrize("module", [kvsieve, reference], ids=["kvsieve", "reference"])
def test_a_worked_example(backend, module):
    device = backend.device
    score = torch.tensor([[[1, 5, 2, 7], [NAN, 9, 9, 9]], [[NAN, -INF, 0, NAN], [0, 9, 9, 9]]], device=device)
    seq_lens = ints(device, [13, 3])
    assert module.minimax_decode_topk(score, seq_lens, 4, 2).tolist() == [[[1, 3], [0, -1]], [[0, 2], [0, -1]]]

    # Line 1 holds the slots from 114 on, and ends inside block 3.
    req_to_token = torch.arange(100, 128, dtype=torch.int32, device=device).view(2, 14)
    table, counts = module.minimax_decode_topk_page_table(score, seq_lens, req_to_token, ints(device, [1, 0]), 4, 2, 2)
    assert table.tolist() == [[118, 120, 126, 126], [115, 117, 123, 125], [100, 102, -1, -1], [101, 103, -1, -1]]
    assert counts.tolist() == [5, 8, 3, 3]
    assert table.dtype == counts.dtype == torch.int32


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 7, 32, 256])
def test_the_sizes_of_the_model(backend, batch):
    for blocks in (8, 16, 17, 128, 1000, 4096) if backend.is_gpu or batch < 256 else (128,):
        seq_lens = random_ints(backend.device, 0, blocks * 128 + 1, batch, seed=blocks)
        seq_lens[0] = blocks * 128 - 1
        check_minimax(block_scores(backend.device, 4, batch, blocks), seq_lens, 128, 16, 64)


@pytest.mark.sanitizer
@EVERY_PATH
def test_every_path_with_more_blocks_and_picks_than_sglang_takes(backend, rows, width):
    device, batch = backend.device, -(-rows // 3)
    seq_lens = random_ints(device, 0, 4 * width, batch) // (1 if backend.is_gpu else batch // 20 + 1)
    seq_lens[0], seq_lens[-1] = 4 * width - 1, 4 * 65 + 1
    for dtype, k, page_size in zip(DTYPES, (16, 65, 2051 if rows < 10 else 99), (4, 1, 2), strict=True):
        score = block_scores(device, 3, batch, width, dtype)
        score[0, 0, -1], score[1, 0, 5:] = 100, NAN  # the short last block is picked; too few scores are finite
        if backend.is_gpu or rows * width < 2_000_000 or dtype == torch.float32:
            check_minimax(score, seq_lens, 4, k, page_size)


@pytest.mark.slow
@EVERY_DTYPE
def test_hard_scores(backend, dtype):
    for blocks, k in [(100, 16), (4096, 16), (4096, 64), (5000, 200)]:
        score = hard_rows(backend.device, blocks, k, dtype)[None]
        picks, _, _ = check_minimax(score, ints(backend.device, [blocks * 2 - 1] * score.shape[1]), 2, k, 1)
        assert (picks >= 0).all()


def test_lengths_either_side_of_a_page_a_block_and_topk_blocks(backend):
    for block_size, page_size, heads in [(128, 128, 1), (128, 16, 4), (64, 1, 2), (48, 12, 3), (7, 7, 5), (1, 1, 2)]:
        edges = [1, page_size, block_size, 15 * block_size, 16 * block_size, 17 * block_size, 40 * block_size - 1]
        seq_lens = ints(backend.device, [edge + step for edge in edges for step in (-1, 0, 1)])
        score = block_scores(backend.device, heads, len(seq_lens), 40)
        score[0] += torch.arange(40, device=backend.device)  # so that a short last block is among the picks
        check_minimax(score, seq_lens, block_size, 16, page_size)


def test_any_strides_and_index_dtypes(backend):
    device = backend.device
    score, seq_lens = block_scores(device, 3, 4, 301), random_ints(device, 0, 2400, 8).long()[::2]
    tokens, slot_ids = minimax_paging(device, 4, 2 * 2400)
    for spelled in (score[:, :, 1:], score.transpose(0, 1).contiguous().transpose(0, 1), score.mT.contiguous().mT):
        check_minimax(spelled, seq_lens, 8, 16, 4, (tokens[:, ::2].long(), slot_ids.int()))
        check_minimax(spelled, seq_lens, 8, 16, 4, (tokens[:, ::2], slot_ids))
    out = torch.zeros(3, 6, 16, dtype=torch.int32, device=device)
    kvsieve.minimax_decode_topk(score, seq_lens, 8, 16, out=out[:, :4])
    assert_same(out[:, :4].flatten(1), reference.minimax_decode_topk(score, seq_lens, 8, 16).flatten(1), "a slice")
    assert not out[:, 4:].any()


@pytest.mark.sanitizer
@pytest.mark.parametrize("blocks", [10, 200, 5000])
def test_bad_values_are_clamped_or_empty(backend, blocks):
    device = backend.device
    score = block_scores(device, 2, 5, blocks)
    tokens, slot_ids = minimax_paging(device, 5, 50)
    for seq_lens in (
        ints(device, [-1, -(2**31), 2**31 - 1, 8 * blocks + 1, 30]),
        ints(device, [-(2**32) + 9, 2**32 + 9, 2**63 - 1, -(2**63), 30], torch.int64),
    ):
        _, _, counts = check_minimax(score, seq_lens, 8, 16, 4, (tokens, slot_ids))
        assert counts.max() == 8 * min(blocks, 16)
    bad_lines = ints(device, [-1, len(tokens), 2**32, -(2**63), 0], torch.int64)
    _, table, counts = check_minimax(score, ints(device, [80] * 5), 8, 16, 4, (tokens, bad_lines))
    assert (table[:8] == -1).all()
    assert counts.tolist() == [0] * 8 + [80, 80]


@pytest.mark.sanitizer
def test_no_heads_requests_blocks_or_tokens(backend):
    for heads, batch, blocks, keys in [(0, 2, 5, 40), (2, 0, 5, 40), (2, 2, 0, 40), (2, 2, 5, 0)]:
        score = torch.zeros(heads, batch, blocks, device=backend.device)
        seq_lens = ints(backend.device, [9] * batch)
        _, table, counts = check_minimax(score, seq_lens, 8, 3, 4, minimax_paging(backend.device, batch, keys))
        assert (table == -1).all()
        assert not counts.any()
