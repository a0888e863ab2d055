"""index_topk with prefix_groups gives the same bits as without, whatever they hold."""

import random

import pytest
import torch

import kvsieve
from kvsieve._core.library import LIBRARY
from support.attention_checks import check_refusals
from support.checks import assert_same_picks, check_picks, expected_picks, poisoned_picks, run_topk
from support.inputs import FORMATS, MAX_K, PAGE_SIZES, UE8M0_NAN, group_scales, make_batch, seeds
from support.patterns import pattern_scores
from support.prefix_inputs import K, family, find_groups, make_shared_batch, random_forest, strangers

# Enough is shared for a GPU of up to 144 SMs to use the groups.
FAMILIES = [
    *family(15, 100_000, [0, 1, 63, 64, 4000, 9000, 100, 30_000, 2, 0, 0, 777, 5000, 64, 129]),
    *family(5, 40 * K, [0, 0, 1, 20_000, 300]),
    *strangers(0, 100, 2048, 2049, 33_333),
]


def shared_its_reads(workspace, k):
    """The flag that the last launch left. Without it these tests could pass and never share a read."""
    end = LIBRARY.workspace_bytes(workspace.get_device(), k, False)
    return bool(workspace[end - 16 : end].view(torch.int32)[0])


def check_with_groups(backend, batch, k, groups=None, shares=True, expected=None):
    __tracebackhide__ = True
    groups = find_groups(batch) if groups is None else groups
    wide = batch.widened(256 * K) if backend.is_gpu else batch  # or the host may rule the groups out
    check_picks(backend, wide, k, expected=expected or run_topk(batch, k), prefix_groups=groups)
    if backend.is_gpu and shares is not None:
        assert shared_its_reads(backend.workspace, k) == shares


@pytest.mark.sanitizer
def test_picks_are_the_best_of_the_scores(backend):
    batch = make_shared_batch(backend.device, FAMILIES, heads=8)
    check_with_groups(backend, batch, 2048, expected=expected_picks(batch, 2048))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize(("heads", "page_size"), [(64, 64), (32, 1), (24, 16), (128, 256), (100, 32), (64, 128)])
def test_each_head_count_and_page_size(backend, heads, page_size, format):
    batch = make_shared_batch(backend.device, FAMILIES, heads=heads, page_size=page_size, format=format)
    check_with_groups(backend, batch, 2048)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize("heads", [24, 64, 100])
def test_each_kernel_briefly(backend, heads, format):
    batch = make_shared_batch(backend.device, family(64, 20 * K, 100), heads=heads, format=format)
    got = run_topk(batch, 101, workspace=backend.workspace, prefix_groups=find_groups(batch))
    assert shared_its_reads(backend.workspace, 101)
    assert_same_picks(got, run_topk(batch, 101), batch, "index_topk with groups")


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS[2:])
def test_amd_caches(backend, format):
    check_with_groups(backend, make_shared_batch(backend.device, FAMILIES, format=format), 512)


@pytest.mark.gpu
def test_fp4_scales_that_lie_far_apart(backend):
    batch = make_shared_batch(backend.device, FAMILIES, heads=24, format="fp4")
    group_scales(batch.key_scales)[::16, 5, 1], group_scales(batch.key_scales)[:, 9, 3] = 60, UE8M0_NAN
    check_with_groups(backend, batch, 101)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 101, 5000, MAX_K])
def test_any_k_with_rows_that_are_shorter(backend, k):
    requests = FAMILIES + family(8, 4 * K, [0, 1, 900, 904, 905, 4 * K, 4 * K + 1, 9000])
    check_with_groups(backend, make_shared_batch(backend.device, requests), k)


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", ["rising", "falling", "all_equal", "some_not_finite", "few_pickable"])
def test_hard_scores(backend, pattern):
    lengths = [60_000 - 997 * row for row in range(14)]
    batch = make_batch(backend.device, lengths, scores=[pattern_scores(pattern, backend.device, 60_000, 2048)] * 14)
    batch.block_table[:, :700] = batch.block_table[0, :700].clone()
    check_with_groups(backend, batch, 2048, expected=expected_picks(batch, 2048))


STREAMED = {
    "too_many_scores": family(70, 900 * K, [37 * 37 * row for row in range(70)]),
    "a_few_long_rows": family(8, 600_000, [0, 1, 70_000, 200_000, 5, 64, 0, 9000]) + strangers(*[0, 100, 3000] * 100),
    "whole_groups": family(6, 2_000_000, 100) + (family(7, 6 * K, [0, 1, 200] * 3) + family(2, 5 * K, [70, 0])) * 40,
}


@pytest.mark.gpu
@pytest.mark.parametrize("k", [2048, 5001])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.sanitizer) if "few" in name else name for name in STREAMED]
)
def test_batches_that_select_as_they_score(backend, name, k):
    batch = make_shared_batch(backend.device, STREAMED[name], heads=24)
    check_with_groups(backend, batch, k)
    groups = find_groups(batch)
    batch.block_table[:, 5000::1001] = torch.arange(len(batch.q), device=backend.device)[:, None]
    check_with_groups(backend, batch, k, groups)


@pytest.mark.gpu
def test_each_window_decides_for_itself(backend):
    requests = family(512, 8 * K, 300) + strangers(*[3000] * 512) + family(100, 9 * K, 0)
    check_with_groups(backend, make_shared_batch(backend.device, requests, shuffled=False, heads=8), 512)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("requests", [strangers(*[40_000] * 9), family(2, 20 * K, 0) + strangers(*[50_000] * 9)])
