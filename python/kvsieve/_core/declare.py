"""Gives a public call its body.

The library declares a call's parameters, and Python its public signature and docstring. They are matched by name, and a
name that only one side has fails the import. A plain eager call skips PyTorch's dispatcher, and looks closely at its
arguments only if it fails. The code is generated, as a dataclass's is, because a loop over the arguments would take
microseconds.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kvsieve._core.library import LIBRARY
from kvsieve._core.ops import Function, Op, Rule
from kvsieve._core.parameters import defaults, parameters_of

_Public = TypeVar("_Public", bound=Function)

Derived = Mapping[str | tuple[str, ...], Function]

# What the generated code may use. The underscores keep these names apart from a call's own.
_SCOPE = {
    "_Tensor": Tensor,
    "_NoTorchFunction": torch._C.DisableTorchFunction,
    "_Parameter": torch.nn.Parameter,
    "_UntypedStorage": torch.UntypedStorage,
    "_any_is_negated": LIBRARY.any_is_negated,
    "_any_requires_grad": LIBRARY.any_requires_grad,
    "_forward_ad": forward_ad,
    "_has_dispatch_mode": torch._C._len_torch_dispatch_stack,
    "_has_function_mode": torch._C._is_torch_function_mode_enabled,
    "_increment_version": torch._C._increment_version,
    "_is_compiling": torch.compiler.is_dynamo_compiling,
    "_is_grad_enabled": torch.is_grad_enabled,
    "_is_tracing": torch._C._is_tracing,
}
_IS_PLAIN = {
    "Tensor": "type({0}) is _Tensor or type({0}) is _Parameter",
    "int": "type({0}) is int",
    "float": "type({0}) is float",
    "str": "type({0}) is str",
}


def declare(
    derived: Derived | None = None,
    *,
    results: Mapping[str, Function] | None = None,
    scratch_bytes: Function | None = None,
    returns: Function | None = None,
    labels: Mapping[str, str] | None = None,
) -> Callable[[_Public], _Public]:
    """Decorates a function that has only a docstring. It then runs the library's call of its name, which becomes an op.

    The functions below get the values that their parameters name. The value `call` is the call's name. `results` and
    `scratch_bytes` may name only the library's parameters.

    Args:
        derived: computes the values of these names, in order, where the library's parameters are not the public ones. A
            function for no names is a check, and runs unless its values are all None.
        results: allocates each of these outputs if it is None.
        scratch_bytes: what the call needs on a GPU if it has no workspace.
        returns: what the call returns. By default that is the results, in a tuple if there are several.
        labels: what messages call one of the library's parameters, where that is not its name.
    """

    def decorate(public: _Public) -> _Public:
        writer = _Writer(public.__name__, labels or {})
        return cast(_Public, writer.call(public, derived or {}, results or {}, scratch_bytes, returns))

    return decorate


def bind(name: str) -> Callable[..., None]:
    """The library's call with keyword arguments, for one that writes nothing and so is no op. It checks no kinds."""
    writer = _Writer(name, {})
    return writer.define(name, f"*, {writer.names}", [f"_library_call({writer.names})"])


def _indented(*lines: str, levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]


