"""What sparse_mla_attention computes: its formula, its lists of slots, and its options."""

import itertools
import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.attention_checks import (
    assert_close,
    assert_empty,
    assert_identical,
    check,
    check_with_max_logits,
    exact,
    run,
)
from support.attention_inputs import EVERY_DTYPE, LATENT, make_batch
from support.sparse_inputs import (
    EVERY_FORMAT,
    EVERY_LAYOUT,
    EXACT_FORMATS,
    FEW_OR_MANY_HEADS,
    FORMATS,
    OPTIONS,
    SparseBatch,
    make_sparse_batch,
    normal,
    split,
)

pytestmark = pytest.mark.simd


def test_the_reference_follows_the_formula():
    batch = make_sparse_batch("cpu", 3, 9, heads=2, options=OPTIONS, extra_k=4)
    largest = torch.empty(3, 2, dtype=torch.float64)
    out, lse = exact(batch, natural_lse=True, max_logits=largest)
    lists = [
        (batch.ckv, batch.kpe, batch.slots, batch.slot_counts),
        (batch.extra_ckv, batch.extra_kpe, batch.extra_slots, batch.extra_slot_counts),
    ]
    for row, head in itertools.product(range(3), range(2)):
        keys = [
            torch.cat([ckv, kpe], dim=2).flatten(0, 1)[slot].double()
            for ckv, kpe, slots, counts in lists
            for slot in slots[row, : counts[row]].tolist()
            if slot != -1
        ]
        query = torch.cat([batch.q_nope[row, head], batch.q_pe[row, head]]).double()
        weights = [math.exp(batch.sm_scale * float(query @ key)) for key in keys]
        values = sum(weight * key[:LATENT] for weight, key in zip(weights, keys, strict=True))
        torch.testing.assert_close(out[row, head], values / (sum(weights) + math.exp(batch.sink[head])))
        assert float(lse[row, head]) == pytest.approx(math.log(sum(weights)))
        assert float(largest[row, head]) == pytest.approx(math.log(max(weights)))


@EVERY_FORMAT
def test_results_are_those_of_the_reference(backend, format):
    check(make_sparse_batch(backend.device, 3, 420, format=format))
    batch = make_sparse_batch(backend.device, 3, 90, format=format, heads=19, options=OPTIONS)
    check_with_max_logits(batch, natural_lse=True)


def test_outputs_are_allocated_when_they_are_left_out(backend):
    batch = make_sparse_batch(backend.device, 3, 50, format="v4", heads=5)
    out, lse = batch.call(kvsieve.sparse_mla_attention)
    assert out.is_contiguous() and lse.is_contiguous()
    assert_identical((out, lse), check(batch))


