"""rotate_heads turns attention's queries, and turns its output back."""

import re

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import raise_faults
from support.inputs import seeded
from support.prepare_inputs import DTYPES, NUM_POSITIONS, assert_same_bytes, indices, planar, table_on

POSITIONS = [0, 1, 4095, -1, 77]


def make_heads(device, heads=7, dtype=torch.bfloat16):
    values = 3 * torch.randn(len(POSITIONS), heads, 512, generator=seeded("cpu"))
    return values.to(device, dtype), indices(device, POSITIONS), table_on(device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keywords", [{}, {"inverse": True}, {"eps": 1e-6}], ids=["plain", "inverse", "norm"])
def test_it_matches_the_reference_and_gives_the_same_bytes_in_place(backend, dtype, keywords):
    heads, positions, table = make_heads(backend.device, dtype=DTYPES[dtype])
    got = kvsieve.rotate_heads(heads, positions, table, **keywords)
    wanted = reference.rotate_heads(heads, positions, table, **keywords)
    torch.testing.assert_close(got.double(), wanted, rtol=torch.finfo(heads.dtype).eps, atol=1e-5)
    assert_same_bytes(got, kvsieve.rotate_heads(*make_heads("cpu", dtype=DTYPES[dtype]), **keywords), "devices")

    padded = torch.ones_like(heads).repeat(1, 2, 2)
    view = padded[:, :7, 512:].copy_(heads)
    assert kvsieve.rotate_heads(view, positions, planar(table), out=view, **keywords) is view
    assert_same_bytes(view, got, "in place")
    assert (padded[:, 7:] == 1).all() and (padded[:, :, :512] == 1).all()


def test_the_inverse_undoes_the_rope_of_prepare_mla(backend):
    heads, positions, table = make_heads(backend.device, dtype=torch.float32)
    turned, cache = heads.clone(), heads.new_zeros(1, 8, 512, dtype=torch.bfloat16)
    last, slots = turned[:, :, 448:], torch.full_like(positions, -1)
    kvsieve.prepare_mla(
        last, cache, heads[:, 0], None, positions, None, None, table, interleaved=True, slots=slots, out=last
    )
    assert_same_bytes(kvsieve.rotate_heads(heads, positions, table), turned, "heads")
    torch.testing.assert_close(kvsieve.rotate_heads(turned, positions, table, inverse=True), heads)


def test_a_position_past_the_table_raises_unless_its_row_has_no_request(backend):
    heads, positions, table = make_heads(backend.device)
    positions[4] = NUM_POSITIONS
    kvsieve.rotate_heads(heads, positions, table, q_indptr=indices(backend.device, [0, 4]))
    raise_faults(backend.device)
    with pytest.raises(ValueError, match=f"row 4: position {NUM_POSITIONS} is past the RoPE table"):
        kvsieve.rotate_heads(heads, positions, table)
        raise_faults(backend.device)


def test_no_rows_give_no_result(backend):
    heads, positions, table = make_heads(backend.device)
    assert kvsieve.rotate_heads(heads[:0], positions[:0], table).shape == (0, 7, 512)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda heads: {"eps": 0.0}, "eps is 0, expected a positive float32"),
        (lambda heads: {"heads": heads[:, :, :64]}, "heads has shape [5, 7, 64], expected [rows, heads, 512]"),
        (lambda heads: {"heads": heads[:, :3], "out": heads[:, 1:4]}, "out and heads overlap"),
    ],
)
def test_bad_arguments_are_named(change, message):
    heads, positions, table = make_heads("cpu")
    with pytest.raises(ValueError, match=re.escape(f"rotate_heads: {message}")):
        kvsieve.rotate_heads(**{"heads": heads, "positions": positions, "table": table} | change(heads))
