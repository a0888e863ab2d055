"""Why the card or the server's settings keep a part of DeepSeek-V4 or V4.1 with SGLang. None if they do not."""

from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsv4.sparse_prefill_utils import use_dsv4_q8kv8_sparse_prefill
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_observability, get_parallel

from kvsieve.integrations._engines import first_reason

from ._packages import why_leave_mla


def why_leave_v4_attention(*, heads: int, is_prefill: bool) -> str | None:
    kernel = get_exec().kernel
    if reason := why_leave_mla(heads=heads, is_prefill=is_prefill):
        return reason
    if kernel.dsv4_attn_backend not in ("auto", "flashmla"):
        return f"--dsv4-attn-backend is {kernel.dsv4_attn_backend}"
    chosen = kernel.dsv4_prefill_backend
    if is_prefill and (chosen != "auto" or use_dsv4_q8kv8_sparse_prefill(chosen)):
        return "one of its prefill kernels was asked for by name"
    return None


def why_leave_v41() -> str | None:
    """kvsieve takes selection and all attention or none, whatever the heads. Only it reads V4.1's records on Hopper."""
    parallel, settings = get_parallel(), get_exec()
    return why_leave_v4_attention(heads=1, is_prefill=True) or first_reason(
        "kvsieve does not serve DeepSeek-V4.1 with",
        {
            "context parallelism": parallel.enable_prefill_cp or parallel.attn_cp_size > 1 or parallel.dcp_size > 1,
            "--enable-encoder-swa-bounded-replay": settings.features.enable_encoder_swa_bounded_replay,
            "--enable-nvidia-megakernel": settings.kernel.enable_nvidia_megakernel,
        },
    )


def why_leave_v41_records() -> str | None:
    """Whatever else copies, shares or inspects the pools' bytes keeps the records that it has had on Hopper."""
    memory, layout = get_memory(), envs.SGLANG_DSV4_KV_LAYOUT
    if layout.is_set() and layout.get().lower() == "v4":
        return "SGLANG_DSV4_KV_LAYOUT is v4"
    return first_reason(
        "kvsieve is not tested on DeepSeek-V4.1's own records with",
        {
            "--disaggregation-mode": get_disagg().disaggregation_mode != "null",
            "--enable-hierarchical-cache": memory.enable_hierarchical_cache,
            "--enable-lmcache": memory.enable_lmcache,
            "--enable-flexkv": memory.enable_flexkv,
            "--enable-unified-cache-external-linker": memory.enable_unified_cache_external_linker,
            "--radix-cache-backend": memory.radix_cache_backend,
            "--enable-unified-memory": memory.enable_unified_memory,
            "--kv-canary": get_observability().kv_canary != "none",
        },
    )
