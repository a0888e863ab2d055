"""Submodules that are imported when they are first used, so that importing their package does not pay for them."""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType


def lazy_submodules(package: str) -> Callable[[str], ModuleType]:
    """Returns the package's `__getattr__`."""

    def submodule(name: str) -> ModuleType:
        if not name.isidentifier() or name.startswith("_") or importlib.util.find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return submodule
