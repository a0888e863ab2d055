"""GLM-5.3-Flash: pooled FP8 keys, and attention over their tokens' bfloat16 latents. Picks are slots.

SGLang scores with DeepGEMM and selects with its top-k v2. It attends with FlashAttention 3, in prefill too.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import kvsieve

from ..harness import peers
from ..harness.case import HEAD_DIM, PAGE_SIZE
from ..harness.contender import Call
from ..indexer.inputs import ALL_ROWS, Rows, quantised_queries, take
from .case import LayerCase
from .inputs import CONTEXT, LayerBatch

_POOLED = "sglang.srt.layers.attention.dsa.kpool_fp8_index"
_QUERY_DIM = 256  # before it is absorbed


class GlmFlashBatch(LayerBatch):
    def __init__(self, case: LayerCase, device: torch.device) -> None:
        super().__init__(case, device)
        self.sm_scale = _QUERY_DIM**-0.5
        q, self.weights = quantised_queries(self.index_queries(), self.index_weights(), "fp8")
        assert isinstance(q, Tensor)
        self.index_q, self.pool_counts = q, self.seq_lens // case.model.key_tokens
        self.tokens = self.for_each_layer(lambda: self.normal(case.num_slots, 1, case.model.dim))
        self.key_table = self.table(PAGE_SIZE * case.model.key_tokens)
        self.counts = self.pool_counts.clamp(max=case.model.k) * case.model.pick_tokens
        self.counts += self.seq_lens % case.model.pick_tokens

    def _new_keys(self) -> Tensor:
        return self.packed_keys("fp8")

    def kvsieve(self, workspace: Tensor) -> Call:
        token_pages = self.table(PAGE_SIZE)

        def call(layer: Tensor) -> tuple[Tensor, Tensor]:
            slots = kvsieve.index_topk_pooled(
                self.index_q, layer, self.weights, self.seq_lens, self.key_table, self.model.k, self.model.pick_tokens,
                token_table=token_pages, **self.paging(), workspace=workspace,
            )  # fmt: skip
            return slots, self.attend(kvsieve, layer, slots, slot_counts=self.counts, workspace=workspace)[0]

        return call

    def attend(self, module: ModuleType, layer: Tensor, picks: Tensor, rows: Rows = ALL_ROWS, **keywords: Any) -> Any:
        return module.sparse_mla_attention(
            self.q[rows], None, self.tokens[layer], None, picks, self.sm_scale, **keywords
        )

    def scores(self, rows: Tensor) -> Tensor:
        inputs = (take(self.index_q, rows), self.layers[-1], self.weights[rows], self.pool_counts[rows], self.key_table)
        return kvsieve.index_scores(*inputs, **self.paging(rows))[:, None]

    def scored(self, picks: Tensor, rows: Tensor) -> Tensor:
        return self.pools(self.positions(picks, rows), rows)


def sglang(batch: GlmFlashBatch) -> dict[str, Call]:
    model, pooled, flash_attention = batch.model, import_module(_POOLED), peers.flash_attention()
    peers.sglang_topk()
    select = partial(
        pooled.topk_from_pooled_history_logits, group_lengths=batch.pool_counts, kpool=model.pick_tokens,
        topk=model.k * model.pick_tokens, page_table=batch.token_table, seq_lens=batch.seq_lens,
    )  # fmt: skip
    pick = (_prefill if batch.case.has_prefill else _decode)(batch, pooled, select)
    rows, keys = batch.ints(range(batch.rows + 1)), torch.nn.functional.pad(batch.counts.cumsum(0), (1, 0)).int()

    def call(layer: Tensor) -> tuple[Tensor, Tensor]:
        slots = pick(layer)
        return slots, flash_attention(
            None, None, batch.tokens[layer][:, None], qv=batch.q, only_qv=True, page_table=slots.clamp(min=0),
            cache_seqlens=batch.counts, cu_seqlens_q=rows, cu_seqlens_k_new=keys, max_seqlen_q=1,
            softmax_scale=batch.sm_scale, causal=True,
        )  # fmt: skip

    return {"": call}


def _decode(batch: GlmFlashBatch, pooled: Any, select: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    deep_gemm, lengths, width = peers.deep_gemm(), batch.pool_counts[:, None], CONTEXT // batch.model.key_tokens
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    plan = pooled.build_kpool_topk_v2_plan(batch.pool_counts)

    def pick(layer: Tensor) -> Tensor:
        scores = deep_gemm.fp8_paged_mqa_logits(
            batch.index_q[:, None], layer, batch.weights, lengths, batch.key_table, schedule, width, clean_logits=False
        )
        return select(peers.with_row_stride(scores), topk_v2_plan=plan)

    return pick


def _prefill(batch: GlmFlashBatch, pooled: Any, select: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    deep_gemm, count = peers.deep_gemm(), max(batch.case.seq_lens) // batch.model.key_tokens
    values, scales = batch.layers[0].new_empty(count, HEAD_DIM), batch.weights.new_empty(count)
    pool, starts = SimpleNamespace(index_page_size=PAGE_SIZE), torch.zeros_like(batch.pool_counts)

    def pick(layer: Tensor) -> Tensor:
        pooled.gather_index_k_scale_prefix_into(pool, layer.flatten(1), batch.key_table[0], count, values, scales)
        keys = (values.view(torch.float8_e4m3fn), scales)
        scores = deep_gemm.fp8_mqa_logits(
            batch.index_q, keys, batch.weights, starts, batch.pool_counts, clean_logits=True
        )
        return select(scores, row_starts=starts, page_table_row_index=batch.owners)

    return pick
