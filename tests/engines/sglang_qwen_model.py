"""The indexer and attention of a Qwen3.8-Flash-Next layer in SGLang, which has a PyTorch path for both."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import sglang_steps
import torch
from sglang.srt.layers.attention.qsa.glue import build_qsa_indexer, get_qsa_indexer_metadata
from sglang.srt.layers.attention.qwen_sparse_attn_backend import QSAMTPSharedSparseIndices, QwenSparseAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool

LAYER, POOL, BUDGET, MAX_LEN, DRAFTS = 3, 4, 2048, 3072, 3
HIDDEN, HEADS, KEY_HEADS, DIM = 64, 6, 2, 256


@contextlib.contextmanager
def server(**arguments):
    with sglang_steps.server(speculative_num_draft_tokens=DRAFTS, **arguments), sglang_steps.without_pinned_memory():
        yield


class Model:
    """Under `server`. The caches start with random contents, in place of long prompts."""

    def __init__(self, *, dtype=torch.bfloat16, index_dtype=torch.bfloat16, index_dim=128, page_size=64):
        torch.manual_seed(0)
        config = SimpleNamespace(
            hidden_size=HIDDEN, indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=index_dim,
            indexer_budget=BUDGET, indexer_compress_ratio=POOL,
        )  # fmt: skip
        self.layer = layer = torch.nn.Module()
        with sglang_steps.building_layers():
            layer.indexer = build_qsa_indexer(config, layer_id=LAYER, rotary_emb=get_rope(DIM, 64, MAX_LEN, 10000))
        layer.is_qsa, layer.attn = True, RadixAttention(HEADS, DIM, DIM**-0.5, KEY_HEADS, LAYER)
        sglang_steps.randomise(layer)
        runner = mock.MagicMock(
            model=layer, device="cpu", page_size=page_size, is_draft_worker=False,
            model_config=mock.Mock(hf_text_config=config, dtype=torch.bfloat16),
        )  # fmt: skip
        sglang_steps.finish_loading(runner)
        self.pool = runner.token_to_kv_pool = QSATokenToKVPool(
            size=3 * MAX_LEN, dtype=dtype, page_size=page_size, head_num=KEY_HEADS, head_dim=DIM,
            full_attention_layer_ids=[LAYER], device="cpu", mamba_pool=None, qsa_index_kv_heads=1,
            qsa_index_head_dim=index_dim, qsa_compress_ratio=POOL, qsa_token_topk=BUDGET, num_request_slots=5,
            qsa_indexer_dtype=index_dtype, qsa_max_rows_per_request=DRAFTS,
        )  # fmt: skip
        for cache in (*self.pool.get_kv_buffer(LAYER), self.pool.get_qsa_compressed_k_buffer(LAYER)):
            cache.copy_(torch.randn(cache.shape))
        runner.req_to_token_pool = ReqToTokenPool(4, MAX_LEN, "cpu", False)
        self.slots = sglang_steps.shuffled_slots(runner.req_to_token_pool, page_size, MAX_LEN)
        self.backend = QwenSparseAttnBackend(runner)
        self.plan = self.backend.init_forward_metadata

    def batch(self, mode, requests):
        batch, _ = sglang_steps.placed_batch(mode, requests, self.slots)
        if mode == "TARGET_VERIFY":
            batch.spec_info, batch.extend_seq_lens = SimpleNamespace(draft_token_num=DRAFTS, topk=1), None
        return batch

    def capture(self, mode, rows_each, requests):
        """Later steps refill the metadata of a graph for so many requests."""
        self.backend.init_cuda_graph_state(requests, requests * rows_each)
        self.backend.init_forward_metadata_out_graph(self.batch(mode, [(rows_each, 4)] * requests), in_capture=True)
        self.plan = self.backend.init_forward_metadata_out_graph

    def share_picks(self, picks, lengths):
        """A draft model's decode steps then reuse these."""
        shared = QSAMTPSharedSparseIndices(
            layer_ids=[LAYER], num_requests=5, token_topk=picks.shape[1], tail_width=DRAFTS, device="cpu"
        )
        shared.capture(picks, torch.arange(len(picks)) + 1, torch.tensor(lengths), LAYER)
        self.backend.set_mtp_shared_sparse_indices(shared)

    def step(self, mode, *requests, padding=0):
        """Returns the picks and the heads' results. A repeated step stores the same keys again."""
        batch, generator = self.batch(mode, requests), torch.Generator().manual_seed(1)
        rows = len(batch.positions) + padding
        widths = (HIDDEN, HEADS * DIM, KEY_HEADS * DIM, KEY_HEADS * DIM)
        x, q, k, v = (torch.randn(rows, width, generator=generator).bfloat16() for width in widths)
        self.plan(batch)
        batch.out_cache_loc = torch.nn.functional.pad(batch.out_cache_loc, (0, padding))
        with sglang_steps.running(self.backend):
            if self.backend.should_reuse_mtp_sparse_indices(batch):
                picks = self.backend.lookup_mtp_sparse_indices(batch, LAYER)
            else:
                metadata = get_qsa_indexer_metadata(self.backend, LAYER, batch)
                picks = self.layer.indexer.forward_cuda(x, batch.positions, batch, metadata)
            return picks, self.layer.attn(q, k, v, batch, topk_indices=picks).view(rows, HEADS, DIM)
