"""Contract point 8 for the calls that select from given scores."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import POISON, assert_same, assert_same_picks, expected_picks, poisoned, run_topk
from support.given_scores import EVERY_PATH, check_topk, ints, minimax_paging, mixed_rows, random_ints, random_table
from support.inputs import MAX_K, make_batch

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


@pytest.mark.slow
def test_a_workspace_is_shared_with_index_topk(backend):
    device = backend.device
    batch = make_batch(device, [100_000 if backend.is_gpu else 5000, 10, 3000], heads=8)
    expected = expected_picks(batch, 2048)
    for step, (rows, k) in enumerate([(1, 2048), (66 if backend.is_gpu else 4, MAX_K), (3, 1), (2, 512)]):
        assert_same_picks(run_topk(batch, 2048, workspace=backend.workspace), expected, batch)
        table = random_table(device, rows, SPLIT_WIDTH, 64) - step % 2 * 100_000
        scores = mixed_rows(device, rows, SPLIT_WIDTH, seed=step)
        check_topk(backend, scores, k, block_table=table, page_size=64, fill=step > 1)
    assert_same_picks(run_topk(batch, 2048, workspace=backend.workspace), expected, batch)


@pytest.mark.gpu
def test_scratch_memory_may_hold_anything_and_is_bounded(backend):
    scores = mixed_rows(backend.device, 3, SPLIT_WIDTH)
    expected = reference.topk(scores, MAX_K)
    for rows in (1, 3, 66):
        size = kvsieve._core.library.LIBRARY.topk_workspace_bytes(0, rows, 1 << 24, MAX_K)
        assert size <= min(64 << 20, len(backend.workspace))
    size = kvsieve._core.library.LIBRARY.topk_workspace_bytes(0, 3, SPLIT_WIDTH, MAX_K)
    out = torch.empty_like(expected)
    for byte in (0xFF, 0x01):
        # Freed at once, so the allocator hands it to the call.
        torch.full((size,), byte, dtype=torch.uint8, device=backend.device)
        assert_same(kvsieve.topk(scores, MAX_K, out=out.fill_(POISON)), expected, f"scratch of {byte:#x}")


@pytest.mark.gpu
def test_only_split_rows_need_a_workspace(backend):
    none = torch.empty(0, dtype=torch.uint8, device=backend.device)
    scores = mixed_rows(backend.device, 2, SPLIT_WIDTH)
    narrow = scores[:, :50_000]
    assert_same(kvsieve.topk(narrow, K, workspace=none), reference.topk(narrow, K), "topk")
    with pytest.raises(ValueError, match="topk: workspace has 0 bytes, expected at least"):
        kvsieve.topk(scores, K, workspace=none)


@pytest.mark.gpu
@EVERY_PATH
def test_a_call_waits_for_the_kernels_that_write_its_inputs(backend, workspace, rows, width):
    device = backend.device
    inputs = [(mixed_rows(device, rows, width, seed=i), random_ints(device, 0, width, rows, seed=i)) for i in range(2)]
    scores, lengths = (torch.empty_like(tensor) for tensor in inputs[0])
    outs = poisoned(device, 20, rows, K, dtype=torch.int32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step, out in enumerate(outs):
            writes = list(zip(inputs[step % 2], (scores, lengths), strict=True))
            for source, target in writes if step % 4 < 2 else reversed(writes):
                torch.mul(source, 1, out=target)
            kvsieve.topk(scores, K, lengths, out=out, workspace=workspace)
    graph.replay()
    expected = torch.cat([reference.topk(scores, K, lengths) for scores, lengths in inputs])
    assert_same(outs.flatten(0, 1), expected.repeat(10, 1), "20 calls in turn")


@pytest.mark.gpu
def test_several_streams_at_once(backend):
    inputs = [mixed_rows(backend.device, rows, SPLIT_WIDTH, seed=rows) for rows in (1, 8, 60, 140)]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        for stream, scores in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(kvsieve.topk(scores, 2048))
    torch.cuda.synchronize()
    assert_same(torch.cat(results), torch.cat([reference.topk(scores, 2048) for scores in inputs] * 10), "topk")


@pytest.mark.slow
def test_several_threads_at_once(backend):
    scores = mixed_rows(backend.device, 2, SPLIT_WIDTH)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: kvsieve.topk(scores, K), range(16)))
    assert_same(torch.cat(results), reference.topk(scores, K).repeat(16, 1), "topk")


def select_every_way(module, scores, score, lengths, table, paging, positions, workspace):
    plain = module.topk(scores, K, max_seq_len=scores.shape[1])
    slots = module.topk(
        scores, K, lengths, block_table=table, page_size=3, out_positions=positions, workspace=workspace
    )
    blocks = module.minimax_decode_topk(score, lengths, 4, 16)
    return plain, slots, positions, blocks, *module.minimax_decode_topk_page_table(score, lengths, *paging, 4, 16, 2)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_size(backend, compiler):
    if compiler == "inductor" and backend.is_gpu:
        pytest.skip("what inductor does with an op does not depend on the device, and it is slow to start")
    device = backend.device
    torch.compiler.reset()
    compiled = torch.compile(select_every_way, backend=compiler, fullgraph=True, dynamic=True)
    for stance, rows, width in [("default", 6, 500), ("fail_on_recompile", 7, SPLIT_WIDTH)]:
        scores, lengths = mixed_rows(device, rows, width), random_ints(device, 0, width, rows)
        table, paging = random_table(device, rows, width, 3), minimax_paging(device, rows, width + 1)
        inputs = (scores, torch.stack([scores, -scores]), lengths, table, paging)
        positions = poisoned(device, rows, K, dtype=torch.int32)
        expected = select_every_way(reference, *inputs, positions.clone(), None)
        with torch.compiler.set_stance(stance):
            results = compiled(kvsieve, *inputs, positions, backend.workspace)
        for i, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_same(got.view(len(got), -1), wanted.view(len(wanted), -1), f"result {i}")


def test_the_ops_declare_what_they_write():
    scores, lengths = mixed_rows("cpu", 3, 50), ints("cpu", [50, 2, 30])
    out, positions, counts = (torch.zeros(shape, dtype=torch.int32) for shape in [(3, 4), (3, 4), 3])
    paging, ops = minimax_paging("cpu", 3, 50), torch.ops.kvsieve
    for op, arguments in [
        (ops.topk, (scores.nan_to_num(), lengths, None, None, 1, None, None, None, False, 4, out, positions, None)),
        (ops.minimax_decode_topk, (scores.nan_to_num()[None], lengths, 1, 4, out[None])),
        (ops.minimax_decode_topk_page_table, (scores.nan_to_num()[None], lengths, 1, *paging, 1, 4, out, counts)),
    ]:
        torch.library.opcheck(op.default, arguments, test_utils=("test_schema", "test_faketensor"))
