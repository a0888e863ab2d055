"""`topk` is exact for hard scores at every width, row count, length, alignment and k that changes how it runs."""

import random

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import assert_same
from support.given_scores import (
    DTYPES,
    EVERY_DTYPE,
    FEW_NAMES,
    NAMES,
    check_hard_rows,
    check_topk,
    hard_rows,
    ints,
    mixed_rows,
    random_ints,
    random_table,
)
from support.inputs import MAX_K
from support.routes import first_choices, kernels

pytestmark = pytest.mark.simd("scalar")  # every other level has the same scan

KS = (1, 7, 512, 2048, 2051, MAX_K)
SPLIT_WIDTH = 192 * 1024
PIECE = 4096  # of a row that blocks share in one pass


def test_the_route_changes_at_these_widths():
    def either_side(rows, width):
        return [kernels("topk", rows=rows, width=own, k=PIECE)[0] for own in (width, width + 1)]

    assert either_side(60, PIECE) == ["one_pass", "one_pass_pieces"]
    assert either_side(60, 2 * PIECE) == either_side(1, 264 * PIECE) == ["one_pass_pieces", "select"]
    assert [kernels("topk", rows=rows, width=PIECE, k=512)[0] for rows in (1055, 1056)] == ["one_pass", "select"]
    shapes = [(131, SPLIT_WIDTH - 1), (131, SPLIT_WIDTH), (132, SPLIT_WIDTH)]
    assert [first_choices("topk", rows=rows, width=width, k=512)["splits"] for rows, width in shapes] == [0, 1, 0]


def around(*values):
    return sorted({value + step for value in values for step in (-1, 0, 1) if value + step >= 0})


def on_gpu(backend, gpu, cpu):
    """A CPU has fewer paths, and its reference is slow."""
    return gpu if backend.is_gpu else cpu


@EVERY_DTYPE
def test_hard_scores_in_narrow_matrices(backend, dtype):
    for width, k in [
        (33, 7),
        (128, 16),
        (500, 1),
        (1000, 100),
        (2049, 2048),
        (4096, 16),
        (4096, 2051),
        (2000, 64),
        (8192, 33),
        (8192, 65),
    ]:
        check_hard_rows(backend, width, k, dtype, batches=on_gpu(backend, [None, 300, 5000], [None]))


@EVERY_DTYPE
def test_hard_scores_in_rows_that_are_taken_whole(backend, dtype):
    for width, k in [(4097, 7), (8193, MAX_K), (8500, 512), (13_000, 2048)]:
        check_hard_rows(backend, width, k, dtype, batches=on_gpu(backend, [70, 300], [None]))


