"""new_mla_cache, store_mla_tokens and gather_mla_tokens: the bytes of attention's packed caches."""

import math
import struct

import pytest
import torch

import kvsieve
from kvsieve import reference
from kvsieve.reference._mla_cache import token_parts
from support.attention_checks import MARKER, check_refusals, exact, marked
from support.attention_inputs import spread, transposed
from support.checks import assert_same
from support.inputs import seeded
from support.sparse_inputs import FEW_OR_MANY_HEADS, FORMATS, V41_FORMATS, SparseBatch, make_cache, normal, split

EITHER_PACKING = pytest.mark.parametrize("format", ["v32", "v4"])
EVERY_PACKING = pytest.mark.parametrize("format", ["v32", "v4", *V41_FORMATS])
FILLER = 0xAB


def filled_cache(device, format, num_pages=4, page_size=9):
    """Returns a cache and all of its memory, with the padding."""
    cache = kvsieve.new_mla_cache(num_pages, page_size, format=format, device=device)
    return cache, cache.as_strided((num_pages * cache.stride(0),), (1,)).fill_(FILLER)


def check_store(format, ckv, kpe, slots, *, num_pages=4, page_size=9, **keywords):
    """The reference runs on the CPU, so every back end is held to the same bytes."""
    keywords["format"] = FORMATS[format].told
    cache, got = filled_cache(ckv.device, format, num_pages, page_size)
    kvsieve.store_mla_tokens(cache, ckv, kpe, slots, **keywords)
    cache, expected = filled_cache("cpu", format, num_pages, page_size)
    reference.store_mla_tokens(cache, ckv.cpu(), None if kpe is None else kpe.cpu(), slots.cpu(), **keywords)
    wrong = (got.cpu() != expected).nonzero()[:8, 0]
    assert len(wrong) == 0, f"bytes {wrong.tolist()} are {got.cpu()[wrong].tolist()}, not {expected[wrong].tolist()}"
    return expected


@pytest.mark.parametrize(
    ("format", "page_size", "token_bytes", "page_stride"),
    [
        ("v32", 64, 656, 41_984),
        ("v32", 1, 656, 656),
        ("v4", 64, 584, 37_440),
        ("v4", 2, 584, 1728),
        ("v4", 72, 584, 42_048),
        ("v41", 64, 528, 33_792),
        ("v41", 2, 528, 1536),
        ("v41_fp4", 2, 288, 768),
        ("v41_new", 2, 528, 1056),
        ("v41_fp4_new", 3, 288, 864),
    ],
)
def test_a_new_cache_is_zeroed_and_padded_if_its_scales_come_last(backend, format, page_size, token_bytes, page_stride):
    for module in (kvsieve, reference):
        cache = module.new_mla_cache(3, page_size, format=format, device=backend.device)
        assert (cache.shape, cache.dtype, cache.device) == ((3, page_size, 1, token_bytes), torch.uint8, backend.device)
        assert cache.stride() == (page_stride, token_bytes, token_bytes, 1)
        assert not cache.as_strided((3 * page_stride,), (1,)).any()


def test_bad_sizes_of_a_new_cache():
    assert kvsieve.new_mla_cache(0).shape == (0, 64, 1, 656)
    for arguments, error, message in [
        ({"num_pages": -1}, ValueError, "num_pages is -1, expected 0 to 33554431"),
        ({"num_pages": 2**25}, ValueError, "num_pages is 33554432"),
        ({"num_pages": 1.0}, TypeError, "num_pages has type float"),
        ({"page_size": 0}, ValueError, "page_size is 0, expected 1 to"),
        ({"format": "fp8"}, ValueError, "format is 'fp8', expected 'v32' or 'v4'"),
        ({"device": "meta"}, ValueError, "device is meta"),
    ]:
        with pytest.raises(error, match=f"^new_mla_cache: {message}"):
            kvsieve.new_mla_cache(**{"num_pages": 1} | arguments)


