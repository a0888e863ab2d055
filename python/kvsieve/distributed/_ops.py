"""The compiled merge, as a plain function and as the op `torch.ops.kvsieve.merge_candidates`."""

from torch import Tensor, get_num_threads

from kvsieve._library import LIBRARY
from kvsieve._ops import op

_merge_candidates = LIBRARY.merge_candidates


@op(
    "(Tensor positions, Tensor scores, Tensor lengths, Tensor slots, SymInt rank, SymInt? interleave, "
    "Tensor(a!) out, Tensor(b!) out_counts, Tensor(c!) out_positions, Tensor(d!)? out_scores) -> ()"
)
def merge_candidates(*arguments: Tensor | int | None) -> None:
    _merge_candidates(*arguments, get_num_threads())
