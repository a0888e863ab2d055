"""Runs steps through DeepSeek-V4's attention layers, back end and pools in SGLang, on caches of random tokens.

The model runner is made up, and so are the CUDA kernels that prepare queries, compress keys and project the result.
"""

import contextlib
import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import sglang_steps
import torch
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.configs.deepseek_v4 import DeepSeekV4Config
from sglang.srt.layers.attention import deepseek_v4_backend
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import deepseek_v4
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

import kvsieve
from kvsieve import reference

RATIOS = (0, 4, 128)
PAGE, WINDOW, K = 256, 128, 512
REQUESTS, PAGES_EACH = 4, 10
SLOTS = (REQUESTS * PAGES_EACH + 1) * PAGE


@contextlib.contextmanager
def server(*, ranks=4, rank=1, **arguments):
    with (
        sglang_steps.server(page_size=PAGE, tp_size=ranks, **arguments),
        sglang_steps.get_parallel().override(tp_rank=rank, attn_tp_rank=rank),
        mock.patch.object(deepseek_v4_backend, "_create_flashmla_metadata", lambda: None),
        mock.patch.object(deepseek_v4_backend, "create_paged_compressor_data", lambda **_: None),
        mock.patch.object(deepseek_v4, "fused_q_norm_rope", lambda q, out, *_: out.copy_(q)),
        mock.patch.object(deepseek_v4, "get_rope_wrapper", lambda **_: None),
        torch.no_grad(),
    ):
        yield


def load(model):
    """Returns a model runner that has just loaded `model`."""
    runner = mock.MagicMock(
        model=model, device="cpu", page_size=PAGE, is_draft_worker=False, hisparse_coordinator=None,
        spec_algorithm=SpeculativeAlgorithm.NONE,
    )  # fmt: skip
    del runner.kvsieve_v4
    steps = (
        "check_layer_types_hybrid_swa_split", "prepare_moe_topk", "resolve_layer_indices", "install_megakernel",
        "configure_model_trie_output_heads", "allocate_mega_moe_buffers",
    )  # fmt: skip
    with mock.patch.multiple(model_runner, **dict.fromkeys(steps, mock.DEFAULT)):
        model_runner.ModelRunner._prepare_loaded_model(runner)
    return runner


def make_layers(*, heads=64, ratios=RATIOS, **fields):
    defaults = {field.name: field.default for field in dataclasses.fields(DeepSeekV4Config)}
    config = SimpleNamespace(**{name: value for name, value in defaults.items() if value is not dataclasses.MISSING})
    vars(config).update(
        architectures=["DeepseekV4ForCausalLM"], hidden_size=128, q_lora_rank=128, o_lora_rank=8, index_n_heads=32,
        num_attention_heads=heads, compress_ratios=list(ratios), max_position_embeddings=PAGES_EACH * PAGE,
        rope_scaling={"original_max_position_embeddings": 1024, "factor": 4}, head_dim=512, **fields,
    )  # fmt: skip
    layers = torch.nn.ModuleList(deepseek_v4.MQALayer(config, layer_id) for layer_id in range(len(ratios)))
    return config, layers


@functools.cache
def _tokens(count, seed):
    return torch.randn(count, 512, generator=torch.Generator().manual_seed(seed))