@EITHER_PACKING
def test_a_tokens_bytes_are_where_the_format_says(backend, format):
    """Each group is 448, -1, 2 and then zeros, times a power of two of its own. Slot 11 is token 2 of page 1."""
    groups, size = (4, 128) if format == "v32" else (7, 64)
    scales, halves = [2.0 ** (group - 2) for group in range(groups)], [float(value) for value in range(64)]
    token = [scale * value for scale in scales for value in [448, -1, 2] + [0] * (size - 3)] + halves
    codes = bytes([0x7E, 0xB8, 0x40] + [0] * (size - 3)) * groups
    half_bytes = b"".join(struct.pack("<f", value)[2:] for value in halves)

    cache, memory = filled_cache(backend.device, format)
    expected, page = bytearray([FILLER] * len(memory)), cache.stride(0)
    if format == "v32":
        expected[page + 2 * 656 : page + 3 * 656] = codes + struct.pack("<4f", *scales) + half_bytes
    else:
        expected[page + 2 * 576 : page + 3 * 576] = codes + half_bytes
        expected[page + 9 * 576 + 2 * 8 : page + 9 * 576 + 3 * 8] = bytes([*range(125, 132), 0])
    tokens, slots = torch.tensor([token], device=backend.device), torch.tensor([11], device=backend.device)
    kvsieve.store_mla_tokens(cache, *split(tokens), slots)
    assert bytes(memory.tolist()) == expected

    # The reference reads them back: attention over one token gives its latent values, and one logit.
    query = torch.ones(1, 1, len(token), dtype=torch.bfloat16, device=backend.device)
    out, lse = exact(SparseBatch(format, *split(query), cache, None, slots[None], 1.0), natural_lse=True)
    assert (out.flatten().tolist(), float(lse)) == (token[:512], sum(token))
    assert kvsieve.gather_mla_tokens(cache, slots).tolist() == [token]


