"""Which kernels a call launches, on made-up cards, and what a budget of SMs changes."""

import random
import threading

import pytest
import torch

import kvsieve
from kvsieve import Card
from support import attention_checks, attention_inputs
from support.checks import GROUPED_KEYS, assert_same_bits, check_picks, expected_picks, run_scores
from support.given_scores import check_topk, mixed_rows
from support.inputs import causal, make_batch, make_prefill
from support.prefix_inputs import family, find_groups, make_shared_batch
from support.routes import A100, CARDS, H20, H100, first_choices, kernels
from support.sparse_inputs import make_sparse_batch

LONG = {"keys": 131_072, "k": 2048}
HEADS_AND_KEYS = {"heads": 16, "keys": 8192}


@pytest.mark.parametrize(
    ("call", "sizes", "expected"),
    [
        ("index_topk", {"rows": 64, **LONG}, "decode"),
        ("index_topk", {"rows": 64, **LONG, "workspace_is_clean": False}, "clear decode"),
        ("index_topk", {"rows": 64, "keys": 2048, "k": 2048, "workspace_is_clean": False}, "decode"),
        ("index_topk", {"rows": 1025, **LONG}, "decode decode"),
        ("index_topk", {"rows": 16, "requests": 4, **LONG}, "decode"),
        ("index_topk", {"rows": 16, "requests": 4, **LONG, "max_seq_len": 100_000}, "grouped select"),
        ("index_topk", {"rows": 17, "requests": 1, **LONG, "workspace_is_clean": False}, "clear grouped select"),
        ("index_topk", {"rows": 17, "requests": 1, **LONG, "max_seq_len": 8192}, "decode"),
        ("index_topk", {"rows": 64, "keys": 131_072, "k": 4096}, "decode"),
        ("index_topk", {"rows": 64, "keys": 131_072, "k": 4097}, "grouped select"),
        ("index_topk", {"rows": 64, "keys": 131_072, "k": 2049, "card": A100}, "grouped select"),
        ("index_topk", {"rows": 4097, "requests": 1, **LONG}, "grouped select grouped select"),
        ("index_topk", {"rows": 500, "requests": 1, "keys": 2048, "k": 2048}, "grouped"),
        ("index_topk", {"rows": 500, "requests": 500, **LONG}, "decode grouped select"),
        ("index_topk", {"rows": 64, **LONG, "prefix_groups": True}, "grouped select decode"),
        ("index_topk", {"rows": 2, **LONG, "prefix_groups": True}, "decode"),
        ("index_topk", {"rows": 64, **LONG, "k": 5000, "prefix_groups": True}, "grouped select grouped select"),
        (
            "index_topk",
            {"rows": 513, **LONG, "prefix_groups": True, "workspace_is_clean": False},
            "clear grouped select decode grouped select decode",
        ),
        ("index_topk", {"rows": 1, **LONG, "out_candidates": 2048}, "decode select"),
        ("index_topk", {"rows": 1025, **LONG, "out_candidates": 2048}, "grouped select select"),
        ("index_topk", {"rows": 64, "requests": 64, **LONG, "out_candidates": 9}, "decode grouped select select"),
        ("index_topk", {"rows": 64, **LONG, "out_candidates": 9, "prefix_groups": True}, "decode select"),
        ("index_topk", {"rows": 1, "keys": 2048, "k": 2048, "out_candidates": 9}, "decode select"),
        ("index_topk", {"rows": 500, "requests": 1, **LONG, "candidates": 2048}, "tables decode"),
        ("index_topk", {"rows": 1025, **LONG, "candidates": 2048}, "tables decode tables decode"),
        ("index_topk", {"rows": 1, **LONG, "candidates": 2048, "out_positions": True}, "tables decode positions"),
        ("index_topk", {"rows": 1, **LONG, "k": 5000, "candidates": 2048}, "tables grouped select"),
        (
            "index_topk",
            {"rows": 100, **LONG, "candidates": 2048, "candidate_size": 64, "page_size": 1},
            "tables decode tables decode",
        ),
        ("index_topk", {"rows": 1, **LONG, "keep": True}, "grouped select last_keys"),
        ("index_topk", {"rows": 1, **LONG, "keep": True, "out_scores": True}, "grouped select last_keys decode"),
        ("index_topk", {"rows": 1, **LONG, "k": 4096, "unscaled_bits": 16}, "grouped select"),
        ("index_topk_flat", {"rows": 1, **LONG}, "grouped select"),
        ("index_scores", {"rows": 64, "keys": 8192}, "decode"),
        ("index_scores", {"rows": 4, "requests": 1, "keys": 8192}, "grouped"),
        ("index_scores", {"rows": 4, "requests": 4, "keys": 8192}, "decode"),
        ("index_scores", {"rows": 500, "requests": 500, "keys": 8192}, "decode grouped"),
        ("topk", {"rows": 8, "width": 8192, "k": 64}, "tournament"),
        ("topk", {"rows": 8, "width": 4096, "k": 65}, "one_pass"),
        ("topk", {"rows": 8, "width": 4096, "k": 65, "fill": True}, "select"),
        ("topk", {"rows": 8, "width": 100_000, "k": 2048}, "one_pass_pieces"),
        ("topk", {"rows": 8, "width": 100_000, "k": 2048, "card": A100}, "one_pass_pieces"),
        ("topk", {"rows": 8, "width": 100_000, "k": 2048, "card": Card(120, 170, 99 * 1024)}, "select"),
        ("topk", {"rows": 8, "width": 1_000_000, "k": 2048, "workspace_is_clean": False}, "clear select"),
        ("mla_attention", {"rows": 8, **HEADS_AND_KEYS}, "narrow merge_partials"),
        ("mla_attention", {"rows": 8, "heads": 16, "keys": 192}, "narrow"),
        ("mla_attention", {"rows": 8, "heads": 64, "keys": 8192}, "wide merge_partials"),
        ("mla_attention", {"rows": 8, **HEADS_AND_KEYS, "batch_invariant": True}, "wide"),
        ("mla_attention", {"rows": 8, **HEADS_AND_KEYS, "card": A100}, "attention merge_partials"),
        ("mla_attention", {"rows": 300, "requests": 1, **HEADS_AND_KEYS}, "wide merge_partials"),
        ("mla_attention", {"rows": 300, "requests": 300, "heads": 16, "keys": 100}, "narrow wide"),
        ("sparse_mla_attention", {"rows": 8, "heads": 128, "k": 2048}, "narrow merge_partials"),
        ("sparse_mla_attention", {"rows": 9, "heads": 128, "k": 2048}, "wide merge_partials"),
        ("sparse_mla_attention", {"rows": 4096, "heads": 128, "k": 2048}, "wide narrow merge_partials"),
        ("sparse_mla_attention", {"rows": 4096, "heads": 32, "k": 2048}, "sample narrow union wide"),
        ("sparse_mla_attention", {"rows": 4096, "heads": 8, "k": 2048, "packed": True}, "sample narrow union narrow"),
        ("sparse_mla_attention", {"rows": 4096, "heads": 8, "k": 2048, "card": A100}, "attention"),
        ("sparse_mla_attention", {"rows": 528, "heads": 64, "k": 2048, "packed": True}, "mark_runs unpack narrow wide"),
        ("sparse_mla_attention", {"rows": 128, "heads": 64, "k": 2048, "packed": True}, "narrow"),
        ("sparse_mla_attention", {"rows": 1, "heads": 128, "k": 2048, "packed": True}, "clustered"),
        ("sparse_mla_attention", {"rows": 64, "heads": 8, "k": 2048}, "clustered"),
        ("sparse_mla_attention", {"rows": 128, "heads": 8, "k": 2048}, "narrow"),
    ],
)
def test_an_h100_takes_these_routes(call, sizes, expected):
    assert kernels(call, **sizes) == expected.split()


