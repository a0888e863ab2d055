"""What can be timed on a batch of a model with grouped-query attention."""

import kvsieve

from ..harness.contender import Call, Contender, shared_workspace
from .check import GqaChecker
from .inputs import GqaBatch


def _kvsieve(batch: GqaBatch) -> dict[str, Call]:
    result, workspace = batch.call(kvsieve, batch.layers[0]), shared_workspace(batch.device)
    outputs = {"out": result[0], "lse": result[1]} if batch.case.attends else {"out": result}
    return {"": lambda layer: batch.call(kvsieve, layer, **outputs, workspace=workspace)}


GQA_CONTENDERS = (Contender("kvsieve-gqa", "kvsieve", _kvsieve, GqaChecker.right, jobs=("gqa",)),)
