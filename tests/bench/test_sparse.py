"""Sparse attention and the whole step in `kvsieve bench` and `kvsieve demo`."""

import json
import math
import sys
from importlib import resources
from types import SimpleNamespace

import pytest
import torch

import kvsieve
from bench.inputs import CPU, L2_BYTES, assume_h100_l2, batch_of, install_chain, measured, result_of
from kvsieve import reference
from kvsieve.bench import demo
from kvsieve.bench.attention import peers as attention_peers
from kvsieve.bench.harness import floor, measure, planning
from kvsieve.bench.harness.case import KEY_BYTES, Case
from kvsieve.bench.harness.shapes import causal, drafted, uniform, with_rows_alike
from kvsieve.bench.indexer import inputs
from kvsieve.bench.indexer.check import WrongResultError
from kvsieve.bench.sparse import few_heads, tokens
from kvsieve.bench.sparse import inputs as sparse
from kvsieve.bench.sparse.check import SparseChecker, StepChecker
from kvsieve.bench.sparse.suites import picking, stepping
from kvsieve.bench.suites import SUITES

GPU = torch.device("cuda")
RAGGED = Case("ragged", (700, 1, 70, 1001), k=128)
DECODE = picking(RAGGED)
V4 = picking(RAGGED, 32, "v4", window=128)
V41 = picking(RAGGED, 8, "v41", window=128)
PREFILL = picking(causal(12, 300, k=128), 128)
STEP = stepping(RAGGED)
CASES = [DECODE, picking(RAGGED, cache="bf16"), V4, V41, PREFILL, picking(causal(12, 130, k=128), cache="bf16"), STEP]


@pytest.fixture(autouse=True)
def two_layers_and_short_timings(monkeypatch):
    on_a_gpu = inputs.num_layers
    monkeypatch.setattr(inputs, "num_layers", lambda case, device: 2 if device == CPU else on_a_gpu(case, device))
    monkeypatch.setattr(measure, "_CPU_SECONDS", 0)


def test_every_contender_passes_its_check_and_reports_its_error(bench_everyone, tmp_path):
    pytest.importorskip("matplotlib")
    for case, row in zip(CASES, bench_everyone("sparse_cpu", CASES, "--plot", tmp_path / "run.png").rows, strict=True):
        assert ("floor" in row.values) != case.has_prefill
        assert ("torch-sparse" in row.values) != (case in (V4, V41, STEP))
        assert 1e-4 < row.deviations[f"kvsieve-{case.job}"] < 5e-3


