"""Writes checkpoints of a few layers with random FP8 weights.

Every matrix keeps the size of its input, so that scores spread as a model's do. SGLang's dummy weights make them alike.
An MLP shrinks with the heads, so a model with an eighth of them has the shapes of one rank in eight.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .setups import LAYERS, Setup

VOCABULARY = 16384
_BLOCK = 128  # of the weights' scales
_FP8_SPREAD = 64.0  # seven deviations fit below E4M3's largest value

# fmt: off
_COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY, "num_hidden_layers": LAYERS, "max_position_embeddings": 163840, "torch_dtype": "bfloat16",
    "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False, "hidden_act": "silu", "attention_bias": False,
    "rms_norm_eps": 1e-6, "rope_theta": 10000, "qk_rope_head_dim": 64, "kv_lora_rank": 512, "index_head_dim": 128,
    "index_n_heads": 64, "index_topk": 2048,
    "first_k_dense_replace": LAYERS, "moe_layer_freq": 1, "moe_intermediate_size": 2048, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.5, "ep_size": 1,
    "quantization_config": {
        "quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    },
}
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1, "factor": 40, "original_max_position_embeddings": 4096}
_FAMILIES: dict[str, dict[str, Any]] = {
    "v32": {
        "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "hidden_size": 7168,
        "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm5": {
        "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "hidden_size": 6144,
        "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5, "rope_theta": 1000000,
        "rope_interleave": True, "index_n_heads": 32, "indexer_rope_interleave": True,
        "indexer_types": ["full", "shared"] * (LAYERS // 2), "index_share_for_mtp_iteration": True,
    },
    "v4": {
        "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "hidden_size": 4096,
        "q_lora_rank": 1024, "o_lora_rank": 1024, "head_dim": 512, "num_key_value_heads": 1, "index_topk": 512,
        "compress_ratios": [4, 128] * (LAYERS // 2), "compress_rope_theta": 160000, "rope_scaling": _YARN,
        "sliding_window": 128, "hc_mult": 4, "first_k_dense_replace": 0, "num_hash_layers": 0, "n_hash_layers": 0,
        "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0,
    },
}
# The window alone, an owner of each ratio, and an indexer that picks among the last owner's candidates.
_FAMILIES["v41"] = _FAMILIES["v4"] | {
    "model_type": "deepseek_v41", "hidden_size": 5120, "q_lora_rank": 1280, "index_n_heads": 32,
    "compress_ratios": [0, 2, 1, 1], "kv_source_layer_ids": [1, 2], "index_source_layer_ids": [1, 2, 3],
    "candidate_source_layer_id": 2, "candidate_topk_blocks": 2048, "candidate_block_size": 8,
}
# SGLang builds an MTP layer and V4's layers with experts only. A few small ones will do.
_FEW_EXPERTS = {
    "n_routed_experts": 32, "moe_intermediate_size": 256, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
# fmt: on
_MLP_WIDTH_PER_HEAD = {"v32": 144, "glm5": 192, "v4": 32, "v41": 32}


def config_of(setup: Setup) -> dict[str, Any]:
    sizes = {
        "num_attention_heads": setup.heads,
        "num_key_value_heads": setup.heads,
        "intermediate_size": setup.heads * _MLP_WIDTH_PER_HEAD[setup.family],
        "num_nextn_predict_layers": int(setup.speculates),
    }
    groups = {"o_groups": setup.heads // 8} if setup.is_v4 else {}
    experts = _FEW_EXPERTS if setup.speculates or setup.is_v4 else {}
    return _COMMON | sizes | groups | experts | _FAMILIES[setup.family]


class _Weights:
    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self.config, self.hidden, self.heads = config, config["hidden_size"], config["num_attention_heads"]
        self.generator = torch.Generator(device).manual_seed(0)
        self.tensors: dict[str, Tensor] = {}
        # The published model's norms have gains of 1. In the others, a check would see a gain or a bias left out.
        is_published = config["model_type"] == "deepseek_v32" and not config["num_nextn_predict_layers"]
        self.norm_spread = 0.0 if is_published else 0.1

    def normal(self, name: str, shape: tuple[int, ...], spread: float, dtype: torch.dtype = torch.float32) -> None:
        values = torch.randn(shape, generator=self.generator, device=self.generator.device)
        self.tensors[name] = values.clamp_(-7, 7).mul_(spread).to(dtype).cpu()

    def plain(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        self.normal(f"{name}.weight", (outputs, inputs), gain * inputs**-0.5, torch.bfloat16)

    def fp8(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        self.normal(f"{name}.weight", (outputs, inputs), _FP8_SPREAD, torch.float8_e4m3fn)
        blocks = (-(-outputs // _BLOCK), inputs // _BLOCK)
        self.tensors[f"{name}.weight_scale_inv"] = torch.full(blocks, gain * inputs**-0.5 / _FP8_SPREAD)

    def norm(self, name: str, size: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self.normal(f"{name}.weight", (size,), self.norm_spread, dtype)
        self.tensors[f"{name}.weight"] += 1

    def mlp(self, name: str, width: int) -> None:
        self.fp8(f"{name}.gate_proj", width, self.hidden)
        self.fp8(f"{name}.up_proj", width, self.hidden)
        self.fp8(f"{name}.down_proj", self.hidden, width)

    def experts(self, name: str) -> None:
        count = self.config["n_routed_experts"]
        self.plain(f"{name}.gate", count, self.hidden)
        self.tensors[f"{name}.gate.e_score_correction_bias"] = torch.zeros(count)
        for expert in ("shared_experts", *(f"experts.{index}" for index in range(count))):
            self.mlp(f"{name}.{expert}", self.config["moe_intermediate_size"])

    def indexer_queries(self, name: str) -> None:
        self.fp8(f"{name}.wq_b", self.config["index_n_heads"] * 128, self.config["q_lora_rank"])
        self.plain(f"{name}.weights_proj", self.config["index_n_heads"], self.hidden)

    def latent_attention(self, name: str, has_indexer: bool) -> None:
        rank, key_size, value_size = (self.config[size] for size in ("q_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        self.fp8(f"{name}.q_a_proj", rank, self.hidden)
        self.norm(f"{name}.q_a_layernorm", rank)
        self.fp8(f"{name}.q_b_proj", self.heads * (key_size + 64), rank)
        self.fp8(f"{name}.kv_a_proj_with_mqa", 512 + 64, self.hidden)
        self.norm(f"{name}.kv_a_layernorm", 512)
        self.fp8(f"{name}.kv_b_proj", self.heads * (key_size + value_size), 512)
        self.fp8(f"{name}.o_proj", self.hidden, self.heads * value_size, gain=2.0)
        if has_indexer:
            self.indexer_queries(f"{name}.indexer")
            self.fp8(f"{name}.indexer.wk", 128, self.hidden)
            self.norm(f"{name}.indexer.k_norm", 128, torch.float32)
            self.normal(f"{name}.indexer.k_norm.bias", (128,), self.norm_spread)

    def compressor(self, name: str, ratio: int, size: int) -> None:
        width = size * (2 if ratio == 4 else 1)
        self.plain(f"{name}.wkv", width, self.hidden)
        self.plain(f"{name}.wgate", width, self.hidden)
        self.normal(f"{name}.ape", (ratio, width), 0.1)
        self.norm(f"{name}.norm", size)

    def v41_sources(self, name: str, index: int, ratio: int) -> None:
        if index in self.config["index_source_layer_ids"]:
            self.indexer_queries(f"{name}.indexer")
        if index in self.config["kv_source_layer_ids"]:
            for matrix in ("wkv", "wgate")[:ratio]:
                self.plain(f"{name}.compressor.{matrix}", 512, self.hidden)
            self.norm(f"{name}.compressor.norm", 512)
            self.plain(f"{name}.indexer.wk", 128, 512)
            self.norm(f"{name}.indexer.k_norm", 128)

    def compressed_attention(self, name: str, index: int) -> None:
        rank, groups, ratio = self.config["q_lora_rank"], self.config["o_groups"], self.config["compress_ratios"][index]
        self.fp8(f"{name}.wq_a", rank, self.hidden)
        self.norm(f"{name}.q_norm", rank)
        self.fp8(f"{name}.wq_b", self.heads * 512, rank)
        self.fp8(f"{name}.wkv", 512, self.hidden)
        self.norm(f"{name}.kv_norm", 512)
        self.normal(f"{name}.attn_sink", (self.heads,), 2.0)
        self.fp8(f"{name}.wo_a", groups * self.config["o_lora_rank"], self.heads * 512 // groups)
        # Where SGLang unpacks this matrix as it loads, it knows its scales only by this name.
        self.tensors[f"{name}.wo_a.scale"] = self.tensors.pop(f"{name}.wo_a.weight_scale_inv")
        self.fp8(f"{name}.wo_b", self.hidden, groups * self.config["o_lora_rank"], gain=2.0)
        if ratio < 4:
            return self.v41_sources(name, index, ratio)
        self.compressor(f"{name}.compressor", ratio, 512)
        if ratio == 4:
            self.indexer_queries(f"{name}.indexer")
            self.compressor(f"{name}.indexer.compressor", ratio, 128)

    def hyper_connection(self, name: str, outputs: int, scales: int) -> None:
        inputs = self.config["hc_mult"] * self.hidden
        self.normal(f"{name}_fn", (outputs, inputs), inputs**-0.5)
        self.tensors[f"{name}_base"], self.tensors[f"{name}_scale"] = torch.zeros(outputs), torch.full((scales,), 0.1)

    def layer(self, index: int) -> None:
        name, config = f"model.layers.{index}", self.config
        self.norm(f"{name}.input_layernorm", self.hidden)
        self.norm(f"{name}.post_attention_layernorm", self.hidden)
        if "compress_ratios" in config:
            self.compressed_attention(f"{name}.self_attn", index)
            for part in ("attn", "ffn"):
                self.hyper_connection(f"{name}.hc_{part}", (2 + config["hc_mult"]) * config["hc_mult"], 3)
        else:
            self.latent_attention(
                f"{name}.self_attn", "shared" not in config.get("indexer_types", [])[index : index + 1]
            )
        if index < config["first_k_dense_replace"]:
            self.mlp(f"{name}.mlp", config["intermediate_size"])
        else:
            self.experts(f"{name}.mlp")
        if index == LAYERS:  # the MTP layer
            self.plain(f"{name}.eh_proj", self.hidden, 2 * self.hidden)
            for norm in ("enorm", "hnorm", "shared_head.norm"):
                self.norm(f"{name}.{norm}", self.hidden)


def weights_of(config: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
    """They are drawn on the device, and returned on the CPU."""
    weights = _Weights(config, device)
    weights.normal("model.embed_tokens.weight", (VOCABULARY, weights.hidden), 1.0, torch.bfloat16)
    weights.plain("lm_head", VOCABULARY, weights.hidden, gain=3.0)
    weights.norm("model.norm", weights.hidden)
    if config["model_type"] == "deepseek_v4":
        weights.hyper_connection("model.hc_head", config["hc_mult"], 1)
    for index in range(LAYERS + config["num_nextn_predict_layers"]):
        weights.layer(index)
    return weights.tensors


def write(setup: Setup, folder: Path, device: torch.device) -> None:
    from safetensors.torch import save_file  # comes with SGLang

    config = config_of(setup)
    folder.mkdir(parents=True)
    save_file(weights_of(config, device), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=1))
