"""SGLang's indexer calls under one import, from a module for each step; and in `flash_mla` its attention calls."""

from kvsieve import minimax_decode_topk_page_table

from . import flash_mla
from .preparation import fused_q_indexer_rope_hadamard_fp4_quant, fused_q_indexer_rope_hadamard_quant, fused_scale
from .scoring import (
    CuteDSLPagedMQALogitsRunner,
    aiter_paged_mqa_logits,
    aiter_paged_mqa_logits_persistent_schedule,
    aiter_paged_mqa_logits_verify,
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
    topk_transform_packed_v2,
    topk_transform_paged,
    topk_transform_paged_v2,
    topk_transform_ragged_v2,
)

__all__ = [
    "CuteDSLPagedMQALogitsRunner",
    "aiter_paged_mqa_logits",
    "aiter_paged_mqa_logits_persistent_schedule",
    "aiter_paged_mqa_logits_verify",
    "cutedsl_paged_mqa_logits",
    "deepgemm_paged_mqa_logits_native",
    "deepgemm_paged_mqa_logits_split",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "flash_mla",
    "fused_q_indexer_rope_hadamard_fp4_quant",
    "fused_q_indexer_rope_hadamard_quant",
    "fused_scale",
    "minimax_decode_topk",
    "minimax_decode_topk_page_table",
    "plan_topk_v2",
    "topk_transform_512",
    "topk_transform_512_v2",
    "topk_transform_packed_v2",
    "topk_transform_paged",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
]