@pytest.mark.parametrize("call", ["index_topk", "index_topk_flat", "index_scores", "index_scores_flat"])
@pytest.mark.parametrize(
    ("sizes", "hopper", "code_bits", "padded_heads"),
    [
        ({}, 1, 8, 64),
        ({"heads": 1}, 1, 8, 32),
        ({"heads": 32}, 1, 8, 32),
        ({"heads": 33}, 1, 8, 64),
        ({"heads": 65}, 1, 8, 128),
        ({"heads": 128, "fp4": True}, 1, 4, 128),
        ({"heads": 33, "fnuz": True}, 0, 8, 40),
        ({"heads": 8, "card": A100}, 0, 8, 8),
        ({"heads": 65, "fp4": True, "card": Card(100, 148)}, 0, 4, 72),
    ],
)
def test_the_format_the_heads_and_the_card_choose_the_scorer(call, sizes, hopper, code_bits, padded_heads):
    choices = first_choices(call, rows=64, **(LONG if "topk" in call else {"keys": 8192}), **sizes)
    assert (choices["hopper"], choices["code_bits"], choices["padded_heads"]) == (hopper, code_bits, padded_heads)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("heads", [8, 24, 128])
@pytest.mark.parametrize(("call", "length"), [("mla_attention", "keys"), ("sparse_mla_attention", "k")])
def test_batch_invariant_attention_has_one_unsplit_kernel_for_any_batch_and_budget(call, length, heads, packed):
    seen = set()
    for rows, budget in [(1, None), (9, 3), (300, None), (5000, 40)]:
        with kvsieve.sm_budget(budget):
            sizes = {"rows": rows, "heads": heads, length: 2048, "packed": packed}
            (launch,) = kvsieve.route(call, card=H100, batch_invariant=True, **sizes)
        seen.add((launch.kernel, launch.choices["tile_queries"]))
    assert len(seen) == 1


