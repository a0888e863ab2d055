"""With the plug-in, the layers of DeepSeek-V3.2 and GLM-5 in vLLM store what they did, and give what they gave."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import workers
from steps import error, lines, make_model

import kvsieve

DECODE = ((1, 1024), (1, 100), (1, 129))
DRAFTS = ((3, 700), (3, 130))
# A decode, a chunk of a prompt after a cached prefix, and a fresh prompt.
MIXED = ((1, 700), (5, 322), (4, 4))
FP8, BF16, FA3 = ("FLASHMLA_SPARSE", "fp8"), ("FLASHMLA_SPARSE", "auto"), ("FLASH_ATTN_MLA_SPARSE", "auto")
PREPARATION = "the indexer's preparation, the attention's preparation"
SHARDED = "the attention of long prefills, in which a rank has all heads (sparse_mla_shard_q)"

v32 = workers.after_loading("vllm_v32_model")


@pytest.fixture(scope="module")
def layers(v32):
    return v32.vllm_layers


@pytest.fixture
def prepared():
    with mock.patch.object(kvsieve, "prepare_mla", wraps=kvsieve.prepare_mla) as spy:
        yield spy.call_args_list


def check(v32, model, step, built=None, hidden=None):
    got = model.run(step, built, hidden)
    assert error(got, model.expected(step)) < 0.01
    return got


@pytest.mark.parametrize(
    ("family", "kind", "requests"),
    [("v32", FP8, MIXED), ("glm5", FP8, DRAFTS), ("v32", FA3, DECODE), ("glm5", FA3, MIXED), ("v32", BF16, DECODE)],
)
def test_a_step_agrees_with_vllms_own_kernels(v32, layers, prepared, attended, calls, family, kind, requests):
    step, results = layers.Step(*requests, padding=1, graph="PIECEWISE"), []
    for has_plugin in (False, True):
        with v32.server(family, cache_dtype=kind[1], drafts=2) as config:
            model = v32.Model(config, kind[0])
            if has_plugin:
                model.load()
            results.append((check(v32, model, step), model.caches, model.picks[: len(step.requests)]))
        assert len(prepared) == len(attended) == 2 * has_plugin
    (theirs, their_caches, their_picks), (ours, our_caches, our_picks) = results
    assert all(map(torch.equal, our_caches, their_caches))
    assert torch.equal(our_picks, their_picks)
    assert error(ours, theirs) < 4e-3
    assert all(call.args[0].shape[1:] == (16, 512) for call in attended)
    assert len({id(call.kwargs["workspace"]) for call in (*attended, *calls)}) == 1


@pytest.mark.parametrize("kind", [FP8, FA3])
@pytest.mark.parametrize("requests", [DECODE, DRAFTS])
def test_a_full_graphs_metadata_serves_a_later_padded_step(v32, layers, kind, requests):
    rows = requests[0][0]
    with v32.server(cache_dtype=kind[1], drafts=2) as config:
        model = v32.Model(config, kind[0]).load()
        captured = model.build(layers.Step(*[(rows, 9)] * (len(requests) + 1), graph="FULL"))
        step = layers.Step(*requests, (0, 0), padding=rows, graph="FULL")
        step.positions[-1] = layers.MAX_LEN + 2
        model.build(step)
        check(v32, model, step, captured)


def test_a_breakable_graph_holds_the_preparation_and_leaves_attention_to_its_replays(v32, layers, prepared, attended):
    from vllm.compilation import breakable_cudagraph as graphs

    step = layers.Step(*MIXED, graph="PIECEWISE")
    with v32.server() as config:
        model = v32.Model(config).load()
        with (
            mock.patch.object(graphs.BreakableCUDAGraphCapture, "current") as capture,
            mock.patch.object(graphs, "_weak_ref_capture_arg", lambda argument: argument),
        ):
            model.run(step)
        assert (len(prepared), len(attended)) == (2, 0)
        with step.running(config, *model.build(step)):
            for call in capture.return_value.add_eager.call_args_list:
                call.args[0]()
    assert (len(prepared), len(attended)) == (2, 2)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_dense_attention_over_short_prompts_gets_what_it_got(v32, layers, attended, is_capturing):
    step, results = layers.Step((1, 700), (5, 40)), []
    for has_plugin in (False, True):
        with v32.server() as config, mock.patch("torch.cuda.is_current_stream_capturing", return_value=is_capturing):
            model, dense = v32.Model(config, FA3[0]), mock.Mock()
            for layer in model.load().layers if has_plugin else model.layers:
                layer.impl.forward_mha = dense
            decoded = model.run(step)[:, 0]
        results.append([decoded, *(tensor for call in dense.call_args_list for tensor in call.args[:3])])
    assert len(results[0]) == 7 and [len(call.args[0]) for call in attended] == [1, 1]
    assert all(error(ours, theirs) < 4e-3 for theirs, ours in zip(*results, strict=True))


def test_a_drafter_that_reuses_its_picks_stores_no_index_key(v32, layers, calls):
    step = layers.Step(*DECODE)
    with v32.server("glm5") as config:
        model = v32.Model(config).load()
        first, keys = check(v32, model, step), model.caches[0].zero_()
        model.layers[0].skip_topk = True
        assert torch.equal(model.run(step), first)
    assert len(calls) == 1 and not keys.any()


@pytest.mark.parametrize(("rows", "is_for_moe"), [(5, False), (1, True)])
def test_a_rank_with_a_share_of_the_hidden_states_gathers_their_projections(v32, layers, prepared, rows, is_for_moe):
    step = layers.Step((rows, 400))
    shares = torch.nn.functional.pad(step.hidden, (0, 0, 0, 1)).chunk(2)
    with v32.server(heads=32, ranks=2) as config:
        model = v32.Model(config).load()
        first, second = model.layers
        of_other_rank = [
            torch.cat([first.fused_qkv_a_proj(shares[0])[0], first.indexer.wk_weights_proj(shares[0])[0]], 1),
            second.fused_qkv_a_proj(shares[0])[0],
        ]
        first.sequence_parallel_moe = second.sequence_parallel_moe = is_for_moe
        with mock.patch(
            "kvsieve.integrations.vllm._preparation.sp_all_gather", lambda own: torch.cat([of_other_rank.pop(0), own])
        ):
            check(v32, model, step, hidden=shares[1])
    assert len(prepared) == 2


@pytest.mark.parametrize(("heads", "is_taken"), [(32, True), (64, False)])
def test_a_ranks_share_of_a_prefill_with_all_heads(v32, layers, attended, vllm_log, heads, is_taken):
    """The indexer has left the picks of the rank's rows after those of the decode."""
    step, own = layers.Step((1, 700), (6, 300)), torch.tensor([2, 5, 6])
    with v32.server(heads=heads, ranks=2) as config:
        model = v32.Model(config, FA3[0]).load()
        layer, q = model.layers[0], torch.randn(3, heads, 576).bfloat16()
        model.picks[:4] = torch.randint(290, (4, v32.K))
        whole = model.build(step)[0][layer.layer_name]
        share = dataclasses.replace(
            whole, num_decodes=0, num_decode_tokens=0, req_id_per_token=whole.req_id_per_token[own], topk_start=1
        )
        got, _ = layer.impl.forward_mqa(q, layer.kv_cache, share, layer)
    for out, row, picks in zip(got, q, model.picks[1:4], strict=True):
        keys = v32.latents(layer.kv_cache)[model.paging.slots(1, picks)]
        assert error(out, layers.attention(row, keys, layer.scale)) < 5e-3
    assert len(attended) == is_taken
    assert SHARDED in lines(vllm_log)[0 if is_taken else 1]


