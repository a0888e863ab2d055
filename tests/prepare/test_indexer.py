"""Prepared queries and keys are the reference's, and the same bytes however they are computed."""

import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.inputs import HEAD_DIM
from support.prepare_inputs import (
    DTYPES,
    ROPES,
    assert_same_bytes,
    assert_same_memory,
    assert_same_queries,
    check_queries,
    check_step,
    dequantised_keys,
    dequantised_queries,
    indices,
    make_step,
    planar,
)
from support.routes import first_choices

REQUESTS = [(0, 9), (700, 1), (0, 0), (29, 23)]
FORMATS = pytest.mark.parametrize("format", ["fp8", "fp4"])
ROWS_FOR_EACH_KERNEL = (7, 41, 151)  # with 61 heads


def test_the_row_counts_reach_each_kernel():
    lanes = [first_choices("prepare_step", rows=rows, heads=61)["query_lanes"] for rows in ROWS_FOR_EACH_KERNEL]
    assert lanes == [32, 16, 4]


@FORMATS
@pytest.mark.parametrize("hadamard", [True, False], ids=["hadamard", "no_hadamard"])
@pytest.mark.parametrize("rope", ROPES)
def test_each_rotation_matches_the_reference(backend, rope, hadamard, format):
    assert check_step(make_step(backend.device, REQUESTS, format=format, hadamard=hadamard, **ROPES[rope])) == 33


@pytest.mark.parametrize("layer_norm", [True, False], ids=["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_and_norm_matches_the_reference(backend, dtype, layer_norm):
    check_step(make_step(backend.device, REQUESTS, dtype=DTYPES[dtype], layer_norm=layer_norm))


@pytest.mark.sanitizer
@FORMATS
@pytest.mark.parametrize(("dtype", "rope"), list(zip([*DTYPES, "bfloat16"], ROPES, strict=True)))
def test_a_query_has_the_same_bytes_in_a_batch_of_any_size(backend, dtype, rope, format):
    most = ROWS_FOR_EACH_KERNEL[-1]
    step = make_step(backend.device, [(5, most)], heads=61, format=format, dtype=DTYPES[dtype], **ROPES[rope])
    whole = step.run()
    check_queries(step, whole)
    for rows in map(slice, ROWS_FOR_EACH_KERNEL[:-1]):
        part = step.replace(q=step.q[rows], weights=step.weights[rows], positions=step.positions[rows])
        assert_same_queries(part.run_queries(), whole, rows)


@pytest.mark.gpu
@FORMATS
@pytest.mark.parametrize("layer_norm", [True, False], ids=["layer_norm", "rms_norm"])
@pytest.mark.parametrize("rope", ROPES)
def test_a_gpu_writes_the_bytes_that_the_cpu_does(backend, rope, layer_norm, format):
    step = make_step(backend.device, REQUESTS, format=format, layer_norm=layer_norm, **ROPES[rope])
    on_cpu = step.copy("cpu")
    assert_same_queries(step.run(), on_cpu.run())
    assert_same_memory(step, on_cpu)


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_one_launch_writes_the_bytes_of_two(backend, compressed):
    together = make_step(backend.device, REQUESTS, compressed=compressed)
    apart = together.copy()
    apart.run_keys()
    assert_same_queries(together.run(), apart.run_queries())
    assert_same_memory(together, apart)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("page_size", "layout"), [(1, "plain"), (64, "plain"), (256, "plain"), (32, "preshuffled")])
def test_page_sizes_and_layouts(backend, page_size, layout):
    assert check_step(make_step(backend.device, REQUESTS, page_size=page_size), layout) == 33


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("format", "page_size", "layout"), [("fp8", 1, "plain"), ("fp4", 64, "plain"), ("fp8", 32, "preshuffled")]
)
def test_slots_give_the_bytes_that_a_table_does(backend, format, page_size, layout):
    step = make_step(backend.device, REQUESTS, format=format, page_size=page_size)
    listed, keys_only = (step.copy().by_slots() for _ in range(2))
    assert check_step(listed, layout) == 33
    assert_same_queries(listed.run(layout=layout), step.run(layout=layout))
    keys_only.replace(slots=torch.stack([listed.slots.int()] * 2, dim=1)[:, 1:]).run_keys(layout=layout)
    assert_same_memory(listed, step)
    assert_same_memory(keys_only, step)


