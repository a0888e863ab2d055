"""Registers the compiled calls, and allocates their scratch memory.

Each `_<family>_ops` module has one family of them, each as a plain function and as the PyTorch op
`torch.ops.kvsieve.<name>`. Ops that compute write to tensors that they are given and return nothing; the public calls
allocate.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPS = torch.library.Library("kvsieve", "DEF")


def op(schema: str, fake: Callable[..., Any] = lambda *arguments: None) -> Callable[[_Function], _Function]:
    """Registers a function as the op of its name, and leaves it as it is for direct calls."""

    def register(function: _Function) -> _Function:
        _OPS.define(function.__name__ + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _OPS.impl(function.__name__, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kvsieve::{function.__name__}", fake, lib=_OPS)
        return function

    return register


# Fresh scratch memory: its owner, which must outlive the call, its address and its bytes.
Scratch = tuple[object, int, int]
NO_SCRATCH: Scratch = (None, 0, 0)


def new_scratch(like: Tensor, size: int) -> Scratch:
    """The allocator hands it on only to later work on the same stream. Bare storage takes half a tensor's time."""
    storage = torch.UntypedStorage(size, device=like.device)
    return storage, storage.data_ptr(), size
