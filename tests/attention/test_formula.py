"""mla_attention computes its formula, for every shape of request."""

import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.attention_checks import assert_close, assert_empty, assert_identical, check, run
from support.attention_inputs import EITHER_FORM, EITHER_MASK, EVERY_DTYPE, LATENT, MIXED, make_batch

pytestmark = pytest.mark.simd


@EITHER_MASK
def test_the_reference_agrees_with_pytorch(causal):
    requests = [(300, 2300), (1, 5), (3, 3)]
    batch = make_batch("cpu", requests, heads=2, page_size=7, causal=causal)
    out, lse = batch.call(reference.mla_attention)
    for request, (rows, length) in enumerate(requests):
        own = slice(*batch.q_indptr[request : request + 2].tolist())
        q = torch.cat([batch.q_nope[own], batch.q_pe[own]], dim=2).double().transpose(0, 1)
        keys = torch.cat([batch.ckv, batch.kpe], dim=2)[batch.pages(request)].flatten(0, 1)[:length].double()
        seen = torch.ones(rows, length, dtype=torch.bool).tril(length - rows if causal else length)
        attend = torch.nn.functional.scaled_dot_product_attention
        wanted = attend(q, keys[None], keys[None, :, :LATENT], seen, scale=batch.sm_scale)
        torch.testing.assert_close(out[own], wanted.transpose(0, 1))
        torch.testing.assert_close(lse[own], ((q @ keys.T * batch.sm_scale).exp() * seen).sum(dim=2).log2().T)


def test_with_5_rows_and_7_keys_the_first_row_sees_3(backend):
    batch = make_batch(backend.device, [(5, 7)], heads=1)
    batch.q_nope.zero_()
    batch.q_pe.zero_()
    for position in range(7):
        batch.key(0, position)[0].fill_(position)
    out, lse = run(batch)
    assert out[:, 0].tolist() == [[mean] * LATENT for mean in (1.0, 1.5, 2.0, 2.5, 3.0)]
    assert lse[:, 0].exp2().tolist() == pytest.approx([3, 4, 5, 6, 7], rel=1e-5)


@EVERY_DTYPE
@EITHER_MASK
def test_prefill_decode_and_speculative_rows_in_one_call(backend, workspace, causal, dtype):
    check(make_batch(backend.device, MIXED, dtype=dtype, causal=causal), workspace=workspace)


def test_outputs_are_allocated_when_they_are_left_out(backend):
    batch = make_batch(backend.device, MIXED, dtype=torch.float16)
    expected = check(batch)
    for left_out in (["out"], ["lse"], ["out", "lse"]):
        assert_identical(run(batch, **dict.fromkeys(left_out), max_seq_len=1), expected, f"without {left_out}")


@pytest.mark.parametrize("heads", [1, 2, 3, 5, 8, 12, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128])
def test_any_number_of_heads(backend, heads):
    requests = [(1, 400), (70 // heads + 2, 90), (2, 33), (0, 5), (3, 1)]
    dtype = torch.float16 if heads % 3 == 0 else torch.bfloat16
    check(make_batch(backend.device, requests, heads=heads, dtype=dtype, padding=(1, 1)))


@pytest.mark.gpu
def test_every_number_of_heads(backend):
    batch = make_batch(backend.device, [(7, 300), (1, 65)], heads=128)
    out, lse = batch.call(reference.mla_attention)
    for heads in range(1, 129):
        got = run(batch.rows((slice(None), slice(heads))))
        assert_close(got, (out[:, :heads], lse[:, :heads]), f"{heads} heads")


@EITHER_FORM
@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 100, 256, 1000])
def test_any_page_size(backend, page_size, form):
    requests = [(1, page_size - 1), (1, page_size), (3, page_size + 1), (2, 2 * page_size), (4, 700), (20, 20)]
    check(make_batch(backend.device, requests, heads=8, page_size=page_size, form=form))


@pytest.mark.parametrize("batch_invariant", [False, True], ids=["split", "whole"])
@pytest.mark.parametrize("page_size", [1, 64])
def test_lengths_on_either_side_of_every_tile(backend, page_size, batch_invariant):
    edges = [1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 768]
    requests = [(1, edge + step) for edge in edges for step in (-1, 0, 1)]
    check(make_batch(backend.device, requests, page_size=page_size), batch_invariant=batch_invariant)


