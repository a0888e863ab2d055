"""`kvsieve.compat.flash_mla`: the sparse calls give the reference's results, in FlashMLA's forms."""

import math

import pytest
import torch

from kvsieve.compat import flash_mla, sglang
from support.attention_checks import assert_close, exact, marked_outputs, run
from support.sparse_inputs import EVERY_LAYOUT, FORMATS, OPTIONS, make_sparse_batch


def joined(latent, rope):
    return latent if rope is None else torch.cat([latent, rope], dim=-1)


def as_k_cache(ckv, kpe):
    return ckv if ckv is None or ckv.dtype == torch.uint8 else joined(ckv, kpe)[:, :, None]


def decode_batch(device, requests, rows_each, k, **keywords):
    """Returns a batch whose counts are the same in a request's rows, and its arguments for flash_mla_with_kvcache."""
    batch = make_sparse_batch(device, requests * rows_each, k, unseen=0, **keywords)
    batch = batch.converted(("slot_counts", "extra_slot_counts"), lambda n: n[::rows_each].repeat_interleave(rows_each))
    batch.sm_scale = FORMATS[batch.format].dim ** -0.5
    batch.slots[-1] = -1
    if batch.extra_slots is not None:
        batch.extra_slots[-1] = -1
    by_request = batch.with_indices(lambda indices: indices.unflatten(0, (requests, rows_each)))
    by_request = by_request.converted(("slot_counts", "extra_slot_counts"), lambda counts: counts[:, 0].contiguous())
    return batch, {
        "q": joined(batch.q_nope, batch.q_pe).unflatten(0, (requests, rows_each)),
        "k_cache": as_k_cache(batch.ckv, batch.kpe),
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "is_fp8_kvcache": batch.ckv.dtype == torch.uint8,
        "indices": by_request.slots,
        "attn_sink": batch.sink,
        "extra_k_cache": as_k_cache(batch.extra_ckv, batch.extra_kpe),
        "extra_indices_in_kvcache": by_request.extra_slots,
        "topk_length": by_request.slot_counts,
        "extra_topk_length": by_request.extra_slot_counts,
        "use_legacy": batch.format == "v41",
    }


def decode(arguments, module=flash_mla, **keywords):
    schedule, _ = module.get_mla_metadata()
    return module.flash_mla_with_kvcache(**arguments | keywords, tile_scheduler_metadata=schedule)


def prefill_batch(device, rows, k, **keywords):
    """Returns a batch and its arguments for flash_mla_sparse_fwd, in their order."""
    batch = make_sparse_batch(device, rows, k, page_size=1, unseen=0, **keywords)
    batch.slots[-1] = -1
    batch.slots[:, 1::7] = batch.num_slots + 3
    q, kv = joined(batch.q_nope, batch.q_pe), joined(batch.ckv, batch.kpe)
    return batch, (q, kv, batch.slots[:, None], batch.sm_scale, 512, batch.sink, batch.slot_counts)


def assert_right(out, lse, batch):
    """For results by row, whose lse is in base e and +inf without keys. The last row has none."""
    assert lse[-1].isposinf().all() and not lse.isneginf().any()
    got = out, lse.masked_fill(lse == math.inf, -math.inf)
    assert_close(got, exact(batch, natural_lse=True), batch, rounded_at=batch.rounded_at)


@EVERY_LAYOUT
@pytest.mark.parametrize(("rows_each", "options"), [(1, ()), (1, OPTIONS), (2, OPTIONS)])
def test_sparse_decode(backend, format, rows_each, options):
    batch, arguments = decode_batch(backend.device, 3, rows_each, 40, format=format, heads=5, options=options)
    out, lse = decode(arguments)
    assert (out.shape, lse.shape, lse.is_contiguous()) == ((3, rows_each, 5, 512), (3, 5, rows_each), True)
    assert_right(out.flatten(0, 1), lse.mT.flatten(0, 1), batch)


