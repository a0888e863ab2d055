"""The table of the models' indexers, and the check that a config describes one of them.

Other models' indexers have the same sizes and parameters, and differ in a rotation or a norm. Their picks would look
plausible, so whatever is not known to be harmless is refused.
"""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from kvsieve._calls.prepare import COMPRESSION_RATIO, HEAD_DIM, WIDE_HEAD_DIM
from kvsieve._calls.rope import ROPE_VALUES
from kvsieve.nn._config import Config

NORM_EPS = 1e-6
POOL_SIZES = (4, 8, 16, 32, 64)
BLOCK_SIZES = tuple(1 << shift for shift in range(5, 17))

# The keys with which models and engines describe an indexer.
_INDEXER_KEY = re.compile(
    r"(sparse_)?index(er)?_|sparse_attention_config|dsa_|candidate_|kv_source_|compress_|no_rope_|nope_layer"
    r"|(use_)?mla_(use_)?nope"
)

# Read by the layers, or about which layers run an indexer and how an engine stores it.
_FREE = frozenset(
    {
        *("index_n_heads", "index_topk", "indexer_types", "index_topk_freq", "index_topk_pattern"),
        *("index_skip_topk_offset", "index_sharing", "index_share_for_mtp_iteration", "index_tp_size"),
        *("index_apply_hadamard", "index_fused_neox_rope", "index_wk_unquantized", "index_k_norm_fp32"),
        *("index_bf16_head_gate", "index_kv_dtype", "indexer_dtype"),
    }
)
_NOPE_KEYS = frozenset({"mla_nope", "mla_use_nope", "use_mla_nope"})  # attention has no RoPE
# What each may hold. An empty list counts as absent.
_FIXED: Mapping[str, tuple[Any, ...]] = {
    "index_head_dim": (HEAD_DIM,),
    "qk_rope_head_dim": (ROPE_VALUES,),
    "index_rope_dim": (ROPE_VALUES,),
    "index_kpool": (1,),
    "index_init_tokens": (0,),
    "index_local_tokens": (0,),
    "indexer_ssmax_scaling": (False,),
    "candidate_source_layer_id": (-1,),
    "candidate_topk_blocks": (0,),
    "candidate_block_size": (0,),
    **dict.fromkeys(_NOPE_KEYS, (False,)),
}


# With a key for each token, and a LayerNorm.
_PER_TOKEN: Mapping[str, tuple[Any, ...]] = {
    **_FIXED,
    "index_group_size": (1,),
    "index_k_norm_type": ("layer", "layernorm"),
    **dict.fromkeys(("index_k_norm_eps", "indexer_norm_eps"), (NORM_EPS,)),
}
_INTERLEAVED = {"indexer_rope_interleave": (True,)}


class Family(NamedTuple):
    """How a model's indexer differs from DeepSeek-V3.2's."""

    model_types: Mapping[str, str]  # by how the names of their classes begin
    free: frozenset[str] = _FREE
    fixed: Mapping[str, tuple[Any, ...]] = _PER_TOKEN
    section: str = ""  # a dict within the config that holds the indexer's settings
    renames: Mapping[str, str | None] = MappingProxyType({})  # of those
    heads_key: str = "index_n_heads"
    picks_key: str = "index_topk"
    eps_key: str = ""  # of the norms, if their epsilon is not NORM_EPS

    has_rope: bool = True
    interleaved: bool | None = False  # unless the config has indexer_rope_interleave, which None requires
    rope_last: bool = False
    hadamard: bool = True
    v41_rounding: bool = False
    power_of_two_scales: bool = False

    has_weights: bool = True  # and the projections wq_b and weights_proj
    needs_q_lora: bool = True  # otherwise the queries come from the hidden states, unless the config has q_lora_rank
    scales_by_position: bool = False  # Mistral's queries, with their own norm, and its learned RoPE

    def checked(self, config: Config) -> Config:
        """Returns the config with all of the indexer's settings at its top."""
        config = config.with_section(self.section, self.renames)
        for name in config.names():
            if name in self.free or name == self.section or not (name in self.fixed or _INDEXER_KEY.match(name)):
                continue
            if config.get(name) in (None, [], ()):
                continue
            if name not in self.fixed:
                raise config.error(f"config has {name}, which may change the indexer in a way that this layer lacks")
            config.require(name, *self.fixed[name])
        return config

    def eps(self, config: Config) -> float:
        eps: float = config.get(self.eps_key, NORM_EPS)
        return eps


_V32_FREE = _FREE | {"indexer_rope_interleave"}
_V4_FREE = _FREE | {"compress_rope_theta", "compress_ratios"}

