"""MiniMax-M3: each key head picks blocks. SGLang runs Triton kernels, which tune themselves in their first call."""

import math
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import kvsieve

from ..harness.case import HEAD_DIM
from ..harness.contender import Call
from ..indexer.inputs import ALL_ROWS, Rows
from .case import LayerCase
from .inputs import CONTEXT, LayerBatch

_OPS = "sglang.srt.layers.attention.minimax_sparse_ops.minimax_sparse"


class MiniMaxBatch(LayerBatch):
    def __init__(self, case: LayerCase, device: torch.device) -> None:
        super().__init__(case, device)
        self.index_q = self.index_queries().bfloat16()
        self.tokens = self.for_each_layer(lambda: self.normal(2, case.num_slots, case.key_heads, case.model.dim))
        self._table = self.table(case.model.page_tokens)

    def _new_keys(self) -> Tensor:
        return self.normal(self.case.num_slots, 1, HEAD_DIM)

    def kvsieve(self, workspace: Tensor) -> Call:
        def call(layer: Tensor) -> tuple[Tensor, Tensor]:
            blocks = kvsieve.index_topk_blocks(
                self.index_q, layer.view(-1, self.model.page_tokens, HEAD_DIM), self.seq_lens, self._table,
                self.model.k, self.model.pick_tokens, **self.paging(), workspace=workspace,
            )  # fmt: skip
            return blocks, self.attend(kvsieve, layer, blocks, workspace=workspace)[0]

        return call

    def attend(self, module: ModuleType, layer: Tensor, picks: Tensor, rows: Rows = ALL_ROWS, **keywords: Any) -> Any:
        keys, values = self.tokens[layer].unflatten(1, (-1, self.model.page_tokens))
        return module.block_sparse_attention(
            self.q[rows], keys, values, picks, self.model.pick_tokens, self.seq_lens[rows], self._table, self.sm_scale,
            **self.paging(rows), **keywords,
        )  # fmt: skip

    def scores(self, rows: Tensor) -> Tensor:
        size, owners = self.model.pick_tokens, self.case.request_of_row
        scores = self.q.new_full((len(rows), self.case.index_heads, CONTEXT), -math.inf, dtype=torch.float32)
        for line, row in zip(scores, rows.tolist(), strict=True):
            length = self.case.seq_lens[row]
            keys = self.layers[-1][self.token_table[owners[row], :length], 0]
            line[:, :length] = self.index_q[row].float() @ keys.float().T
            line[:, length - 1] = math.inf  # a row's own block is always picked
        return scores.view(*scores.shape[:2], -1, size).amax(dim=3)

    def scored(self, picks: Tensor, rows: Tensor) -> Tensor:
        return picks


def sglang(batch: MiniMaxBatch) -> dict[str, Call]:
    """The two steps of `minimax_sparse_decode` and `minimax_sparse_prefill`, which do not return their picks."""
    ops, case, model = import_module(_OPS), batch.case, batch.model
    paging: dict[str, Any] = {"req_to_token": batch.token_table, "slot_ids": batch.request_ids, "sink": None}
    picking: dict[str, Any] = {
        "q": batch.index_q,
        "v_cache": None,
        "topk": model.k,
        "init_blocks": 0,
        "local_blocks": 1,
    }
    picking |= {"score_type": "max", "disable_index_value": True, "page_size": model.page_tokens}
    if case.has_prefill:
        pick, attend = ops.flash_prefill_with_topk_index, ops.flash_prefill_with_gqa_share_sparse
        blocks = ops.get_cu_seqblocks(batch.q_indptr, batch.rows, 1, model.pick_tokens, [batch.rows])
        paging |= {
            "cu_seqlens": batch.q_indptr, "seq_lens": batch.request_lens, "max_seqlen_q": batch.rows,
            "prefix_lens": batch.request_lens - batch.rows, "block_size_q": 1, "block_size_k": model.pick_tokens,
            "cu_seqblocks_q": blocks[0], "max_seqblock_q": blocks[1],
        }  # fmt: skip
        picking |= {"max_seqlen_k": max(case.seq_lens), "all_seqblock_q": blocks[2]}
        attending = {}
    else:
        pick, attend = ops.flash_decode_with_topk_idx, ops.flash_decode_with_gqa_share_sparse
        paging |= {"seq_lens": batch.seq_lens.long(), "block_size": model.pick_tokens}
        picking["max_seqlen"] = CONTEXT
        attending = {"page_size": model.page_tokens}

    def call(layer: Tensor) -> tuple[Tensor, Tensor]:
        picks, (keys, values) = pick(k_cache=layer, **picking, **paging)[1], batch.tokens[layer]
        out = attend(q=batch.q, k_cache=keys, v_cache=values, topk_idx=picks, **attending, **paging)
        return picks.transpose(0, 1), out

    return {"": call}