@EITHER_MASK
@pytest.mark.parametrize("heads", [1, 16])
def test_row_counts_on_either_side_of_every_tile(backend, heads, causal):
    counts = [edge // heads + step for edge in (16, 32, 64, 128) for step in (-1, 0, 1)]
    requests = [(rows, rows + earlier) for rows in counts for earlier in (0, 61)]
    check(make_batch(backend.device, requests, heads=heads, causal=causal))


@EITHER_MASK
@pytest.mark.parametrize("heads", [1, 16, 40])
def test_more_rows_than_keys(backend, heads, causal):
    got = check(make_batch(backend.device, [(80, 3), (70, 69), (2, 1)], heads=heads, causal=causal))
    if causal:
        assert_empty(got, [*range(77), 80, 150])


@EITHER_FORM
@pytest.mark.parametrize("padding", [(3, 0), (0, 5), (70, 130)])
def test_rows_of_no_request_are_empty(backend, workspace, padding, form):
    batch = make_batch(backend.device, [(2, 900), (1, 10)], padding=padding, form=form)
    unowned = [row for row in range(len(batch.q_nope)) if not padding[0] <= row < padding[0] + 3]
    batch.q_nope[unowned] = math.nan
    assert_empty(check(batch, workspace=workspace), unowned)


@EITHER_FORM
def test_empty_requests_batches_and_caches(backend, workspace, form):
    device = backend.device
    for requests, padding in [([], 0), ([], 3), ([(0, 500)], 0), ([(0, 500)] * 40, 2), ([(1, 0), (70, 0)], 0)]:
        assert_empty(check(make_batch(device, requests, padding=(0, padding), form=form), workspace=workspace))
    batch = make_batch(device, [(2, 500), (1, 9)], form=form)
    assert_empty(check(batch.replace(ckv=batch.ckv[:0], kpe=batch.kpe[:0]), "no pages", workspace=workspace))
    assert_empty(check(batch.replace(kv_indices=batch.kv_indices[..., :0]), "no page ids", workspace=workspace))
    check(batch, workspace=workspace)


@pytest.mark.parametrize("length", [50, 3000])
def test_natural_lse_changes_the_base_and_nothing_else(backend, length):
    batch = make_batch(backend.device, [(2, length), (1, 0)])
    (out, lse), (natural_out, natural) = run(batch), check(batch, natural_lse=True)
    assert torch.equal(natural_out, out)
    torch.testing.assert_close(natural, lse * math.log(2))


@EVERY_DTYPE
@pytest.mark.parametrize("sm_scale", [1e-30, 1e-3, 0.5, 6.0])
def test_logits_from_nearly_nothing_to_several_hundred(backend, sm_scale, dtype):
    check(make_batch(backend.device, [(1, 2000), (20, 70)], dtype=dtype).replace(sm_scale=sm_scale))


@EVERY_DTYPE
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["split", "whole"])
@pytest.mark.parametrize("shape", ["last_key", "first_key", "rising", "falling", "all_far_below_zero"])
def test_the_largest_logit_may_be_anywhere(backend, shape, batch_invariant, dtype):
    length = 20_000 if backend.is_gpu else 2000
    batch = make_batch(backend.device, [(3, length)], page_size=1, dtype=dtype)
    positions = torch.arange(length, device=backend.device)
    lifts = {
        "last_key": 300.0 * (positions == length - 1),
        "first_key": 300.0 * (positions == 0),
        "rising": 400.0 * positions / length,
        "falling": -400.0 * positions / length,
        "all_far_below_zero": -500.0 + 0 * positions,
    }
    batch.q_pe[:, :, -1] = 1 / batch.sm_scale
    batch.kpe[batch.kv_indices, 0, -1] = lifts[shape].to(dtype)
    check(batch, batch_invariant=batch_invariant)


def test_float16_sums_may_pass_its_largest_value(backend):
    batch = make_batch(backend.device, [(2, 3000)], dtype=torch.float16)
    batch.q_nope.zero_()
    batch.ckv[:, :, ::2] = 60_000.0
    check(batch)


@pytest.mark.sanitizer
@EVERY_DTYPE
def test_every_kernel_path(backend, workspace, dtype):
    for requests, keywords in [
        (MIXED, {"padding": (1, 1), "page_size": 3}),
        ([(1, 3000)], {"page_size": 1}),
        ([(9, 1500), (1, 5)], {"heads": 24, "page_size": 64, "form": "table"}),
        ([(50, 70)] * 3 + [(1, 5)] * 200, {"heads": 16, "causal": False}),
    ]:
        check(make_batch(backend.device, requests, dtype=dtype, **keywords), workspace=workspace)
    states = torch.randn(5, 3, 7, 12, device=backend.device)
    for v in (states, states.to(dtype)):
        assert_close(kvsieve.merge_states(v, states[..., 0]), reference.merge_states(v, states[..., 0]))
