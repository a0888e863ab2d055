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
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import set_tc_piecewise_forward_context
from sglang.srt.models import deepseek_v4
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.test.kernels.deepseek_v4 import dsv41_kv_quant_reference as oracle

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
        mock.patch.object(deepseek_v4, "fused_rope_inplace"),
        mock.patch.object(deepseek_v4, "get_rope_wrapper", lambda **_: None),
        torch.no_grad(),
    ):
        yield


def load(model, is_draft=False):
    """Returns a model runner that has just loaded `model`."""
    runner = mock.MagicMock(
        model=model, device="cpu", page_size=PAGE, is_draft_worker=is_draft, hisparse_coordinator=None,
        spec_algorithm=SpeculativeAlgorithm.DSPARK if is_draft else SpeculativeAlgorithm.NONE,
    )  # fmt: skip
    del runner.kvsieve_v4
    sglang_steps.finish_loading(runner)
    return runner


def make_layers(*, heads=64, ratios=RATIOS, layer_class=deepseek_v4.MQALayer, **fields):
    defaults = {field.name: field.default for field in dataclasses.fields(DeepSeekV4Config)}
    config = SimpleNamespace(**{name: value for name, value in defaults.items() if value is not dataclasses.MISSING})
    vars(config).update(
        architectures=["DeepseekV4ForCausalLM"], hidden_size=128, q_lora_rank=128, o_lora_rank=8, index_n_heads=32,
        num_attention_heads=heads, compress_ratios=list(ratios), max_position_embeddings=PAGES_EACH * PAGE,
        rope_scaling={"original_max_position_embeddings": 1024, "factor": 4}, head_dim=512, **fields,
    )  # fmt: skip
    layers = torch.nn.ModuleList(layer_class(config, layer_id) for layer_id in range(len(ratios)))
    return config, layers


@functools.cache
def _tokens(count, seed):
    return torch.randn(count, 512, generator=torch.Generator().manual_seed(seed))


def hidden_states(rows):
    return _tokens(256, 12)[:rows, :128].bfloat16()


