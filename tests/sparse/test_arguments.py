"""Contract points 6 and 7 for sparse_mla_attention: the spellings that it accepts, and what it refuses."""

import math

import pytest
import torch

import kvsieve
from support.attention_checks import MARKER, assert_identical, check, check_refusals, marked, marked_outputs, run
from support.attention_inputs import LATENT, misaligned, padded, spread, transposed
from support.sparse_inputs import EVERY_LAYOUT, FEW_OR_MANY_HEADS, FORMATS, OPTIONS, make_sparse_batch, split

CACHES = ("ckv", "kpe", "extra_ckv", "extra_kpe")


def full_batch(backend, format="bf16", heads=4, k=20, **keywords):
    return make_sparse_batch(backend.device, 3, k, format=format, heads=heads, options=OPTIONS, extra_k=9, **keywords)


def good_arguments(batch):
    return batch.arguments | marked_outputs(batch) | {"max_logits": marked_outputs(batch)["lse"]}


def in_pool(cache, gap, start=0):
    """The same packed pages, `gap` bytes further apart and `start` bytes into an allocation."""
    stride = cache.stride(0) + gap
    memory = cache.new_full((start + len(cache) * stride,), 0xFF)
    return memory.as_strided(cache.shape, (stride, *cache.stride()[1:]), start).copy_(cache)


@FEW_OR_MANY_HEADS
def test_indices_may_be_int64_or_strided(backend, heads):
    batch = full_batch(backend, "v32", heads, k=300)
    expected = check(batch)
    spellings = {
        "int64": batch.with_indices(torch.Tensor.long),
        "strided": batch.with_indices(spread),
        "strided int64": batch.with_indices(lambda indices: spread(indices.long())),
        "some int64": batch.converted(("extra_slots", "slot_counts"), torch.Tensor.long),
        "a dimension of 1": batch.with_indices(lambda indices: indices[:, None]),
        "by columns": batch.converted(("slots", "extra_slots"), transposed),
        "an odd start": batch.replace(slots=torch.nn.functional.pad(batch.slots, (1, 2))[:, 1:-2]),
        "a strided sink": batch.replace(sink=spread(batch.sink)),
        "a sink that is a parameter": batch.replace(sink=torch.nn.Parameter(batch.sink)),
    }
    for name, spelling in spellings.items():
        assert_identical(run(spelling, max_seq_len=1), expected, name)
    check(batch.replace(slots=batch.slots[:1].expand(3, -1), sink=batch.sink[:1].expand(heads)), "one list for all")


@pytest.mark.simd
@EVERY_LAYOUT
@FEW_OR_MANY_HEADS
def test_queries_and_caches_may_be_views(backend, format, heads):
    batch = full_batch(backend, format, heads)
    expected, packing = check(batch), FORMATS[format].packing
    q_nope, q_pe = split(torch.cat([q for q in (batch.q_nope, batch.q_pe) if q is not None], dim=2))
    spellings = {
        "one tensor of queries": batch.replace(q_nope=q_nope, q_pe=q_pe),
        "heads first": batch.with_queries(transposed),
        "padded queries": batch.with_queries(padded),
    }
    if packing:
        conversions = [
            lambda cache: cache[:, :, 0],
            lambda cache: cache.view(torch.int8),
            lambda cache: cache.view(torch.float8_e4m3fn),
            lambda cache: in_pool(cache, 48, start=16),
            transposed if packing == "v32" else torch.Tensor.contiguous,
        ]
    else:
        conversions = [lambda cache: cache[:, :, None], torch.Tensor.contiguous, transposed, padded]
    for index, convert in enumerate(conversions):
        spellings[f"caches, conversion {index}"] = batch.converted(CACHES, convert)
    spellings["only one cache"] = batch.converted(("extra_ckv",), conversions[2])
    for name, spelling in spellings.items():
        assert_identical(run(spelling), expected, name)


@pytest.mark.simd
@pytest.mark.parametrize("k", [20, 900])
@FEW_OR_MANY_HEADS
def test_outputs_may_be_strided(backend, k, heads):
    batch = full_batch(backend, heads=heads, k=k)
    largest = marked_outputs(batch)["lse"]
    expected = run(batch, max_logits=largest)
    out = marked(batch.q_nope, heads + 1, 3, LATENT + 16).transpose(0, 1)
    statistics = marked(batch.q_nope, 3, heads, 3, dtype=torch.float32)
    got = run(batch, out=out[:, 1:, 8:-8], lse=statistics[:, :, 0], max_logits=statistics[:, :, 2])
    assert_identical(got, expected)
    assert torch.equal(statistics[:, :, 2], largest)
    got[0].fill_(MARKER)
    assert (out == MARKER).all() & (statistics[:, :, 1] == MARKER).all(), "the gaps were written"


