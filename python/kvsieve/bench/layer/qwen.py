"""Qwen3.8-Flash-Next: pooled keys, and grouped-query attention over their tokens. Picks are positions.

SGLang scores with TileLang. It attends with FlashAttention 3 in decode, and with a Triton kernel in prefill.
"""

from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import kvsieve

from ..harness import peers
from ..harness.case import HEAD_DIM, PAGE_SIZE, pages_of
from ..harness.contender import Call
from ..indexer.inputs import ALL_ROWS, Rows
from .case import LayerCase
from .inputs import CONTEXT, LayerBatch

_QSA = "sglang.srt.layers.attention.qsa"
_DECODE_INDEX_HEADS = 8  # SGLang's preparation pads the queries for its decode kernel


class QwenBatch(LayerBatch):
    def __init__(self, case: LayerCase, device: torch.device) -> None:
        super().__init__(case, device)
        self.index_q = self.index_queries().bfloat16()
        self.tokens = self.for_each_layer(lambda: self.normal(2, case.num_slots, case.key_heads, case.model.dim))
        self.key_table = self.table(case.model.page_tokens)

    def _new_keys(self) -> Tensor:
        model = self.model
        return self.normal(self.case.num_slots // model.page_tokens, model.page_tokens // model.key_tokens, HEAD_DIM)

    def kvsieve(self, workspace: Tensor) -> Call:
        def call(layer: Tensor) -> tuple[Tensor, Tensor]:
            positions = kvsieve.index_topk_pooled(
                self.index_q, layer, None, self.seq_lens, self.key_table, self.model.k, self.model.pick_tokens,
                **self.paging(), workspace=workspace,
            )  # fmt: skip
            return positions, self.attend(kvsieve, layer, positions, workspace=workspace)[0]

        return call

    def attend(self, module: ModuleType, layer: Tensor, picks: Tensor, rows: Rows = ALL_ROWS, **keywords: Any) -> Any:
        keys, values = self.tokens[layer][:, :, None]
        return module.block_sparse_attention(
            self.q[rows], keys, values, picks, 1, self.seq_lens[rows], self.token_table, self.sm_scale,
            **self.paging(rows), **keywords,
        )  # fmt: skip

    def scores(self, rows: Tensor) -> Tensor:
        pools = self.seq_lens[rows] // self.model.key_tokens
        scores = kvsieve.index_scores(
            self.index_q[rows], self.layers[-1], None, pools, self.key_table, **self.paging(rows)
        )
        return scores[:, None]

    def scored(self, picks: Tensor, rows: Tensor) -> Tensor:
        return self.pools(picks, rows)


def sglang(batch: QwenBatch) -> dict[str, Call]:
    model = batch.model
    indexer = SimpleNamespace(
        index_n_heads=batch.case.index_heads, compress_ratio=model.key_tokens, block_topk=model.k,
        token_topk=model.k * model.pick_tokens,
    )  # fmt: skip
    methods, attention = import_module(f"{_QSA}.qsa_indexer").QSAIndexer, import_module(f"{_QSA}.sparse_attn")
    return {"": (_prefill if batch.case.has_prefill else _decode)(batch, methods, indexer, attention)}


def _decode(batch: QwenBatch, methods: Any, indexer: Any, attention: Any) -> Call:
    flash_attention, lengths = peers.flash_attention(), batch.seq_lens
    q = torch.nn.functional.pad(batch.index_q, (0, 0, 0, _DECODE_INDEX_HEADS - batch.case.index_heads))
    pools, positions, counts = lengths // indexer.compress_ratio, lengths - 1, torch.empty_like(lengths)
    slots = lengths.new_empty(batch.rows, pages_of(indexer.token_topk + indexer.compress_ratio - 1) * PAGE_SIZE)

    def call(layer: Tensor) -> tuple[Tensor, Tensor]:
        picks = methods.select_decode_tokens(
            indexer, q, layer[:, :, None], batch.key_table, pools, CONTEXT // indexer.compress_ratio, positions, lengths
        )
        attention.qwen_sparse_fa3_page_table_triton(
            req_to_token=batch.token_table, req_indices=batch.request_ids, indices=picks, seq_lens=lengths,
            page_table=slots, cache_seqlens=counts,
        )  # fmt: skip
        keys, values = batch.tokens[layer][:, :, None]
        out = flash_attention(
            batch.q[:, None], keys, values, page_table=slots, cache_seqlens=counts, softmax_scale=batch.sm_scale
        )
        return picks, out[:, 0]

    return call


def _prefill(batch: QwenBatch, methods: Any, indexer: Any, attention: Any) -> Call:
    """The keys are gathered in advance: SGLang does that with the plug-in too."""
    count = max(batch.case.seq_lens) // indexer.compress_ratio
    gathered = {layer: layer[batch.key_table[0]].view(-1, 1, HEAD_DIM)[:count] for layer in batch.layers}
    ends, positions = batch.seq_lens // indexer.compress_ratio, batch.seq_lens.long() - 1
    starts, lengths = torch.zeros_like(ends), batch.request_lens[batch.owners]

    def call(layer: Tensor) -> tuple[Tensor, Tensor]:
        picks = methods.select_prefill_tokens(
            indexer, batch.index_q, gathered[layer], starts, ends, positions, lengths, count
        )
        return picks, attention.sparse_gqa_paged_prefill_triton(
            batch.q, *batch.tokens[layer], batch.token_table, picks, batch.q_indptr, batch.request_lens,
            batch.sm_scale, max_q=batch.rows,
        )  # fmt: skip

    return call
