"""`make_indexer` gives each model its own layer, which takes what that model has and refuses the rest."""

import copy
import re

import pytest
import torch

import kvsieve
from kvsieve.nn import make_indexer
from support.layer_inputs import CONFIGS, SIZES, Engine, make_engine, make_layer

PROMPT = [(0, 0, 70)]


def edited(model, **edits):
    """Each edit goes to the innermost dict that has its key, or else to the top."""
    config = copy.deepcopy(CONFIGS[model])
    text = config.get("text_config", config)
    dicts = [value for value in text.values() if isinstance(value, dict)]
    for name, value in edits.items():
        next((inner for inner in dicts if name in inner), text)[name] = value
    return config


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("deepseek_v32", "DsaIndexer"), ("hy_v4", "DsaIndexer"), ("deepseek_v4", "DeepseekV4Indexer")],
)
def test_the_config_chooses_the_class(model_type, kind):
    assert type(make_indexer({**SIZES, "model_type": model_type}, 0)) is getattr(kvsieve.nn, kind)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (SIZES, "config has neither model_type nor architectures"),
        ({**SIZES, "model_type": "axk2"}, "config.model_type is 'axk2'"),
        ({**SIZES, "architectures": ["GigaChat4ForCausalLM"]}, "config.architectures is"),
        ({**SIZES, "model_type": "kimi_linear", "index_topk": None}, "config has no index_topk"),
        (edited("kimi", dsa_config={"index_topk": 8, "window": 4}), "config has dsa_config.window"),
        (edited("kimi", index_rope_dim=64), "config.index_rope_dim is 64, expected 0"),
        (edited("longcat", indexer_rope_interleave=None), "config has no indexer_rope_interleave"),
        (edited("longcat", index_local_tokens=8), "are [1, 8], expected counts within the 8 picks"),
        (edited("mistral", no_rope_layers=None), "layer_id is 0, expected a place in config.no_rope_layers"),
        (edited("mistral", indexer_ssmax_scaling=False), "config.indexer_ssmax_scaling is False"),
        (edited("glm5_next", index_kpool=2), "config.index_kpool is 2, expected 4 or 8"),
        (edited("glm5_next", index_topk=10), "config.index_topk is 10, expected a multiple of 4"),
        (edited("glm5_next", index_kpool_always_select_tail=False), "always_select_tail is False"),
        (edited("glm5_next", qk_rope_head_dim=64), "config.qk_rope_head_dim is 64, expected 0"),
        (edited("qwen", indexer_head_dim=64), "config.indexer_head_dim is 64, expected 128 or 256"),
        (edited("qwen", indexer_kv_heads=2), "config.indexer_kv_heads is 2"),
        (edited("qwen", partial_rotary_factor=None), "config.partial_rotary_factor is 1.0, expected 0.25"),
        (edited("minimax", partial_rotary_factor=None), "config.partial_rotary_factor is 1.0, expected 0.5"),
        (edited("minimax", sparse_score_type="lse"), "sparse_score_type is 'lse', expected 'max'"),
        (edited("minimax", sparse_block_size=48), "config.index_block_size is 48, expected 32 or 64"),
        (edited("minimax", sparse_num_index_heads=17), "config.index_n_heads is 17, expected 1 to 16"),
        (edited("minimax", sparse_init_block=1), "sparse_init_block is 1, expected 0"),
        (edited("minimax", sparse_local_block=3), "expected counts within the 2 picks"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_an_unknown_model_or_setting_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_indexer(config, 0)


def test_only_mistrals_layers_with_rope_take_and_need_its_learned_speeds():
    assert make_indexer(CONFIGS["mistral"], 0).rotation.table is None
    table = make_indexer(CONFIGS["mistral"], 1, rope_alpha=torch.full((32,), 2.0).log()).rotation.table
    torch.testing.assert_close(table[:9], kvsieve.rope_table(18)[::2])
    with pytest.raises(TypeError, match="rope_alpha has type NoneType"):
        make_indexer(CONFIGS["mistral"], 1)
    with pytest.raises(ValueError, match="got rope_alpha"):
        make_indexer(CONFIGS["longcat"], 0, rope_alpha=torch.zeros(32))
    with pytest.raises(ValueError, match="expected 32 finite numbers"):
        kvsieve.rope_table(9, speeds=[1.0] * 31)


def test_kimi_has_no_rotation_and_longcat_keeps_the_ends_of_a_row(backend):
    kimi = make_layer("kimi", backend.device)
    assert (kimi.rotation.table, kimi.rotation.hadamard, kimi.power_of_two_scales) == (None, False, True)
    positions = make_engine("longcat", backend.device).run(PROMPT, return_positions=True)[1]
    assert positions[8:, [0, 5, 6, 7]].tolist() == [[0, row - 2, row - 1, row] for row in range(8, 70)]


def test_mistrals_padded_rows_pick_nothing(backend):
    engine = Engine(make_layer("mistral", backend.device))
    batch = engine.batch([*PROMPT, (1, 0, 2)])
    batch["positions"][70:] = -1
    picks = engine.layer(**batch)
    assert (picks[7:70] >= 0).all() and (picks[70:] == -1).all()


@pytest.mark.parametrize("model", ["glm5_next", "qwen"])
def test_pools_come_as_tokens_or_as_their_slots(backend, model):
    engine = make_engine(model, backend.device)
    tokens = engine.run(PROMPT)
    assert tokens.shape == (70, 11) and tokens[69, 8:].tolist() == [68, 69, -1]
    assert (tokens[69, :8].view(2, 4) % 4).tolist() == [[0, 1, 2, 3]] * 2
    table = torch.arange(30, device=backend.device).flip(0).view(3, 10)
    slots = engine.run(PROMPT, token_table=table, token_page_size=8)
    assert torch.equal(slots, torch.where(tokens < 0, -1, table[0, tokens // 8] * 8 + tokens % 8).int())
    assert engine.layer.new_state(2, max_rejected=3).shape[:2] == (2, 7)


def test_minimax_loads_the_names_of_its_checkpoint():
    source, layer = make_layer("minimax", "cpu", seed=1), make_layer("minimax", "cpu")
    tensors = {f"self_attn.index_{name}": tensor for name, tensor in source.state_dict().items()}
    layer.load_parameters({**tensors, "self_attn.q_proj.weight": torch.ones(1)}, "self_attn.index_")
    torch.testing.assert_close(layer.state_dict(), source.state_dict(), rtol=0, atol=0)


def integers(*shape):
    return lambda batch: batch["positions"].new_zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("model", "name", "make", "error", "message"),
    [
        ("qwen", "q_lora", lambda batch: batch["x"], ValueError, "got q_lora, expected None"),
        ("qwen", "state", lambda batch: None, TypeError, "state is missing"),
        ("qwen", "return_positions", lambda batch: True, ValueError, "got return_positions"),
        ("qwen", "out", integers(70, 8), ValueError, "out has shape [70, 8]"),
        ("qwen", "token_table", integers(2, 9), ValueError, "token_table has shape [2, 9]"),
        ("qwen", "token_table", lambda batch: batch["x"][:3], TypeError, "token_table has dtype torch.float32"),
        ("glm5_next", "token_page_size", lambda batch: 0, ValueError, "token_page_size is 0"),
        ("glm5_next", "out_positions", integers(70, 11), ValueError, "got out_positions"),
        ("kimi", "token_table", integers(3, 9), ValueError, "got token_table"),
        ("mistral", "positions", integers(69), ValueError, "positions has shape [69]"),
        ("minimax", "out", integers(70, 2), ValueError, "out has shape [70, 2]"),
        ("minimax", "out", lambda batch: batch["x"].new_zeros(70, 4, 2), TypeError, "out has dtype float32"),
        ("minimax", "cache", lambda batch: kvsieve.new_cache(30, 16), TypeError, "cache has scales"),
    ],
)
def test_a_bad_argument_is_named_and_no_key_is_stored(backend, model, name, make, error, message):
    engine = make_engine(model, backend.device)
    batch = engine.batch(PROMPT)
    with pytest.raises(error, match=re.escape(message)):
        engine.layer(**{**batch, name: make(batch)})
    assert not engine.memory["cache"].view(torch.uint8).any()