@pytest.mark.parametrize("rows", [2, 7, 100, 900])
def test_the_wide_table_of_check_picks_reaches_the_grouped_kernel(rows):
    for card in CARDS:
        keys = GROUPED_KEYS // rows
        assert kernels("index_topk", card, rows=rows, requests=1, keys=keys, max_seq_len=keys, k=1)[0] == "grouped"


@pytest.mark.parametrize("packed", [False, True])
def test_an_h20_spends_no_arithmetic_on_unions(packed):
    sizes = {"rows": 4096, "heads": 16, "k": 2048, "packed": packed}
    assert "union" in kernels("sparse_mla_attention", Card(90, 80), **sizes)
    assert not {"sample", "union"} & set(kernels("sparse_mla_attention", H20, **sizes))


def random_call(rng):
    rows, keys = (int(2 ** rng.uniform(0, most)) for most in (13, 21))
    heads, k, requests = rng.randint(1, 128), rng.randint(1, 8192), rng.choice([1, rows // 4 + 1, rows])
    return rng.choice(
        [
            ("index_topk", {"rows": rows, "keys": keys, "k": k, "prefix_groups": rng.random() < 0.5}),
            ("index_topk", {"rows": rows, "keys": keys, "k": k, "requests": requests}),
            ("index_scores", {"rows": rows, "keys": keys, "requests": requests}),
            ("topk", {"rows": rows, "width": 8193 + keys, "k": k}),
            ("mla_attention", {"rows": rows, "heads": heads, "keys": keys, "requests": requests}),
            ("sparse_mla_attention", {"rows": rows, "heads": heads, "k": k}),
        ]
    )


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.compute_capability}_{card.num_sms}")
def test_any_budget_bounds_the_blocks_and_leaves_out_no_row(card):
    rng = random.Random(card.num_sms)
    for _ in range(400):
        call, sizes = random_call(rng)
        budget = rng.choice([1, 2, rng.randrange(1, card.num_sms)])
        with kvsieve.sm_budget(budget):
            launches = kvsieve.route(call, card=card, **sizes)
        assert all(1 <= launch.choices["blocks"] <= budget for launch in launches), (call, sizes, budget)
        names = {launch.kernel for launch in launches if "rows" in launch.choices}
        # For a large k, the kernels that share prefixes also stand by in place of decode's.
        ways = 1 + ("decode_kernel" not in names and any(launch.choices.get("prefixes") for launch in launches))
        for name in names:
            assert sum(launch.choices["rows"] for launch in launches if launch.kernel == name) == ways * sizes["rows"]
        if call == "sparse_mla_attention":
            assert sum(launch.choices.get("slab_rows", 0) for launch in launches) == sizes["rows"]
        with kvsieve.sm_budget(card.num_sms + rng.randrange(2)):
            whole = kvsieve.route(call, card=card, **sizes)
        assert whole == kvsieve.route(call, card=card, **sizes)


def blocks():
    return first_choices("index_topk", rows=64, **LONG)["blocks"]


def test_a_budget_nests_ends_with_its_block_and_belongs_to_its_thread():
    with kvsieve.sm_budget(40):
        with kvsieve.sm_budget(None):
            assert blocks() == H100.num_sms
        with pytest.raises(KeyError), kvsieve.sm_budget(7):
            raise KeyError(blocks())
        seen = []
        thread = threading.Thread(target=lambda: seen.append(blocks()))
        thread.start()
        thread.join()
        assert (blocks(), seen) == (40, [H100.num_sms])
    assert blocks() == H100.num_sms


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (2**31, ValueError), (0.5, TypeError)])
def test_a_bad_budget_is_refused(count, error):
    with pytest.raises(error, match="sm_budget: count"), kvsieve.sm_budget(count):
        pass
    assert blocks() == H100.num_sms


