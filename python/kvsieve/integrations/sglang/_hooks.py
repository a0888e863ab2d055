"""How the plug-in's functions take the place of SGLang's."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.plugins.hook_registry import HookType

Hook = tuple[Callable[..., Any], HookType]

_runs_stock = False
_set_aside: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()


def override(owner: object, **settings: Any) -> None:
    """Changes attributes of one of SGLang's objects, but not for `stock_kernels`."""
    _set_aside[owner] = {name: getattr(owner, name) for name in settings}
    vars(owner).update(settings)


def _change_sides() -> None:
    global _runs_stock
    _runs_stock = not _runs_stock
    for owner, settings in list(_set_aside.items()):
        override(owner, **settings)


@contextlib.contextmanager
def stock_kernels() -> Iterator[None]:
    """Lets SGLang's own code run, to compare with it. A step's metadata must be made anew on either side."""
    assert not _runs_stock
    _change_sides()
    try:
        yield
    finally:
        _change_sides()


def around(ours: Callable[..., Any]) -> Hook:
    """`ours` takes SGLang's function, and then its arguments."""

    def hook(stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return stock(*arguments, **keywords) if _runs_stock else ours(stock, *arguments, **keywords)

    return hook, HookType.AROUND


def instead(ours: Callable[..., Any]) -> Hook:
    return around(lambda _stock, /, *arguments, **keywords: ours(*arguments, **keywords))


def after(ours: Callable[..., Any]) -> Hook:
    """`ours` takes the result of SGLang's function, and then its arguments."""
    return ours, HookType.AFTER
