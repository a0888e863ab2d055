"""`kvsieve.compat`: the peers' scoring calls give the reference's scores, in the peers' shapes."""

import functools
import math

import pytest
import torch

from kvsieve import reference
from kvsieve.compat import aiter, deep_gemm, sglang
from support.checks import (
    FLOAT32_TOLERANCE,
    HOPPER_TOLERANCE,
    POISON,
    assert_same,
    assert_unwritten,
    compiled,
    poisoned,
)
from support.inputs import causal, make_prefill

LAST_LENGTHS = (700, 65, 4, 257)
WIDTH = 900  # past the table, and no multiple of a tile
STARTS, ENDS = (0, 0, 3, 130, 500, 77, 0), (1, 300, 301, 701, 500, 205, 0)
NUM_KEYS = 701


def ours(q):
    """DeepGEMM's pair as kvsieve takes it."""
    return q[0] if q[1] is None else q


class Paged:
    """Requests of next_n causal rows each, in the forms that the peers take."""

    def __init__(self, device, next_n, **keywords):
        requests = (causal(next_n, last) for last in LAST_LENGTHS)
        batch = make_prefill(device, *requests, **keywords)
        self.rows, self.cache, self.weights = batch.q, batch.cache, batch.weights
        self.table, self.row_table = batch.block_table, batch.block_table[batch.lines()]
        self.row_lens, self.lens_2d = batch.seq_lens, batch.seq_lens.view(-1, next_n)
        self.lens_1d = batch.ints(LAST_LENGTHS)
        self.q = batch.q.unflatten(0, (-1, next_n))
        self.pair = (self.q, batch.q_scales.unflatten(0, (-1, next_n)) if batch.is_fp4 else None)
        self.expected = batch.call(reference.index_scores, max_seq_len=WIDTH)

    def arguments(self, lens=None, schedule=None):
        """Those that follow q in DeepGEMM's calls."""
        return self.cache, self.weights, self.lens_2d if lens is None else lens, self.table, schedule, WIDTH

    def padded(self):
        """SGLang's q, cache and weights, with three rows of NaN at the end."""
        q = torch.nn.functional.pad(self.rows.view(torch.uint8), (0, 0, 0, 0, 0, 3), value=0x7F).view(self.rows.dtype)
        return q, self.cache, torch.nn.functional.pad(self.weights, (0, 0, 0, 3), value=math.nan)


class Flat:
    def __init__(self, device, format="fp8"):
        prompt = make_prefill(device, [NUM_KEYS] * len(STARTS), format=format)
        self.batch = batch = prompt.flat(gap=0).with_bounds(STARTS, ENDS)
        self.pair = (batch.q, batch.q_scales)
        self.arguments = ((batch.keys, batch.scales), batch.weights, batch.starts, batch.ends)
        self.kv, self.weights, self.starts, self.ends = self.arguments

    def expected(self, width=0):
        return self.batch.call(reference.index_scores, max_seq_len=width or None)


def assert_near(backend, got, expected, *, clean=False, dtype=torch.float32, tolerance=None):
    """Seen keys are within a share of the largest score, and with `clean` the others are -inf."""
    __tracebackhide__ = True
    assert (got.shape, got.dtype, got.device) == (expected.shape, dtype, expected.device)
    seen = expected.isfinite()
    tolerance = tolerance or (HOPPER_TOLERANCE if backend.name == "hopper" else FLOAT32_TOLERANCE)
    allowed = tolerance * expected[seen].abs().max().item()
    torch.testing.assert_close(got[seen].double(), expected[seen], atol=allowed, rtol=torch.finfo(dtype).eps)
    assert not clean or (got[~seen] == -math.inf).all()