def refusals(wrong_types, wrong_values):
    errors = [(TypeError, wrong_types), (ValueError, wrong_values)]
    return [(changes, error, text) for error, cases in errors for changes, text in cases]


def test_bad_arguments(backend):
    batch = full_batch(backend)
    good = good_arguments(batch)
    q, ckv, slots, out, lse = (good[name] for name in ("q_nope", "ckv", "slots", "out", "lse"))
    no_outputs, no_extra = {"out": None, "lse": None}, {name: None for name in good if name.startswith("extra")}
    wrong_types = [
        ({"q_nope": None} | no_outputs, "q_nope has type NoneType"),
        ({"q_nope": q.float()}, "q_nope has dtype float32, expected bfloat16 or float16"),
        *(({name: good[name].half()}, f"{name} has dtype float16, expected bfloat16") for name in ("q_pe", *CACHES)),
        ({"ckv": ckv.float()}, "ckv has dtype float32, expected bfloat16, uint8, int8 or float8_e4m3fn"),
        (
            {"extra_ckv": kvsieve.new_mla_cache(1, device=backend.device), "extra_kpe": None},
            "extra_ckv has dtype uint8, expected bfloat16 to match ckv",
        ),
        ({"sink": batch.sink.bfloat16()}, "sink has dtype bfloat16, expected float32"),
        ({"max_seq_len": 1.5}, "max_seq_len has type float, expected an int"),
        ({"out": out.half()}, "out has dtype float16, expected bfloat16"),
    ]
    wrong_values = [
        ({"q_nope": q[0]} | no_outputs, "q_nope has shape [4, 512], expected [rows, heads, 512]"),
        ({"q_nope": q[:, :1].expand(3, 129, 512)}, "q_nope has shape [3, 129, 512], expected 1 to 128 heads"),
        ({"q_pe": batch.q_pe[:2]}, "q_pe has shape [2, 4, 64], expected [3, 4, 64] to match q_nope"),
        ({"q_pe": None}, "got kpe without q_pe, expected both or neither"),
        ({"kpe": None}, "got q_pe without kpe, expected both or neither"),
        ({"extra_kpe": None}, "got q_pe without extra_kpe"),
        ({"ckv": ckv[0]}, "ckv has shape [16, 512], expected [pages, page_size, 512]"),
        ({"ckv": ckv[:1].expand(2**27, 16, 512)}, "ckv has shape [134217728, 16, 512], expected at most 2147483647"),
        ({"extra_kpe": batch.kpe[:1]}, f"extra_kpe has shape [1, 16, 64], expected [{len(batch.extra_ckv)}, 6, 64]"),
        ({"slots": slots[0]}, "slots has shape [20], expected [3, k] to match q_nope [3, 4, 512]"),
        ({"slots": slots.view(3, 2, 10)}, "slots has shape [3, 2, 10], expected [3, 1, k]"),
        ({"slots": slots[:, :1].expand(3, 2**24 + 1)}, "slots has shape [3, 16777217], expected at most 16777216"),
        ({"extra_slots": slots[:2]}, "extra_slots has shape [2, 20], expected [3, k]"),
        ({"slot_counts": slots[:2, 0]}, "slot_counts has shape [2], expected [3] to match q_nope"),
        ({"extra_slot_counts": slots}, "extra_slot_counts has shape [3, 20], expected [3]"),
        ({"extra_slots": None}, "got extra_ckv without extra_slots"),
        *(
            (no_extra | {name: good[name]}, f"got {name} without extra_ckv")
            for name in ("extra_kpe", "extra_slots", "extra_slot_counts")
        ),
        ({"sink": batch.sink[:3]}, "sink has shape [3], expected [4] to match q_nope"),
        *(({"sm_scale": scale}, f"sm_scale is {scale:g}, expected a positive") for scale in (0.0, math.nan)),
        ({"lse": lse.T}, "lse has shape [4, 3], expected [3, 4]"),
        ({"max_logits": lse.T}, "max_logits has shape [4, 3], expected [3, 4]"),
    ]
    check_refusals(kvsieve.sparse_mla_attention, good, refusals(wrong_types, wrong_values))


