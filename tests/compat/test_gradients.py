"""A drop-in runs on inputs that need gradients, and a backward pass through its results raises."""

import pytest
import torch

from kvsieve.compat import aiter, deep_gemm, flash_mla, flashinfer, sglang
from support.inputs import make_batch, seeded


class Step:
    """Two requests of two rows and 100 keys. The weights and the attention's queries need gradients."""

    def __init__(self, device):
        self.ints = lambda *values: torch.tensor(values, dtype=torch.int32, device=device)
        self.normal = lambda *shape: torch.randn(shape, device=device, generator=seeded(device))
        batch = make_batch(device, [99, 100, 99, 100], rows_per_request=[2, 2])
        self.rows, self.cache, self.table = batch.q, batch.cache, batch.block_table
        self.q, self.lengths = batch.q.unflatten(0, (2, 2)), self.ints(100, 100)
        self.weights = batch.weights.requires_grad_()
        self.paged = (self.cache, self.weights, self.lengths, self.table, None, 100)
        keys = self.normal(100, 128).to(batch.q.dtype), self.normal(100).abs()
        self.flat = (self.rows, keys, self.weights, self.ints(0, 0, 0, 0), self.ints(9, 9, 9, 9))
        self.by_row = (self.rows, self.cache, self.weights, self.lengths, self.table.repeat_interleave(2, 0), None, 100)
        self.mla_q, self.kv = self.normal(4, 8, 576).bfloat16().requires_grad_(), self.normal(2, 64, 576).bfloat16()
        self.slots = self.ints(*range(16)).view(4, 1, 4)

    def out(self, *shape):
        return self.kv.new_empty(*shape, 8, 512)

    def aiter(self):
        out = self.normal(5, 128)
        arguments = (self.q, self.cache, self.weights, out, self.lengths, self.table, 100)
        aiter.deepgemm_fp8_paged_mqa_logits(*arguments, KVBlockSize=64)
        return out

    def prepare(self, call):
        freqs_cis = torch.view_as_complex(self.normal(4, 32, 2))
        return call(self.normal(*self.rows.shape), self.weights, 0.5, freqs_cis, self.ints(0, 1, 2, 3))[1]

    def wrapper(self, **outputs):
        wrapper, dtype = flashinfer.BatchMLAPagedAttentionWrapper(self.kv), self.kv.dtype
        arrays = (self.ints(0, 4), self.ints(0, 2), self.ints(0, 1), self.ints(100))
        wrapper.plan(*arrays, 8, 512, 64, 64, True, 0.1, dtype, dtype)
        return wrapper.run(query=self.mla_q, kv_cache=self.kv, return_lse=True, **outputs)

    def decode(self, **keywords):
        keys = (self.kv[:, :, None], self.ints(0, 1).view(2, 1), self.ints(9, 0))
        return flash_mla.flash_mla_with_kvcache(self.mla_q.unflatten(0, (2, 2)), *keys, 512, None, **keywords)

    def prefill(self, module, **keywords):
        return module.flash_mla_sparse_fwd(self.mla_q, self.kv.view(-1, 1, 576), self.slots, 0.1, **keywords)


CALLS = {
    "paged": lambda s: deep_gemm.fp8_paged_mqa_logits(s.q, *s.paged),
    "paged_bfloat16": lambda s: deep_gemm.fp8_fp4_paged_mqa_logits(s.q, *s.paged, torch.bfloat16),
    "flat": lambda s: deep_gemm.fp8_mqa_logits(*s.flat),
    "flat_bfloat16": lambda s: deep_gemm.fp8_fp4_mqa_logits(*s.flat, 9, torch.bfloat16),
    "aiter": Step.aiter,
    "runner": lambda s: sglang.CuteDSLPagedMQALogitsRunner.forward(s.q, *s.paged),
    "deep_gemm_adapter": lambda s: sglang.deepgemm_paged_mqa_logits_native(
        deep_gemm.fp8_paged_mqa_logits, *s.by_row, q_offset=4, B=2, next_n=2
    ),
    "aiter_adapter": lambda s: sglang.aiter_paged_mqa_logits(
        s.rows, *s.paged[:4], 100, preshuffle=False, kv_block_size=64, next_n=2
    ),
    "queries_fp8": lambda s: s.prepare(sglang.fused_q_indexer_rope_hadamard_quant),
    "queries_fp4": lambda s: s.prepare(sglang.fused_q_indexer_rope_hadamard_fp4_quant),
    "fused_scale": lambda s: sglang.fused_scale(s.weights, 0.5, s.normal(*s.weights.shape, 1)),
    "wrapper": Step.wrapper,
    "wrapper_out": lambda s: s.wrapper(out=s.out(4), lse=s.normal(4, 8)),
    "dense": Step.decode,
    "dense_out": lambda s: s.decode(out=s.out(2, 2)),
    "sparse": lambda s: s.decode(indices=s.slots.view(2, 2, 4)),
    "sparse_out": lambda s: s.decode(indices=s.slots.view(2, 2, 4), out=s.out(2, 2)),
    "prefill": lambda s: s.prefill(flash_mla),
    "prefill_out": lambda s: s.prefill(flash_mla, out=s.out(4)),
    "prefill_base_2": lambda s: s.prefill(sglang.flash_mla),
}


def results_of(name, device):
    results = CALLS[name](Step(device))
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("name", CALLS)
def test_a_backward_pass_through_any_result_raises(backend, name):
    for result in results_of(name, backend.device):
        with pytest.raises(NotImplementedError, match="no backward pass"):
            result.sum().backward(retain_graph=True)


@pytest.mark.parametrize("name", ["dense", "sparse", "prefill"])
def test_flash_mlas_results_are_the_same_with_and_without_gradients(backend, name):
    with torch.no_grad():
        expected = results_of(name, backend.device)
    for got, wanted in zip(results_of(name, backend.device), expected, strict=True):
        assert torch.equal(got, wanted) and got.is_contiguous()


@pytest.mark.parametrize("tie_break", [0, 2])
def test_top_ks_values_have_the_gradient_of_torchs(backend, tie_break):
    scores = torch.randperm(60, device=backend.device, generator=seeded(backend.device)).view(3, 20).float()
    scores.requires_grad_()
    ours, theirs = flashinfer.top_k(scores, 5, True, tie_break=tie_break)[0], scores.topk(5).values
    assert torch.equal(*(torch.autograd.grad(values.square().sum(), scores)[0] for values in (ours, theirs)))
