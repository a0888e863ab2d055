"""A sparse layer of GLM-5.3-Flash in vLLM. Its own Triton kernels pool the keys and quantise the queries."""

import contextlib
from unittest import mock

import torch
import vllm_layers
import vllm_v32_model
from steps import pooled_tokens
from vllm.model_executor.layers.attention import mla_attention
from vllm.models.glm5next.common import attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder, KpoolTailMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm_layers import CPU, MAX_LEN, MAX_ROWS, Paging, new_pages
from vllm_v32_model import K

import kvsieve
from kvsieve import reference

POOL, BLOCK, HEADS, RING = 4, 256, 4, 8


@contextlib.contextmanager
def server(**settings):
    with vllm_v32_model.server("glm5", heads=HEADS, block_size=BLOCK, drafts=2, **settings) as config:
        vars(config.model_config.hf_config).update(
            model_type="glm5_next", qk_rope_head_dim=0, index_kpool=POOL, index_n_heads=32
        )
        with (
            torch.compiler.set_stance("force_eager"),
            mock.patch.object(attention, "get_rope"),
            mock.patch.object(current_platform, "is_cuda_alike", lambda: True),
        ):
            yield config


class Model:
    """Under `server`. The caches start with random contents, in place of long prompts."""

    def __init__(self, config, backend="FLASH_ATTN_MLA_SPARSE"):
        torch.manual_seed(0)
        self.config, self.picks = config, torch.full((MAX_ROWS, 2 * K), 5, dtype=torch.int32)
        model = torch.nn.ModuleList()
        vllm_layers.load(config, model, lambda: model.append(self._build(AttentionBackendEnum[backend].get_class())))
        self.indexer, self.attention = model[0].indexer, model[0].mla_attn.mla_attn
        vllm_layers.randomise(model)
        self.indexer.process_weights_after_loading()

        self.paging, self.index_paging, self.tail_paging = Paging(BLOCK), Paging(BLOCK), Paging(BLOCK)
        blocks, keys, tail = self.paging.blocks, self.indexer.k_cache, self.indexer.tail_cache
        self.tail_paging.table[:, 0] = torch.arange(4) + 1
        keys.kv_cache, tail.kv_cache = new_pages(blocks, 64, 132, torch.uint8), torch.randn(5, 2, RING, 128).bfloat16()
        kvsieve.store_keys(keys.kv_cache, torch.randn(blocks * 64, 128), torch.arange(blocks * 64))
        self.cache = new_pages(blocks, BLOCK, 512, torch.bfloat16).normal_()
        if self.attention.kv_cache_dtype == "fp8_ds_mla":
            tokens, self.cache = self.cache.flatten(0, 1), new_pages(blocks, BLOCK, 656, torch.uint8)
            kvsieve.store_mla_tokens(self.cache, tokens, torch.zeros_like(tokens[:, :64]), torch.arange(len(tokens)))

        # FlashInfer's builder needs its package. The plug-in reads only what all of them have in common.
        builder = AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE.get_class().get_builder_cls()
        spec = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=512, dtype=torch.bfloat16)
        self.builder = builder(spec, [self.attention.layer_name], config, CPU)
        self.index_builder = DeepseekV32IndexerMetadataBuilder(
            keys.get_kv_cache_config(config).spec, [keys.prefix], config, CPU, block_table_width=MAX_LEN // BLOCK
        )
        self.tail_builder = KpoolTailMetadataBuilder(tail.get_kv_cache_config(config).spec, [tail.prefix], config, CPU)

    def _build(self, backend):
        with vllm_layers.in_bfloat16(), mock.patch.object(mla_attention, "get_attn_backend", return_value=backend):
            return attention.Glm5NextMLAAttention(
                self.config, self.config.model_config.hf_config, 128, HEADS, 32, 0, 32, 128, 512,
                cache_config=self.config.cache_config, prefix="layers.3.self_attn", topk_indices_buffer=self.picks,
                skip_rope=True,
            )  # fmt: skip

    def pick(self, step):
        """Returns the rows' picks, and those from float64 scores of the queries and the stored keys."""
        indexer, keys = self.indexer, self.indexer.k_cache
        metadata = {
            keys.prefix: self.index_builder.build(0, self.index_paging.describe(step)),
            indexer.tail_cache.prefix: self.tail_builder.build(0, self.tail_paging.describe(step)),
        }
        real = slice(len(step.requests))
        with (
            step.running(self.config, metadata),
            mock.patch.object(indexer.indexer_op, "forward", wraps=indexer.indexer_op.forward_cuda) as op,
        ):
            indexer(step.hidden, step.hidden, step.positions, None)
        _, q, self.new_keys, weights = op.call_args.args
        self.gates, lengths = op.call_args.kwargs["gate_score"], step.positions[real] + 1
        table = self.index_paging.table[step.requests]
        scores = reference.index_scores(q[real], keys.kv_cache, weights[real], lengths // POOL, table)
        expected = torch.full_like(self.picks[real], -1)
        for row, length in enumerate(lengths.tolist()):
            tokens = pooled_tokens(scores[row], length, K // POOL, POOL)
            expected[row, : len(tokens)] = tokens
        return self.picks[real], expected

    def stored_key(self, request, pool):
        table = self.index_paging.table[request, None]
        keys, scales = reference.gather_keys(
            self.indexer.k_cache.kv_cache, table, torch.tensor([0, pool + 1]), pool + 1
        )
        return keys[pool].float() * scales[pool]

    def attend(self, step):
        """After `pick`: the heads' results for random queries, and those in float64."""
        rows, impl = len(step.requests), self.attention.impl
        q, picks = torch.randn(rows, HEADS, 512).bfloat16(), self.picks[:rows].long()
        metadata = self.builder.build(0, self.paging.describe(step))
        out, _ = impl.forward_mqa((q, q[..., :0]), self.cache, metadata, self.attention)
        tokens, slots = vllm_v32_model.latents(self.cache)[:, :512], self.paging.slots(step.requests[:, None], picks)
        listed = zip(q, slots, picks >= 0, strict=True)
        return out, torch.stack(
            [vllm_layers.attention(row, tokens[own[real]], impl.scale) for row, own, real in listed]
        )
