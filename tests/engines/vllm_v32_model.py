"""Two layers of DeepSeek-V3.2 or GLM-5 in vLLM, of which the second reuses the picks of the first."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_layers
from vllm import _custom_ops
from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backends.mla import flashmla_sparse, index_group
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm_layers import CPU, MAX_LEN, MAX_ROWS, Paging, attention, new_pages

import kvsieve

vllm_layers.without_flash_attention()

K, INDEX_HEADS = 128, 4
_ZEROS = torch.zeros
_YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": MAX_LEN // 4, "mscale_all_dim": 1.0}
FAMILIES = {
    "v32": {"qk_nope_head_dim": 128, "v_head_dim": 128, "rope_parameters": _YARN},
    "glm5": {
        "qk_nope_head_dim": 192, "v_head_dim": 256, "rope_parameters": {"rope_type": "default"},
        "indexer_rope_interleave": True,
    },
}  # fmt: skip


def latents(cache):
    """Every token's 576 values, by the layout that vLLM states."""
    tokens = cache.flatten(0, -2)
    if tokens.dtype != torch.uint8:
        return tokens.float()
    values, scales, rest = tokens.split([512, 16, 128], 1)
    values = values.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([values, rest.view(torch.bfloat16).float()], 1)


def _listed(q, tokens, slots, scale):
    return torch.stack([attention(row, tokens[own[own >= 0]], scale) for row, own in zip(q, slots, strict=True)])


def _flashmla_fp8(*, q, k_cache, indices, softmax_scale, **_):
    out = _listed(q.flatten(0, 1), latents(k_cache), indices.flatten(0, 1), softmax_scale)
    return out.bfloat16().view(*q.shape[:3], 512), torch.zeros(q.shape[0], q.shape[2], q.shape[1])


def _flashmla_bf16(q, tokens, slots, scale, **_):
    return _listed(q, tokens[:, 0], slots[:, 0], scale).bfloat16(), None, torch.zeros(q.shape[:2])


def _flash_attention(*, q, k, v, q_v, block_table, softmax_scale, **_):
    return _listed(torch.cat([q_v, q], 2), torch.cat([v, k], 3)[:, 0, 0], block_table, softmax_scale).bfloat16()


def _concatenate(q_nope, q_pe, out):
    out.zero_()[:, : q_nope.shape[1]] = torch.cat([q_nope, q_pe], 2)


@contextlib.contextmanager
def server(family="v32", *, heads=16, **settings):
    from vllm.v1.attention.backends.mla import flashattn_mla_sparse

    fields = FAMILIES[family] | {"rope_parameters": FAMILIES[family]["rope_parameters"] | {"rope_theta": 10000}}
    hf_config = SimpleNamespace(
        hidden_size=128, q_lora_rank=128, kv_lora_rank=512, qk_rope_head_dim=64, num_attention_heads=heads,
        index_topk=K, index_n_heads=INDEX_HEADS, index_head_dim=128, rms_norm_eps=1e-5, num_hidden_layers=2,
        max_position_embeddings=MAX_LEN, indexer_types=["full", "shared"], **fields,
    )  # fmt: skip
    with (
        vllm_layers.server(hf_config, **settings) as config,
        mock.patch.multiple(
            flashmla_sparse, num_compute_units=lambda *_: 132, get_mla_metadata=lambda: (None, None),
            flash_mla_with_kvcache=_flashmla_fp8, flash_mla_sparse_fwd=_flashmla_bf16,
        ),
        mock.patch.object(flashattn_mla_sparse, "flash_attn_varlen_func", _flash_attention),
        mock.patch.object(_custom_ops, "concat_mla_q", _concatenate),
        mock.patch.object(index_group, "current_stream"),
        mock.patch.object(mla_attention, "get_mla_prefill_backend"),
        mock.patch.object(mla_attention, "allocate_shardq_buffers"),
        mock.patch.multiple(sparse_mla_attention, _is_masked_mha_available=lambda *_, **__: False, PIN_MEMORY=False),
        mock.patch.object(sparse_mla_attention, "build_mla_chunked_context_metadata"),
        mock.patch("torch.zeros", lambda *sizes, pin_memory=False, **others: _ZEROS(*sizes, **others)),
    ):  # fmt: skip
        yield config


