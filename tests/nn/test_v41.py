"""DeepseekV41Indexer picks as the model defines, in each role that a layer can have."""

import itertools
import math
import re

import pytest
import torch

import kvsieve
from kvsieve.nn import DeepseekV41Indexer
from support.v41_inputs import CONFIG, LENGTH, OWNERS, Model, shared_picks


def fp4_with_rope(vectors, positions):
    """In float64, from the model's description and with none of kvsieve."""
    pairs = torch.arange(32, dtype=torch.float64)
    low, high = (32 * math.log(64 / (turns * 2 * math.pi)) / math.log(160000) for turns in (32, 1))
    low, high = max(math.floor(low), 0), math.ceil(high)
    ramp = ((pairs - low) / (high - low)).clamp(0, 1)
    angles = positions[:, None, None] * 160000 ** (-pairs / 32) * (1 - ramp + ramp / 16)
    last = torch.view_as_complex(vectors[..., 64:].unflatten(-1, (32, 2)).contiguous()) * (1j * angles).exp()
    groups = (
        torch.cat([vectors[..., :64], torch.view_as_real(last).flatten(-2)], dim=-1)
        .bfloat16()
        .double()
        .unflatten(-1, (4, 32))
    )
    scales = (groups.abs().amax(dim=-1, keepdim=True) / 6).log2().ceil().clamp(min=-126).exp2()
    steps = scales * ((groups / scales).abs().log2().floor().clamp(min=0) - 1).exp2()
    return ((groups / steps).round() * steps).flatten(-2)


