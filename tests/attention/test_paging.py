"""Contract points 5 and 7 for attention: only visible keys count, and bad values are clamped or unseen."""

import math

import pytest
import torch

from kvsieve import reference
from support.attention_checks import MARKER, assert_close, assert_empty, assert_identical, check, run
from support.attention_inputs import EITHER_FORM, EVERY_DTYPE, MIXED, make_batch

pytestmark = pytest.mark.simd

INT32_MAX = 2**31 - 1
BAD_INDICES = {torch.int32: [-1, -(2**31), INT32_MAX], torch.int64: [2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63)]}
EITHER_WIDTH = pytest.mark.parametrize("index_dtype", BAD_INDICES, ids=["int32", "int64"])


@EVERY_DTYPE
@pytest.mark.parametrize("page_size", [1, 64, 100])
def test_page_0_and_the_rest_of_a_last_page_may_hold_anything(backend, page_size, dtype):
    def batch_with(unseen):
        requests = [*MIXED, (1, 1201)]
        return make_batch(backend.device, requests, heads=8, dtype=dtype, page_size=page_size, unseen=unseen)

    expected = check(batch_with(0.0))
    for unseen in (math.nan, math.inf, -math.inf, 60_000.0):
        assert_identical(run(batch_with(unseen)), expected, f"unseen keys of {unseen}")


@EVERY_DTYPE
@pytest.mark.parametrize(("rows", "length", "heads"), [(70, 70, 1), (40, 140, 3), (4, 1539, 16), (3, 66, 48)])
def test_a_later_key_of_the_same_request_may_hold_anything(backend, rows, length, heads, dtype):
    batch = make_batch(backend.device, [(rows, length), (1, 30)], heads=heads, dtype=dtype)
    expected = check(batch)
    for row in {1, rows // 2, rows - 1}:  # the first that sees the key
        latent, rope = batch.key(0, length - rows + row)
        others = [*range(row), rows]
        for part in (latent, latent[300:301], rope[5:6]):
            saved = part.clone()
            for value in (math.nan, math.inf, -math.inf):
                part.fill_(value)
                out, lse = run(batch)
                what = f"{len(part)} values of {value} from row {row} on"
                assert_identical((out[others], lse[others]), (expected[0][others], expected[1][others]), what)
                if math.isnan(value):
                    assert out[row:rows].isnan().all() & lse[row:rows].isnan().all(), what
            part.copy_(saved)


@pytest.mark.parametrize("position", [0, 700, 1499])
def test_a_nan_key_spoils_only_the_rows_that_see_it(backend, position):
    batch = make_batch(backend.device, [(1, 100), (2, 1500), (5, 5)])
    batch.key(1, position)[0][17] = math.nan
    _, lse = check(batch)
    assert lse.isnan().all(dim=1).tolist() == [False, position < 1499, True] + [False] * 5


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("length", [40, 1500])
def test_a_query_that_is_not_finite_spoils_only_itself(backend, length, value):
    batch = make_batch(backend.device, [(6, length), (1, 50)], heads=12)
    expected = check(batch)
    batch.q_nope[0, 3, 100] = batch.q_pe[5, 11, 0] = batch.q_nope[6, 0] = value
    out, lse = run(batch)
    for query in [(0, 3), (5, 11), (6, 0)]:
        assert out[query].isnan().all() & ~lse[query].isfinite()
        out[query], lse[query] = expected[0][query], expected[1][query]
    assert_identical((out, lse), expected)


def test_requests_may_share_pages_and_repeat_them(backend):
    check(make_batch(backend.device, [(1, 900), (20, 300), (2, 900)], shared_keys=48))


def test_a_table_far_wider_than_any_row(backend, workspace):
    batch = make_batch(backend.device, MIXED, form="table")
    wide = torch.nn.functional.pad(batch.kv_indices, (0, 100_000), value=-1)
    check(batch.replace(kv_indices=wide), workspace=workspace)


@EITHER_WIDTH
@EITHER_FORM
@pytest.mark.parametrize("page_size", [1, 16, 100])
def test_the_keys_of_a_page_outside_the_cache_are_unseen(backend, page_size, form, index_dtype):
    requests = [(1, 1500), (12, 210), (2, 1500), (2, 400), (1, 1500)]
    batch = make_batch(backend.device, requests, heads=8, page_size=page_size, form=form)
    batch = batch.with_indices(lambda indices: indices.to(index_dtype))
    bad = [*BAD_INDICES[index_dtype], len(batch.ckv)]
    for i, value in enumerate(bad):
        batch.pages(0)[i :: 2 * len(bad)] = value
    batch.pages(1)[200 // page_size :: 2] = bad[0]  # among the keys that only some rows see
    batch.pages(2)[: 1400 // page_size] = bad[1]  # whole pieces at the start
    batch.pages(3)[:] = bad[2]
    batch.pages(4)[100 // page_size :] = bad[3]  # and at the end
    assert_empty(check(batch), [15, 16])


@EITHER_WIDTH
@EITHER_FORM
def test_a_length_is_clamped_to_its_pages(backend, form, index_dtype):
    lengths = [*BAD_INDICES[index_dtype], 321]
    batch = make_batch(backend.device, [(3, 320)] * len(lengths), form=form)
    if form == "table":
        batch = batch.replace(kv_indices=batch.kv_indices[:, :20])
    expected = check(batch.replace(kv_lens=batch.ints([min(max(length, 0), 320) for length in lengths])))
    assert_identical(run(batch.replace(kv_lens=batch.ints(lengths, index_dtype))), expected)


@EITHER_WIDTH
def test_a_line_outside_the_table_has_no_keys(backend, index_dtype):
    lines = [1, *BAD_INDICES[index_dtype], 2, 0]
    batch = make_batch(backend.device, [(2, 400)] * len(lines), form="table")
    got = check(batch.replace(kv_indices=batch.kv_indices[:2], table_rows=batch.ints(lines, index_dtype)))
    assert_empty(got, slice(2, -2))


@EITHER_WIDTH
def test_offsets_are_clamped_to_their_arrays(backend, index_dtype):
    batch = make_batch(backend.device, [(2, 320), (5, 64), (1, 640)])
    low, high = torch.iinfo(index_dtype).min, torch.iinfo(index_dtype).max
    expected = check(batch)
    for name in ("q_indptr", "kv_indptr"):
        offsets = batch.ints([low, *vars(batch)[name][1:-1].tolist(), high], index_dtype)
        assert_identical(run(batch.replace(**{name: offsets})), expected, name)
    falling = check(batch.replace(kv_indptr=batch.ints([30, 50, 10, 64], index_dtype), kv_lens=batch.ints([9999] * 3)))
    assert_empty(falling, slice(2, 7))


@pytest.mark.parametrize("q_indptr", [[9, 5, 2, 0, 0], [0, 9, 0, 9, 0], [4, -7, INT32_MAX, 3, 6]], ids=str)
def test_a_falling_q_indptr_writes_only_its_outputs_and_leaves_the_workspace_usable(backend, workspace, q_indptr):
    batch = make_batch(backend.device, [(2, 3000), (3, 40), (1, 3000), (3, 500)], heads=24)
    out = batch.q_nope.new_full((11, 24, 512), MARKER)
    lse = out.new_full((11, 24), MARKER, dtype=torch.float32)
    run(batch.replace(q_indptr=batch.ints(q_indptr)), out=out[1:-1], lse=lse[1:-1], workspace=workspace)
    assert (out[::10] == MARKER).all() & (lse[::10] == MARKER).all()
    assert_close(run(batch, workspace=workspace), batch.call(reference.mla_attention))
