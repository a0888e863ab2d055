"""Compares the signatures in kvsieve.compat with the peers', and exits with 1 if one has drifted.

No peer is imported, so it needs no GPU. It exits with 2 if a peer cannot be had.
"""

import argparse
import ast
import importlib
import importlib.metadata
import operator
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from originals import NOT_COMPARED, ORIGINALS
from signatures import drift

PACKAGES = tuple(dict.fromkeys(original.package for original in ORIGINALS))

Release = tuple[str, dict[str, bytes]]  # a version, and those of the originals' files that it has


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", metavar="PACKAGE[==VERSION]", help=f"by default {', '.join(PACKAGES)}")
    parser.add_argument("--installed", action="store_true", help="read the installed peers, and download none")
    options = parser.parse_args(arguments)
    for peer in options.peers:
        match = re.fullmatch(r"([\w-]+)(==[\w.+]+)?", peer)
        if match is None or match[1] not in PACKAGES or (match[2] and options.installed):
            parser.error(f"got {peer!r}, expected one of {', '.join(PACKAGES)}; without --installed, ==VERSION too")

    installed = [name for name in PACKAGES if list(importlib.metadata.distributions(name=name))]
    peers = options.peers or (installed if options.installed else PACKAGES)
    if not peers:
        parser.error("no peer is installed")
    status = 0
    for peer in peers:
        package = peer.partition("==")[0]
        try:
            version, files = _installed(package) if options.installed else _downloaded(package, peer)
        except (importlib.metadata.PackageNotFoundError, subprocess.CalledProcessError):
            print(f"{peer}: {'is not installed' if options.installed else 'pip could not download it'}")
            status = 2
            continue
        problems = list(_problems(package, files))
        print(f"{package} {version}: {'DRIFT' if problems else 'agrees'}", *problems, sep="\n  ", flush=True)
        status = max(status, int(bool(problems)))
    for reason, names in NOT_COMPARED.items():
        print(f"not compared, as {reason}: {', '.join(names)}")
    return status


def _problems(package: str, files: dict[str, bytes]) -> Iterator[str]:
    for original in ORIGINALS:
        if original.package != package:
            continue
        if original.path not in files:
            yield f"{original.path} is gone, which held {', '.join(original.names)}"
            continue
        try:
            theirs = ast.parse(files[original.path])
        except SyntaxError as error:
            yield f"{original.path} cannot be read by this Python: {error}"
            continue
        ours = importlib.import_module(f"kvsieve.compat.{original.module}")
        for name in original.names:
            for problem in drift(theirs, name, operator.attrgetter(name)(ours), original.known_defaults):
                yield f"{name} in {original.path}: {problem}"


def _paths(package: str) -> set[str]:
    return {original.path for original in ORIGINALS if original.package == package}


def _installed(package: str) -> Release:
    distribution = importlib.metadata.distribution(package)
    files = {path: Path(str(distribution.locate_file(path))) for path in _paths(package)}
    return distribution.version, {path: file.read_bytes() for path, file in files.items() if file.is_file()}


def _downloaded(package: str, requirement: str) -> Release:
    """Only a wheel will do, since pip would run a source archive's build. The newest may ask for a later Python."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--dest", folder]
        subprocess.run([*pip, "--no-deps", "--only-binary=:all:", "--ignore-requires-python", requirement], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            files = {path: archive.read(path) for path in _paths(package).intersection(archive.namelist())}
        return wheel.name.split("-")[1], files


if __name__ == "__main__":
    sys.exit(main())