@pytest.mark.parametrize("next_n", [1, 2, 3, 4])
def test_paged_logits_take_lengths_by_row_or_by_request(backend, next_n):
    paged = Paged(backend.device, next_n)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(paged.lens_2d, 64, deep_gemm.get_num_sms())
    assert (schedule.shape, schedule.dtype) == ((deep_gemm.get_num_sms() + 1, 2), torch.int32)
    for lens in (paged.lens_2d, paged.lens_1d, paged.lens_1d.long()):
        for clean in (False, True):
            got = deep_gemm.fp8_paged_mqa_logits(paged.q, *paged.arguments(lens, schedule), clean)
            assert_near(backend, got, paged.expected, clean=clean)
            assert got.stride() == (1024, 1)


def test_lengths_by_row_need_not_be_causal(backend):
    paged = Paged(backend.device, 2)
    lens = paged.lens_2d.new_tensor([[699, 3], [0, 65], [3, 3], [-5, 100]])
    expected = paged.expected.masked_fill(torch.arange(WIDTH, device=backend.device) >= lens.view(-1, 1), -math.inf)
    assert_near(backend, deep_gemm.fp8_paged_mqa_logits(paged.q, *paged.arguments(lens), True), expected, clean=True)


def test_paged_logits_take_a_strided_table_indices_and_a_narrow_width(backend):
    paged = Paged(backend.device, 2)
    got = deep_gemm.fp8_paged_mqa_logits(
        q=paged.q, kv_cache=paged.cache, weights=paged.weights, context_lens=paged.lens_2d,
        block_table=paged.row_table[::2], schedule_meta=None, max_context_len=100, clean_logits=True,
    )  # fmt: skip
    assert_near(backend, got, paged.expected[:, :100], clean=True)
    got = deep_gemm.fp8_paged_mqa_logits(
        paged.rows[:, None], paged.cache, paged.weights, paged.row_lens[:, None], paged.row_table, None, WIDTH,
        indices=torch.arange(8, dtype=torch.int32, device=backend.device) // 2,
    )  # fmt: skip
    assert_near(backend, got, paged.expected)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_fp8_fp4_calls_take_either_format_and_round_on_request(backend, format, dtype):
    paged, flat = Paged(backend.device, 2, format=format), Flat(backend.device, format)
    got = deep_gemm.fp8_fp4_paged_mqa_logits(paged.pair, *paged.arguments(), True, dtype)
    assert_near(backend, got, paged.expected, clean=True, dtype=dtype)
    for width in (0, 600):
        got = deep_gemm.fp8_fp4_mqa_logits(flat.pair, *flat.arguments, True, width, dtype)
        assert_near(backend, got, flat.expected(width), clean=True, dtype=dtype)


def test_flat_logits_keep_a_key_in_its_column_unless_given_a_width(backend):
    flat = Flat(backend.device)
    got = deep_gemm.fp8_mqa_logits(flat.pair[0], *flat.arguments)
    assert_near(backend, got, flat.expected(), clean=True)
    assert got[3].isfinite().nonzero()[[0, -1], 0].tolist() == [130, 700]
    packed = deep_gemm.fp8_mqa_logits(flat.pair[0], *flat.arguments, clean_logits=False, max_seqlen_k=571)
    assert_near(backend, packed, flat.expected(571))
    assert torch.equal(packed[3], got[3, 130:])