def test_sparse_decode_takes_a_scale_and_can_be_independent_of_the_batch(backend):
    batch, arguments = decode_batch(backend.device, 2, 1, 500, format="v32", heads=4)
    out, _ = decode(arguments, softmax_scale=0.1, enable_batch_invariant=True, is_fp8_kvcache=None, use_legacy=True)
    assert torch.equal(out[0], run(batch.rows(slice(1)), sm_scale=0.1, batch_invariant=True)[0])


@pytest.mark.parametrize("format", ["bf16", "f16_512"])
@pytest.mark.parametrize("options", [(), ("sink", "counts")])
def test_sparse_prefill(backend, format, options):
    batch, arguments = prefill_batch(backend.device, 4, 60, format=format, heads=5, options=options)
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(*arguments)
    assert_right(out, lse, batch)
    expected = marked_outputs(batch)["lse"]
    exact(batch, natural_lse=True, max_logits=expected)
    torch.testing.assert_close(max_logits, expected, atol=1e-3, rtol=0)


def test_sparse_decode_takes_the_order_of_each_fork(backend):
    batch, arguments = decode_batch(backend.device, 3, 2, 40, format="v4", heads=5, options=OPTIONS)
    leading, sparse = (*[*arguments.values()][:5], None, None, None, False), [*arguments.values()][5:-1]
    buffer = torch.full((3, 2, 5, 512), math.nan, dtype=torch.bfloat16, device=backend.device)
    for rest in (
        (*sparse, False, True, "V4", None, None),
        (None, *sparse[1:]),
        (None, None, *sparse, "V4"),
        (*sparse, buffer, False),
    ):
        out, lse = flash_mla.flash_mla_with_kvcache(*leading, *rest)
        assert_right(out.flatten(0, 1), lse.mT.flatten(0, 1), batch)
    assert out is buffer


@pytest.mark.parametrize("rows_each", [1, 2])
def test_sparse_decode_writes_to_a_slice_of_a_larger_output(backend, rows_each):
    batch, arguments = decode_batch(backend.device, 3, rows_each, 40, format="v32", heads=5)
    whole = torch.full((3, rows_each, 8, 512), math.nan, dtype=torch.bfloat16, device=backend.device)
    _, lse = decode(arguments, out=whole[:, :, :5], kv_format="V32")
    assert_right(whole[:, :, :5].flatten(0, 1), lse.mT.flatten(0, 1), batch)
    assert whole[:, :, 5:].isnan().all()


def test_sparse_prefill_gives_its_statistics_in_the_base_of_each_fork(backend):
    _, arguments = prefill_batch(backend.device, 4, 60, heads=5, options=("sink", "counts"))
    natural = flash_mla.flash_mla_sparse_fwd(*arguments)
    in_base_2 = (natural[0], natural[1] / math.log(2), natural[2] / math.log(2))
    buffer = torch.full_like(natural[0], math.nan)
    for got, expected in (
        (flash_mla.flash_mla_sparse_fwd(*arguments, True), natural),
        (flash_mla.flash_mla_sparse_fwd(*arguments, True, True), in_base_2),
        (flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=False), (natural[0], None, None)),
        (sglang.flash_mla.flash_mla_sparse_fwd(*arguments), in_base_2),
        (sglang.flash_mla.flash_mla_sparse_fwd(*arguments, use_legacy=False), natural),
        (flash_mla.flash_mla_sparse_fwd(*arguments, buffer), natural),
    ):
        torch.testing.assert_close(got, expected)
    assert got[0] is buffer


def test_a_schedule_of_tensors_can_be_copied_and_fails_flash_mlas_check_for_contiguity():
    batch, arguments = decode_batch("cpu", 3, 1, 8, format="v32", heads=4)
    lengths = torch.full((3,), 8, dtype=torch.int32)
    for schedule, num_splits in (
        flash_mla.get_mla_decoding_metadata(lengths, 4, 1, 4, True, 8, use_legacy=True),
        sglang.flash_mla.get_mla_metadata(lengths, 4, 1, 4, is_fp8_kvcache=True, topk=8),
    ):
        assert (schedule.shape[1], num_splits.shape) == (8, (4,))
        assert not any(tensor.copy_(tensor.clone()).is_contiguous() for tensor in (schedule, num_splits))
        meta = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=schedule, num_splits=num_splits)
        out, lse = flash_mla.flash_mla_with_kvcache(**arguments, tile_scheduler_metadata=meta)
        assert_right(out.flatten(0, 1), lse.mT.flatten(0, 1), batch)
    assert isinstance(sglang.flash_mla.get_mla_metadata()[0], flash_mla.FlashMLASchedMeta)