class Model:
    """One layer of each kind, under `server`. Every request has its own shuffled pages, but for a shared first one."""

    def __init__(self, **keywords):
        torch.manual_seed(0)
        config, self.layers = make_layers(**keywords)
        runner = load(self.layers)
        self.pool = runner.token_to_kv_pool = DeepSeekV4TokenToKVPool(
            REQUESTS, SLOTS, SLOTS // 4, SLOTS // 128, 8, 8, PAGE, PAGE, torch.float8_e4m3fn, torch.float32,
            torch.float32, 448, 64, 128, len(RATIOS), "cpu", False, list(RATIOS),
        )  # fmt: skip
        self.window_slots = (torch.randperm(SLOTS // PAGE)[:, None] * PAGE + torch.arange(PAGE)).flatten()
        self.pool.register_mapping(self.window_slots)
        runner.req_to_token_pool = ReqToTokenPool(REQUESTS, PAGES_EACH * PAGE, "cpu", False)
        self.table = torch.randperm(REQUESTS * PAGES_EACH).view(REQUESTS, -1) + 1
        self.table[:, 0] = self.table[0, 0]
        self.slots = (self.table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)
        runner.req_to_token_pool.req_to_token[1:] = self.slots
        runner.model_config = SimpleNamespace(head_dim=512, v_head_dim=512, hf_text_config=config)
        self.backend = deepseek_v4_backend.DeepseekV4AttnBackend(runner)
        self.backend.forward_core_compressor = self.backend.forward_indexer_compressor = lambda *_, **__: None
        for layer in self.layers:
            self._fill(layer)

    def _fill(self, layer):
        for parameter in layer.parameters():
            parameter.copy_(torch.randn(parameter.shape) * parameter.shape[-1] ** -0.5)
        layer.attn_sink.normal_(4, 2)
        layer.wqkv_a.bfloat16()
        layer.wq_b.bfloat16()
        layer._normalize_q_lora = lambda q: (q, q * 2)
        layer._compute_kv_to_cache = lambda *_, **__: None
        layer._project_wo_a = layer._project_wo_b = lambda o, *_, **__: o
        for index, (buffer, page_size) in enumerate(self._caches(layer)):
            cache = buffer[:, : page_size * 584].unflatten(1, (page_size, 584))
            count = len(cache) * page_size
            kvsieve.store_mla_tokens(cache, _tokens(count, 2 * layer.layer_id + index), None, torch.arange(count))
        if layer.indexer is not None:
            self.index_cache = self.pool.get_index_k_with_scale_buffer(layer.layer_id)[: SLOTS // PAGE]
            kvsieve.store_keys(self.index_cache, _tokens(SLOTS // 4, 9)[:, :128], torch.arange(SLOTS // 4))
            layer.indexer.compute_weights = lambda x, **_: x[:, :32, None].float()
            layer.indexer.compute_q = lambda q_lora, _, weights, *__: (self._index_queries(len(q_lora)), weights)

    def _caches(self, layer):
        yield self.pool.get_swa_key_buffer_radix(layer.layer_id), PAGE
        if layer.compress_ratio:
            yield self.pool.get_extra_key_buffer(layer.layer_id), PAGE // layer.compress_ratio

    @staticmethod
    def _index_queries(rows):
        return _tokens(256, 10)[:rows, None, :128].mul(_tokens(32, 11)[:, :128]).to(torch.float8_e4m3fn)

    def batch(self, requests, mode, padded_rows=0):
        """A step of requests of (rows, tokens)."""
        rows, tokens = map(list, zip(*requests, strict=True))
        batch = sglang_steps.make_batch(SimpleNamespace(rows=rows, tokens=tokens, num_rows=sum(rows)), mode)
        batch.positions = torch.cat([torch.arange(end - count, end) for count, end in requests])
        batch.request_of_row = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows))
        batch.out_cache_loc = self.slots[batch.request_of_row, batch.positions]
        for name in ("positions", "out_cache_loc"):
            setattr(batch, name, torch.nn.functional.pad(getattr(batch, name), (0, padded_rows)))
        return batch

    def plan(self, requests, mode):
        """Returns such a step, whose metadata the back end then holds."""
        batch = self.batch(requests, mode)
        self.backend.init_forward_metadata(batch)
        return batch

    def forward(self, layer, batch):
        """Attention's result, [rows, heads, 512]."""
        with forward_context(ForwardContext(self.backend)):
            return layer(_tokens(256, 12)[: len(batch.positions), :128].bfloat16(), batch.positions, batch)

    def expected(self, layer, batch):
        """The model's formula in float64, from the positions alone."""
        requests = batch.request_of_row
        x, positions = _tokens(256, 12)[: len(requests), :128].bfloat16(), batch.positions[: len(requests)]
        q = layer._compute_q_b(layer._compute_q_a(x, layer.wqkv_a(x)[0])[1], positions).double()
        seen = [self.slots[request, : position + 1] for request, position in zip(requests, positions, strict=True)]
        lists = [[self.window_slots[slots[-WINDOW:]] for slots in seen]]
        if layer.compress_ratio == 4:
            queries, weights, lengths = self._index_queries(len(x)), x[:, :32].float(), (positions + 1) // 4
            picks = reference.index_topk(queries, self.index_cache, weights, lengths, self.table[requests], K)
            lists.append([row[row >= 0].long() for row in picks])
        elif layer.compress_ratio:
            lists.append([slots[127::128] // 128 for slots in seen])
        caches = [_unpacked(buffer, page_size) for buffer, page_size in self._caches(layer)]
        sink = layer.attn_sink.view(-1, layer.n_local_heads)[layer.attn_tp_rank].double()
        out = torch.empty_like(q)
        for row, slots in enumerate(zip(*lists, strict=True)):
            keys = torch.cat([cache[own] for cache, own in zip(caches, slots, strict=True)]).double()
            logits = torch.cat([q[row] @ keys.T * 512**-0.5, sink[:, None]], 1)
            out[row] = logits.softmax(1)[:, :-1] @ keys
        return out

    def check(self, batch, layers=None):
        for layer in self.layers[:layers]:
            expected = self.expected(layer, batch)
            got = self.forward(layer, batch)
            assert got.shape == (len(batch.positions), *expected.shape[1:])
            errors = (got[: len(expected)] - expected).norm(dim=2) / expected.norm(dim=2)
            assert errors.max() < 5e-3, f"compress_ratio={layer.compress_ratio}"


def _unpacked(buffer, page_size):
    """The page's layout as SGLang states it."""
    data_stride, scale_base, scale_stride = KVLayout.V4.row_addressing(page_size)
    pages = buffer.view(torch.uint8)
    data = pages[:, :scale_base].reshape(-1, data_stride)
    scales = pages[:, scale_base : scale_base + page_size * scale_stride].reshape(-1, scale_stride)[:, :7]
    values = data[:, :448].view(torch.float8_e4m3fn).float() * (scales - 127.0).exp2().repeat_interleave(64, 1)
    return torch.cat([values, data[:, 448:].view(torch.bfloat16).float()], 1)