@pytest.mark.parametrize("case", [DECODE, PREFILL, with_rows_alike(PREFILL)], ids=lambda case: case.name)
def test_each_row_picks_its_own_ascending_positions_among_the_keys_that_it_sees(monkeypatch, case):
    def recorded(*arguments):
        tables.append(inputs.shuffled_table(*arguments))
        return tables[-1]

    tables = []
    monkeypatch.setattr(sparse, "shuffled_table", recorded)
    monkeypatch.setattr(sparse, "_DRAWS_AT_ONCE", 2500)
    slots = batch_of(case).slots.tolist()
    assert len(set(map(tuple, slots))) == len(slots)
    for row, length, request in zip(slots, case.seq_lens, case.request_of_row, strict=True):
        pages, count = tables[0][request].tolist(), min(length, case.k)
        positions = [pages.index(slot // 64) * 64 + slot % 64 for slot in row[:count]]
        assert positions == sorted(set(positions)) and positions[-1] < length and set(row[count:]) <= {-1}
        assert length < 2 * case.k or (positions[-1] > 0.9 * length and row != sorted(row))


def union_in_k(batch, rows, first=0):
    """The mean number of tokens that so many neighbouring rows pick between them."""
    groups = [group for group in batch.slots[first:].split(rows) if len(group) == rows]
    return sum(len(group.unique()) for group in groups) / len(groups) / batch.case.k


def picks_only(case):
    return sparse.SparseBatch(case, torch.empty(0), 1)


def test_neighbouring_rows_that_are_alike_overlap_as_a_models_do_wherever_a_group_starts(monkeypatch):
    monkeypatch.setattr(sparse, "_DRAWS_AT_ONCE", 8 * 30720)
    prompt = picking(causal(40, 30720))  # as long as the mean row of the prefill suite
    alike, independent = picks_only(with_rows_alike(prompt)), picks_only(prompt)
    for first in (0, 3):
        assert union_in_k(alike, 4, first) == pytest.approx(1.65, abs=0.02)
        assert union_in_k(alike, 8, first) == pytest.approx(2.1, abs=0.03)
    assert union_in_k(independent, 4) == pytest.approx(15 * (1 - (14 / 15) ** 4), abs=0.02)


def test_speculative_rows_share_tokens_within_their_request_only_and_the_floor_counts_them_once():
    case = next(case for case in SUITES["sparse_speculative"].cases() if case.name == "8x32K-n4-h16-fp8-alike")
    batch = picks_only(case)
    assert union_in_k(batch, 4) == pytest.approx(1.65, abs=0.03)
    assert union_in_k(batch, 32) == pytest.approx(8 * union_in_k(batch, 4))
    assert case.num_read_tokens == pytest.approx(len(batch.slots.unique()), rel=0.02)


def test_decode_rows_share_no_token_in_either_cache():
    batch = batch_of(V4)
    for slots, cache in zip((batch.slots, batch.window_slots), batch.caches(batch.layers[0]), strict=True):
        assert (slots >= 0).sum(dim=1).tolist() == [128, 1, 70, 128]
        assert len(slots[slots >= 0].unique()) == 327 and slots.max() < 64 * len(cache)


def test_a_pool_has_normal_values_on_every_page(monkeypatch):
    monkeypatch.setitem(tokens._DISTINCT_PAGES, "cpu", 3)
    values = tokens.widened(tokens.new_pool(8, CPU, "v32"))
    assert ((values.flatten(1).std(dim=1) - 1).abs() < 0.05).all()
    assert torch.equal(values, values.bfloat16().float()) and not torch.equal(values[0], values[1])


def test_the_recorded_batches_have_as_many_picks_as_their_file_says():
    text = (resources.files("kvsieve.bench") / "workloads" / "dsa_sparse_attention.jsonl").read_text()
    counts = [json.loads(line)["valid_counts"] for line in text.splitlines()]
    assert [[min(length, case.k) for length in case.seq_lens] for case in SUITES["sparse_dsa"].cases()] == 2 * counts


@pytest.mark.parametrize(
    ("case", "num_bytes"),
    [(DECODE, 327 * 656), (V4, 2 * 327 * 584), (STEP, 327 * 656 + 27 * 8448)],
    ids=["fp8", "v4", "step"],
)
def test_the_floor_reads_as_many_bytes_of_the_layer_that_it_is_given(monkeypatch, case, num_bytes):
    reads, batch = [], batch_of(case)
    monkeypatch.setattr(floor, "read_pages", lambda pieces, ids: reads.append((pieces, ids)))
    result_of("floor", batch)
    ((pieces, ids),) = reads
    assert len(ids.unique()) == num_bytes // 8448
    assert pieces.data_ptr() == (batch.attention if case is STEP else batch).layers[-1].data_ptr()


def test_a_gpu_finds_its_tokens_cold_within_a_bounded_pool(monkeypatch):
    assume_h100_l2(monkeypatch)
    for name in (name for name in SUITES if name.startswith("sparse")):
        for case in SUITES[name].cases():
            assert planning._input_bytes(case, GPU) < 6e9
            if case.job == "step":
                picked = sparse.attention_of(case).num_read_tokens * 656
                assert case.num_scored_pages * case.page_bytes + picked < case.num_keys * 656  # the floor's bytes fit
                continue
            count = sparse.num_layers(case, GPU)
            order = measure.launch_order(SimpleNamespace(case=case, layers=tuple(range(count))), slow=False)
            passes_l2 = count * case.num_read_tokens * KEY_BYTES[case.format] > 4 * L2_BYTES
            assert passes_l2 or (len(order) == count and name != "sparse_decode")


def test_the_check_catches_wrong_picks_and_a_missing_window_or_sink(monkeypatch):
    batch = batch_of(V4)
    checker = SparseChecker(batch)
    assert checker.near(result_of("kvsieve-sparse", batch)) < 5e-3
    for name, wrong in [("slots", batch.slots.roll(1, 0)), ("window_slots", batch.slots * 0 - 1), ("sink", None)]:
        with monkeypatch.context() as patch, pytest.raises(WrongResultError, match="differs from the reference"):
            patch.setattr(batch, name, wrong)
            checker.near(result_of("kvsieve-sparse", batch))


@pytest.mark.parametrize("output", [0, 1, 2], ids=["picks", "out", "lse"])
def test_the_check_of_a_step_covers_all_three_results(output):
    batch = batch_of(STEP)
    checker, result = StepChecker(batch), result_of("kvsieve-step", batch)
    judges = (checker.exact_picks, lambda parts: checker.near_picks_padded((*parts[:2], parts[2] * math.log(2))))
    assert judges[0](result) == judges[1](result) < 5e-3
    result[output][3] = result[output][0]
    for judge in judges:
        with pytest.raises(WrongResultError, match="row 3"):
            judge(result)


def require_flash_mla_inputs(q, indices, sink, use_legacy):
    assert use_legacy and q.dtype == torch.bfloat16 and q.shape[-2] in (64, 128) and q.is_contiguous()
    assert indices.dtype == torch.int32 and indices.shape[:2] == (len(q), 1) and indices.shape[2] % 128 == 0
    assert sink is None or (sink.dtype == torch.float32 and sink.shape == (q.shape[-2],))


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None, softmax_scale=None,
    causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None, extra_k_cache=None,
    extra_indices_in_kvcache=None, use_legacy=False,
):  # fmt: skip
    """Takes only what FlashMLA's Hopper kernel does."""
    require_flash_mla_inputs(q, indices, attn_sink, use_legacy)
    assert is_fp8_kvcache and not causal and num_splits is None and head_dim_v == 512 and q.shape[1] == 1
    assert tile_scheduler_metadata == "schedule" and k_cache.shape[2:] == (1, {576: 656, 512: 584}[q.shape[3]])
    extra_slots = None if extra_k_cache is None else extra_indices_in_kvcache[:, 0]
    out, lse = reference.sparse_mla_attention(
        q[:, 0, :, :512], q[:, 0, :, 512:] if q.shape[3] == 576 else None, k_cache, None, indices[:, 0], softmax_scale,
        sink=attn_sink, extra_ckv=extra_k_cache, extra_slots=extra_slots, natural_lse=True,
    )  # fmt: skip
    return out[:, None].bfloat16(), lse[:, :, None].float()


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, use_legacy=False):
    """The same for its prefill kernel, which returns a list."""
    require_flash_mla_inputs(q, indices, None, use_legacy)
    assert kv.dtype == torch.bfloat16 and kv.shape[1:] == (1, 576) and d_v == 512
    parts = (q[..., :512], q[..., 512:], kv[..., :512], kv[..., 512:])
    out, lse = reference.sparse_mla_attention(*parts, indices[:, 0], sm_scale, natural_lse=True)
    return [out.bfloat16(), torch.full_like(lse, math.nan).float(), lse.float()]


