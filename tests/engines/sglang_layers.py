"""Two of SGLang's own attention layers with seeded weights, and the same layers in float64."""

import dataclasses
from unittest import mock

import sglang_steps
import torch
from sglang.srt.layers.layer_boundary import AttentionInputs, get_attn_tp_context
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang_steps import TABLE_KEYS
from steps import HEADS, K, pooled_tokens

HIDDEN, RANK, NOPE, VALUES = 256, 128, 32, 32
FAMILIES = {
    "v32": {"architecture": "DeepseekV32ForCausalLM"},
    "glm5": {
        "architecture": "GlmMoeDsaForCausalLM",
        "indexer_rope_interleave": True,
        "indexer_types": ["full", "shared"],
    },
}


def make_layer(config, heads, layer_id, rope_dim=64):
    # Only on CUDA does SGLang fuse GLM-5's two projections of the hidden state.
    fuses = mock.patch.object(sglang_steps.Indexer, "_can_use_dsa_indexer_fusion", lambda _, __, is_neox: not is_neox)
    with sglang_steps.building_layers(), fuses:
        layer = DeepseekV2AttentionMLA(
            config, HIDDEN, heads, NOPE, rope_dim, VALUES, RANK, 512, max_position_embeddings=TABLE_KEYS,
            layer_id=layer_id, reduce_results=False, skip_rope=not rope_dim,
        )  # fmt: skip
    sglang_steps.randomise(layer)
    w_kc, w_vc = layer.kv_b_proj.weight.data.unflatten(0, (heads, -1)).split([NOPE, VALUES], 1)
    layer.w_kc, layer.w_vc = w_kc, w_vc.mT
    return layer


@dataclasses.dataclass
class Rows:
    """What a step gave for one request, in each layer."""

    request: int
    positions: torch.Tensor
    outputs: list[torch.Tensor]
    picks: list[torch.Tensor]  # as positions


class Model:
    """Under `server`. Both layers read the same hidden states, so that neither inherits the other's errors."""

    def __init__(self, family="v32", *, heads=4, fp8=True, change=lambda runner: None):
        torch.manual_seed(0)
        config = sglang_steps.make_config(**FAMILIES[family], rms_norm_eps=1e-6, num_hidden_layers=2)
        self.layers = torch.nn.ModuleList(make_layer(config, heads, layer_id) for layer_id in range(2))
        self.runner = sglang_steps.make_runner(self.layers, config, heads=heads, fp8_attention=fp8)
        change(self.runner)
        self.backend = sglang_steps.make_backend(self.runner)
        self.hidden = torch.randn(3, TABLE_KEYS, HIDDEN).bfloat16()
        self.slots = sglang_steps.shuffled_slots(self.runner.req_to_token_pool, 64)

    def batch(self, mode, requests):
        """Returns the batch, its hidden states and each request's positions. A request is (rows, tokens)."""
        batch, request_of_row = sglang_steps.placed_batch(mode, requests, self.slots)
        self.plan(batch)
        spans = batch.positions.split([rows for rows, _ in requests])
        return batch, self.hidden[request_of_row, batch.positions], spans

    def plan(self, batch):
        self.backend.init_forward_metadata(batch)

    def capture(self, mode, rows_each, requests):
        """Later steps refill the metadata of a graph for so many requests."""
        self.backend.init_cuda_graph_state(requests, requests * rows_each)
        batch, _ = sglang_steps.placed_batch(mode, [(rows_each, 4)] * requests, self.slots)
        self.backend.init_forward_metadata_out_graph(batch, in_capture=True)
        self.plan = self.backend.init_forward_metadata_out_graph

    def step(self, mode, *requests):
        batch, x, spans = self.batch(mode, requests)
        outputs, picks = [], [None]
        with (
            sglang_steps.running(self.backend),
            mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer._is_cuda", True),
            mock.patch.object(sglang_steps.Indexer, "forward", sglang_steps.Indexer.forward_cuda),
            mock.patch.object(
                sglang_steps.Indexer, "_project_head_gates", lambda own, x: own.weights_proj(x)[0].float()
            ),
        ):
            for layer in self.layers:
                get_attn_tp_context().set_attn_inputs(AttentionInputs(x, batch, layer.prepare_qkv_latent))
                layer.next_skip_topk = True  # has it return its picks
                output, picked = layer(batch.positions, x, batch, None, prev_topk_indices=picks[-1])
                outputs.append(output.split([len(span) for span in spans]))
                picks.append(picked)
        results = []
        for index, span in enumerate(spans):
            positions = torch.full((int(self.slots.max()) + 2,), -1)
            positions[self.slots[index]] = torch.arange(TABLE_KEYS)
            own = [positions[picked.split([len(span) for span in spans])[index].long()] for picked in picks[1:]]
            results.append(Rows(index, span, [output[index] for output in outputs], own))
        return results


