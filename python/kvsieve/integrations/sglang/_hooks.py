"""How the plug-in's functions take the place of SGLang's."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

Hook = tuple[Callable[..., Any], HookType]
# It runs before the pools are sized and the attention back ends are made.
MODEL_LOADED = "sglang.srt.model_executor.model_runner.ModelRunner._prepare_loaded_model"

_runs_stock = False
_applied: set[str] = set()
_set_aside: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()


def apply_late(hooks: Mapping[str, Hook]) -> None:
    """For a model's own modules, which read settings as they are imported and have needs of their own."""
    for target, (hook, kind) in hooks.items():
        if target not in _applied:
            HookRegistry._apply_target(target, [(kind, hook, None)])
            _applied.add(target)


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
