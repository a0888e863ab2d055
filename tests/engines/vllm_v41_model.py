"""DeepSeek-V4.1's layers in vLLM, one of each role, on caches that vLLM has laid out.

The kernel that rotates the queries and writes the window takes CUDA, and so is left out. The latents are made up.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_layers
from steps import error
from vllm.models.deepseek_v4.common.ops import fused_indexer_q
from vllm.models.deepseek_v41.common.ops import fused_compress_quant_cache, indexer_k_store
from vllm.models.deepseek_v41.nvidia import flashmla, model
from vllm.triton_utils import tl, triton
from vllm.v1.core import kv_cache_planning as planner
from vllm.v1.worker.gpu import attn_utils
from vllm_layers import CPU, MAX_LEN, MAX_ROWS, Paging, attention

import kvsieve
from kvsieve import reference

K, WINDOW, BLOCKS = 64, 128, 12

# The modules of vLLM's own kernels for Hopper need CuTe DSL.
for _name in ("ampere.sparse_mla", "hopper.indexer"):
    sys.modules.setdefault(f"vllm.models.deepseek_v41.nvidia.specialized_decode.{_name}", mock.MagicMock())


@contextlib.contextmanager
def server(**keywords):
    """The window alone; an owner of ratio 2 and a reader of its picks; an owner of ratio 1 that chooses the candidate
    blocks, a reader of its picks, and an indexer that picks among those blocks."""
    hf_config = SimpleNamespace(
        model_type="deepseek_v41", hidden_size=128, q_lora_rank=128, o_lora_rank=8, o_groups=8, num_attention_heads=64,
        head_dim=512, qk_rope_head_dim=64, sliding_window=WINDOW, num_hidden_layers=6, rms_norm_eps=1e-6,
        compress_ratios=[0, 2, 2, 1, 1, 1], kv_source_layer_ids=[1, 3], index_source_layer_ids=[1, 3, 5],
        candidate_source_layer_id=3, candidate_topk_blocks=BLOCKS, candidate_block_size=8, index_topk=K,
        index_n_heads=4, index_head_dim=128, max_position_embeddings=MAX_LEN, rope_theta=1e4, compress_rope_theta=16e4,
        rope_parameters={"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": MAX_LEN // 4},
    )  # fmt: skip
    with (
        vllm_layers.server(hf_config, **{"ranks": 4} | keywords) as config,
        mock.patch.multiple(
            flashmla, compute_fp8_einsum_recipe=lambda _: (None, None), register_dsv41_o_proj_warmup=mock.DEFAULT
        ),
    ):
        config.attention_config.indexer_sparse_logits = True  # as on Hopper by default
        config.cache_config.kv_cache_layout = "BLHNC"
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        yield config


@triton.jit
def _e2m1(x):
    """The code of the nearest value, and of the even one in a tie."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75).to(tl.int32) + (size > 1.25).to(tl.int32)
    code += (size >= 1.75).to(tl.int32) + (size > 2.5).to(tl.int32) + (size >= 3.5).to(tl.int32)
    return code + (size > 5).to(tl.int32) + 8 * (x < 0).to(tl.int32)


@triton.jit
def _e2m1_pair(low, high):
    return (_e2m1(low) + 16 * _e2m1(high)).to(tl.uint8)


@contextlib.contextmanager
def blackwells_conversion():
    """Lets vLLM's own FP4 kernels run."""
    with contextlib.ExitStack() as patches:
        for module in (fused_indexer_q, fused_compress_quant_cache, indexer_k_store):
            patches.enter_context(mock.patch.object(module, "_fp32x2_to_fp4x2", _e2m1_pair))
        yield


def load_layers(config):
    """Builds them as vLLM's model does, within a worker's loading."""
    picks, blocks = (torch.full((MAX_ROWS, width), 5, dtype=torch.int32) for width in (K, BLOCKS))
    layers = torch.nn.ModuleList()

    def build():
        with vllm_layers.in_bfloat16():
            for index in range(6):
                layer_class = model._select_dsv4_attn_cls(config)
                layers.append(layer_class(config, f"model.layers.{index}.attn", picks, None, blocks))

    vllm_layers.load(config, layers, build)
    return layers


def format_of(cache):
    return {584: "v4", 528: "v41_new", 288: "v41_fp4_new"}[cache.shape[-1]]


