"""Each way of selecting follows its inputs in a graph, and only split rows need scratch memory."""

import pytest
import torch

import kvsieve
from kvsieve import reference
from kvsieve._core.library import LIBRARY
from support.checks import POISON, assert_same
from support.given_scores import EVERY_PATH, ints, minimax_paging, mixed_rows, random_ints, random_table
from support.inputs import MAX_K

K = 64
SPLIT_WIDTH = 300_000


@pytest.mark.gpu
@EVERY_PATH
def test_a_graph_follows_lengths_starts_tables_and_scores(backend, workspace, rows, width):
    device = backend.device
    scores, table = mixed_rows(device, rows, width), random_table(device, rows, width, 16)
    lengths, starts = ints(device, [1] * rows), ints(device, [0] * rows)
    keywords = {"starts": starts, "block_table": table, "page_size": 16, "max_seq_len": 1}
    minimax = (scores[None], lengths, *minimax_paging(device, rows, width), 1, K, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = kvsieve.topk(scores, K, lengths, **keywords, workspace=workspace)
        pages, counts = kvsieve.minimax_decode_topk_page_table(*minimax)

    for step, (low, high) in enumerate([(width, width), (0, K), (0, width), (0, 0), (width - 9, width)]):
        scores.copy_(mixed_rows(device, rows, width, seed=step))
        table.copy_(random_table(device, rows, width, 16, seed=step) - step % 2 * 100_000)
        lengths.copy_(random_ints(device, low, high + 1, rows, seed=step))
        starts.copy_(random_ints(device, 0, 5, rows, seed=step))
        for output in (slots, pages, counts):
            output.fill_(POISON)
        graph.replay()
        assert_same(slots, reference.topk(scores, K, lengths, **keywords), f"replay {step}")
        expected_pages, expected_counts = reference.minimax_decode_topk_page_table(*minimax)
        assert_same(pages, expected_pages, f"replay {step}: page table")
        assert_same(counts[None], expected_counts[None], f"replay {step}: key counts")


@pytest.mark.gpu
def test_rows_stay_whole_without_a_workspace_and_a_small_one_is_refused(backend):
    none = torch.empty(0, dtype=torch.uint8, device=backend.device)
    scores = mixed_rows(backend.device, 2, SPLIT_WIDTH)
    for rows in (scores[:, :50_000], scores):
        assert_same(kvsieve.topk(rows, K, workspace=none), reference.topk(rows, K), "topk")
    with pytest.raises(ValueError, match="topk: workspace has 16 bytes, expected at least"):
        kvsieve.topk(scores, K, workspace=none.new_zeros(16))
    for rows in (1, 3, 66):
        assert LIBRARY.topk_workspace_bytes(0, rows, 1 << 24, MAX_K) <= min(64 << 20, len(backend.workspace))
