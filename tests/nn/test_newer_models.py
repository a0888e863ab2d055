"""The layers of `make_indexer` pick what float32 layers of `transformers` pick. `-s` prints the overlaps."""

import functools
import importlib
from typing import NamedTuple

import pytest
import torch

from kvsieve.nn import make_indexer
from support.inputs import seeded
from support.layer_inputs import new_layer_cache, randomise

transformers = pytest.importorskip("transformers", minversion="5.27")

LENGTH = 4 * 2048 + 3  # four times what every model picks
LEAST_OVERLAP = {"fp8": 0.95, "unscaled_fp8": 0.95, "unscaled_bf16": 0.99}


class Model(NamedTuple):
    folder: str
    prefix: str
    settings: dict  # beside the defaults, which are the published sizes
    formats: tuple = ("fp8",)
    layer_id: int = 0
    rows: int = 32  # the last of a prompt
    own_config: dict | None = None  # of a model that `transformers` lacks, and for which V3.2's layer stands in


def qwen(dim):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    sizes = {"n_heads": 4, "kv_heads": 1, "head_dim": dim, "budget": 2048, "compress_ratio": 4}
    return {"rope_parameters": rope, **{f"indexer_{name}": size for name, size in sizes.items()}}


UNSCALED = ("unscaled_bf16", "unscaled_fp8")
SPARSE = {"layer_types": ["indexed_attention"] * 4}
NARROW = {"hidden_size": 512}  # which saves time, and moves no overlap by half a percent
LIKE_V32 = {**NARROW, "q_lora_rank": 1536, "index_n_heads": 32, "index_topk": 2048}
MODELS = {
    "glm5_next": Model("glm5_next", "Glm5NextText", {**SPARSE, "index_kpool": 4}, ("fp8", "unscaled_bf16")),
    "qwen4_exp": Model("qwen4_exp", "Qwen4ExpText", {**SPARSE, **qwen(128)}, UNSCALED),
    "qwen4_moe": Model("qwen4_moe", "Qwen4MoeText", {**SPARSE, **NARROW, **qwen(256)}, UNSCALED),
    # A head has only 16 picks, and E4M3 itself loses 4.5% of them, so it takes many rows to tell that from 5%.
    "minimax": Model("minimax_m3_vl", "MiniMaxM3VL", {**SPARSE, "partial_rotary_factor": 0.5}, UNSCALED, rows=512),
    "hy_v4": Model("hy_v4", "HYV4", NARROW),
    "dots3_note": Model("dots3_note", "Dots3NoteText", {**SPARSE, **NARROW}),
    "mistral": Model("mistral_large4", "MistralLarge4Text", NARROW),
    "mistral_without_rope": Model("mistral_large4", "MistralLarge4Text", NARROW, layer_id=3),
    "kimi": Model("deepseek_v32", "DeepseekV32", LIKE_V32, own_config={"model_type": "kimi_linear"}),
    "longcat": Model(
        "deepseek_v32",
        "DeepseekV32",
        LIKE_V32,
        own_config={
            **{"model_type": "longcat_flash", "indexer_rope_interleave": False, "index_k_norm_type": "rms"},
            **{"index_init_tokens": 16, "index_local_tokens": 1024},
        },
    ),
}


