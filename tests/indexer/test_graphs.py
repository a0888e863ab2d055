"""A graph of the indexer stays right when its replays take other routes than its capture."""

import random

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import assert_same, assert_same_picks, expected_picks, poisoned_picks, run_scores
from support.inputs import HEAD_DIM, causal, make_batch, seeded

pytestmark = pytest.mark.gpu

K = 2048
SHORT = [0, 1, 100, K, 7, 0]
LONG = [100_000, K + 1, 30_000, 5000, 64_000, 9000]
MIXED = [3, 100_000, 0, 2000, 2500, 40_000]


def wide_batch(backend, lengths, seed=0, **keywords):
    """Every table entry is valid, so the lengths can change."""
    return make_batch(backend.device, lengths, table_width=2048, shared_pages=4096, seed=seed, **keywords)


class Captured:
    """One index_topk in a graph, with its inputs and outputs."""

    def __init__(self, batch, k=K, scores=False, **keywords):
        self.batch, self.k, self.picks = batch, k, poisoned_picks(batch, k, scores=scores)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            batch.call(kvsieve.index_topk, k, **self.picks.as_outputs(), **keywords)

    def load(self, other):
        for name, tensor in other.tensors().items():
            getattr(self.batch, name).copy_(tensor)

    def check(self, what):
        __tracebackhide__ = True
        self.picks.poison()
        self.graph.replay()
        assert_same_picks(self.picks, expected_picks(self.batch, self.k), self.batch, what)


@pytest.mark.parametrize("hinted", [False, True], ids=["no_hint", "hint_of_the_capture"])
@pytest.mark.parametrize("captured_with", [SHORT, LONG], ids=["captured_short", "captured_long"])
def test_a_graph_follows_lengths_tables_and_keys(backend, workspace, captured_with, hinted):
    hint = max(captured_with) if hinted else None
    captured = Captured(wide_batch(backend, captured_with), workspace=workspace, max_seq_len=hint)
    for step, lengths in enumerate([captured_with, LONG, SHORT, MIXED, [0] * 6, LONG]):
        captured.load(wide_batch(backend, lengths, seed=step))
        captured.check(f"replay {step}")


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_a_graph_follows_any_mix_of_decode_and_prefill_rows(backend, workspace, format):
    batch = wide_batch(backend, [10] * 100, rows_per_request=[20] * 5, format=format)
    captured = Captured(batch, scores=True, workspace=workspace, max_seq_len=10)
    scores, scores_graph = run_scores(batch, 100_000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(scores_graph):
        batch.call(kvsieve.index_scores, max_seq_len=100_000, out=scores)
    for step, counts in enumerate([[20] * 5, [1] * 5, [0, 0, 100, 0, 0], [1, 4, 80, 2, 1], [0] * 5, [13, 7, 6, 5, 69]]):
        lasts = random.Random(step).sample([100, K + 3, 9000, 30_000, 100_000], 5)
        lengths = [length for count, last in zip(counts, lasts, strict=True) for length in causal(count, last)]
        lengths += [5000] * (100 - len(lengths))
        captured.load(wide_batch(backend, lengths, seed=step, rows_per_request=counts, format=format))
        captured.check(f"requests of {counts} rows")
        scores_graph.replay()
        assert_same(scores, run_scores(batch.in_form("decode"), 100_000), f"scores of {counts} rows", batch)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_a_graph_gathers_keys_and_follows_starts_and_ends(backend, workspace, format):
    paged = wide_batch(backend, [1] * 40, rows_per_request=[20, 20], format=format)
    key_indptr = paged.ints([0, 1, 2])
    keys, scales = kvsieve.gather_keys(paged.cache, paged.block_table, key_indptr, 60_000)
    flat = paged.flat().replace(keys=keys, scales=scales)
    picks, graph = poisoned_picks(flat, K), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kvsieve.gather_keys(paged.cache, paged.block_table, key_indptr, out=(keys, scales))
        flat.call(kvsieve.index_topk, K, **picks.as_outputs(), workspace=workspace)

    for rows, first, second in [(20, 100, 3000), (1, 50_001, 9999), (33, 7, 59_000), (40, 30_000, 0)]:
        lengths = paged.ints([*causal(rows, first), *causal(40 - rows, second)])
        key_indptr.copy_(paged.ints([0, first, first + second]))
        flat.starts.copy_(paged.ints([0] * rows + [first] * (40 - rows)))
        flat.ends.copy_(flat.starts + lengths)
        picks.poison()
        graph.replay()
        expected = expected_picks(paged.replace(seq_lens=lengths, q_indptr=paged.ints([0, rows, 40])), K)
        assert_same_picks(picks, expected._replace(slots=expected.positions), flat, f"{first} and {second} keys")


def test_a_whole_decode_step_in_one_graph(backend, workspace):
    """Lengths grow and keys are stored right before the call, and its result is read right after it."""
    batch = make_batch(backend.device, [40_000, 2112, 128, 6464]).with_lengths([39_990, K - 3, 60, 6397])
    keys = torch.zeros(4, HEAD_DIM, device=backend.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pages = batch.block_table.gather(1, batch.seq_lens[:, None].long() // 64)[:, 0]
        new_slots = pages * 64 + batch.seq_lens % 64
        batch.seq_lens.add_(1)
        kvsieve.store_keys(batch.cache, keys, new_slots)
        slots = batch.call(kvsieve.index_topk, K, workspace=workspace).clone()
        scores = batch.call(kvsieve.index_scores).clone()

    expected_cache = batch.cache.clone()
    for step in range(6):
        keys.normal_(0, 30, generator=seeded(backend.device, step))  # large, so that new keys change the picks
        graph.replay()
        assert_same(slots, expected_picks(batch, K).slots, f"slots of step {step}", batch)
        assert_same(scores, run_scores(batch), f"scores of step {step}", batch)
        reference.store_keys(expected_cache, keys, new_slots)
    assert torch.equal(batch.cache, expected_cache)
