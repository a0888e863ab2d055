"""The read floor: a call that reads as many bytes as a batch's job must, and computes nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvsieve._calls.cache import read_pages

from ..attention.inputs import AttentionBatch
from ..distributed.inputs import MergeBatch
from ..gqa.inputs import GqaBatch
from ..indexer.inputs import Batch
from ..layer.inputs import LayerBatch
from ..model.inputs import ModelBatch
from ..prepare.inputs import PrepareBatch
from ..selection.inputs import ScoreBatch
from ..sparse.inputs import SparseBatch, StepBatch
from ..swap.inputs import SwapBatch
from .case import KEY_BYTES, PAGE_SIZE, Case
from .contender import Call

AnyBatch = (
    PrepareBatch
    | Batch
    | ScoreBatch
    | AttentionBatch
    | SparseBatch
    | StepBatch
    | SwapBatch
    | ModelBatch
    | MergeBatch
    | GqaBatch
    | LayerBatch
)

_PIECE_BYTES = PAGE_SIZE * KEY_BYTES["fp8"]


def floor(batch: AnyBatch) -> dict[str, Call]:
    case = batch.case
    if isinstance(batch, ScoreBatch):
        read = _reader(torch.arange(len(batch.pages), dtype=torch.int32, device=batch.device))
        return {"": lambda scores: read(batch.pages)}
    if case.has_prefill or isinstance(batch, PrepareBatch | ModelBatch | LayerBatch):
        return {}
    if isinstance(batch, StepBatch):
        num_bytes = case.num_scored_pages * case.page_bytes + _token_bytes(batch.attention.case)
        read = _byte_reader(batch.attention.layers, num_bytes)
        return {"": lambda layer: read(batch.tokens[layer])}
    if isinstance(batch, GqaBatch):
        return {"": _byte_reader(batch.layers, case.num_scored_pages * case.page_bytes)}
    if not isinstance(batch, Batch):
        return {"": _byte_reader(batch.layers, _token_bytes(case))}
    if case.num_scored_pages == 0:
        return {}
    if case.page_size != PAGE_SIZE:  # the kernel keeps too few bytes in flight on small pages
        return {"": _byte_reader(batch.layers, case.num_scored_pages * case.page_bytes)}
    return {"": _reader(batch.table[batch.in_use & (batch.request_lens > case.k)[:, None]])}


def _token_bytes(case: Case) -> int:
    return case.num_read_tokens * KEY_BYTES[case.format]


def _reader(page_ids: Tensor) -> Call:
    nothing = page_ids.new_empty(0)

    def read(layer: Tensor) -> Tensor:
        read_pages(layer, page_ids)
        return nothing

    return read


def _byte_reader(layers: Sequence[Tensor], num_bytes: int) -> Call:
    """Reads so many of a layer's bytes, as shuffled pages of FP8 keys: those are what the kernel can read."""
    count = layers[0].nbytes // _PIECE_BYTES
    # Strides, as there may be padding between a layer's pages.
    pieces = {layer: layer.view(torch.uint8).as_strided((count, _PIECE_BYTES), (_PIECE_BYTES, 1)) for layer in layers}
    wanted = max(num_bytes // _PIECE_BYTES, 1)
    read = _reader(torch.randperm(count, dtype=torch.int32, device=layers[0].device)[:wanted])
    return lambda layer: read(pieces[layer])
