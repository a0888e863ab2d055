"""Where each drop-in's original is."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Original:
    package: str  # as pip names it
    path: str  # of a source file in its wheel
    module: str  # ours, under kvsieve.compat
    names: tuple[str, ...]
    known_defaults: dict[str, str] = field(default_factory=dict)  # theirs, where ours means the same


_DEEP_GEMM = (
    *("fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits", "get_mqa_logits_metadata", "get_paged_mqa_logits_metadata"),
    *("get_num_sms", "set_num_sms", "get_pdl", "set_pdl"),
)
_FLASH_MLA = ("flash_mla_with_kvcache", "flash_mla_sparse_fwd", "get_mla_metadata")
_SGLANG_OPS = "sglang/kernels/ops/attention"
_WRAPPER = "BatchMLAPagedAttentionWrapper"

# The cache's dtype says whether it is FP8.
_FP8_FLAG = {"is_fp8_kvcache": "False"}

ORIGINALS = (
    Original("sgl-deep-gemm", "deep_gemm/__init__.py", "deep_gemm", _DEEP_GEMM),
    # Ours differs for bfloat16 weights alone, which this fork takes only with a logits_dtype of bfloat16.
    Original("vllm", "vllm/third_party/deep_gemm/_C.py", "deep_gemm", _DEEP_GEMM, {"logits_dtype": "torch.float32"}),
    Original(
        "sgl-flash-mla", "flash_mla/flash_mla_interface.py", "flash_mla",
        (*_FLASH_MLA, "FlashMLASchedMeta", "get_mla_decoding_metadata"),
    ),
    Original(
        "vllm", "vllm/third_party/flashmla/flash_mla_interface.py", "flash_mla",
        (*_FLASH_MLA, "FlashMLASchedMeta"), _FP8_FLAG,
    ),
    Original(
        "sglang-kernel", "sgl_kernel/flash_mla.py", "sglang.flash_mla", (*_FLASH_MLA, "FlashMLASchedMeta"), _FP8_FLAG
    ),
    # flash_mla_with_kvcache ignores use_legacy.
    Original(
        "sglang", f"{_SGLANG_OPS}/flash_mla_interface.py", "sglang.flash_mla",
        ("flash_mla_with_kvcache",), _FP8_FLAG | {"use_legacy": "True"},
    ),
    Original(
        "sglang", f"{_SGLANG_OPS}/flash_mla_interface.py", "sglang.flash_mla",
        ("flash_mla_sparse_fwd", "get_mla_metadata"),
    ),
    Original(
        "flashinfer-python", "flashinfer/topk.py", "flashinfer.topk",
        ("top_k", "topk", "top_k_page_table_transform", "top_k_ragged_transform"),
    ),
    Original(
        "flashinfer-python", "flashinfer/mla/_batch_mla/_wrapper.py", "flashinfer.mla",
        (f"{_WRAPPER}.__init__", f"{_WRAPPER}.plan", f"{_WRAPPER}.run"),
    ),
    Original(
        "flashinfer-python", "flashinfer/mla/_batch_mla/_contracts.py", "flashinfer.mla",
        ("MLAPlanMetadata", "MLAPlanMetadata.csr", "MLAPlanMetadata.dense", "MLAPlanMetadata.dual"),
    ),
    Original(
        "sglang-kernel", "sgl_kernel/top_k.py", "sglang",
        ("fast_topk_v2", "fast_topk_transform_fused", "fast_topk_transform_ragged_fused"),
    ),
    Original(
        "sglang", f"{_SGLANG_OPS}/dsv4/topk.py", "sglang",
        ("plan_topk_v2", *(f"topk_transform_{form}" for form in ("paged", "paged_v2", "ragged_v2", "packed_v2"))),
    ),
    Original(
        "sglang", f"{_SGLANG_OPS}/minimax_decode_topk.py", "sglang",
        ("minimax_decode_topk", "minimax_decode_topk_page_table"),
    ),
    Original(
        "sglang", f"{_SGLANG_OPS}/dsv4/norm_rope.py", "sglang",
        ("fused_q_indexer_rope_hadamard_quant", "fused_q_indexer_rope_hadamard_fp4_quant"),
    ),
    Original(
        "sglang", f"{_SGLANG_OPS}/dsa/paged_mqa_logits.py", "sglang",
        (
            "deepgemm_paged_mqa_logits_native", "deepgemm_paged_mqa_logits_split", "cutedsl_paged_mqa_logits",
            "aiter_paged_mqa_logits", "aiter_paged_mqa_logits_verify", "aiter_paged_mqa_logits_persistent_schedule",
        ),
    ),
    Original(
        "sglang", f"{_SGLANG_OPS}/dsa/cutedsl_paged_mqa_logits.py", "sglang", ("CuteDSLPagedMQALogitsRunner.forward",)
    ),
)  # fmt: skip

NOT_COMPARED = {
    "AITER is not published as a wheel": ("deepgemm_fp8_paged_mqa_logits",),
    "SGLang calls them, and sgl-deep-gemm 0.2.5 lacks them": (
        *("fp8_mqa_logits", "fp8_paged_mqa_logits"),
        *("fp8_fp4_mqa_logits_legacy", "get_mqa_logits_metadata_legacy"),
    ),
    "only SGLang's earlier releases have them": ("fused_scale", "topk_transform_512", "topk_transform_512_v2"),
    "it is no call": ("TopKTieBreak",),
}
