"""One call of `sparse_attn_indexer` or its pooled form. Attention expects positions in `topk_indices_buffer`."""

import dataclasses
import functools
import inspect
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
from kvsieve.integrations._engines import Requests, candidate_keywords, query_rows, shared_workspace


@dataclasses.dataclass(frozen=True)
class _Layer:
    q: Tensor | tuple[Tensor, Tensor]
    weights: Tensor
    cache: Tensor
    picks: Tensor
    blocks: Tensor | None = None  # DeepSeek-V4.1's candidates
    block_size: int = 0
    chooses_blocks: bool = False
    open_tokens: Tensor | None = None  # of GLM-5.3-Flash's rows, past their last full pool
    pool_size: int = 1

    def rows(self, rows: Tensor) -> "_Layer":
        open_tokens = None if self.open_tokens is None else self.open_tokens[rows]
        return dataclasses.replace(
            self, q=query_rows(self.q, rows), weights=self.weights[rows], open_tokens=open_tokens
        )

    def pick(self, rows: slice, seq_lens: Tensor, table: Tensor, max_seq_len: int, requests: Requests) -> None:
        inputs, workspace = (query_rows(self.q, rows), self.cache, self.weights[rows]), shared_workspace(table.device)
        if self.open_tokens is not None:
            token_lens = self.open_tokens[rows].add(seq_lens, alpha=self.pool_size)
            k = self.picks.shape[1] // self.pool_size
            kvsieve.index_topk_pooled(
                *inputs, token_lens, table, k, self.pool_size, **requests, max_seq_len=max_seq_len * self.pool_size,
                out=self.picks[rows], workspace=workspace,
            )  # fmt: skip
            return
        blocks = None if self.blocks is None else self.blocks[rows]
        kvsieve.index_topk(
            *inputs, seq_lens, table, self.picks.shape[1],
            **requests, max_seq_len=max_seq_len, out_positions=self.picks[rows],
            **candidate_keywords(blocks, self.block_size, self.chooses_blocks), workspace=workspace,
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
    _run_with(original, by_layer, name, num_decodes=0, prefill=None)

    dense_layer = _resolve_layer_name(call.dense_mha_metadata_layer_name)
    if dense_layer and should_skip_indexer_scoring(by_layer.get(dense_layer), context.cudagraph_runtime_mode):
        return
    layer = _Layer(
        q=(call.q_quant, call.q_scale) if call.use_fp4_cache else call.q_quant,
        weights=call.weights,
        cache=kv_cache_as_quant_view(call.kv_cache, call.head_dim, call.use_fp4_cache),
        picks=call.topk_indices_buffer[:, : call.topk_tokens],
        blocks=call.candidate_blocks,
        block_size=call.candidate_block_size,
        chooses_blocks=call.candidate_write,
    )
    _pick(layer, step)


def run_pooled_indexer(original: Callable[..., object], call: SimpleNamespace) -> None:
    """`original` is vLLM's own function, and `call` holds its arguments by name."""
    by_layer = get_forward_context().attn_metadata
    if not isinstance(by_layer, dict):
        original(**vars(call))
        return

    # Shown short requests and picks of no width, vLLM's call only pools and stores the new keys.
    name, picks, pool_size = _resolve_layer_name(call.k_cache_prefix), call.topk_indices_buffer, call.index_kpool
    step = by_layer[name]
    store = functools.partial(original, **vars(call) | {"topk_indices_buffer": picks[:, :0]})
    prefill = step.prefill and dataclasses.replace(step.prefill, max_prefill_seq_len=0, shardq_gather_indices=None)
    _run_with(store, by_layer, name, max_seq_len=0, prefill=prefill)

    picks[: call.hidden_states.shape[0]] = -1
    layer = _Layer(
        q=call.q_quant,
        weights=call.weights,
        cache=call.kv_cache,
        picks=picks[:, : call.topk_tokens + pool_size - 1],
        open_tokens=(call.positions + 1) % pool_size,
        pool_size=pool_size,
    )
    _pick(layer, step)


def _run_with(function: Callable[[], object], by_layer: dict[str, Any], name: str, **changes: object) -> None:
    """Changes one layer's metadata for the time of a call."""
    step = by_layer[name]
    by_layer[name] = dataclasses.replace(step, **changes)
    try:
        function()
    finally:
        by_layer[name] = step


def _pick(layer: _Layer, step: Any) -> None:
    if step.prefill is not None:
        _prefill(layer, step.prefill)
    if step.num_decodes > 0 and step.num_decode_tokens > 0:
        _decode(layer, step)


def _show_peak_memory(call: SimpleNamespace) -> None:
    """vLLM gives its cache whatever a run without metadata leaves free. A real call also holds its picks' slots."""
    call.topk_indices_buffer.new_empty(call.q_quant.shape[0], call.topk_tokens)


def _prefill(layer: _Layer, prefill: Any) -> None:
    # Where ranks divide the rows among them, the chunks count this rank's only.
    own_rows = prefill.shardq_gather_indices
    if own_rows is not None and own_rows.shape[0] != layer.weights.shape[0]:
        layer = layer.rows(own_rows)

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


def _decode(layer: _Layer, step: Any) -> None:
    """The lengths are [B, next_n], for B requests. Where vLLM has flattened the batch they are [rows, 1]."""
    decode, rows = step.decode, slice(0, step.num_decode_tokens)
    lengths = decode.seq_lens[: decode.decode_lens.shape[0]]
    has_length_a_row = not decode.requires_padding and lengths.numel() == rows.stop
    if has_length_a_row and decode.write_max_decode_len <= 1:
        # This table has a line a row, however a graph's replay divides the rows among requests.
        layer.pick(rows, lengths.flatten(), decode.block_table[rows], step.max_seq_len, {})
        return
    # A graph would freeze a split that the host made. vLLM refills these bounds and this table before each replay.
    q_indptr, table = decode.query_start_loc, step.block_table[: step.num_decodes]
    seq_lens = lengths.flatten() if has_length_a_row else _uneven_lengths(lengths, q_indptr, rows.stop)
    layer.pick(rows, seq_lens, table, step.max_seq_len, {"q_indptr": q_indptr})


def _uneven_lengths(lengths: Tensor, q_indptr: Tensor, num_rows: int) -> Tensor:
    """A request's last row has the last of its next_n lengths, however few rows it has."""
    rows = torch.arange(num_rows, device=lengths.device)
    request = torch.bucketize(rows, q_indptr[1:-1], right=True)
    column = rows - q_indptr[request + 1] + lengths.shape[1]
    return lengths[request, column.clamp(max=lengths.shape[1] - 1)]


def argument_namer(function: Callable[..., object]) -> Callable[[tuple[Any, ...], dict[str, Any]], SimpleNamespace]:
    """Does what `Signature.bind` and `apply_defaults` do, without their cost on every call of every layer."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return lambda arguments, keywords: SimpleNamespace(
        **(defaults | dict(zip(defaults, arguments, strict=False)) | keywords)
    )
