"""Attention stays accurate behind one strong key, and at logits of any finite size."""

import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.attention_checks import assert_close, assert_identical, check, run
from support.attention_inputs import EVERY_DTYPE, make_batch
from support.inputs import seeded


def both_calls(q, keys, scale, cache=None, **keywords):
    """Dense and sparse attention of one row over all `keys`, or sparse attention over a packed `cache` of them."""
    slots = torch.arange(len(keys), device=q.device)[None]
    queries, halves = q.split([512, 64], dim=2), keys[None].split([512, 64], dim=2)
    calls = [("sparse_mla_attention", (*queries, *((cache, None) if cache is not None else halves), slots, scale), {})]
    if cache is None:
        calls.append(
            ("mla_attention", (*queries, *halves, None, None, slots[:, :1], scale), {"kv_lens": slots[0, -1:] + 1})
        )
    for name, arguments, more in calls:
        yield name, getattr(kvsieve, name)(*arguments, **more, **keywords), getattr(reference, name)(*arguments, **more)


@EVERY_DTYPE
@pytest.mark.parametrize("heads", [16, 32, 64])
@pytest.mark.parametrize(
    ("leader", "tail", "spread"), [(0.0, 0.0, 1.6), (0.0, 1.0, 0.0), (1.0, 1.0, 0.0), (1.0, 1.0, 1.0)]
)
def test_a_long_tail_behind_a_key_that_leads_by_18(backend, dtype, heads, leader, tail, spread):
    """`leader` is the size of its values, `tail` the mean of the others', and `spread` that of their logits."""
    count = 131072 if backend.is_gpu else 4096
    keys = torch.randn(count, 576, device=backend.device, generator=seeded(backend.device))
    keys[1:, :512] += tail
    keys[0, :512] *= leader
    keys[:, 512] *= spread
    keys[0, 512] = 18
    q = torch.zeros(1, heads, 576, device=backend.device)
    q[:, :, 512] = 1
    for name, got, expected in both_calls(q.to(dtype), keys.to(dtype), 1.0, batch_invariant=True):
        assert_close(got, expected, name)


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["float16", "bfloat16", "v32"])
@pytest.mark.parametrize("heads", [16, 32, 64])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_huge_logits_give_the_one_hot_result(backend, format, heads, batch_invariant):
    """Head h scores key h * 7 + 1 highest. Its logits may be ordinary, huge, or hugely negative."""
    dtype, count = torch.float16 if format == "float16" else torch.bfloat16, 700
    generator = seeded(backend.device)
    keys = torch.randn(count, 576, device=backend.device, generator=generator)
    keys[:, 512:] = torch.rand(count, 64, device=backend.device, generator=generator) / 4 + 0.5
    own = torch.arange(heads, device=backend.device)
    winners, signs = own * 7 + 1, 1 - 2.0 * (own % 3 == 1)
    keys[winners, 512 + own] = torch.where(signs > 0, 1.0, 0.25)
    keys[winners, :512] *= 2.0 ** -(own % 4 * 4)[:, None] if format == "v32" else 1
    keys = keys.to(dtype)
    q = torch.zeros(1, heads, 576, device=backend.device)
    q[0, own, 512 + own] = signs * torch.where(own % 3 == 2, 2.0**-10, 1000.0)
    cache = None
    if format == "v32":
        cache = kvsieve.new_mla_cache(1, count, device=backend.device)
        kvsieve.store_mla_tokens(cache, keys[:, :512], keys[:, 512:], torch.arange(count, device=backend.device))
    for power in (17, 19, 24, 31, 60, 100):
        for name, got, expected in both_calls(
            q.to(dtype), keys, 1.1 * 2.0**power, cache, batch_invariant=batch_invariant
        ):
            is_one_hot = (own % 3 != 2) | (power >= 19)
            out, wanted = got[0][0, is_one_hot].double(), expected[0][0, is_one_hot]
            assert ((out - wanted).norm(dim=1) <= 6e-3 * wanted.norm(dim=1)).all(), (name, power)
            torch.testing.assert_close(got[1].double(), expected[1], rtol=1e-5, atol=1e-3)


@pytest.mark.sanitizer
@EVERY_DTYPE
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_sums_that_were_set_aside_follow_a_maximum_that_rises_late(backend, dtype, heads):
    lengths = (8192, 8193, 20000, 16385)
    batch = make_batch(backend.device, [(1, length) for length in lengths], heads=heads, dtype=dtype)
    for request, length in enumerate(lengths):
        for step, position in enumerate((8191, 8192, 9000, 16384, length - 1)):
            batch.key(request, min(position, length - 1))[1].mul_(2 + step)
    check(batch, batch_invariant=True)
    keys = torch.cat([batch.ckv, batch.kpe], dim=2).flatten(0, 1).nan_to_num()[-20000:]
    q = torch.cat([batch.q_nope, batch.q_pe], dim=2)[:1]
    caches = [None]
    if dtype == torch.bfloat16:
        caches.append(kvsieve.new_mla_cache(1, len(keys), device=backend.device))
        kvsieve.store_mla_tokens(caches[1], keys[:, :512], keys[:, 512:], torch.arange(len(keys), device=q.device))
    for cache in caches:
        for name, got, expected in both_calls(q, keys, batch.sm_scale, cache, batch_invariant=True):
            assert_close(got, expected, name)


def test_a_row_keeps_its_bits_where_its_neighbours_cross_a_span(backend):
    batch = make_batch(backend.device, [(4, 8194)], dtype=torch.float16)
    together = run(batch, batch_invariant=True)
    alone = batch.rows(slice(0, 1), q_indptr=batch.ints([0, 1]), kv_lens=batch.ints([8191]))
    assert_identical(run(alone, batch_invariant=True), tuple(part[:1] for part in together))
    assert not math.isnan(together[0].sum())
