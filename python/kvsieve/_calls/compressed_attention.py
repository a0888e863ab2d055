"""The calls around the attention of DeepSeek-V4 and V4.1, which has a sliding window and compressed keys."""

import torch
from torch import Tensor

from kvsieve._calls.prepare import COMPRESSOR, NORM_LABELS, RMS_NORM, Compressor, Norm
from kvsieve._core.arguments import count_rows, rows_and_heads
from kvsieve._core.declare import declare
from kvsieve._core.library import LATENT_DIM, MAX_K, MAX_QUERIES


@declare({**COMPRESSOR, **RMS_NORM}, returns=lambda out: out, labels=NORM_LABELS)
def prepare_latents(
    cache: Tensor,
    tokens: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    norm: Norm | None,
    table: Tensor,
    *,
    tokens_per_key: int = 1,
    compressor: Compressor | None = None,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    v41_rounding: bool = False,
    format: str | None = None,
    out: Tensor | None = None,
) -> Tensor | None:
    """Stores rope(norm(pool(tokens))) as one of attention's keys for each r = tokens_per_key tokens, in one launch.

    Key i is stored by the row of its last token. Its last 64 values get the interleaved RoPE of position r * i.

        r           tokens      position_bias      state                   a request may go back
        1           [T, 512]    no compressor
        2 or 128    [T, 1024]   [r, 512] or None   [lines, n >= r, 1024]   n - r tokens
        4           [T, 2048]   [4, 1024] or None  [lines, n, 2048]        n - 7 tokens

    A token is values and then gates. At 4 the keys overlap and n is a power of two from 8, as in `prepare_keys`.
    Otherwise a key pools only its own tokens, and a request may start at any multiple of r.

    Args:
        cache, norm, table, format: as in `prepare_mla`, for tokens of 512 values.
        tokens: float32, float16 or bfloat16. The state has their dtype.
        positions, block_table, compressor, q_indptr, table_rows, slots: as in `prepare_keys`.
        v41_rounding: rounds to bfloat16 before the norm, after it, and after RoPE, as DeepSeek-V4.1 does.
        out: contiguous floats [T, 512], which is returned. A row that stores a key receives it without RoPE, and the
            others zeros.
    """


@declare(results={"out": lambda heads: heads.new_empty(*rows_and_heads(heads, 3), LATENT_DIM)})
def rotate_heads(
    heads: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    inverse: bool = False,
    eps: float | None = None,
    q_indptr: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the heads with interleaved RoPE on their last 64 values, in one launch.

    Args:
        heads: float32, float16 or bfloat16 [T, H, 512], attention's queries or its output.
        positions, q_indptr: as in `prepare_queries`. Padding is turned as at position 0.
        table: as in `Rotation`.
        inverse: turns them back, as the output needs.
        eps: if given, each head first gets an RMSNorm without weights, as DeepSeek-V4's queries do.
        out: receives the result. It may be `heads` itself, of which only 64 values are then touched without `eps`.
    """


def _new_window(positions: Tensor, window: int) -> Tensor:
    rows = count_rows(positions, max(positions.ndim, 1), MAX_QUERIES)
    return positions.new_empty(rows, window if 0 < window <= MAX_K else 0, dtype=torch.int32)


@declare(results={"out": _new_window})
def window_slots(
    positions: Tensor,
    block_table: Tensor,
    window: int,
    page_size: int,
    *,
    tokens_per_key: int = 1,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
    out_counts: Tensor | None = None,
) -> Tensor:
    """Returns int32 [T, window]: the slots of the last keys that each row sees, oldest first, and then -1.

    Args:
        positions: int32 or int64 [T]. A row sees (position + 1) // tokens_per_key keys, and padding sees none.
        block_table, q_indptr, table_rows: as in `index_topk`. Only the pages in a row's window are read.
        window: at most 8192.
        tokens_per_key: a power of two up to 128.
        out, out_counts: contiguous int32 [T, window] and [T]. The second receives the keys in each row's window.
    """
