"""One layer of each of DeepSeek-V4's kinds in vLLM. Their preparation takes CUDA, so the queries are made up."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_layers
from vllm.models.deepseek_v4 import attention as v4
from vllm.models.deepseek_v4.nvidia import flashmla
from vllm.v1.attention.backends.mla import sparse_swa
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm_layers import CPU, MAX_LEN, MAX_ROWS, Paging, attention

import kvsieve
from kvsieve import reference

K, WINDOW, BLOCK = 128, 128, 256


def tokens(cache):
    """Every token's 512 values, by the layout that vLLM states."""
    page_size = cache.shape[1]
    data, scales = cache.flatten(1).split([576 * page_size, 8 * page_size], 1)
    data, scales = data.reshape(-1, 576), scales.reshape(-1, 8)[:, :7]
    values = data[:, :448].view(torch.float8_e4m3fn).float() * (scales - 127.0).exp2().repeat_interleave(64, 1)
    return torch.cat([values, data[:, 448:].view(torch.bfloat16).float()], 1)


def _listed(q, lists, scale, sink, out):
    for row, own in enumerate(q):
        keys = torch.cat([values[slots[row].flatten()[: counts[row]]] for values, slots, counts in lists])
        out[row] = attention(own, keys, scale, sink)


def _flashmla_decode(*, q, k_cache, indices, topk_length, softmax_scale, attn_sink, out, extra_k_cache, **others):
    lists = [(tokens(k_cache), indices, topk_length)]
    if extra_k_cache is not None:
        lists.append((tokens(extra_k_cache), others["extra_indices_in_kvcache"], others["extra_topk_length"]))
    _listed(q[:, 0], lists, softmax_scale, attn_sink, out[:, 0])
    return out, None


def _flashmla_prefill(*, q, kv, indices, sm_scale, attn_sink, topk_length, out):
    _listed(q, [(kv[:, 0], indices, topk_length)], sm_scale, attn_sink, out)


@contextlib.contextmanager
def server(*, ranks=4, drafts=0, **fields):
    hf_config = SimpleNamespace(
        hidden_size=128, q_lora_rank=128, o_lora_rank=8, o_groups=8, num_attention_heads=64, head_dim=512,
        qk_rope_head_dim=64, sliding_window=WINDOW, num_hidden_layers=3, num_nextn_predict_layers=0, rms_norm_eps=1e-6,
        layer_types=["window", "sparse", "dense"], compress_rates={"sparse": 4, "dense": 128},
        index_topk=K, index_n_heads=4, index_head_dim=128, max_position_embeddings=MAX_LEN, **fields,
    )  # fmt: skip
    with (
        vllm_layers.server(hf_config, ranks=ranks, block_size=BLOCK, drafts=drafts) as config,
        mock.patch.multiple(v4, DeepseekCompressor=mock.DEFAULT, build_deepseek_v4_rope=mock.DEFAULT),
        mock.patch.multiple(
            flashmla, compute_fp8_einsum_recipe=lambda: (None, None), flash_mla_with_kvcache=_flashmla_decode,
            flash_mla_sparse_fwd=_flashmla_prefill,
        ),
        mock.patch.object(sparse_swa, "get_mla_metadata"),
    ):  # fmt: skip
        yield config


def _new_cache(pages, page_size):
    cache = kvsieve.new_mla_cache(2 * pages, page_size, format="v4", device="cpu")[1::2, :, 0]
    kvsieve.store_mla_tokens(cache, torch.randn(pages * page_size, 512), None, torch.arange(pages * page_size))
    return cache


