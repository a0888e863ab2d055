"""What can be timed on a sparse attention batch, and on a step."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

import kvsieve

from ..attention.inputs import SM_SCALE
from ..harness.case import LATENT_DIM
from ..harness.contender import Call, Contender, shared_workspace
from . import few_heads, peers
from .check import SparseChecker, StepChecker
from .inputs import SparseBatch, StepBatch
from .peers import Attend
from .tokens import widened

Attender = Callable[..., Attend | None]  # does a batch's untimed work; None if it cannot run the case


def _kvsieve(batch: SparseBatch, *, own_buffers: bool = True) -> Attend:
    out, lse = batch.new_outputs() if own_buffers else (None, None)
    workspace = shared_workspace(batch.device) if own_buffers else None

    def bound(layer: Tensor) -> Callable[[Tensor, float], tuple[Tensor, Tensor]]:
        tensors, keywords = batch.arguments(layer)
        return partial(kvsieve.sparse_mla_attention, *tensors, **keywords, out=out, lse=lse, workspace=workspace)

    calls = {layer: bound(layer) for layer in batch.layers}
    return lambda layer, slots: calls[layer](slots, SM_SCALE)


def _torch(batch: SparseBatch) -> Attend | None:
    """Gathers and attends in float32, as many rows at a time as keep the temporaries bounded."""
    if batch.case.query_dim == LATENT_DIM:
        return None
    out, lse = batch.new_outputs()
    step = max((1 << 17 if batch.device.type == "cuda" else 1 << 12) // batch.case.k, 1)

    def attend(layer: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        for first in range(0, batch.rows, step):
            rows = slice(first, first + step)
            picked = layer.flatten(0, 2).index_select(0, slots[rows].clamp(min=0).flatten())
            keys = widened(picked).unflatten(0, slots[rows].shape)
            logits = ((batch.q[rows].float() * SM_SCALE) @ keys.mT).masked_fill_(slots[rows, None] < 0, -math.inf)
            out[rows] = logits.softmax(dim=2) @ keys[..., :LATENT_DIM]
            lse[rows] = logits.logsumexp(dim=2) / math.log(2)
        return out, lse

    return attend


def _alone(attender: Attender, batch: SparseBatch, **options: bool) -> dict[str, Call]:
    attend, slots = attender(batch, **options), batch.slots
    return {} if attend is None else {"": lambda layer: attend(layer, slots)}


def _after(picker: Contender, attender: Attender, batch: StepBatch) -> dict[str, Call]:
    attend = attender(batch.attention)
    if attend is None:
        return {}

    def step(pick: Call, layer: Tensor) -> tuple[Tensor, ...]:
        slots = pick(layer)
        assert isinstance(slots, Tensor)
        return slots, *attend(batch.tokens[layer], slots)

    return {algorithm: partial(step, pick) for algorithm, pick in picker.prepare(batch.indexer).items()}


_sparse = partial(Contender, check=SparseChecker.near, jobs=("sparse",))

SPARSE_CONTENDERS = (
    _sparse("kvsieve-sparse", "kvsieve.sparse_mla_attention", partial(_alone, _kvsieve)),
    _sparse("torch-sparse", "PyTorch's sparse attention", partial(_alone, _torch), slow=True),
    _sparse(
        "flashmla-sparse",
        "FlashMLA, sparse",
        partial(_alone, peers.flash_mla),
        check=SparseChecker.near_padded,
        peer_modules=("flash_mla",),
    ),
    _sparse("sglang-triton", "SGLang's Triton kernels", few_heads.sglang_triton, peer_modules=("sglang",)),
    _sparse("sglang-unions", "SGLang's Triton kernel on unions", few_heads.sglang_unions, peer_modules=("sglang",)),
    _sparse("flashinfer-sm90", "FlashInfer's sparse decode", few_heads.flashinfer_sm90, peer_modules=("flashinfer",)),
    _sparse(
        "flashinfer-p1",
        "FlashInfer's MLA on pages of one token",
        few_heads.flashinfer_token_pages,
        peer_modules=("flashinfer",),
    ),
)


def step_contenders(pickers: Mapping[str, Contender]) -> tuple[Contender, ...]:
    """Each is one of the indexer's contenders, and then attention over its picks."""
    step = partial(Contender, jobs=("step",))
    ours, chain = pickers["kvsieve"], pickers["chain"]
    return (
        step("kvsieve-step", "kvsieve, the whole step", partial(_after, ours, _kvsieve), StepChecker.exact_picks),
        step(
            "chain-step",
            "the chain + FlashMLA",
            partial(_after, chain, peers.flash_mla),
            StepChecker.near_picks_padded,
            (*chain.peer_modules, "flash_mla"),
        ),
    )
