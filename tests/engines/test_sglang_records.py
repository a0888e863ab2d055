"""DeepSeek-V4.1's records against the quantisers that SGLang tests its kernels with."""

import pytest
import torch

import kvsieve

oracle = pytest.importorskip("sglang.test.kernels.deepseek_v4.dsv41_kv_quant_reference")


@pytest.mark.parametrize("format", ["v41", "v41_fp4", "v41_new", "v41_fp4_new"])
def test_bytes_equal_sglangs(format):
    """`v41_new` has vLLM's finer scales for groups of values below 0.028, so it gets none of those."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(0 if format == "v41_new" else -30, 14, (5, 6, 32, 1), generator=generator).float().exp2()
    tokens = (torch.randn(5, 6, 32, 16, generator=generator) * sizes).flatten(2).bfloat16()
    is_fp4 = "fp4" in format
    pages = (oracle.quantize_k_cache_v41_fp4 if is_fp4 else oracle.quantize_k_cache_v41)(tokens)
    if "new" in format:
        pages = oracle.interleave_pages(pages, 6, *((256, 32) if is_fp4 else (512, 16)))

    cache = kvsieve.new_mla_cache(5, 6, format=format, device="cpu")
    kvsieve.store_mla_tokens(cache, tokens.flatten(0, 1), None, torch.arange(30), format=format)
    assert torch.equal(cache.as_strided((5, cache.stride(0)), (cache.stride(0), 1)), pages)