def scores_of(model, layer_id):
    def project(linear, values):
        return (values.cpu().double() @ linear.weight.cpu().double().T).to(values.dtype).double()

    layer, owner, (x, q_lora, _) = model.layers[layer_id], model.layers[OWNERS[layer_id]], model.inputs[layer_id]
    ratio, positions = CONFIG["compress_ratios"][layer_id], torch.arange(LENGTH)
    keys = project(owner.wk, model.inputs[OWNERS[layer_id]][2][ratio - 1 :: ratio])
    keys = (keys / keys.square().mean(dim=1, keepdim=True).sqrt() * owner.k_norm.weight.cpu()).bfloat16().double()
    keys = fp4_with_rope(keys[:, None], positions[::ratio])[:, 0]
    q = fp4_with_rope(project(layer.wq_b, q_lora).view(LENGTH, 32, 128), positions)
    scores = ((q @ keys.T).relu() * project(layer.weights_proj, x)[:, :, None]).sum(dim=1)
    return scores.masked_fill(torch.arange(len(keys)) >= (positions[:, None] + 1) // ratio, -math.inf)


def best(scores, k):
    values, places = scores.topk(k)
    return places.masked_fill(values == -math.inf, -1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_role_picks_as_the_model_in_float64(backend, dtype):
    model, rows = Model(backend.device, dtype), torch.arange(LENGTH)
    picks, candidates = model.run()
    scores = {layer_id: scores_of(model, layer_id) for layer_id in OWNERS}
    maxima = scores[4].view(LENGTH, -1, 8).amax(dim=2)
    maxima[rows, rows // 8] = math.inf
    assert shared_picks(candidates, best(maxima, 5)) > 0.99
    scores[6] = scores[6].masked_fill((rows[:, None] // 8 != candidates.cpu()[:, None]).all(dim=2), -math.inf)
    for layer_id in OWNERS:
        assert shared_picks(picks[layer_id], best(scores[layer_id], 16)) > 0.99, layer_id


@pytest.mark.parametrize("format", ["fp4", "fp8"])
def test_chunks_and_decode_give_the_keys_and_picks_of_one_prefill(backend, format):
    whole, cut = (Model(backend.device, torch.float32, format) for _ in range(2))
    picks, candidates = whole.run()
    for rows in itertools.starmap(slice, itertools.pairwise([0, 1, 2, 77, 78, 79, 130, LENGTH])):
        own_picks, own_candidates = cut.run(rows)
        assert torch.equal(own_candidates, candidates[rows])
        assert all(torch.equal(own_picks[layer_id], picks[layer_id][rows]) for layer_id in OWNERS)
    assert all(torch.equal(cut.caches[owner], whole.caches[owner]) for owner in (1, 4))


def test_write_keys_takes_the_latents_of_prepare_latents(backend):
    together, apart = Model(backend.device), Model(backend.device)
    call = together.arguments(1, slice(None), None)
    tokens, latents = torch.randn(LENGTH, 1024, device=backend.device), call["latents"]
    paging = {name: call[name] for name in ("positions", "block_table", "q_indptr")}
    kvsieve.prepare_latents(
        kvsieve.new_mla_cache(13, 16, format="v41_fp4", device=backend.device), tokens, **paging, norm=None,
        table=together.layers[1].rotation.table, tokens_per_key=2, v41_rounding=True, format="v41_fp4",
        compressor=kvsieve.Compressor(None, tokens.new_zeros(1, 2, 1024)), out=latents,
    )  # fmt: skip
    apart.layers[1].write_keys(latents, cache=apart.caches[1], **paging)
    picks = apart.layers[1](**call | {"cache": apart.caches[1], "latents": None}, skip_compressor=True)
    assert torch.equal(picks, together.layers[1](**call))
    assert torch.equal(apart.caches[1], together.caches[1]) and apart.caches[1].any()


@pytest.mark.gpu
def test_side_streams_change_nothing(backend):
    (plain, _), (forked, _) = (
        Model(backend.device).run(streams=streams) for streams in (None, [torch.cuda.Stream()] * 2)
    )
    assert all(torch.equal(forked[layer_id], plain[layer_id]) for layer_id in OWNERS)


def test_each_role_traces_in_one_graph():
    eager, traced = Model("cpu"), Model("cpu")
    (picks, candidates), own = eager.run(), traced.new_candidates()
    for layer_id, layer in traced.layers.items():
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert torch.equal(
            compiled(**traced.arguments(layer_id, slice(None), own), return_positions=True)[1], picks[layer_id]
        )
    assert torch.equal(own, candidates)


def test_a_layer_loads_the_checkpoints_names_from_its_nested_config():
    config = {"model_type": "deepseek_v41", "text_config": CONFIG | {"model_type": "deepseek_v41_text"}}
    shapes = {"wq_b": (4096, 160), "weights_proj": (32, 192), "wk": (128, 512), "k_norm": (128,)}
    tensors = {f"layers.4.attn.indexer.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    owner = DeepseekV41Indexer(config, 4)
    owner.load_parameters(tensors, "layers.4.attn.indexer.")
    assert all(
        torch.equal(value, tensors[f"layers.4.attn.indexer.{name}"]) for name, value in owner.state_dict().items()
    )
    assert list(DeepseekV41Indexer(config, 6).state_dict()) == ["wq_b.weight", "weights_proj.weight"]


def test_without_candidate_blocks_every_layer_picks_among_all_keys():
    layers = [
        DeepseekV41Indexer(CONFIG | {"candidate_topk_blocks": 0, "candidate_block_size": 0}, layer_id)
        for layer_id in (4, 6)
    ]
    assert not any(layer.publishes_candidates or layer.uses_candidates for layer in layers)


@pytest.mark.parametrize(
    ("change", "layer_id", "message"),
    [
        ({}, 2, "layer_id is 2, expected one of config.index_source_layer_ids, [1, 3, 4, 6]"),
        ({"model_type": "deepseek_v4"}, 1, "config.model_type is 'deepseek_v4'"),
        ({"compress_ratios": [0, 4]}, 1, "config.compress_ratios has 4 for layer 1, expected 1 or 2"),
        ({"kv_source_layer_ids": [1]}, 4, "layer 4 reads the keys of 1"),
        ({"kv_source_layer_ids": [4]}, 1, "layer 1 reads the keys of None"),
        ({"candidate_source_layer_id": 3}, 4, "config.candidate_source_layer_id is 3"),
        ({"candidate_block_size": 6}, 6, "config.candidate_block_size is 6"),
        ({"candidate_topk_blocks": 4097}, 4, "config.candidate_topk_blocks is 4097, expected 1 to 4096"),
        ({"index_local_tokens": 4}, 1, "config.index_local_tokens is 4"),
    ],
)
def test_a_config_that_it_cannot_serve_is_refused(change, layer_id, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        DeepseekV41Indexer(CONFIG | change, layer_id)


def test_arguments_that_do_not_fit_a_role_are_refused_and_no_key_is_stored():
    model = Model("cpu")
    candidates, latents = model.new_candidates(), model.inputs[1][2]
    for layer_id, change, error, message in [
        (1, {"latents": None}, TypeError, "latents is missing"),
        (1, {"latents": latents[1:]}, ValueError, "latents has shape [207, 512]"),
        (1, {"out_candidates": candidates}, ValueError, "got out_candidates"),
        (1, {"state": latents}, ValueError, "got state"),
        (3, {"latents": latents}, ValueError, "got latents"),
        (4, {"out_candidates": None}, TypeError, "out_candidates is missing"),
        (4, {"out_candidates": candidates[:, :4]}, ValueError, "out_candidates has shape [208, 4]"),
        (4, {"out_candidates": candidates.long()}, TypeError, "out_candidates has dtype int64"),
        (6, {"candidates": None}, TypeError, "candidates is missing"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            model.layers[layer_id](**model.arguments(layer_id, slice(None), candidates) | change)
    with pytest.raises(ValueError, match="only on a layer that owns keys"):
        model.layers[3].write_keys(latents, torch.arange(LENGTH), model.caches[1], model.block_table)
    assert not any(cache.any() for cache in model.caches.values())