class Model:
    """Under `server`. It runs on vLLM's own preparation and attention until `load`."""

    def __init__(self, config, backend="FLASHMLA_SPARSE", second_backend=None):
        torch.manual_seed(0)
        self.config, self.picks = config, torch.full((MAX_ROWS, K), 5, dtype=torch.int32)
        backends = [AttentionBackendEnum[name].get_class() for name in (backend, second_backend or backend)]
        groups = index_group.SparseMLAIndexGroupBuilder(self.picks)
        with vllm_layers.in_bfloat16():
            self.layers = torch.nn.ModuleList(
                DeepseekV32Attention(
                    config, config.model_config.hf_config, f"layers.{index}.self_attn", self.picks, kind, groups
                )
                for index, kind in enumerate(backends)
            )
        self.indexer = self.layers[0].indexer
        self.paging, self.index_paging = Paging(64), Paging(64)
        vllm_layers.randomise(self.layers)
        for layer in self.layers:
            layer.process_weights_after_loading()
            self._fill(layer)
        self.indexer.k_cache.kv_cache = new_pages(self.paging.blocks, 64, 132, torch.uint8)
        slots = torch.arange(self.paging.blocks * 64)
        kvsieve.store_keys(self.indexer.k_cache.kv_cache, torch.randn(len(slots), 128), slots)

        names = [layer.layer_name for layer in self.layers]
        spec = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
        self.builder = backends[0].get_builder_cls()(spec, names, config, CPU)
        self.builder.reorder_batch_threshold = 3  # in place of 128, so that a few rows make a prefill
        self.index_builder = DeepseekV32IndexerMetadataBuilder(
            spec, [self.indexer.k_cache.prefix], config, CPU, block_table_width=MAX_LEN // 64
        )

    def _fill(self, layer):
        tokens = torch.randn(self.paging.blocks * 64, 576).bfloat16()
        if layer.kv_cache_dtype == "fp8_ds_mla":
            layer.kv_cache = new_pages(self.paging.blocks, 64, 656, torch.uint8)
            kvsieve.store_mla_tokens(layer.kv_cache, *tokens.split([512, 64], 1), torch.arange(len(tokens)))
        else:
            layer.kv_cache = new_pages(self.paging.blocks, 64, 576, torch.bfloat16).copy_(tokens.view(-1, 64, 576))

    def load(self):
        vllm_layers.load(self.config, self.layers)
        return self

    @property
    def caches(self):
        return [self.indexer.k_cache.kv_cache, *(layer.kv_cache for layer in self.layers)]

    def build(self, step):
        """Each layer's metadata and slots, by name."""
        common, for_indexer = self.paging.describe(step), self.index_paging.describe(step)
        names, prefix = [layer.layer_name for layer in self.layers], self.indexer.k_cache.prefix
        metadata = dict.fromkeys(names, self.builder.build(0, common))
        metadata[prefix] = self.index_builder.build(0, for_indexer)
        return metadata, dict.fromkeys(names, common.slot_mapping) | {prefix: for_indexer.slot_mapping}

    def run(self, step, built=None, hidden=None):
        """Both layers' results for the step's real rows. They get the same hidden states."""
        with step.running(self.config, *(built or self.build(step))):
            outputs = [layer(step.positions, step.hidden if hidden is None else hidden) for layer in self.layers]
        return torch.stack(outputs)[:, : len(step.requests)]

    def expected(self, step):
        """After `run`: attention in float64 over the cached tokens that the rows have picked."""
        rows, outputs = len(step.requests), []
        for layer in self.layers:
            q_c = layer.fused_qkv_a_proj(step.hidden)[0][:rows, :128].double()
            q_c = torch.rms_norm(q_c, (128,), layer.q_a_layernorm.weight.double(), 1e-5)
            q = layer.q_b_proj(q_c.bfloat16())[0].double().unflatten(1, (layer.num_local_heads, -1))
            turns = torch.complex(*layer.rotary_emb.cos_sin_cache[step.positions[:rows], None].double().chunk(2, 2))
            q_pe = torch.view_as_real(torch.complex(q[..., -64::2], q[..., -63::2]) * turns).flatten(2)
            q = torch.cat([torch.einsum("thd,hdl->thl", q[..., :-64], layer.W_UK_T.double()), q_pe], 2)

            picks = self.picks[:rows].long()
            assert ((picks >= 0).sum(1) == (step.positions[:rows] + 1).clamp(max=K)).all()
            slots = self.paging.slots(step.requests[:, None], picks).where(picks >= 0, -1)
            heads = _listed(q, latents(layer.kv_cache), slots, layer.scale)
            values = torch.einsum("thl,hlv->thv", heads, layer.W_UV.double()).flatten(1)
            outputs.append(values @ layer.o_proj.weight.double().T)
        return torch.stack(outputs)