def _linear(module, x):
    return x @ module.weight.double().T


def _rms_norm(module, x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * module.weight.double()


def _rope(x, interleaved):
    """Of [positions, heads, 64], from position 0."""
    angles = torch.arange(len(x)).double()[:, None, None] * 1e4 ** (-torch.arange(32).double() / 32)
    real, imaginary = x.unflatten(-1, (32, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2) if interleaved else torch.cat([turned.real, turned.imag], -1)


def exact_picks(layer, x):
    """A mask [positions, positions]."""
    x, indexer = x.double(), layer.indexer
    q_lora = _rms_norm(layer.q_a_layernorm, _linear(layer.fused_qkv_a_proj_with_mqa, x)[:, :RANK])
    if indexer.use_dsa_indexer_fusion:
        keys, weights = _linear(indexer.wk_weights_proj, x).split([128, HEADS], -1)
    else:
        keys, weights = _linear(indexer.wk, x), _linear(indexer.weights_proj, x)
    keys = torch.layer_norm(keys, [128], indexer.k_norm.weight.double(), indexer.k_norm.bias.double(), 1e-6)
    q, keys = (
        torch.cat([_rope(vectors[..., :64], not indexer.is_neox_style), vectors[..., 64:]], -1)
        for vectors in (_linear(indexer.wq_b, q_lora).view(len(x), HEADS, 128), keys[:, None])
    )
    is_seen = torch.ones(len(x), len(x), dtype=torch.bool).tril()
    scores = (weights[:, None] @ (q @ keys[:, 0].T).relu())[:, 0].masked_fill(~is_seen, -torch.inf)
    return torch.zeros_like(is_seen).scatter_(1, scores.topk(min(K, len(x))).indices, True) & is_seen


def exact_pooled_picks(layer, x, pool_size):
    """The same for GLM-5.3-Flash."""
    x, indexer = x.double(), layer.indexer
    q_lora = _rms_norm(layer.q_a_layernorm, _linear(layer.fused_qkv_a_proj_with_mqa, x)[:, :RANK])
    norm, full = indexer.k_norm, x[: len(x) // pool_size * pool_size].unflatten(0, (-1, pool_size))
    keys = torch.layer_norm(_linear(indexer.wk, full), [128], norm.weight.double(), norm.bias.double(), 1e-6)
    gates = full @ indexer.index_kpool_compress_gate.double().T + indexer.index_kpool_compress_ape
    q, weights = _linear(indexer.wq_b, q_lora).view(len(x), HEADS, 128), _linear(indexer.weights_proj, x)
    scores = (weights[:, None] @ (q @ (keys * gates.softmax(1)).sum(1).T).relu())[:, 0]
    picks = [pooled_tokens(row, position + 1, K // pool_size, pool_size) for position, row in enumerate(scores)]
    return torch.stack([torch.isin(torch.arange(len(x)), row) for row in picks])


def exact_output(layer, x, positions, is_picked):
    """Attention with a key and a value for each head, where the engine absorbs their weights into the queries."""
    rope_dim = layer.qk_rope_head_dim
    q_lora, latent, k_pe = _linear(layer.fused_qkv_a_proj_with_mqa, x.double()).split([RANK, 512, rope_dim], -1)
    q = _linear(layer.q_b_proj, _rms_norm(layer.q_a_layernorm, q_lora)).view(len(x), -1, NOPE + rope_dim)
    tokens = _linear(layer.kv_b_proj, _rms_norm(layer.kv_a_layernorm, latent)).view(len(x), -1, NOPE + VALUES)
    logits = torch.einsum("thd,shd->hts", q[positions, :, :NOPE], tokens[..., :NOPE])
    if rope_dim:
        logits += torch.einsum("thd,sd->hts", _rope(q[..., NOPE:], True)[positions], _rope(k_pe[:, None], True)[:, 0])
    shares = (logits * (NOPE + rope_dim) ** -0.5).masked_fill(~is_picked, -torch.inf).softmax(-1)
    return _linear(layer.o_proj, torch.einsum("hts,shd->thd", shares, tokens[..., NOPE:]).flatten(1))
