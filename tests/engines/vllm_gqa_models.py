"""A sparse layer of Qwen3.8-Flash-Next and one of MiniMax-M3 in vLLM, with selection and attention in float64.

The caches start with random contents, in place of long prompts.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_layers
from steps import best_blocks, grouped_attention, pooled_tokens
from vllm_layers import CPU, MAX_LEN, MAX_ROWS, Paging

vllm_layers.without_flash_attention()

from vllm.models.minimax_m3.nvidia import model as minimax  # noqa: E402
from vllm.models.qwen4_exp.nvidia import model, qsa, qsa_indexer  # noqa: E402, F401 (`qsa` cannot come first)
from vllm.models.qwen4_exp.nvidia.ops import qsa as kernels  # noqa: E402

HEADS, KEY_HEADS, K, POOL = 6, 2, 4, 4
FP8 = torch.float8_e4m3fn
WRITERS = ("qsa_compress_groups_with_ratio", "qsa_store_cache_rows")


@contextlib.contextmanager
def server(model_type, *, index_dtype="auto", index_dim=128, **settings):
    hf_config = SimpleNamespace(
        model_type=model_type, hidden_size=128, num_attention_heads=HEADS, num_key_value_heads=KEY_HEADS,
        head_dim=256 if model_type == "qwen4_exp" else 128, max_position_embeddings=MAX_LEN, rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=index_dim, indexer_budget=K * POOL,
        indexer_compress_ratio=POOL, index_n_heads=KEY_HEADS, index_head_dim=index_dim, index_topk_blocks=K,
        index_block_size=128, index_local_blocks=1,
    )  # fmt: skip
    with (
        vllm_layers.server(hf_config, drafts=2, **settings) as config,
        mock.patch.object(qsa.current_platform, "supports_fp8", lambda: True),
    ):
        config.attention_config.indexer_kv_dtype, config.model_config.uses_mrope = index_dtype, False
        yield config


def _random_blocks(blocks, shape, dtype):
    """Other layers' blocks lie between a layer's, and are a whole number of index keys but not of tokens."""
    size = torch.Size(shape).numel()
    return torch.randn(blocks, size + 768).to(dtype)[:, :size].unflatten(1, shape)


def _past_its_check(kernel):
    return mock.patch("torch.Tensor.is_cuda", True)(kernel)


class _Model:
    def _load(self, config, build):
        torch.manual_seed(0)
        self.config, self.block_size, layers = config, config.cache_config.block_size, torch.nn.ModuleList()
        with vllm_layers.in_bfloat16():
            vllm_layers.load(config, layers, lambda: layers.append(build()))
        self.layer = layer = layers[0]
        vllm_layers.randomise(layers)
        self.paging, self.index_paging = Paging(self.block_size), Paging(self.block_size)
        is_fp8, shape = layer.kv_cache_dtype == "fp8", (KEY_HEADS, self.block_size, 2 * layer.head_dim)
        self.cache = _random_blocks(self.paging.blocks, shape, FP8 if is_fp8 else torch.bfloat16)
        layer.kv_cache = self.cache.view(torch.uint8) if is_fp8 else self.cache
        if is_fp8:
            layer._k_scale_float, layer._v_scale_float = (
                layer._k_scale.fill_(0.5).item(),
                layer._v_scale.fill_(2).item(),
            )

    def _builder(self, owner, name):
        return owner.get_attn_backend().get_builder_cls()(
            owner.get_kv_cache_config(self.config).spec, [name], self.config, CPU
        )

    def _tokens(self, request, positions):
        """Keys and values [n, G, D] in float64."""
        blocks = self.paging.table[request, positions // self.block_size].long()
        keys, values = self.cache[blocks, :, positions % self.block_size].double().chunk(2, 2)
        return keys * self.layer._k_scale_float, values * self.layer._v_scale_float

    def _index_keys(self, cache, request, count):
        return cache[self.index_paging.table[request].long()].flatten(0, -2)[:count].double()


class Qwen(_Model):
    """Under `server`. PyTorch stands in for the kernels that rotate the indexer's vectors and store the tokens."""

    def __init__(self, config):
        picks, hf_config = torch.full((MAX_ROWS, K), 5, dtype=torch.int32), config.model_config.hf_config
        self._load(
            config,
            lambda: qsa.Qwen4ExpQSAAttention(
                vllm_config=config, config=hf_config, layer_id=3, topk_indices_buffer=picks, prefix="layers.3.self_attn"
            ),
        )
        layer, indexer = self.layer, self.layer.indexer
        self.keys, raw, dim = indexer.compressed_key_cache, indexer.raw_key_cache, indexer.index_head_dim
        self.keys.bind_kv_cache(_random_blocks(self.paging.blocks, (1, self.block_size // POOL, dim), self.keys.dtype))
        ring = raw.get_kv_cache_config(config).spec.block_size
        raw.bind_kv_cache(_random_blocks(self.paging.blocks, (1, ring, dim), torch.bfloat16))
        self.builders = {
            layer.layer_name: (self._builder(layer, layer.layer_name), self.paging),
            self.keys.prefix: (self._builder(self.keys, self.keys.prefix), self.index_paging),
            raw.prefix: (self._builder(raw, raw.prefix), Paging(self.block_size)),
        }

    def run(self, step):
        """Returns the heads' results, and those in float64."""
        layer, rows = self.layer, len(step.positions)
        metadata = {name: builder.build(0, paging.describe(step)) for name, (builder, paging) in self.builders.items()}
        projected = torch.randn(rows, 5 * layer.indexer.index_head_dim).bfloat16()
        q, gate, out = torch.randn(3, rows, HEADS, layer.head_dim).bfloat16()
        with (
            step.running(self.config, metadata),
            mock.patch.object(qsa_indexer, "apply_qsa_rope", lambda _rope, _positions, vectors: vectors),
            mock.patch.object(layer.impl, "do_kv_cache_update"),
            mock.patch.multiple(kernels, **{name: _past_its_check(getattr(kernels, name)) for name in WRITERS}),
        ):
            layer._run_qsa(projected, step.positions, q, q, q, out, gate.flatten(1), None)
        index_q = layer.indexer.q_layernorm(projected.unflatten(1, (5, -1))[:, :4]).to(self.keys.dtype).double()
        expected = []
        for row, (request, length) in enumerate(zip(step.requests, (step.positions + 1).tolist(), strict=False)):
            scores = (index_q[row] @ self._index_keys(self.keys.kv_cache, request, length // POOL).T).relu().sum(0)
            tokens = self._tokens(request, pooled_tokens(scores, length, K, POOL))
            expected.append(grouped_attention(q[row].to(layer.q_dtype), *tokens) * gate[row].double().sigmoid())
        return out[: len(expected)], torch.stack(expected)


class MiniMax(_Model):
    """Under `server`, from after the kernel that prepares the queries and stores the keys."""

    def __init__(self, config):
        picks, hf_config = torch.full((MAX_ROWS, KEY_HEADS, K), 5, dtype=torch.int32), config.model_config.hf_config
        platform = mock.Mock(is_rocm=lambda: False, is_device_capability_family=lambda family: family == 90)
        with mock.patch("vllm.models.minimax_m3.common.indexer.current_platform", platform):
            platform.fp8_dtype.return_value = FP8
            self._load(
                config,
                lambda: minimax.MiniMaxM3SparseAttention(hf_config, 3, None, "layers.3", config.cache_config, picks),
            )
        layer, self.keys = self.layer, self.layer.indexer.index_cache
        self.keys.bind_kv_cache(_random_blocks(self.paging.blocks, (1, 128, self.keys.head_dim), self.keys.dtype))
        self.builders = {
            layer.layer_name: (self._builder(layer, layer.layer_name), self.paging),
            self.keys.prefix: (self._builder(self.keys, self.keys.prefix), self.index_paging),
        }

    def run(self, step):
        """Returns the heads' results, and those in float64."""
        layer, rows = self.layer, len(step.positions)
        metadata = {name: builder.build(0, paging.describe(step)) for name, (builder, paging) in self.builders.items()}
        index_q = torch.randn(rows, KEY_HEADS, self.keys.head_dim).to(self.keys.query_dtype)
        q, out = torch.randn(2, rows, HEADS, layer.head_dim).bfloat16()
        with step.running(self.config, metadata):
            layer._run_attention(q.flatten(1), index_q.flatten(1), out.flatten(1), layer.layer_name)
        expected = []
        for row, (request, length) in enumerate(zip(step.requests, (step.positions + 1).tolist(), strict=False)):
            scores = index_q[row].double() @ self._index_keys(self.keys.kv_cache, request, length).T
            for group, queries in enumerate(q[row].chunk(KEY_HEADS)):
                positions = torch.arange(length)
                is_picked = torch.isin(positions // 128, best_blocks(scores[group], K, 128, (0, 1)))
                keys, values = self._tokens(request, positions[is_picked])
                expected.append(grouped_attention(queries, keys[:, group, None], values[:, group, None]))
        return out[: len(step.requests)].flatten(0, 1), torch.cat(expected)
