"""Runs a step through DeepSeek-V4's indexer in SGLang."""

from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DSV4AttnMetadata, DSV4Metadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer, C4IndexerBackendMixin
from sglang.srt.layers.attention.dsv4.metadata import PagedIndexerMetadata
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4IndexerPool
from sglang_steps import LAYER, PAGES, TABLE_KEYS, make_batch, server
from steps import HEADS, POISON, K

__all__ = ["server"]


class V4Backend(C4IndexerBackendMixin):
    """The indexer's part of DeepSeek-V4's back end. Preparing queries and keys takes CUDA, so the step has them."""

    hisparse_coordinator = model_runner = None

    def __init__(self, step, *, with_positions=False, k=K):
        super().__init__()
        self.step = step
        self.dsa_topk_backend = DSATopKBackend.TORCH
        self.speculative_num_draft_tokens = step.rows[0]
        self.stored = []
        pool = DeepSeekV4IndexerPool(
            PAGES * 64, 64, torch.uint8, 128, LAYER + 1, "cpu", False, use_fp4_indexer=step.batch.is_fp4
        )
        pool.get_index_k_with_scale_buffer(LAYER)[: len(step.batch.cache)] = step.batch.cache.flatten(1)
        pool.layer_mapping = {LAYER: SimpleNamespace(compress_layer_id=0)}
        self.token_to_kv_pool = pool

        table, lengths = step.batch.block_table[step.request_of_row], step.batch.seq_lens.int()
        core = DSV4AttnMetadata(256, table, None, {}, lengths * 4, lengths * 4 - 1, None, None, k, (4,))
        core.c4_sparse_page_indices = torch.full((step.num_rows, k), POISON, dtype=torch.int32)
        core.c4_sparse_raw_indices = core.c4_sparse_page_indices.clone() if with_positions else None
        self.forward_metadata = DSV4Metadata(core, PagedIndexerMetadata(256, 64, table, lengths, use_topk_v2=False))

    def forward_indexer_compressor(self, *, x, forward_batch, layer_id, compressor):
        self.stored.append(len(x))

    def run(self, mode, *, extra_rows=0, ragged_layout=None, streams=None, forward=None, **keywords):
        """Returns the core metadata, which holds the picks."""
        indexer = make_v4_indexer()
        indexer.use_fp4_indexer, indexer.alt_streams = self.step.batch.is_fp4, streams
        indexer.compute_q = lambda *inputs: (self.step.batch.query, self.step.batch.weights[:, :, None])
        batch = make_batch(self.step, mode)
        batch.ragged_verify_layout = ragged_layout
        x = torch.zeros(self.step.num_rows + extra_rows, 256, dtype=torch.bfloat16)
        if forward is None:
            indexer(x, x, batch, self, **keywords)
        else:
            forward(self, x, x, indexer, batch)
        return self.forward_metadata.core_metadata


def make_v4_indexer():
    config = SimpleNamespace(
        hidden_size=256, index_n_heads=HEADS, index_head_dim=128, qk_rope_head_dim=64, index_topk=K, q_lora_rank=256,
        rms_norm_eps=1e-6,
    )  # fmt: skip
    return C4Indexer(config, LAYER, torch.ones(TABLE_KEYS, 32, dtype=torch.complex64))
