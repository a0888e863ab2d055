"""What can be timed on given scores."""

from functools import partial

import torch

import kvsieve

from ..harness.case import PAGE_SIZE
from ..harness.contender import Call, Contender, shared_workspace
from . import peers
from .check import SelectionChecker
from .inputs import ScoreBatch


def _kvsieve(batch: ScoreBatch, *, own_buffers: bool = True) -> dict[str, Call]:
    out, workspace = (batch.new_picks(), shared_workspace(batch.device)) if own_buffers else (None, None)
    top_k = partial(kvsieve.topk, block_table=batch.table, page_size=PAGE_SIZE, out=out, workspace=workspace)
    return {"": lambda scores: top_k(scores, batch.case.k, batch.seq_lens)}


def _kvsieve_minimax(batch: ScoreBatch) -> dict[str, Call]:
    arguments = peers.minimax_arguments(batch)
    return {"": lambda scores: kvsieve.minimax_decode_topk_page_table(scores, *arguments)}


def _torch(batch: ScoreBatch) -> dict[str, Call]:
    return {"": lambda scores: torch.topk(scores, batch.case.k, sorted=False).indices}


_topk = partial(Contender, jobs=("topk",))
_minimax = partial(Contender, check=SelectionChecker.block_pages, jobs=("minimax",))

SELECTION_CONTENDERS = (
    _topk("kvsieve-topk", "kvsieve.topk", _kvsieve, SelectionChecker.exact_slots),
    _topk("torch-topk", "torch.topk", _torch, SelectionChecker.best_in_any_order),
    _topk("sglang-v2", "SGLang's top-k v2", peers.sglang_v2, SelectionChecker.best_slots, ("sglang",)),
    _minimax("kvsieve-minimax", "kvsieve, MiniMax", _kvsieve_minimax),
    _minimax("sglang-minimax", "SGLang, MiniMax", peers.sglang_minimax, peer_modules=("sglang",)),
)
