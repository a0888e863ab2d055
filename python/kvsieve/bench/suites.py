"""The registry of suites. To add one, decorate a function that yields its cases with `@suite`, in a module below."""

from . import scaling, untuned
from .attention import suites as attention
from .distributed import suites as distributed
from .harness.suite import Suite
from .indexer import suites as indexer
from .model import suites as model
from .prepare import suites as prepare
from .selection import suites as selection
from .sparse import suites as sparse
from .swap import suites as swap

__all__ = ["GROUPS", "SUITES", "Suite"]

SUITES = {
    member.name: member
    for module in (indexer, untuned, prepare, selection, attention, sparse, scaling, swap, model, distributed)
    for member in vars(module).values()
    if isinstance(member, Suite)
}

GROUPS = {
    # What docs/performance.md shows. The most important come first, so that a run which is cut short has them.
    "published": (
        *("decode", "prefill", "speculative", "sparse_decode", "sparse_prefill", "sparse_step", "topk", "minimax"),
        *("prefix", "untuned", "fp4", "mla_long", "swap", "distributed", "prepare_large", "portable", "hard"),
        *("cpu", "topk_cpu", "mla_cpu", "sparse_cpu", "transformers_time", "transformers_memory"),
    ),
}
