"""A sparse layer of GLM-5.3-Flash in SGLang. Its own Triton kernels pool the keys and quantise the queries."""

import contextlib
from unittest import mock

import sglang_layers
import sglang_steps
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer_kpool, kpool_plan
from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool
from sglang_layers import HIDDEN
from sglang_steps import TABLE_KEYS

POOL, PAGE, LAYER, DRAFTS = 4, 256, 3, 3


def _hadamard(x):
    matrix = torch.ones(1, 1)
    for _ in range(7):
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5)
    return (x.float() @ matrix).bfloat16()


@contextlib.contextmanager
def server(**arguments):
    defaults = {"page_size": PAGE, "attention_backend": "dsa", "dsa_prefill_backend": "flashmla_sparse"}
    with (
        sglang_steps.server(speculative_num_draft_tokens=DRAFTS, **defaults | arguments),
        sglang_steps.without_pinned_memory(),
        mock.patch.object(kpool_plan, "is_cuda", lambda: True),
        mock.patch.object(dsa_indexer_kpool, "rotate_activation", _hadamard),
        mock.patch.object(IndexerKPool, "forward", IndexerKPool.forward_cuda),
    ):
        yield


class Model(sglang_layers.Model):
    """Under `server`. As in the model, the layer's pool lies in one that also has linear-attention layers."""

    def __init__(self, fp8=False):
        torch.manual_seed(0)
        config = sglang_steps.make_config(
            "Glm5NextForConditionalGeneration", rms_norm_eps=1e-6, num_hidden_layers=4, index_kpool=POOL,
            index_kpool_compress=True, index_kpool_always_select_tail=True,
        )  # fmt: skip
        self.layers = torch.nn.ModuleList([sglang_layers.make_layer(config, 4, LAYER, rope_dim=0)])
        self.runner = runner = sglang_steps.make_runner(self.layers, config, heads=4, fp8_attention=fp8)
        runner.page_size, runner.model_config.qk_rope_head_dim = PAGE, 0
        runner.token_to_kv_pool = HybridLinearKVPool(
            3 * TABLE_KEYS, runner.kv_cache_dtype, PAGE, 1, 512, [LAYER], "cpu", None, use_mla=True, kv_lora_rank=512,
            qk_rope_head_dim=0, use_dsa=True, index_head_dim=128, kv_cache_dim=528 if fp8 else 512, index_kpool=POOL,
            index_kpool_compress=True, tail_extra_slots=DRAFTS, max_running_requests=4,
        )  # fmt: skip
        self.backend = sglang_steps.make_backend(runner)
        self.hidden = torch.randn(3, TABLE_KEYS, HIDDEN).bfloat16()
        self.slots = sglang_steps.shuffled_slots(runner.req_to_token_pool, PAGE)

    def plan(self, batch):
        with sglang_steps.running(self.backend):
            super().plan(batch)

    def step(self, mode, *requests):
        with mock.patch.object(dsa_indexer_kpool, "is_cuda", lambda: True):
            return super().step(mode, *requests)