class _Writer:
    """Writes the code of one call."""

    def __init__(self, name: str, labels: Mapping[str, str]) -> None:
        self.name = name
        self.parameters = parameters_of(name, labels)
        self.names = ", ".join(p.name for p in self.parameters)
        self.scope = {**_SCOPE, "_library_call": getattr(LIBRARY, name)}
        self.known: set[str] = set()  # the values that the code has so far
        self.used = {p.name for p in self.parameters}

    def call(
        self,
        public: Function,
        derived: Derived,
        results: Mapping[str, Function],
        scratch_bytes: Function | None,
        returns: Function | None,
    ) -> Function:
        signature = inspect.signature(public)
        self.known.update(signature.parameters)
        lines = [self._derivation(targets, function) for targets, function in derived.items()]
        lines += [f"{output} = None" for output in results if output not in self.known]
        self.known.update(results)
        self._require(self.used, "the library")
        for rule in (*results.values(), *([scratch_bytes] if scratch_bytes else [])):  # the op runs these too
            if others := sorted(set(Rule.of(rule).names) - {p.name for p in self.parameters}):
                raise TypeError(f"{self.name}: {rule.__name__} takes {others}, which the library does not")

        allocations = [f"if {output} is None: {output} = {self._apply(new)}" for output, new in results.items()]
        returned = self._apply(returns) if returns else ", ".join(results)
        running = self._running(scratch_bytes)
        if unused := sorted(self.known - self.used):
            raise TypeError(f"{self.name}: nothing takes {unused}")

        with_defaults = (p.name + end for p, end in zip(self.parameters, defaults(self.parameters), strict=True))
        run = self.define("run", ", ".join(with_defaults), running)
        op = Op(self.name, self.parameters, {output: Rule.of(new) for output, new in results.items()}, run)
        self.scope.update(_dispatch=op.dispatch, _check=op.checked)
        eager = [
            "try:",
            *_indented(*allocations, *running),
            "except Exception:",
            f"    _check({self.names})",
            "    raise",
        ]
        is_plain, needs_op, outputs = self._is_plain(results), self._needs_op(), f"[{', '.join(results)}]"
        # A function mode, as `torch.set_default_device` sets, would take microseconds over each look at a tensor.
        self.scope["_indirect"] = self.define(
            "indirect",
            self.names,
            [
                f"if {is_plain} and _has_function_mode():",
                "    with _NoTorchFunction():",
                f"        if not ({needs_op}):",
                *_indented(*eager, f"return {outputs}", levels=3),
                f"return _dispatch({self.names})",
            ],
        )
        lines += [
            f"if not ({is_plain}) or _has_function_mode() or {needs_op}:",
            f"    {outputs} = _indirect({self.names})",
            f"    return {returned}",
            *eager,
            f"return {returned}",
        ]
        bare = [inspect.Parameter(p.name, p.kind) for p in signature.parameters.values()]
        function = self.define(self.name, str(inspect.Signature(bare))[1:-1], lines)
        for attribute in (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__"):
            setattr(function, attribute, getattr(public, attribute))
        return function

    def define(self, name: str, signature: str, body: Iterable[str]) -> Function:
        lines = [f"def {name}({signature}):", *_indented(*body), f"return {name}"]
        source = f"def make({', '.join(self.scope)}):\n" + "\n".join(_indented(*lines))
        made: dict[str, Callable[..., Function]] = {}
        exec(compile(source, f"<kvsieve.{self.name}>", "exec"), globals(), made)
        return made["make"](**self.scope)

    def _require(self, names: set[str], taker: str) -> None:
        if missing := sorted(names - self.known):
            raise TypeError(f"{self.name}: nothing gives {missing}, which {taker} takes")

    def _apply(self, function: Function) -> str:
        """The expression that calls a rule."""
        names = Rule.of(function).names
        values = set(names) - {"call"}
        self._require(values, function.__name__)
        self.used.update(values)
        self.scope[rule := f"_rule_{len(self.scope)}"] = function
        return f"{rule}({', '.join(repr(self.name) if name == 'call' else name for name in names)})"

    def _derivation(self, targets: str | tuple[str, ...], function: Function) -> str:
        value, names = self._apply(function), (targets,) if isinstance(targets, str) else targets
        self.known.update(names)
        if names:
            return f"{', '.join(names)} = {value}"
        return f"if {' or '.join(f'{name} is not None' for name in Rule.of(function).names if name != 'call')}: {value}"

    def _is_plain(self, results: Mapping[str, Function]) -> str:
        """The condition that no compiler is tracing, and that the arguments have exactly the usual types."""
        kinds = (
            f"({f'{p.name} is None or ' * (p.is_optional or p.name in results)}{_IS_PLAIN[p.kind].format(p.name)})"
            for p in self.parameters
            if p.kind != "bool"
        )
        return f"not _is_compiling() and {' and '.join(kinds)}"

    def _needs_op(self) -> str:
        """The condition that something must see a call whose arguments are plain, or refuse it."""
        tensors = [p for p in self.parameters if p.kind == "Tensor"]
        needs_op = f"_any_is_negated({', '.join(p.name for p in tensors)}) or _has_dispatch_mode() or _is_tracing()"
        if floats := [p for p in tensors if p.is_written and p.may_hold_floats]:  # only they can need a gradient
            is_given = " or ".join(f"{p.name} is not None" if p.is_optional else "True" for p in floats)
            gradients = f"_any_requires_grad({', '.join(p.name for p in tensors if p.may_hold_floats)})"
            needs_op += f" or ({is_given}) and (_forward_ad._current_level >= 0 or _is_grad_enabled() and {gradients})"
        return needs_op

    def _running(self, scratch_bytes: Function | None) -> list[str]:
        written = [p for p in self.parameters if p.is_written and p.name != "workspace"]
        has_workspace = any(p.is_written and p.name == "workspace" for p in self.parameters)
        if has_workspace and scratch_bytes is None:
            raise TypeError(f"{self.name}: a call with a workspace needs scratch_bytes")
        lines, passed = [], self.names
        if scratch_bytes:
            first, needed = self.parameters[0].name, self._apply(scratch_bytes)
            passed += ", _is_clean, _address, _size"
            # The allocator hands it on only to later work on the same stream. Bare storage takes half a tensor's time.
            lines += [
                "_is_clean = _address = _size = 0",
                f"if {'workspace is None and ' * has_workspace}{first}.is_cuda and (_size := {needed}):",
                f"    _storage = _UntypedStorage(_size, device={first}.device)",
                "    _address = _storage.data_ptr()",
            ]
        if has_workspace:
            lines += [
                "elif workspace is not None and '_clean_version' in workspace.__dict__:",
                "    _is_clean = workspace._clean_version == workspace._version",
            ]
        lines.append(f"_library_call({passed})")

        # Autograd must learn of every write, or it would use a saved tensor that has changed.
        lines.append(f"_increment_version(({', '.join(p.name for p in written if not p.is_optional)},))")
        lines += [f"if {p.name} is not None: _increment_version(({p.name},))" for p in written if p.is_optional]
        if has_workspace:
            lines.append("if workspace is not None and not _is_clean: _increment_version((workspace,))")
        return lines