def test_bad_packed_caches(backend):
    v32, v4 = full_batch(backend, "v32"), full_batch(backend, "v4")
    halves = v32.q_nope.new_zeros(1, 16, LATENT)
    wrong_types = [
        ({"q_nope": v32.q_nope.half(), "q_pe": v32.q_pe.half()}, "q_nope has dtype float16, expected bfloat16 since"),
        ({"ckv": v32.ckv.view(torch.float8_e5m2)}, "ckv has dtype float8_e5m2"),
        ({"extra_ckv": halves}, "extra_ckv has dtype bfloat16, expected uint8 to match ckv"),
    ]
    wrong_values = [
        ({"q_pe": None}, "q_pe is missing, expected it since ckv holds V3.2's tokens"),
        ({"extra_ckv": v4.ckv}, "q_pe is given, expected none since extra_ckv holds V4's tokens"),
        ({"kpe": halves[:, :, :64]}, "kpe is given, expected none since ckv is a packed cache"),
        ({"extra_kpe": halves[:, :, :64]}, "extra_kpe is given, expected none since extra_ckv is a packed cache"),
        ({"ckv": v32.ckv[:1, :, :, :576]}, "ckv has shape [1, 16, 1, 576], expected [pages, page_size, 1, n] or"),
        ({"ckv": v32.ckv[0, :, 0]}, "ckv has shape [16, 656], expected [pages, page_size, 1, n] or"),
        ({"ckv": v32.ckv[:1].view(1, 8, 2, 656)}, "ckv has shape [1, 8, 2, 656], expected [pages, page_size, 1, 656]"),
        ({"ckv": v32.ckv[:1, :0]}, "ckv has shape [1, 0, 1, 656], expected a page size of at least 1"),
        ({"ckv": in_pool(v32.ckv, 0, start=1)}, "ckv starts 1 bytes past a multiple of"),
        ({"ckv": in_pool(v32.ckv, 1)}, "ckv has strides [10497, 656, 656, 1], expected a multiple of"),
    ]
    check_refusals(kvsieve.sparse_mla_attention, good_arguments(v32), refusals(wrong_types, wrong_values))
    wrong_values = [
        ({"q_pe": v32.q_pe}, "q_pe is given, expected none since ckv holds V4's tokens"),
        ({"extra_ckv": v32.ckv}, "q_pe is missing, expected it since extra_ckv holds V3.2's tokens"),
        ({"ckv": v4.ckv[:, ::2]}, "ckv has strides [9792, 1168, 584, 1], expected a stride of 584 in dimension 1"),
    ]
    check_refusals(kvsieve.sparse_mla_attention, good_arguments(v4), refusals([], wrong_values))


@pytest.mark.simd
@EVERY_LAYOUT
def test_only_a_gpu_needs_aligned_tokens(backend, format):
    batch = full_batch(backend, format)
    good, cases = good_arguments(batch), []
    for name in ("q_nope", "ckv", "extra_ckv", "out"):
        is_packed = good[name].dtype == torch.uint8
        late, odd = (in_pool(good[name], 0, 8), in_pool(good[name], 8)) if is_packed else misaligned(good[name])
        cases.append(({name: late}, ValueError, f"{name} starts 8 bytes past a multiple of 16"))
        cases.append(({name: odd}, ValueError, f"{name} has strides {list(odd.stride())}, expected a multiple of 16"))
    if backend.is_gpu:
        check_refusals(kvsieve.sparse_mla_attention, good, cases)
    else:
        expected = check(batch)
        for changes, _, _ in cases:
            assert_identical(run(batch, **changes), expected, list(changes))


@pytest.mark.gpu
def test_bad_workspaces(backend):
    good = good_arguments(full_batch(backend)) | {"workspace": backend.workspace}
    cases = [
        ({"workspace": backend.workspace[:4096]}, ValueError, "workspace has 4096 bytes, expected at least"),
        ({"workspace": backend.workspace[:16].cpu()}, ValueError, "workspace is on device cpu, expected cuda:0"),
    ]
    check_refusals(kvsieve.sparse_mla_attention, good, cases)


def test_kvsieve_check_names_the_row_of_a_bad_value(backend, monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    batch = full_batch(backend)
    batch.slot_counts[:] = batch.ints([20, 5, 20])
    batch.slots[1, 5] = -7  # past the row's count
    good = good_arguments(batch)

    def case(name, index, value, message):
        tensor = spread(good[name].long())
        tensor[index] = value
        return {name: tensor}, ValueError, message

    size = batch.num_slots
    cases = [
        case("slots", (2, 19), size, f"row 2: slots[2, 19] is {size}, expected -1 or one of the cache's {size} slots"),
        case("slots", (1, 4), -2, "row 1: slots[1, 4] is -2"),
        case("slots", (0, 0), 2**32, "row 0: slots[0, 0] is 4294967296"),
        case("extra_slots", (0, 8), size - 1, f"row 0: extra_slots[0, 8] is {size - 1}"),
        case("slot_counts", 2, 21, "row 2: slot_counts[2] is 21, expected 0 to 20"),
        case("extra_slot_counts", 1, -1, "row 1: extra_slot_counts[1] is -1, expected 0 to 9"),
    ]
    check_refusals(kvsieve.sparse_mla_attention, good, cases)
    check(make_sparse_batch(backend.device, 2, 0))
