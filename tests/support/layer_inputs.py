"""Indexer layers of small hidden sizes, with their caches and hidden states."""

import functools
import itertools

import torch

import kvsieve
import kvsieve.nn
from support.inputs import seeded
from support.prepare_inputs import indices

SIZES = {"hidden_size": 192, "q_lora_rank": 160, "index_n_heads": 4, "index_topk": 8, "max_position_embeddings": 512}
LAYERS = {"v32": kvsieve.nn.DeepseekV32Indexer, "v4": kvsieve.nn.DeepseekV4Indexer}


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
    return randomise(LAYERS[model](SIZES, device=device, dtype=dtype, **keywords), seed)


class Engine:
    """A layer with memory for some requests, whose hidden states are whole numbers."""

    def __init__(self, layer, num_requests=3, length=160, format="fp8"):
        self.layer, self.device = layer, layer.wq_b.weight.device
        draw = functools.partial(torch.randint, -2, 3, device=self.device, generator=seeded(self.device))
        self.x, self.q_lora = (
            draw((num_requests, length, width)).to(layer.wq_b.weight.dtype)
            for width in (layer.hidden_size, layer.q_lora_rank)
        )
        pages = torch.arange(num_requests * (length // 16), device=self.device).flip(0)
        self.memory = {
            "cache": kvsieve.new_cache(len(pages), 16, format=format, device=self.device),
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
            "q_lora": self.q_lora[requests, positions],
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
