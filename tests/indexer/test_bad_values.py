"""Contract point 7: bad values in tensors never fault, and KVSIEVE_CHECK=1 names the row."""

import pytest
import torch

import kvsieve
from support.checks import assert_same_picks, assert_unwritten, check_batch, expected_picks, poisoned_picks, run_topk
from support.inputs import PAGE_SIZES, make_batch

pytestmark = pytest.mark.simd

INT32_MAX, INT32_MIN = 2**31 - 1, -(2**31)
INDEX_DTYPES = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])


def past_the_end(end, dtype):
    """Values outside [0, end). The int64 ones would be inside if cut to 32 bits."""
    return [-1, end, INT32_MAX, INT32_MIN] if dtype == torch.int32 else [2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)]


@pytest.mark.sanitizer
@INDEX_DTYPES
def test_lengths_are_clamped(backend, dtype):
    batch = make_batch(backend.device, [512] * 4, heads=8).with_lengths(past_the_end(513, dtype), dtype)
    clamped = batch.with_lengths([0 if length < 0 else 512 for length in batch.seq_lens.tolist()])
    for k in (100, 512):
        assert_same_picks(check_batch(backend, batch, k), run_topk(clamped, k), batch)


@INDEX_DTYPES
@pytest.mark.parametrize("page_size", PAGE_SIZES)
@pytest.mark.parametrize("k", [50, 1000, 2048], ids=["long_rows", "few_keys_left", "short_rows"])
def test_keys_of_a_bad_page_id_are_unseen(backend, k, page_size, dtype):
    batch = make_batch(backend.device, [1300, 1300, 1300, 1299, 1300, 1, 1300], heads=8, page_size=page_size)
    table = batch.block_table.to(dtype)
    bad = past_the_end(len(batch.cache), dtype)
    table[0, 0], table[1, 1::2], table[2], table[3, 1298 // page_size] = bad
    table[4, 1:-1] = table[5, 0] = bad[1]
    picks = check_batch(backend, batch.replace(block_table=table), k)
    assert (picks.slots[:, 0] < 0).tolist() == [False, False, True, False, False, True, False]


@pytest.mark.sanitizer
@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_bad_page_ids_scattered_through_short_and_long_rows(backend, page_size):
    batch = make_batch(backend.device, [20_000, 2048, 2000, 5000], heads=8, page_size=page_size)
    table = batch.block_table
    for index, bad in enumerate(past_the_end(len(batch.cache), torch.int32)):
        table.masked_fill_(table % 11 == index, bad)
    check_batch(backend, batch, 2048)


@pytest.mark.sanitizer
@INDEX_DTYPES
def test_a_table_rows_entry_outside_the_table_sees_nothing(backend, dtype):
    batch = make_batch(backend.device, [900, 20, 900, 20, 900], heads=8)
    picks = check_batch(backend, batch.replace(table_rows=batch.ints([*past_the_end(5, dtype), 4], dtype)), 100)
    assert (picks.slots >= 0).sum(dim=1).tolist() == [0, 0, 0, 0, 100]


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "q_indptr", [[0, 5, 2, 6], [6, 4, 2, 0], [-9, 2, 4, 99], [INT32_MIN, INT32_MAX, INT32_MIN, INT32_MAX]], ids=str
)
def test_a_bad_q_indptr_gives_each_row_some_requests_keys_or_none(backend, q_indptr):
    batch = make_batch(backend.device, [900, 20] * 3, heads=8, rows_per_request=[2, 2, 2])
    got = run_topk(batch.replace(q_indptr=batch.ints(q_indptr)), 100).slots
    allowed = (got == -1).all(dim=1)
    for line in range(3):
        on_one_line = batch.replace(q_indptr=None, table_rows=batch.ints([line] * 6))
        allowed |= (got == expected_picks(on_one_line, 100).slots).all(dim=1)
    assert allowed.tolist() == [True] * 6


def with_entry(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


# Each spoils row 2 and no other.
SPOILERS = {
    "negative_length": lambda batch: batch.replace(seq_lens=with_entry(batch.seq_lens, 2, -1)),
    "length_past_the_table": lambda batch: batch.replace(seq_lens=with_entry(batch.seq_lens, 2, batch.table_keys + 1)),
    "negative_page": lambda batch: batch.replace(block_table=with_entry(batch.block_table, (2, 0), -1)),
    "page_past_the_cache": lambda batch: batch.replace(
        block_table=with_entry(batch.block_table, (2, 4), len(batch.cache))
    ),
    "line_past_the_table": lambda batch: batch.replace(table_rows=batch.ints([0, 1, 4, 3])),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_check_mode_names_the_row_and_writes_nothing(backend, monkeypatch, spoiler):
    batch = SPOILERS[spoiler](make_batch(backend.device, [300, 10, 257, 320], heads=8))
    picks = poisoned_picks(batch, 100)
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    with pytest.raises(ValueError, match=r"index_topk: .*\brow 2\b"):
        batch.call(kvsieve.index_topk, 100, **picks.as_outputs())
    with pytest.raises(ValueError, match=r"index_scores: .*\brow 2\b"):
        batch.call(kvsieve.index_scores)
    for name, output in picks.as_outputs().items():
        assert_unwritten(output, name)


@pytest.mark.parametrize(("q_indptr", "entry"), [([0, 5, 2, 6], 2), ([0, 2, 4, 7], 3), ([-1, 2, 4, 6], 0)], ids=str)
def test_check_mode_refuses_a_q_indptr_that_falls_or_leaves_the_rows(backend, monkeypatch, q_indptr, entry):
    batch = make_batch(backend.device, [100] * 6, heads=8, rows_per_request=[2, 2, 2])
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    with pytest.raises(ValueError, match=rf"q_indptr\[{entry}\]"):
        batch.replace(q_indptr=batch.ints(q_indptr)).call(kvsieve.index_topk, 10)


def test_check_mode_accepts_anything_in_places_that_no_row_reads(backend, monkeypatch):
    batch = make_batch(backend.device, [300, 0, 64, 5], heads=8, rows_per_request=[1, 1, 0, 1], table_width=9)
    batch.block_table.masked_fill_(batch.block_table == 0, -1)
    batch.seq_lens[3] = -5
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    check_batch(backend, batch, 100)
