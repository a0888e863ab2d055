"""DeepSeek-V4.1's layers in SGLang, one of each role. PyTorch stands in for the kernel that packs the index queries."""

import contextlib
from unittest import mock

import sglang_v4_model as v4
import torch
from sglang.srt.layers.attention.dsv4.dsv41_sparse import rope_tail
from sglang.srt.layers.attention.dsv4.v41_indexer import scoring
from sglang.srt.models import deepseek_v4_dspark
from sglang_v4_model import PAGE, WINDOW, K

import kvsieve
from kvsieve import reference
from kvsieve.reference._cache import _to_fp4

# The window alone; an owner of ratio 2 and a reader of its picks; an owner of ratio 1 that chooses the candidate
# blocks, a reader of its picks, and an indexer that picks among those blocks.
CONFIG = {
    "model_type": "deepseek_v41", "q_head_norm": False, "ratios": (0, 2, 2, 1, 1, 1), "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5], "candidate_source_layer_id": 3, "candidate_topk_blocks": 80,
    "candidate_block_size": 8,
}  # fmt: skip


def _pack_queries(q, table, positions, weights, scale):
    turns = torch.view_as_complex(table.unflatten(1, (-1, 2)))[positions]
    values, scales = _to_fp4(rope_tail(q, turns, 64).flatten(0, 1).float())
    return values.view(torch.int8), scales.view(torch.int32), (weights * scale).float()


@contextlib.contextmanager
def server(**arguments):
    with v4.server(**arguments), mock.patch.object(scoring, "index_q_rope_pack_weights", _pack_queries):
        yield


class Model(v4.Model):
    def __init__(self, **fields):
        super().__init__(**CONFIG | fields)
        self.backend._low_ratio_compress = lambda *_, **__: None

    def _fill_indexer(self, layer):
        layer.indexer.bfloat16()
        cache = self.pool.get_index_k_with_scale_buffer(layer.layer_id).unflatten(1, (-1, 68))
        slots = torch.arange(cache.shape[0] * cache.shape[1])
        kvsieve.store_keys(cache, torch.randn(len(slots), 128), slots)

    def picks(self, layer, requests, positions, **keywords):
        """On the keys as SGLang reads them back, in pages of the latents' size."""
        layer = next(other for other in self.layers[layer.layer_id :: -1] if other.indexer is not None)
        indexer, ratio, x = layer.indexer, layer.compress_ratio, v4.hidden_states(len(requests))
        if indexer.uses_candidates:
            keywords["candidates"] = torch.empty(len(x), indexer.candidate_topk_blocks, dtype=torch.int32)
            self.picks(self.layers[3], requests, positions, out_candidates=keywords["candidates"])
        slots = torch.arange(v4.SLOTS // ratio)
        cache = reference.new_cache(v4.SLOTS // PAGE, PAGE // ratio, format="fp4", device="cpu")
        reference.store_keys(cache, self.pool.get_low_ratio_index_k_dequant(layer.layer_id, slots), slots)
        q_lora = layer._compute_q_a(x, layer.wqkv_a(x)[0])[0]
        *q, weights = scoring.index_q_and_weights(
            indexer=indexer, x=x, q_lora=q_lora, freqs_cis=layer.freqs_cis, positions=positions
        )
        lengths = (positions + 1) // ratio
        return reference.index_topk(tuple(q), cache, weights, lengths, self.table[requests], K, **keywords)


class TailModel(Model):
    def enter_tail(self, batch):
        """Returns the step of the late layers, which see only the last tokens of each request's chunk."""
        self.backend.enter_late_layer_tail(batch)
        tail = self.backend.forward_metadata.late_layer_tail
        batch.positions, batch.request_of_row = tail.positions, tail.rows(batch.request_of_row)
        return batch

    def _windows(self, batch, seen):
        """No row's window starts before that of its request's last row."""
        firsts = (batch.seq_lens - WINDOW).clamp(min=0)[batch.request_of_row]
        return [self.window_slots[slots[first:][-WINDOW:]] for slots, first in zip(seen, firsts, strict=True)]


class Draft(v4.Model):
    """A layer of DSpark's draft model. A block's rows all see the last tokens before it, and the whole block."""

    def __init__(self, **fields):
        config = {"model_type": "deepseek_v41", "q_head_norm": False} | fields
        super().__init__(is_draft=True, ratios=[0], layer_class=deepseek_v4_dspark.DSparkAttention, **config)
        self.backend._move_to_device = lambda values: torch.tensor(values, dtype=torch.int32)

    def _fill(self, layer):
        layer.attn_sink.normal_(4, 2)
        self._fill_caches(layer)

    def run(self, requests):
        """Attention's result as the layer asks for it, with padded heads, and the model's formula."""
        (layer,), batch = self.layers, self.plan(requests, "TARGET_VERIFY")
        heads, q = layer.n_local_heads, torch.randn(len(batch.positions), 64, 512).bfloat16()
        sink = layer._local_attn_sink()
        got = self.backend.forward(q, q, q, layer.attn, batch, compress_ratio=0, attn_sink=sink, save_kv_cache=False)
        tokens, expected = v4._unpacked(*next(self._caches(layer))).double(), []
        for row, request in enumerate(batch.request_of_row):
            rows, end = requests[request]
            keys = tokens[self.window_slots[self.slots[request, :end][-WINDOW - rows :]]]
            logits = torch.cat([q[row, :heads].double() @ keys.T * 512**-0.5, sink[:heads, None]], 1)
            expected.append(logits.softmax(1)[:, :-1] @ keys)
        return got[:, :heads], torch.stack(expected)
