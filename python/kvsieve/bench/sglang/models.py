"""Writes checkpoints of a few layers with random FP8 weights.

Every matrix keeps the size of its input, so that scores spread as a model's do. SGLang's dummy weights make them alike.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .configs import BLOCK, VOCABULARY, as_written, config_of
from .setups import LAYERS, Setup

_FP8_SPREAD = 64.0  # seven deviations fit below E4M3's largest value


class _Weights:
    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self.config, self.hidden, self.heads = config, config["hidden_size"], config["num_attention_heads"]
        self.generator = torch.Generator(device).manual_seed(0)
        self.tensors: dict[str, Tensor] = {}
        # The published model's norms have gains of 1. In the others, a check would see a gain or a bias left out.
        is_published = config["model_type"] == "deepseek_v32" and not config["num_nextn_predict_layers"]
        self.norm_spread = 0.0 if is_published else 0.1
        # These models' norms add 1 to their weights.
        self.unit_gain = 0 if config["model_type"] in ("qwen4_exp", "minimax_m2") else 1

    def normal(self, name: str, shape: tuple[int, ...], spread: float, dtype: torch.dtype = torch.float32) -> None:
        values = torch.randn(shape, generator=self.generator, device=self.generator.device)
        self.tensors[name] = values.clamp_(-7, 7).mul_(spread).to(dtype).cpu()

    def plain(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        self.normal(f"{name}.weight", (outputs, inputs), gain * inputs**-0.5, torch.bfloat16)

    def fp8(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        self.normal(f"{name}.weight", (outputs, inputs), _FP8_SPREAD, torch.float8_e4m3fn)
        blocks = (-(-outputs // BLOCK), inputs // BLOCK)
        self.tensors[f"{name}.weight_scale_inv"] = torch.full(blocks, gain * inputs**-0.5 / _FP8_SPREAD)

    def norm(self, name: str, size: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self.normal(f"{name}.weight", (size,), self.norm_spread, dtype)
        self.tensors[f"{name}.weight"] += self.unit_gain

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
        rope_size = self.config["qk_rope_head_dim"]
        self.fp8(f"{name}.q_a_proj", rank, self.hidden)
        self.norm(f"{name}.q_a_layernorm", rank)
        self.fp8(f"{name}.q_b_proj", self.heads * (key_size + rope_size), rank)
        self.fp8(f"{name}.kv_a_proj_with_mqa", 512 + rope_size, self.hidden)
        self.norm(f"{name}.kv_a_layernorm", 512)
        self.fp8(f"{name}.kv_b_proj", self.heads * (key_size + value_size), 512)
        self.fp8(f"{name}.o_proj", self.hidden, self.heads * value_size, gain=2.0)
        if has_indexer:
            self.indexer_queries(f"{name}.indexer")
            self.fp8(f"{name}.indexer.wk", 128, self.hidden)
            self.norm(f"{name}.indexer.k_norm", 128, torch.float32)
            if self.config.get("index_k_norm_type") != "rms":
                self.normal(f"{name}.indexer.k_norm.bias", (128,), self.norm_spread)
            if pool_size := self.config.get("index_kpool"):
                self.normal(f"{name}.indexer.index_kpool_compress_ape", (pool_size, 128), 0.1)
                self.normal(f"{name}.indexer.index_kpool_compress_gate", (128, self.hidden), self.hidden**-0.5)

    def grouped_attention(self, name: str, has_gate: bool) -> None:
        size = self.config["head_dim"]
        self.fp8(f"{name}.q_proj", self.heads * size * (1 + has_gate), self.hidden)
        for matrix in ("k_proj", "v_proj"):
            self.fp8(f"{name}.{matrix}", self.config["num_key_value_heads"] * size, self.hidden)
        self.fp8(f"{name}.o_proj", self.hidden, self.heads * size, gain=2.0)
        for norm in ("q_norm", "k_norm"):
            self.norm(f"{name}.{norm}", size)

    def minimax_attention(self, name: str) -> None:
        self.grouped_attention(name, has_gate=False)
        for kind, heads in (("q", self.config["num_key_value_heads"]), ("k", 1)):
            self.fp8(f"{name}.index_{kind}_proj", heads * 128, self.hidden)
            self.norm(f"{name}.index_{kind}_norm", 128)

    def glm_linear_attention(self, name: str) -> None:
        heads = self.config["linear_num_heads"]
        for kind in "qkv":
            self.fp8(f"{name}.{kind}_proj", heads * 128, self.hidden)
            self.normal(f"{name}.{kind}_conv1d.weight", (heads * 128, 1, 4), 0.5)
        for gate in "fg":
            self.fp8(f"{name}.{gate}_a_proj", 128, self.hidden)
            self.fp8(f"{name}.{gate}_b_proj", heads * 128, 128)
        self.fp8(f"{name}.b_proj", heads, self.hidden)
        self.normal(f"{name}.A_log", (heads,), 0.1)
        self.normal(f"{name}.dt_bias", (heads * 128,), 0.1)
        self.norm(f"{name}.o_norm", 128)
        self.fp8(f"{name}.o_proj", self.hidden, heads * 128)

    def qwen_linear_attention(self, name: str) -> None:
        heads = self.config["linear_num_value_heads"]
        width = (2 * self.config["linear_num_key_heads"] + heads) * 128
        self.fp8(f"{name}.in_proj_qkv", width, self.hidden)
        self.fp8(f"{name}.in_proj_z", heads * 128, self.hidden)
        for matrix in ("in_proj_b", "in_proj_a"):
            self.plain(f"{name}.{matrix}", heads, self.hidden)
        self.normal(f"{name}.conv1d.weight", (width, 1, 4), 0.5, torch.bfloat16)
        for vector in ("A_log", "dt_bias"):
            self.normal(f"{name}.{vector}", (heads,), 0.1)
        self.tensors[f"{name}.norm.weight"] = torch.ones(128, dtype=torch.bfloat16)
        self.fp8(f"{name}.out_proj", self.hidden, heads * 128)

    def gated_residual(self, name: str, combines: bool = True) -> None:
        streams, rank = self.config["hc_count"], self.config["hc_lowrank"]
        self.norm(f"{name}.hc_norm", streams * self.hidden)
        self.plain(f"{name}.input_mix_weight_down", rank, streams * self.hidden)
        self.plain(f"{name}.input_mix_weight_up", streams * self.hidden, rank)
        if combines:
            self.plain(f"{name}.block_inject_weight", streams, streams * self.hidden)

    def qwen_layer(self, index: int) -> None:
        name = f"model.layers.{index}"
        if self.config["layer_types"][index] == "linear_attention":
            self.qwen_linear_attention(f"{name}.linear_attn")
        else:
            self.grouped_attention(f"{name}.self_attn", has_gate=True)
            self.fp8(f"{name}.self_attn.indexer.index_qk_proj", (self.config["indexer_n_heads"] + 1) * 128, self.hidden)
            for norm in ("q_layernorm", "k_layernorm"):
                self.norm(f"{name}.self_attn.indexer.{norm}", 128)
        self.plain(f"{name}.mlp.gate", self.config["num_experts"], self.hidden)
        self.plain(f"{name}.mlp.shared_expert_gate", 1, self.hidden)
        for expert in ("shared_expert", *(f"experts.{each}" for each in range(self.config["num_experts"]))):
            self.mlp(f"{name}.mlp.{expert}", self.config["moe_intermediate_size"])
        for part in ("attn", "mlp"):
            self.gated_residual(f"{name}.{part}_hyper_connection")

    def longcat_layer(self, index: int) -> None:
        """It has two attentions and two MLPs, with experts beside them."""
        name, config = f"model.layers.{index}", self.config
        for half in range(2):
            self.norm(f"{name}.input_layernorm.{half}", self.hidden)
            self.norm(f"{name}.post_attention_layernorm.{half}", self.hidden)
            self.latent_attention(f"{name}.self_attn.{half}", has_indexer=True)
            self.mlp(f"{name}.mlps.{half}", config["intermediate_size"])
        choices = config["n_routed_experts"] + config["zero_expert_num"]
        self.plain(f"{name}.mlp.router.classifier", choices, self.hidden)
        self.tensors[f"{name}.mlp.router.e_score_correction_bias"] = torch.zeros(choices)
        for expert in range(config["n_routed_experts"]):
            self.mlp(f"{name}.mlp.experts.{expert}", config["expert_ffn_hidden_size"])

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
        elif "sparse_attention_config" in config:
            self.minimax_attention(f"{name}.self_attn")
        elif "linear_attention" in config.get("layer_types", [])[index : index + 1]:
            self.glm_linear_attention(f"{name}.self_attn")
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
    if config["model_type"] == "qwen4_exp":
        weights.gated_residual("model.hyper_connection_mixer", combines=False)
    else:
        weights.norm("model.norm", weights.hidden)
    if config["model_type"] == "deepseek_v4":
        weights.hyper_connection("model.hc_head", config["hc_mult"], 1)
    layer = {"qwen4_exp": weights.qwen_layer, "longcat_flash": weights.longcat_layer}.get(
        config["model_type"], weights.layer
    )
    for index in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        layer(index)
    return weights.tensors


def write(setup: Setup, folder: Path, device: torch.device) -> None:
    from safetensors.torch import save_file  # comes with SGLang

    config = config_of(setup)
    folder.mkdir(parents=True)
    save_file(weights_of(config, device), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(as_written(config), indent=1))
