"""DeepSeek-V4.1's index keys against the bytes of vLLM's Triton kernel, which the interpreter runs."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from vllm.models.deepseek_v41.common.ops import indexer_k_store

from support.v41_inputs import LENGTH, PAGE_SIZE, Model


@triton.jit
def e2m1_code(value):
    size = tl.abs(value)
    code = (
        (size > 0.25).to(tl.int32)
        + (size >= 0.75)
        + (size > 1.25)
        + (size >= 1.75)
        + (size > 2.5)
        + (size >= 3.5)
        + (size > 5.0)
    )
    return code + 8 * (value.to(tl.int32, bitcast=True) < 0).to(tl.int32)


@triton.jit
def e2m1_pair(low, high):
    return (e2m1_code(low) + 16 * e2m1_code(high)).to(tl.uint8)


@pytest.fixture(autouse=True)
def _conversions_of_a_gpu(monkeypatch):
    """The interpreter has no instruction for FP4, and does not round to the nearest even bfloat16."""
    convert = interpreter._convert_float

    def to_nearest_even(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(values, source, target, rounding)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", to_nearest_even)
    monkeypatch.setattr(indexer_k_store, "_fp32x2_to_fp4x2", e2m1_pair)


@pytest.mark.parametrize("layer_id", [1, 4])
@pytest.mark.parametrize("size", [1, 2.0**-30])
def test_index_keys_have_its_bytes(layer_id, size):
    model = Model("cpu")
    layer, positions = model.layers[layer_id], torch.arange(LENGTH)
    layer.k_norm.weight *= size
    model.run()

    keys = positions // layer.tokens_per_key
    cache = torch.zeros_like(model.caches[layer_id]).flatten(2)
    indexer_k_store.indexer_k_norm_rope_store(
        layer.wk(model.inputs[layer_id][2]), positions, layer.rotation.table.mT.flatten(1), layer.k_norm.weight, 1e-20,
        cache, model.block_table[0, keys // PAGE_SIZE] * PAGE_SIZE + keys % PAGE_SIZE, layer.tokens_per_key, True,
    )  # fmt: skip
    assert cache.any() and torch.equal(model.caches[layer_id].flatten(2), cache)
