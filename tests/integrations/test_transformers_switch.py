"""`enable` changes one model and nothing that it saves, `disable` undoes it, and what cannot work is refused."""

import functools
import importlib.metadata

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")

from integrations.model_inputs import FAMILIES, collected_picks, distance, make_model, make_pair, prompts  # noqa: E402
from kvsieve.integrations.transformers import UnsupportedError, disable, enable  # noqa: E402

INPUTS = prompts("cpu", 21)


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_stay_and_disable_restores_the_model(family):
    model = make_model(family, "cpu", k=3)
    state, names, expected = model.state_dict(keep_vars=True), attributes(model), model(**INPUTS).logits
    assert enable(enable(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[name] is state[name] for name in state)
    picks = collected_picks(model)
    model(**INPUTS)
    assert picks[0].dtype == torch.int32 and (picks[0][0, 0, 1:] == -1).all()
    assert attributes(disable(model)) == names and torch.equal(model(**INPUTS).logits, expected)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_weights_loaded_and_cast_after_enable_are_used(family):
    untouched, ours = make_pair(family, "cpu")
    for parameter in untouched.parameters():
        parameter.copy_(parameter.flip(0))
    ours.load_state_dict(untouched.state_dict())
    assert distance(ours.half()(**INPUTS).logits, untouched(**INPUTS).logits) < 0.02


@pytest.mark.parametrize(
    ("family", "dtype", "part"),
    [
        ("v32", torch.float16, "indexer.weights_proj"),
        ("glm5", torch.float16, "indexer.weights_proj"),
        ("v4", torch.bfloat16, "kv_norm"),
    ],
)
@torch.no_grad()
def test_a_saved_model_loads_with_its_float32_parts(family, dtype, part, tmp_path):
    enable(make_model(family, "cpu")).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False, dtype=dtype)
    assert model.model.layers[0].self_attn.get_submodule(part).weight.dtype == torch.float32
    expected = model(**INPUTS).logits
    assert distance(enable(model)(**INPUTS).logits, expected) < (0.08 if family == "v4" else 0.01)


@torch.no_grad()
def test_a_decoder_alone_takes_its_arguments_by_position():
    decoder = make_model("v32", "cpu").model
    inputs = prompts("cpu", 21, 8).values()
    expected = decoder(*inputs).last_hidden_state[:, -8:]
    assert distance(enable(decoder)(*inputs).last_hidden_state[:, -8:], expected) < 1e-4


@pytest.mark.parametrize("version", ["5.17.0", "4.57.0"])
def test_older_versions_are_refused_before_any_change(version, monkeypatch):
    model = make_model("v32", "cpu")
    names = attributes(model)
    monkeypatch.setattr(importlib.metadata, "version", lambda package: version)
    with pytest.raises(UnsupportedError, match=f"transformers>=5.27.0, but {version} is installed"):
        enable(model)
    assert attributes(model) == names


def test_a_later_version_is_accepted_while_what_we_rely_on_is_unchanged(monkeypatch):
    model = make_model("v32", "cpu")
    names = attributes(model)
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "5.99.0")
    assert attributes(enable(model)) != names


@pytest.mark.parametrize(
    "change",
    [
        {"index_head_dim": 64},
        {"qk_rope_head_dim": 32},
        {"index_n_heads": 129},
        {"index_topk": 8193},
        {"is_causal": False},
    ],
)
def test_other_sizes_are_refused_before_any_change(change):
    models = torch.nn.ModuleList([make_model("v32", "cpu"), make_model("glm5", "cpu", **change)])
    names, ((name, value),) = attributes(models), change.items()
    with pytest.raises(UnsupportedError, match=f"config.{name} is {value}, expected"):
        enable(models)
    assert attributes(models) == names


def test_a_sparse_model_that_is_not_served_is_named():
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AXK2Config(num_hidden_layers=1))
    with pytest.raises(UnsupportedError, match="AXK2Model has AXK2Indexer, which kvsieve does not serve"):
        enable(model)


def test_other_models_are_refused():
    with pytest.raises(TypeError, match="model has type str"):
        enable("deepseek")
    with pytest.raises(UnsupportedError, match="Linear has no layer to replace"):
        enable(torch.nn.Linear(1, 1))
    layer = make_model("v32", "cpu").model.layers[0].self_attn
    layer.__class__ = type("Custom", (type(layer),), {"forward": lambda self: None})
    with pytest.raises(UnsupportedError, match="Custom has a forward of its own"):
        enable(layer)