def packed(width):
    return torch.zeros(4, 8, 1, width, dtype=torch.uint8)


@pytest.mark.gpu
def test_a_captured_sparse_decode_follows_its_indices_and_lengths(backend):
    batch, arguments = decode_batch(backend.device, 3, 2, 512, format="v4", options=OPTIONS)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = decode(arguments)
    for length in (512, 3):
        arguments["topk_length"].fill_(length)
        batch.slot_counts.fill_(length)
        batch.slots.copy_(batch.slots.roll(100, dims=1))
        graph.replay()
        assert_right(out.flatten(0, 1), lse.mT.flatten(0, 1), batch)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"causal": True}, "causal is True, expected False"),
        ({"head_dim_v": 448}, "head_dim_v is 448, expected 512"),
        ({"q": torch.zeros(3, 2, 4, 448)}, r"q has shape \[3, 2, 4, 448\], expected \[B, S, H, 576 or 512\]"),
        ({"k_cache": torch.zeros(4, 8, 1, 512)}, "is_fp8_kvcache is True, expected False"),
        ({"k_cache": torch.zeros(4, 8, 1, 576), "is_fp8_kvcache": False}, r"k_cache has shape \[4, 8, 1, 576\]"),
        ({"extra_k_cache": []}, "extra_k_cache has type list"),
        ({"extra_k_cache": None}, "got extra_slots without extra_ckv"),
        ({"indices": torch.zeros(2, 3, 8)}, r"indices has shape \[2, 3, 8\], expected \[3, 2, k\]"),
        ({"extra_indices_in_kvcache": torch.zeros(6, 8)}, r"extra_indices_in_kvcache has shape \[6, 8\]"),
        ({"topk_length": torch.zeros(6)}, r"topk_length has shape \[6\], expected \[3\]"),
        ({"extra_topk_length": 5}, "extra_topk_length has type int"),
        *(({"kv_format": name}, f"kv_format is '{name}'") for name in ("V32_NO_ROPE", "v4")),
        ({"kv_format": "V32"}, "expected 656 bytes a token to match kv_format 'V32'"),
        ({"k_cache": packed(528), "kv_format": "V41"}, "kv_format is 'V41', expected None without use_legacy"),
        ({"k_cache": packed(512).view(torch.float8_e4m3fn)}, r"k_cache has 512 bytes a token, expected 656 \(V32\)"),
        ({"extra_k_cache": packed(288)}, "expected tokens in the format of ckv"),
        ({"descale_q": torch.ones(1)}, "descale_q is given"),
        ({"descale_k": torch.ones(1)}, "descale_k is given"),
        ({"heads_per_group": 4}, "heads_per_group is 4"),
        ({"out": torch.zeros(2, 3, 4, 512)}, r"out has shape \[2, 3, 4, 512\], expected \[3, 2, 4, 512\]"),
        ({"out": torch.zeros(2, 3, 4, 512).bfloat16().transpose(0, 1)}, "out has strides"),
    ],
)
def test_sparse_decode_refuses_what_it_cannot_do(change, complaint):
    _, arguments = decode_batch("cpu", 3, 2, 8, format="v4", heads=4, options=OPTIONS)
    with pytest.raises((ValueError, TypeError), match=complaint):
        decode(arguments, **change)


@pytest.mark.parametrize(("module", "format"), [(flash_mla, "v41_fp4_new"), (sglang.flash_mla, "v41")])
def test_each_peer_has_its_own_default_arrangement_of_v41(backend, module, format):
    batch, arguments = decode_batch(backend.device, 3, 2, 40, format=format, heads=5, options=OPTIONS)
    del arguments["use_legacy"]
    out, lse = decode(arguments, module)
    assert_right(out.flatten(0, 1), lse.mT.flatten(0, 1), batch)


