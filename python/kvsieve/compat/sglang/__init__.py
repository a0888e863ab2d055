"""SGLang's indexer calls under one import, from a module for each step of the indexer."""

from .scoring import (
    CuteDSLPagedMQALogitsRunner,
    aiter_paged_mqa_logits,
    cutedsl_paged_mqa_logits,
    deepgemm_paged_mqa_logits_native,
    deepgemm_paged_mqa_logits_split,
)

__all__ = [
    "CuteDSLPagedMQALogitsRunner",
    "aiter_paged_mqa_logits",
    "cutedsl_paged_mqa_logits",
    "deepgemm_paged_mqa_logits_native",
    "deepgemm_paged_mqa_logits_split",
]
