"""prepare_mla stores the reference's tokens and returns its queries, and the same bytes however it is called."""

import math

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.attention_checks import DELAY_CYCLES, MARKER, marked
from support.attention_inputs import LATENT, ROPE, padded, spread, transposed
from support.prepare_inputs import DTYPES, UNWRITTEN, assert_same_bytes, indices, planar
from support.prepare_mla_inputs import (
    EVERY_TARGET,
    EVERY_TARGET_LAYOUT,
    assert_same_caches,
    check_mla_step,
    make_mla_step,
)

EITHER_PAIRING = pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "half_split"])


@EITHER_PAIRING
@pytest.mark.parametrize("format", ["bf16", "bf16_512"])
def test_the_reference_agrees_with_pytorch(format, interleaved):
    step = make_mla_step("cpu", format=format, interleaved=interleaved).by_slots()
    step = step.with_caches(torch.Tensor.double)
    angles = step.positions[:, None] * 10000 ** (-torch.arange(32, dtype=torch.float64) / 32)

    def rope(vectors):
        x, y = vectors.unflatten(-1, (32, 2)).unbind(-1) if interleaved else vectors.chunk(2, dim=-1)
        turned = x * angles.cos() - y * angles.sin(), x * angles.sin() + y * angles.cos()
        return torch.stack(turned, dim=-1 if interleaved else -2).flatten(-2)

    tokens = torch.nn.functional.rms_norm(step.ckv.double(), [LATENT], step.norm.weight.double(), step.norm.eps)
    tokens = tokens if step.kpe is None else torch.cat([tokens, step.kpe.double()], dim=1)
    tokens[:, -ROPE:] = rope(tokens[:, -ROPE:])
    queries = rope(step.q_pe.double().transpose(0, 1)).transpose(0, 1)
    torch.testing.assert_close(step.run(reference), queries, rtol=0, atol=1e-6)
    torch.testing.assert_close(step.tokens()[step.slots], tokens, rtol=0, atol=1e-5)


@EITHER_PAIRING
@EVERY_TARGET
def test_each_format_and_pairing_matches_the_reference(backend, format, interleaved):
    assert check_mla_step(make_mla_step(backend.device, format=format, interleaved=interleaved)) == 33


