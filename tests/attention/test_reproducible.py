"""Contract point 4 for attention: results repeat, and with batch_invariant they do not depend on the batch."""

import pytest
import torch

from support.attention_checks import assert_identical, check, check_thread_counts, run
from support.attention_inputs import EITHER_MASK, EVERY_DTYPE, MIXED, make_batch, one_row_each

pytestmark = pytest.mark.simd


def test_results_repeat_bit_for_bit(backend):
    scale = 20 if backend.is_gpu else 1
    for requests in ([(1, 2000 * scale)], [*MIXED, (2, 900 * scale)], [(1, 40 * i) for i in range(8 * scale)]):
        batch = make_batch(backend.device, requests, shared_keys=4096)
        expected = check(batch)
        for turn in range(10 if backend.is_gpu else 2):
            assert_identical(run(batch, workspace=backend.workspace if turn % 2 else None), expected, f"turn {turn}")


@pytest.mark.slow
def test_cpu_results_depend_on_neither_the_threads_nor_the_floating_point_mode():
    batch = make_batch("cpu", [(1, 30_000), (3, 2000), *MIXED], shared_keys=4096).replace(sm_scale=1.0)
    check_thread_counts(batch, (1, 2, 3, 7))


@EVERY_DTYPE
@EITHER_MASK
@pytest.mark.parametrize("heads", [3, 16])
def test_a_batch_invariant_row_is_the_same_alone_in_a_batch_and_as_decode(backend, heads, causal, dtype):
    long = 9000 if backend.is_gpu else 800
    requests = [(1, long), (25, 70), (4, 386), (0, 9), (6, 4), (3, long)]
    batch = make_batch(backend.device, requests, heads=heads, dtype=dtype, causal=causal, form="table")
    out, lse = check(batch, batch_invariant=True)
    decode = one_row_each(batch)
    assert_identical(run(decode, batch_invariant=True), (out, lse), "as decode")

    for request, (count, _) in enumerate(requests):
        rows, line = slice(*batch.q_indptr[request : request + 2].tolist()), slice(request, request + 1)
        alone = batch.rows(rows, q_indptr=batch.ints([0, count]), kv_indices=batch.kv_indices[line])
        got = run(alone.replace(kv_lens=batch.kv_lens[line]), batch_invariant=True)
        assert_identical(got, (out[rows], lse[rows]), f"request {request} alone")

    rows = torch.arange(len(out), device=backend.device).flip(0).repeat(10 if backend.is_gpu else 1)
    crowd = decode.rows(rows, kv_lens=decode.kv_lens[rows], table_rows=decode.table_rows[rows])
    assert_identical(run(crowd, batch_invariant=True), (out[rows], lse[rows]), "in another batch")


def test_a_batch_invariant_prompt_is_the_same_in_any_chunks(backend):
    length = 1500 if backend.is_gpu else 420
    whole = make_batch(backend.device, [(length, length)], heads=3, form="table")
    ends = whole.ints([1, 38, 65, 200, 383, length - 1, length])
    chunks = whole.replace(q_indptr=torch.nn.functional.pad(ends, (1, 0)), kv_lens=ends, table_rows=0 * ends)
    assert_identical(run(chunks, batch_invariant=True), check(whole, batch_invariant=True))
