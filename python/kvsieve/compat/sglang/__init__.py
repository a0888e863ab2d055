"""SGLang's indexer calls under one import, from a module for each step of the indexer."""

from kvsieve import minimax_decode_topk_page_table

from .preparation import fused_q_indexer_rope_hadamard_fp4_quant, fused_q_indexer_rope_hadamard_quant, fused_scale
from .scoring import (
    CuteDSLPagedMQALogitsRunner,
    aiter_paged_mqa_logits,
    cutedsl_paged_mqa_logits,
    deepgemm_paged_mqa_logits_native,
    deepgemm_paged_mqa_logits_split,
)
from .selection import (
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
    minimax_decode_topk,
    plan_topk_v2,
    topk_transform_512,
    topk_transform_512_v2,
)

__all__ = [
    "CuteDSLPagedMQALogitsRunner",
    "aiter_paged_mqa_logits",
    "cutedsl_paged_mqa_logits",
    "deepgemm_paged_mqa_logits_native",
    "deepgemm_paged_mqa_logits_split",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "fused_q_indexer_rope_hadamard_fp4_quant",
    "fused_q_indexer_rope_hadamard_quant",
    "fused_scale",
    "minimax_decode_topk",
    "minimax_decode_topk_page_table",
    "plan_topk_v2",
    "topk_transform_512",
    "topk_transform_512_v2",
]
