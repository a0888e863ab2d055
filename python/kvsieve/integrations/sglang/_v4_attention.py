"""DeepSeek-V4: attention over a layer's window and its compressed keys, where they lie in SGLang's pools."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.dsv4.sparse_prefill_utils import use_dsv4_q8kv8_sparse_prefill
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import print_info_once
from torch import Tensor

import kvsieve
from kvsieve.integrations._engines import report_parts, shared_workspace, why_leave_attention

from ._hooks import after, around

_MODEL = "sglang.srt.models.deepseek_v4"
_BACKEND = "sglang.srt.layers.attention.deepseek_v4_backend.DeepseekV4AttnBackend"
_TOKEN_BYTES = 584


class Share(NamedTuple):
    """kvsieve's share of one model's attention."""

    decode: bool = False  # with the verification of drafts and their extension
    prefill: bool = False
    batch_invariant: bool = False
    workspace: Tensor | None = None

    def takes(self, forward_batch: Any) -> bool:
        return self.prefill if forward_batch.forward_mode.is_extend_without_speculative() else self.decode


def share_of(backend: Any) -> Share:
    return getattr(backend.model_runner, "kvsieve_v4", Share())


def take_over(_result: None, runner: Any) -> None:
    """Runs when a model has loaded, before its pools and its attention back ends are made."""
    kinds = (sys.modules[_MODEL].MqaAttentionBase,) if _MODEL in sys.modules else ()
    layers: list[Any] = [module for module in runner.model.modules() if isinstance(module, kinds)]
    if not layers:
        return
    device = torch.device(runner.device)
    decode, prefill = (_why_leave(layers[0], device, is_prefill) for is_prefill in (False, True))
    selects = any(layer.compress_ratio == 4 for layer in layers)
    parts: dict[str, str | None] = {"selection": None} if selects else {}
    parts |= {"decode attention": decode, "prefill attention": prefill}
    parts["the compressors, and the preparation of queries and keys"] = "kvsieve does not replace DeepSeek-V4's"
    report_parts("SGLang", parts, print_info_once)

    _apply_hooks()
    # The indexer may run on a side stream, but that is joined before attention and forked again after it.
    workspace = shared_workspace(device) if selects or not decode else None
    is_deterministic = get_exec().deterministic.enable_deterministic_inference
    runner.kvsieve_v4 = Share(not decode, not prefill, is_deterministic, workspace)
    for layer in layers:
        # A layer lays out its queries before it knows who will attend.
        layer.kvsieve_unpadded = not decode and not prefill


def _why_leave(layer: Any, device: torch.device, is_prefill: bool) -> str | None:
    kernel = get_exec().kernel
    if layer.is_dsv41:
        return "kvsieve does not serve DeepSeek-V4.1"
    # This also covers the pools' other formats, which SGLang has for later cards only.
    if reason := why_leave_attention(device, heads=layer.n_local_heads, is_prefill=is_prefill):
        return reason
    if kernel.dsv4_attn_backend not in ("auto", "flashmla"):
        return f"--dsv4-attn-backend is {kernel.dsv4_attn_backend}"
    chosen = kernel.dsv4_prefill_backend
    if is_prefill and (chosen != "auto" or use_dsv4_q8kv8_sparse_prefill(chosen)):
        return "one of its prefill kernels was asked for by name"
    return None


@functools.cache
def _apply_hooks() -> None:
    """Not as the plug-in loads: the model's module reads settings as it is imported, and has needs of its own."""
    hooks = {
        f"{_MODEL}.MqaAttentionBase._kernel_num_heads": around(_count_heads),
        f"{_BACKEND}._use_sparse_prefill": around(_unpacks_keys),
        f"{_BACKEND}._forward_attention": around(_attend),
        f"{_BACKEND}.init_forward_metadata_out_graph": after(lambda *_, **__: kvsieve.check_errors()),
    }
    for target, (hook, kind) in hooks.items():
        HookRegistry._apply_target(target, [(kind, hook, None)])


def _count_heads(stock: Callable[..., int], layer: Any, num_tokens: int) -> int:
    return layer.n_local_heads if getattr(layer, "kvsieve_unpadded", False) else stock(layer, num_tokens)


def _unpacks_keys(stock: Callable[..., bool], backend: Any, forward_batch: Any, *, num_qo_tokens: int) -> bool:
    """Whether SGLang prepares a prefill over unpacked copies of the keys."""
    return not share_of(backend).prefill and stock(backend, forward_batch, num_qo_tokens=num_qo_tokens)


def _attend(
    stock: Callable[..., Tensor],
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    compress_ratio: int,
    save_kv_cache: bool = True,
    attn_sink: Any = None,
    **others: object,
) -> Tensor:
    """The result has the shape of `q`. Where a caller has padded its heads, the padding is neither read nor written."""
    share = share_of(backend)
    if not share.takes(forward_batch) or (backend.mtp_enabled and forward_batch.forward_mode.is_idle()):
        return stock(backend, q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink, **others)

    layer_id, heads = layer.layer_id, layer.tp_q_head_num
    core, pool = backend.forward_metadata.core_attn_metadata, backend.token_to_kv_pool
    if save_kv_cache:
        backend.store_cache(layer_id, k, forward_batch)

    # Either the queries or the metadata may have rows of padding.
    rows = min(q.shape[0], core.swa_page_indices.shape[0])
    out = q.new_empty(q.shape)
    if rows < q.shape[0]:
        out[rows:] = 0
    compressed: dict[str, Any] = {}
    if compress_ratio:
        compressed = {
            "extra_ckv": _pages(pool.get_extra_key_buffer(layer_id), pool.get_extra_key_page_size(layer_id)),
            "extra_slots": core.sparse_page_indices(compress_ratio)[:rows],
            "extra_slot_counts": core.sparse_topk_lengths(compress_ratio)[:rows],
        }
    window = _pages(pool.get_swa_key_buffer_radix(layer_id), pool.get_swa_key_page_size())
    kvsieve.sparse_mla_attention(
        q[:rows, :heads], None, window, None, core.swa_page_indices[:rows], backend.softmax_scale,
        slot_counts=core.swa_topk_lengths[:rows], sink=attn_sink[:heads], **compressed,
        batch_invariant=share.batch_invariant, out=out[:rows, :heads], workspace=share.workspace,
    )  # fmt: skip
    return out


def _pages(buffer: Tensor, page_size: int) -> Tensor:
    """A pool's buffer has a padded line of bytes for each page."""
    return buffer[:, : page_size * _TOKEN_BYTES].view(buffer.shape[0], page_size, _TOKEN_BYTES)