def test_a_width_in_sixth_place_is_not_taken_for_clean_logits(backend):
    flat = Flat(backend.device)
    q, (keys, scales), weights = flat.pair[0][:2], flat.kv, flat.weights[:2]
    bounds = flat.starts.new_tensor([0, 300]), flat.ends.new_tensor([300, 500])
    got = deep_gemm.fp8_fp4_mqa_logits((q, None), (keys, scales), weights, *bounds, 300)
    assert got.shape == (2, 300)
    assert_near(backend, got, reference.index_scores_flat(q, keys, scales, weights, *bounds, max_seq_len=300))


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_flat_logits_take_the_order_of_each_release_and_fork(backend, format):
    flat, bf16 = Flat(backend.device, format), torch.bfloat16
    schedule = deep_gemm.get_mqa_logits_metadata(flat.starts, flat.ends, NUM_KEYS, 64)
    score = functools.partial(deep_gemm.fp8_fp4_mqa_logits, ours(flat.pair), *flat.arguments)
    assert torch.equal(score(1), score(600)[:, :1])
    for got, width, dtype in (
        (score(600, schedule), 600, torch.float32),
        (score(600, None), 600, torch.float32),
        (score(max_seqlen_k=600, schedule_meta=schedule), 600, torch.float32),
        (score(600, logits_dtype=bf16), 600, bf16),
        (score(600, bf16, schedule), 600, bf16),
        (score(False, 600, logits_dtype=bf16), 600, bf16),
        (score(clean_logits=False), 0, torch.float32),
        (deep_gemm.fp8_fp4_mqa_logits_legacy(ours(flat.pair), *flat.arguments, False, 0, bf16, schedule), 0, bf16),
    ):
        assert_near(backend, got, flat.expected(width), dtype=dtype)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_paged_logits_take_the_order_of_each_release_and_fork(backend, format):
    paged, bf16 = Paged(backend.device, 1, format=format), torch.bfloat16
    requests = torch.arange(4, dtype=torch.int32, device=backend.device)
    score = functools.partial(deep_gemm.fp8_fp4_paged_mqa_logits, ours(paged.pair), *paged.arguments())
    for got in (score(), score(None), score(requests), score(indices=requests), score(torch.float32, requests)):
        assert_near(backend, got, paged.expected)
    for got in (score(bf16), score(bf16, requests), score(False, logits_dtype=bf16), score(False, bf16, requests)):
        assert_near(backend, got, paged.expected, dtype=bf16)


def test_bfloat16_weights_give_bfloat16_scores_in_the_form_that_names_no_dtype(backend):
    paged, flat, bf16 = Paged(backend.device, 1), Flat(backend.device), torch.bfloat16
    paged.weights = paged.weights.bfloat16()
    score_paged = functools.partial(deep_gemm.fp8_fp4_paged_mqa_logits, paged.pair, *paged.arguments())
    flat_arguments = (flat.kv, flat.weights.bfloat16(), flat.starts, flat.ends)
    score_flat = functools.partial(deep_gemm.fp8_fp4_mqa_logits, flat.pair, *flat_arguments)
    assert (score_paged().dtype, score_flat(600).dtype) == (bf16, bf16)
    for got in (score_paged(False), score_paged(torch.float32), score_flat(), score_flat(False, 600)):
        assert got.dtype == torch.float32
    assert torch.equal(score_flat(600), score_flat(True, 600).bfloat16())


def test_the_settings_are_remembered_and_change_no_score(backend, monkeypatch):
    monkeypatch.setattr(deep_gemm, "_SETTINGS", deep_gemm._Settings())
    flat = Flat(backend.device)
    before = deep_gemm.fp8_mqa_logits(flat.pair[0], *flat.arguments)
    assert deep_gemm.get_pdl() is False
    deep_gemm.set_pdl(True)
    deep_gemm.set_num_sms(77)
    assert (deep_gemm.get_pdl(), deep_gemm.get_num_sms()) == (True, 77)
    assert torch.equal(deep_gemm.fp8_mqa_logits(flat.pair[0], *flat.arguments), before)


def test_a_schedule_can_be_refreshed_in_place_and_fails_deep_gemms_check_for_contiguity():
    first, second = (deep_gemm.get_paged_mqa_logits_metadata(torch.tensor([[5]]), 64, 132) for _ in range(2))
    assert first.copy_(second).shape == (133, 2) and not first.is_contiguous()