@pytest.fixture
def flash_mla(monkeypatch):
    module = SimpleNamespace(
        get_mla_metadata=lambda: ("schedule", None),
        flash_mla_with_kvcache=flash_mla_with_kvcache,
        flash_mla_sparse_fwd=flash_mla_sparse_fwd,
    )
    monkeypatch.setitem(sys.modules, "flash_mla", module)
    install_chain(monkeypatch)
    monkeypatch.setattr(attention_peers, "is_hopper", lambda device: True)
    return module


@pytest.mark.parametrize("case", [case for case in CASES if case is not V41], ids=lambda case: case.name)
def test_flash_mla_gets_inputs_that_it_accepts_and_passes_its_check(flash_mla, case):
    name = "chain-step" if case is STEP else "flashmla-sparse"
    (row,) = measured([name], case)
    assert not row.errors and row.deviations[name] < 5e-3


def attended(q, tokens, slots, sm_scale):
    """Over tokens [slots, 1, 576 | 656], as the reference has it."""
    assert q.dtype == torch.bfloat16 and slots.dtype == torch.int32 and tokens.shape[1] == 1
    keys = (tokens[..., :512], tokens[..., 512:]) if tokens.dtype == torch.bfloat16 else (tokens[:, None], None)
    out, lse = reference.sparse_mla_attention(q[..., :512], q[..., 512:], *keys, slots, sm_scale)
    return out.bfloat16(), lse.float()