@pytest.mark.sanitizer
@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
@pytest.mark.parametrize("rope", ROPES)
def test_a_planar_table_gives_the_same_bytes(backend, rope, compressed):
    for rows in ROWS_FOR_EACH_KERNEL if backend.is_gpu else ROWS_FOR_EACH_KERNEL[:1]:
        step = make_step(backend.device, [(5, rows)], heads=61, compressed=compressed, **ROPES[rope])
        other = step.copy().replace(rotation=step.rotation._replace(table=planar(step.rotation.table)))
        assert_same_queries(other.run(), step.run())
        assert_same_memory(other, step)


def test_scales_can_be_powers_of_two(backend):
    step = make_step(backend.device, REQUESTS)
    check_step(step, power_of_two_scales=True)
    ones = torch.ones_like(step.weights)
    scales = step.replace(weights=ones).run_queries(weight_scale=1, power_of_two_scales=True).weights
    assert (torch.frexp(scales).mantissa == 0.5).all()


@pytest.mark.sanitizer
@pytest.mark.parametrize("num_requests", [1, 32, 33, 1100])
def test_rows_find_their_request_among_many(backend, num_requests):
    requests = [(request % 5, (request + 1) % 3) for request in range(num_requests)]
    step = make_step(backend.device, requests, heads=1, page_size=8)
    assert check_step(step) == len(step.positions)


@pytest.mark.sanitizer
@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_without_q_indptr_each_row_is_a_request(backend, compressed):
    step = make_step(backend.device, [(position, 1) for position in range(12)], compressed=compressed, ragged=False)
    assert check_step(step) == (3 if compressed else 12)


def test_a_pair_turns_by_its_position_times_its_rate(backend):
    """Stated by hand, since a mix-up that the reference shared would still look plausible."""
    partners = {"first_half_split": (1, 33), "first_interleaved": (2, 3), "last_half_split": (65, 97)}
    angle = 3 * 10000 ** (-1 / 32)
    for rope, (x, y) in {**partners, "last_interleaved": (66, 67)}.items():
        step = make_step(backend.device, [(3, 1)], heads=1, hadamard=False, **ROPES[rope])
        step.q.zero_()[0, 0, x] = 1
        expected = torch.zeros(1, HEAD_DIM, dtype=torch.float64)
        expected[0, x], expected[0, y] = math.cos(angle), math.sin(angle)
        got = dequantised_queries(step.replace(weights=torch.ones_like(step.weights)).run_queries(weight_scale=1))
        torch.testing.assert_close(got.cpu(), expected, rtol=0.07, atol=0)


def test_the_hadamard_transform_changes_no_score(backend):
    scores = []
    for hadamard in (True, False):
        step = make_step(backend.device, [(0, 200)], heads=16, hadamard=hadamard)
        q, weights, seq_lens = step.run()
        scores.append(kvsieve.index_scores(q[-1:], step.cache, weights[-1:], seq_lens[-1:], step.block_table)[:, :200])
    assert 0 < (scores[0] - scores[1]).norm() < 0.1 * scores[0].norm()


@FORMATS
@pytest.mark.parametrize("hadamard", [True, False], ids=["hadamard", "no_hadamard"])
def test_zeros_and_outliers(backend, hadamard, format):
    step = make_step(backend.device, [(0, 4)], format=format, layer_norm=False, hadamard=hadamard)
    step.q[0], step.keys[0] = 0, 0
    step.q[1, :, 70], step.keys[1, 70] = 3e30, 3e15
    step.q[2] *= 1e-7
    check_step(step)
    prepared = step.run_queries()
    assert (dequantised_queries(prepared)[:3] == 0).all() and (prepared.weights[0] != 0).all()
    assert (dequantised_keys(step.cache)[step.block_table[0, 0] * 16] == 0).all()


