"""One call of vLLM's `sparse_attn_indexer`. Attention expects positions in `topk_indices_buffer`, then -1."""

import dataclasses
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import kv_cache_as_quant_view, should_skip_indexer_scoring
from vllm.utils.torch_utils import _resolve_layer_name

import kvsieve
from kvsieve.integrations._engines import Requests, even_indptr, even_requests, query_rows, uneven_requests


@dataclasses.dataclass(frozen=True)
class _Layer:
    q: Tensor | tuple[Tensor, Tensor]
    weights: Tensor
    cache: Tensor
    picks: Tensor

    def pick(self, rows: slice, seq_lens: Tensor, table: Tensor, max_seq_len: int, requests: Requests) -> None:
        kvsieve.index_topk(
            query_rows(self.q, rows), self.cache, self.weights[rows], seq_lens, table, self.picks.shape[1],
            **requests, max_seq_len=max_seq_len, out_positions=self.picks[rows],
        )  # fmt: skip


def run_indexer(original: Callable[[], object], call: SimpleNamespace) -> None:
    """`original` makes vLLM's own call, and `call` holds its arguments by name."""
    context = get_forward_context()
    by_layer = context.attn_metadata
    if not isinstance(by_layer, dict):
        original()
        _show_peak_memory(call)
        return

    # Shown a step with nothing to score, vLLM's call stores the new keys and clears the picks.
    name = _resolve_layer_name(call.k_cache_prefix)
    step = by_layer[name]
    by_layer[name] = dataclasses.replace(step, num_decodes=0, prefill=None)
    try:
        original()
    finally:
        by_layer[name] = step

    dense_layer = _resolve_layer_name(call.dense_mha_metadata_layer_name)
    if dense_layer and should_skip_indexer_scoring(by_layer.get(dense_layer), context.cudagraph_runtime_mode):
        return
    layer = _Layer(
        q=(call.q_quant, call.q_scale) if call.use_fp4_cache else call.q_quant,
        weights=call.weights,
        cache=kv_cache_as_quant_view(call.kv_cache, call.head_dim, call.use_fp4_cache),
        picks=call.topk_indices_buffer[:, : call.topk_tokens],
    )
    if step.prefill is not None:
        _prefill(layer, step.prefill)
    if step.num_decodes > 0 and step.num_decode_tokens > 0:
        _decode(layer, step.decode, step.num_decode_tokens, step.max_seq_len)


def _show_peak_memory(call: SimpleNamespace) -> None:
    """vLLM gives its cache whatever a run without metadata leaves free. A real call holds scratch memory and slots."""
    scratch = kvsieve.new_workspace(call.q_quant.device)
    slots = call.topk_indices_buffer.new_empty(call.q_quant.shape[0], call.topk_tokens)
    del scratch, slots


def _prefill(layer: _Layer, prefill: Any) -> None:
    # Where ranks divide the rows among them, the chunks count this rank's only.
    own_rows = prefill.shardq_gather_indices
    if own_rows is not None and own_rows.shape[0] != layer.weights.shape[0]:
        layer = dataclasses.replace(layer, q=query_rows(layer.q, own_rows), weights=layer.weights[own_rows])

    # vLLM cuts a long request's rows into chunks whose scores fit its memory. One call takes them all.
    for _, parts in itertools.groupby(prefill.chunks, key=lambda chunk: chunk.req_start):
        chunks = list(parts)
        first = chunks[0]
        # A row's bounds lie in the array into which vLLM would gather the keys, so its start tells its request.
        starts = torch.cat([chunk.cu_seqlen_ks for chunk in chunks])
        seq_lens = torch.cat([chunk.cu_seqlen_ke for chunk in chunks]) - starts
        q_indptr = torch.searchsorted(starts, first.cu_seq_lens)
        rows = slice(first.token_start, chunks[-1].token_end)
        layer.pick(rows, seq_lens, first.block_table, first.max_seqlen_k, {"q_indptr": q_indptr})


def _decode(layer: _Layer, decode: Any, num_rows: int, max_seq_len: int) -> None:
    """The lengths are [B, next_n] and the table has B lines. Where vLLM has flattened the batch, B counts rows."""
    num_lines = decode.decode_lens.shape[0]
    lengths, table = decode.seq_lens[:num_lines], decode.block_table[:num_lines]
    next_n, rows_each = lengths.shape[1], decode.write_max_decode_len
    seq_lens = lengths.flatten()
    requests: Requests
    if decode.requires_padding or num_rows != num_lines * next_n:
        q_indptr = torch.nn.functional.pad(decode.decode_lens.cumsum(0), (1, 0))
        seq_lens, requests = _uneven_lengths(lengths, q_indptr, num_rows), {"q_indptr": q_indptr}
    elif next_n > 1:
        requests = {"q_indptr": even_indptr(num_rows, next_n, table.device)}
    elif rows_each <= 1 or (decode.decode_is_uniform and num_rows % rows_each == 0):
        requests = even_requests(table, rows_each)
    else:
        requests = uneven_requests(table)
    layer.pick(slice(0, num_rows), seq_lens, table, max_seq_len, requests)


def _uneven_lengths(lengths: Tensor, q_indptr: Tensor, num_rows: int) -> Tensor:
    """A request's last row has the last of its next_n lengths, however few rows it has."""
    rows = torch.arange(num_rows, device=lengths.device)
    request = torch.bucketize(rows, q_indptr[1:-1], right=True)
    column = rows - q_indptr[request + 1] + lengths.shape[1]
    return lengths[request, column.clamp(max=lengths.shape[1] - 1)]
