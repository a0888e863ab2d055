"""Registers the ops of `torch.ops.kvsieve`."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY_OF_OPS = torch.library.Library("kvsieve", "DEF")


def op(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any] = lambda *arguments: None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """`name` may end in an overload's. `fake` gives the op's results to a tracer."""
    LIBRARY_OF_OPS.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY_OF_OPS.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvsieve::{name}", fake, lib=LIBRARY_OF_OPS)
    packet, _, overload = name.partition(".")
    registered: Callable[..., Any] = getattr(getattr(torch.ops.kvsieve, packet), overload or "default")
    return registered
