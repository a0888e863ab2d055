"""Reads FlashInfer-Bench's definitions, and finds the solution that computes each."""

import inspect
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from kvsieve.integrations.flashinfer_bench import solutions

Solver = Callable[..., None]

OP_TYPES = ("dsa_paged", "mla_paged", "mla_ragged")  # a definition of any other is not of kvsieve's field

# A definition's name tells what it computes, and its arguments tell which of the solvers takes them.
_SOLVERS: dict[str, tuple[Solver, ...]] = {
    "dsa_topk_indexer_fp8_": (solutions.indexer,),
    "dsa_sparse_attention_": (solutions.sparse_attention,),
    "mla_paged_decode_": (solutions.decode, solutions.paged_decode),
    "mla_paged_prefill_causal_": (solutions.prefill, solutions.paged_prefill),
}
_FILE_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
_MAX_TRIAL_ELEMENTS = 1 << 24


class UnsolvedError(Exception):
    """Says why kvsieve has no solution for a definition."""


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None  # a name stands for a size that varies; None for a scalar


@dataclass(frozen=True)
class Definition:
    name: str
    op_type: str
    arguments: tuple[Argument, ...]  # the inputs, then the outputs


def read_definition(path: Path) -> Definition | None:
    """None if its op_type is not one of OP_TYPES."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        if fields["op_type"] not in OP_TYPES:
            return None
        if not _FILE_NAME.fullmatch(fields["name"]):
            raise ValueError(f"its name is {fields['name']!r}, expected letters, digits, '_', '.' and '-'")
        sizes = {name: int(axis["value"]) if axis["type"] == "const" else name for name, axis in fields["axes"].items()}
        arguments = tuple(
            Argument(
                name,
                str(spec["dtype"]),
                None if spec["shape"] is None else tuple(sizes[axis] for axis in spec["shape"]),
            )
            for name, spec in (*fields["inputs"].items(), *fields["outputs"].items())
        )
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a FlashInfer-Bench definition: {problem}") from error
    return Definition(fields["name"], fields["op_type"], arguments)


def find_solver(definition: Definition) -> Solver:
    """Raises UnsolvedError if there is none."""
    family = next((solvers for prefix, solvers in _SOLVERS.items() if definition.name.startswith(prefix)), None)
    if family is None:
        raise UnsolvedError("kvsieve has no such operation")
    names = [argument.name for argument in definition.arguments]
    for solver in family:
        if list(inspect.signature(solver).parameters) == names:
            _try_solver(solver, definition)
            return solver
    raise UnsolvedError(f"kvsieve has no solution that takes {names}")


def _try_solver(solver: Solver, definition: Definition) -> None:
    """Runs it on one empty request, so that the library's own checks judge the dtypes and the sizes."""
    try:
        solver(*map(_trial_value, definition.arguments))
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise UnsolvedError(str(error)) from error


def _trial_value(argument: Argument) -> torch.Tensor | float:
    if argument.shape is None:
        return 1.0
    dtype = getattr(torch, argument.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsolvedError(f"{argument.name} has dtype {argument.dtype!r}, which kvsieve does not take")
    varying = 2 if argument.name.endswith("_indptr") else 1
    shape = [size if isinstance(size, int) else varying for size in argument.shape]
    if math.prod(shape) > _MAX_TRIAL_ELEMENTS:
        raise UnsolvedError(f"{argument.name} has shape {list(argument.shape)}, which is too large")
    return torch.zeros(shape, dtype=dtype, device="cpu")
