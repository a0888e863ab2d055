"""`enable`, `record_picks` and `replay_picks` serve the families that pool keys, pick blocks or share latents."""

import copy
from unittest import mock

import pytest
import torch

import kvsieve

transformers = pytest.importorskip("transformers", minversion="5.27")

from integrations.model_inputs import (  # noqa: E402
    NEWER_CONFIGS,
    ROUNDING,
    collected_picks,
    counted_kernel_rows,
    distance,
    make_model,
    make_pair,
    prompts,
    real_logits,
)
from kvsieve.integrations.transformers import (  # noqa: E402
    UnsupportedError,
    _chunks,
    disable,
    enable,
    record_picks,
    replay_picks,
)

ONE_OF_EACH_KIND = pytest.mark.parametrize("family", ["mistral", "glm5_next", "qwen4_exp", "minimax"])
STEPS = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
CLOSE = ROUNDING[torch.float32]


@pytest.fixture(autouse=True)
def inference_in_chunks(monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_ROWS", 128)
    with torch.no_grad():
        yield


def overlap(first, second):
    """The share of the second's picks that the first has."""
    return ((second[..., None] == first[..., None, :]).any(dim=-1))[second >= 0].float().mean()


@pytest.mark.parametrize("family", NEWER_CONFIGS)
def test_the_picks_overlap_and_only_they_differ(backend, family):
    untouched, ours = make_pair(family, backend.device, torch.float16)
    inputs = prompts(backend.device, 150, 110)
    inputs["attention_mask"][0, 37:45] = 0
    is_grouped = "qwen" in family or family == "minimax"
    with counted_kernel_rows("sparse_attention" if is_grouped else "sparse_mla_attention") as rows:
        got = real_logits(ours, inputs)
    assert rows == [128, 128, 44] * {"hy4_vl": 3, "mistral": 4, "glm5_next": 3}.get(family, 2)

    with record_picks(ours) as mine:
        assert distance(real_logits(ours, inputs), got) < 0.002  # a hook on the picks changes only their order
    with record_picks(untouched) as theirs:
        untouched(**inputs)
    assert mine[0].shape == theirs[0].shape and overlap(mine[0][:, -40:], theirs[0][:, -40:]) > 0.95
    with replay_picks(untouched, mine):
        assert distance(got, real_logits(untouched, inputs)) < ROUNDING[torch.float16]


@pytest.mark.parametrize("family", ["qwen4_exp", "minimax"])
def test_recording_leaves_the_slots_of_grouped_attention_in_their_places(backend, family):
    ours = make_pair(family, backend.device, torch.float16)[1]
    inputs = prompts(backend.device, 150, 110)
    inputs["attention_mask"][0, 37:45] = 0
    with mock.patch.object(kvsieve, "sparse_attention", wraps=kvsieve.sparse_attention) as attend:
        ours(**inputs)
        with record_picks(ours):
            ours(**inputs)
    slots = [call.args[3].tolist() for call in attend.call_args_list]
    assert slots[:6] == slots[6:] != []


@ONE_OF_EACH_KIND
def test_a_hook_on_an_indexer_sees_what_it_does_in_the_untouched_model(backend, family):
    inputs, results = prompts(backend.device, 50, 13), []
    for model in make_pair(family, backend.device):
        picks = collected_picks(model)
        logits = real_logits(model, inputs)
        parts = picks[0] if family == "minimax" else picks[:1]
        results.append((logits, [part[..., -13:, :].sort(dim=-1).values for part in parts]))
    assert distance(results[1][0], results[0][0]) < CLOSE
    torch.testing.assert_close(results[1][1], results[0][1], check_dtype=False)


@ONE_OF_EACH_KIND
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_one_pass_of_the_untouched_model_replays_what_generate_picked(backend, family, cache):
    untouched, ours = make_pair(family, backend.device, k=64 if family == "minimax" else 8)
    inputs = prompts(backend.device, 94, 50, 2)
    with record_picks(ours) as picks:
        steps = ours.generate(**inputs, **STEPS, max_new_tokens=6, cache_implementation=cache)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    whole = {"input_ids": steps.sequences, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with replay_picks(untouched, picks):
        assert distance(untouched(**whole).logits[:, 93:99], torch.stack(steps.logits, dim=1)) < CLOSE
    with record_picks(ours) as at_once:
        ours(**whole)
    assert overlap(picks[0][:, 93:99], at_once[0][:, 93:99]) > 0.98
    with pytest.raises(ValueError, match="does not fit"), replay_picks(ours, {**picks, 0: picks[0].flip(0)}):
        ours(**whole)


@ONE_OF_EACH_KIND
def test_rejected_drafts_and_beams_leave_no_trace(backend, family):
    # The untouched model too keeps rejected tokens in the indexer of a layer that reads another's latents.
    changes = {"indexer_types": ["full", "full", "shared", "shared"]} if family == "mistral" else {}
    ours = enable(make_model(family, backend.device, k=32 if family == "minimax" else 8, **changes))
    settings = {"input_ids": prompts(backend.device, 11)["input_ids"].repeat(1, 3), "max_new_tokens": 7}
    assert torch.equal(ours.generate(**settings, prompt_lookup_num_tokens=3), ours.generate(**settings))
    cached, plain = (ours.generate(**settings, num_beams=2, use_cache=use_cache) for use_cache in (True, False))
    assert torch.equal(cached, plain)


@pytest.mark.parametrize("family", ["mistral", "glm5_next", "qwen4_exp"])
def test_packed_sequences_agree(backend, family):
    changes = {"layer_types": ["indexed_attention"] * 3} if family == "qwen4_exp" else {}
    untouched, ours = make_pair(family, backend.device, k=8, **changes)
    bounds = torch.tensor([0, 11, 30], dtype=torch.int32, device=backend.device)
    positions = torch.tensor([[*range(11), *range(19)]], device=backend.device)
    inputs = {"input_ids": prompts(backend.device, 30)["input_ids"], "position_ids": positions, "use_cache": False}
    with record_picks(ours) as picks:
        got = ours(**inputs, cu_seq_lens_q=bounds).logits
    with replay_picks(untouched, picks):
        assert distance(got, untouched(**inputs, cu_seq_lens_q=bounds).logits) < CLOSE


def test_qwens_pools_turn_by_the_positions_of_an_image(backend):
    untouched, ours = make_pair("qwen4_exp", backend.device, k=16)
    ids, recorded = prompts(backend.device, 90)["input_ids"], []
    positions = torch.randint(300, (3, 1, 90), generator=torch.Generator().manual_seed(0)).to(backend.device)
    for model in (untouched, ours):
        with record_picks(model) as picks:
            cache = model(ids[:, :42], position_ids=positions[:, :, :42]).cache
            model(ids[:, 42:], position_ids=positions[:, :, 42:], cache=cache)
        recorded.append(picks[0])
    assert overlap(*recorded) > 0.99


def test_a_step_of_minimax_on_a_static_cache_traces_as_one_graph(backend):
    ours = enable(make_model("minimax", backend.device, torch.float16, k=32))
    (ids, mask), cache = prompts(backend.device, 54, 9).values(), transformers.StaticCache(ours.config, 70)
    ours(ids[:, :-1], mask[:, :-1], cache=cache)
    expected = ours(ids[:, -1:], mask, cache=copy.deepcopy(cache)).logits
    torch.compiler.reset()
    step = torch.compile(ours, fullgraph=True, backend="eager")
    assert distance(step(ids[:, -1:], mask, cache=cache).logits, expected) < ROUNDING[torch.float16]


def test_glm_may_leave_the_open_pool_out(backend):
    untouched, ours = make_pair("glm5_next", backend.device, index_kpool_always_select_tail=False)
    inputs = prompts(backend.device, 30)
    assert distance(ours(**inputs).logits, untouched(**inputs).logits) < CLOSE


@ONE_OF_EACH_KIND
def test_disable_restores_the_model(family):
    model, inputs = make_model(family, "cpu"), prompts("cpu", 9)
    restored = disable(enable(copy.deepcopy(model)))
    assert torch.equal(restored(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [("qwen4", "indexer_head_dim", 64), ("minimax", "index_block_size", 16), ("glm5_next", "index_head_dim", 256)],
)
def test_other_sizes_are_refused(family, name, value):
    with pytest.raises(UnsupportedError, match=f"config.{name} is {value}, expected"):
        enable(make_model(family, "cpu", **{name: value}))


def test_kolibri_is_named():
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.Kolibri1_1Config())
    with pytest.raises(UnsupportedError, match="has Kolibri1_1Indexer, which kvsieve does not serve"):
        enable(model)