def test_a_forward_that_was_patched_into_the_class_is_refused(monkeypatch):
    model = make_model("v32", "cpu")
    kind = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda self: None))
    with pytest.raises(UnsupportedError, match="DeepseekV32Attention has a forward of its own"):
        enable(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_refused(family):
    model = enable(make_model(family, "cpu"))
    loss = model(**INPUTS, labels=INPUTS["input_ids"]).loss
    with pytest.raises(UnsupportedError, match="no gradients"):
        loss.backward()
    with pytest.raises(UnsupportedError, match="no gradients"):
        model.train()(**INPUTS)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_dense_masks_attention_weights_and_foreign_caches_are_refused(family):
    untouched, ours = make_pair(family, "cpu", torch.bfloat16)
    ids = INPUTS["input_ids"]
    with pytest.raises(UnsupportedError, match=r"attention_mask has shape \[1, 1, 21, 21\]"):
        ours(ids, attention_mask=torch.ones(1, 1, 21, 21, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 21\]"):
        ours(ids, attention_mask=torch.ones(2, 21))
    with pytest.raises(UnsupportedError, match="output_attentions"):
        ours(ids, output_attentions=True)
    cache = untouched(ids).cache
    with pytest.raises(UnsupportedError, match="filled without kvsieve"):
        ours(ids, cache=cache)
    assert cache.get_seq_length() == 21


@torch.no_grad()
def test_a_static_cache_allocated_for_expanded_keys_is_refused():
    ours = enable(make_model("v32", "cpu", torch.bfloat16))
    cache = transformers.StaticCache(ours.config, max_cache_len=32)
    cache.early_initialization(1, 4, 96, torch.bfloat16, torch.device("cpu"))
    with pytest.raises(UnsupportedError, match=r"expected \[batch, 1, tokens, 512\]"):
        ours(**INPUTS, cache=cache)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"is_causal": False}, "is_causal is False"),
        ({"position_bias": torch.ones(1, 4, 21, 21)}, "got position_bias"),
        ({"softcap": 30.0, "from_next_year": 1}, "got softcap, from_next_year"),
    ],
)
@torch.no_grad()
def test_keywords_that_may_change_the_result_are_refused_and_nothing_is_cached(family, keywords, message):
    ours = enable(make_model(family, "cpu"))
    cache = transformers.DynamicCache(config=ours.config)
    with pytest.raises(UnsupportedError, match=message):
        ours(**INPUTS, cache=cache, **keywords)
    assert cache.get_seq_length() == 0


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_other_keywords_act_as_in_the_untouched_model(family):
    results = []
    for model in make_pair(family, "cpu"):
        ids, cache = INPUTS["input_ids"], transformers.DynamicCache(config=model.config)
        model(ids[:, :9], past_key_values=cache, is_causal=True, softcap=None, token_type_ids=ids)
        hidden = model.model(inputs_embeds=model.get_input_embeddings()(ids[:, 9:15]), past_key_values=cache)[0]
        last = model(ids[:, 15:], cache=cache, labels=ids[:, 15:], num_items_in_batch=3, output_hidden_states=True)
        results.append([hidden, last.loss[None], *last.hidden_states])
    assert max(map(distance, *results)) < 1e-4


@torch.no_grad()
def test_settings_that_change_the_attention_after_enable_are_refused(monkeypatch):
    ours = enable(make_model("v32", "cpu", attention_dropout=0.5))
    with pytest.raises(UnsupportedError, match="attention_dropout is set"):
        ours.train()(**INPUTS)
    ours.eval().config.is_causal = False
    with pytest.raises(UnsupportedError, match="is_causal is False"):
        ours(**INPUTS)
    ours.config.is_causal = True
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "mine", lambda *_, **__: None)
    ours.config._attn_implementation = "mine"
    with pytest.raises(UnsupportedError, match="attn_implementation is 'mine'"):
        ours(**INPUTS)


@torch.no_grad()
def test_a_rope_of_another_width_is_refused():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    ours = enable(make_model("v4", "cpu", rope_parameters={"main": dict(rope), "compress": dict(rope)}))
    with pytest.raises(UnsupportedError, match="RoPE turns 128 values"):
        ours(**INPUTS)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_one_layer_can_be_enabled(family):
    model = make_model(family, "cpu", torch.float16)
    expected, layer = model(**INPUTS).logits, model.model.layers[0].self_attn
    enable(layer)
    result = model(**INPUTS)
    assert distance(result.logits, expected) < 0.01
    assert result.cache.layers[0].compressed_states["indexer"].shape[2] * 4 == 132
    with pytest.raises(UnsupportedError, match=r"a layer's attention_mask has"):
        layer(
            torch.ones(1, 21, 64),
            position_embeddings=(None, None),
            position_ids=None,
            attention_mask=INPUTS["attention_mask"],
        )
