"""DeepSeek-V4's attention in `transformers` is its projections and these calls, with nothing in between."""

import itertools

import pytest
import torch

import kvsieve

pytest.importorskip("transformers", minversion="5.27")

from integrations.model_inputs import make_model

LENGTH, WINDOW, PAGE_SIZE = 300, 6, 4
RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


@torch.no_grad()
@pytest.mark.parametrize("kind", RATIOS)
def test_a_layer_gives_its_output_in_chunks(backend, kind):
    """The indexer's k is so large that it picks every key."""
    sizes = {"num_hidden_layers": 1, "layer_types": [kind], "mlp_layer_types": ["moe"], "compress_rates": RATIOS}
    model, seen = make_model("v4", "cpu", k=LENGTH, sliding_window=WINDOW, **sizes), {}
    layer, ratio, device = model.model.layers[0].self_attn, RATIOS[kind], backend.device
    layer.q_a_proj.register_forward_hook(lambda _, inputs, output: seen.update(x=inputs[0][0]))
    layer.o_a_proj.register_forward_hook(lambda _, inputs, output: seen.update(wanted=inputs[0][0]))
    model(torch.randint(1, model.config.vocab_size, (1, LENGTH), generator=torch.Generator().manual_seed(0)))
    x, pooler, eps = seen["x"].to(device), layer.to(device).compressor, model.config.rms_norm_eps

    table = kvsieve.rope_table(LENGTH, scaling=model.config.rope_parameters["compress"], device=device)
    block_table = torch.arange(LENGTH // PAGE_SIZE, device=device).flip(0)[None]
    recent, compressed = torch.zeros(2, LENGTH // PAGE_SIZE, PAGE_SIZE, 512, dtype=torch.float16, device=device)
    tokens = torch.cat([pooler.kv_proj(x), pooler.gate_proj(x)], dim=1)
    compressor = kvsieve.Compressor(pooler.position_bias, tokens.new_zeros(1, 128, tokens.shape[1]))
    queries, kv = layer.q_b_proj(layer.q_a_norm(layer.q_a_proj(x))).view(LENGTH, -1, 512).half(), layer.kv_proj(x)

    for first, end in itertools.pairwise([0, 101, 127, 128, 259, LENGTH]):
        q, positions = queries[first:end], torch.arange(first, end, device=device)
        rows = {"positions": positions, "block_table": block_table, "q_indptr": positions.new_tensor([0, end - first])}
        kvsieve.rotate_heads(q, positions, table, eps=eps, out=q)
        kvsieve.prepare_latents(
            recent, kv[first:end], norm=kvsieve.Norm(layer.kv_norm.weight, eps=eps), table=table, **rows
        )
        kvsieve.prepare_latents(
            compressed, tokens[first:end], norm=kvsieve.Norm(pooler.kv_norm.weight, eps=eps), table=table,
            tokens_per_key=ratio, compressor=compressor, **rows,
        )  # fmt: skip
        near = kvsieve.window_slots(window=WINDOW, page_size=PAGE_SIZE, **rows)
        far = kvsieve.window_slots(window=LENGTH // ratio, page_size=PAGE_SIZE, tokens_per_key=ratio, **rows)
        out, _ = kvsieve.sparse_mla_attention(
            q, None, compressed, None, far, layer.scaling, sink=layer.sinks, extra_ckv=recent, extra_slots=near
        )
        kvsieve.rotate_heads(out, positions, table, inverse=True, out=out)
        torch.testing.assert_close(
            out.float().cpu().flatten(1), seen["wanted"][first:end].flatten(1), rtol=0, atol=0.01
        )
