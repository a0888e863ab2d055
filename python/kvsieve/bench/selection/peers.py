"""SGLang's selection kernels, each with its tables and plans made outside the timed region."""

from importlib import import_module

import torch
from torch import Tensor

from ..harness.case import PAGE_SIZE
from ..harness.contender import Call
from ..harness.peers import sglang_topk
from .inputs import BLOCK_SIZE, ScoreBatch


def sglang_v2(batch: ScoreBatch) -> dict[str, Call]:
    ops = sglang_topk()
    out, plan = batch.new_picks(), ops.plan_topk_v2(batch.seq_lens)

    def select(scores: Tensor) -> Tensor:
        ops.topk_transform_paged_v2(scores, batch.seq_lens, batch.table, out, PAGE_SIZE, plan)
        return out

    return {"": select}


def minimax_arguments(batch: ScoreBatch) -> tuple[Tensor, Tensor, Tensor, int, int, int]:
    """Those that follow the scores in `minimax_decode_topk_page_table`, SGLang's and ours."""
    slot_ids = torch.arange(batch.rows, device=batch.device)
    return batch.seq_lens, batch.slot_table(), slot_ids, BLOCK_SIZE, batch.case.k, PAGE_SIZE


def sglang_minimax(batch: ScoreBatch) -> dict[str, Call]:
    top_k = import_module("sglang.kernels.ops.attention.minimax_decode_topk").minimax_decode_topk_page_table
    arguments = minimax_arguments(batch)
    return {"": lambda scores: top_k(scores, *arguments)}