class Model:
    """One layer of each kind, under `server`. Every request has its own shuffled pages, but for a shared first one."""

    def __init__(self, is_draft=False, **keywords):
        torch.manual_seed(0)
        config, self.layers = make_layers(**keywords)
        runner = load(self.layers, is_draft)
        layout, compressed_layout = kv_cache_configurator.select_dsv4_kv_layout()
        self.pool = runner.token_to_kv_pool = DeepSeekV4TokenToKVPool(
            REQUESTS, SLOTS, SLOTS // 4, SLOTS // 128, 8, 8, PAGE, PAGE, torch.float8_e4m3fn, torch.float32,
            torch.float32, 448, 64, 128, len(self.layers), "cpu", False, config.compress_ratios, full_size=SLOTS,
            kv_source_layers=getattr(config, "kv_source_layer_ids", ()), is_draft_worker=is_draft, kv_layout=layout,
            compressed_kv_layout=compressed_layout,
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
        self._fill_caches(layer)
        if layer.indexer is not None:
            self._fill_indexer(layer)

    def _fill_caches(self, layer):
        for index, (buffer, page_size, layout) in enumerate(self._caches(layer)):
            cache = buffer[:, : page_size * layout.bytes_per_token].unflatten(1, (page_size, -1))
            count = len(cache) * page_size
            tokens = _tokens(count, 2 * layer.layer_id + index)
            kvsieve.store_mla_tokens(cache, tokens, None, torch.arange(count), format=layout.value)

    def _fill_indexer(self, layer):
        self.index_cache = self.pool.get_index_k_with_scale_buffer(layer.layer_id)[: SLOTS // PAGE]
        kvsieve.store_keys(self.index_cache, _tokens(SLOTS // 4, 9)[:, :128], torch.arange(SLOTS // 4))
        layer.indexer.compute_weights = lambda x, **_: x[:, :32, None].float()
        layer.indexer.compute_q = lambda q_lora, _, weights, *__: (self._index_queries(len(q_lora)), weights)

    def _caches(self, layer):
        pool, layer_id = self.pool, layer.layer_id
        yield pool.get_swa_key_buffer_radix(layer_id), PAGE, pool.get_swa_key_layout()
        if layer.compress_ratio:
            yield pool.get_extra_key_buffer(layer_id), PAGE // layer.compress_ratio, pool.get_extra_key_layout(layer_id)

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
        batch.spec_info = SimpleNamespace(draft_token_num=rows[0]) if mode == "TARGET_VERIFY" else None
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
            return layer(hidden_states(len(batch.positions)), batch.positions, batch)

    def _windows(self, batch, seen):
        return [self.window_slots[slots[-WINDOW:]] for slots in seen]

    def picks(self, layer, requests, positions):
        queries, weights = self._index_queries(len(requests)), hidden_states(len(requests))[:, :32].float()
        return reference.index_topk(queries, self.index_cache, weights, (positions + 1) // 4, self.table[requests], K)

    def expected(self, layer, batch):
        """The model's formula in float64, from the positions alone."""
        requests = batch.request_of_row
        x, positions = hidden_states(len(requests)), batch.positions[: len(requests)]
        q = layer._compute_q_b(layer._compute_q_a(x, layer.wqkv_a(x)[0])[1], positions).double()
        seen = [self.slots[request, : position + 1] for request, position in zip(requests, positions, strict=True)]
        lists = [self._windows(batch, seen)]
        if layer.compress_ratio == 128:
            lists.append([slots[127::128] // 128 for slots in seen])
        elif layer.compress_ratio:
            lists.append([row[row >= 0].long() for row in self.picks(layer, requests, positions)])
        caches = [_unpacked(*cache) for cache in self._caches(layer)]
        sink = layer.attn_sink.view(-1, layer.n_local_heads)[layer.attn_tp_rank].double()
        out = torch.empty_like(q)
        for row, slots in enumerate(zip(*lists, strict=True)):
            keys = torch.cat([cache[own] for cache, own in zip(caches, slots, strict=True)]).double()
            logits = torch.cat([q[row] @ keys.T * 512**-0.5, sink[:, None]], 1)
            out[row] = logits.softmax(1)[:, :-1] @ keys
        return out

    def check(self, batch, layers=None, first=0):
        for layer in self.layers[first:layers]:
            expected = self.expected(layer, batch)
            got = self.forward(layer, batch)
            assert got.shape == (len(batch.positions), *expected.shape[1:])
            errors = (got[: len(expected)] - expected).norm(dim=2) / expected.norm(dim=2)
            assert errors.max() < 5e-3, f"compress_ratio={layer.compress_ratio}"

    def check_graph(self, requests, mode):
        """A step on the metadata that a graph of its size has captured with short requests."""
        backend, count, rows = self.backend, len(requests), requests[0][0]
        backend.init_cuda_graph_state(count, count * rows)
        backend.init_forward_metadata_out_graph(self.batch([(rows, 4)] * count, mode), in_capture=True)
        captured, batch = backend.forward_metadata, self.batch(requests, mode)
        with mock.patch.object(kvsieve, "check_errors") as check_errors:
            backend.init_forward_metadata_out_graph(batch)
        check_errors.assert_called_once_with()
        assert backend.forward_metadata is captured
        backend.init_forward_metadata_in_graph(batch)
        self.check(batch)

    def check_breakable_graph(self, requests):
        """A prefill, padded to the 40 rows of a graph that has captured one fresh prompt."""
        backend, rows = self.backend, sum(count for count, _ in requests)
        captured = backend.init_forward_metadata_for_breakable_cuda_graph_capture(self.batch([(40, 40)], "EXTEND"))
        batch = self.batch(requests, "EXTEND", padded_rows=40 - rows)
        batch.global_num_token_non_padded_cpu = rows
        backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(captured, batch)
        op = torch.ops.sglang.deepseek_v4_attention_with_output.default
        with (
            mock.patch.object(deepseek_v4, "is_in_breakable_cuda_graph", return_value=True),
            # The op has a kernel for CUDA tensors only.
            mock.patch.object(
                deepseek_v4,
                "bcg_deepseek_v4_attention_with_output",
                lambda *arguments: op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments),
            ),
            set_tc_piecewise_forward_context(batch, [layer.attn_mqa for layer in self.layers], None, [], []),
        ):
            self.check(batch)


def _unpacked(buffer, page_size, layout):
    """The page's layout as SGLang states it."""
    pages = buffer.view(torch.uint8)
    if layout.is_interleaved:
        pages = oracle.deinterleave_pages(pages, page_size, layout.data_bytes, layout.scale_bytes)
    if layout is not KVLayout.V4:
        unpack = oracle.dequantize_k_cache_v41_fp4 if layout.is_fp4 else oracle.dequantize_k_cache_v41
        return unpack(pages, page_size).flatten(0, 1)
    data_stride, scale_base, scale_stride = layout.row_addressing(page_size)
    data = pages[:, :scale_base].reshape(-1, data_stride)
    scales = pages[:, scale_base : scale_base + page_size * scale_stride].reshape(-1, scale_stride)[:, :7]
    values = data[:, :448].view(torch.float8_e4m3fn).float() * (scales - 127.0).exp2().repeat_interleave(64, 1)
    return torch.cat([values, data[:, 448:].view(torch.bfloat16).float()], 1)
