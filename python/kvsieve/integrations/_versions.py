"""The check that every integration makes before it changes anything in its host."""

import importlib.metadata
import re
from pathlib import Path
from typing import NamedTuple

from ._digests import digests


class UnsupportedError(RuntimeError):
    """The host's version or configuration is not one that kvsieve supports."""


class Record(NamedTuple):
    """What an integration replaces or reads in its host, from the `relied_on.txt` in its folder.

    That file has `#` comments, a line `tested RELEASE...`, and a line `NAME DIGEST` for each definition.
    """

    tested: list[str]
    digests: dict[str, str]  # as in the last of the tested releases


def record_path(host: str) -> Path:
    return Path(__file__).with_name(host) / "relied_on.txt"


def read_record(host: str) -> Record:
    lines = (line.split() for line in record_path(host).read_text(encoding="utf-8").splitlines())
    entries = {words[0]: words[1:] for words in lines if words and not words[0].startswith("#")}
    return Record(entries.pop("tested"), {name: "".join(digest) for name, digest in entries.items()})


def changed_names(host: str) -> list[str]:
    """The recorded definitions that differ in the installed host, or that it lacks."""
    recorded = read_record(host).digests
    return [name for name, digest in digests(host, recorded).items() if digest != recorded[name]]


def require_host(host: str) -> None:
    """Accepts a tested release, and a later one in which all that kvsieve relies on is unchanged.

    A build such as 1.2.0+cu130 is release 1.2.0. 1.2.0rc1 and 1.2.0.post1 are other releases.

    Raises:
        UnsupportedError: for any other release, with the names of what has changed.
    """
    tested = read_record(host).tested
    installed = require_version(host, min(tested, key=_release))
    if installed.partition("+")[0] not in tested and (changed := changed_names(host)):
        raise UnsupportedError(
            f"kvsieve was tested with {host} {' and '.join(tested)}, but {installed} is installed, which changes what "
            f"kvsieve replaces or reads: {', '.join(changed)}. Install {host}=={tested[-1]}, or a later kvsieve."
        )


def require_version(package: str, first: str, below: str | None = None) -> str:
    """Returns the installed version of `package`. Raises UnsupportedError unless first <= version < below.

    Only the release numbers count: 1.2.0rc1, 1.2.0.post1 and 1.2.0+cu130 are all 1.2.0.
    """
    supported = f"kvsieve supports {package}>={first}" + (f",<{below}" if below else "")
    try:
        installed = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(f"{supported}, which is not installed") from None
    if _release(installed) < _release(first) or (below and _release(installed) >= _release(below)):
        raise UnsupportedError(f"{supported}, but {installed} is installed")
    return installed


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers without trailing zeros, so that 1.2 equals 1.2.0."""
    match = re.match(r"\d+(\.\d+)*", version)
    numbers = [int(part) for part in match[0].split(".")] if match else []
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)
