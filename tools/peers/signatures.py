"""Compares a call in a peer's source, which is parsed and never run, with one of ours."""

import ast
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    defaults: dict[str, str | None]  # every named parameter, with its default as source text; None if it has none
    catch_alls: frozenset[str] = frozenset()  # "*" and "**"


def drift(theirs: ast.Module, name: str, ours: Callable[..., Any], known_defaults: Mapping[str, str]) -> list[str]:
    """Each way in which a call that suits their `name` would fail on ours, or mean something else there.

    Args:
        name: a function, a dataclass, or "Class.method".
        known_defaults: by parameter, defaults of theirs that are spelled otherwise than ours and mean the same.
    """
    definition = _find(theirs, name)
    if definition is None:
        return ["they no longer have it there"]
    if not isinstance(definition, (ast.FunctionDef, ast.ClassDef)):
        return []  # bound from compiled code, whose parameters the source does not show
    signature = _read_fields(definition) if isinstance(definition, ast.ClassDef) else _read_function(definition)
    return list(_differences(signature, _inspect(ours), getattr(ours, "orders", ()), known_defaults))


def _differences(
    theirs: Signature, ours: Signature, orders: tuple[Mapping[str, object], ...], known_defaults: Mapping[str, str]
) -> Iterator[str]:
    for name, default in theirs.defaults.items():
        if name not in ours.defaults:
            yield f"we lack `{name}`"
        elif default is not None and default not in (ours.defaults[name], known_defaults.get(name)):
            here = "has none" if ours.defaults[name] is None else f"is {ours.defaults[name]}"
            yield f"the default of `{name}` is {default}, and ours {here}"
    for name, default in ours.defaults.items():
        if default is None and name not in theirs.defaults:
            yield f"we need `{name}`, which they lack"
    for stars in sorted(theirs.catch_alls - ours.catch_alls):
        yield f"they take any `{stars}` arguments, and we do not"

    def agreeing(order: tuple[str, ...]) -> int:
        return next((i for i, name in enumerate(theirs.positional) if order[i : i + 1] != (name,)), len(order))

    nearest = max((ours.positional + tuple(order) for order in orders or [()]), key=agreeing)
    if nearest[: len(theirs.positional)] != theirs.positional:
        place = agreeing(nearest)
        here = f"`{nearest[place]}`" if place < len(nearest) else "none"
        yield f"their argument {place + 1} is `{theirs.positional[place]}`, and ours is {here}"


def _find(scope: ast.AST, name: str) -> ast.AST | None:
    """The last definition, as overloads come first. A peer may define its calls under `try` or in a function."""
    owner, _, member = name.rpartition(".")
    if owner:
        found = _find(scope, owner)
        return _find(found, member) if isinstance(found, ast.ClassDef) else None
    definitions, assignments = [], []
    for node in _outside_classes(scope):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == name:
            definitions.append(node)
        elif isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
            assignments.append(node.value)
    if definitions:
        return definitions[-1]
    if not assignments:  # vLLM binds some compiled calls by passing their names to a function
        arguments = (argument for node in ast.walk(scope) if isinstance(node, ast.Call) for argument in node.args)
        return next((node for node in arguments if isinstance(node, ast.Constant) and node.value == name), None)
    value = assignments[-1]
    return _find(scope, value.id) if isinstance(value, ast.Name) and value.id != name else value


def _outside_classes(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        yield node
        if isinstance(node, (ast.stmt, ast.ExceptHandler)) and not isinstance(node, ast.ClassDef):
            yield from _outside_classes(node)


def _read_function(function: ast.FunctionDef) -> Signature:
    arguments = function.args
    positional = [argument.arg for argument in arguments.posonlyargs + arguments.args]
    values = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    names = positional + [argument.arg for argument in arguments.kwonlyargs]
    defaults = {name: _text(value) for name, value in zip(names, values, strict=True)}
    stars = {stars for stars, argument in (("*", arguments.vararg), ("**", arguments.kwarg)) if argument}
    return _without_receiver(positional, defaults, stars)


def _read_fields(dataclass: ast.ClassDef) -> Signature:
    fields = [node for node in dataclass.body if isinstance(node, ast.AnnAssign)]
    defaults = {ast.unparse(field.target): _text(field.value) for field in fields}
    return Signature(tuple(defaults), defaults)


def _text(default: ast.expr | None) -> str | None:
    return None if default is None else ast.unparse(default)


def _inspect(function: Callable[..., Any]) -> Signature:
    positional, defaults, stars = [], {}, set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            stars.add("*" if parameter.kind == parameter.VAR_POSITIONAL else "**")
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            positional.append(name)
        default = parameter.default
        text = f"{type(default).__name__}.{default.name}" if isinstance(default, enum.Enum) else repr(default)
        defaults[name] = None if default is parameter.empty else text
    return _without_receiver(positional, defaults, stars)


def _without_receiver(positional: list[str], defaults: dict[str, str | None], stars: set[str]) -> Signature:
    if positional[:1] in (["self"], ["cls"]):
        del defaults[positional.pop(0)]
    return Signature(tuple(positional), defaults, frozenset(stars))