@pytest.mark.gpu
@EVERY_DTYPE
def test_hard_scores_in_rows_that_parts_of_a_block_take(backend, dtype):
    """A block has several rows of each length that chooses its crews, and some meet a page that is unseen."""
    device, width = backend.device, 8192
    for k, shift in [(100, 0), (2048, 0), (2051, 3)]:
        scores = hard_rows(device, width, k, dtype)
        for lengths in (None, random_ints(device, 0, width // 2 + 500, len(scores), seed=k)):
            table = random_table(device, len(scores), width, 64)
            table[::5, 3] = -1
            check_topk(backend, scores, k, lengths, block_table=table, page_size=64, shift=shift, batches=[1500])


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_many_short_rows_of_mixed_scores(backend):
    lengths = random_ints(backend.device, 2000, 5000, 900)
    check_topk(backend, mixed_rows(backend.device, len(lengths), 5000), 512, lengths)


@pytest.mark.slow
@EVERY_DTYPE
@pytest.mark.parametrize("k", KS)
def test_hard_scores_in_rows_that_are_sampled(backend, dtype, k):
    for width in on_gpu(backend, [16_384, 40_001, 131_072], [32_768 + k % 2]):
        check_hard_rows(backend, width, k, dtype, batches=on_gpu(backend, [70, 300], [None]))


@pytest.mark.gpu
@pytest.mark.slow
@EVERY_DTYPE
@pytest.mark.parametrize("k", KS)
def test_hard_scores_in_rows_that_blocks_share(backend, dtype, k):
    for width, batches in [(10_240, [7, 60]), (40_001, [7, 16, 20, 28, 36, 60]), (163_840, [1, 6, 16])]:
        check_hard_rows(backend, width, k, dtype, batches=batches)


@pytest.mark.gpu
@pytest.mark.slow
@EVERY_DTYPE
def test_widths_either_side_of_what_pieces_hold(backend, dtype):
    for rows, most in [(60, PIECE), (60, 2 * PIECE), (3, 44 * PIECE), (3, 88 * PIECE), (1, 264 * PIECE)]:
        for width in around(most):
            scores = mixed_rows(backend.device, 3, width, dtype)
            scores[:, 0] = scores[:, -1] = 50
            for k in (PIECE, MAX_K):
                check_topk(backend, scores, k, shift=3, gap=1, batches=[rows])


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_rows_that_leave_some_blocks_without_scores(backend):
    lengths = torch.arange(41, device=backend.device)
    scores = mixed_rows(backend.device, len(lengths), 10_241)
    for k in (1, 6):
        check_topk(backend, scores, k, lengths, batches=[14])


@pytest.mark.slow
@EVERY_DTYPE
@pytest.mark.parametrize("k", KS)
def test_hard_scores_in_rows_that_are_split(backend, dtype, k):
    # On a CPU, each pattern meets one k in each dtype.
    names = on_gpu(backend, NAMES, NAMES[(KS.index(k) + DTYPES.index(dtype)) % len(KS) :: len(KS)])
    for width in on_gpu(backend, [250_003, 1 << 20], [200_003]):
        check_hard_rows(backend, width, k, dtype, names, batches=on_gpu(backend, [1, 8, 66, 67], [1, None]))


@pytest.mark.slow
@pytest.mark.parametrize("k", [2, 16, 64])
def test_best_scores_that_all_go_to_a_few_threads(backend, k):
    for width, period, run in [(8192, 512, 4 * k - 4), (4096, 256, 4 * k - 4), (512, 32, k - 1), (2048, 128, k - 1)]:
        scores = mixed_rows(backend.device, 3, width)
        scores += 1e4 * (torch.arange(width, device=backend.device) % period < run)
        check_topk(backend, scores, k, batches=on_gpu(backend, [None, 300], [None]))


@pytest.mark.slow
@EVERY_DTYPE
def test_widths_and_row_counts_either_side_of_a_change_of_kernel(backend, dtype):
    batches = on_gpu(backend, [3, 130, 270, 1100, 4500], [None])
    for i, width in enumerate([1, 2, 3, *around(32, 64, 128, 256, 512, 1024, 2048, 3072, 4096, 8192)]):
        k = max(min((16, width // 2, width - 1)[i % 3], MAX_K), 1)
        check_topk(backend, mixed_rows(backend.device, 6, width, dtype, seed=i), k, batches=batches)
    for width in around(SPLIT_WIDTH):
        batches = on_gpu(backend, [2, 33, 66, 67, 131, 132, 133, 200, 265], [None])
        check_topk(backend, mixed_rows(backend.device, 3, width, dtype), 512, batches=batches)


@pytest.mark.slow
@EVERY_DTYPE
@pytest.mark.parametrize("width", [4096, 17_000, 270_000])
def test_lengths_either_side_of_k_and_of_every_tile(backend, dtype, width):
    tiles = [1 << shift for shift in range(2, 19)] + [*range(3072, 16_384, 1024), SPLIT_WIDTH]
    if width > SPLIT_WIDTH:
        tiles = on_gpu(backend, [4096, 8192, 12_288, 16_384, 32_768, 65_536, 131_072, SPLIT_WIDTH, 262_144], [65_536])
    for k in on_gpu(backend, KS, KS[DTYPES.index(dtype) :: 3]):
        lengths = ints(backend.device, [length for length in around(0, k, 2 * k, *tiles) if length <= width])
        scores = mixed_rows(backend.device, len(lengths), width, dtype, seed=k)
        check_topk(backend, scores, k, lengths, batches=on_gpu(backend, [8, None, 70, 300], [None]))


@pytest.mark.slow
@pytest.mark.parametrize("k", [7, 2048, MAX_K])
def test_lengths_where_a_row_stops_being_taken_whole(backend, k):
    lengths = torch.arange(8000, 16_500, on_gpu(backend, 23, 211), device=backend.device)
    scores = mixed_rows(backend.device, len(lengths), 16_500, seed=k)
    check_topk(backend, scores, k, lengths, batches=[100, None])


@pytest.mark.slow
@EVERY_DTYPE
@pytest.mark.parametrize("width", [200, 4096, 6000, 30_000, 200_000, 250_000])
def test_every_alignment_of_address_stride_start_and_length(backend, dtype, width):
    device, k = backend.device, 40
    starts, cuts = torch.cartesian_prod(torch.arange(4), torch.arange(4)).to(device).T
    scores = mixed_rows(device, 16, width, dtype)
    # The best scores sit at the ends of each row, where a wrong mask loses them.
    scores[:, :8] = scores[:, -8:] = 50
    layouts = [(shift, gap) for shift in range(4) for gap in range(4)] + [(4, 4), (5, 0), (7, 6)]
    for shift, gap in on_gpu(backend, layouts, layouts[1::9] if width > 10_000 else layouts[::3]):
        many = [None, 8, 300] if backend.is_gpu and shift == gap else [None]
        check_topk(backend, scores, k, width - starts - cuts, starts=starts, shift=shift, gap=gap, batches=many)
    for shift in range(1, 4):
        check_topk(backend, scores[:4, : width - shift], k, shift=shift)


@pytest.mark.slow
def test_k_of_any_size_even_wider_than_the_row(backend):
    for i, k in enumerate([2, 3, *around(32, 64, 256, 1024, 4096), MAX_K - 1, MAX_K]):
        for width in (100, 4000, 20_000, *on_gpu(backend, [250_000], [])):
            scores = mixed_rows(backend.device, 3, width, DTYPES[i % 3], seed=k)
            table = random_table(backend.device, 3, width, 64)
            check_topk(backend, scores, k, block_table=table, page_size=64, batches=on_gpu(backend, [3, 280], [3]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_calls(backend, seed):
    choose, device = random.Random(seed), backend.device
    for step in range(on_gpu(backend, 30, 15)):
        width = int(2 ** choose.uniform(1, on_gpu(backend, 19.5, 18)))
        k = min(int(2 ** choose.uniform(0, 13.5)), choose.choice([width, MAX_K]), MAX_K)
        scores = hard_rows(device, width, k, choose.choice(DTYPES), choose.sample(NAMES, 4), seed=step)
        starts = ints(device, [choose.randrange(min(width, 70)) for _ in scores])
        lengths = ints(device, [choose.choice([width, choose.randint(0, width)]) for _ in scores])
        keywords = {"starts": choose.choice([None, starts]), "fill": choose.random() < 0.3}
        if page_size := choose.choice([0, 0, 1, 5, 64]):
            table = random_table(device, 4, width, page_size, seed=step)
            keywords |= {"block_table": table - choose.choice([0, 0, 1 << 10, 1 << 19]), "page_size": page_size}
        batches = [choose.choice([1, 4]), choose.randint(5, max(min(on_gpu(backend, 3000, 9), 10**8 // width), 5))]
        layout = {"shift": choose.randrange(8), "gap": choose.randrange(8)}
        check_topk(backend, scores, k, lengths, batches=batches, what=f"step {step}", **layout, **keywords)


@pytest.mark.slow
def test_ten_thousand_rows_and_more_than_65535(backend):
    for rows, width, k in [(10_000, 300, 16), (70_000, 20, 3), (on_gpu(backend, 10_000, 300), 5000, 64)]:
        lengths = random_ints(backend.device, 0, width + 1, rows)
        check_topk(backend, mixed_rows(backend.device, rows, width), k, lengths)
    wide = mixed_rows(backend.device, 1, 4100).expand(70_000, 4100)
    assert_same(kvsieve.topk(wide, 3), reference.topk(wide[:1], 3).expand(70_000, 3), "70,000 wide rows")


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 8, 256])
def test_one_row_of_a_million_among_short_ones(backend, rows):
    scores = mixed_rows(backend.device, 1, 1 << 20).expand(rows, -1)
    lengths = ints(backend.device, [10] * rows)
    lengths[rows // 2] = 1 << 20
    expected = reference.topk(scores[:1, :10], 2048).repeat(rows, 1)
    expected[rows // 2] = reference.topk(scores[:1], 2048)
    assert_same(kvsieve.topk(scores, 2048, lengths), expected, "topk")


@pytest.mark.slow
@EVERY_DTYPE
def test_rows_of_sixteen_million(backend, dtype):
    device, width = backend.device, 1 << 24
    for k in (1, 2048, MAX_K):
        # The picks are planted, over a background of ties, and the last position is one of them.
        planted = torch.arange(width - 1, 0, -2039, device=device)[:k].flip(0)
        scores = torch.zeros(1, width + 9, dtype=dtype, device=device)
        scores[0, planted] = 1
        scores[0, width:] = 2
        assert_same(kvsieve.topk(scores[:, :width], k), planted[None].int(), f"k={k}")
        assert_same(kvsieve.topk(scores, k, ints(device, [width + 9])), planted[None].int(), f"k={k}, clamped")
    if backend.is_gpu:
        check_hard_rows(backend, width, 2048, dtype, FEW_NAMES[:4], batches=[1, 4])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[::2], ids=["float32", "bfloat16"])
def test_a_matrix_past_2_to_the_31_elements(backend, dtype):
    device, stride = backend.device, 2**30 + 3
    memory = backend.uninitialised(2 * stride + 300_000, dtype)
    for width in (100, 4096, 50_000, 300_000):
        scores = memory.as_strided((3, width), (stride, 1)).copy_(mixed_rows(device, 3, width, dtype))
        expected = reference.topk(scores.contiguous(), 64)
        assert_same(kvsieve.topk(scores, 64), expected, f"width {width}")
        lengths = ints(device, [width] * 3)
        blocks = reference.minimax_decode_topk(scores.contiguous()[None], lengths, 1, 64)[0]
        assert_same(kvsieve.minimax_decode_topk(scores[None], lengths, 1, 64)[0], blocks, "far requests")
        assert_same(kvsieve.minimax_decode_topk(scores[:, None], lengths[:1], 1, 64)[:, 0], blocks, "far heads")
    # The second row's start and its stride together pass 2^31.
    wide = memory.as_strided((2, stride + 300_000), (stride, 1))
    assert_same(kvsieve.topk(wide, 64, lengths[:2], starts=ints(device, [stride] * 2)), expected[1:], "far starts")
    del memory, scores, wide
    if backend.is_gpu:
        torch.cuda.empty_cache()
