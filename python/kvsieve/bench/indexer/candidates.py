"""DeepSeek-V4.1's candidate blocks: choosing them, and picking among them."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import kvsieve

from ..harness.contender import Call, Contender, shared_workspace
from .check import Checker, best_positions, require
from .inputs import Batch

COUNT, SIZE = 2048, 8


def _drawn(batch: Batch) -> Tensor:
    """A block at random from each of COUNT equal parts of a row, the same in every call."""
    generator = torch.Generator(batch.device).manual_seed(2)
    places = torch.arange(COUNT, device=batch.device) + torch.rand(
        batch.rows, COUNT, device=batch.device, generator=generator
    )
    return (places / COUNT * (batch.seq_lens[:, None] // SIZE)).int()


def _top_k(
    batch: Batch, candidates: Tensor | None = None, out_candidates: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    top_k = partial(
        kvsieve.index_topk,
        q_indptr=batch.q_indptr,
        max_seq_len=batch.longest,
        out=batch.new_picks(),
        workspace=shared_workspace(batch.device),
        candidates=candidates,
        out_candidates=out_candidates,
    )
    return lambda layer: top_k(batch.q, layer, batch.weights, batch.seq_lens, batch.table, batch.case.k)


def _choose(batch: Batch) -> dict[str, Call]:
    blocks = torch.empty(batch.rows, COUNT, dtype=torch.int32, device=batch.device)
    top_k = _top_k(batch, out_candidates=blocks)
    return {"": lambda layer: (top_k(layer), blocks)}


def _by_block(checker: Checker) -> Tensor:
    """The scores [rows, blocks, SIZE] of the rows that are checked."""
    scores = checker.scores
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % SIZE), value=-math.inf)
    return padded.view(len(scores), -1, SIZE)


def _check_chosen(checker: Checker, result: tuple[Tensor, Tensor]) -> None:
    checker.exact_picks(result[0])
    last = (checker.batch.seq_lens[checker.rows, None].long() - 1) // SIZE
    expected = best_positions(_by_block(checker).amax(dim=2).scatter_(1, last, math.inf), COUNT)
    require(result[1][checker.rows, : expected.shape[1]] == expected, checker.rows, "has not its best blocks")


def _check_among(checker: Checker, slots: Tensor) -> None:
    scores, batch = _by_block(checker), checker.batch
    is_unseen = torch.ones_like(scores[:, :, 0], dtype=torch.bool).scatter_(
        1, _drawn(batch)[checker.rows].long(), False
    )
    positions = best_positions(scores.masked_fill(is_unseen[:, :, None], -math.inf).flatten(1), batch.case.k)
    expected = batch.slots(positions.clamp(min=0), checker.rows).masked_fill(positions < 0, -1)
    require(slots[checker.rows, : expected.shape[1]] == expected, checker.rows, "is not the top k of its candidates")


CANDIDATE_CONTENDERS = (
    Contender("kvsieve-choosing", "kvsieve, with out_candidates", _choose, _check_chosen),
    Contender(
        "kvsieve-among",
        "kvsieve, among candidates",
        lambda batch: {"": _top_k(batch, candidates=_drawn(batch))},
        _check_among,
    ),
)
