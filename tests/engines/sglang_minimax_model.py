"""Two sparse layers of MiniMax-M3 in SGLang, and their selection and attention in float64."""

import contextlib
from unittest import mock

import sglang_steps
import torch
from sglang.srt.layers.attention.minimax_sparse import base
from sglang.srt.mem_cache.memory_pool import MiniMaxSparseKVPool, ReqToTokenPool
from sglang.srt.models.minimax_m3 import MiniMaxM3Attention
from sglang_steps import TABLE_KEYS
from steps import best_blocks, grouped_attention

HIDDEN, HEADS, KEY_HEADS, BLOCK, K, KEEP, DRAFTS = 64, 8, 2, 128, 4, (1, 1), 3
LAYERS = [1, 2]


@contextlib.contextmanager
def server():
    with (
        sglang_steps.server(speculative_num_draft_tokens=DRAFTS),
        mock.patch.multiple(base, resolving_view=mock.DEFAULT, m3_fp8_attn_gemm_enabled=lambda _: False),
    ):
        yield


class Model:
    """Under `server`. The caches start with random contents, in place of long prompts."""

    def __init__(self, *, dtype=torch.bfloat16, page_size=128, **changes):
        torch.manual_seed(0)
        sparse = {
            "sparse_attention_freq": [0, 1, 1], "sparse_disable_index_value": [0, 1, 1], "sparse_index_dim": 128,
            "sparse_num_index_heads": KEY_HEADS, "sparse_block_size": BLOCK, "sparse_topk_blocks": K,
            "sparse_init_block": KEEP[0], "sparse_local_block": KEEP[1],
        } | changes  # fmt: skip
        config = sglang_steps.PretrainedConfig(
            hidden_size=HIDDEN, num_attention_heads=HEADS, num_key_value_heads=KEY_HEADS, head_dim=128, rotary_dim=64,
            max_position_embeddings=TABLE_KEYS, rope_theta=1e4, qk_norm_type="per_head", use_gemma_norm=True,
            rms_norm_eps=1e-6, sparse_attention_config=sparse,
        )  # fmt: skip
        with sglang_steps.building_layers():
            self.layers = torch.nn.ModuleList(
                MiniMaxM3Attention(config, index, None, "", True, sparse["sparse_disable_index_value"][index])
                for index in LAYERS
            )
        sglang_steps.randomise(self.layers)
        runner = mock.MagicMock(
            model=self.layers, device="cpu", is_draft_worker=False, hisparse_coordinator=None,
            model_config=mock.Mock(hf_config=config, dtype=torch.bfloat16, quantization=None),
        )  # fmt: skip
        sglang_steps.finish_loading(runner)
        self.pool = runner.token_to_kv_pool = MiniMaxSparseKVPool(
            3 * TABLE_KEYS,
            page_size,
            dtype,
            KEY_HEADS,
            128,
            128,
            [0],
            LAYERS,
            "cpu",
            LAYERS,
            start_layer=0,
            end_layer=3,
        )
        for layer in self.layers:
            for cache in self._caches(layer):
                cache.copy_(torch.randn(cache.shape))
            if dtype == torch.float8_e4m3fn:
                layer.attn.k_scale_float, layer.attn.v_scale_float = 0.5, 2.0
        runner.req_to_token_pool = ReqToTokenPool(4, TABLE_KEYS, "cpu", False)
        self.slots = sglang_steps.shuffled_slots(runner.req_to_token_pool, page_size)
        self.backend = base.create_minimax_sparse_backend(runner)

    def _caches(self, layer):
        return *self.pool.get_kv_buffer(layer.attn.layer_id), self.pool.get_index_k_buffer(layer.attn.layer_id)

    def step(self, mode, *requests, padding=0):
        """Returns the layers' results, and those in float64 from the queries that they have prepared."""
        batch, request_of_row = sglang_steps.placed_batch(mode, requests, self.slots)
        rows, x = len(request_of_row), torch.randn(len(request_of_row) + padding, HIDDEN).bfloat16()
        ends, slots = batch.positions, batch.out_cache_loc
        batch.positions, batch.out_cache_loc = (torch.nn.functional.pad(each, (0, padding)) for each in (ends, slots))
        self.backend.init_forward_metadata(batch)
        results, expected = [], []
        with sglang_steps.running(self.backend):
            for layer in self.layers:
                results.append(layer(batch.positions, x, batch))
                q, k, _, index_q, index_k, *_ = layer.forward_prepare(ends, x[:rows], batch)[2]
                keys, _, index_keys = (cache[slots].flatten(1).float() for cache in self._caches(layer))
                torch.testing.assert_close(keys * (layer.attn.k_scale_float or 1), k.float(), rtol=0.07, atol=0.01)
                torch.testing.assert_close(index_keys, index_k.flatten(1).float(), rtol=0.07, atol=0.01)
                seen = [self.slots[each, : end + 1] for each, end in zip(request_of_row, ends, strict=True)]
                expected.append(torch.stack([self._exact(layer, *row) for row in zip(q, index_q, seen, strict=True)]))
        return torch.stack(results), torch.stack(expected)

    def _exact(self, layer, q, index_q, slots):
        keys, values, index_keys = (cache[slots] for cache in self._caches(layer))
        scores = index_q.to(index_keys.dtype).double().view(KEY_HEADS, -1) @ index_keys[:, 0].double().T
        keys = keys.double() * (layer.attn.k_scale_float or 1)
        values = values.double() * (layer.attn.v_scale_float or 1)
        heads = []
        for group, queries in enumerate(q.view(KEY_HEADS, -1, 128)):
            is_picked = torch.isin(torch.arange(len(slots)) // BLOCK, best_blocks(scores[group], K, BLOCK, KEEP))
            heads.append(grouped_attention(queries, keys[is_picked, group, None], values[is_picked, group, None]))
        return layer.o_proj.weight.double() @ torch.cat(heads).flatten()
