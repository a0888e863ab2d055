"""DeepSeek-V4: selection. SGLang still prepares the queries, and compresses and stores the keys."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_memory
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer
from torch import Tensor

import kvsieve
from kvsieve.integrations._engines import Requests, even_requests, query_rows, uneven_requests

from ._hooks import Hook, after, around, instead
from ._refusals import check_indexer
from ._v4_attention import share_of

_INDEXER = "sglang.srt.layers.attention.dsv4.indexer"


def _check(_result: None, indexer: Any, *_arguments: object, **_keywords: object) -> None:
    check_indexer(indexer, {"--enable-hisparse with DeepSeek-V4": get_memory().enable_hisparse})


def forward(
    backend: Any,
    x: Tensor,
    q_lora: Tensor,
    c4_indexer: Any,
    forward_batch: Any,
    alt_streams: list[torch.cuda.Stream] | None = None,
    enable_multi_stream: bool = False,
    q_lora_ready: torch.cuda.Event | None = None,
    skip_compressor: bool = False,
    q_lora_quant: object = None,
) -> None:
    """Leaves slots in the metadata's `c4_sparse_page_indices`, and positions in any `c4_sparse_raw_indices`."""
    if forward_batch.forward_mode.is_idle():
        return
    core, paging = backend.forward_metadata.core_metadata, backend.forward_metadata.indexer_metadata
    pool = backend.token_to_kv_pool

    # Either the hidden states or the metadata may be padded.
    num_rows = min(x.shape[0], q_lora.shape[0], core.positions.shape[0])
    inputs = (x[:num_rows], q_lora[:num_rows], c4_indexer, core.positions[:num_rows], forward_batch)
    if enable_multi_stream:
        q, weights = backend._forward_prepare_multi_stream(*inputs, alt_streams, q_lora_ready)
    else:
        quantised = q_lora_quant if q_lora.shape[0] == num_rows else None
        q, weights = backend._forward_prepare_normal(*inputs, skip_compressor, quantised)

    rows = slice(0, min(num_rows, paging.page_table.shape[0]))
    table, slots = paging.page_table[rows], core.c4_sparse_page_indices[rows]
    capturer = get_global_indexer_capturer()
    positions = core.c4_sparse_raw_indices
    if positions is None and capturer is not None:
        positions = torch.empty_like(slots)
    cache = pool.get_index_k_with_scale_buffer(layer_id=c4_indexer.layer_id)
    kvsieve.index_topk(
        query_rows(q, rows),
        cache.unflatten(1, (paging.compressed_page_size, -1)),
        weights[rows],
        paging.compressed_seq_lens[rows],
        table,
        slots.shape[1],
        **step_requests(backend, forward_batch, table),
        out=slots,
        out_positions=None if positions is None else positions[rows],
        workspace=share_of(backend).workspace,
    )
    if capturer is not None:
        capturer.capture(pool.layer_mapping[c4_indexer.layer_id].compress_layer_id, positions)


def step_requests(backend: Any, forward_batch: Any, table: Tensor) -> Requests:
    """For a table with a line a row."""
    mode = forward_batch.forward_mode
    if mode.is_decode():
        return {}
    if mode.is_target_verify() and forward_batch.ragged_verify_layout is None:
        rows_each = backend.speculative_num_draft_tokens
        if table.shape[0] == forward_batch.batch_size * rows_each:
            return even_requests(table, rows_each)
    return uneven_requests(table)


def _plan(stock: Callable[..., None], paging: Any) -> None:
    """Leaves out the kernels that plan SGLang's scoring and top-k. DeepSeek-V4.1's indexers have other ratios."""
    if paging.compress_ratio != 4:
        return stock(paging)
    paging.deep_gemm_metadata = paging.topk_metadata = None


HOOKS: dict[str, Hook] = {
    f"{_INDEXER}.C4Indexer.__init__": after(_check),
    f"{_INDEXER}.C4IndexerBackendMixin.forward_c4_indexer": instead(forward),
    "sglang.srt.layers.attention.dsv4.metadata.PagedIndexerMetadata.__post_init__": around(_plan),
}
