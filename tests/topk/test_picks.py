"""Contract points 1 to 5 and 7 for `topk`: what it picks, and what it turns the picks into."""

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
    FEW_NAMES,
    check_topk,
    hard_rows,
    ints,
    mixed_rows,
    random_ints,
    random_table,
)
from support.inputs import MAX_K

pytestmark = pytest.mark.simd("scalar")  # every other level has the same scan

INF, NAN = math.inf, math.nan
INT32_MAX, INT32_MIN = 2**31 - 1, -(2**31)
# The int64 ones would be small if cut to 32 bits.
BAD_VALUES = {
    torch.int32: [-1, -2, INT32_MAX, INT32_MIN],
    torch.int64: [2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)],
}


@pytest.mark.parametrize("module", [kvsieve, reference], ids=["kvsieve", "reference"])
@EVERY_DTYPE
def test_worked_examples(backend, module, dtype):
    def picks(row, k, **keywords):
        tensors = {name: ints(backend.device, [value]) for name, value in keywords.items() if name not in plain}
        options = {name: value for name, value in keywords.items() if name in plain}
        return module.topk(torch.tensor([row], dtype=dtype, device=backend.device), k, **tensors, **options)[0].tolist()

    plain = ("fill", "page_size")
    row = [1.0, 9.0, 3.0, 7.0, 3.0, 8.0]
    assert picks(row, 4) == [1, 2, 3, 5]
    assert picks(row, 2, lengths=3) == [1, 2]
    assert picks(row, 4, lengths=2) == [0, 1, -1, -1]
    assert picks(row, 2, starts=2) == [1, 3]
    assert picks(row, 3, starts=2, lengths=2, offsets=100) == [100, 101, -1]
    assert picks(row, 3, block_table=[7, 2], page_size=3) == [22, 6, 8]
    assert picks(row, 2, block_table=[0, 7, 2], page_size=3, starts=2, table_starts=1) == [22, 6]
    assert picks(row, 2, block_table=[-1, 2], page_size=3) == [6, 8]
    assert picks(row, 2, block_table=[7], page_size=3) == [22, 23]
    assert picks([-0.0, 0.0, -0.0, -1.0], 2) == [0, 1]
    assert picks([NAN, -INF, 1.0, NAN, INF], 3) == [2, 4, -1]
    assert picks([NAN, -INF, 1.0, NAN, INF], 3, fill=True) == [0, 2, 4]
    assert picks([-INF, NAN, 1.0, NAN, INF], 4, fill=True) == [0, 1, 2, 4]
    assert picks([NAN, -INF, 1.0], 3) == [2, -1, -1]
    assert picks([NAN, -INF, 1.0], 3, fill=True) == [0, 1, 2]
    assert picks([NAN, NAN, NAN, 1.0], 2, fill=True, block_table=[-1, 5, 6, 7]) == [5, 7]


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("width", "k"), [(64, 63), (64, 64), (64, 65), (4096, 512), (8192, 512), (32768, 2048), (300_000, 64)]
)
def test_masked_scores_are_never_picked_however_short_the_row(backend, width, k):
    lengths = ints(backend.device, [64, 1, 3, min(k, width), 0])
    scores = torch.full((5, width), -INF, device=backend.device)
    scores[:, 2::6], scores[:, 1::6] = 1.0, NAN
    table = torch.arange(width, device=backend.device).expand(5, -1)
    for paging in ({}, {"block_table": table}):
        picks = kvsieve.topk(scores, k, lengths, **paging).tolist()
        for row, length in zip(picks, lengths.tolist(), strict=True):
            unmasked = list(range(2, length, 6))
            assert row == unmasked + [-1] * (k - len(unmasked))


def test_picks_are_those_of_torch_topk(backend):
    scores = torch.randperm(3 * 40_000, generator=torch.Generator().manual_seed(0)).view(3, -1).float()
    expected = scores.topk(512).indices.sort().values.int()
    assert_same(kvsieve.topk(scores.to(backend.device), 512).cpu(), expected, "topk")


@EVERY_PATH
def test_equal_scores_go_to_the_lower_position(backend, rows, width):
    for dtype in DTYPES:
        scores = torch.zeros(rows, width, dtype=dtype, device=backend.device)
        scores[:, ::2] = -0.0
        assert kvsieve.topk(scores, 3).tolist() == [[0, 1, 2]] * rows


def few_rows(backend, width, k, dtype):
    return hard_rows(backend.device, width, k, dtype, FEW_NAMES)


