"""DeepSeek-V4.1's index keys and queries: a key for each few tokens, and its roundings."""

import re

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import raise_faults
from support.prepare_inputs import (
    DTYPES,
    V4,
    assert_same_bytes,
    assert_same_queries,
    check_step,
    dequantised_keys,
    make_step,
)

V41 = {"layer_norm": False, "interleaved": True, "last": True, "hadamard": False, "v41_rounding": True}
REQUESTS = [(0, 9), (5, 12), (126, 3), (7, 0), (1, 1), (2, 1)]


@pytest.mark.sanitizer
@pytest.mark.parametrize(("format", "dtype"), [("fp4", "bfloat16"), ("fp4", "float32"), ("fp8", "float16")])
@pytest.mark.parametrize("ratio", [1, 2, 128])
def test_the_last_token_of_each_key_stores_it(backend, format, dtype, ratio):
    step = make_step(backend.device, REQUESTS, format=format, dtype=DTYPES[dtype], **V41)
    keys = sum((first + count) // ratio - first // ratio for first, count in REQUESTS)
    assert check_step(step, tokens_per_key=ratio) == keys


def test_a_key_has_the_rope_of_its_first_token(backend):
    pairs, singles = (make_step(backend.device, [(0, 8)], **V41 | {"v41_rounding": False}) for _ in range(2))
    pairs.run_keys(tokens_per_key=2)
    slots = pairs.by_slots().slots[:4]
    singles.by_slots().replace(keys=pairs.keys[1::2], positions=pairs.positions[::2], slots=slots).run_keys()
    assert_same_bytes(pairs.cache, singles.cache, "cache")


def test_only_the_slots_of_last_tokens_are_written(backend):
    assert check_step(make_step(backend.device, [(3, 8)], **V41).by_slots(), tokens_per_key=2) == 4


@pytest.mark.parametrize("rows", [3, 70, 700])  # a GPU's three ways to share a query among lanes
def test_the_bytes_are_those_of_the_models_steps_in_bfloat16(backend, rows):
    """Values of +-1 make the norm's sum exact, so every other rounding must agree."""
    step = make_step("cpu", [(1000, rows)], heads=32, format="fp4", **V41)
    step.keys.copy_(torch.where(step.keys > 0.5, 1, -1))
    step.norm = step.norm._replace(eps=1e-20)
    got = step.copy(backend.device)
    prepared = got.run(tokens_per_key=2)

    def rope(values, positions):
        cos, sin = step.rotation.table[positions.long()].view(rows, *[1] * (values.ndim - 2), 32, 2).unbind(-1)
        x, y = values[..., 64::2].float(), values[..., 65::2].float()
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=-1).flatten(-2)
        return torch.cat([values[..., :64], turned.bfloat16()], dim=-1)

    keys = rope((step.keys * step.norm.weight).bfloat16(), step.positions // 2 * 2)
    slots = step.replace(positions=step.positions // 2).by_slots().slots
    reference.store_keys(step.cache, keys[1::2], slots[1::2])
    assert_same_bytes(got.cache, step.cache, "cache")
    q = rope(step.q, step.positions)
    still = step.replace(q=q, positions=torch.zeros_like(step.positions)).run_queries(reference)
    assert_same_bytes(prepared.q[0], still[0][0], "queries")
    assert_same_bytes(prepared.q[1], still[0][1], "scales")


def test_fp4_scales_go_down_to_the_smallest_normal_float(backend):
    step = make_step(backend.device, [(0, 1)], heads=3, format="fp4", **V41)
    step.q[0] = torch.tensor([0, 6 * 2.0**-126, 6 * 2.0**-40])[:, None]
    step.norm.weight.fill_(2.0**-60)
    step.keys.fill_(1)
    values, scales = step.run().q
    assert scales.tolist() == [[0x01010101, 0x01010101, 0x57575757]]
    assert values[0, :, 0].tolist() == [0, 0x77, 0x77]
    assert dequantised_keys(step.cache)[step.by_slots().slots].unique().tolist() == [2.0**-60]


def test_one_launch_writes_the_bytes_of_two(backend):
    together, apart = (make_step(backend.device, REQUESTS, format="fp4", **V41) for _ in range(2))
    apart.run_keys(tokens_per_key=2)
    assert_same_queries(together.run(tokens_per_key=2), apart.run_queries(tokens_per_key=2))
    assert_same_bytes(together.cache, apart.cache, "cache")


def test_the_table_needs_a_page_for_each_key_and_not_each_token(backend):
    step = make_step(backend.device, [(31, 3)], **V41)
    step = step.replace(block_table=step.block_table[:, :1])
    assert check_step(step.replace(positions=step.positions - 1), tokens_per_key=2) == 1
    with pytest.raises(ValueError, match="position 33 is past its line of block_table"):
        step.run_keys(tokens_per_key=2)
        raise_faults(backend.device)


@pytest.mark.parametrize(
    ("settings", "ratio", "message"),
    [
        (V41 | {"hadamard": True}, None, "got v41_rounding and hadamard"),
        (V4 | V41, None, "got v41_rounding and a compressor"),
        (V4, 2, "tokens_per_key is 2, expected 4 with a compressor"),
        *((V41, ratio, f"tokens_per_key is {ratio}, expected a power of two") for ratio in (0, -2, 3, 256)),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, ratio, message):
    step = make_step("cpu", [(0, 8)], **settings)
    before = step.cache.clone()
    for run in (step.run, step.run_keys):
        with pytest.raises(ValueError, match=re.escape(message)):
            run(kvsieve, tokens_per_key=ratio)
    assert torch.equal(step.cache, before)
