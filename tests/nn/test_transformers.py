"""The layers pick what the float32 layers of `transformers` pick, up to quantisation. `-s` prints the overlaps."""

import functools
import importlib

import pytest
import torch

import kvsieve
import kvsieve.nn
from support.inputs import seeded
from support.layer_inputs import randomise

transformers = pytest.importorskip("transformers", minversion="5.27")

ROWS = 32  # the last of a prompt
KEYS_FOR_EACH_PICK = 4
MODELS = {
    "v32": ("deepseek_v32", "DeepseekV32"),
    "glm5": ("glm_moe_dsa", "GlmMoeDsa"),
    "v4": ("deepseek_v4", "DeepseekV4"),
}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
ROPE = {
    "v32": {**YARN, "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    "glm5": {"rope_type": "default", "rope_theta": 1e6},
    "v4": {**YARN, "factor": 16.0, "original_max_position_embeddings": 65536},
}
# The relative error of a rounded value, in the root mean square.
ROUNDING = {"fp8": 0.027, "fp4": 0.12}
LEAST_OVERLAP = {"fp8": 0.95, "fp4": 0.85}


def classes(model):
    folder, name = MODELS[model]
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    return (getattr(module, name + part) for part in ("Config", "Indexer", "RotaryEmbedding"))


class ScoreRecorder(torch.overrides.TorchFunctionMode):
    """Keeps the scores that a layer selects from."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.topk:
            self.scores = arguments[0][0]
        return function(*arguments, **keywords or {})


class Expected:
    """A `transformers` layer of the default sizes with random weights, and its picks at the end of a prompt."""

    @torch.no_grad()
    def __init__(self, model):
        config_class, indexer_class, rotary_class = classes(model)
        self.config = config = config_class(num_hidden_layers=4, rope_parameters=dict(ROPE[model]))
        index = config.layer_types.index("compressed_sparse_attention") if model == "v4" else 0
        self.layer = randomise(indexer_class(config, index))
        self.length = config.index_topk * KEYS_FOR_EACH_PICK * (4 if model == "v4" else 1) + 3
        generator = seeded("cpu")
        self.x = torch.randn(self.length, config.hidden_size, generator=generator)
        self.q_lora = torch.randn(ROWS, config.q_lora_rank, generator=generator)

        # The prompt's earlier tokens only fill the cache, so a layer with one head stands in for them.
        one_head = config_class(num_hidden_layers=4, rope_parameters=dict(ROPE[model]), index_n_heads=1, index_topk=1)
        filler = indexer_class(one_head, index)
        for name, parameter in filler.named_parameters():
            parameter.copy_(self.layer.get_parameter(name)[: len(parameter)])
        cache, rotary = transformers.DynamicCache(config=config), rotary_class(config)

        def run(layer, first, end, q_lora):
            x, positions = self.x[None, first:end], torch.arange(first, end)[None]
            counts = torch.arange(end + 1)[None]
            if model == "v4":
                return layer(x, q_lora[None], positions, counts, cache)
            return layer(x, q_lora[None], rotary(x, positions), counts, cache)

        before = self.length - ROWS
        for first in range(0, before, 1024):
            end = min(first + 1024, before)
            run(filler, first, end, torch.zeros(end - first, config.q_lora_rank))
        with ScoreRecorder() as recorder:
            self.picks = run(self.layer, before, self.length, self.q_lora)[0].long()
        self.scores = recorder.scores


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param


@functools.lru_cache(maxsize=1)
def expected_of(model):
    return Expected(model)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_picks_differ_only_near_the_threshold(backend, model, format):
    expected, device = expected_of(model), backend.device
    layer_class = kvsieve.nn.DeepseekV4Indexer if model == "v4" else kvsieve.nn.DeepseekV32Indexer
    layer = layer_class(expected.config, max_positions=expected.length, device=device)
    layer.load_state_dict(expected.layer.state_dict())

    pages = expected.length // 64 + 1
    x, positions = expected.x.to(device), torch.arange(expected.length, device=device)
    memory = kvsieve.new_cache(pages, format=format, device=device), torch.arange(pages, device=device)[None]
    state = layer.new_state(1) if model == "v4" else None
    earlier, last = (torch.tensor([0, rows], device=device) for rows in (expected.length - ROWS, ROWS))
    layer.write_keys(x[:-ROWS], positions[:-ROWS], *memory, q_indptr=earlier, state=state)
    picks = layer(x[-ROWS:], expected.q_lora.to(device), positions[-ROWS:], *memory, q_indptr=last, state=state)

    scores = expected.scores
    ours, theirs = (
        torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        for chosen in (picks.long().cpu(), expected.picks)
    )
    overlap = (ours & theirs).sum() / theirs.sum()
    print(f"\n{model} {format} on {backend}: {overlap:.2%} of the picks are those of transformers")
    assert overlap >= LEAST_OVERLAP[format]

    # Rounding the queries and the keys moves a score by about 1.7 * ROUNDING times the spread of a row's scores.
    threshold = scores.gather(1, expected.picks).amin(dim=1, keepdim=True)
    spread = scores[:, : scores.shape[1] - ROWS].std(dim=1, keepdim=True)
    distances = ((scores - threshold).abs() / spread)[ours != theirs]
    assert distances.max() < 5 * 1.7 * ROUNDING[format]


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        YARN,
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    ],
)
def test_rope_tables_are_those_of_transformers(scaling):
    config_class, _, rotary_class = classes("v32")
    rotary = rotary_class(config_class(rope_parameters={**scaling, "rope_theta": 1e4}))
    cos, sin = rotary(torch.zeros(1), torch.arange(300)[None])
    expected = torch.stack([cos[0, :, :32], sin[0, :, :32]], dim=2)
    torch.testing.assert_close(kvsieve.rope_table(300, 1e4, scaling), expected, rtol=0, atol=1e-4)
