"""Writes a solution for each definition of a data set that kvsieve computes."""

import importlib.metadata
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvsieve._core.library import VERSION
from kvsieve.integrations._versions import require_version
from kvsieve.integrations.flashinfer_bench._definitions import (
    Definition,
    Solver,
    UnsolvedError,
    find_solver,
    read_definition,
)

_PACKAGE = "flashinfer-bench"
_VERSIONS = ("0.1.2", "0.2")  # the first, and the first that is not supported
_AUTHOR = "kvsieve"


@dataclass
class Export:
    """By definition name."""

    written: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason


def export(dataset: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Export:
    """Writes the solutions, and replaces those of an earlier export. No code of the data set is run.

    Args:
        dataset: a FlashInfer Trace folder, which holds `definitions`.
        output: the folder to write under; by default the data set's `solutions`, where FlashInfer-Bench looks.

    Raises:
        UnsupportedError: a version of flashinfer-bench is installed that kvsieve does not support.
        ValueError: a definition cannot be read, or kvsieve solves none. Nothing is written then.
    """
    if next(iter(importlib.metadata.distributions(name=_PACKAGE)), None) is not None:
        require_version(_PACKAGE, *_VERSIONS)
    folder = Path(dataset, "solutions") if output is None else Path(output)
    result, solutions = Export(), {}
    for definition in _read_definitions(Path(dataset, "definitions")):
        try:
            solution = _solution(definition, find_solver(definition))
        except UnsolvedError as error:
            result.left_out[definition.name] = str(error)
            continue
        path = folder / _AUTHOR / definition.op_type / definition.name / f"{solution['name']}.json"
        result.written[definition.name], solutions[path] = path, solution
    if not solutions:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in result.left_out.items())
        raise ValueError(f"dataset {str(dataset)!r} has no definition that kvsieve solves{reasons}")

    for path, solution in solutions.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(solution, indent=2) + "\n", encoding="utf-8")
    return result


def _read_definitions(folder: Path) -> list[Definition]:
    if not folder.is_dir():
        raise ValueError(f"dataset {str(folder.parent)!r} has no folder 'definitions', expected a FlashInfer Trace")
    definitions: dict[str, Definition] = {}
    for path in sorted(folder.rglob("*.json")):
        if (definition := read_definition(path)) is None:
            continue
        if definition.name in definitions:
            raise ValueError(f"{path} defines {definition.name} a second time")
        definitions[definition.name] = definition
    return list(definitions.values())


def _solution(definition: Definition, solver: Solver) -> dict[str, Any]:
    # FlashInfer-Bench tells solutions apart by their sources, so the version is part of them.
    source = f"# Exported by kvsieve {VERSION}\nfrom {solver.__module__} import {solver.__name__} as run\n"
    return {
        "name": f"{_AUTHOR}_{definition.name}",
        "definition": definition.name,
        "author": _AUTHOR,
        "description": f"Calls the installed kvsieve. Exported by version {VERSION}.",
        "spec": {
            "language": "python",
            "target_hardware": ["cuda", "cpu"],
            "entry_point": "main.py::run",
            "dependencies": ["kvsieve"],
            "destination_passing_style": True,
        },
        "sources": [{"path": "main.py", "content": source}],
    }