def path_k(width):
    return 16 if width < 1000 else 300


@pytest.mark.sanitizer
@EVERY_PATH
def test_every_option_on_every_path(backend, rows, width):
    device, k = backend.device, path_k(width)
    lengths = ints(device, [width, width - 1, width - 2, k, 0, width // 2, k + 1])
    starts = ints(device, [0, 1, 2, 3, width, 5, width - k - 1])
    table = random_table(device, 7, width, 16)
    holed = table.masked_fill(table % 3 == 0, -1)
    options = [{"offsets": starts, "starts": starts}, {"block_table": table, "page_size": 16, "fill": True}]
    options.append({"block_table": random_table(device, 7, width, 12), "page_size": 12})
    for dtype in DTYPES:
        scores = few_rows(backend, width, k, dtype)
        for keywords in [*options, {"block_table": holed, "page_size": 16}]:
            check_topk(backend, scores, k, lengths, batches=[rows], **keywords)


@pytest.mark.slow
@EVERY_PATH
def test_pages_of_any_size(backend, rows, width):
    device, k = backend.device, path_k(width)
    for i, page_size in enumerate([1, 3, 7, 48, 64, 1000, 4096, width + 5, 1 << 30]):
        lengths = ints(device, [width, page_size - 1, page_size, page_size + 1, width - 3]).clamp(max=width)
        table = random_table(device, 5, width, page_size)
        past_the_end = torch.arange(table.shape[1], device=device) * page_size >= lengths[:, None]
        table = table.masked_fill(past_the_end, (-1, INT32_MAX)[i % 2]).to((torch.int32, torch.int64)[i // 2 % 2])
        scores = mixed_rows(device, 5, width, DTYPES[i % 3], seed=i)
        check_topk(backend, scores, k, lengths, batches=[rows], block_table=table, page_size=page_size, what=page_size)


@EVERY_PATH
def test_table_rows_and_table_starts(backend, rows, width):
    device, k = backend.device, path_k(width)
    for page_size, index_dtype in [(1, torch.int32), (12, torch.int64)]:
        # Every third column of every second line, so that neither stride is the plain one.
        table = random_table(device, 6, 3 * (width + 9 * page_size), page_size).to(index_dtype)[::2, ::3]
        indices = ints(device, [[width - 9, 9, 2, 9], [width, 0, 0, 0], [k, 7, 2, 1], [k + 1, 2, 1, 3], [50, 3, 1, 0]])
        keywords = dict(
            zip(["lengths", "starts", "table_rows", "table_starts"], indices.to(index_dtype).T, strict=True)
        )
        scores = mixed_rows(device, 5, width)
        check_topk(backend, scores, k, batches=[rows], block_table=table, page_size=page_size, **keywords)


@EVERY_PATH
def test_offsets_add_modulo_2_to_the_32(backend, rows, width):
    device, k = backend.device, path_k(width)
    # With a negative offset a result may be negative, or -1, and is a pick all the same.
    offsets = ints(device, [-1, -width, INT32_MAX - 5, 2**32 + 7, -3], torch.int64)
    lengths = ints(device, [5, width, width, width, k])
    check_topk(backend, mixed_rows(device, 5, width), k, lengths, batches=[rows], offsets=offsets)


@pytest.mark.slow
@EVERY_PATH
@EVERY_DTYPE
def test_fill_gives_a_long_row_k_picks(backend, rows, width, dtype):
    names = ("none_pickable", "few_pickable", "k_pickable", "k_plus_1_pickable", "few_pickable_in_2_runs", "normal")
    for k in (1, path_k(width), min(width - 1, MAX_K if rows < 10 else 2051)):
        scores = hard_rows(backend.device, width, k, dtype, (*names, "none_pickable", "none_pickable"))
        scores[-2, : k - 1] = scores[-1, width - k + 1 :] = -1.0
        assert (check_topk(backend, scores, k, batches=[rows], fill=True) >= 0).all()


@pytest.mark.slow
@EVERY_PATH
@pytest.mark.parametrize("fill", [False, True], ids=["plain", "fill"])
def test_positions_on_a_bad_page_id_are_unseen(backend, rows, width, fill):
    device, k = backend.device, path_k(width)
    for dtype, page_size, index_dtype in zip(DTYPES, (1, 7, 16), (torch.int32, torch.int64, torch.int32), strict=True):
        names = ("normal", "falling", "all_equal", "few_pickable", "rising", "normal", "few_values", "none_pickable")
        scores = hard_rows(device, width, k, dtype, (*names, "normal", "normal"))
        table = random_table(device, 10, width, page_size).to(index_dtype)
        bad, pages = BAD_VALUES[index_dtype], table.shape[1]
        table[0, int(scores[0].argmax()) // page_size] = bad[0]  # the best score alone
        table[1, : pages // 2] = table[2, ::2] = table[3, 1::3] = bad[1]
        table[4, 1:] = table[5] = bad[3]  # fewer than k are seen, and none
        table[6, ::5] = table[7, : pages // 2] = table[8, ::2] = table[9, 0] = bad[2] if page_size > 1 else -1
        lengths = ints(device, [width] * 8 + [k, k + 1])
        check_topk(backend, scores, k, lengths, batches=[rows], block_table=table, page_size=page_size, fill=fill)


def test_a_page_whose_slots_pass_int32_is_seen_up_to_there(backend):
    table = ints(backend.device, [[INT32_MAX // 10, INT32_MAX // 10 + 1]])
    for k in (9, 20):
        picks = kvsieve.topk(torch.zeros(1, 20, device=backend.device), k, block_table=table, page_size=10)
        assert picks[0].tolist() == [*range(INT32_MAX - 7, INT32_MAX + 1), *[-1] * (k - 8)]


@pytest.mark.sanitizer
@EVERY_PATH
def test_bad_lengths_starts_and_lines_are_clamped_or_empty(backend, rows, width):
    device, k = backend.device, path_k(width)
    scores = mixed_rows(device, 5, width)
    table = {"block_table": random_table(device, 5, width - 20, 5), "page_size": 5}
    for index_dtype, values in BAD_VALUES.items():
        bad = ints(device, [*values, width + 1], index_dtype)
        for keywords in [
            {"lengths": bad},
            {"starts": bad},
            {"table_starts": bad, **table},
            {"table_rows": bad, **table},
        ]:
            check_topk(backend, scores, k, batches=[rows], **keywords)
    too_long = ints(device, [width] * 5)
    check_topk(backend, scores, k, too_long, batches=[rows], starts=ints(device, [1, 2, 30, width - 1, 0]), **table)


@pytest.mark.sanitizer
def test_empty_batches_rows_and_tables(backend):
    device = backend.device
    assert kvsieve.topk(torch.empty(0, 300_000, device=device), 4).shape == (0, 4)
    assert kvsieve.topk(torch.empty(2, 0, device=device), 2).tolist() == [[-1, -1]] * 2
    scores, lines = torch.ones(2, 9, device=device), ints(device, [0, 0])
    for shape in [(2, 0), (0, 9)]:
        table = torch.empty(shape, dtype=torch.int32, device=device)
        assert kvsieve.topk(scores, 2, block_table=table, table_rows=lines).tolist() == [[-1, -1]] * 2


@EVERY_PATH
def test_rows_may_share_or_overlap_their_scores(backend, rows, width):
    memory = mixed_rows(backend.device, 1, width + 5)[0]
    shared = kvsieve.topk(memory[:width].expand(rows, width), 7)
    assert_same(shared, reference.topk(memory[None, :width], 7).expand(rows, 7), "a stride of 0")
    windows = memory.as_strided((5, width), (1, 1))
    assert_same(kvsieve.topk(windows, 7), reference.topk(windows, 7), "a stride of 1")


def test_ordinary_spellings(backend):
    scores, lengths = mixed_rows(backend.device, 4, 900), random_ints(backend.device, 0, 900, 4)
    expected = reference.topk(scores, 50, lengths)
    for spelled in (lengths.long(), lengths[:, None], lengths.repeat_interleave(2)[::2]):
        assert_same(kvsieve.topk(scores, 50, spelled), expected, "lengths")
    for hint in (0, 10, 1 << 30):
        assert_same(kvsieve.topk(scores, 50, lengths, max_seq_len=hint), expected, "max_seq_len")
    assert_same(kvsieve.topk(scores.clone().requires_grad_(), 50, lengths), expected, "requires_grad")
    with torch.inference_mode():
        assert_same(kvsieve.topk(scores.clone(), 50, lengths), expected, "inference mode")
    halves = expected.new_empty(4, 100)
    kvsieve.topk(scores, 50, lengths, out=halves[:, :50], out_positions=halves[:, 50:])
    assert_same(halves, expected.repeat(1, 2), "two halves of one buffer")