class Model:
    """Under `server`. It runs on vLLM's own attention until `load`."""

    def __init__(self, config, layer_class=flashmla.DeepseekV4FlashMLAAttention):
        torch.manual_seed(0)
        self.config, self.picks = config, torch.full((MAX_ROWS, K), 5, dtype=torch.int32)
        self.layers = torch.nn.ModuleList(layer_class(config, f"layers.{index}.attn", self.picks) for index in range(3))
        self.window, self.compressed = Paging(64), Paging(BLOCK)
        self.builders = {}
        for layer in self.layers:
            layer.attn_sink[: layer.n_local_heads].normal_(4, 2)
            layer.swa_cache_layer.kv_cache = _new_cache(self.window.blocks, 64)
            self._add_builder(layer.swa_cache_layer, self.window, 1)
            if layer.compress_ratio > 1:
                layer.kv_cache = _new_cache(self.compressed.blocks, BLOCK // layer.compress_ratio)
                self._add_builder(layer, self.compressed, layer.compress_ratio)

        keys = self.layers[1].indexer.k_cache
        keys.kv_cache = self.index_cache = vllm_layers.new_pages(self.compressed.blocks, 64, 132, torch.uint8)
        slots = torch.arange(self.compressed.blocks * 64)
        kvsieve.store_keys(self.index_cache, torch.randn(len(slots), 128), slots)
        self._add_builder(keys, self.compressed, 4, block_table_width=MAX_LEN // BLOCK)
        self.layers[1].indexer.indexer_op.forward = self.layers[1].indexer.indexer_op.forward_cuda
        self.q = torch.randn(MAX_ROWS, 64, 512).bfloat16()
        self.index_q, self.weights = torch.randn(MAX_ROWS, 4, 128).to(torch.float8_e4m3fn), torch.randn(MAX_ROWS, 4)

    def _add_builder(self, cache, paging, ratio, **keywords):
        spec = MLAAttentionSpec(
            block_size=paging.block_size, num_kv_heads=1, head_size=512, dtype=torch.uint8, tokens_per_state=ratio
        )
        builder = cache.get_attn_backend().get_builder_cls()(spec, [cache.prefix], self.config, CPU, **keywords)
        self.builders[cache.prefix] = (builder, paging)

    def load(self):
        vllm_layers.load(self.config, self.layers)
        return self

    def build(self, step):
        return {name: builder.build(0, paging.describe(step)) for name, (builder, paging) in self.builders.items()}

    def run(self, step, metadata=None):
        """Each layer's buffer, which starts as NaN and has the padded heads."""
        rows = len(step.positions)
        outputs = torch.full((3, rows, 64, 512), torch.nan, dtype=torch.bfloat16)
        with step.running(self.config, metadata or self.build(step)):
            for layer, out in zip(self.layers, outputs, strict=True):
                queries = (self.index_q[:rows], None, self.weights[:rows], self.q[:rows])
                layer._sparse_indexer_and_attn(step.hidden, *queries, None, step.positions, out)
        return outputs

    def expected(self, step):
        """The model's formula in float64, from the positions alone."""
        rows, heads = len(step.requests), self.layers[0].n_local_heads
        lengths, table = (step.positions[:rows] + 1) // 4, self.compressed.table[step.requests]
        picks = reference.index_topk(self.index_q[:rows], self.index_cache, self.weights[:rows], lengths, table, K)
        outputs = torch.empty(3, rows, heads, 512, dtype=torch.float64)
        for layer, out in zip(self.layers, outputs, strict=True):
            window = tokens(layer.swa_cache_layer.kv_cache)
            compressed = tokens(layer.kv_cache) if layer.compress_ratio > 1 else window[:0]
            for row, (request, position) in enumerate(zip(step.requests, step.positions, strict=False)):
                recent = self.window.slots(request, torch.arange(position + 1)[-WINDOW:])
                every = self.compressed.slots(request, torch.arange((position + 1) // 128), 128)
                earlier = {1: every[:0], 4: picks[row][picks[row] >= 0], 128: every}[layer.compress_ratio]
                keys = torch.cat([window[recent], compressed[earlier]])
                out[row] = attention(self.q[row, :heads], keys, 512**-0.5, layer.attn_sink[:heads])
        return outputs
