"""Contract points 6 and 7 for the preparation calls: bad arguments are named, and bad values do no harm."""

import contextlib
import math
import re

import pytest
import torch

import kvsieve
from support.checks import raise_faults
from support.inputs import every_other
from support.prepare_inputs import (
    NUM_POSITIONS,
    assert_same_bytes,
    assert_same_memory,
    check_step,
    flattened,
    garbage_indices,
    indices,
    make_step,
)

REQUESTS = [(0, 9), (30, 1), (13, 20)]
COMPRESSED = pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])


def change(name, edit):
    """Edits a field of a step, or one of its groups' such as "norm.weight"."""

    def changed(step):
        group, _, field = name.partition(".")
        value = getattr(step, group)
        return step.replace(**{group: value._replace(**{field: edit(getattr(value, field))}) if field else edit(value)})

    return changed


BAD_ARGUMENTS = [
    ("q", lambda q: q[:, :, :64], ValueError, "q has shape [30, 3, 64], expected [rows, heads, 128]"),
    ("q", lambda q: q[:, 0], ValueError, "q has shape [30, 128]"),
    ("q", lambda q: q[:, :1].expand(-1, 129, -1), ValueError, "expected 1 to 128 heads"),
    ("q", every_other, ValueError, "q has strides"),
    ("weights", lambda weights: weights[:, :2], ValueError, "weights has shape [30, 2], expected [30, 3] to match q"),
    ("weights", lambda weights: weights.int(), TypeError, "weights has dtype int32"),
    ("positions", lambda positions: positions[1:], ValueError, "positions has shape [29], expected [30]"),
    ("keys", lambda keys: keys[:, :128], ValueError, "keys has shape [30, 128], expected [rows, 512]"),
    ("keys", every_other, ValueError, "keys has strides"),
    ("keys", lambda keys: keys[1:], ValueError, "keys has shape [29, 512], expected [30, 512] to match q"),
    ("q", lambda q: q.float(), TypeError, "keys has dtype bfloat16, expected float32"),
    ("cache", lambda cache: cache[..., :100], ValueError, "cache has shape"),
    ("block_table", lambda table: table[:2], ValueError, "block_table has shape [2, 1], expected [3, 1]"),
    ("block_table", lambda table: None, TypeError, "got neither block_table nor slots"),
    ("rotation", lambda rotation: rotation.table, TypeError, "rotation has type Tensor, expected a kvsieve.Rotation"),
    ("rotation.table", lambda table: table.flatten(1), ValueError, "expected [positions, 32, 2]"),
    ("rotation.table", lambda table: table.half(), TypeError, "rotation.table has dtype float16"),
    ("rotation.table", lambda table: table[::2], ValueError, "rotation.table has strides"),
    ("rotation.table", lambda table: table[:0], ValueError, "expected at least one position"),
    ("norm", tuple, TypeError, "norm has type tuple, expected a kvsieve.Norm"),
    ("norm.weight", lambda weight: weight.bfloat16(), TypeError, "norm.weight has dtype bfloat16, expected float32"),
    ("norm.bias", lambda bias: bias[:64], ValueError, "norm.bias has shape [64], expected [128]"),
    ("norm.eps", lambda eps: 0, ValueError, "norm.eps is 0"),
    ("norm.eps", lambda eps: math.nan, ValueError, "norm.eps is nan"),
    ("norm.eps", str, TypeError, "norm.eps has type str"),
    ("compressor.position_bias", lambda bias: bias.view(8, 128), ValueError, "position_bias has shape [8, 128]"),
    ("compressor.state", lambda state: None, TypeError, "state has type NoneType"),
    ("compressor.state", lambda state: state.float(), TypeError, "state has dtype float32, expected bfloat16"),
    ("compressor.state", lambda state: state[:, :12], ValueError, "a power of two from 8"),
    ("compressor.state", lambda state: state[:, :4], ValueError, "a power of two from 8"),
    ("compressor.state", lambda state: state[:2], ValueError, "a line for each of the 3 requests"),
]


