"""Indexer layers of small hidden sizes, with their caches and hidden states."""

import functools
import itertools

import torch

import kvsieve
import kvsieve.nn
from kvsieve._calls.prepare import UNSCALED_DTYPES
from support.inputs import seeded
from support.prepare_inputs import indices

SIZES = {"hidden_size": 192, "q_lora_rank": 160, "index_n_heads": 4, "index_topk": 8, "max_position_embeddings": 512}
LAYERS = {"v32": kvsieve.nn.DeepseekV32Indexer, "v4": kvsieve.nn.DeepseekV4Indexer}
_WITHOUT_Q_LORA = {"hidden_size": 192, "max_position_embeddings": 512}
# Of the models that `make_indexer` makes here, as their config.json has them.
CONFIGS = {
    "kimi": {
        "model_type": "kimi_k31",
        "text_config": {
            "hidden_size": 192,
            "q_lora_rank": 160,
            "mla_use_nope": True,
            "rms_norm_eps": 1e-5,
            "dsa_config": {"index_topk": 8, "index_num_heads": 4, "index_head_dim": 128, "dsa_layers": [4, 8]},
        },
    },
    "longcat": {
        **SIZES,
        "model_type": "longcat_flash",
        "indexer_rope_interleave": True,
        "index_k_norm_type": "rms",
        "index_init_tokens": 1,
        "index_local_tokens": 3,
    },
    "mistral": {**SIZES, "model_type": "mistral_large4_text", "q_lora_rank": None, "no_rope_layers": [0, 1]},
    "glm5_next": {**SIZES, "model_type": "glm5_next", "index_kpool": 4, "qk_rope_head_dim": 0},
    "qwen": {
        **_WITHOUT_Q_LORA,
        "model_type": "qwen4_exp",
        "head_dim": 256,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        **{"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 8, "indexer_compress_ratio": 4},
    },
    "minimax": {
        **_WITHOUT_Q_LORA,
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "sparse_attention_config": {
            **{"sparse_num_index_heads": 4, "sparse_index_dim": 128, "sparse_block_size": 32, "sparse_topk_blocks": 2},
            **{"sparse_local_block": 1, "sparse_init_block": 0, "sparse_score_type": "max"},
        },
    },
}


def randomise(module, seed=0):
    """Projections keep a normal input's size, and no norm or bias is trivial."""
    generator = seeded("cpu", seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            if name.endswith(("ape", "position_bias")):
                parameter.copy_(values)
            elif parameter.ndim == 2:
                parameter.copy_(values * parameter.shape[1] ** -0.5)
            else:
                parameter.copy_(values / 4 + name.endswith("weight"))
    return module


def make_layer(model, device, dtype=torch.float32, seed=0, **keywords):
    if model in CONFIGS:
        return randomise(kvsieve.nn.make_indexer(CONFIGS[model], 0, device=device, dtype=dtype, **keywords), seed)
    return randomise(LAYERS[model](SIZES, device=device, dtype=dtype, **keywords), seed)


def new_layer_cache(layer, pages, page_size, format, device):
    if format in UNSCALED_DTYPES:
        return torch.zeros(pages, page_size, layer.head_dim, device=device).to(UNSCALED_DTYPES[format])
    return kvsieve.new_cache(pages, page_size, format=format, device=device)


class Engine:
    """A layer with memory for some requests, whose hidden states are whole numbers."""

    def __init__(self, layer, num_requests=3, length=160, format="fp8"):
        weight = next(layer.parameters())
        self.layer, self.device = layer, weight.device
        if not hasattr(layer, "wq_b"):
            format = "unscaled_fp8" if format == "fp8" else "unscaled_bf16"
        draw = functools.partial(torch.randint, -2, 3, device=self.device, generator=seeded(self.device))
        self.x, self.q_lora = (
            draw((num_requests, length, width)).to(weight.dtype)
            for width in (layer.hidden_size, layer.q_lora_rank or 0)
        )
        pages = torch.arange(num_requests * (length // 16), device=self.device).flip(0)
        self.memory = {
            "cache": new_layer_cache(layer, len(pages), 16, format, self.device),
            "block_table": pages.view(num_requests, -1),
        }
        if layer.tokens_per_key > 1:
            self.memory["state"] = layer.new_state(num_requests)

    def batch(self, pieces, ragged=True):
        """The layer's arguments for pieces of (request, first position, rows)."""
        rows = [(request, first + i) for request, first, count in pieces for i in range(count)]
        requests, positions = indices(self.device, rows, torch.int64).view(-1, 2).unbind(dim=1)
        bounds = list(itertools.accumulate((count for _, _, count in pieces), initial=0))
        return {
            "x": self.x[requests, positions],
            "q_lora": self.q_lora[requests, positions] if self.layer.q_lora_rank else None,
            "positions": positions,
            "q_indptr": indices(self.device, bounds) if ragged else None,
            "table_rows": indices(self.device, [request for request, _, _ in pieces]),
            **self.memory,
        }

    def run(self, pieces, ragged=True, **keywords):
        return self.layer(**{**self.batch(pieces, ragged), **keywords})


def make_engine(model, device, dtype=torch.float32, **keywords):
    """Its projections are exact, so that they do not depend on the order in which a matrix product adds."""
    layer = make_layer(model, device, dtype)
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_((module.weight * 16).round() / 16)
    return Engine(layer, **keywords)
