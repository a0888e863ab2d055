"""DeepSeek-V4.1's latents, index keys, queries and picks against the PyTorch paths of SGLang's own modules."""

import math

import pytest
import sglang_steps
import torch
from sglang.kernels.ops.attention.dsv4.candidate_blocks import select_candidate_block_ids, topk_among_blocks
from sglang.kernels.ops.attention.dsv4.rope import precompute_freqs_cis
from sglang.srt.configs.deepseek_v41 import DeepseekV41Config
from sglang.srt.layers.attention.dsv4 import dsv41_sparse

import kvsieve
from kvsieve import reference
from kvsieve.nn import DeepseekV41Indexer
from support.prepare_inputs import dequantised_keys, dequantised_queries
from support.v41_inputs import CONFIG, LENGTH, OWNERS, PAGE_SIZE, Model, shared_picks

POSITIONS = torch.arange(LENGTH)
ROWS = torch.tensor([0, LENGTH])


@pytest.fixture(autouse=True)
def _server():
    with sglang_steps.server(), torch.no_grad():
        yield


@pytest.fixture
def freqs():
    return precompute_freqs_cis(64, 1024, 64, 160000, 16, 32, 1)


def theirs(model, layer_id):
    indexer = dsv41_sparse.DeepseekV41Indexer(DeepseekV41Config(**CONFIG), layer_id, 512, None, "")
    indexer.load_state_dict(model.layers[layer_id].state_dict())
    return indexer


def their_keys(model, layer_id, freqs):
    owner, ratio = OWNERS[layer_id], CONFIG["compress_ratios"][layer_id]
    return theirs(model, owner).index_keys(model.inputs[owner][2][ratio - 1 :: ratio], freqs[:LENGTH:ratio])


def test_its_config_gives_the_same_roles_and_rope(freqs):
    for layer_id in OWNERS:
        ours, indexer = DeepseekV41Indexer(DeepseekV41Config(**CONFIG), layer_id), theirs(Model("cpu"), layer_id)
        roles = indexer.owns_k, indexer.is_candidate_source, indexer.uses_candidates
        assert (ours.owns_keys, ours.publishes_candidates, ours.uses_candidates) == roles
        torch.testing.assert_close(ours.rotation.table, torch.view_as_real(freqs), rtol=0, atol=2e-4)


@pytest.mark.parametrize("layer_id", [1, 4])
@pytest.mark.parametrize("size", [1, 2.0**-30])
def test_keys_and_queries_have_its_values(freqs, layer_id, size):
    model = Model("cpu")
    layer, q_lora = model.layers[layer_id], model.inputs[layer_id][1]
    layer.rotation = layer.rotation._replace(table=torch.view_as_real(freqs))
    layer.k_norm.weight *= size
    layer.wq_b.weight *= size
    model.run()
    wanted = their_keys(model, layer_id, freqs).double()
    assert torch.equal(dequantised_keys(model.caches[layer_id].flip(0))[: len(wanted)], wanted)

    q, weights = layer.wq_b(q_lora).view(LENGTH, 32, 128), torch.ones(LENGTH, 32)
    prepared = kvsieve.prepare_queries(q, weights, POSITIONS, layer.rotation, format="fp4", weight_scale=1.0)
    wanted = theirs(model, layer_id).queries(q_lora, freqs, POSITIONS)
    assert torch.equal(dequantised_queries(prepared), wanted.double().flatten(0, 1))


def test_each_role_has_its_picks(freqs):
    """Its scores are taken in float32, since its PyTorch path would round each head's to bfloat16."""
    model = Model("cpu")
    picks, candidates = model.run()
    for layer_id, (x, q_lora, _) in model.inputs.items():
        indexer, keys = theirs(model, layer_id), their_keys(model, layer_id, freqs)
        lengths = (POSITIONS + 1) // CONFIG["compress_ratios"][layer_id]
        scores = indexer.scores(
            indexer.queries(q_lora, freqs, POSITIONS).float(), keys.float(), indexer.head_weights(x).float()
        )
        scores.masked_fill_(torch.arange(len(keys)) >= lengths[:, None], -math.inf)
        values, wanted = scores.topk(16)
        wanted = wanted.masked_fill(values == -math.inf, -1)
        if indexer.is_candidate_source:
            assert shared_picks(candidates, select_candidate_block_ids(scores, lengths[:, None], 5, 8)) > 0.995
        if indexer.uses_candidates:
            wanted = topk_among_blocks(scores, lengths, candidates, 16, 8)
        assert shared_picks(picks[layer_id], wanted) > 0.995, layer_id


@pytest.mark.parametrize("ratio", [1, 2])
def test_latents_have_its_values_but_for_the_order_of_float32_sums(freqs, ratio):
    compressor = dsv41_sparse.DeepseekV41Compressor(192, 512, ratio, 1e-20, fused_compress=False)
    compressor.norm.weight.normal_(1, 0.25)
    tokens = torch.randn(LENGTH, 512 * ratio)
    latents = compressor.finish(
        compressor.pool_pairs(*tokens.view(-1, 2, 1024).chunk(2, dim=2)) if ratio > 1 else tokens
    )
    stored = dsv41_sparse._rope_fq4(latents, freqs[:LENGTH:ratio], 64, compressed_kv=True)

    cache, out = kvsieve.new_mla_cache(13, PAGE_SIZE, format="v41_fp4"), torch.empty(LENGTH, 512, dtype=torch.bfloat16)
    kvsieve.prepare_latents(
        cache, tokens, POSITIONS, torch.arange(13)[None], kvsieve.Norm(compressor.norm.weight, eps=1e-20),
        torch.view_as_real(freqs), tokens_per_key=ratio, q_indptr=ROWS, v41_rounding=True, format="v41_fp4", out=out,
        compressor=kvsieve.Compressor(None, torch.zeros(1, 2, 1024)) if ratio > 1 else None,
    )  # fmt: skip
    assert (out[ratio - 1 :: ratio] != latents).double().mean() < 1e-3
    assert (
        reference.gather_mla_tokens(cache, POSITIONS[: len(stored)], format="v41_fp4") != stored
    ).double().mean() < 1e-3


def test_the_output_is_turned_back_as_it_does(freqs):
    heads = torch.randn(LENGTH, 4, 512)
    got = kvsieve.rotate_heads(heads, POSITIONS, torch.view_as_real(freqs), inverse=True)
    torch.testing.assert_close(got, dsv41_sparse.rope_tail(heads, freqs[:LENGTH], 64, inverse=True))
