"""Contract point 6: ordinary spellings of the same arguments give the same result."""

import pytest
import torch

import kvsieve
from support.checks import (
    POISON,
    Picks,
    assert_same,
    assert_same_picks,
    assert_unwritten,
    check_picks,
    expected_picks,
    poisoned,
    run_scores,
)
from support.inputs import make_batch

pytestmark = pytest.mark.simd

LENGTHS = [1500, 1501, 90, 0, 700]
K = 128


def spaced(tensor, dim, step=3):
    """The same values at every `step`th index of a larger tensor, with bytes of 0xFF between them."""
    shape = [size * step if index == dim else size for index, size in enumerate(tensor.shape)]
    larger = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    larger.view(torch.uint8).fill_(0xFF)
    return larger[(slice(None),) * dim + (slice(1, None, step),)].copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def layer_of(cache):
    return torch.stack([~cache, cache, ~cache])[1]


SPELLINGS = {
    "q_every_third_row": ("q", lambda q: spaced(q, 0)),
    "q_every_third_head": ("q", lambda q: spaced(q, 1)),
    "q_heads_first": ("q", transposed),
    "q_first_rows": ("q", lambda q: q.view(torch.uint8).repeat(2, 1, 1).view(q.dtype)[: len(q)]),
    "cache_int8": ("cache", lambda cache: cache.view(torch.int8)),
    "cache_flat_pages": ("cache", lambda cache: cache.flatten(1)),
    "cache_layer_of_a_pool": ("cache", layer_of),
    "cache_interleaved_layers": ("cache", lambda cache: spaced(cache, 0)),
    "weights_trailing_1": ("weights", lambda weights: weights[:, :, None]),
    "weights_bfloat16": ("weights", torch.Tensor.bfloat16),
    "weights_float16": ("weights", torch.Tensor.half),
    "weights_transposed": ("weights", transposed),
    "weights_bfloat16_spaced": ("weights", lambda weights: spaced(weights.bfloat16(), 1)),
    "weights_needing_grad": ("weights", lambda weights: weights.clone().requires_grad_()),
    "lengths_int64": ("seq_lens", torch.Tensor.long),
    "lengths_trailing_1": ("seq_lens", lambda lengths: lengths[:, None]),
    "lengths_spaced": ("seq_lens", lambda lengths: spaced(lengths, 0)),
    "table_int64": ("block_table", torch.Tensor.long),
    "table_every_third_line": ("block_table", lambda table: spaced(table, 0)),
    "table_every_third_column": ("block_table", lambda table: spaced(table, 1)),
    "table_int64_transposed": ("block_table", lambda table: transposed(table.long())),
    "q_indptr_int64_spaced": ("q_indptr", lambda q_indptr: spaced(q_indptr.long(), 0)),
    "table_rows_int64_spaced": ("table_rows", lambda lines: spaced(lines.long(), 0)),
}


def plain_batch(backend, **keywords):
    batch = make_batch(backend.device, LENGTHS, heads=24, rows_per_request=[2, 1, 1, 1], **keywords)
    # Weights that every accepted dtype holds exactly.
    return batch.replace(weights=(batch.weights * 2048).round() / 2048, table_rows=batch.ints([0, 1, 2, 3]))


def check_same_results(backend, batch, plain):
    __tracebackhide__ = True
    assert_same(run_scores(batch), run_scores(plain), "index_scores", plain)
    check_picks(backend, batch, K, expected=expected_picks(plain, K))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_inputs(backend, spelling):
    name, respell = SPELLINGS[spelling]
    plain = plain_batch(backend)
    check_same_results(backend, plain.replace(**{name: respell(getattr(plain, name))}), plain)


def test_inputs_expanded_over_rows(backend):
    one = make_batch(backend.device, [1500])
    expanded = one.replace(
        q=one.q.expand(4, -1, -1),
        weights=one.weights.expand(4, -1),
        seq_lens=one.seq_lens.expand(4),
        block_table=one.block_table.expand(4, -1),
    )
    check_same_results(backend, expanded, one.rows([0] * 4))


@pytest.mark.parametrize("page_size", [1, 16, 64, 256])
@pytest.mark.parametrize(("offset_bytes", "padding_bytes"), [(0, 192), (16, 16), (4, 0), (0, 4), (8, 12)])
def test_caches_with_padded_or_unaligned_pages(backend, offset_bytes, padding_bytes, page_size):
    plain = plain_batch(backend, page_size=page_size)
    check_same_results(backend, plain.with_cache_at(offset_bytes, padding_bytes), plain)


@pytest.mark.parametrize(("left", "right"), [(4, 4), (1, 0), (1, 3), (2, 5)])
def test_outputs_inside_larger_tensors_leave_the_rest_alone(backend, left, right):
    """Rows then start or step by amounts that are no multiple of 16 bytes."""
    batch = plain_batch(backend)
    frames = []

    def framed(width, dtype):
        frames.append(poisoned(backend.device, len(LENGTHS) + 2, left + width + right, dtype=dtype))
        return frames[-1][1:-1, left : left + width]

    scores, unscored = framed(batch.table_keys, torch.float32), Picks(framed(K, torch.int32), framed(K, torch.int32))
    picks = Picks(framed(K, torch.int32), framed(K, torch.int32), framed(K, torch.float32))
    batch.call(kvsieve.index_scores, out=scores)
    assert_same(scores, run_scores(batch), "index_scores", batch)
    for each in (picks, unscored):
        batch.call(kvsieve.index_topk, K, **each.as_outputs())
        assert_same_picks(each, expected_picks(batch, K), batch)

    for index, frame in enumerate(frames):
        frame[1:-1, left : frame.shape[1] - right] = POISON
        assert_unwritten(frame, f"the frame around output {index}")


def test_inputs_are_left_unchanged(backend):
    batch, untouched = plain_batch(backend), plain_batch(backend)
    check_picks(backend, batch, K)
    for name, tensor in batch.tensors().items():
        assert torch.equal(tensor.view(torch.uint8), getattr(untouched, name).view(torch.uint8)), name
