"""The declaration of the merge."""

from kvsieve._core.ops import declare

merge_candidates = declare(
    "merge_candidates",
    "Tensor positions, Tensor scores, Tensor lengths, Tensor slots, SymInt rank, SymInt? interleave, "
    "Tensor(a!) out, Tensor(b!) out_counts, Tensor(c!) out_positions, Tensor(d!)? out_scores",
)
