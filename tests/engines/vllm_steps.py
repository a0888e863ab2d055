"""Runs a step through vLLM's own metadata builder and indexer layer. Only the model's description is made up."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from steps import POISON, K, offsets
from vllm.config import CUDAGraphMode, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as backend
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker.worker_base import WorkerWrapperBase

NAME = "layers.0.indexer.k_cache"
MAX_TOKENS = 4096
CPU = torch.device("cpu")


class Engine:
    """`decode` is the form that the builder gives speculative rows, which it would choose by the GPU."""

    def __init__(
        self, *, next_n=1, decode="native", adaptive=False, tokens_per_key=1, fp4=False, dcp_size=1, **layer_keywords
    ):
        self.config = config = VllmConfig(device_config=DeviceConfig("cpu"))
        config.kernel_config.enable_jit_warmup = False
        config.attention_config.sparse_mla_prefill_workspace_factor = 5
        config.parallel_config.decode_context_parallel_size = dcp_size
        self.picks = torch.empty(512, K + 16, dtype=torch.int32)
        self.bounds, self.tokens, self.table = (
            torch.zeros(*shape, dtype=torch.int32) for shape in ([17], [16], [16, 16])
        )
        keywords = {"topk_tokens": K, "head_dim": 128, "skip_k_cache_insert": True} | layer_keywords
        layer_class = keywords.pop("layer_class", SparseAttnIndexer)
        with set_current_vllm_config(config):
            self.layer = layer_class(
                DeepseekV32IndexerCache(132, torch.uint8, NAME, config.cache_config), 128, "ue8m0",
                max_model_len=MAX_TOKENS, max_total_seq_len=MAX_TOKENS, topk_indices_buffer=self.picks,
                use_fp4_cache=fp4, **keywords,
            )  # fmt: skip

        spec = MLAAttentionSpec(
            block_size=64 * tokens_per_key, num_kv_heads=1, head_size=132, dtype=torch.uint8,
            tokens_per_state=tokens_per_key,
        )  # fmt: skip
        model = SimpleNamespace(max_model_len=MAX_TOKENS, hf_text_config=None, architectures=[])
        self.drafts = SimpleNamespace(num_speculative_tokens=next_n - 1, enable_adaptive_verification=adaptive)
        with (
            mock.patch.object(config, "model_config", model),
            mock.patch.object(config, "speculative_config", self.drafts),
            mock.patch.object(backend, "num_compute_units", lambda index: 132),
            mock.patch.object(backend, "_supports_native_decode", lambda next_n: decode == "native"),
            mock.patch.object(backend, "_supports_varlen_paged_mqa_logits", lambda: decode == "varlen"),
        ):
            self.builder = backend.DeepseekV32IndexerMetadataBuilder(spec, [NAME], config, CPU, block_table_width=16)

    def refill(self, step):
        """The runner keeps a step's bounds, lengths and table in the same buffers for every step."""
        count = len(step.rows)
        return (
            self.bounds[: count + 1].copy_(offsets(step.rows)),
            self.tokens[:count].copy_(torch.tensor(step.tokens)),
            self.table[:count].copy_(step.batch.block_table),
        )

    def build(self, step, extra_rows=0):
        """`extra_rows` is a full graph's padding, which the metadata counts."""
        bounds, tokens, table = self.refill(step)
        num_rows = step.num_rows + extra_rows
        common = CommonAttentionMetadata(
            query_start_loc=bounds, query_start_loc_cpu=bounds, seq_lens=tokens, seq_lens_cpu_upper_bound=tokens,
            num_reqs=len(tokens), num_actual_tokens=num_rows, max_query_len=max(step.rows),
            max_seq_len=max(step.tokens), block_table_tensor=table,
            slot_mapping=torch.full((num_rows,), -1),
        )  # fmt: skip
        with (
            mock.patch.object(self.config, "speculative_config", self.drafts),
            mock.patch.object(backend, "_supports_native_decode", lambda next_n: True),
        ):
            return self.builder.build(0, common)

    def start(self, model, graphs="FULL_AND_PIECEWISE", support="ALWAYS"):
        """Takes a worker with this model through the call in which it makes its caches and settles its graphs."""
        compilation = self.config.compilation_config
        compilation.cudagraph_mode = CUDAGraphMode[graphs]
        wrapper = WorkerWrapperBase()
        wrapper.vllm_config = self.config
        wrapper.worker = SimpleNamespace(
            get_model=lambda: model,
            initialize_from_config=lambda caches: compilation.resolve_cudagraph_mode_and_sizes(
                AttentionCGSupport[support], "attention"
            ),
        )
        wrapper.initialize_from_config([None])

    @contextlib.contextmanager
    def running(self, step, metadata, **other_layers):
        self.layer.k_cache.kv_cache = step.batch.cache.flatten(2)
        self.picks.fill_(POISON)
        with set_forward_context(metadata and {NAME: metadata, **other_layers}, self.config):
            yield

    def run(self, step, metadata=None, *, extra_rows=0, keys=None, forward=None, **other_layers):
        """Returns the picks of the step's rows and of `extra_rows` padded ones."""
        q, weights = step.padded_queries(extra_rows)
        with self.running(step, metadata or self.build(step), **other_layers):
            (forward or self.layer.forward_cuda)(torch.empty(len(weights), 1), q, keys, weights)
        assert (self.picks[len(weights) :] == POISON).all()
        return self.picks[: len(weights), :K].clone()
