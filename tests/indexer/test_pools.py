"""`index_topk_pooled` returns the tokens of the best pools and of the open one."""

import math
import random

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import assert_same, assert_unwritten, expected_picks, poisoned
from support.inputs import MAX_K, causal, log_uniform, make_batch, make_prefill, seeded, seeds


def pooled_batch(device, size, *requests, **keywords):
    """From the tokens of each request's rows. The batch's own lengths count pools."""
    batch = make_prefill(device, *([tokens // size for tokens in rows] for rows in requests), **{"heads": 4} | keywords)
    return batch, batch.ints([tokens for rows in requests for tokens in rows])


def run(batch, token_lens, k, size, function=kvsieve.index_topk_pooled, **keywords):
    """The output's rows have a gap between them."""
    memory = poisoned(batch.device, len(batch.q), (k + 1) * size, dtype=torch.int32)
    batch.replace(seq_lens=token_lens).call(function, k, size, out=memory[:, :-1], **keywords)
    assert_unwritten(memory[:, -1], "the gap after out")
    return memory[:, :-1]


def expected_tokens(batch, token_lens, k, size):
    rows = []
    for pools, length in zip(expected_picks(batch, k).positions.tolist(), token_lens.tolist(), strict=True):
        tokens = [pool * size + i for pool in pools if pool >= 0 for i in range(size)]
        tokens += range(length - length % size, length)
        rows.append(tokens + [-1] * ((k + 1) * size - 1 - len(tokens)))
    return batch.ints(rows)


def check(backend, batch, token_lens, k, size, **keywords):
    __tracebackhide__ = True
    expected = expected_tokens(batch, token_lens, k, size)
    for workspace in (None, backend.workspace):
        assert_same(run(batch, token_lens, k, size, workspace=workspace, **keywords), expected, "tokens", batch)
    return expected


@pytest.mark.parametrize(
    "function", [kvsieve.index_topk_pooled, reference.index_topk_pooled], ids=["call", "reference"]
)
def test_a_small_example(backend, function):
    batch = make_batch(backend.device, scores=[torch.tensor([1.0, 5.0, 2.0, 5.0, 5.0], device=backend.device)])
    lengths = batch.ints([17])
    assert run(batch, lengths, 2, 3, function).tolist() == [[3, 4, 5, 9, 10, 11, 15, 16]]
    table = {"token_table": batch.ints([[7, -1, 2, 0, 9]]), "token_page_size": 4}
    assert run(batch, lengths, 2, 3, function, **table).tolist() == [[31, -1, -1, 9, 10, 11, 3, 36]]


@pytest.mark.sanitizer
@pytest.mark.parametrize("form", ["decode", "prefill"])
@pytest.mark.parametrize(("k", "size"), [(512, 4), (1, 2), (7, 3), (600, 64)])
def test_rows_around_a_pool_and_around_k(backend, form, k, size):
    requests = [[0], [1], [size - 1], [size], causal(12, k * size + 6), causal(9, 1500 * size + 1)]
    batch, lengths = pooled_batch(backend.device, size, *requests)
    check(backend, batch.in_form(form), lengths, k, size)


def test_the_largest_k(backend):
    batch, lengths = pooled_batch(backend.device, 2, [2 * MAX_K + 1], [20_001])
    check(backend, batch, lengths, MAX_K, 2)


def test_the_open_pool_follows_fewer_than_k_picks(backend):
    scores = torch.full((300,), math.nan, device=backend.device)
    scores[[5, 200]] = 1.0
    batch = make_batch(backend.device, scores=[scores])
    assert run(batch, batch.ints([601]), 4, 2).tolist() == [[10, 11, 400, 401, 600, -1, -1, -1, -1]]


def test_lengths_are_clamped_to_both_tables_and_padded_rows_are_empty(backend):
    batch = make_batch(backend.device, [64] * 4, heads=4, rows_per_request=[1, 1, 1])
    batch = batch.replace(table_rows=batch.ints([0, 1, 3]))
    lengths = batch.ints([2**40, -3, 50, 50], torch.int64)
    for function in (kvsieve.index_topk_pooled, reference.index_topk_pooled):
        assert run(batch, lengths, 64, 4, function).tolist() == [list(range(259)), *[[-1] * 259] * 3]
        slots = run(batch, lengths, 64, 4, function, token_table=batch.ints([[1], [0], [0]]), token_page_size=10)
        assert slots.tolist() == [[*range(10, 20), *[-1] * 249], *[[-1] * 259] * 3]


@pytest.mark.parametrize("seed", seeds(8, 16))
def test_drawn_batches(backend, seed):
    rng = random.Random(seed)
    k, size, page_size = log_uniform(rng, 1000), rng.choice([2, 4, 4, 5]), rng.choice([1, 64, 784])
    requests = [causal(rng.choice([1, 3, 30]), 8 + log_uniform(rng, 12_000)) for _ in range(rng.randint(1, 4))]
    format = rng.choice(["fp8", "fp4", "preshuffled"])
    batch, lengths = pooled_batch(backend.device, size, *requests, format=format, heads=rng.choice([4, 32]), seed=seed)
    tokens = check(backend, batch, lengths, k, size, max_seq_len=rng.choice([None, 10, 10**6])).long()

    shape = (len(requests), 12_008 // page_size + 1)
    table = torch.randint(10**6, shape, device=backend.device, generator=seeded(backend.device, seed))
    slots = table[batch.lines()[:, None], tokens.clamp(min=0) // page_size] * page_size + tokens % page_size
    got = run(batch, lengths, k, size, token_table=table, token_page_size=page_size)
    assert_same(got, slots.masked_fill(tokens < 0, -1).int(), "slots", batch)


@pytest.mark.gpu
def test_a_prefill_of_long_rows_and_shared_prefixes(backend):
    batch, lengths = pooled_batch(backend.device, 4, causal(600, 40_000))
    expected = check(backend, batch, lengths, 64, 4)
    decode = batch.in_form("decode")
    groups = kvsieve.find_prefix_groups(decode.seq_lens, decode.block_table, table_rows=decode.table_rows)
    assert_same(run(decode, lengths, 64, 4, prefix_groups=groups), expected, "tokens", decode)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pool_size": 1}, "pool_size is 1, expected 2 to 64"),
        ({"pool_size": 65}, "pool_size is 65, expected 2 to 64"),
        ({"pool_size": 3}, r"out has shape \[2, 43\], expected \[2, 32\]"),
        ({"token_page_size": 0}, "token_page_size is 0, expected 1 to 65536"),
        ({"token_table": [[1]]}, r"token_table has shape \[1, 1\], expected \[2, pages\]"),
        ({"token_table": [[1, 2], [-1, 0]]}, r"row 1: token_table\[1, 0\] is -1, expected 0 to"),
        ({"token_table": [[1], [1]]}, r"row 0: token_lens\[0\] is 100, expected 0 to 64"),
    ],
)
def test_what_is_refused(backend, monkeypatch, keywords, message):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    batch, lengths = pooled_batch(backend.device, 4, [100], [3])
    keywords = {name: batch.ints(value) if isinstance(value, list) else value for name, value in keywords.items()}
    out = poisoned(backend.device, 2, 43, dtype=torch.int32)
    with pytest.raises(ValueError, match=f"^index_topk_pooled: {message}"):
        batch.replace(seq_lens=lengths).call(kvsieve.index_topk_pooled, 10, **{"pool_size": 4, "out": out} | keywords)
    assert_unwritten(out, "out")