@pytest.mark.parametrize(
    ("call", "sizes", "error", "message"),
    [
        ("top_k", {}, ValueError, "call is 'top_k'"),
        ("topk", {"rows": 1, "k": 1}, TypeError, "width is missing"),
        ("topk", {"rows": 1, "width": 1, "k": 1, "heads": 1}, TypeError, "got heads"),
        ("topk", {"rows": 0, "width": 1, "k": 1}, ValueError, "rows is 0"),
        ("topk", {"rows": 1.0, "width": 1, "k": 1}, TypeError, "rows has type float"),
        ("index_topk", {"rows": 1, **LONG, "heads": 129}, ValueError, "heads is 129"),
        ("index_topk", {"rows": 1, **LONG, "fp4": True, "fnuz": True}, ValueError, "got fp4 and fnuz"),
        ("topk", {"card": Card(num_sms=0)}, ValueError, "num_sms is 0"),
        ("topk", {"card": Card(compute_capability=75)}, ValueError, "compute capability 7.5"),
        ("topk", {"card": "cpu"}, ValueError, "expected a GPU"),
    ],
)
def test_a_bad_question_is_refused(call, sizes, error, message):
    with pytest.raises(error, match=f"route: .*{message}"):
        kernels(call, **sizes)


@pytest.mark.gpu
def test_a_device_answers_with_its_own_facts(backend):
    sms = torch.cuda.get_device_properties(backend.device).multi_processor_count
    launch = kvsieve.route("mla_attention", card=backend.device, rows=4096, heads=64, keys=64)[0]
    assert launch.kernel == ("wide_kernel" if backend.name == "hopper" else "attention_kernel")
    assert launch.choices["blocks"] == sms
    assert first_choices("index_topk", backend.device, rows=1, **LONG)["hopper"] == (backend.name == "hopper")
    if backend.name == "hopper":
        assert kernels("sparse_mla_attention", backend.device, rows=1, heads=16, k=2048) == ["clustered"]


BUDGETS = pytest.mark.parametrize("budget", [1, 3, 50])


@pytest.mark.gpu
@BUDGETS
@pytest.mark.parametrize("k", [512, 8192])
def test_a_budget_changes_no_score_and_no_pick(backend, budget, k):
    decode = make_batch(backend.device, [40_000, 0, 100, 9000, 23_456], heads=8)
    prefill = make_prefill(backend.device, causal(200, 12_000), causal(3, 40_000), heads=8)
    shared = make_shared_batch(backend.device, family(15, 100_000, [*range(0, 1500, 100)]), heads=8)
    cases = [(decode, {}), (prefill, {}), (prefill.flat(), {}), (shared, {"prefix_groups": find_groups(shared)})]
    for batch, keywords in cases:
        scores, expected = run_scores(batch), expected_picks(batch, k)
        with kvsieve.sm_budget(budget):
            assert_same_bits(run_scores(batch), scores, batch)
            check_picks(backend, batch, k, expected=expected, **keywords)


@pytest.mark.gpu
@BUDGETS
@pytest.mark.parametrize("width", [20_000, 300_000])
def test_topk_is_exact_under_a_budget(backend, budget, width):
    with kvsieve.sm_budget(budget):
        check_topk(backend, mixed_rows(backend.device, 3, width), 2048, batches=[1, None, 80])


@pytest.mark.gpu
@BUDGETS
@pytest.mark.parametrize("heads", [6, 72])
def test_attention_is_right_under_a_budget_and_invariant_if_asked(backend, budget, heads):
    dense = attention_inputs.make_batch(backend.device, [(1, 3000), (1, 70), (2, 900)], heads=heads)
    for batch in (dense, *(make_sparse_batch(backend.device, rows, 700, heads=heads) for rows in (2, 20))):
        invariant = attention_checks.run(batch, batch_invariant=True)
        with kvsieve.sm_budget(budget):
            attention_checks.check(batch, workspace=backend.workspace)
            attention_checks.assert_identical(attention_checks.run(batch, batch_invariant=True), invariant)