@pytest.mark.parametrize("k", [2048, 5000])
def test_a_batch_that_shares_too_little_runs_as_without_groups(backend, requests, k):
    batch = make_shared_batch(backend.device, requests, heads=8)
    backend.workspace[LIBRARY.workspace_bytes(0, k, False) - 16] = 1
    check_with_groups(backend, batch, k, shares=False)


@pytest.mark.gpu
def test_a_batch_too_small_to_gain_launches_as_without_groups(backend):
    batch = make_shared_batch(backend.device, family(16, 30 * K, 100), heads=8)
    backend.workspace[LIBRARY.workspace_bytes(0, 2048, False) - 16] = 7
    check_picks(backend, batch, 2048, prefix_groups=find_groups(batch))
    assert backend.workspace[LIBRARY.workspace_bytes(0, 2048, False) - 16] == 7


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(0, 24))
def test_random_forests(backend, seed):
    rng = random.Random(seed)
    shape = {"heads": rng.choice([8, 32, 64, 128]), "page_size": rng.choice(PAGE_SIZES[1:])}
    requests = random_forest(seed, 700, rng.choice([20_000, 100_000, 300_000]))
    batch = make_shared_batch(backend.device, requests, seed=seed, format=rng.choice(FORMATS[:2]), **shape)
    check_with_groups(backend, batch, rng.choice([64, 512, 2048, 3001]), shares=None)


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_groups_of_another_table_and_other_lengths(backend):
    batch = make_shared_batch(backend.device, FAMILIES, heads=8)
    groups = find_groups(batch)
    check_with_groups(backend, batch.replace(seq_lens=batch.seq_lens - 3000), 512, groups)
    batch.block_table[::3, 77], batch.block_table[:, 300], batch.block_table[4, 400] = 5, -1, 1 << 20
    check_with_groups(backend, batch, 512, groups)
    lines = batch.ints([*range(20), -1, 99, 3, 3, 3]).flip(0)
    check_with_groups(backend, batch.replace(table_rows=lines, block_table=batch.block_table.long()), 512, groups)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("order", "shares"),
    [(range(12), True), ([0, *range(11)], False), ([-1, *range(1, 12)], False), ([2**31 - 1] * 12, False)],
)
def test_groups_that_claim_anything(backend, order, shares):
    batch = make_shared_batch(backend.device, strangers(*[50_000] * 12), heads=8)
    claims = [2**31 - 1] * 11 + [-(2**31)]
    check_with_groups(backend, batch, 512, batch.ints([list(order), claims]).T, shares)


def test_rows_with_a_q_indptr_take_groups_and_do_without_them(backend):
    batch = make_batch(backend.device, [3000, 3001, 50], rows_per_request=[2, 1], heads=8)
    groups = kvsieve.find_prefix_groups(batch.seq_lens[1:], batch.block_table)
    check_picks(backend, batch, 64, prefix_groups=groups)


def test_bad_groups_are_refused_and_nothing_is_written(backend):
    batch = make_batch(backend.device, [300, 5, 70], heads=8)
    groups = find_groups(batch)
    cases = [
        ({"prefix_groups": groups[:2]}, ValueError, "prefix_groups has shape [2, 2], expected [3, 2]"),
        ({"prefix_groups": groups.long()}, TypeError, "prefix_groups has dtype int64"),
    ]
    check_refusals(kvsieve.index_topk, batch.arguments() | poisoned_picks(batch, 64).as_outputs() | {"k": 64}, cases)


@pytest.mark.gpu
def test_a_graph_follows_what_is_shared(backend, workspace):
    def build(requests, seed):
        return make_shared_batch(backend.device, requests, table_width=2048, seed=seed)

    batch = build(strangers(*[10] * len(FAMILIES)), 0)
    picks, graph = poisoned_picks(batch, 2048), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        groups = find_groups(batch)
        batch.call(kvsieve.index_topk, 2048, **picks.as_outputs(), prefix_groups=groups, workspace=workspace)
    for step, requests in enumerate(
        [FAMILIES, strangers(*[9000] * len(FAMILIES)), family(len(FAMILIES), 99_000, 9)] * 2
    ):
        for name, tensor in build(requests, step).tensors().items():
            getattr(batch, name).copy_(tensor)
        picks.poison()
        graph.replay()
        assert_same_picks(picks, run_topk(batch, 2048), batch, f"replay {step}")


@pytest.mark.gpu
def test_calls_that_decide_differently_follow_each_other_closely(backend, workspace):
    """The kernels of neighbouring calls overlap, and none may act on the decision of another call."""
    kinds = [FAMILIES, strangers(*[30_000] * len(FAMILIES))]
    batches = [make_shared_batch(backend.device, requests, table_width=2048) for requests in kinds]
    groups = [find_groups(batch) for batch in batches]
    order = random.Random(0).choices(range(2), k=40)
    outputs, graph = [poisoned_picks(batches[kind], 2048) for kind in order], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for kind, picks in zip(order, outputs, strict=True):
            options = {"prefix_groups": groups[kind], "workspace": workspace}
            batches[kind].call(kvsieve.index_topk, 2048, **picks.as_outputs(), **options)
    graph.replay()
    expected = [run_topk(batch, 2048) for batch in batches]
    for index, (kind, picks) in enumerate(zip(order, outputs, strict=True)):
        assert_same_picks(picks, expected[kind], batches[kind], f"call {index}")
