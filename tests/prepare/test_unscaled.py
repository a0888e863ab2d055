"""Queries and keys as Qwen and MiniMax-M3 have them: both normalised, and stored without scales."""

import re

import pytest
import torch

import kvsieve
from support.prepare_inputs import (
    DTYPES,
    assert_same_bytes,
    assert_same_memory,
    assert_same_queries,
    check_step,
    make_model_step,
    make_step,
)

REQUESTS = [(0, 9), (30, 1), (13, 20)]
EVERY_FORMAT = pytest.mark.parametrize("format", ["unscaled_bf16", "unscaled_fp8"])
EVERY_DIM = pytest.mark.parametrize("dim", [128, 256])


@pytest.mark.sanitizer
@EVERY_FORMAT
@EVERY_DIM
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_matches_the_reference_and_its_two_halves(backend, format, dim, dtype):
    step = make_model_step(backend.device, REQUESTS, "minimax", format=format, dim=dim, dtype=DTYPES[dtype])
    apart = step.copy().by_slots()
    assert check_step(step) == 30
    apart.run_keys()
    assert_same_memory(apart, step)
    assert_same_queries(apart.run_queries(), step.run())


@EVERY_FORMAT
@EVERY_DIM
@pytest.mark.parametrize("rows", [5, 60, 900])
def test_bytes_depend_on_neither_the_batch_nor_the_device(backend, format, dim, rows):
    """On a GPU these batches give a query 32, 16 and 4 lanes."""
    rows = rows if backend.is_gpu else rows // 5
    step = make_model_step(backend.device, [(3, rows)], "minimax", format=format, dim=dim, heads=64)
    first = step.copy("cpu")
    got = step.run()
    first.run_keys()
    assert_same_memory(step, first)
    assert_same_queries(
        first.replace(q=first.q[-1:], positions=first.positions[-1:]).run_queries(), got, slice(-1, None)
    )


@pytest.mark.parametrize("format", ["fp8", "fp4", "unscaled_bf16"])
def test_no_table_no_weights_and_an_offset_equal_their_long_forms(backend, format):
    short = make_model_step(backend.device, REQUESTS, "minimax", format=format)
    short.rotation = kvsieve.Rotation(None)
    long = short.copy().replace(
        weights=short.q.new_ones(short.q.shape[:2]),
        norm=kvsieve.Norm(1 + short.norm.weight),
        q_norm=kvsieve.Norm(1 + short.q_norm.weight),
        rotation=kvsieve.Rotation(kvsieve.rope_table(1, device=backend.device).repeat(64, 1, 1)),
    )
    assert_same_queries(short.run(), long.run())
    assert_same_memory(short, long)
    assert check_step(short) == 30


def test_float8_saturates_and_keeps_nan(backend):
    q = torch.zeros(1, 1, 128, device=backend.device)
    q[0, 0, :4] = torch.tensor([1e4, -torch.inf, torch.nan, 0.5])
    rotation, positions = kvsieve.Rotation(None, hadamard=False), q.new_zeros(1, dtype=torch.int32)
    got = kvsieve.prepare_queries(q, None, positions, rotation, format="unscaled_fp8").q
    assert got.view(torch.uint8)[0, 0, :5].tolist() == [0x7E, 0xFE, 0x7F, 0x30, 0]


def test_a_cache_may_be_one_layer_of_a_pool(backend):
    step = make_model_step(backend.device, REQUESTS, "minimax")
    pool = torch.stack([step.cache] * 3, dim=1)
    blank = step.cache.clone()
    step.replace(cache=pool[:, 1, :, None]).run_keys()
    step.run_keys()
    assert_same_bytes(pool, torch.stack([blank, step.cache, blank], dim=1), "pool")


def with_rotation(**fields):
    return lambda step: step.replace(rotation=step.rotation._replace(**fields))


def with_norm(name, **edits):
    def changed(step):
        norm = getattr(step, name)
        return step.replace(**{name: norm._replace(**{field: edit(norm) for field, edit in edits.items()})})

    return changed


