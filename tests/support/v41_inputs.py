"""DeepSeek-V4.1's indexer layers at small hidden sizes, and one request for them."""

import torch

import kvsieve
from kvsieve.nn import DeepseekV41Indexer
from support.inputs import seeded
from support.layer_inputs import randomise

CONFIG = {
    "model_type": "deepseek_v41",
    "hidden_size": 192,
    "q_lora_rank": 160,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "rms_norm_eps": 1e-20,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_topk": 16,
    "max_position_embeddings": 1024,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 64,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 3, 4, 6],
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 5,
    "candidate_block_size": 8,
}
OWNERS = {1: 1, 3: 1, 4: 4, 6: 4}  # of each indexer's keys
LENGTH, PAGE_SIZE = 208, 16


class Model:
    """The layers that run an indexer, and each one's inputs."""

    def __init__(self, device, dtype=torch.bfloat16, format="fp4"):
        generator, pages = seeded("cpu"), LENGTH // PAGE_SIZE
        self.device, self.layers, self.inputs = device, {}, {}
        self.block_table = torch.arange(pages, device=device).flip(0)[None]
        self.caches = {owner: kvsieve.new_cache(pages, PAGE_SIZE, format=format, device=device) for owner in (1, 4)}
        for layer_id in OWNERS:
            self.layers[layer_id] = randomise(
                DeepseekV41Indexer(CONFIG, layer_id, device=device, dtype=dtype), layer_id
            )
            for parameter in self.layers[layer_id].parameters():
                parameter.copy_((parameter * 64).round() / 64)  # so that products with whole numbers are exact
            self.inputs[layer_id] = [
                torch.randint(-2, 3, (LENGTH, width), generator=generator).to(device, dtype)
                for width in (192, 160, 512)
            ]

    def arguments(self, layer_id, rows, candidates):
        layer, (x, q_lora, latents) = self.layers[layer_id], (tensor[rows] for tensor in self.inputs[layer_id])
        return {
            "x": x,
            "q_lora": q_lora,
            "positions": torch.arange(LENGTH, device=self.device)[rows],
            "cache": self.caches[OWNERS[layer_id]],
            "block_table": self.block_table,
            "q_indptr": torch.tensor([0, len(x)], device=self.device) if len(x) > 1 else None,
            "latents": latents if layer.owns_keys else None,
            "candidates": candidates if layer.uses_candidates else None,
            "out_candidates": candidates if layer.publishes_candidates else None,
        }

    def new_candidates(self, rows=slice(None)):
        return torch.full((LENGTH, 5), -7, dtype=torch.int32, device=self.device)[rows]

    def run(self, rows=slice(None), **keywords):
        """Returns each layer's picked positions, and the candidates."""
        candidates, picks = self.new_candidates(rows), {}
        for layer_id, layer in self.layers.items():
            picks[layer_id] = layer(**self.arguments(layer_id, rows, candidates), return_positions=True, **keywords)[1]
        return picks, candidates


def shared_picks(got, wanted):
    """The share of the wanted picks [T, k] that are among those of the same row. Both must have equally many."""
    got, wanted = got.cpu(), wanted.cpu()
    assert torch.equal((got >= 0).sum(dim=1), (wanted >= 0).sum(dim=1))
    return (wanted[:, :, None] == got[:, None]).any(dim=2)[wanted >= 0].double().mean().item()