@EVERY_DTYPE
def test_all_slots_of_a_row_give_what_dense_attention_gives(backend, dtype):
    requests = [(5, 7), (1, 450), (3, 1), (1, 64)]  # with 5 rows and 7 keys, the first row sees 3
    dense = make_batch(backend.device, requests, heads=8, dtype=dtype, form="table")
    positions = torch.arange(450, device=backend.device)
    lines = []
    for request, (rows, length) in enumerate(requests):
        slots = dense.pages(request)[positions // 16].long() * 16 + positions % 16
        lines += [slots.masked_fill(positions >= visible, -1) for visible in range(length - rows + 1, length + 1)]
    format = "bf16" if dtype == torch.bfloat16 else "f16"
    got = run(SparseBatch(format, dense.q_nope, dense.q_pe, dense.ckv, dense.kpe, torch.stack(lines)))
    assert_close(got, dense.call(reference.mla_attention))
    if not backend.is_gpu:
        assert_identical(got, run(dense))


@EVERY_LAYOUT
@FEW_OR_MANY_HEADS
def test_a_row_without_keys_gets_zeros_whatever_the_sink(backend, format, heads):
    batch = make_sparse_batch(backend.device, 5, 130, format=format, heads=heads, options=OPTIONS)
    batch.sink[:3] = torch.tensor([math.inf, -math.inf, -300.0])
    batch.slots[1:3], batch.extra_slots[1::2] = -1, -1
    batch.slot_counts[3:], batch.extra_slot_counts[2::2] = 0, 0
    assert_empty(check_with_max_logits(batch), slice(1, None))


@EVERY_LAYOUT
def test_a_batch_a_list_or_a_cache_may_be_empty(backend, format):
    batch = make_sparse_batch(backend.device, 2, 20, format=format, heads=3, options=("sink", "extra"))
    assert [list(result.shape) for result in run(batch.rows(slice(0)))] == [[0, 3, LATENT], [0, 3]]
    no_pages = batch.converted(("ckv", "kpe"), lambda cache: cache.new_empty(0, *cache.shape[1:]))
    for only_extra in (batch.replace(slots=batch.slots[:, :0]), no_pages):
        assert check(only_extra)[1].isfinite().all()
        assert_empty(check_with_max_logits(only_extra.replace(extra_slots=batch.slots.new_empty(2, 0))))
    check(batch.converted(("extra_ckv", "extra_kpe"), lambda cache: cache[:0]))


@EVERY_LAYOUT
@FEW_OR_MANY_HEADS
def test_minus_one_may_be_anywhere(backend, format, heads):
    k = 2048 if backend.is_gpu else 800
    holes = [(1, k), (0, k - 1), (257, k), (0, 512), (64, 128), (48, 768), (k // 2, k // 2 + 1)]
    if not backend.is_gpu:
        holes = [(1, k), (0, k - 1), (48, 768)]
    batch = make_sparse_batch(backend.device, len(holes) + 1, k, format=format, heads=heads, holes=0)
    for row, (begin, end) in enumerate(holes):
        batch.slots[row, begin:end] = -1
    batch.slots[-1, ::2] = -1
    check(batch)
    if backend.is_gpu:
        check(batch, batch_invariant=True)


@EXACT_FORMATS
def test_a_repeated_slot_counts_each_time(backend, format):
    batch = make_sparse_batch(backend.device, 2, 128, format=format, heads=4)
    batch = batch.with_queries(lambda q: q[:1].expand_as(q))
    batch.slots[:] = 7
    batch.slots[0, 1:] = -1
    _, lse = check(batch)
    torch.testing.assert_close(lse[1], lse[0] + 7, atol=1e-3, rtol=0)


@EVERY_LAYOUT
@FEW_OR_MANY_HEADS
def test_slots_that_are_not_listed_may_hold_anything(backend, format, heads):
    def batch_with(unseen):
        return make_sparse_batch(backend.device, 3, 77, format=format, heads=heads, options=OPTIONS, unseen=unseen)

    expected = check(batch_with(0))
    for unseen in (0xFF, 0x7F, 0x7C):  # NaN everywhere; NaN codes with huge scales; huge numbers or NaN
        assert_identical(run(batch_with(unseen)), expected, f"bytes of {unseen:#x}")


@EVERY_LAYOUT
@FEW_OR_MANY_HEADS
def test_a_nan_spoils_only_the_queries_that_meet_it(backend, format, heads):
    batch = make_sparse_batch(backend.device, 4, 100, format=format, heads=heads)
    batch.slots[1, 70] = 0
    batch.q_nope[2, 3, 500] = math.nan
    _, lse = check_with_max_logits(batch)
    assert lse.isnan().sum(dim=1).tolist() == [0, heads, 1, 0]


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("format", ["bf16", "v4"])
@FEW_OR_MANY_HEADS
def test_slots_outside_the_cache_are_unseen_and_counts_are_clamped(backend, format, index_dtype, heads):
    batch = make_sparse_batch(backend.device, 4, 60, format=format, heads=heads, options=("extra",), holes=0.3)
    batch = batch.with_indices(lambda indices: indices.to(index_dtype))
    batch.slot_counts, batch.extra_slot_counts = batch.ints([60, 0, 60, 0]), batch.ints([0, 70, 70, 0])
    expected, limits = check(batch), torch.iinfo(index_dtype)

    wide = [2**32 + 1, 1 - 2**32] if index_dtype == torch.int64 else []
    for slots, cache in [(batch.slots, batch.ckv), (batch.extra_slots, batch.extra_ckv)]:
        outside = batch.ints([-2, cache.shape[0] * cache.shape[1], limits.min, limits.max, *wide], index_dtype)
        slots.copy_(torch.where(slots == -1, outside.repeat(70)[: slots.shape[1]], slots))
    batch.slot_counts = batch.ints([61, -1, limits.max, limits.min], index_dtype)
    batch.extra_slot_counts = batch.ints([-5, *(wide[:1] or [71]), limits.max, *(wide[1:] or [-1])], index_dtype)
    assert_identical(check(batch), expected)


@EXACT_FORMATS
@FEW_OR_MANY_HEADS
def test_logits_of_several_hundred_whose_maximum_comes_last(backend, format, heads):
    k = 2048 if backend.is_gpu else 400
    batch = make_sparse_batch(backend.device, 2, k, format=format, heads=heads, options=("sink",))
    batch = batch.with_queries(lambda q: 24 * (q + 0.5))
    batch.store(torch.full((1, FORMATS[format].dim), 1.0, device=backend.device), batch.ints([5]))
    batch.slots[0, -1] = 5
    batch.sink += 100
    _, lse = check_with_max_logits(batch, natural_lse=True)
    assert (lse[0] > 300).all() and (lse[1] < 300).all()


@EVERY_LAYOUT
def test_a_sink_scales_the_output_and_leaves_the_lse(backend, format):
    batch = make_sparse_batch(backend.device, 1, 300, format=format, heads=6)
    out, lse = exact(batch, natural_lse=True)
    offsets = torch.tensor([-math.inf, -200, 0, math.log(3), 1e30, math.inf], device=backend.device)
    shares = torch.tensor([1, 1, 1 / 2, 1 / 4, 0, 0], device=backend.device)
    got = run(batch.replace(sink=lse[0].float() + offsets))
    assert_close(got, (out * shares[:, None], lse / math.log(2)), rounded_at=batch.rounded_at)


@pytest.mark.parametrize("format", ["f16", "v32", "v4"])
def test_an_extra_list_is_more_of_the_same_softmax(backend, format):
    batch = make_sparse_batch(backend.device, 2, 150, format=format, heads=4)
    slots, extra_slots = batch.slots.split([101, 49], dim=1)
    got = run(batch.replace(slots=slots, extra_ckv=batch.ckv, extra_kpe=batch.kpe, extra_slots=extra_slots))
    assert_close(got, exact(batch), rounded_at=batch.rounded_at)


@pytest.mark.parametrize("format", ["v32_pow2", "v4"])
@FEW_OR_MANY_HEADS
def test_every_fp8_code_has_its_value(backend, format, heads):
    batch = make_sparse_batch(backend.device, 2, 1, format=format, heads=heads)
    codes = torch.arange(256, device=backend.device).byte()
    values = codes.view(torch.float8_e4m3fn).float().nan_to_num(0.0)
    token = torch.zeros(1, FORMATS[format].dim, device=backend.device)
    # Every group holds 448, so its scale is 1 and its codes are these.
    token[0, :384].view(6, 64)[:, 0] = 448
    token[0, :384].view(6, 64)[:, 1:44] = torch.cat([values, values[:2]]).view(6, 43)
    batch.store(token, batch.ints([0]))
    batch.slots[:] = 0
    out, _ = check(batch.with_queries(lambda q: q / 128))
    torch.testing.assert_close(out.float(), token[:, :LATENT].expand_as(out), atol=0, rtol=2**-7)

    if not backend.is_gpu:
        for code in (0x7F, 0xFF):
            batch.ckv[0, 0, 0, 100] = code
            assert check(batch)[1].isnan().all()


# Values of these sizes, as powers of two, have scales from 2e-7 to 1e6.
LEAST_EXPONENT, MOST_EXPONENT = -17, 27


def exponents(pattern, k, device):
    """The sizes of k tokens' groups of 64 values, as [k or 1, 8 or 1]."""
    ramp = torch.linspace(LEAST_EXPONENT, MOST_EXPONENT, k, device=device).round()[:, None]
    drawn = ramp[normal(device, k, 8).argsort(dim=0), 0]
    columns = ramp.new_tensor([[27, 27, -17, -17, 0, 0, 12, 12]])
    patterns = {
        "rising": ramp,
        "falling": ramp.flip(0),
        "by_token": drawn[:, :1],
        "by_token_and_group": drawn,
        "by_group": columns,
        "huge_in_the_middle": torch.where(ramp == ramp[k // 2], MOST_EXPONENT, LEAST_EXPONENT),
        "tiny": ramp[:1],
        "huge": ramp[-1:],
    }
    return patterns[pattern].float()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["v32", "v32_pow2", "v4", "v41_new"])
@pytest.mark.parametrize(
    "pattern", ["rising", "falling", "by_token", "by_token_and_group", "by_group", "huge_in_the_middle", "tiny", "huge"]
)
@FEW_OR_MANY_HEADS
def test_scales_may_differ_by_many_orders_of_magnitude(backend, format, pattern, heads):
    rows, k = (3, 1500) if backend.is_gpu else (1, 150)
    batch = make_sparse_batch(backend.device, rows, k, format=format, heads=heads)
    sizes = exponents(pattern, k, backend.device).exp2().expand(k, 8).repeat_interleave(64, dim=1)
    tokens = normal(backend.device, k, FORMATS[format].dim, seed=9)
    tokens[:, :LATENT] *= sizes
    batch.slots[:] = torch.arange(k, device=backend.device)
    batch.store(tokens, batch.slots[0])

    # Queries shrink or grow to keep the logits moderate, and each column is judged by its own size.
    columns = sizes.amax(dim=0).bfloat16()
    batch.q_nope /= columns
    wanted, wanted_lse = exact(batch)
    for is_whole in (False, True):
        out, lse = run(batch, batch_invariant=is_whole)
        assert_close((out / columns, lse), (wanted / columns, wanted_lse), rounded_at=batch.rounded_at)


@pytest.mark.parametrize("format", ["v32", "v4", "v41", "v41_fp4_new"])
@FEW_OR_MANY_HEADS
def test_tokens_of_zeros_and_tokens_that_were_never_stored(backend, format, heads):
    batch = make_sparse_batch(backend.device, 4, 140, format=format, heads=heads, unseen=0)
    batch.store(torch.zeros(1, FORMATS[format].dim, device=backend.device), batch.ints([5]))
    batch.slots[0], batch.slots[1], batch.slots[2, :70], batch.slots[3, 1::2] = 0, 5, 0, 5
    out, lse = check(batch)
    assert (out[:2] == 0).all()
    torch.testing.assert_close(lse[:2], torch.full_like(lse[:2], math.log2(140)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("format", ["bf16", "v32", "v4"])
@FEW_OR_MANY_HEADS
def test_queries_may_be_zero_tiny_or_huge(backend, format, heads):
    batch = make_sparse_batch(backend.device, 2, 100, format=format, heads=heads)
    for size in (2.0**-40, 2.0**40):
        check(batch.with_queries(lambda q, size=size: q * size).replace(sm_scale=batch.sm_scale / size), size)
    sizes = torch.tensor([1, 0, 2.0**-100, 2.0**-20], dtype=torch.bfloat16, device=backend.device)
    check(batch.with_queries(lambda q: q * sizes.repeat(heads)[:heads, None]), "each head a size of its own")


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("sink",)], ids=["plain", "sink"])
@pytest.mark.parametrize("k", [2, 64, 200, 2048])
def test_many_heads_on_fp8_at_deepseeks_own_softmax_scale(backend, k, options):
    """A large batch has these keys rounded to bfloat16. That is all that it loses, and the bound allows for it."""
    rows = (528 if k >= 200 else 64) if backend.is_gpu else 1 + 64 // k
    batch = make_sparse_batch(backend.device, rows, k, format="v32", heads=128, options=options)
    batch.sm_scale = 192**-0.5 * (1 + 0.1 * math.log(40)) ** 2
    got = check_with_max_logits(batch)

    tokens = reference.gather_mla_tokens(batch.ckv, torch.arange(batch.num_slots, device=backend.device))
    ckv, kpe = split(tokens.float().bfloat16().unflatten(0, batch.ckv.shape[:2]))
    rounded = batch.replace(format="bf16", ckv=ckv, kpe=kpe)
    assert_close(run(rounded), exact(batch), "rounded beforehand", rounded_at=batch.sm_scale)
    if batch.has_rounded_keys:
        assert_close(got, exact(rounded), "against the rounded keys")