class Model:
    def __init__(self, config):
        torch.manual_seed(0)
        self.config, self.layers = config, load_layers(config)
        vllm_layers.randomise(self.layers)
        self.q = torch.randn(MAX_ROWS, self.layers[0].padded_heads, 512).bfloat16()
        self.latents, self.weights = torch.randn(MAX_ROWS, 512).bfloat16(), torch.randn(MAX_ROWS, 4).bfloat16()
        self._make_caches()
        for layer in self.layers:
            layer.attn_sink.normal_(4, 2)
            layer._fused_qnorm_rope_kv_insert = lambda q, *_: self.q[: len(q)]
            if layer.compressor is not None:
                layer.compressor.forward = lambda _, positions, ratio=layer.compress_ratio: self.pool(positions, ratio)
            if layer.indexer is not None:
                layer.indexer.indexer_op.forward = layer.indexer.indexer_op.forward_cuda

    def pool(self, positions, ratio):
        """A row that ends no key has no latent."""
        return self.latents[: len(positions)].where((positions[:, None] + 1) % ratio == 0, torch.nan)

    def _make_caches(self):
        """The groups of caches lie in the same memory, so each gets its own pages."""
        config = self.config
        modules = config.compilation_config.static_forward_context
        groups = planner.get_kv_cache_groups(config, attn_utils.get_kv_cache_layer_configs(config))
        self.pagings, self.builders, pages = {}, {}, 0
        for group in groups:
            specs = {name: spec for name, spec in group.kv_cache_specs.items() if not name.endswith("state_cache")}
            if not specs:
                continue
            paging = Paging(next(iter(specs.values())).block_size)
            paging.table += pages
            pages += paging.blocks
            for name, spec in specs.items():
                width = {"block_table_width": MAX_LEN // 64} if name.endswith("k_cache") else {}
                builder_class = modules[name].get_attn_backend().get_builder_cls()
                self.pagings[name], self.builders[name] = paging, builder_class(spec, [name], config, CPU, **width)
        attn_utils.init_kv_cache(
            modules, planner.get_kv_cache_config_from_groups(config, groups, pages), CPU, [], config
        )
        for name, paging in self.pagings.items():
            cache = modules[name].kv_cache
            slots = (paging.table.unique()[:, None] * cache.shape[1] + torch.arange(cache.shape[1])).flatten()
            if name.endswith("k_cache"):
                kvsieve.store_keys(cache, torch.randn(len(slots), 128), slots)
            else:
                kvsieve.store_mla_tokens(cache, torch.randn(len(slots), 512), None, slots, format=format_of(cache))

    def build(self, step):
        return {name: builder.build(0, self.pagings[name].describe(step)) for name, builder in self.builders.items()}

    def run(self, step, metadata):
        """Each layer's result, which starts as NaN."""
        rows, outputs = len(step.positions), []
        with step.running(self.config, metadata):
            for layer in self.layers:
                outputs.append(layer._alloc_attn_out(rows, step.hidden).fill_(torch.nan))
                inputs = (step.hidden, step.hidden, None, None, None, self.weights[:rows], step.positions)
                layer._prepare_and_attn(*inputs, outputs[-1])
        return torch.stack(outputs)

    def _picks(self, indexer, step, blocks):
        rows, cache = len(step.requests), indexer.k_cache
        positions, rope = step.positions[:rows], self.layers[1].rotary_emb
        values, scales, weights = indexer.forward_q(step.hidden[:rows], None, self.weights[:rows], positions, rope)
        keywords = {3: {"out_candidates": blocks}, 5: {"candidates": blocks}}.get(int(indexer.prefix.split(".")[2]), {})
        picks = torch.empty(rows, K, dtype=torch.int32)
        reference.index_topk(
            values if scales is None else (values, scales), cache.kv_cache, weights,
            (positions + 1) // indexer.compress_ratio, self.pagings[cache.prefix].table[step.requests], K,
            out_positions=picks, **keywords,
        )  # fmt: skip
        return picks

    def _tokens(self, cache_layer, request, positions, ratio=1):
        slots = self.pagings[cache_layer.prefix].slots(request, positions, ratio)
        return reference.gather_mla_tokens(cache_layer.kv_cache, slots, format=format_of(cache_layer.kv_cache))

    def expected(self, step):
        """The model's formula in float64, from the positions and the caches as the step has left them."""
        rows, heads = len(step.requests), self.layers[0].n_local_heads
        blocks = torch.empty(rows, BLOCKS, dtype=torch.int32)
        outputs = torch.empty(6, rows, heads, 512, dtype=torch.float64)
        for layer, out in zip(self.layers, outputs, strict=True):
            if layer.indexer is not None:
                picks = self._picks(layer.indexer, step, blocks)
            for row, (request, position) in enumerate(zip(step.requests, step.positions, strict=False)):
                keys = [self._tokens(layer.swa_cache_layer, request, torch.arange(position + 1)[-WINDOW:])]
                if layer.compress_ratio:
                    owner, own = self.layers[layer.kv_source_layer_id], picks[row][picks[row] >= 0]
                    keys.append(self._tokens(owner, request, own, layer.compress_ratio))
                out[row] = attention(self.q[row, :heads], torch.cat(keys), 512**-0.5, layer.attn_sink[:heads])
        return outputs

    def check(self, step, metadata=None):
        got, expected = self.run(step, metadata or self.build(step)), self.expected(step)
        assert error(got[:, : expected.shape[1]], expected) < 5e-3
        return got
