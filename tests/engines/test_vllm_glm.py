"""With the plug-in, GLM-5.3-Flash in vLLM still stores its pooled keys, and picks and attends as float64 does."""

import pytest
import torch
import workers
from steps import error, lines

from kvsieve.integrations._versions import UnsupportedError

DECODE = ((1, 1024), (1, 3), (1, 302))
DRAFTS = ((3, 701), (3, 132))
MIXED = ((1, 700), (9, 329), (5, 5))

glm = workers.after_loading("vllm_glm_model")


@pytest.mark.parametrize(
    ("requests", "padding"), [(DECODE, 0), (DRAFTS, 0), (((3, 701), (1, 400)), 0), (MIXED, 0), (MIXED, 2)]
)
def test_picks_are_the_best_pools_and_the_open_one(glm, requests, padding):
    with glm.server() as config:
        picks, expected = glm.Model(config).pick(glm.vllm_layers.Step(*requests, padding=padding, graph="PIECEWISE"))
    assert torch.equal(picks, expected)


def test_a_full_graphs_padding_gets_no_pools(glm):
    with glm.server() as config:
        model = glm.Model(config)
        picks, expected = model.pick(glm.vllm_layers.Step(*DRAFTS, (0, 0), padding=3, graph="FULL"))
    assert torch.equal(picks, expected)
    assert (model.picks[6:9] < glm.POOL).all()


def test_a_pool_that_a_prompt_opens_and_a_decode_closes_is_stored(glm):
    """The stored key has passed through an orthogonal transform, which keeps its norm."""
    with glm.server() as config:
        model, keys, gates = glm.Model(config), [], []
        for request in ((7, 407), (1, 408)):
            model.pick(glm.vllm_layers.Step(request))
            keys.append(model.new_keys)
            gates.append(model.gates)
        keys, gates = (torch.cat(parts).float().view(2, glm.POOL, 128) for parts in (keys, gates))
        pooled = (keys * (gates + model.indexer.index_kpool_compress_ape).softmax(1)).sum(1)
    stored = torch.stack([model.stored_key(0, pool) for pool in (100, 101)])
    torch.testing.assert_close(stored @ stored.T, pooled @ pooled.T, rtol=0.03, atol=1)


@pytest.mark.parametrize(
    ("backend", "cache_dtype"),
    [("FLASH_ATTN_MLA_SPARSE", "auto"), ("FLASHINFER_MLA_SPARSE_SM90", "auto"), ("FLASHMLA_SPARSE", "fp8")],
)
def test_attention_has_no_positional_part(glm, attended, vllm_log, backend, cache_dtype):
    with glm.server(cache_dtype=cache_dtype) as config:
        model, step = glm.Model(config, backend), glm.vllm_layers.Step(*MIXED)
        model.pick(step)
        assert error(*model.attend(step)) < 0.01
    assert len(attended) == 1
    assert lines(vllm_log) == ["kvsieve runs selection, decode attention and prefill attention."]


def test_flashinfers_fp8_cache_keeps_its_attention(glm, vllm_log):
    with glm.server(cache_dtype="fp8") as config:
        assert not glm.Model(config, "FLASHINFER_MLA_SPARSE_SM90").attention.impl.uses_kvsieve
    assert lines(vllm_log)[0] == "kvsieve runs selection."
    assert "fp8 cache" in lines(vllm_log)[1]


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("kernel_config", "monokernel", True, "--monokernel"),
        ("parallel_config", "decode_context_parallel_size", 2, "--decode-context-parallel-size"),
    ],
)
def test_what_kvsieve_lacks_is_refused(glm, part, name, value, message):
    with glm.server() as config:
        setattr(getattr(config, part), name, value)
        with pytest.raises(UnsupportedError, match=message):
            glm.Model(config)