@pytest.mark.parametrize(("name", "edit", "error", "message"), BAD_ARGUMENTS, ids=[case[0] for case in BAD_ARGUMENTS])
def test_a_bad_argument_is_named_and_nothing_is_written(backend, name, edit, error, message):
    step = make_step(backend.device, REQUESTS, compressed=True)
    untouched = step.copy()
    with pytest.raises(error, match=f"^prepare_step: .*{re.escape(message)}"):
        change(name, edit)(step).run()
    assert_same_memory(step, untouched)


def test_bad_options_and_outputs_are_named(backend):
    step = make_step(backend.device, REQUESTS)
    out = step.run_queries()
    for keywords, error, message in [
        ({"format": "fp16"}, ValueError, "format is 'fp16'"),
        ({"tokens_per_key": 3}, ValueError, "tokens_per_key is 3, expected a power of two from 1 to 128"),
        ({"weight_scale": math.inf}, ValueError, "weight_scale is inf"),
        ({"out": tuple(out)}, TypeError, "out has type tuple"),
        ({"out": out, "format": "fp4"}, TypeError, "out.q has type Tensor, expected the pair"),
        ({"out": out._replace(q=out.q[1:])}, ValueError, "out.q has shape [29, 3, 128]"),
        ({"out": out._replace(weights=every_other(out.weights))}, ValueError, "out.weights has strides"),
        ({"out": out._replace(seq_lens=out.seq_lens.long())}, TypeError, "out.seq_lens has dtype int64"),
    ]:
        with pytest.raises(error, match=f"^prepare_queries: {re.escape(message)}"):
            step.run_queries(**keywords)
    with pytest.raises(ValueError, match=r"^prepare_keys: layout is 'tiled'"):
        step.run_keys(layout="tiled")


def test_slots_stand_alone(backend):
    step = make_step(backend.device, REQUESTS)
    listed, untouched = step.by_slots(), step.copy()
    for bad, error, message in [
        (step.replace(slots=listed.slots), ValueError, "got slots beside block_table, q_indptr or table_rows"),
        (listed.replace(table_rows=listed.slots), ValueError, "got slots beside block_table, q_indptr or table_rows"),
        (listed.replace(slots=listed.slots[1:]), ValueError, "slots has shape [29], expected [30]"),
        (
            make_step(backend.device, REQUESTS, compressed=True, page_size=64).by_slots(),
            ValueError,
            "got slots and a compressor",
        ),
    ]:
        with pytest.raises(error, match=f"^prepare_keys: {re.escape(message)}"):
            bad.run_keys()
    assert_same_memory(step, untouched)


@pytest.mark.sanitizer
@pytest.mark.parametrize("slot", [-2, 256, 2**31 - 1, 2**32])
def test_a_bad_slot_skips_its_key_or_raises_when_checked(backend, monkeypatch, slot):
    step = make_step(backend.device, REQUESTS, page_size=64).by_slots()
    step.slots[3], step.positions[4], step.slots[9] = -1, -1, slot
    untouched = step.copy()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=rf"row 9: slots\[9\] is {slot}, "):
        patch.setenv("KVSIEVE_CHECK", "1")
        step.run()
    assert_same_memory(step, untouched)
    assert check_step(step) == 27