def test_528_bytes_with_sglangs_schedule_in_tensors_are_not_v41():
    _, arguments = decode_batch("cpu", 3, 1, 8, format="v41", heads=4)
    schedule, splits = sglang.flash_mla.get_mla_metadata(torch.ones(3, dtype=torch.int32), 4, 1)
    with pytest.raises(ValueError, match="kv_format is 'V32_NO_ROPE'"):
        sglang.flash_mla.flash_mla_with_kvcache(**arguments, tile_scheduler_metadata=schedule, num_splits=splits)


def test_sparse_prefill_refuses_what_it_cannot_do():
    _, (q, kv, indices, *_) = prefill_batch("cpu", 3, 8, heads=4)
    for change, complaint in [
        ({"d_v": 576}, "d_v is 576, expected 512"),
        ({"q": q[None]}, r"q has shape \[1, 3, 4, 576\]"),
        ({"kv": kv[:, :, :512]}, r"kv has shape \[200, 1, 512\], expected \[N, 1, 576\]"),
        ({"kv": kv.view(100, 2, 576)}, r"kv has shape \[100, 2, 576\]"),
        ({"indices": None}, "indices has type NoneType"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"^flash_mla_sparse_fwd: {complaint}"):
            flash_mla.flash_mla_sparse_fwd(**{"q": q, "kv": kv, "indices": indices, "sm_scale": 0.1} | change)


def real_flash_mla(backend):
    """Returns the module, and the keywords that choose its Hopper kernels."""
    module = backend.peer("flash_mla")
    return module, {"use_legacy": True} if hasattr(module, "has_legacy") else {}


def assert_as_accurate(ours, theirs, batch):
    """The outputs agree, and ours has at most one and a half times the error against float64."""
    wanted = exact(batch)[0].view(ours.shape)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert (ours.double() - theirs).norm() <= 1e-2 * wanted.norm()
    assert (ours - wanted).norm() <= 1.5 * (theirs - wanted).norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "options"), [("v32", ()), ("v32_pow2", ("sink",)), ("v4", ()), ("v4", OPTIONS)])
@pytest.mark.parametrize(("rows_each", "heads"), [(1, 64), (2, 128)])
def test_sparse_decode_agrees_with_flash_mla(backend, format, options, rows_each, heads):
    module, keywords = real_flash_mla(backend)
    batch, arguments = decode_batch(
        backend.device, 4, rows_each, 1024, format=format, heads=heads, options=options, page_size=64, extra_k=128
    )
    ours, theirs = decode(arguments), decode(arguments, module, **keywords)
    assert_as_accurate(ours[0], theirs[0], batch)
    torch.testing.assert_close(ours[1], theirs[1], atol=1e-2, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "bf16_512"])
@pytest.mark.parametrize(("heads", "options"), [(64, ()), (128, ("sink", "counts"))])
def test_sparse_prefill_agrees_with_flash_mla(backend, format, heads, options):
    module, keywords = real_flash_mla(backend)
    batch, arguments = prefill_batch(backend.device, 200, 512, format=format, heads=heads, options=options)
    ours, theirs = flash_mla.flash_mla_sparse_fwd(*arguments), module.flash_mla_sparse_fwd(*arguments, **keywords)
    assert_as_accurate(ours[0], theirs[0], batch)
    torch.testing.assert_close(tuple(ours[1:]), tuple(theirs[1:]), atol=1e-3, rtol=0)


@pytest.mark.gpu
def test_sparse_prefill_in_base_2_agrees_with_sglangs_kernel(backend):
    module = backend.peer("sgl_kernel.flash_mla")
    batch, arguments = prefill_batch(backend.device, 200, 512, heads=64)
    ours, theirs = sglang.flash_mla.flash_mla_sparse_fwd(*arguments), module.flash_mla_sparse_fwd(*arguments)
    assert_as_accurate(ours[0], theirs[0], batch)
    torch.testing.assert_close(tuple(ours[1:]), tuple(theirs[1:]), atol=2e-3, rtol=0)