def sparse_mla_prefill(q, kv, indices, sm_scale, d_v=512, *, topk_length=None, out=None, union=0):
    """These four take only what SGLang 1.0.1 and FlashInfer 0.7.8 do, without falling back to another kernel."""
    assert kv.dtype == torch.bfloat16 and q.shape[1] <= 32 and union * q.shape[1] in (0, 16, 32)
    assert topk_length.dtype == torch.int32 and torch.equal(topk_length, (indices >= 0).sum(dim=1))
    return out.copy_(attended(q, kv, indices, sm_scale)[0])


def triton_sparse_mla_decode_splitk(q_nope, q_rope, kv, indices, sm_scale, d_v=512, kv_splits=None, workspace=None):
    assert kv.is_contiguous() and indices.shape[:2] == (len(q_nope), 1) and workspace == []
    return attended(torch.cat([q_nope, q_rope], dim=2), kv, indices[:, 0], sm_scale)[0][None]


def sparse_mla_decode_sm90(query, kv_cache, indices, seq_lens, workspace_buffer, *, sm_scale, out, backend="auto"):
    assert all(tensor.is_contiguous() for tensor in (query, kv_cache, indices, seq_lens, out))
    assert backend == "specialized" and query.shape[1:] == (1, 8, 576) and indices.shape[1:] == (1, 2048)
    assert kv_cache.shape[1:] == (64, 656) and kv_cache.dtype == workspace_buffer.dtype == torch.uint8
    assert len(seq_lens) == len(query) <= len(workspace_buffer) <= 64 and seq_lens.dtype == torch.int32
    out[:, 0] = attended(query[:, 0], kv_cache.view(-1, 1, 656), indices[:, 0], sm_scale)[0]


class BatchMLAPagedAttentionWrapper:
    def __init__(self, float_workspace_buffer, backend):
        assert backend in ("fa2", "fa3")

    def plan(self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, *, page_size, causal, sm_scale, **shapes):
        assert {tensor.dtype for tensor in (qo_indptr, kv_indptr, kv_indices, kv_len_arr)} == {torch.int32}
        assert page_size == 1 and not causal and kv_indices.min() >= 0 and torch.equal(kv_indptr.diff(), kv_len_arr)
        assert qo_indptr.tolist() == list(range(len(kv_indptr)))
        self.slots = torch.nn.utils.rnn.pad_sequence(kv_indices.split(kv_len_arr.tolist()), True, -1)
        self.sm_scale = sm_scale

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache, out, lse, return_lse):
        assert ckv_cache.dtype == torch.bfloat16 and return_lse
        q, kv = torch.cat([q_nope, q_pe], dim=2), torch.cat([ckv_cache, kpe_cache], dim=2)
        out[:], lse[:] = attended(q, kv, self.slots, self.sm_scale)


@pytest.fixture
def few_head_peers(monkeypatch):
    mla = SimpleNamespace(
        sparse_mla_decode_sm90=sparse_mla_decode_sm90,
        get_sparse_mla_sm90_workspace_size_bytes=lambda batch_size, q_len_per_req: batch_size * q_len_per_req,
        BatchMLAPagedAttentionWrapper=BatchMLAPagedAttentionWrapper,
    )
    kernels = SimpleNamespace(
        sparse_mla_prefill=sparse_mla_prefill, triton_sparse_mla_decode_splitk=triton_sparse_mla_decode_splitk
    )
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(mla=mla))
    for module in (few_heads.SGLANG_PREFILL, few_heads.SGLANG_DECODE):
        monkeypatch.setitem(sys.modules, module, kernels)
    monkeypatch.setattr(attention_peers, "is_hopper", lambda device: True)
    monkeypatch.setattr(measure, "_REPEATS", 1)
    return mla