def test_with_64_heads_only_prefill_attention_is_left_to_vllm(v32, layers, prepared, attended, vllm_log):
    with v32.server(heads=64) as config:
        model = v32.Model(config).load()
        check(v32, model, layers.Step(*MIXED))
        assert (len(prepared), len(attended)) == (2, 0)
        check(v32, model, layers.Step(*DECODE))
        assert (len(prepared), len(attended)) == (4, 2)
    assert lines(vllm_log) == [
        f"kvsieve runs selection, {PREPARATION} and decode attention.",
        "kvsieve leaves prefill attention to vLLM: with 64 or more heads on a rank, FlashMLA's prefill is as fast.",
    ]


def test_the_profiling_run_finds_the_workspace_and_stores_nothing(v32, layers, prepared, vllm_log):
    from kvsieve.integrations import _engines

    _engines._workspace.cache_clear()
    with v32.server() as config:
        model = v32.Model(config).load()
        assert _engines._workspace.cache_info().currsize == 1
        assert not model.run(layers.Step((1, 5)), (None, {})).any()
    assert not prepared
    assert lines(vllm_log) == [f"kvsieve runs selection, {PREPARATION}, decode attention and prefill attention."]


def test_a_step_with_fewer_slots_than_rows_is_prepared_by_vllm(v32, layers, prepared):
    step = layers.Step((1, 300), padding=1)
    with v32.server() as config:
        model = v32.Model(config).load()
        metadata, slots = model.build(step)
        check(v32, model, step, (metadata, {name: own[:1] for name, own in slots.items()}))
    assert not prepared


