"""Sparse attention over a group: each rank attends to its own picks, and the results are merged by log-sum-exp."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from kvsieve._calls import attention as _attention
from kvsieve._core.arguments import as_float, check_tensors, rows_and_heads
from kvsieve._core.autograd import forbid_gradients
from kvsieve._core.library import LATENT_DIM
from kvsieve.distributed._ranks import Ranks

# A query's state is its output and then its lse, in 16-bit elements. Padding keeps the next one aligned to 16 bytes.
_STATE_SIZE = LATENT_DIM + 8


def sparse_mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv: Tensor,
    kpe: Tensor | None,
    slots: Tensor,
    sm_scale: float,
    *,
    group: "dist.ProcessGroup | None" = None,
    split_heads: bool = False,
    check_ranks: bool = True,
    slot_counts: Tensor | None = None,
    sink: Tensor | None = None,
    extra_ckv: Tensor | None = None,
    extra_kpe: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_slot_counts: Tensor | None = None,
    batch_invariant: bool = False,
    natural_lse: bool = False,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`kvsieve.sparse_mla_attention` over the slots of all the ranks together.

    Every rank passes the same queries, `sm_scale` and `sink`, with its own caches and slots. Pass the `slots` and
    `counts` of `index_topk`'s result as `slots` and `slot_counts`. A key that several ranks list counts each time.

    Args:
        group, check_ranks: as in `index_topk`.
        split_heads: whether rank r gets only the r-th equal part of the heads, as tensor parallelism wants them. That
            divides the traffic by the number of ranks.

    Returns:
        (out [T, H, 512], lse float32 [T, H]), the same on every rank; with `split_heads`, H / ranks heads of them.
    """
    call = "distributed.sparse_mla_attention"
    ranks = Ranks(call, group, q_nope)
    with ranks.own_part(check_ranks) as terms, torch.no_grad():
        check_tensors(call, ("q_nope",), (q_nope,))
        rows, heads = rows_and_heads(q_nope, rank=3)
        if split_heads and heads % ranks.size != 0:
            raise ValueError(f"{call}: q_nope has {heads} heads, expected a multiple of {ranks.size} for split_heads")
        # Heads come first, so that each rank's part of them is in one piece.
        dtype = torch.float16 if q_nope.dtype == torch.float16 else torch.bfloat16
        states = q_nope.new_empty(heads, rows, _STATE_SIZE, dtype=dtype)
        own_out, own_lse = _parts(states)
        _attention.sparse_mla_attention(
            q_nope, q_pe, ckv, kpe, slots, sm_scale, slot_counts=slot_counts, extra_ckv=extra_ckv,
            extra_kpe=extra_kpe, extra_slots=extra_slots, extra_slot_counts=extra_slot_counts,
            batch_invariant=batch_invariant, natural_lse=natural_lse, out=own_out, lse=own_lse, workspace=workspace,
        )  # fmt: skip
        if sink is not None:
            _check_sink(call, sink, q_nope)
        received = states.new_empty(ranks.size, heads // ranks.size if split_heads else heads, rows, _STATE_SIZE)
        terms.update(rows=rows, heads=heads, dtype=dtype, sm_scale=as_float(call, "sm_scale", sm_scale))
        terms.update(split_heads=bool(split_heads), natural_lse=bool(natural_lse), device=q_nope.device.type)

    (ranks.exchange if split_heads else ranks.gather)(states, received)
    out, lse = _attention.merge_states(*_parts(received), natural_lse=natural_lse)
    if sink is not None:
        _apply_sink(
            out, lse if natural_lse else lse * math.log(2), sink.chunk(ranks.size)[ranks.rank] if split_heads else sink
        )
    forbid_gradients(call, (q_nope, q_pe, ckv, kpe, sink, extra_ckv, extra_kpe), (out, lse))
    return out, lse


def _parts(states: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the lse in states [..., H, T, _STATE_SIZE], with the rows first."""
    return states[..., :LATENT_DIM].movedim(-2, 0), states.view(torch.float32)[..., LATENT_DIM // 2].movedim(-1, 0)


def _check_sink(call: str, sink: Tensor, q_nope: Tensor) -> None:
    """The library never sees the sink, since it joins the softmax once and not on each rank."""
    check_tensors(call, ("sink",), (sink,))
    if sink.dtype != torch.float32:
        raise TypeError(f"{call}: sink has dtype {sink.dtype}, expected float32")
    if sink.shape != q_nope.shape[1:2] or sink.device != q_nope.device:
        raise ValueError(
            f"{call}: sink has shape {list(sink.shape)} on {sink.device}, "
            f"expected [{q_nope.shape[1]}] on {q_nope.device} to match q_nope"
        )


def _apply_sink(out: Tensor, natural_lse: Tensor, sink: Tensor) -> None:
    share = torch.sigmoid(natural_lse - sink.detach()).masked_fill_(natural_lse == -math.inf, 0.0)
    out.mul_(share.unsqueeze(-1))
