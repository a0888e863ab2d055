"""What the benchmark's tests share."""

import sys
from types import SimpleNamespace

import torch

import kvsieve
from kvsieve.bench.contenders import CONTENDERS
from kvsieve.bench.harness import peers, runner
from kvsieve.bench.harness.report import Report, Section

CPU = torch.device("cpu")
L2_BYTES = 50 << 20  # of an H100


def assume_h100_l2(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=L2_BYTES))


def batch_of(case):
    return runner.Bench([case], CPU).batch(case)


def measured(names, *cases):
    """The rows of these contenders, whether or not their packages are installed."""
    section = Section("", "", "time", names)
    list(runner.run(Report({}, sections=[section]), [runner.Job(section, case, CPU, names) for case in cases], CPU))
    return section.rows


def report_of(suite, cases, device):
    report, jobs = runner.plan([(suite, cases)], CONTENDERS, device)
    list(runner.run(report, jobs, device))
    return report


def result_of(name, batch):
    return CONTENDERS[name].prepare(batch)[""](batch.layers[-1])


def _deep_gemm(version, calls):
    """Takes only what that version's Hopper kernels do, and returns scores laid out as it does."""

    def padded(scores):
        width = scores.shape[1]
        rows = torch.nn.functional.pad(scores, (0, -width % 256))[:, :width]
        return rows.as_strided(rows.shape, (1, 1)) if len(rows) == 1 and version == "0.1.5" else rows

    def paged(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len):
        (q, q_scales), (requests, next_n) = q, context_lens.shape
        assert module.pdl and q_scales is None and next_n in (1, 2) and q.shape[:2] == (requests, next_n)
        assert q.is_contiguous() and weights.is_contiguous() and context_lens.is_contiguous()
        assert len(block_table) == requests and block_table.dtype == context_lens.dtype == torch.int32
        assert schedule_meta is context_lens and max_context_len == 64 * block_table.shape[1]
        calls.append(("paged scores", next_n))
        table = block_table.repeat_interleave(next_n, dim=0)
        return padded(kvsieve.index_scores(q.flatten(0, 1), kv_cache, weights, context_lens.flatten(), table))

    def flat(q, kv, weights, starts, ends, max_seqlen_k):
        assert module.pdl and q[1] is None and max_seqlen_k > 0 and starts.dtype == ends.dtype == torch.int32
        calls.append(("flat scores", len(weights)))
        return padded(kvsieve.index_scores_flat(q[0], *kv, weights, starts, ends, max_seq_len=max_seqlen_k))

    def flat_of_0_1(q, kv, weights, starts, ends, clean_logits=False, max_seqlen_k=0):
        assert clean_logits is False
        return flat(q, kv, weights, starts, ends, max_seqlen_k)

    def schedule(context_lens, block_kv, num_sms):
        assert context_lens.ndim == 2 and (block_kv, num_sms) == (64, 132)
        calls.append(("schedule",))
        return context_lens

    module = SimpleNamespace(
        pdl=False,
        set_pdl=lambda on: setattr(module, "pdl", on),
        get_num_sms=lambda: 132,
        get_paged_mqa_logits_metadata=schedule,
        fp8_fp4_paged_mqa_logits=paged,
        fp8_fp4_mqa_logits=flat_of_0_1 if version == "0.1.5" else flat,
    )
    return module


def _sglang_topk(calls):
    """The same for SGLang 1.0.1's top-k v2."""

    def select(scores, seq_lens, lines, out, page_size):
        assert scores.dtype == torch.float32 and scores.stride(0) % 4 == 0 and scores.stride(1) == 1
        assert seq_lens.dtype == lines.dtype == out.dtype == torch.int32 and out.is_contiguous()
        assert len(scores) == len(seq_lens) == len(lines) == len(out) and out.shape[1] <= 2048
        out.copy_(kvsieve.topk(scores, out.shape[1], seq_lens, block_table=lines, page_size=page_size, fill=True))

    def plan(seq_lens):
        calls.append(("plan",))
        return seq_lens

    def paged(scores, seq_lens, page_tables, out_page_indices, page_size, metadata):
        assert metadata is seq_lens
        calls.append(("paged top-k", scores.shape[1]))
        select(scores, seq_lens, page_tables, out_page_indices, page_size)

    def packed(scores, seq_lens, page_tables, out_page_indices, page_size, *, row_starts, row_to_batch):
        assert row_starts.dtype == row_to_batch.dtype == torch.int32 and row_starts.tolist() == [0] * len(scores)
        calls.append(("packed top-k", len(scores)))
        select(scores, seq_lens, page_tables[row_to_batch], out_page_indices, page_size)

    return SimpleNamespace(plan_topk_v2=plan, topk_transform_paged_v2=paged, topk_transform_packed_v2=packed)


def install_chain(monkeypatch, deep_gemm_version="0.2.5"):
    """Puts stand-ins in the place of the chain's packages. Returns the list in which they note their calls."""
    calls = []
    monkeypatch.setitem(sys.modules, "deep_gemm", _deep_gemm(deep_gemm_version, calls))
    monkeypatch.setitem(sys.modules, peers.PACKAGES["sglang"].module, _sglang_topk(calls))
    monkeypatch.setenv("SGLANG_TOPK_V2_MODE", "0")
    return calls


def kth(scores):
    return scores.topk(256).values[-1]


WHAT_MAKES_IT_HARD = {
    "last-bits": lambda scores: scores.max() - scores.min() < 2**-15 and len(scores.unique()) == 255,
    "last-4-bits": lambda scores: scores.max() - scores.min() < 2**-19 and len(scores.unique()) == 15,
    "equal": lambda scores: len(scores.unique()) == 1,
    "mostly-zero": lambda scores: 0.98 < (scores == 0).float().mean() < 1 and kth(scores) == 0,
    "huge": lambda scores: scores.min() > 65504,
    "tiny": lambda scores: 0 < scores.abs().max() < 6e-8,
    "negative": lambda scores: scores.max() < 0,
    "signed-zeros": lambda scores: (scores == 0).all() and 0.4 < scores.signbit().float().mean() < 0.6,
    "subnormal": lambda scores: 0 < scores.abs().max() < torch.finfo(torch.float32).tiny,
    "non-finite": lambda scores: scores.isnan().any() and scores.isposinf().any() and scores.isneginf().any(),
    "few-pickable": lambda scores: 0 < scores.isfinite().sum() < 256,
    "rising": lambda scores: (scores.diff() > 0).all(),
    "falling": lambda scores: (scores.diff() < 0).all(),
    "clustered": lambda scores: ((scores >= kth(scores)).nonzero().flatten().diff() == 1).all(),
    "40-clusters": lambda scores: ((scores > 8).nonzero().flatten().diff() > 1).sum() in (39, 40),
    "recency": lambda scores: scores[-1000:].mean() > scores[:1000].mean() + 2 and (scores.diff() < 0).any(),
}
