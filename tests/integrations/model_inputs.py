"""Small seeded models of `transformers`, untouched and with kvsieve enabled."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

import kvsieve
from kvsieve.integrations.transformers import enable

LATENT_FAMILIES = ("v32", "glm5", "hy4", "dots3")
FAMILIES = (*LATENT_FAMILIES, "v4")
ROUNDING = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "q_lora_rank": 32,
    "index_n_heads": 8,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,  # all of them, so that rounding cannot change a token's experts
    "pad_token_id": 0,
    "eos_token_id": None,
}
LATENT = {
    "num_key_value_heads": 4,
    "intermediate_size": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "num_hidden_layers": 3,
    "mlp_layer_types": ["dense"] * 3,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
CONFIGS = {
    "v32": (
        "DeepseekV32",
        {**LATENT, "max_position_embeddings": 256, "rope_parameters": {**YARN, "mscale_all_dim": 1.0}},
    ),
    "glm5": ("GlmMoeDsa", {**LATENT, "indexer_types": ["full", "shared", "full"]}),
    "hy4": ("HYV4", {**LATENT, "indexer_types": ["full", "shared", "full"], "hc_mult": 2, "bos_token_id": None}),
    "dots3": (
        "Dots3NoteText",
        {
            **LATENT,
            "num_hidden_layers": 4,
            "mlp_layer_types": ["dense"] * 4,
            "layer_types": ["indexed_attention", "sliding_attention", "indexed_attention", "indexed_attention"],
            "sliding_window": 6,
            "swa_num_attention_heads": 2,
            "swa_num_key_value_heads": 2,
            "swa_q_lora_rank": 16,
            "swa_kv_lora_rank": 16,
        },
    ),
    "v4": (
        "DeepseekV4",
        {
            "num_hidden_layers": 3,
            "layer_types": ["compressed_sparse_attention", "sliding_attention", "heavily_compressed_attention"],
            "mlp_layer_types": ["moe"] * 3,
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
            "sliding_window": 6,
            "o_groups": 2,
            "o_lora_rank": 16,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
        },
    ),
}
HYBRID = {"layer_types": ["indexed_attention", "linear_attention", "indexed_attention"], "num_hidden_layers": 3}
QWEN = {
    **HYBRID,
    **{"num_key_value_heads": 2, "head_dim": 128, "hc_count": 2, "hc_lowrank": 8, "intermediate_size": 64},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"num_experts": 2, "shared_expert_intermediate_size": 32},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_compress_ratio": 4},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
NEWER_CONFIGS = {
    "hy4_vl": ("HYV4VLText", CONFIGS["hy4"][1]),
    # Its last two layers read the latents of the first two, of which the second has no RoPE.
    "mistral": (
        "MistralLarge4Text",
        {
            **LATENT,
            **{"num_hidden_layers": 4, "mlp_layer_types": ["dense"] * 4, "no_rope_layers": [1, 0, 0, 1]},
            **{"kv_source_layers": [0, 1, 1, 0], "indexer_types": ["full", "full", "full", "shared"]},
        },
    ),
    "glm5_next": (
        "Glm5NextText",
        {
            **LATENT,
            **{"num_hidden_layers": 4, "mlp_layer_types": ["dense"] * 4, "index_kpool": 4},
            "layer_types": ["indexed_attention", "indexed_attention", "linear_attention", "indexed_attention"],
            "indexer_types": ["full", "shared", "full", "full"],
            **{"linear_num_heads": 2, "linear_head_dim": 16, "hc_mult": 2, "hc_sinkhorn_iters": 2},
        },
    ),
    "qwen4_exp": ("Qwen4ExpText", QWEN),
    "qwen4": ("Qwen4Text", {**QWEN, "indexer_head_dim": 256}),
    "qwen4_moe": ("Qwen4MoeText", {**QWEN, "head_dim": 256, "indexer_head_dim": 256}),
    "minimax": (
        "MiniMaxM3VLText",
        {
            **{"num_hidden_layers": 3, "layer_types": ["indexed_attention", "full_attention", "indexed_attention"]},
            **{"mlp_layer_types": ["dense"] * 3, "dense_intermediate_size": 64, "bos_token_id": None},
            **{"num_key_value_heads": 2, "index_n_heads": 2, "index_block_size": 32, "partial_rotary_factor": 0.5},
        },
    ),
}
# The models that have a head only beside a vision tower.
VISION = {
    "hy4_vl": {"num_hidden_layers": 1, "num_attention_heads": 1, "max_image_size": 32, "out_hidden_size": 64},
    "mistral": {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32},
    "glm5_next": {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "projection_intermediate_size": 16},
}


@torch.no_grad()
def make_model(family, device, dtype=torch.float32, k=64, **changes):
    """Weights that keep activations near 1, so that attention is far from uniform and moves the logits."""
    prefix, settings = (CONFIGS | NEWER_CONFIGS)[family]
    budget = (
        {"indexer_budget": k}
        if "qwen" in family
        else {"index_topk_blocks": k // 32}
        if family == "minimax"
        else {"index_topk": k}
    )
    config = getattr(transformers, prefix + "Config")(**copy.deepcopy({**COMMON, **settings, **budget, **changes}))
    auto = transformers.AutoModelForCausalLM
    if family in VISION:
        vision = {"hidden_size": 16, "intermediate_size": 16, **VISION[family]}
        whole = getattr(transformers, prefix.removesuffix("Text") + "Config")
        config, auto = whole(text_config=config, vision_config=vision), transformers.AutoModelForImageTextToText
    model = auto.from_config(config, dtype=dtype, experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm.weight" in name:
            parameter.copy_(0.2 * noise + (0 if "qwen" in family or family == "minimax" else 1))
        else:
            is_matrix = parameter.ndim > 1 and "position_bias" not in name and "embed" not in name
            parameter.copy_(noise * (parameter.shape[-1] ** -0.5 if is_matrix else 0.5))
    return model.to(device).eval()


def make_pair(family, device, dtype=torch.float32, **changes):
    """The untouched model and an enabled copy."""
    model = make_model(family, device, dtype, **changes)
    return model, enable(copy.deepcopy(model))


def prompts(device, *lengths):
    """The inputs of a left-padded batch."""
    width = max(lengths)
    ids = torch.randint(1, VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def distance(got, expected):
    """The largest error of a vector, as a share of its norm."""
    return float(((got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max())


def real_logits(model, inputs, **keywords):
    return model(**inputs, **keywords).logits[inputs["attention_mask"].bool()]


@contextlib.contextmanager
def counted_kernel_rows(call="sparse_mla_attention"):
    """A list that receives the rows of each call of the sparse attention."""
    rows, attend = [], getattr(kvsieve, call)

    def counted(q, *arguments, **keywords):
        rows.append(len(q))
        return attend(q, *arguments, **keywords)

    with mock.patch.object(kvsieve, call, counted):
        yield rows


def collected_picks(model):
    """A list that receives the result of each call of an indexer."""
    picks = []
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):
            module.register_forward_hook(lambda module, inputs, output: picks.append(output))
    return picks