class ForcedEnds(torch.overrides.TorchFunctionMode):
    """Gives the first 16 and the last 1,024 keys of the last rows the best scores."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.topk:
            behind = torch.arange(LENGTH - arguments[0].shape[1], LENGTH)[:, None] - torch.arange(LENGTH)
            arguments[0][0, :, :16] = arguments[0][0][(behind >= 0) & (behind < 1024)] = torch.inf
        return function(*arguments, **keywords or {})


class FilledError(Exception):
    pass


class Cache(transformers.DynamicCache):
    def update_compressed_states(self, states, layer_idx, counts, *arguments, **keywords):
        """Stops a layer before it scores the rows that only fill the cache."""
        keys = super().update_compressed_states(states, layer_idx, counts, *arguments, **keywords)
        if counts.shape[1] <= LENGTH:
            raise FilledError
        return keys


class Expected:
    """A layer of `transformers` with random weights, and its picks at the end of a prompt."""

    @torch.no_grad()
    def __init__(self, name):
        self.name, self.model = name, MODELS[name]
        self.module = importlib.import_module(f"transformers.models.{self.model.folder}.modeling_{self.model.folder}")
        config, self.layer = self.made()
        self.config = {**config.to_dict(), **self.model.own_config} if self.model.own_config else config
        randomise(self.layer)
        rotary = getattr(self.module, self.model.prefix + "RotaryEmbedding", None)
        self.rotary = None if name == "glm5_next" else randomise(rotary(config))
        generator, rows = seeded("cpu"), self.model.rows
        self.x = torch.randn(LENGTH, config.hidden_size, generator=generator)
        rank = getattr(self.layer, "q_lora_rank", None)
        self.q_lora = rank and torch.randn(rows, rank, generator=generator)

        # The prompt's earlier tokens only fill the cache, so a layer with one head stands in for them.
        _, filler = self.made(**{"indexer_n_heads" if "qwen" in name else "index_n_heads": 1})
        for key, parameter in filler.named_parameters():
            parameter.copy_(self.layer.get_parameter(key)[-len(parameter) :])
        self.cache = Cache(config=config)
        with pytest.raises(FilledError):
            self.run(filler, 0, LENGTH - rows, rank and torch.zeros(LENGTH - rows, rank))
        with ForcedEnds() if name == "longcat" else torch.no_grad():
            picks = self.run(self.layer, LENGTH - rows, LENGTH, self.q_lora)
        self.picks = picks[0][0].transpose(0, 1) if name == "minimax" else picks[0]

    def made(self, **changes):
        prefix = self.model.prefix
        config_class = getattr(transformers, prefix + ("TextConfig" if self.name == "minimax" else "Config"))
        config = config_class(num_hidden_layers=4, **{**self.model.settings, **changes})
        config._attn_implementation = "sdpa"
        layer = getattr(self.module, prefix + ("QSAIndexer" if "qwen" in self.name else "Indexer"))(
            config, self.model.layer_id
        )
        if self.name == "longcat":
            layer.k_norm = torch.nn.RMSNorm(128, 1e-6)
        return config, layer

    def run(self, layer, first, end, q_lora):
        x, positions = self.x[None, first:end], torch.arange(first, end)[None]
        given = {"position_ids": positions} | ({} if q_lora is None else {"q_resid": q_lora[None]})
        if self.rotary is not None:
            layer_type = ["indexed_attention"] * (self.name == "dots3_note")
            given["position_embeddings"] = self.rotary(x, positions * (self.name != "kimi"), *layer_type)
        return layer(x, attention_mask=torch.arange(end + 1)[None], cache=self.cache, **given)


expected_of = functools.lru_cache(maxsize=1)(Expected)


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


def test_picks_overlap_those_of_float32(backend, name):
    expected, device = expected_of(name), backend.device
    rows = expected.model.rows
    keywords = {} if name == "glm5_next" else {"max_positions": LENGTH}
    if "mistral" in name:
        keywords["rope_alpha"] = expected.rotary.alpha
    layer = make_indexer(expected.config, expected.model.layer_id, device=device, **keywords)
    layer.load_state_dict(expected.layer.state_dict())
    x, positions, pages = expected.x.to(device), torch.arange(LENGTH, device=device), LENGTH // 128 + 1
    q_lora = None if expected.q_lora is None else expected.q_lora.to(device)
    earlier, last = (torch.tensor([0, count], device=device) for count in (LENGTH - rows, rows))

    for format in expected.model.formats:
        memory = new_layer_cache(layer, pages, 128, format, device), torch.arange(pages, device=device)[None]
        state = layer.new_state(1) if layer.tokens_per_key > 1 else None
        layer.write_keys(x[:-rows], positions[:-rows], *memory, q_indptr=earlier, state=state)
        picks = layer(x[-rows:], q_lora, positions[-rows:], *memory, q_indptr=last, state=state).cpu()
        assert picks.shape == expected.picks.shape

        ours, theirs = (
            torch.zeros(*picks.shape[:-1], LENGTH + 1, dtype=torch.bool).scatter_(-1, chosen.long() + 1, True)[..., 1:]
            for chosen in (picks, expected.picks)
        )
        overlap = (ours & theirs).sum() / theirs.sum()
        print(f"\n{name} {format} on {backend}: {overlap:.2%} of the picks are those of transformers")
        assert overlap >= LEAST_OVERLAP[format] and torch.equal(ours.sum(-1), theirs.sum(-1))
