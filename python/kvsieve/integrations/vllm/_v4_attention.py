"""DeepSeek-V4 and V4.1: attention over a layer's window and its compressed keys, where they lie in vLLM's caches.

`decode` and `prefill` take the keywords of the layer's methods that they stand for. vLLM's preparation may pad heads
of `q` and of `output`. That padding is neither read nor written.
"""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens

import kvsieve
from kvsieve.integrations._engines import shared_workspace

_Listed = tuple[Tensor, Tensor]  # each row's slots, and their number
# vLLM too tells a cache's records by their width.
_FORMATS = {584: "v4", 528: "v41_new", 288: "v41_fp4_new"}


def decode(
    layer: Any,
    *,
    q: Tensor,
    output: Tensor,
    kv_cache: Tensor | None,
    swa_metadata: Any,
    attn_metadata: Any,
    **_: object,
) -> None:
    compressed = None
    if layer.compress_ratio == 128:
        compressed = attn_metadata.c128a_global_decode_topk_indices, attn_metadata.c128a_decode_topk_lens
    elif kv_cache is not None:
        rows = slice(0, swa_metadata.num_decode_tokens)
        compressed = _slots(layer, layer.topk_indices_buffer[rows], rows, swa_metadata, attn_metadata)
    _attend(layer, q, output, (swa_metadata.decode_swa_indices, swa_metadata.decode_swa_lens), kv_cache, compressed)


def prefill(
    layer: Any, *, q: Tensor, output: Tensor, compressed_k_cache: Tensor | None, swa_metadata: Any, attn_metadata: Any,
    **_: object,
) -> None:  # fmt: skip
    compressed = None
    if compressed_k_cache is not None:
        rows = slice(swa_metadata.num_decode_tokens, swa_metadata.num_decode_tokens + swa_metadata.num_prefill_tokens)
        is_picked = layer.compress_ratio != 128
        positions = layer.topk_indices_buffer[rows] if is_picked else attn_metadata.c128a_prefill_topk_indices
        compressed = _slots(layer, positions, rows, swa_metadata, attn_metadata)
    window = swa_metadata.prefill_swa_indices, swa_metadata.prefill_swa_lens
    _attend(layer, q, output, window, compressed_k_cache, compressed)


def _slots(layer: Any, positions: Tensor, rows: slice, window: Any, compressed: Any) -> _Listed:
    page_size = compressed.block_size // layer.compress_ratio
    listed: _Listed = compute_global_topk_indices_and_lens(
        positions, window.token_to_req_indices[rows], compressed.block_table, page_size, window.is_valid_token[rows]
    )
    return listed


def _attend(
    layer: Any, q: Tensor, output: Tensor, window: _Listed, extra_cache: Tensor | None, compressed: _Listed | None
) -> None:
    (slots, counts), cache = window, layer.swa_cache_layer.kv_cache
    rows, heads = slots.shape[0], layer.n_local_heads  # a piecewise graph's queries have more rows
    extra: dict[str, Any] = {}
    if extra_cache is not None and compressed is not None:
        extra = {"extra_ckv": extra_cache, "extra_slots": compressed[0], "extra_slot_counts": compressed[1]}
        extra["extra_format"] = _FORMATS[extra_cache.shape[-1]]
    kvsieve.sparse_mla_attention(
        q[:rows, :heads], None, cache, None, slots, layer.scale, slot_counts=counts, sink=layer.attn_sink[:heads],
        format=_FORMATS[cache.shape[-1]], **extra, batch_invariant=envs.VLLM_BATCH_INVARIANT,
        out=output[:rows, :heads], workspace=shared_workspace(q.device),
    )  # fmt: skip