def test_batch_invariance_is_passed_on(v32, layers, attended):
    with v32.server() as config:
        model = v32.Model(config).load()
        with mock.patch("kvsieve.integrations.vllm._attention.envs", SimpleNamespace(VLLM_BATCH_INVARIANT=True)):
            check(v32, model, layers.Step((1, 300)))
    assert [call.kwargs["batch_invariant"] for call in attended] == [True, True]


def _other_back_end(model):
    model.layers[1].impl = object.__new__(type(model.layers[1].impl).__bases__[1])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(kvsieve.backend, "return_value", "portable"), "not for this card"),
        (lambda model: setattr(model.config.parallel_config, "prefill_context_parallel_size", 2), "prefill context"),
        (lambda model: setattr(model.config.attention_config, "hisparse_config", object()), "HiSparse"),
        (lambda model: setattr(model.layers[1], "__class__", type("Other", (type(model.layers[1]),), {})), "Other"),
        (lambda model: setattr(model.layers[1], "qk_rope_head_dim", 0), "512 latent and 64 positional"),
        (_other_back_end, "vLLM's own FLASH_ATTN_MLA_SPARSE and FLASHMLA_SPARSE"),
    ],
)
def test_what_kvsieve_does_not_know_keeps_all_but_selection(v32, vllm_log, change, reason):
    with v32.server() as config, mock.patch.object(kvsieve, "backend", return_value="cpu"):
        model = v32.Model(config)
        change(model)
        model.load()
    assert not any("forward" in vars(layer) or "uses_kvsieve" in vars(layer.impl) for layer in model.layers)
    taken, left = lines(vllm_log)
    assert taken == "kvsieve runs selection."
    assert f"{PREPARATION}, decode attention and prefill attention to vLLM" in left and reason in left


def test_layers_with_different_back_ends_keep_them(v32, vllm_log):
    with v32.server() as config:
        v32.Model(config, FA3[0], BF16[0]).load()
    assert "different attention back ends" in lines(vllm_log)[1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(model.layers[0], "use_sp_shardq", True), "fuse_sp"),
        (lambda model: setattr(model.config.model_config, "max_model_len", 1025), "past the model's RoPE table"),
    ],
)
def test_the_preparation_alone_may_be_left_to_vllm(v32, layers, prepared, vllm_log, change, reason):
    with v32.server() as config:
        model = v32.Model(config)
        change(model)
        model.load().layers[0].use_sp_shardq = False
        check(v32, model, layers.Step((1, 300)))
    assert not prepared
    taken, left = lines(vllm_log)
    assert taken == "kvsieve runs selection, decode attention and prefill attention." and reason in left


def test_another_model_gets_selection_at_most(v32, layers, vllm_log):
    with v32.server() as config:
        layers.load(config, make_model("Dense", torch.nn.Linear(1, 1)))
        assert lines(vllm_log) == []
        layers.load(config, make_model("Kimi", "vllm.models.kimi_k3.nvidia.dsa:KimiK3DSAIndexer"))
    taken, left = lines(vllm_log)
    assert taken == "kvsieve runs selection." and left.startswith("kvsieve leaves preparation and attention to vLLM")
