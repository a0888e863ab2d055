"""Digests of definitions in an installed package. Its files are parsed, and none of it is imported.

A digest covers the syntax tree without comments, docstrings or formatting, and is the same under every Python.
"""

import ast
import functools
import hashlib
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path


def digests(package: str, names: Iterable[str]) -> dict[str, str | None]:
    """Each name's digest, or None if the package does not define it.

    A name is `module`, `module:name` or `module:Class.member`. It stands for all the statements that define, assign or
    import it there, and a member also for its class's assignments to `self.member`.
    """
    spec = importlib.util.find_spec(package)
    folders = (spec.submodule_search_locations if spec else None) or []

    @functools.cache
    def parse(module: str) -> list[ast.AST]:
        paths = (Path(folder, *module.split(".")[1:]) for folder in folders)
        files = (file for path in paths for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file())
        return next(([ast.parse(file.read_bytes(), file)] for file in files), [])

    def digest(name: str) -> str | None:
        module, _, path = name.partition(":")
        nodes = parse(module)
        for part in filter(None, path.split(".")):
            nodes = [node for scope in nodes for node in _definitions(scope, part, isinstance(scope, ast.ClassDef))]
        return hashlib.sha256(_spelled(nodes).encode()).hexdigest()[:16] if nodes else None

    return {name: digest(name) for name in names}


def _definitions(scope: ast.AST, name: str, is_class: bool, in_method: bool = False) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if node.name == name and not in_method:
                yield node
            elif is_class and not isinstance(node, ast.ClassDef):
                yield from _definitions(node, name, is_class, in_method=True)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            wanted = f"self.{name}" if in_method else name
            if any(ast.unparse(part) == wanted for target in targets for part in getattr(target, "elts", [target])):
                yield node
        elif isinstance(node, ast.ImportFrom) and not in_method:
            # The other names that the statement imports do not matter.
            aliases = (alias for alias in node.names if (alias.asname or alias.name) == name)
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in aliases)
        elif not isinstance(node, ast.expr):
            yield from _definitions(node, name, is_class, in_method)


def _spelled(value: object) -> str:
    """Unlike `ast.dump`, this leaves out empty fields, of which each Python adds some."""
    if isinstance(value, ast.Constant):
        return ascii(value.value)
    if isinstance(value, ast.JoinedStr):
        # Python 3.12.1 ends some f-strings with an empty part.
        return "f" + _spelled([part for part in value.values if getattr(part, "value", None) != ""])
    if isinstance(value, ast.AST):
        fields = (f"{name}={_spelled(field)}" for name, field in ast.iter_fields(value) if field not in (None, []))
        return f"{type(value).__name__}({','.join(fields)})"
    if isinstance(value, list):
        return f"[{','.join(_spelled(item) for item in value if not _is_docstring(item))}]"
    return ascii(value)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