V32 = Family({"DeepseekV32": "deepseek_v32"}, _V32_FREE)
GLM5 = Family({"GlmMoeDsa": "glm_moe_dsa"}, _V32_FREE, interleaved=True)
DOTS3 = Family(
    {"Dots3Note": "dots3_note", "Dots3NoteText": "dots3_note_text"}, fixed={**_PER_TOKEN, **_INTERLEAVED},
    interleaved=True,
)  # fmt: skip
HY4 = Family(
    {"HYV4": "hy_v4", "HYV4VL": "hy_v4_vl", "HYV4VLText": "hy_v4_vl_text"},
    fixed={**_FIXED, **_INTERLEAVED, "index_group_size": (1,)},
    eps_key="rms_norm_eps",
    interleaved=True,
    rope_last=True,
)
KIMI = Family(
    {"KimiK31": "kimi_k31", "KimiLinear": "kimi_linear", "KimiK3Linear": "kimi_linear"},
    _FREE | _NOPE_KEYS | {"qk_rope_head_dim", "index_k_norm_eps"},
    {**_PER_TOKEN, "index_rope_dim": (0,)},
    section="dsa_config",
    renames={
        "index_num_heads": "index_n_heads",
        "dsa_layers": None,
        **{name: name for name in (*_FREE, "index_head_dim", "index_rope_dim", "index_k_norm_type")},
    },
    eps_key="rms_norm_eps",
    has_rope=False,
    hadamard=False,
    power_of_two_scales=True,
    needs_q_lora=False,
)
# SGLang's back ends take different RoPEs for a config that does not say.
LONGCAT = Family(
    {"LongcatFlash": "longcat_flash"},
    _V32_FREE | {"index_init_tokens", "index_local_tokens", "index_k_norm_eps"},
    {**_PER_TOKEN, "index_k_norm_type": ("layer", "rms")},
    eps_key="index_k_norm_eps",
    interleaved=None,
)
MISTRAL = Family(
    {"MistralLarge4": "mistral_large4", "MistralLarge4Text": "mistral_large4_text"},
    _FREE | {"no_rope_layers", "kv_source_layers"},
    {**_PER_TOKEN, **_INTERLEAVED, "indexer_ssmax_scaling": (True,), "q_lora_rank": (None,)},
    interleaved=True,
    needs_q_lora=False,
    scales_by_position=True,
)
V4 = Family(
    {"DeepseekV4": "deepseek_v4"},
    _V4_FREE | {"compress_rates", "compress_rate_hca"},
    {**_FIXED, **_INTERLEAVED, "compress_rate_csa": (COMPRESSION_RATIO,)},
    eps_key="rms_norm_eps",
    interleaved=True,
    rope_last=True,
)
V41 = Family(
    {"DeepseekV41": "deepseek_v41", "DeepseekV41Text": "deepseek_v41_text"},
    _V4_FREE
    | {"kv_source_layer_ids", "index_source_layer_ids"}
    | {"candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"},
    {**_FIXED, **_INTERLEAVED},
    eps_key="rms_norm_eps",
    interleaved=True,
    rope_last=True,
    hadamard=False,
    v41_rounding=True,
    power_of_two_scales=True,
)
GLM5_NEXT = Family(
    {"Glm5Next": "glm5_next", "Glm5NextText": "glm5_next_text"},
    _V32_FREE | _NOPE_KEYS | {"index_group_size"},
    {
        **_PER_TOKEN,
        **dict.fromkeys(("qk_rope_head_dim", "index_rope_dim"), (0,)),
        **dict.fromkeys(("index_kpool_always_select_tail", "index_kpool_compress"), (True,)),
        "index_kpool": POOL_SIZES,
    },
    has_rope=False,
    power_of_two_scales=True,
)
QWEN = Family(
    {
        name + text: model_type + text_type
        for name, model_type in (("Qwen4Exp", "qwen4_exp"), ("Qwen4", "qwen4"), ("Qwen4Moe", "qwen4_moe"))
        for text, text_type in (("", ""), ("Text", "_text"))
    },
    _FREE | {"indexer_n_heads", "indexer_budget", "index_group_size"},
    {"indexer_head_dim": (HEAD_DIM, WIDE_HEAD_DIM), "indexer_kv_heads": (1,), "indexer_compress_ratio": POOL_SIZES},
    heads_key="indexer_n_heads",
    picks_key="indexer_budget",
    eps_key="rms_norm_eps",
    hadamard=False,
    has_weights=False,
    needs_q_lora=False,
)
MINIMAX = Family(
    {"MiniMaxM3Sparse": "minimax_m3_vl", "MiniMaxM3VL": "minimax_m3_vl", "MiniMaxM3VLText": "minimax_m3_vl_text"},
    _FREE | {"index_topk_blocks", "index_local_blocks", "index_group_size"},
    {
        "index_head_dim": (HEAD_DIM,),
        "index_block_size": BLOCK_SIZES,
        "rotary_dim": (ROPE_VALUES,),
        "sparse_attention_config.sparse_init_block": (0,),
        "sparse_attention_config.sparse_score_type": ("max",),
    },
    section="sparse_attention_config",
    renames={
        "sparse_num_index_heads": "index_n_heads",
        "sparse_index_dim": "index_head_dim",
        "sparse_block_size": "index_block_size",
        "sparse_topk_blocks": "index_topk_blocks",
        "sparse_local_block": "index_local_blocks",
        **dict.fromkeys(("use_sparse_attention", "sparse_attention_freq", "sparse_disable_index_value")),
    },
    picks_key="index_topk_blocks",
    eps_key="rms_norm_eps",
    hadamard=False,
    has_weights=False,
    needs_q_lora=False,
)


def family_of(config: Config, families: Sequence[Family]) -> Family | None:
    """None for a config that only gives sizes. Raises for a model of none of these families."""
    model_type: str = config.get("model_type", "")
    by_type = {name: family for family in families for name in family.model_types.values()}
    if model_type in by_type:
        return by_type[model_type]
    # Some files name only the class, and engines file DeepSeek-V3.2 under V3.
    if model_type in ("", "deepseek_v3") and (classes := config.get("architectures")):
        by_class = {name: family for family in families for name in family.model_types}
        prefix = re.split("For|Model|MTP", classes[0])[0]
        if prefix not in by_class:
            raise config.error(f"config.architectures is {classes}, expected {' or '.join(by_class)}")
        return by_class[prefix]
    if model_type:
        expected = " or ".join(map(repr, by_type))
        raise config.error(f"config.model_type is {model_type!r}, expected {expected}: other indexers differ")
    return None


def read_config(layer: object, source: object, *families: Family) -> tuple[Family, Config]:
    """For a layer that serves these families. A config that only gives sizes is the first's."""
    config = Config(type(layer).__name__, source).with_text()
    family = family_of(config, families) or families[0]
    return family, family.checked(config)
