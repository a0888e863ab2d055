"""The configuration of each setup's model.

An MLP shrinks with the heads, so a model with an eighth of them has the shapes of one rank in eight.
"""

from typing import Any

from .setups import LAYERS, Setup

VOCABULARY = 16384
BLOCK = 128  # of the weights' scales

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
        "weight_block_size": [BLOCK, BLOCK],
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
# The hybrid models have one layer of linear attention, since SGLang sizes their pools and prefix cache by its state.
_HYBRID = ["linear_attention", *["full_attention"] * (LAYERS - 1)]
_FAMILIES["glmflash"] = {
    "architectures": ["Glm5NextForConditionalGeneration"], "model_type": "glm5_next", "hidden_size": 4096,
    "q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256, "index_n_heads": 32,
    "index_kpool": 4, "index_kpool_compress": True, "index_kpool_always_select_tail": True, "layer_types": _HYBRID,
    "linear_num_heads": 8, "linear_head_dim": 128, "linear_lower_bound": -5.0, "swiglu_limit": 10.0,
    # SGLang builds a vision tower anyway. It gets no weights, and never runs.
    "language_model_only": True, "pad_token_id": 0,
    "vision_config": {"depth": 1, "hidden_size": 256, "num_heads": 2, "out_hidden_size": 256, "swiglu_limit": 10.0},
}
_FAMILIES["longcat"] = {
    "architectures": ["LongcatFlashForCausalLM"], "model_type": "longcat_flash", "hidden_size": 6144,
    "num_hidden_layers": LAYERS // 2, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
    "index_n_heads": 32, "index_k_norm_type": "rms", "index_init_tokens": 16, "index_local_tokens": 1024,
    "mla_scale_q_lora": False, "mla_scale_kv_lora": False, "expert_ffn_hidden_size": 256, "moe_topk": 4,
    "zero_expert_num": 8, "rope_scaling": _FAMILIES["v32"]["rope_scaling"],
}
_FAMILIES["qwen"] = {
    "architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp", "language_model_only": True,
    "hidden_size": 2048, "head_dim": 256, "partial_rotary_factor": 0.25, "layer_types": _HYBRID, "num_experts": 32,
    "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048,
    "indexer_compress_ratio": 4, "hc_count": 4, "hc_lowrank": 320, "linear_num_key_heads": 4,
    "linear_num_value_heads": 8, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 256, "full_attention_interval": 4,
    "quantization_config": _COMMON["quantization_config"] | {"ignored_layers": [
        f"model.layers.0.linear_attn.in_proj_{name}" for name in ("a", "b", "ba")
    ]},
}
_FAMILIES["minimax"] = {
    "architectures": ["MiniMaxM3SparseForCausalLM"], "model_type": "minimax_m2", "hidden_size": 6144,
    "head_dim": 128, "rotary_dim": 64, "use_qk_norm": True, "qk_norm_type": "per_head", "use_gemma_norm": True,
    "moe_layer_freq": [0] * LAYERS, "n_shared_experts": 0,
}
_MINIMAX_INDEXER = {
    "sparse_attention_freq": [1] * LAYERS, "sparse_disable_index_value": [1] * LAYERS, "sparse_index_dim": 128,
    "sparse_block_size": 128, "sparse_topk_blocks": 16, "sparse_init_block": 0, "sparse_local_block": 1,
}
# SGLang builds an MTP layer, and the layers of V4, LongCat and Qwen with experts only. A few small ones will do.
_FEW_EXPERTS = {
    "n_routed_experts": 32, "moe_intermediate_size": 256, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
# fmt: on
_MLP_WIDTH_PER_HEAD = {"v32": 144, "v4": 32, "v41": 32}  # or else 192
_ONLY_FOR_LATENTS = ("qk_rope_head_dim", "kv_lora_rank", "index_head_dim", "index_n_heads", "index_topk")


def config_of(setup: Setup) -> dict[str, Any]:
    sizes: dict[str, Any] = {
        "num_attention_heads": setup.heads,
        "num_key_value_heads": setup.key_heads or setup.heads,
        "intermediate_size": setup.heads * _MLP_WIDTH_PER_HEAD.get(setup.family, 192),
        "num_nextn_predict_layers": int(setup.speculates),
    }
    groups = {"o_groups": setup.heads // 8} if setup.is_v4 else {}
    experts = _FEW_EXPERTS if setup.speculates or setup.is_v4 or setup.family in ("longcat", "qwen") else {}
    if setup.family == "minimax":
        sizes["dense_intermediate_size"] = sizes["intermediate_size"]
        sizes["sparse_attention_config"] = _MINIMAX_INDEXER | {"sparse_num_index_heads": setup.key_heads}
    common = {name: value for name, value in _COMMON.items() if not (setup.key_heads and name in _ONLY_FOR_LATENTS)}
    return common | sizes | groups | experts | _FAMILIES[setup.family]


def as_written(config: dict[str, Any]) -> dict[str, Any]:
    """SGLang takes Qwen's sizes only from a part of their own, as it would find them beside a vision tower's."""
    if config["model_type"] != "qwen4_exp":
        return config
    shared = ("architectures", "model_type", "language_model_only", "torch_dtype", "quantization_config")
    return {name: config[name] for name in shared} | {"text_config": config | {"model_type": "qwen4_exp_text"}}
