"""The registry of what can be timed on a batch."""

from typing import Any, get_args

from .attention.check import AttentionChecker
from .attention.contenders import ATTENTION_CONTENDERS
from .distributed.contenders import MERGE_CONTENDERS
from .gqa.contenders import GQA_CONTENDERS
from .harness.case import JobKind
from .harness.contender import Call, Contender, Result
from .harness.floor import floor
from .indexer.candidates import CANDIDATE_CONTENDERS
from .indexer.check import Checker
from .indexer.contenders import INDEXER_CONTENDERS
from .layer.contenders import LAYER_CONTENDERS
from .model.contenders import MODEL_CONTENDERS
from .prepare.contenders import PREPARE_CONTENDERS
from .selection.check import SelectionChecker
from .selection.contenders import SELECTION_CONTENDERS
from .sparse.check import SparseChecker
from .sparse.contenders import SPARSE_CONTENDERS, step_contenders
from .swap.contenders import SWAP_CONTENDERS

# By job, the main call's contender, and its checker.
_MAIN_CALLS: dict[JobKind, tuple[str, type]] = {
    "index": ("kvsieve", Checker),
    "topk": ("kvsieve-topk", SelectionChecker),
    "attention": ("kvsieve-mla", AttentionChecker),
    "sparse": ("kvsieve-sparse", SparseChecker),
}


def _default(batch: Any) -> dict[str, Call]:
    """The job's main call, without a workspace or outputs."""
    return CONTENDERS[_MAIN_CALLS[batch.case.job][0]].prepare(batch, own_buffers=False)


def _check_default(checker: object, result: Result) -> float | None:
    (check,) = (CONTENDERS[name].check for name, kind in _MAIN_CALLS.values() if type(checker) is kind)
    return check(checker, result) if check else None


CONTENDERS: dict[str, Contender] = {
    contender.name: contender
    for contender in (
        Contender("floor", "read floor", floor, None, jobs=get_args(JobKind)),
        *INDEXER_CONTENDERS,
        *CANDIDATE_CONTENDERS,
        Contender("kvsieve-default", "kvsieve, default scratch", _default, _check_default, jobs=tuple(_MAIN_CALLS)),
        *PREPARE_CONTENDERS,
        *SELECTION_CONTENDERS,
        *ATTENTION_CONTENDERS,
        *SPARSE_CONTENDERS,
        *GQA_CONTENDERS,
        *LAYER_CONTENDERS,
        *SWAP_CONTENDERS,
        *MODEL_CONTENDERS,
        *MERGE_CONTENDERS,
    )
}
CONTENDERS |= {contender.name: contender for contender in step_contenders(CONTENDERS)}