@FORMATS
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_vector_alone(backend, bad, format):
    step = make_step(backend.device, [(0, 3)], heads=2, format=format)
    step.q[1, 1, 100] = step.keys[2, 5] = bad
    queries = dequantised_queries(step.run())
    assert queries.isnan().any(dim=1).tolist() == [False, False, False, True, False, False]
    spoilt = dequantised_keys(step.cache).isnan().any(dim=1).nonzero().flatten()
    assert spoilt.tolist() == [step.block_table[0, 0] * 16 + 2]


def test_positions_near_a_million_keep_their_angles(backend):
    far = (1 << 20) - 3
    table = kvsieve.rope_table(far + 3, 160_000, device=backend.device)
    exact = [[math.cos(far * 160_000 ** (-pair / 32)), math.sin(far * 160_000 ** (-pair / 32))] for pair in range(32)]
    torch.testing.assert_close(table[far].cpu(), torch.tensor(exact), rtol=0, atol=2e-7)

    step = make_step(backend.device, [(0, 3)])
    step = step.replace(positions=step.positions + far, rotation=kvsieve.Rotation(table))
    assert check_step(step.replace(block_table=step.block_table.expand(1, 1 << 16))) == 3


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_ordinary_spellings_give_the_same_bytes(backend, compressed):
    step = make_step(backend.device, REQUESTS, compressed=compressed)
    other = step.copy()

    def strided(tensor):
        return torch.stack([tensor, tensor], dim=1)[:, 0]

    other = other.replace(
        q=strided(step.q.transpose(0, 1).contiguous()).transpose(0, 1),
        weights=step.weights.float().t().contiguous().t().unsqueeze(2),
        keys=strided(step.keys),
        cache=strided(other.cache).view(torch.int8),
        positions=strided(step.positions.long()).unsqueeze(1),
        block_table=step.block_table.flip(0).long().t().contiguous().t(),
        table_rows=strided(indices(backend.device, [3, 2, 1, 0], torch.int64)),
        q_indptr=strided(step.q_indptr.long()),
    )
    if compressed:
        other = other.with_compressor(state=strided(other.compressor.state.flip(0)))
    assert_same_queries(other.run(), step.run())
    assert_same_bytes(other.cache, step.cache, "cache")
    if compressed:
        assert_same_bytes(other.compressor.state.flip(0), step.compressor.state, "state")


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_empty_batches(backend, compressed):
    step = make_step(backend.device, REQUESTS, compressed=compressed)
    untouched = step.copy()
    no_requests = step.replace(q_indptr=step.q_indptr[:1], block_table=step.block_table[:0])
    check_queries(step, no_requests.run())
    no_rows = step.replace(q=step.q[:0], weights=step.weights[:0], keys=step.keys[:0], positions=step.positions[:0])
    assert no_rows.run().q.shape == (0, 3, HEAD_DIM)
    assert_same_memory(step, untouched)


@pytest.mark.gpu
def test_keys_are_stored_past_4_gib(backend):
    step = make_step(backend.device, [(0, 5)], page_size=64)
    expected = step.copy()
    expected.run_keys()
    last = (1 << 32) // (64 * 132) + 1
    pool = backend.uninitialised((last + 1) * 64 * 132, torch.uint8).view(-1, 64, 1, 132)
    pool[last] = step.cache[0]
    step.replace(cache=pool, block_table=indices(backend.device, [[last]])).run_keys()
    assert_same_bytes(pool[last], expected.cache[step.block_table[0, 0]], "the last page")


def test_the_reference_norms_are_pytorchs():
    step = make_step("cpu", REQUESTS)
    keys, weight, bias = step.keys.double(), step.norm.weight.double(), step.norm.bias.double()
    functional = torch.nn.functional
    torch.testing.assert_close(
        reference.normalise(keys, step.norm), functional.layer_norm(keys, [HEAD_DIM], weight, bias, 1e-6)
    )
    torch.testing.assert_close(
        reference.normalise(keys, step.norm._replace(bias=None)), functional.rms_norm(keys, [HEAD_DIM], weight, 1e-6)
    )
