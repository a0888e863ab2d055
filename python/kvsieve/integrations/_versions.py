"""The check that every integration makes before it changes anything in its host."""

import importlib.metadata
import re


class UnsupportedError(RuntimeError):
    """The host's version or configuration is not one that kvsieve supports."""


def require_version(package: str, first: str, below: str) -> None:
    """Raises UnsupportedError unless the distribution `package` is installed with first <= version < below.

    Only the release numbers count: 1.2.0rc1, 1.2.0.post1 and 1.2.0+cu130 are all 1.2.0.
    """
    supported = f"kvsieve supports {package}>={first},<{below}"
    try:
        installed = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(f"{supported}, which is not installed") from None
    if not _release(first) <= _release(installed) < _release(below):
        raise UnsupportedError(f"{supported}, but {installed} is installed")


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers without trailing zeros, so that 1.2 equals 1.2.0."""
    match = re.match(r"\d+(\.\d+)*", version)
    numbers = [int(part) for part in match[0].split(".")] if match else []
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)
