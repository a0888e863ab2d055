"""The engines' layouts give the same bits, and bad arguments are named."""

import pytest
import torch

import kvsieve
from support.attention_checks import assert_identical, bad_value, check, check_refusals, marked_outputs, run
from support.attention_inputs import spread, transposed
from support.gqa_inputs import make_block_batch, make_slot_batch
from support.routes import A100, kernels


@pytest.mark.parametrize("dtypes", ["bf16", "f16_fp8"])
def test_the_engines_layouts(backend, dtypes):
    batch = make_slot_batch(backend.device, 3, 250, dtypes=dtypes, counts=True)
    expected, dtype = check(batch), batch.keys.dtype
    keys, values = (cache.view(torch.uint8) for cache in (batch.keys, batch.values))
    layouts = {
        "heads before slots": [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (keys, values)],
        "both on one page": torch.stack([keys, values], dim=1).unbind(1),
        "a value after each key": torch.cat([keys, values], dim=3).chunk(2, dim=3),
        "pages of one": [cache.flatten(0, 1)[:, None] for cache in (keys, values)],
    }
    for name, (keys, values) in layouts.items():
        assert_identical(run(batch.replace(keys=keys.view(dtype), values=values.view(dtype))), expected, name)
    for slots in (spread(batch.slots.long()), batch.slots[:, None], batch.slots[:, None].expand(3, 2, 250)):
        assert_identical(run(batch.replace(q=transposed(batch.q), slots=slots)), expected, slots.shape)


def test_a_scale_is_a_number_or_a_tensor(backend):
    batch = make_slot_batch(backend.device, 2, 40, dtypes="bf16_fp8")
    expected, scale = check(batch.replace(k_scale=2, v_scale=0.75)), torch.tensor(0.75, device=backend.device)
    for v_scale in (scale, scale[None], scale.expand(2), spread(scale.repeat(2))):
        assert_identical(run(batch.replace(k_scale=2.0, v_scale=v_scale)), expected, v_scale.shape)
    check(batch.replace(k_scale=None, v_scale=batch.k_scale))


def test_bad_arguments_of_slots(backend, monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    batch = make_slot_batch(backend.device, 3, 20, dtypes="bf16_fp8", counts=True)
    q, keys, pages = batch.q, batch.keys, len(batch.keys)
    arguments, halves = batch.arguments | marked_outputs(batch), keys.bfloat16()
    cases = [
        ({"q": q[:, :, :64]}, ValueError, "q has shape [3, 12, 64], expected [rows, heads, 128 or 256]"),
        ({"q": q[:, :11]}, ValueError, f"keys has shape [{pages}, 6, 2, 128], expected a number of key heads that"),
        ({"keys": keys.half()}, TypeError, "keys has dtype float16, expected bfloat16 or float8_e4m3fn"),
        ({"values": halves}, TypeError, "values has dtype bfloat16, expected float8_e4m3fn"),
        ({"values": keys[1:]}, ValueError, f"values has shape [{pages - 1}, 6, 2, 128], expected [{pages}, 6, 2, 128]"),
        ({"keys": halves, "values": halves}, ValueError, "k_scale is given, expected none since keys is not in float8"),
        ({"v_scale": 0.0}, ValueError, "v_scale is 0, expected a positive and finite number"),
        ({"v_scale": "1"}, TypeError, "v_scale has type str"),
        ({"k_scale": batch.k_scale.repeat(2)}, ValueError, "k_scale has shape [4], expected [2]"),
        (
            {"slots": batch.slots[:, None].expand(3, 12, 20)},
            ValueError,
            "slots has shape [3, 12, 20], expected [3, 2, k]",
        ),
        bad_value(arguments, "slots", (0, 4), 6 * pages, f"row 0: entry 4 of slots for key head 0 is {6 * pages}"),
        bad_value(arguments, "slot_counts", 1, 21, "row 1: slot_counts[1] is 21"),
    ]
    check_refusals(kvsieve.sparse_attention, arguments, cases)


def test_bad_arguments_of_blocks(backend, monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    batch = make_block_batch(backend.device, [(2, 100), (1, 30)], 3, 32)
    arguments, odd = batch.arguments | marked_outputs(batch), batch.keys[:, :12]
    cases = [
        ({"block_size": 0}, ValueError, "block_size is 0, expected 1 to"),
        ({"block_size": 2**23}, ValueError, "blocks has shape [3, 2, 3], expected at most 2 of them in a row"),
        (
            {"keys": odd, "values": odd},
            ValueError,
            "keys has shape [16, 12, 2, 128], expected a page size that is a power",
        ),
        ({"seq_lens": batch.seq_lens[:2]}, ValueError, "seq_lens has shape [2], expected [3]"),
        bad_value(
            arguments,
            "blocks",
            (2, 1, 0),
            1,
            "row 2: entry 0 of blocks for key head 1 is 1, expected -1 or one of the 1",
        ),
        bad_value(arguments, "seq_lens", 0, 129, "row 0: seq_lens[0] is 129"),
        bad_value(arguments, "block_table", (1, 1), -1, "row 2: block_table[1, 1] is -1"),
        bad_value(arguments, "q_indptr", 1, 4, "q_indptr[1] is row 4"),
    ]
    check_refusals(kvsieve.block_sparse_attention, arguments, cases)


def test_a_small_batch_is_split_and_a_large_one_is_not():
    def launches(**sizes):
        card = kvsieve.Card(compute_capability=90, num_sms=132)
        return kvsieve.route("sparse_attention", card=card, heads=64, key_heads=4, k=2048, **sizes)

    assert [launch.kernel for launch in launches(rows=1)] == ["gqa_kernel", "merge_partials_kernel"]
    assert launches(rows=1)[0].choices == {"blocks": 128, "pieces": 32, "warps": 4}
    assert [launch.choices["pieces"] for launch in launches(rows=4096) + launches(rows=1, batch_invariant=True)] == [
        1,
        1,
    ]


def test_only_a_prompt_on_hopper_is_attended_block_by_block():
    sizes = {"rows": 294, "heads": 8, "key_heads": 2, "k": 640, "requests": 5}
    assert kernels("block_sparse_attention", **sizes) == ["list_readers", *["by_block", "merge_picks"] * 2]
    for other in ({"requests": 74}, {"rows": 255}, {"block_size": 64}, {"batch_invariant": True}, {"card": A100}):
        assert kernels("block_sparse_attention", **sizes | other) == ["gqa"]
    slabs = kernels("block_sparse_attention", rows=1200, heads=16, k=33 * 128, requests=2).count("list_readers")
    assert slabs == 2
