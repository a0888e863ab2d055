"""DeepSeek-V4.1: selection. SGLang still prepares the queries, and compresses and stores the keys."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.dsv4.metadata import expand_index_page_table
from sglang.srt.layers.attention.dsv4.v41_indexer import scoring
from torch import Tensor

import kvsieve
from kvsieve.integrations._engines import Requests, candidate_keywords, uneven_requests

from ._hooks import Hook, around
from ._v4 import step_requests
from ._v4_attention import BACKEND, share_of


def _select(
    stock: Callable[..., None],
    backend: Any,
    layer: Any,
    x: Tensor,
    q_lora: Tensor,
    request_ids: Tensor,
    positions: Tensor,
    forward_batch: Any,
    **others: object,
) -> None:
    """Leaves slots in the metadata for this layer and those that reuse its picks, and any candidate blocks too."""
    share = share_of(backend)
    if not share.v41_selection:
        return stock(backend, layer, x, q_lora, request_ids, positions, forward_batch, **others)
    metadata, pool, mode = backend.forward_metadata, backend.token_to_kv_pool, forward_batch.forward_mode
    core, indexer, ratio = metadata.core_metadata, layer.indexer, layer.compress_ratio

    # Either the hidden states or the metadata may be padded.
    rows = min(x.shape[0], core.page_table.shape[0])
    values, scales, weights = scoring.index_q_and_weights(
        indexer=indexer, x=x[:rows], q_lora=q_lora[:rows], freqs_cis=layer.freqs_cis, positions=positions[:rows]
    )
    if mode.is_decode() or mode.is_target_verify():
        table = getattr(metadata, f"c{ratio}_indexer_metadata")[:rows]
        requests = step_requests(backend, forward_batch, table)
    else:
        table, requests = _prefill_requests(backend, ratio, request_ids[:rows], len(forward_batch.req_pool_indices))

    # SGLang's own counts of keys are at least 1, even for a first token that sees none.
    tokens = core.seq_lens_casual[:rows]
    slots = core.sparse_page_indices(ratio)[:rows]
    if indexer.is_candidate_source:
        metadata.candidate_metadata = slots.new_empty(rows, indexer.candidate_topk_blocks)
    blocks = metadata.candidate_metadata[:rows] if indexer.is_candidate_source or indexer.uses_candidates else None
    cache = pool.get_index_k_with_scale_buffer(layer.layer_id).unflatten(1, (pool.get_index_k_page_size(ratio), -1))
    kvsieve.index_topk(
        (values, scales), cache, weights, tokens if ratio == 1 else tokens // ratio, table, slots.shape[1], **requests,
        **candidate_keywords(blocks, indexer.candidate_block_size, indexer.is_candidate_source),
        out=slots, workspace=share.workspace,
    )  # fmt: skip


def _prefill_requests(backend: Any, ratio: int, request_ids: Tensor, batch_size: int) -> tuple[Tensor, Requests]:
    """A line for each request, since one for each row of a long prompt would take hundreds of megabytes.

    The rows may be only each request's last ones, so the batch's own counts would not fit. Padding follows them.
    """
    table = backend.forward_metadata.core_metadata.page_table
    if not (requests := uneven_requests(request_ids[:, None])):
        return _index_table(backend, table[: len(request_ids)], ratio), {}
    lines = table[requests["table_rows"][:batch_size]]
    return _index_table(backend, lines, ratio), {"q_indptr": requests["q_indptr"][: len(lines) + 1]}


def _index_table(backend: Any, table: Tensor, ratio: int) -> Tensor:
    """Index keys have smaller pages than latents, and the same slots."""
    page_size = backend.token_to_kv_pool.get_index_k_page_size(ratio)
    expanded: Tensor = expand_index_page_table(
        table, full_page_size=backend.page_size, compress_ratio=ratio, index_page_size=page_size
    )
    return expanded


def _plan(
    stock: Callable[..., object], backend: Any, core: Any, *, compress_ratio: int = 4, **others: object
) -> object:
    """A decode step's table takes the place of the plans for SGLang's scoring and top-k."""
    if compress_ratio == 4 or not share_of(backend).v41_selection:
        return stock(backend, core, compress_ratio=compress_ratio, **others)
    return _index_table(backend, core.page_table, compress_ratio)


HOOKS: dict[str, Hook] = {
    f"{BACKEND}._low_ratio_index_topk": around(_select),
    f"{BACKEND}.init_forward_metadata_indexer": around(_plan),
}