@pytest.mark.parametrize(
    ("page_size", "format"), [(1, "fp8"), (1, "fnuz"), (16, "preshuffled"), (64, "fnuz_preshuffled")]
)
def test_amd_caches_are_read_by_aiter_and_its_adapter(backend, page_size, format):
    paged = Paged(backend.device, 2, page_size=page_size, format=format)
    preshuffle, cache = format.endswith("preshuffled"), paged.cache.view(paged.q.dtype)
    out = poisoned(backend.device, 10, WIDTH + 5)
    aiter.deepgemm_fp8_paged_mqa_logits(
        paged.q, cache, paged.weights, out, paged.lens_1d, paged.table, WIDTH, preshuffle, page_size, ChunkK=128
    )
    assert_near(backend, out[:8, :WIDTH], paged.expected, clean=True)
    assert_unwritten(out[8:], "rows past the batch")
    assert_unwritten(out[:, WIDTH:], "columns past max_model_len")

    adapter = functools.partial(sglang.aiter_paged_mqa_logits, preshuffle=preshuffle, kv_block_size=page_size)
    rest = (paged.row_lens, paged.row_table, WIDTH)
    assert_near(backend, adapter(*paged.padded(), *rest, q_offset=8), paged.expected)
    assert_near(backend, adapter(paged.rows, cache, paged.weights, *rest), paged.expected)

    by_request = (paged.lens_1d, paged.table, WIDTH)
    schedule = sglang.aiter_paged_mqa_logits_persistent_schedule(paged.lens_1d, WIDTH)
    got = adapter(paged.rows, cache, paged.weights, *by_request, next_n=2, persistent_schedule=schedule)
    assert_near(backend, got, paged.expected)
    if preshuffle:
        shape = {"q_offset": 8, "B": 4, "next_n": 2, "kv_block_size": page_size}
        got = sglang.aiter_paged_mqa_logits_verify(*paged.padded(), *by_request, **shape)
        assert_near(backend, got, paged.expected)


@pytest.mark.parametrize("next_n", [1, 4])
def test_sglang_adapters_leave_out_padded_rows(backend, next_n):
    paged, score = Paged(backend.device, next_n), deep_gemm.fp8_paged_mqa_logits
    inputs, rest, rows = paged.padded(), (paged.row_table, None, WIDTH), 4 * next_n
    native = sglang.deepgemm_paged_mqa_logits_native(
        score, *inputs, paged.lens_2d, *rest, q_offset=rows, B=4, next_n=next_n
    )
    split = sglang.deepgemm_paged_mqa_logits_split(score, *inputs, paged.row_lens[:, None], *rest, q_offset=rows)
    cutedsl = functools.partial(
        sglang.cutedsl_paged_mqa_logits, q_offset=rows, next_n=next_n, dsl_expand_factor=2, dsl_atom=2,
        blocksize=64, sm_count=132, get_paged_mqa_logits_metadata_fn=deep_gemm.get_paged_mqa_logits_metadata,
    )  # fmt: skip
    verify = cutedsl(*inputs, paged.lens_1d, *rest, B=4, is_target_verify=True)
    decode = cutedsl(*inputs, paged.row_lens, *rest, B=rows, is_target_verify=False)
    seen = paged.expected.isfinite()
    for got in (native, split, verify, decode):
        assert_near(backend, got, paged.expected)
        assert torch.equal(got[seen], native[seen])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_cutedsl_runner_needs_no_schedule(backend, dtype):
    paged = Paged(backend.device, 3)
    got = sglang.CuteDSLPagedMQALogitsRunner.forward(paged.q, *paged.arguments(paged.lens_1d), output_dtype=dtype)
    assert_near(backend, got, paged.expected, dtype=dtype)


def test_an_empty_batch_gives_an_empty_matrix(backend):
    paged, flat = Paged(backend.device, 2), Flat(backend.device)
    none = (paged.weights[:0], paged.lens_1d[:0], paged.table[:0])
    assert deep_gemm.fp8_paged_mqa_logits(paged.q[:0], paged.cache, *none, None, WIDTH).shape == (0, WIDTH)
    got = sglang.aiter_paged_mqa_logits(
        *paged.padded(), *none[1:], WIDTH, q_offset=0, preshuffle=False, kv_block_size=64
    )
    assert got.shape == (0, WIDTH)
    got = deep_gemm.fp8_mqa_logits(flat.pair[0][:0], flat.kv, flat.weights[:0], flat.starts[:0], flat.ends[:0])
    assert got.shape == (0, NUM_KEYS)


