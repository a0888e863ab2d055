"""Two of SGLang's own attention layers with seeded weights, and the same layers in float64."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import sglang_steps
import torch
from sglang.srt.layers.layer_boundary import AttentionInputs, get_attn_tp_context
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang_steps import TABLE_KEYS
from steps import HEADS, K

HIDDEN, RANK, NOPE, VALUES = 256, 128, 32, 32
FAMILIES = {
    "v32": {"architecture": "DeepseekV32ForCausalLM"},
    "glm5": {
        "architecture": "GlmMoeDsaForCausalLM",
        "indexer_rope_interleave": True,
        "indexer_types": ["full", "shared"],
    },
}


def make_layer(config, heads, layer_id):
    # Only on CUDA does SGLang fuse GLM-5's two projections of the hidden state.
    fuses = mock.patch.object(sglang_steps.Indexer, "_can_use_dsa_indexer_fusion", lambda _, __, is_neox: not is_neox)
    ropes = mock.patch("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", lambda *given: get_rope(*given[:-1]))
    without_vllm = mock.patch("sglang.srt.layers.rotary_embedding.base._is_cpu", True)
    with set_default_torch_dtype(torch.bfloat16), fuses, ropes, without_vllm:
        layer = DeepseekV2AttentionMLA(
            config, HIDDEN, heads, NOPE, 64, VALUES, RANK, 512, max_position_embeddings=TABLE_KEYS, layer_id=layer_id,
            reduce_results=False,
        )  # fmt: skip
    for name, weight in layer.named_parameters():
        spread = 0.2 if "norm" in name else weight.shape[-1] ** -0.5
        weight.data.normal_(float(name.endswith("norm.weight")), spread)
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
        pages = torch.randperm(3 * 16).view(3, 16) + 1
        self.slots = (pages[:, :, None] * 64 + torch.arange(64)).flatten(1)
        self.runner.req_to_token_pool.req_to_token[1:4] = self.slots

    def batch(self, mode, requests):
        """Returns the batch, its hidden states and each request's positions. A request is (rows, tokens)."""
        rows, tokens = map(list, zip(*requests, strict=True))
        batch = sglang_steps.make_batch(SimpleNamespace(rows=rows, tokens=tokens, num_rows=sum(rows)), mode)
        spans = [torch.arange(end - count, end) for count, end in requests]
        batch.positions = torch.cat(spans)
        batch.out_cache_loc = torch.cat([self.slots[index, span] for index, span in enumerate(spans)])
        self.backend.init_forward_metadata(batch)
        return batch, torch.cat([self.hidden[index, span] for index, span in enumerate(spans)]), spans

    @torch.no_grad()
    def step(self, mode, *requests):
        batch, x, spans = self.batch(mode, requests)
        outputs, picks = [], [None]
        with (
            forward_context(ForwardContext(self.backend)),
            sglang_steps.get_parallel().override(
                **dict.fromkeys(("tp_group", "attn_tp_group"), mock.Mock(world_size=1))
            ),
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


def exact_output(layer, x, positions, is_picked):
    """Attention with a key and a value for each head, where the engine absorbs their weights into the queries."""
    q_lora, latent, k_pe = _linear(layer.fused_qkv_a_proj_with_mqa, x.double()).split([RANK, 512, 64], -1)
    q = _linear(layer.q_b_proj, _rms_norm(layer.q_a_layernorm, q_lora)).view(len(x), -1, NOPE + 64)
    tokens = _linear(layer.kv_b_proj, _rms_norm(layer.kv_a_layernorm, latent)).view(len(x), -1, NOPE + VALUES)
    logits = torch.einsum("thd,shd->hts", q[positions, :, :NOPE], tokens[..., :NOPE])
    logits += torch.einsum("thd,sd->hts", _rope(q[..., NOPE:], True)[positions], _rope(k_pe[:, None], True)[:, 0])
    shares = (logits * (NOPE + 64) ** -0.5).masked_fill(~is_picked, -torch.inf).softmax(-1)
    return _linear(layer.o_proj, torch.einsum("hts,shd->thd", shares, tokens[..., NOPE:]).flatten(1))