@pytest.mark.gpu
def test_a_gpu_refuses_misaligned_queries(backend):
    step = make_step(backend.device, REQUESTS)
    shifted = torch.cat([step.q.flatten()[:1], step.q.flatten()])[1:].view_as(step.q)
    with pytest.raises(ValueError, match="q starts 2 bytes past a multiple of 16"):
        step.replace(q=shifted).run()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "num_positions is 0"),
        ((8, 1), ValueError, "theta is 1"),
        ((8, 1e4, "yarn"), TypeError, "scaling has type str"),
        ((8, 1e4, {"rope_type": "llama3"}), ValueError, "rope_type 'llama3'"),
        ((8, 1e4, {"type": "yarn", "factor": 4}), ValueError, "scaling['original_max_position_embeddings'] is None"),
    ],
)
def test_rope_table_names_a_bad_argument(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kvsieve.rope_table(*arguments)


def with_values(step, name, values):
    tensor = indices(step.q.device, values, torch.int64)
    return step.with_compressor(state_rows=tensor) if name == "state_rows" else step.replace(**{name: tensor})


def positions_with(second):
    return [*range(9), second, *range(13, 33)]


# Each spoils the second request, which would otherwise complete a key.
BAD_VALUES = [
    ("positions", positions_with(-2), r"row 9: positions\[9\] is -2"),
    ("block_table", [[0], [-1], [1]], r"row 9: block_table\[1, 0\] is -1"),
    ("block_table", [[0], [2**32], [1]], r"row 9: block_table\[1, 0\] is 4294967296"),
    ("table_rows", [0, 3, 2], "row 9: .* 3"),
    ("table_rows", [0, -1, 2], "row 9: .* -1"),
]


@pytest.mark.sanitizer
@COMPRESSED
@pytest.mark.parametrize(("name", "values", "message"), BAD_VALUES, ids=[case[0] for case in BAD_VALUES])
def test_a_bad_value_skips_its_key_or_raises_when_checked(backend, monkeypatch, compressed, name, values, message):
    step = make_step(backend.device, [(0, 9), (31, 1), (13, 20)], compressed=compressed, page_size=64)
    step = with_values(step, name, values)
    if compressed:
        step = with_values(step, "state_rows", [0, 1, 2])
    untouched = step.copy()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=message):
        patch.setenv("KVSIEVE_CHECK", "1")
        step.run()
    assert_same_memory(step, untouched)
    assert check_step(step) == (7 if compressed else 29)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("positions", positions_with(NUM_POSITIONS), rf"row 9: positions\[9\] is {NUM_POSITIONS}"),
        ("positions", positions_with(2**32 + 3), r"row 9: positions\[9\] is 4294967299"),
        ("positions", positions_with(259), r"row 9: positions\[9\] is 259, which needs \d+ keys"),
        ("state_rows", [0, 3, 2], "row 9: request 1 has line 3 of state"),
        ("state_rows", [0, 2, 2], "row 10: requests 1 and 2 both have line 2 of state"),
        ("positions", [*range(8), 9, 30, *range(13, 33)], r"row 8: positions\[8\] is 9, expected 8"),
        ("q_indptr", [0, 9, 8, 30], r"q_indptr\[2\] is row 8"),
    ],
)
def test_the_compressors_bad_values_raise_when_checked(backend, monkeypatch, name, values, message):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        with_values(make_step(backend.device, REQUESTS, compressed=True), name, values).run()


@COMPRESSED
def test_padding_stores_nothing_and_passes_the_check(backend, monkeypatch, compressed):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    step = make_step(backend.device, [(0, 14), (0, 9), (0, 16)], compressed=compressed)
    step.positions[:14] = -1
    step.q_indptr[3] = 23
    assert check_step(step) == (2 if compressed else 9)
    assert step.run().seq_lens[:14].tolist() == [0] * 14


@pytest.mark.sanitizer
@COMPRESSED
def test_random_indices_write_nothing_outside_the_tensors(backend, compressed):
    step = make_step(backend.device, [(0, 20)] * 5, compressed=compressed)
    pool = torch.stack([step.cache] * 3)
    step = step.replace(cache=pool[1])
    states = torch.stack([step.compressor.state] * 3) if compressed else pool
    before = pool.clone(), states.clone()
    garbage = garbage_indices(backend.device)
    for _ in range(30):
        wild = step.replace(
            positions=garbage(100, most=40),
            q_indptr=garbage(6, most=100),
            table_rows=garbage(5, most=5),
            block_table=garbage(5, 2, most=len(step.cache)),
        )
        wild = wild.with_compressor(state=states[1], state_rows=garbage(5, most=5)) if compressed else wild
        with contextlib.suppress(ValueError):  # most of them are faults
            assert flattened(wild.run())[-1].min() >= 0
            raise_faults(backend.device)
    assert_same_bytes(pool[::2], before[0][::2], "the cache's neighbours")
    assert_same_bytes(states[::2], before[1][::2], "the state's neighbours")
