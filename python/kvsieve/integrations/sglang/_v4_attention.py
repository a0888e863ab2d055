"""DeepSeek-V4 and V4.1: attention over a layer's window and its compressed keys, where they lie in SGLang's pools."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import kvsieve

from ._hooks import Hook, after, around

MODEL = "sglang.srt.models.deepseek_v4"
BACKEND = "sglang.srt.layers.attention.deepseek_v4_backend.DeepseekV4AttnBackend"


class Share(NamedTuple):
    """kvsieve's share of one model's attention."""

    decode: bool = False  # with the verification of drafts and their extension
    prefill: bool = False
    batch_invariant: bool = False
    workspace: Tensor | None = None
    v41_selection: bool = False

    def takes(self, forward_batch: Any) -> bool:
        return self.prefill if forward_batch.forward_mode.is_extend_without_speculative() else self.decode


def share_of(backend: Any) -> Share:
    return getattr(backend.model_runner, "kvsieve_v4", Share())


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
        layout = pool.get_extra_key_layout(layer_id)
        compressed = {
            "extra_ckv": _pages(pool.get_extra_key_buffer(layer_id), pool.get_extra_key_page_size(layer_id), layout),
            "extra_format": layout.value,
            "extra_slots": core.sparse_page_indices(compress_ratio)[:rows],
            "extra_slot_counts": core.sparse_topk_lengths(compress_ratio)[:rows],
        }
    layout = pool.get_swa_key_layout()
    window = _pages(pool.get_swa_key_buffer_radix(layer_id), pool.get_swa_key_page_size(), layout)
    kvsieve.sparse_mla_attention(
        q[:rows, :heads], None, window, None, core.swa_page_indices[:rows], backend.softmax_scale,
        slot_counts=core.swa_topk_lengths[:rows], sink=attn_sink[:heads], format=layout.value, **compressed,
        batch_invariant=share.batch_invariant, out=out[:rows, :heads], workspace=share.workspace,
    )  # fmt: skip
    return out


def _pages(buffer: Tensor, page_size: int, layout: Any) -> Tensor:
    """A pool's buffer has a padded line of bytes for each page. Its layout has the name of kvsieve's format."""
    return buffer[:, : page_size * layout.bytes_per_token].view(buffer.shape[0], page_size, layout.bytes_per_token)


HOOKS: dict[str, Hook] = {
    f"{MODEL}.MqaAttentionBase._kernel_num_heads": around(_count_heads),
    f"{BACKEND}._use_sparse_prefill": around(_unpacks_keys),
    f"{BACKEND}._forward_attention": around(_attend),
    f"{BACKEND}.init_forward_metadata_out_graph": after(lambda *_, **__: kvsieve.check_errors()),
}
