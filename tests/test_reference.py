"""The reference, which the other tests trust, against plain Python on the cache's bytes."""

import math
import struct

import pytest
import torch

from checks import run_topk
from inputs import make_batch
from kvsieve import reference

CPU = torch.device("cpu")


def e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    size = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9
    return -size if byte & 0x80 else size


def plain_score(batch, row, line, position):
    page_size = batch.page_size
    page = bytes(batch.cache[batch.block_table[line, position // page_size]].flatten().tolist())
    offset = position % page_size
    key = [e4m3(byte) for byte in page[128 * offset : 128 * offset + 128]]
    (scale,) = struct.unpack_from("<f", page, 128 * page_size + 4 * offset)
    total = 0.0
    for head, weight in zip(batch.q[row].view(torch.uint8).tolist(), batch.weights[row].tolist(), strict=True):
        total += weight * max(0.0, sum(e4m3(byte) * value for byte, value in zip(head, key, strict=True)))
    return scale * total


@pytest.mark.parametrize("page_size", [1, 16])
def test_scores_and_picks(page_size):
    batch = make_batch(CPU, [40, 3, 17, 9], heads=4, page_size=page_size, rows_per_request=[2, 0, 1])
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
