"""With the plug-in, DeepSeek-V4.1 in vLLM has its own records, and each role of layer gives the model's formula."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import workers
from steps import error, lines

import kvsieve
from kvsieve import reference
from kvsieve.integrations._versions import UnsupportedError

# A first token sees no key of ratio 2. Other rows lie on either side of k keys, and of the candidates' 96.
DECODE = ((1, 1000), (1, 1), (1, 65), (1, 130))
DRAFTS = ((3, 1000), (3, 98), (3, 257))
# A decode, chunks of prompts that start within a key of ratio 2, and a fresh prompt.
MIXED = ((1, 700), (6, 601), (7, 260), (5, 5))
SHORT = ((1, 40), (5, 64))  # vLLM lists every key without asking the indexer

v41 = workers.after_loading("vllm_v41_model")


def widths(layer):
    return [cache.kv_cache.shape[-1] for cache in (layer.swa_cache_layer, layer, layer.indexer.k_cache)]


@pytest.mark.parametrize(
    ("requests", "graph"), [(DECODE, "NONE"), (DRAFTS, "PIECEWISE"), (MIXED, "PIECEWISE"), (SHORT, "NONE")]
)
def test_a_step_picks_and_attends_on_the_models_own_records(v41, calls, attended, vllm_log, requests, graph):
    with v41.server(drafts=2) as config:
        model = v41.Model(config)
        model.check(v41.vllm_layers.Step(*requests, padding=3 * (graph != "NONE"), graph=graph))
    assert widths(model.layers[1]) == widths(model.layers[3]) == [528, 288, 68]
    assert len(calls) == {MIXED: 6, SHORT: 0}.get(requests, 3)
    assert all(call.kwargs["workspace"] is not None for call in [*calls, *attended])
    assert lines(vllm_log) == [
        "With kvsieve, the caches have DeepSeek-V4.1's own records.",
        "kvsieve runs selection, decode attention and prefill attention.",
    ]


@pytest.mark.parametrize("requests", [DECODE[:3], DRAFTS])
def test_a_full_graphs_metadata_serves_a_later_padded_step(v41, requests):
    rows = requests[0][0]
    with v41.server(drafts=2) as config:
        model = v41.Model(config)
        captured = model.build(v41.vllm_layers.Step(*[(rows, 1024)] * 4, graph="FULL"))
        step = v41.vllm_layers.Step(*requests, (0, 0), padding=rows, graph="FULL")
        model.build(step)
        assert (model.check(step, captured)[:, -rows:] == 0).all()


def test_with_64_heads_prefill_is_kvsieves_too(v41, attended):
    with v41.server(ranks=1) as config:
        v41.Model(config).check(v41.vllm_layers.Step((4, 300)))
    assert [call.args[0].shape[1] for call in attended] == [64] * 6


@pytest.mark.parametrize("layer_id", [1, 3])
def test_fp4_is_written_as_by_vllms_kernels_for_blackwell(v41, layer_id):
    """Those leave out the model's rounding of a latent after RoPE, so a rare rotated value gets the next code."""
    step = v41.vllm_layers.Step(*MIXED, padding=2, graph="PIECEWISE")

    def written(compressor_class, indexer_class):
        latents, keys = layer.kv_cache.zero_(), layer.indexer.k_cache.kv_cache.zero_()
        inputs = (step.positions, layer.rotary_emb)
        compressor_class.insert_cache(layer.compressor, model.pool(step.positions, layer.compress_ratio), *inputs)
        indexer_class._produce_k(layer.indexer, model.pool(step.positions, layer.compress_ratio), *inputs)
        queries = indexer_class.forward_q(layer.indexer, step.hidden, None, model.weights[: len(step.hidden)], *inputs)
        return latents.clone(), keys.clone(), *queries

    with v41.server() as config:
        model = v41.Model(config)
        layer = model.layers[layer_id]
        classes = type(layer.compressor), type(layer.indexer)
        with step.running(config, model.build(step)), v41.blackwells_conversion():
            ours, theirs = written(*classes), written(*(kind.__base__ for kind in classes))

    assert torch.equal(ours[0].any(2), theirs[0].any(2))
    assert ours[0].any(2).sum() == {1: 10, 3: 19}[layer_id]
    assert torch.equal(ours[0][..., :224], theirs[0][..., :224])
    assert (ours[0] != theirs[0]).sum() <= 0.005 * theirs[0].count_nonzero()
    for got, expected in zip(ours[1:4], theirs[1:4], strict=True):
        assert torch.equal(got.view(torch.uint8).flatten(), expected.view(torch.uint8).flatten())
    torch.testing.assert_close(ours[4], theirs[4])


def test_a_window_is_read_as_vllms_triton_kernel_writes_such_records(v41):
    tokens, slots = torch.randn(5, 512).bfloat16(), torch.tensor([3, 40, 41, 70, 95])
    with v41.server() as config:
        layer = v41.Model(config).layers[0]
        cache, table = layer.swa_cache_layer.kv_cache, layer.rotary_emb.cos_sin_cache
        v41.fused_compress_quant_cache.rope_quant_insert(tokens, torch.zeros_like(slots), table, cache, slots, 1)
    assert layer.kv_mxfp8
    assert error(reference.gather_mla_tokens(cache, slots, format="v41_new"), tokens) < 0.04


def test_a_run_without_caches_reserves_no_room_to_unpack_keys(v41):
    step = v41.vllm_layers.Step((4, 4))
    with v41.server() as config, mock.patch.object(v41.flashmla, "current_workspace_manager") as manager:
        model = v41.Model(config)
        for layer in model.layers[1:4:2]:
            del layer.compressor.forward
        assert (model.run(step, None) == 0).all()
    manager.assert_not_called()


@pytest.mark.parametrize(
    ("part", "name", "value", "reason"),
    [
        ("cache_config", "cache_dtype", "fp8_ds_mla", "--kv-cache-dtype fp8_ds_mla"),
        ("attention_config", "indexer_kv_dtype", "fp8", "an indexer_kv_dtype"),
        (None, "kv_transfer_config", mock.Mock(), "a KV connector or offloading"),
    ],
)
def test_some_settings_keep_vllms_records_and_its_writers(v41, vllm_log, part, name, value, reason):
    with v41.server() as config:
        setattr(getattr(config, part) if part else config, name, value)
        model = v41.Model(config)
        model.check(v41.vllm_layers.Step((1, 700), (4, 301)))
    assert widths(model.layers[1]) == [584, 584, 132]
    records, _ = lines(vllm_log)
    assert "records of 584 bytes" in records and reason in records


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill context parallelism"),
        ("parallel_config", "decode_context_parallel_size", 2, "--decode-context-parallel-size"),
        ("parallel_config", "pipeline_parallel_size", 2, "pipeline parallelism"),
        ("attention_config", "hisparse_config", object(), "HiSparse"),
        ("attention_config", "backend", SimpleNamespace(name="FLASHINFER_MLA_SPARSE_DSV41"), "a back end other"),
    ],
)
def test_other_settings_are_refused(v41, part, name, value, message):
    with v41.server() as config:
        setattr(getattr(config, part), name, value)
        with pytest.raises(UnsupportedError, match=message):
            v41.load_layers(config)


def test_another_card_is_refused(v41):
    with (
        v41.server() as config,
        mock.patch.object(kvsieve, "backend", return_value="portable"),
        pytest.raises(UnsupportedError, match="a card other than Hopper"),
    ):
        v41.load_layers(config)
