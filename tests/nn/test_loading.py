"""The indexer layers read published configs and parameters, and name what is wrong with them."""

import re
import subprocess
import sys

import pytest
import torch

import kvsieve
from support.layer_inputs import LAYERS, SIZES, make_layer

PREFIXES = {"v32": "model.layers.3.self_attn.indexer.", "v4": "layers.2.attn.indexer."}
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}


def checkpoint(model, layer):
    """The layer's parameters as its model's checkpoint has them, among others."""
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    if model == "v4":
        joined = tensors.pop("compressor.wkv_gate.weight")
        tensors["compressor.wkv.weight"], tensors["compressor.wgate.weight"] = joined.chunk(2)
    return {"head.weight": torch.ones(1), **{PREFIXES[model] + name: tensor for name, tensor in tensors.items()}}


def assert_same_parameters(got, expected):
    __tracebackhide__ = True
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model", LAYERS)
def test_a_checkpoint_loads_by_prefix_and_as_part_of_a_model(model):
    source = make_layer(model, "cpu", seed=1)
    tensors = checkpoint(model, source)
    alone, nested = make_layer(model, "cpu"), make_layer(model, "cpu")
    alone.load_parameters(tensors, PREFIXES[model])
    assert_same_parameters(alone, source)

    own = {name.replace(PREFIXES[model], "indexer."): tensor for name, tensor in tensors.items() if "indexer" in name}
    torch.nn.ModuleDict({"indexer": nested}).load_state_dict(own)
    assert_same_parameters(nested, source)
    assert tensors.keys() == checkpoint(model, source).keys()


