"""The reference, which the other tests trust, against plain Python on the cache's bytes."""

import math
import struct

import pytest
import torch

from kvsieve import reference
from support.checks import run_topk
from support.inputs import FORMATS, make_batch, make_prefill

CPU = torch.device("cpu")


def e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    size = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9
    return -size if byte & 0x80 else size


def fnuz(byte):
    return math.copysign(240, 0x80 - byte) if byte & 0x7F == 0x7F else e4m3(byte) / 2


def fp4(values, scales):
    codes = [values[d // 2] >> 4 * (d % 2) & 15 for d in range(128)]
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    return [(-1) ** (code >> 3) * sizes[code & 7] * 2.0 ** (scales[d // 32] - 127) for d, code in enumerate(codes)]


def plain_vectors(batch, row, page, t):
    """Returns a row's heads, key t of a page, and the scale outside the dot product."""
    heads, n = batch.q[row].view(torch.uint8).tolist(), batch.page_size
    if batch.is_fp4:
        scales = [struct.pack("<i", word) for word in batch.q_scales[row].tolist()]
        return list(map(fp4, heads, scales)), fp4(page[64 * t :], page[64 * n + 4 * t :]), 1.0
    number = fnuz if batch.q.dtype == torch.float8_e4m3fnuz else e4m3
    if batch.layout == "preshuffled":
        key = [page[2048 * (t // 16) + 256 * (d // 16) + 16 * (t % 16) + d % 16] for d in range(128)]
    else:
        key = page[128 * t : 128 * t + 128]
    (scale,) = struct.unpack_from("<f", page, 128 * n + 4 * t)
    return [list(map(number, head)) for head in heads], list(map(number, key)), scale


def plain_score(batch, row, line, position):
    page = bytes(batch.cache[batch.block_table[line, position // batch.page_size]].flatten().tolist())
    heads, key, scale = plain_vectors(batch, row, page, position % batch.page_size)
    total = 0.0
    for head, weight in zip(heads, batch.weights[row].tolist(), strict=True):
        total += weight * max(0.0, sum(a * b for a, b in zip(head, key, strict=True)))
    return scale * total


@pytest.mark.parametrize(
    ("format", "page_size"), [("fp8", 1), ("fp8", 16), ("fp4", 1), *[(f, 32) for f in FORMATS[1:]]]
)
def test_scores_and_picks(format, page_size):
    batch = make_batch(CPU, [40, 3, 17, 9], heads=4, page_size=page_size, format=format, rows_per_request=[2, 0, 1])
    batch = batch.replace(block_table=batch.block_table.flip(0), table_rows=batch.ints([2, 1, 0]))
    scores = batch.call(reference.index_scores)
    picks = run_topk(batch, 5, function=reference.index_topk)
    for row, (line, length) in enumerate([(2, 40), (2, 3), (0, 17), (None, 0)]):
        plain = [plain_score(batch, row, line, position) for position in range(length)]
        assert scores[row].tolist() == pytest.approx(plain + [-math.inf] * (batch.table_keys - length), rel=1e-10)
        best = sorted(sorted(range(length), key=plain.__getitem__, reverse=True)[:5])
        slots = [int(batch.block_table[line, pick // page_size]) * page_size + pick % page_size for pick in best]
        padding = [-1] * (5 - len(best))
        assert (picks.positions[row].tolist(), picks.slots[row].tolist()) == (best + padding, slots + padding)


@pytest.mark.parametrize(
    ("power_of_two_scales", "amax", "scale", "code"),
    [(False, 896.0, 2.0, 0x7E), (True, 896.0, 2.0, 0x7E), (False, 1344.0, 3.0, 0x7E), (True, 1280.0, 4.0, 0x7A)],
)
def test_stored_bytes(power_of_two_scales, amax, scale, code):
    cache, key = reference.new_cache(2, 4), torch.zeros(1, 128)
    key[0, 3], key[0, 9] = amax, -scale
    reference.store_keys(cache, key, torch.tensor([6]), power_of_two_scales=power_of_two_scales)
    page = bytearray(4 * 132)
    page[2 * 128 + 3], page[2 * 128 + 9] = code, 0xB8
    struct.pack_into("<f", page, 4 * 128 + 2 * 4, scale)
    assert bytes(cache.flatten().tolist()) == bytes(4 * 132) + page


@pytest.mark.parametrize("format", FORMATS)
def test_flat_calls_agree_with_paged_ones(format):
    paged = make_prefill(CPU, [40, 3, 0], [17], heads=4, page_size=16, format=format)
    flat = paged.flat()
    scores, by_key = paged.call(reference.index_scores, max_seq_len=40), flat.call(reference.index_scores)
    assert torch.equal(flat.call(reference.index_scores, max_seq_len=40), scores)
    for row, (start, end) in enumerate(zip(flat.starts.tolist(), flat.ends.tolist(), strict=True)):
        seen = scores[row, : end - start].tolist()
        assert by_key[row].tolist() == [-math.inf] * start + seen + [-math.inf] * (len(flat.keys) - end)

    picks = run_topk(paged, 5, function=reference.index_topk)
    got = run_topk(flat, 5, function=reference.index_topk, offsets=flat.ints([100] * 4))
    assert torch.equal(got.slots, torch.where(picks.positions < 0, -1, picks.positions + 100))
    assert torch.equal(got.scores, picks.scores)


def test_stored_fp4_bytes():
    cache, key = reference.new_cache(2, 4, format="fp4"), torch.zeros(1, 128)
    key[0, :8] = torch.tensor([12.0, -1.0, 0.5, 1.5, 2.5, 5.0, 7.0, 10.0])  # a scale of 2; the last six are ties
    key[0, 33], key[0, 127] = -6.5, math.nan
    reference.store_keys(cache, key, torch.tensor([6]))
    page = bytearray(4 * 68)
    page[2 * 64 : 2 * 64 + 4], page[2 * 64 + 16] = [0x97, 0x20, 0x42, 0x66], 0xD0
    page[4 * 64 + 2 * 4 : 4 * 64 + 3 * 4] = [128, 128, 112, 255]
    assert bytes(cache.flatten().tolist()) == bytes(4 * 68) + page