def native(paged, **counts):
    arguments = (*paged.padded(), paged.lens_2d, paged.row_table, None, WIDTH)
    return sglang.deepgemm_paged_mqa_logits_native(deep_gemm.fp8_paged_mqa_logits, *arguments, **counts)


def into(paged, out, **keywords):
    arguments = (paged.q, paged.cache, paged.weights, out, paged.lens_1d, paged.table, WIDTH)
    return aiter.deepgemm_fp8_paged_mqa_logits(*arguments, **keywords)


BAD_CALLS = {
    r"q has shape \[8, 64, 128\]": lambda p, f: deep_gemm.fp8_paged_mqa_logits(p.rows, *p.arguments()),
    r"context_lens has shape \[8\]": lambda p, f: deep_gemm.fp8_paged_mqa_logits(p.q, *p.arguments(p.row_lens)),
    "context_lens has dtype": lambda p, f: deep_gemm.fp8_paged_mqa_logits(p.q, *p.arguments(p.lens_1d.float())),
    "max_context_len is -1": lambda p, f: deep_gemm.fp8_paged_mqa_logits(p.q, *p.arguments()[:-1], -1),
    "q has type NoneType": lambda p, f: deep_gemm.fp8_fp4_paged_mqa_logits(None, *p.arguments()),
    "MXFP8 is not supported": lambda p, f: deep_gemm.fp8_fp4_paged_mqa_logits(
        (p.q, torch.full(p.q.shape[:3], 0x7F7F7F7F, dtype=torch.int32)), *p.arguments()
    ),
    r"first 5 are \(int\), which fit no order": lambda p, f: deep_gemm.fp8_mqa_logits(f.pair[0], *f.arguments, 300),
    r"are \(int, int\), which fit no order": lambda p, f: deep_gemm.fp8_fp4_mqa_logits(f.pair, *f.arguments, 1, 300),
    r"first 7 are \(Tensor\)": lambda p, f: deep_gemm.fp8_paged_mqa_logits(p.q, *p.arguments(), p.lens_1d[:1]),
    "max_seqlen_k is given by position and by name": lambda p, f: deep_gemm.fp8_fp4_mqa_logits(
        f.pair, *f.arguments, 0, max_seqlen_k=300
    ),
    "position 4 is past the RoPE table": lambda p, f: sglang.fused_q_indexer_rope_hadamard_quant(
        torch.ones(1, 2, 128), torch.ones(1, 2), 0.5, torch.ones(4, 32, dtype=torch.complex64), torch.tensor([4])
    ),
    "new_num_sms is 0": lambda p, f: deep_gemm.set_num_sms(0),
    "q_offset is 8, expected B = 2 times next_n = 3": lambda p, f: sglang.aiter_paged_mqa_logits(
        p.rows, *p.arguments(p.lens_1d)[:4], WIDTH, preshuffle=False, kv_block_size=64, next_n=3
    ),
    "logits_dtype": lambda p, f: deep_gemm.fp8_fp4_paged_mqa_logits(p.pair, *p.arguments(), False, torch.int32),
    "kv has type Tensor": lambda p, f: deep_gemm.fp8_mqa_logits(f.pair[0], f.kv[0], *f.arguments[1:]),
    "max_seqlen_k is -2": lambda p, f: deep_gemm.fp8_mqa_logits(f.pair[0], *f.arguments, max_seqlen_k=-2),
    "to match KVBlockSize": lambda p, f: into(p, torch.empty(8, WIDTH)),
    r"out_logits has shape \[8, 5\]": lambda p, f: into(p, torch.empty(8, 5), KVBlockSize=64),
    "acc_dtype": lambda p, f: sglang.CuteDSLPagedMQALogitsRunner.forward(p.q, *p.arguments(), acc_dtype=torch.float16),
    "q_offset is 8": lambda p, f: native(p, q_offset=8, B=3, next_n=2),
    "q_offset is 12, expected 0 to 11": lambda p, f: native(p, q_offset=12, B=6, next_n=2),
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_a_bad_argument_is_named(complaint):
    cpu = torch.device("cpu")
    with pytest.raises((ValueError, TypeError), match=complaint):
        BAD_CALLS[complaint](Paged(cpu, 2), Flat(cpu))


def test_the_calls_trace_under_torch_compile(backend):
    paged, flat = Paged(backend.device, 2), Flat(backend.device)

    def both():
        schedule = deep_gemm.get_paged_mqa_logits_metadata(paged.lens_1d, 64, 132)
        return (
            deep_gemm.fp8_paged_mqa_logits(paged.q, *paged.arguments(paged.lens_1d, schedule), True),
            deep_gemm.fp8_mqa_logits(flat.pair[0], *flat.arguments),
            deep_gemm.fp8_fp4_mqa_logits(flat.pair[0], *flat.arguments, 600, torch.bfloat16),
        )

    for got, expected in zip(compiled(both)(), both(), strict=True):
        assert_same(got, expected, "compiled")


@pytest.mark.gpu
def test_a_graph_follows_lengths_by_request(backend):
    paged = Paged(backend.device, 2)
    lens, graph = torch.full_like(paged.lens_1d, 2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = deep_gemm.fp8_paged_mqa_logits(paged.q, *paged.arguments(lens), True)
    lens.copy_(paged.lens_1d)
    got.fill_(POISON)
    graph.replay()
    assert_near(backend, got, paged.expected, clean=True)


@pytest.fixture
def real_deep_gemm(backend):
    module = pytest.importorskip("deep_gemm", exc_type=ImportError)
    if torch.cuda.get_device_capability(backend.device)[0] not in (9, 10):
        pytest.skip("DeepGEMM does not run on this GPU")
    return module


def assert_like_deep_gemm(backend, got, theirs, expected):
    __tracebackhide__ = True
    theirs = theirs.double().masked_fill(expected == -math.inf, -math.inf)
    assert_near(backend, got, theirs, tolerance=HOPPER_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("next_n", [1, 2])
def test_paged_logits_are_those_of_deep_gemm(backend, real_deep_gemm, next_n):
    paged = Paged(backend.device, next_n)

    def logits(module):
        schedule = module.get_paged_mqa_logits_metadata(paged.lens_2d, 64, module.get_num_sms())
        return module.fp8_fp4_paged_mqa_logits(paged.pair, *paged.arguments(schedule=schedule))

    assert deep_gemm.get_num_sms() == real_deep_gemm.get_num_sms()
    assert_like_deep_gemm(backend, logits(deep_gemm), logits(real_deep_gemm), paged.expected)


@pytest.mark.gpu
def test_deep_gemm_refuses_our_schedule(backend, real_deep_gemm):
    paged = Paged(backend.device, 1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(paged.lens_2d, 64, deep_gemm.get_num_sms())
    with pytest.raises(RuntimeError, match="contiguous"):
        real_deep_gemm.fp8_fp4_paged_mqa_logits(paged.pair, *paged.arguments(schedule=schedule))


@pytest.mark.gpu
def test_flat_logits_are_those_of_deep_gemm(backend, real_deep_gemm):
    flat = Flat(backend.device)
    got, theirs = (
        module.fp8_fp4_mqa_logits(flat.pair, *flat.arguments, max_seqlen_k=600)
        for module in (deep_gemm, real_deep_gemm)
    )
    assert_like_deep_gemm(backend, got, theirs, flat.expected(600))


@pytest.mark.gpu
def test_flat_logits_by_column_are_those_of_a_deep_gemm_that_has_them(backend, real_deep_gemm):
    if not hasattr(real_deep_gemm, "fp8_mqa_logits"):
        pytest.skip("this DeepGEMM has no fp8_mqa_logits")
    flat = Flat(backend.device)
    got, theirs = (
        module.fp8_mqa_logits(flat.pair[0], *flat.arguments, clean_logits=True)
        for module in (deep_gemm, real_deep_gemm)
    )
    assert_like_deep_gemm(backend, got, theirs, flat.expected())
    assert torch.equal(got.isneginf(), theirs.isneginf())