@pytest.mark.parametrize("model", LAYERS)
def test_a_layer_made_on_the_meta_device_takes_its_parameters(model):
    source = make_layer(model, "cpu", seed=1)
    with torch.device("meta"):
        assigned, emptied = LAYERS[model](SIZES), LAYERS[model](SIZES)
    assigned.load_state_dict(source.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(source.state_dict())
    for layer in (assigned, emptied):
        assert_same_parameters(layer, source)
        assert layer.rotation.table is source.rotation.table


@pytest.mark.parametrize(
    ("model", "suffix", "scale_dtype"),
    [("v32", "weight_scale_inv", torch.float32), ("v4", "scale", torch.float8_e8m0fnu), ("v4", "scale", torch.uint8)],
)
def test_fp8_weights_are_multiplied_by_their_blocks_scales(model, suffix, scale_dtype):
    layer = make_layer(model, "cpu", torch.bfloat16)
    tensors, name = checkpoint(model, layer), PREFIXES[model] + "wq_b."
    values = torch.randn(512, 160).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.arange(-5, 3).view(4, 2)  # the second column of blocks is 32 wide
    stored = scales.to(torch.float8_e8m0fnu).view(torch.uint8) if scale_dtype == torch.uint8 else scales.to(scale_dtype)
    layer.load_parameters({**tensors, name + "weight": values, name + suffix: stored}, PREFIXES[model])
    expected = values.float() * scales[torch.arange(512)[:, None] // 128, torch.arange(160) // 128]
    assert torch.equal(layer.wq_b.weight.float(), expected)


FP8 = torch.zeros(512, 160, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("model", "edits", "error", "message"),
    [
        ("v32", {"k_norm.bias": None}, ValueError, "indexer.k_norm.bias is missing"),
        (
            "v4",
            {"compressor.wgate.weight": None},
            ValueError,
            "wgate.weight or layers.2.attn.indexer.gate_proj.weight is",
        ),
        ("v32", {"wk.weight": torch.ones(128, 9)}, ValueError, "wk.weight has shape [128, 9], expected [128, 192]"),
        ("v4", {"compressor.ape": torch.ones(8, 128)}, ValueError, "ape has shape [8, 128], expected [4, 256]"),
        ("v32", {"wq_b.weight": FP8}, ValueError, "wq_b.weight_scale_inv or "),
        ("v4", {"wq_b.weight": FP8, "wq_b.scale": torch.ones(4)}, ValueError, "scale has shape [4], expected [4, 2]"),
        ("v4", {"wq_b.scale": torch.ones(4, 2)}, TypeError, "expected FP8 weights beside"),
        ("v32", {"wq_b.weight": FP8.view(torch.int8)}, TypeError, "wq_b.weight has dtype torch.int8"),
        ("v32", {"wk.weight": [1.0]}, TypeError, "wk.weight has type list"),
        ("v32", {"wk.bias": torch.ones(128)}, ValueError, "got model.layers.3.self_attn.indexer.wk.bias"),
    ],
)
def test_a_bad_parameter_is_named_and_none_is_loaded(model, edits, error, message):
    layer = make_layer(model, "cpu")
    tensors = checkpoint(model, make_layer(model, "cpu", seed=1))
    tensors |= {PREFIXES[model] + name: value for name, value in edits.items()}
    with pytest.raises(error, match=re.escape(message)):
        layer.load_parameters({name: value for name, value in tensors.items() if value is not None}, PREFIXES[model])
    assert_same_parameters(layer, make_layer(model, "cpu"))


def test_a_config_json_chooses_the_rotation():
    v32 = LAYERS["v32"]({**SIZES, "rope_theta": 5e4, "rope_scaling": {**YARN, "mscale": 1, "mscale_all_dim": 1}})
    assert v32.rotation[1:4] == (False, False, True)
    assert torch.equal(v32.rotation.table, kvsieve.rope_table(16 * 256, 5e4, {**YARN, "attention_factor": 1}))

    for glm in ({"model_type": "glm_moe_dsa"}, {"indexer_rope_interleave": True}):
        assert LAYERS["v32"]({**SIZES, **glm}, hadamard=False).rotation[1:4] == (True, False, False)

    v4 = LAYERS["v4"]({**SIZES, "rope_theta": 1e4, "compress_rope_theta": 4e4, "rope_scaling": YARN}, max_positions=99)
    assert v4.rotation[1:4] == (True, True, True)
    assert torch.equal(v4.rotation.table, kvsieve.rope_table(99, 4e4, {**YARN, "attention_factor": 1}))


@pytest.mark.parametrize(
    ("edits", "error", "message"),
    [
        ({"q_lora_rank": None}, ValueError, "config has no q_lora_rank"),
        ({"index_n_heads": 129}, ValueError, "config.index_n_heads is 129, expected 1 to 128"),
        ({"index_topk": 2.0}, TypeError, "config.index_topk has type float"),
        ({"index_head_dim": 64}, ValueError, "config.index_head_dim is 64, expected 128"),
        ({"qk_rope_head_dim": 32}, ValueError, "config.qk_rope_head_dim is 32, expected 64"),
        ({"rope_scaling": {"type": "dynamic"}}, ValueError, "rope_type 'dynamic'"),
    ],
)
@pytest.mark.parametrize("model", LAYERS)
def test_a_bad_config_is_named(model, edits, error, message):
    with pytest.raises(error, match=re.escape(message)):
        LAYERS[model]({**SIZES, **edits})


def test_the_state_is_sized_by_the_tokens_that_may_be_rejected():
    layer = make_layer("v4", "cpu", torch.bfloat16)
    assert [layer.new_state(2, max_rejected=count).shape[1] for count in (0, 1, 2, 9, 10)] == [8, 8, 16, 16, 32]
    assert (layer.new_state(5).shape, layer.new_state(5).dtype) == ((5, 16, 512), torch.bfloat16)


def test_subpackages_are_imported_when_they_are_first_used():
    program = """
import sys, kvsieve
assert not {"kvsieve.nn", "kvsieve.compat", "kvsieve.integrations"} & set(sys.modules)
assert not any(hasattr(package, "nnn") for package in (kvsieve, kvsieve.compat, kvsieve.integrations))
assert not {"kvsieve.compat.deep_gemm", "kvsieve.integrations.transformers"} & set(sys.modules)
print(kvsieve.nn.DeepseekV4Indexer.__name__, kvsieve.compat.deep_gemm.set_pdl.__name__)
print(kvsieve.integrations.transformers.enable.__name__)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "DeepseekV4Indexer set_pdl\nenable\n", result.stderr
