"""Tells whether a config describes the indexer that a layer computes.

Other models' indexers have the same sizes and parameters, and differ in a rotation or a norm. Their picks would look
plausible, so whatever is not known to be harmless is refused.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvsieve._calls.prepare import COMPRESSION_RATIO, HEAD_DIM
from kvsieve._calls.rope import ROPE_VALUES
from kvsieve.nn._config import Config

LAYER_NORM_EPS = 1e-6

# The keys with which models and engines describe an indexer.
_INDEXER_KEY = re.compile(
    r"(sparse_)?index(er)?_|dsa_|candidate_|kv_source_|compress_|no_rope_|nope_layer|(use_)?mla_(use_)?nope"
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
# What each may hold. An empty list counts as absent.
_FIXED: Mapping[str, tuple[Any, ...]] = {
    "index_head_dim": (HEAD_DIM,),
    "index_rope_dim": (ROPE_VALUES,),
    "index_kpool": (1,),
    "index_init_tokens": (0,),
    "index_local_tokens": (0,),
    "indexer_ssmax_scaling": (False,),
    "candidate_source_layer_id": (-1,),
    "candidate_topk_blocks": (0,),
    "candidate_block_size": (0,),
    **dict.fromkeys(("mla_nope", "mla_use_nope", "use_mla_nope"), (False,)),
}


class Family(NamedTuple):
    model_types: Mapping[str, str]  # by how the names of their classes begin
    free: frozenset[str]
    fixed: Mapping[str, tuple[Any, ...]]

    def check(self, config: Config) -> str | None:
        """Returns the model's type, or None for a config that only gives sizes."""
        model_type = self._model_type(config)
        config.require("qk_rope_head_dim", ROPE_VALUES)
        for name in config.names():
            if not _INDEXER_KEY.match(name) or name in self.free or config.get(name) in (None, [], ()):
                continue
            if name not in self.fixed:
                raise config.error(f"config has {name}, which may change the indexer in a way that this layer lacks")
            config.require(name, *self.fixed[name])
        return model_type

    def _model_type(self, config: Config) -> str | None:
        model_type: str = config.get("model_type", "")
        if model_type in self.model_types.values():
            return model_type
        # Some files name only the class, and engines file DeepSeek-V3.2 under V3.
        if model_type in ("", "deepseek_v3") and (classes := config.get("architectures")):
            prefix = re.split("For|Model|MTP", classes[0])[0]
            if prefix not in self.model_types:
                raise config.error(f"config.architectures is {classes}, expected {' or '.join(self.model_types)}")
            return self.model_types[prefix]
        if model_type:
            expected = " or ".join(map(repr, self.model_types.values()))
            raise config.error(f"config.model_type is {model_type!r}, expected {expected}: other indexers differ")
        return None


V32 = Family(
    {"DeepseekV32": "deepseek_v32", "GlmMoeDsa": "glm_moe_dsa"},
    _FREE | {"indexer_rope_interleave"},
    {
        **_FIXED,
        "index_group_size": (1,),
        "index_k_norm_type": ("layer", "layernorm"),
        **dict.fromkeys(("index_k_norm_eps", "indexer_norm_eps"), (LAYER_NORM_EPS,)),
    },
)
V4 = Family(
    {"DeepseekV4": "deepseek_v4"},
    _FREE | {"compress_rope_theta", "compress_rates", "compress_ratios", "compress_rate_hca"},
    {**_FIXED, "indexer_rope_interleave": (True,), "compress_rate_csa": (COMPRESSION_RATIO,)},
)
V41 = Family(
    {"DeepseekV41": "deepseek_v41", "DeepseekV41Text": "deepseek_v41_text"},
    _FREE
    | {"compress_rope_theta", "compress_ratios", "kv_source_layer_ids", "index_source_layer_ids"}
    | {"candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"},
    {**_FIXED, "indexer_rope_interleave": (True,)},
)