BAD_ARGUMENTS = [
    ("qwen", 256, with_rotation(hadamard=True), ValueError, "got rotation.hadamard, expected that only for vectors of"),
    ("qwen", 256, with_rotation(last=True), ValueError, "got rotation.last"),
    ("minimax", 256, with_rotation(v41_rounding=True), ValueError, "got rotation.v41_rounding"),
    ("qwen", 256, with_norm("norm", bias=lambda n: n.weight), ValueError, "got norm.bias"),
    ("qwen", 256, lambda s: s.replace(pooling="gated"), ValueError, "got the gated pooling"),
    ("qwen", 256, lambda s: s.replace(q=s.q[:, :, :128]), ValueError, "expected [rows, heads, 256]"),
    ("qwen", 256, with_norm("norm", weight=lambda n: n.weight[:128]), ValueError, "norm.weight has shape [128]"),
    ("qwen", 128, with_norm("q_norm", bias=lambda n: n.weight), ValueError, "q_norm.bias is given"),
    ("qwen", 128, with_norm("q_norm", weight=lambda n: None), TypeError, "q_norm.weight has type NoneType"),
    ("qwen", 128, with_norm("q_norm", weight=lambda n: n.weight.half()), TypeError, "q_norm.weight has dtype float16"),
    ("qwen", 128, with_norm("q_norm", eps=lambda n: 0.0), ValueError, "q_norm.eps is 0"),
    ("qwen", 128, lambda s: s.replace(q_norm=tuple(s.q_norm)), TypeError, "q_norm has type tuple"),
    ("qwen", 128, lambda s: s.replace(cache=s.cache[..., :64]), ValueError, "128 or 256 for keys without scales"),
    ("qwen", 128, lambda s: s.replace(cache=s.cache[:, :12]), ValueError, "a page size that is a power of two"),
    ("qwen", 128, lambda s: s.replace(cache=s.cache[:, ::2]), ValueError, "cache has strides"),
    ("qwen", 128, lambda s: s.replace(cache=s.cache.half()), TypeError, "cache has dtype float16"),
    ("qwen", 128, lambda s: s.replace(pooling="max"), ValueError, "pooling is 'max'"),
    ("qwen", 128, lambda s: s.replace(pool_size=2), ValueError, "tokens_per_key is 2, expected 4 or more"),
    ("qwen", 128, lambda s: s.replace(pool_size=6), ValueError, "tokens_per_key is 6, expected a power of two"),
    ("qwen", 128, lambda s: s.replace(pool_size=8), ValueError, "expected a number of tokens from 8"),
    ("qwen", 128, lambda s: s.replace(compressor=None), TypeError, "compressor is missing"),
    ("qwen", 128, lambda s: s.replace(pooling=None), ValueError, "got a compressor without pooling"),
    ("qwen", 128, lambda s: s.with_compressor(position_bias=s.norm.weight), ValueError, "position_bias is given"),
    ("glm", 128, lambda s: s.with_compressor(position_bias=None), TypeError, "position_bias is missing"),
    ("glm", 128, lambda s: s.replace(keys=s.keys[:, :128]), ValueError, "expected [rows, 256]"),
    ("glm", 128, lambda s: s.by_slots(), ValueError, "got slots and a compressor"),
]


@pytest.mark.parametrize(("model", "dim", "edit", "error", "message"), BAD_ARGUMENTS, ids=range(len(BAD_ARGUMENTS)))
def test_a_bad_argument_is_named_and_nothing_is_written(backend, model, dim, edit, error, message):
    step = make_model_step(backend.device, REQUESTS, model, dim=dim)
    untouched = step.copy()
    with pytest.raises(error, match=f"^prepare_step: .*{re.escape(message)}"):
        edit(step).run()
    assert_same_memory(step, untouched)


def test_outputs_and_layouts_must_fit_the_format(backend):
    step = make_model_step(backend.device, REQUESTS, "minimax")
    with pytest.raises(TypeError, match=r"out\.q has dtype float8_e4m3fn, expected bfloat16"):
        step.run(out=step.run_queries(format="unscaled_fp8"))
    with pytest.raises(ValueError, match="layout is preshuffled, expected plain"):
        step.run(layout="preshuffled")


def test_attention_refuses_a_norm_with_an_offset():
    step = make_step("cpu", [(0, 1)])
    norm, cache = kvsieve.Norm(torch.ones(512), unit_offset=True), kvsieve.new_mla_cache(2, 16, format="v4")
    with pytest.raises(ValueError, match=r"norm\.unit_offset is set"):
        kvsieve.prepare_latents(cache, torch.ones(1, 512), step.positions, step.block_table, norm, step.rotation.table)
