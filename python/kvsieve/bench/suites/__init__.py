"""The registry of suites. To add one, decorate a function that yields its cases with `@suite`, in a module below."""

from . import attention, distributed, indexer, model, prepare, scaling, selection, sparse, swap, untuned
from .suite import Suite

__all__ = ["SUITES", "Suite"]

SUITES = {
    member.name: member
    for module in (indexer, untuned, prepare, selection, attention, sparse, scaling, swap, model, distributed)
    for member in vars(module).values()
    if isinstance(member, Suite)
}