FEW_HEAD_PEERS = TRITON, UNIONS, SM90, TOKEN_PAGES = (
    "sglang-triton",
    "sglang-unions",
    "flashinfer-sm90",
    "flashinfer-p1",
)
SPECULATIVE = picking(drafted(uniform(2, 40), 4), 8)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        pytest.param(case, names, id=case.name)
        for case, names in [
            (SPECULATIVE, {TRITON, SM90, TOKEN_PAGES}),
            (DECODE, {TRITON, TOKEN_PAGES}),
            (picking(RAGGED, 8, "bf16"), {TRITON, TOKEN_PAGES}),
            (picking(causal(12, 130, k=128), 8), {TRITON, UNIONS, TOKEN_PAGES}),
            (picking(causal(12, 130, k=128), 16, "bf16"), {TRITON, UNIONS, TOKEN_PAGES}),
            (PREFILL, {TOKEN_PAGES}),
            (V4, set()),
        ]
    ],
)
def test_each_few_head_peer_runs_the_cases_that_it_takes_and_passes_its_check(
    monkeypatch, few_head_peers, case, expected
):
    monkeypatch.setattr(few_heads, "_SM90_MAX_ROWS", 5)
    (row,) = measured(list(FEW_HEAD_PEERS), case)
    assert not row.errors and set(row.values) == expected and all(row.deviations[name] < 5e-3 for name in expected)


def test_a_few_head_peer_that_writes_nothing_gets_no_figure_and_an_older_flashinfer_no_error(few_head_peers):
    few_head_peers.sparse_mla_decode_sm90 = lambda *arguments, **keywords: None
    (row,) = measured([SM90], SPECULATIVE)
    assert "wrong result" in row.errors[SM90] and not row.values
    del few_head_peers.sparse_mla_decode_sm90
    (row,) = measured([SM90], SPECULATIVE)
    assert not row.errors and not row.values


def test_a_peer_that_raises_fails_its_own_cell_only(flash_mla):
    flash_mla.flash_mla_with_kvcache = lambda *arguments, **keywords: 1 / 0
    decode, prefill = measured(["flashmla-sparse", "kvsieve-sparse"], DECODE, PREFILL)
    assert "ZeroDivisionError" in decode.errors["flashmla-sparse"] and list(decode.values) == ["kvsieve-sparse"]
    assert not prefill.errors and len(prefill.values) == 2


def test_arithmetic_counts_the_picks_and_not_the_context():
    assert next(SUITES["sparse_prefill"].cases()).flop == 2 * 4096 * 2048 * 128 * 1088
    assert V4.flop == 2 * (327 + 327) * 32 * 1024


@pytest.fixture
def small_demo(monkeypatch, command):
    monkeypatch.setitem(demo._GROWING, "cpu", [uniform(1, 1024), uniform(2, 4096)])
    return lambda: command("demo", "--rows", 1, "--device", "cpu")


def test_demo_checks_the_whole_step_and_shows_it_beside_dense_attention(small_demo):
    done = small_demo()
    assert done.code == 0 and done.out.count("passed") == 2
    lines = [line.replace(",", "").split() for line in done.out.strip().splitlines()[-2:]]
    assert [line[0] for line in lines] == ["1x1K", "2x4K"]
    for _, step, dense, ratio in lines:
        assert float(ratio.removesuffix("x")) == pytest.approx(float(dense) / float(step), rel=0.02, abs=0.01)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [("store_keys", "new key"), ("store_mla_tokens", "new token"), ("sparse_mla_attention", "not all written")],
)
def test_demo_fails_if_a_part_of_the_step_does_nothing(monkeypatch, small_demo, call, complaint):
    def idle_on_one_row(*arguments, **keywords):
        return (keywords.get("out"), keywords.get("lse")) if len(arguments[1]) == 1 else real(*arguments, **keywords)

    real = getattr(kvsieve, call)
    monkeypatch.setattr(kvsieve, call, idle_on_one_row)
    done = small_demo()
    assert done.code == 1 and complaint in done.err and "passed" not in done.out
