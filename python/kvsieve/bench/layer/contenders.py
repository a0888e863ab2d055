"""What can be timed on a layer's batch."""

from collections.abc import Callable
from functools import partial

import torch

from ..attention.peers import is_hopper
from ..harness.contender import Call, Contender, shared_workspace
from . import glm_flash, minimax, qwen, v41, v41_peer
from .case import LayerCase
from .check import LayerChecker
from .inputs import LayerBatch

_BATCHES: dict[str, Callable[[LayerCase, torch.device], LayerBatch]] = {
    "v41": v41.V41Batch,
    "minimax": minimax.MiniMaxBatch,
    "qwen": qwen.QwenBatch,
    "glmflash": glm_flash.GlmFlashBatch,
}


def new_batch(case: LayerCase, device: torch.device) -> LayerBatch:
    return _BATCHES[case.model.name](case, device)


def _kvsieve(batch: LayerBatch) -> dict[str, Call]:
    return {"": batch.kvsieve(shared_workspace(batch.device))}


def _on_hopper(prepare: Callable[..., dict[str, Call]], batch: LayerBatch) -> dict[str, Call]:
    return prepare(batch) if is_hopper(batch.device) else {}


def _sglang(
    model: str,
    prepare: Callable[..., dict[str, Call]],
    *packages: str,
    check: Callable[..., float] = LayerChecker.right,
) -> Contender:
    return Contender(
        f"sglang-{model}-layer", "SGLang", partial(_on_hopper, prepare), check, ("sglang", *packages), jobs=("layer",)
    )


LAYER_CONTENDERS = (
    Contender("kvsieve-layer", "kvsieve", _kvsieve, LayerChecker.right, jobs=("layer",)),
    _sglang("v41", v41_peer.sglang, "deep_gemm", "flash_mla", check=v41_peer.check),
    _sglang("minimax", minimax.sglang),
    _sglang("qwen", qwen.sglang, "tilelang", "sgl_fa3"),
    _sglang("glmflash", glm_flash.sglang, "deep_gemm", "sgl_fa3"),
)