@pytest.mark.parametrize("format", V41_FORMATS)
def test_a_v41_tokens_bytes_are_where_the_format_says(backend, format):
    """Each group has a scale of its own. In FP4, 5 and 0.25 are ties."""
    if "fp4" in format:
        scales, start, stored = [1 + group % 8 / 8 for group in range(32)], [6, -1, 5, 0.25], [6, -1, 4, 0]
        codes, scale_bytes = bytes([0xA7, 0x06] + [0] * 6) * 32, bytes(range(0x38, 0x40)) * 4
    else:
        scales, start, stored = [2.0 ** (group - 2) for group in range(16)], [448, -1, 17], [448, -1, 16]
        codes, scale_bytes = bytes([0x7E, 0xB8, 0x58] + [0] * 29) * 16, bytes(range(125, 141))
    zeros = [0] * (512 // len(scales) - len(start))
    token, held = ([scale * value for scale in scales for value in first + zeros] for first in (start, stored))

    cache, memory = filled_cache(backend.device, format)
    expected, page = bytearray([FILLER] * len(memory)), cache.stride(0)
    first = page + 2 * (cache.shape[-1] if "new" in format else len(codes))
    scales_at = first + len(codes) if "new" in format else page + 9 * len(codes) + 2 * len(scales)
    expected[first : first + len(codes)], expected[scales_at : scales_at + len(scales)] = codes, scale_bytes
    slots = torch.tensor([11], device=backend.device)
    kvsieve.store_mla_tokens(cache, torch.tensor([token], device=backend.device), None, slots, format=format)
    assert bytes(memory.tolist()) == expected
    for module in (kvsieve, reference):
        assert module.gather_mla_tokens(cache, slots, format=format).tolist() == [held]


@pytest.mark.parametrize("format", V41_FORMATS)
@FEW_OR_MANY_HEADS
def test_attention_to_one_v41_token_gives_every_code_and_scale_exactly(backend, format, heads):
    """Each row has a token of random bytes, without NaN and with scales that bfloat16's normal numbers hold."""
    cache = kvsieve.new_mla_cache(10, 20, format=format, device=backend.device)
    for part, is_codes in zip(token_parts(cache, format), (True, False), strict=True):
        low, high = (0, 256) if is_codes or "fp4" in format else (64, 192)
        part.copy_(torch.randint(low, high, part.shape, generator=seeded("cpu", 0)))
        part.masked_fill_((part % 128 == 127) & (is_codes != ("fp4" in format)), 1)
    slots = torch.arange(200, device=backend.device)
    queries = torch.zeros(200, heads, 512, dtype=torch.bfloat16, device=backend.device)
    out, _ = kvsieve.sparse_mla_attention(queries, None, cache, None, slots[:, None], 1.0, format=format)
    assert torch.equal(out.double(), reference.gather_mla_tokens(cache, slots, format=format)[:, None].expand_as(out))


@pytest.mark.parametrize("format", V41_FORMATS)
def test_no_call_guesses_a_v41_format(backend, format):
    (cache, memory), width = filled_cache(backend.device, format), 288 if "fp4" in format else 528
    slots, tokens = torch.arange(3, device=backend.device), normal(backend.device, 3, 512).bfloat16()
    names, other = ("'v41_fp4' or 'v41_fp4_new'", "v41") if "fp4" in format else ("'v41' or 'v41_new'", "v41_fp4")
    cases = [
        ({"format": None}, ValueError, f"format is missing, expected {names} since the {width} bytes of a token"),
        ({"format": other}, ValueError, f"bytes a token, since format is '{other}'"),
        ({"format": "V41"}, ValueError, "format is 'V41', expected 'v32' or 'v4' or 'v41' or"),
        ({"format": 41}, TypeError, "format has type int, expected a str"),
    ]
    queries = {"q_nope": tokens[:, None], "q_pe": None, "ckv": cache, "kpe": None, "sm_scale": 1.0}
    for call, arguments in [
        (kvsieve.store_mla_tokens, {"cache": cache, "ckv": tokens, "kpe": None, "slots": slots}),
        (kvsieve.gather_mla_tokens, {"cache": cache, "slots": slots}),
        (kvsieve.copy_mla_tokens, {"cache": cache, "source": cache.clone(), "slots": slots, "source_slots": slots}),
        (kvsieve.sparse_mla_attention, queries | {"slots": slots[:, None]}),
    ]:
        for change, error, message in cases:
            with pytest.raises(error, match=f"^{call.__name__}: .*{message}"):
                call(**arguments | change)
    with pytest.raises(ValueError, match=f"only sparse_mla_attention reads {names}"):
        kvsieve.mla_attention(**queries, q_indptr=None, kv_indptr=None, kv_indices=slots[:, None], kv_lens=slots)

    v4, _ = filled_cache(backend.device, "v4")
    both = queries | {"slots": slots[:, None], "format": format, "extra_ckv": cache, "extra_slots": slots[:, None]}
    cases = [
        ({}, "extra_format is missing"),
        ({"extra_ckv": v4}, "expected tokens in the format of ckv, or in another of DeepSeek-V4.1's"),
        ({"ckv": v4, "format": None, "extra_format": format}, "expected tokens in the format of ckv"),
        ({"extra_ckv": None, "extra_slots": None, "extra_format": format}, "got extra_format without extra_ckv"),
        ({"ckv": v4}, f"expected a packed cache of {width} bytes a token"),
    ]
    for change, message in cases:
        with pytest.raises(ValueError, match=message):
            kvsieve.sparse_mla_attention(**both | change)
    assert (memory == FILLER).all()


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["v32", "v32_pow2", "v4", *V41_FORMATS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_bytes_are_those_of_the_reference(backend, format, dtype):
    spec, num_pages = FORMATS[format], 300 if backend.is_gpu else 4
    count = num_pages * 9 - 1
    sizes = (3 * normal(backend.device, count, spec.dim // 64, seed=1)).exp().repeat_interleave(64, dim=1)
    tokens = (normal(backend.device, count, spec.dim) * sizes).to(dtype)
    slots = normal(backend.device, count, seed=2).argsort() + 1
    check_store(spec.packing, *split(tokens), slots, num_pages=num_pages, power_of_two_scales=format == "v32_pow2")


@EVERY_PACKING
@pytest.mark.parametrize("power_of_two_scales", [False, True])
def test_zeros_outliers_ties_and_values_that_are_not_finite(backend, format, power_of_two_scales):
    tokens = normal(backend.device, 10, FORMATS[format].dim)
    tokens[0], tokens[1] = 0.0, -0.0
    tokens[2] *= 1e-7
    tokens[3] *= 1e-41
    for row, value in enumerate([3.4e38, math.inf, -math.inf, math.nan, -math.nan], start=4):
        tokens[row, [3, 200, -1]] = value
    codes = torch.arange(127, device=backend.device).byte().view(torch.float8_e4m3fn).float()
    tokens[9, :128] = 448
    tokens[9, 1:127] = (codes[:-1] + codes[1:]) / 2
    tokens[9, 0], tokens[9, -2:] = -448, tokens.new_tensor([1 + 2**-8, 1 + 3 * 2**-8])
    slots = torch.arange(10, device=backend.device)
    check_store(format, *split(tokens), slots, power_of_two_scales=power_of_two_scales)


@EITHER_PACKING
def test_spellings(backend, format):
    tokens = normal(backend.device, 5, FORMATS[format].dim).bfloat16()
    slots = torch.tensor([35, 0, 9, 8, 20], device=backend.device)
    expected = check_store(format, *split(tokens), slots, power_of_two_scales=True)
    for index, (values, indices, view) in enumerate(
        [
            (spread(tokens), spread(slots.int()), lambda cache: cache[:, :, 0]),
            (transposed(tokens), slots[:, None], lambda cache: cache.view(torch.int8)),
            (torch.nn.Parameter(tokens[:, None]), slots.int(), lambda cache: cache.view(torch.float8_e4m3fn)),
        ]
    ):
        cache, memory = filled_cache(backend.device, format)
        kvsieve.store_mla_tokens(view(cache), *split(values), indices, power_of_two_scales=True)
        assert torch.equal(memory.cpu(), expected), f"spelling {index}"


@pytest.mark.sanitizer
@EVERY_PACKING
def test_slots_outside_the_cache_are_skipped(backend, format):
    tokens = normal(backend.device, 6, FORMATS[format].dim)
    slots = torch.tensor([-1, 36, 2**32 + 1, -(2**32), 2**31 - 1, -2], device=backend.device)
    assert (check_store(format, *split(tokens), slots) == FILLER).all()
    assert (check_store(format, *split(tokens[:0]), slots[:0]) == FILLER).all()
    slots[2] = 35
    assert (check_store(format, *split(tokens), slots.clamp(min=-5).int()) != FILLER).any()


def test_bad_arguments_write_nothing(backend, monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    (cache, _), (v4, v4_memory) = (filled_cache(backend.device, format) for format in ("v32", "v4"))
    (ckv, kpe), slots = split(normal(backend.device, 3, 576)), torch.arange(3, device=backend.device)
    cases = [
        ({"cache": ckv}, TypeError, "cache has dtype float32, expected uint8, int8 or float8_e4m3fn"),
        ({"cache": cache[..., :132]}, ValueError, "cache has shape [4, 9, 1, 132], expected [pages, page_size, 1, n]"),
        ({"cache": v4}, ValueError, "kpe is given, expected none since cache holds V4's tokens"),
        ({"kpe": None}, ValueError, "kpe is missing, expected it since cache holds V3.2's tokens"),
        ({"ckv": ckv[:, :448]}, ValueError, "ckv has shape [3, 448], expected [n, 512]"),
        ({"kpe": kpe.half()}, TypeError, "kpe has dtype float16, expected float32"),
        ({"kpe": kpe[:2]}, ValueError, "kpe has shape [2, 64], expected [3, 64] to match ckv [3, 512]"),
        ({"slots": slots[:2]}, ValueError, "slots has shape [2], expected [3] to match ckv"),
        ({"slots": slots * 18}, ValueError, "row 2: slots[2] is 36, expected -1 or one of the cache's 36 slots"),
        ({"slots": -slots}, ValueError, "row 2: slots[2] is -2"),
    ]
    check_refusals(kvsieve.store_mla_tokens, {"cache": cache, "ckv": ckv, "kpe": kpe, "slots": slots}, cases)
    assert (v4_memory == FILLER).all()


def check_gather(cache, slots, **keywords):
    """The product of a code and its scale is rounded to float32, and then to bfloat16."""
    got = kvsieve.gather_mla_tokens(cache, slots, **keywords)
    assert_same(
        got.cpu(), reference.gather_mla_tokens(cache.cpu(), slots.cpu(), **keywords).float().bfloat16(), "tokens"
    )
    return got


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["v32", "v32_pow2", "v4", *V41_FORMATS])
@pytest.mark.parametrize("page_size", [1, 9, 64])
def test_gathered_tokens_are_those_of_the_reference(backend, page_size, format):
    """Every fifth slot is NaN."""
    cache, _ = make_cache(backend.device, format, 200, page_size)
    num_slots = len(cache) * page_size
    outside = torch.tensor([-1, num_slots, 2**32 + 1, -(2**32), 2**31 - 1], device=backend.device)
    slots = torch.cat([normal(backend.device, num_slots).argsort(), outside, outside.new_full((2,), 7)])
    assert (check_gather(cache, slots, format=FORMATS[format].told)[num_slots:-2] == 0).all()


@EITHER_PACKING
def test_every_code_is_gathered(backend, format):
    cache = kvsieve.new_mla_cache(1, 1, format=format, device=backend.device)
    slots = torch.tensor([0], device=backend.device)
    kvsieve.store_mla_tokens(cache, *split(normal(backend.device, 1, FORMATS[format].dim)), slots)
    cache[0, 0, 0, :256] = torch.arange(256, device=backend.device)
    assert check_gather(cache, slots)[0].isnan().nonzero().flatten().tolist() == [0x7F, 0xFF]


@EITHER_PACKING
def test_spellings_of_a_gather(backend, format):
    cache, _ = make_cache(backend.device, format, 36, 9)
    slots = torch.tensor([34, 1, 9, -1, 21], device=backend.device)
    expected = check_gather(cache, slots)
    whole = marked(expected, 7, FORMATS[format].dim + 16)
    out = whole[1:-1, 8:-8]
    assert kvsieve.gather_mla_tokens(cache[:, :, 0].view(torch.int8), spread(slots.int())[:, None], out=out) is out
    assert torch.equal(out, expected)
    out.fill_(MARKER)
    assert (whole == MARKER).all()
    assert check_gather(cache, slots[:0]).shape == (0, FORMATS[format].dim)
    assert (kvsieve.gather_mla_tokens(cache[:0], slots) == 0).all()


def test_bad_arguments_of_a_gather(backend, monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    (cache, _), slots = make_cache(backend.device, "v32", 36, 9), torch.arange(-1, 2, device=backend.device)
    out = marked(cache, 3, 576, dtype=torch.bfloat16)
    cases = [
        ({"cache": out}, TypeError, "cache has dtype bfloat16, expected uint8, int8 or float8_e4m3fn"),
        ({"cache": cache[..., :132]}, ValueError, "cache has shape [4, 9, 1, 132]"),
        ({"slots": slots.expand(2, 3), "out": None}, ValueError, "slots has shape [2, 3], expected [n]"),
        ({"slots": slots * 36}, ValueError, "row 0: slots[0] is -36, expected -1 or one of the cache's 36 slots"),
        ({"out": out.half()}, TypeError, "out has dtype float16, expected bfloat16"),
        ({"out": out[:, :512]}, ValueError, "out has shape [3, 512], expected [3, 576]"),
    ]
    if backend.is_gpu:
        cases.append(({"out": out.new_empty(3, 584)[:, 4:-4]}, ValueError, "out starts 8 bytes past a multiple of 16"))
    check_refusals(kvsieve.gather_mla_tokens, {"cache": cache, "slots": slots, "out": out}, cases)
