"""A config gives the model's own RoPE table and indexer, or an error."""

import copy
import re

import pytest
import torch

import kvsieve
from support.layer_inputs import LAYERS, SIZES, Engine, randomise

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}


def test_rope_table_takes_theta_from_the_dict():
    expected = kvsieve.rope_table(9, 1e6)
    assert not torch.equal(expected, kvsieve.rope_table(9))
    for scaling in (PLAIN, {"rope_theta": 1_000_000}, {**PLAIN, "partial_rotary_factor": 0.125, "mrope_section": None}):
        assert torch.equal(kvsieve.rope_table(9, scaling=scaling), expected)
        assert torch.equal(kvsieve.rope_table(9, 1e6, scaling), expected)


@pytest.mark.parametrize(
    ("theta", "scaling", "message"),
    [
        (1e4, PLAIN, "theta is 10000.0 and scaling['rope_theta'] is 1000000.0"),
        (None, YARN, "scaling has no rope_theta"),
        (None, {"rope_theta": 0.5}, "theta is 0.5"),
        (1e4, {"main": PLAIN, "compress": YARN}, "holds the dicts ['main', 'compress']"),
        (None, {"rope_theta": 1e4, "rope_scaling": YARN}, "holds the dicts ['rope_scaling']"),
        (None, {**PLAIN, "partial_rotary_factor": 0.5}, "scaling['partial_rotary_factor'] is 0.5"),
        (None, {**PLAIN, "mrope_section": [8, 12, 12]}, "has ['mrope_section']"),
        (1e4, {**YARN, "attn_factor": 0.9}, "has ['attn_factor']"),
        (1e4, {**YARN, "factor": None}, "scaling['factor'] is None"),
        (1e4, {**YARN, "type": "linear"}, "rope_type 'yarn' and type 'linear'"),
        (1e4, {"factor": 4.0}, "no rope_type"),
    ],
)
def test_rope_table_refuses_a_dict_that_does_not_settle_the_table(theta, scaling, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        kvsieve.rope_table(9, theta, scaling)


ROPE_FORMS = [
    {},
    {"rope_theta": 5e5},
    {"rope_theta": 5e5, "rope_parameters": PLAIN},
    {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_parameters": {**YARN, "factor": None}},
    {"rope_parameters": YARN, ORIGINAL: 32},
    {"rope_parameters": {**YARN, "rope_theta": 3e4, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8.0}},
]
V4_FORMS = [
    {"compress_rope_theta": 4e4, "rope_scaling": YARN, "head_dim": 128, "partial_rotary_factor": 0.5},
    {"rope_parameters": {"main": PLAIN, "compress": {**YARN, "rope_theta": 7e4}}, "partial_rotary_factor": 0.125},
]


@pytest.mark.parametrize(
    ("model", "form"),
    [*((model, form) for model in LAYERS for form in ROPE_FORMS), *(("v4", form) for form in V4_FORMS)],
)
def test_a_dict_and_its_config_give_the_table_of_transformers(model, form):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    config = transformers.AutoConfig.for_model(f"deepseek_{model}", **copy.deepcopy({**SIZES, **form}))
    x, positions = torch.zeros(1), torch.arange(300)[None]
    if model == "v4":
        angles = transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4RotaryEmbedding(config)(
            x, positions, "compress"
        )
        expected = torch.stack(angles, dim=3)[0, :, ::2]
    else:
        angles = transformers.models.deepseek_v32.modeling_deepseek_v32.DeepseekV32RotaryEmbedding(config)(x, positions)
        expected = torch.stack(angles, dim=3)[0, :, :32]
    for source in ({**SIZES, **form}, config, config.to_dict()):
        torch.testing.assert_close(LAYERS[model](source).rotation.table[:300], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [
        ({"type": "yarn", "factor": 4, ORIGINAL: 512}, 2048),
        ({"type": "yarn", "factor": 4}, 2048),
        ({"type": "yarn", "factor": 2.5, ORIGINAL: 256}, 640),
        ({"type": "linear", "factor": 4}, 2048),
    ],
)
@pytest.mark.parametrize("model", LAYERS)
def test_every_row_that_the_scaled_model_sees_picks(model, scaling, positions):
    layer = randomise(LAYERS[model]({**SIZES, "rope_scaling": scaling}))
    assert len(layer.rotation.table) == positions
    assert (Engine(layer, 1, 528).run([(0, 0, 520)])[32:] >= 0).all()


@pytest.mark.parametrize("model", LAYERS)
def test_a_context_that_is_already_scaled_is_not_scaled_again(model):
    assert len(LAYERS[model]({**SIZES, "rope_scaling": YARN}).rotation.table) == 512


@pytest.mark.parametrize(
    "model_type",
    [
        "hy_v4",
        "mistral_large4_text",
        "mistral_large4",
        "glm5_next_text",
        "dots3_note_text",
        "longcat_flash",
        "kimi_linear",
    ],
)
@pytest.mark.parametrize("model", LAYERS)
def test_another_models_config_is_refused(model, model_type):
    config = pytest.importorskip("transformers", minversion="5.27").AutoConfig.for_model(model_type)
    for source in (config, config.to_dict()):
        with pytest.raises(ValueError, match=f"config.model_type is '{model_type}'"):
            LAYERS[model](source, device="meta")


@pytest.mark.parametrize(
    ("model", "edits"),
    [
        ("v32", {"model_type": "deepseek_v4"}),
        ("v32", {"model_type": "deepseek_v3"}),
        ("v32", {"architectures": ["LongcatFlashForCausalLM"]}),
        ("v32", {"compress_rope_theta": 160000}),
        ("v32", {"index_kpool": 4}),
        ("v32", {"index_rope_dim": 0}),
        ("v32", {"index_local_tokens": 1024}),
        ("v32", {"index_k_norm_type": "rms"}),
        ("v32", {"index_k_norm_eps": 1e-5}),
        ("v32", {"indexer_ssmax_scaling": True}),
        ("v32", {"no_rope_layers": [1, 1, 0]}),
        ("v32", {"mla_use_nope": True}),
        ("v32", {"dsa_config": {"index_rope_dim": 0}}),
        ("v32", {"index_from_next_year": False}),
        ("v32", {"partial_rotary_factor": 0.125}),
        ("v32", {"rope_parameters": PLAIN, "rope_scaling": YARN}),
        ("v4", {"model_type": "deepseek_v41"}),
        ("v4", {"model_type": "glm_moe_dsa"}),
        ("v4", {"architectures": ["DeepseekV41ForCausalLM"]}),
        ("v4", {"compress_ratios": [0, 0, 2, 1]}),
        ("v4", {"compress_rate_csa": 2}),
        ("v4", {"kv_source_layer_ids": [2, 8]}),
        ("v4", {"candidate_topk_blocks": 2048}),
        ("v4", {"indexer_rope_interleave": False}),
        ("v4", {"partial_rotary_factor": 0.25}),
        ("v4", {"rope_parameters": {"main": PLAIN, "compress": YARN}}),
        ("v4", {"rope_parameters": {**YARN, "truncate": False}}),
    ],
    ids=str,
)
def test_a_key_that_changes_the_indexer_is_refused_by_name(model, edits):
    with pytest.raises(ValueError, match=next(iter(edits))):
        LAYERS[model]({**SIZES, **edits})


@pytest.mark.parametrize(
    ("model", "edits", "is_interleaved"),
    [
        ("v32", {"model_type": "deepseek_v3", "architectures": ["DeepseekV32ForCausalLM"]}, False),
        ("v32", {"architectures": ["GlmMoeDsaForCausalLM"], "index_topk_freq": 4, "index_kpool": 1}, True),
        ("v4", {"compress_ratios": [0, 4, 128], "kv_source_layer_ids": (), "candidate_source_layer_id": -1}, True),
    ],
)
def test_the_configs_that_engines_make_are_taken(model, edits, is_interleaved):
    assert LAYERS[model]({**SIZES, **edits}).rotation.interleaved == is_interleaved
