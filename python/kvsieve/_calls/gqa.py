"""The calls of sparse grouped-query attention."""

import torch
from torch import Tensor

from kvsieve._core.arguments import rows_and_heads
from kvsieve._core.declare import declare
from kvsieve._core.workspace import attention_bytes

_MAX_DIM = 256


def _number_or_tensor(scale: object) -> tuple[object, object]:
    return (None, scale) if isinstance(scale, Tensor) else (scale, None)


def _new_out(q: Tensor) -> Tensor:
    """The library names a bad shape."""
    return q.new_empty(*rows_and_heads(q, 3), q.shape[2] if q.ndim == 3 and q.shape[2] <= _MAX_DIM else 0)


_declared = declare(
    {
        ("k_factor", "k_factors"): lambda k_scale: _number_or_tensor(k_scale),
        ("v_factor", "v_factors"): lambda v_scale: _number_or_tensor(v_scale),
    },
    results={"out": _new_out, "lse": lambda q: q.new_empty(*rows_and_heads(q, 3), dtype=torch.float32)},
    scratch_bytes=lambda q: attention_bytes(q.get_device()),
    labels={"k_factor": "k_scale", "k_factors": "k_scale", "v_factor": "v_scale", "v_factors": "v_scale"},
)


@_declared
def sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    sm_scale: float,
    *,
    slot_counts: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Grouped-query attention of each row over its own slots. Query head h reads key head h // (H // G).

    Args:
        q: bfloat16 or float16 [T, H, D], with 1 to 128 heads and a D of 128 or 256.
        keys, values: [pages, page_size, G, D] in the dtype of q or in float8_e4m3fn, with any strides but the last.
        slots: int32 or int64 [T, k] for all key heads, or [T, G, k]. One outside the cache, such as -1, is unseen, and
            one that is repeated counts each time.
        sm_scale: positive and finite.
        slot_counts: [T]; only so many of a row's first slots count.
        k_scale, v_scale: multiply a float8 cache. Each is a number, or float32 [], [1] or [G] on the device.
        batch_invariant, natural_lse, out, lse, workspace: as in `mla_attention`.

    Returns:
        (out [T, H, D], lse float32 [T, H]). A query that sees no key gets zeros and -inf.
    """


@_declared
def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    seq_lens: Tensor,
    block_table: Tensor,
    sm_scale: float,
    *,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` over the visible keys of each row's blocks.

    Args:
        blocks: int32 or int64 [T, G, k] or [T, k], in any order and with -1 anywhere. Block b is the row's positions
            from b * block_size on.
        seq_lens, block_table, q_indptr, table_rows: as in `index_topk`. The page size is a power of two.
    """