@pytest.mark.parametrize("format", ["f16", "v32_pow2", "v4"])
@pytest.mark.parametrize("norm_dtype", [*DTYPES, "no_norm"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_and_norm_matches_the_reference(backend, dtype, norm_dtype, format):
    step = make_mla_step(backend.device, format=format, dtype=DTYPES[dtype], norm_dtype=DTYPES.get(norm_dtype))
    assert check_mla_step(step) == 33


@pytest.mark.parametrize(("heads", "page_size"), [(1, 1), (16, 64), (37, 100), (128, 256)])
def test_any_number_of_heads_and_any_page_size(backend, heads, page_size):
    step = make_mla_step(backend.device, [(0, 133), (255, 2)], heads=heads, page_size=page_size)
    assert check_mla_step(step) == 135


@pytest.mark.sanitizer
@pytest.mark.parametrize("num_requests", [1, 33, 1100])
def test_rows_find_their_request_among_many(backend, num_requests):
    requests = [(request % 2, (request + 1) % 3) for request in range(num_requests)]
    step = make_mla_step(backend.device, requests, heads=1, page_size=3)
    assert check_mla_step(step) == len(step.positions)


def test_without_q_indptr_each_row_is_a_request(backend):
    step = make_mla_step(backend.device, [(position, 1) for position in range(12)])
    assert check_mla_step(step.replace(q_indptr=None)) == 12


@pytest.mark.gpu
@EITHER_PAIRING
@EVERY_TARGET
def test_a_gpu_writes_the_bytes_that_the_cpu_does(backend, format, interleaved):
    for dtype in DTYPES.values():
        step, on_cpu = (
            make_mla_step(device, format=format, dtype=dtype, interleaved=interleaved)
            for device in (backend.device, "cpu")
        )
        assert_same_bytes(step.run(), on_cpu.run(), "queries")
        assert_same_caches(step, on_cpu)


@pytest.mark.sanitizer
@EITHER_PAIRING
@EVERY_TARGET_LAYOUT
def test_slots_and_a_planar_table_give_the_same_bytes(backend, format, interleaved):
    step = make_mla_step(backend.device, format=format, interleaved=interleaved)
    others = [step.copy().by_slots(), step.copy().replace(table=planar(step.table))]
    expected = step.run()
    for other in others:
        assert_same_bytes(other.run(), expected, "queries")
        assert_same_caches(other, step)


@pytest.mark.parametrize("format", ["v32_pow2", "v4"])
def test_with_nothing_to_turn_the_bytes_are_those_of_store_mla_tokens(backend, format):
    step = make_mla_step(backend.device, format=format, norm_dtype=None).by_slots()
    step, stored = step.replace(positions=torch.zeros_like(step.positions)), step.copy()
    assert torch.equal(step.run(), step.q_pe)
    kvsieve.store_mla_tokens(stored.cache, step.ckv, step.kpe, step.slots, power_of_two_scales=True)
    assert_same_caches(step, stored)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", DTYPES)
def test_queries_turn_in_place_or_into_a_view_and_nothing_else_is_written(backend, dtype):
    step = make_mla_step(backend.device, dtype=DTYPES[dtype])
    expected = step.run()
    for in_place in (True, False):
        whole = marked(step.q_pe, 35, 3, 128 + ROPE)
        out = whole[1:-1, :, 128:]
        assert step.run(q_pe=out.copy_(step.q_pe) if in_place else step.q_pe, out=out) is out
        assert_same_bytes(out, expected, "queries")
        assert (whole[:, :, :128] == MARKER).all() and (whole[::34] == MARKER).all()


@EVERY_TARGET_LAYOUT
def test_ordinary_spellings_give_the_same_bytes(backend, format):
    step = make_mla_step(backend.device, format=format)
    is_packed, slots = step.caches[0].element_size() == 1, step.by_slots().slots

    def layer_of_a_pool(cache):
        return torch.stack([cache, cache], dim=1)[:, 1]

    others = [
        step.with_caches(layer_of_a_pool).replace(
            q_pe=transposed(step.q_pe),
            ckv=step.ckv.contiguous()[:, None],
            kpe=None if step.kpe is None else step.kpe.contiguous()[:, None],
            positions=spread(step.positions.long())[:, None],
            block_table=transposed(step.block_table.flip(0).long()),
            table_rows=spread(indices(backend.device, [3, 2, 1, 0], torch.int64)),
            q_indptr=spread(step.q_indptr.long()),
        ),
        step.copy()
        .with_caches(lambda cache: cache[:, :, 0].view(torch.float8_e4m3fn) if is_packed else padded(cache)[:, :, None])
        .by_slots()
        .replace(
            q_pe=padded(step.q_pe),
            ckv=torch.nn.functional.pad(step.ckv, (1, 2))[:, 1:-2],
            norm=step.norm._replace(weight=torch.nn.Parameter(step.norm.weight.float())),
            slots=spread(slots.int())[:, None],
        ),
    ]
    expected = step.run()
    for other in others:
        with torch.no_grad():
            assert_same_bytes(other.run(), expected, "queries")
        assert_same_caches(other, step)


@pytest.mark.sanitizer
@EVERY_TARGET_LAYOUT
def test_padding_stores_nothing_and_passes_the_check(backend, monkeypatch, format):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    step = make_mla_step(backend.device, [(0, 14), (0, 9), (0, 16)], format=format)
    listed = step.copy().by_slots()
    step.positions[:14] = -1
    step.q_indptr[3], listed.slots[23:] = 23, -1
    step.ckv[:14] = step.ckv[23:] = math.nan
    assert check_mla_step(step) == check_mla_step(listed) == 9


@pytest.mark.parametrize("format", ["bf16", "v32", "v4"])
def test_zeros_and_outliers(backend, format):
    step = make_mla_step(backend.device, [(0, 4)], format=format)
    step.ckv[0], step.ckv[1, 70] = 0, 3e15
    step.ckv[2] *= 1e-7
    assert check_mla_step(step) == 4
    assert (step.tokens()[step.by_slots().slots[0], :LATENT] == 0).all()


@pytest.mark.parametrize("format", ["f16", "v32", "v4"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_vector_alone(backend, bad, format):
    step = make_mla_step(backend.device, [(0, 3)], heads=2, format=format).by_slots()
    step.q_pe[1, 1, 40] = step.ckv[2, 5] = bad
    assert (~step.run().isfinite()).any(dim=2).flatten().tolist() == [False, False, False, True, False, False]
    assert step.tokens().isnan().any(dim=1).nonzero().flatten().tolist() == step.slots[2:].tolist()


def test_empty_batches_and_caches(backend):
    step = make_mla_step(backend.device)
    untouched, expected = step.copy(), step.copy().run()
    assert torch.equal(step.run(q_indptr=step.q_indptr[:1], block_table=step.block_table[:0]), expected)
    assert torch.equal(step.run(cache=step.cache[:0]), expected)
    no_rows = {name: vars(step)[name][:0] for name in ("q_pe", "ckv", "kpe", "positions")}
    assert step.run(**no_rows).shape == step.by_slots().run(**no_rows, slots=step.positions[:0]).shape == (0, 3, ROPE)
    assert_same_caches(step, untouched)


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["block_table", "slots"])
def test_tokens_are_stored_and_gathered_past_4_gib(backend, placement):
    step = make_mla_step(backend.device, [(0, 5)], page_size=64)
    last = (1 << 32) // (64 * 656) + 1
    pool = backend.uninitialised((last + 1) * 64 * 656, torch.uint8).view(-1, 64, 1, 656)
    pool[last] = UNWRITTEN
    far = step.replace(cache=pool, block_table=indices(backend.device, [[last]]))
    (far.by_slots() if placement == "slots" else far).run()
    step.run()
    assert_same_bytes(pool[last], step.cache[step.block_table[0, 0]], "the last page")
    assert torch.equal(*(kvsieve.gather_mla_tokens(each.cache, each.by_slots().slots) for each in (far, step)))


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["block_table", "slots"])
def test_a_graph_reads_what_the_kernels_before_it_wrote(backend, placement):
    step = make_mla_step(backend.device)
    slots = step.by_slots().slots
    step = step.by_slots() if placement == "slots" else step
    names = ("q_pe", "ckv", "positions", placement)
    late = step.copy().replace(**{name: torch.zeros_like(vars(step)[name]) for name in names})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.cuda._sleep(DELAY_CYCLES // 10)
        for name in names:
            vars(late)[name].copy_(vars(step)[name])
        late.run(out=late.q_pe)
        gathered = kvsieve.gather_mla_tokens(late.cache, slots)
    graph.replay()
    assert_same_bytes(late.q_pe, step.run(), "queries")
    assert_same_caches(late, step)
    assert torch.equal(gathered, kvsieve.gather_mla_tokens(step.cache, slots))


@pytest.mark.parametrize("format", ["v4", "bf16_pair"])
def test_the_calls_trace_with_any_batch_size(backend, format):
    def both_ways(step, listed):
        rotated = step.run()
        listed.run(out=listed.q_pe)
        return rotated, kvsieve.gather_mla_tokens(listed.cache, listed.slots) if format == "v4" else listed.q_pe + 1

    torch.compiler.reset()
    compiled = torch.compile(both_ways, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, requests in [("default", [(0, 9), (75, 1), (13, 20), (0, 0)]), ("fail_on_recompile", [(40, 7)] * 5)]:
        steps = [make_mla_step(backend.device, requests, format=format) for _ in range(4)]
        steps[1::2] = [step.by_slots() for step in steps[1::2]]
        with torch.compiler.set_stance(stance):
            got = compiled(*steps[:2])
        assert all(map(torch.equal, (*got, steps[1].q_pe), (*both_ways(*steps[2:]), steps[3].q_pe)))
        assert_same_caches(steps[0], steps[2])
        assert_same_caches(steps[1], steps[3])
