"""DeepSeek-V4.1 as SGLang runs it on Hopper: its own indexer classes, and FlashMLA on V4's tokens with 64 heads.

They get stand-ins for the engine's objects, which hand over prepared queries and one layer's keys.
"""

from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvsieve.reference._e2m1 import from_e2m1

from ..harness import peers
from ..harness.case import LATENT_DIM, PAGE_SIZE
from ..harness.contender import Call
from ..indexer import candidates
from .check import LayerChecker
from .inputs import CONTEXT
from .v41 import WINDOW, V41Batch

_ATTENTION, _OPS = "sglang.srt.layers.attention", "sglang.kernels.ops"
_HEADS = 64
_DECODE_TOLERANCE = 0.02  # its kernel rounds each head's score to bfloat16


class _Selection:
    def __init__(self, batch: V41Batch) -> None:
        peers.sglang_topk()
        self._batch, self._package = batch, import_module(f"{_ATTENTION}.dsv4.v41_indexer")
        gather = import_module(f"{_OPS}.kvcache.dsv4_fp4_index_k_cache").gather_fp4_index_k
        pool = SimpleNamespace(
            get_index_k_with_scale_buffer=lambda index: batch.layers[index].flatten(1),
            get_low_ratio_index_k_fp4=lambda index, slots: gather(
                batch.layers[index].flatten(1), slots, page_size=PAGE_SIZE
            ),
        )
        backend = import_module(f"{_ATTENTION}.dsa.dsa_topk_backend").DSATopKBackend.SGL_KERNEL
        shared = {"token_to_kv_pool": pool, "req_to_token": batch.token_table}
        shared["selector"] = self._package.TopKSelector(backend)
        self._full = self._package.make_full_topk_indexer(
            **shared, index_heads=batch.case.index_heads, index_topk=batch.model.k
        )
        self._blocks, _ = self._package.make_candidate_indexer(
            **shared, page_size=batch.model.page_tokens, candidate_topk_blocks=candidates.COUNT,
            candidate_block_size=candidates.SIZE,
        )  # fmt: skip
        self._indexer = SimpleNamespace(index_topk=batch.model.k)
        self.picks = batch.seq_lens.new_empty(batch.rows, batch.model.k)

    def _inputs(self, kind: Any, **fields: Any) -> dict[Tensor, Any]:
        batch = self._batch
        fields |= {
            "indexer": self._indexer, "compress_ratio": batch.ratio, "x": None, "q_lora": None,
            "freqs_cis": defaultdict(lambda: None), "positions": batch.seq_lens.long() - 1,
            "req_rows": batch.owners.long(),
        }  # fmt: skip
        return {layer: kind(layer_id=index, **fields) for index, layer in enumerate(batch.layers)}

    def decode(self) -> Callable[[Tensor], object]:
        """It leaves slots. While every block is a candidate, SGLang replays a graph that does not use them."""
        batch, (values, scales) = self._batch, self._batch.index_q
        factors = torch.exp2(scales[..., None].view(torch.uint8) - 127.0).repeat_interleave(32, dim=2)
        q, weights = (from_e2m1(values.view(torch.uint8)) * factors).bfloat16(), batch.weights.bfloat16()
        self._indexer.queries, self._indexer.head_weights = lambda *_: q, lambda _: weights
        paging = SimpleNamespace(
            max_compressed_seq_len=CONTEXT // batch.ratio, page_table=batch.key_table, compressed_page_size=PAGE_SIZE
        )
        inputs = self._inputs(
            self._package.DecodeInputs, paged_metadata=paging, is_verify=False, out_page_indices=self.picks
        )
        if not batch.case.candidates or max(batch.case.seq_lens) <= candidates.COUNT * candidates.SIZE:
            return lambda layer: self._full.topk_decode(inputs[layer])
        if batch.case.candidates == "choosing":
            return lambda layer: self._blocks.publish_decode(inputs[layer])
        module = self._package.dense_blocks
        published = module.BlockIds(
            batch.blocks, decode_mask=module.candidate_block_mask(batch.blocks, CONTEXT, candidates.SIZE)
        )
        return lambda layer: self._blocks.consume_decode(inputs[layer], published)

    def prefill(self) -> Callable[[Tensor], object]:
        """It leaves positions. The first call, which is never timed, makes the step's plan."""
        batch, length = self._batch, max(self._batch.case.seq_lens)
        inputs = self._inputs(
            self._package.PrefillInputs, req_pool_indices=batch.request_ids, index_plans={}, kv_page_table=None,
            k_slots=batch.token_table[0, : length // batch.ratio * batch.ratio : batch.ratio].long() // batch.ratio,
            seq_lens_cpu=[length], rows_per_request=[batch.rows], rows_per_request_device=batch.ints([batch.rows]),
            out_raw_indices=self.picks, out_page_indices=None,
        )  # fmt: skip
        prepared = (*batch.index_q, batch.weights)

        def pick(layer: Tensor) -> None:
            with mock.patch.object(self._package.scoring, "index_q_and_weights", lambda **_: prepared):
                self._full.topk_prefill(inputs[layer])

        return pick


def sglang(batch: V41Batch) -> dict[str, Call]:
    selection, flash_mla = _Selection(batch), import_module(f"{_OPS}.attention.flash_mla_interface")
    padding = _HEADS - batch.case.heads
    q, sink = pad(batch.q, (0, 0, 0, padding)), pad(batch.sink, (0, padding))
    steps = (selection.prefill, _prefill) if batch.case.has_prefill else (selection.decode, _decode)
    pick, attend = steps[0](), steps[1](batch, flash_mla, q, sink, selection.picks)

    def call(layer: Tensor) -> tuple[Tensor, Tensor]:
        pick(layer)
        return selection.picks, attend(layer)

    return {"": call}


def _decode(batch: V41Batch, flash_mla: Any, q: Tensor, sink: Tensor, slots: Tensor) -> Callable[[Tensor], Tensor]:
    """The first call fills in the schedule."""
    caches, (schedule, _) = batch.caches("v4", "v4"), flash_mla.get_mla_metadata()

    def attend(layer: Tensor) -> Tensor:
        windows, entries = caches[layer]
        out: Tensor = flash_mla.flash_mla_with_kvcache(
            q[:, None], windows, None, None, LATENT_DIM, schedule, softmax_scale=batch.sm_scale, is_fp8_kvcache=True,
            indices=batch.window_slots[:, None], topk_length=batch.window_counts, attn_sink=sink, extra_k_cache=entries,
            extra_indices_in_kvcache=slots[:, None], extra_topk_length=batch.counts,
        )[0]  # fmt: skip
        return out[:, 0]

    return attend


def _prefill(batch: V41Batch, flash_mla: Any, q: Tensor, sink: Tensor, positions: Tensor) -> Callable[[Tensor], Tensor]:
    """A layer unpacks its window. Entries are unpacked once for all layers that share them, which is not timed."""
    unpack = import_module(f"{_OPS}.attention.dsv4.dequant_k_cache").dequantize_k_cache_paged_dsv4
    length, size, rows = max(batch.case.seq_lens), batch.model.page_tokens, batch.ints([batch.rows])
    step = import_module(f"{_ATTENTION}.dsv4.sparse_prefill_utils").SparsePrefillChunkCache.build(
        seq_lens=batch.request_lens, extend_seq_lens=rows, query_lens=rows, query_pos=batch.seq_lens - 1,
        req_pool_indices=batch.request_ids.int(), req_to_token=batch.token_table,
        full_to_swa=batch.window_slot_of.flatten().long(), swa_window_size=WINDOW, swa_page_size=size,
        num_qo_tokens=batch.rows, max_seq_len=length, seq_lens_cpu=[length],
        total_swa=min(length, batch.rows + WINDOW - 1),
    )  # fmt: skip
    entry_slots = step.ensure_compressed(batch.ratio, batch.table(size), size // batch.ratio).flat_token_ids
    windows, unpacked = (
        {},
        batch.for_each_layer(lambda: q.new_empty(len(entry_slots) + len(step.swa_token_ids), 1, LATENT_DIM)),
    )
    for layer, caches in batch.caches("v4", "v4").items():
        # SGLang's pools are lines of bytes, padding included.
        windows[layer], entries = (
            cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1)) for cache in caches
        )
        unpack(entries, entry_slots, size // batch.ratio, out=unpacked[layer][: len(entry_slots)])

    def attend(layer: Tensor) -> Tensor:
        indices, counts = step.combine_compressed(batch.ratio, positions)
        unpack(windows[layer], step.swa_token_ids, size, out=unpacked[layer][len(entry_slots) :])
        out: Tensor = flash_mla.flash_mla_sparse_fwd(
            q, unpacked[layer], indices[:, None], batch.sm_scale, attn_sink=sink, topk_length=counts
        )[0]
        return out

    return attend


def check(checker: LayerChecker, result: tuple[Tensor, Tensor]) -> float:
    batch, (picks, out) = checker.batch, result
    assert isinstance(batch, V41Batch)
    if batch.case.has_prefill:
        return checker.right((batch.slots(picks), out))
    return checker.right(result, _DECODE_TOLERANCE)
