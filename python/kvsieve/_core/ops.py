"""Declares the compiled calls.

A call is declared once, by the schema of its op `torch.ops.kvsieve.<name>`. The library reads its arguments in that
order, with the workspace last. Ops write to tensors that they are given and return nothing.

A plain eager call skips PyTorch's dispatcher, and looks closely at its arguments only if it fails. Its code is
generated, as a dataclass's is, because a loop over the arguments would take microseconds. Any other call is checked
first and goes through the op, so that tracers, autograd and tensor subclasses see it.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from kvsieve._core.arguments import as_float, as_int, check_tensors
from kvsieve._core.autograd import forbid_gradients
from kvsieve._core.compiling import is_symbolic, write_through_dtype_views
from kvsieve._core.library import LIBRARY
from kvsieve._core.registry import op

Function = Callable[..., Any]

_KINDS = {"Tensor": "tensor", "int": "int", "float": "float", "bool": "bool"}


class _Parameter(NamedTuple):
    name: str
    label: str  # in messages
    kind: str
    is_optional: bool
    is_written: bool
    default: str  # such as "=None"


class _Rule(NamedTuple):
    """A function of some of a call's arguments, which its parameters name."""

    function: Function
    names: tuple[str, ...]

    @staticmethod
    def of(function: Function) -> "_Rule":
        return _Rule(function, tuple(inspect.signature(function).parameters))


def declare(
    name: str,
    schema: str,
    *,
    results: Mapping[str, Function] | None = None,
    scratch_bytes: Function | None = None,
    labels: Mapping[str, str] | None = None,
) -> Function:
    """Registers an op, and returns the function that the public call passes the schema's arguments to.

    Args:
        results: allocates each of these outputs if it is None. The function returns them, in a tuple if several.
        scratch_bytes: what the call needs on a GPU if it has no workspace.
        labels: what messages call an argument, where that is not its name.
    """
    return _Call(name, schema, results or {}, scratch_bytes, labels or {}).function


def mark_clean(workspace: Tensor) -> None:
    """Says that a workspace is zeroed. A write to it, or to a view of it, changes its version and so ends the mark."""
    workspace.__dict__["_clean_version"] = workspace._version


class _Call:
    def __init__(
        self,
        name: str,
        schema: str,
        results: Mapping[str, Function],
        scratch_bytes: Function | None,
        labels: Mapping[str, str],
    ) -> None:
        self.name = name
        self.results = {output: _Rule.of(function) for output, function in results.items()}
        self.scratch = None if scratch_bytes is None else _Rule.of(scratch_bytes)
        self.parameters = tuple(
            _Parameter(
                argument.name,
                labels.get(argument.name, argument.name),
                _KINDS[str(argument.type).removeprefix("Optional[").removesuffix("]")],
                isinstance(argument.type, torch.OptionalType) or argument.name in results,
                argument.is_write,
                f"={argument.default_value}" if argument.has_default_value() else "",
            )
            for argument in torch._C.parse_schema(f"{name}({schema}) -> ()").arguments
        )
        self.function, self.run = self._generate()
        self.op = op(name, f"({schema}) -> ()", self.run)
        if any(parameter.kind == "float" for parameter in self.parameters):
            # A graph cannot pass a varying float to an op, and a CUDA graph would keep the first.
            self.symbolic_op = op(
                f"{name}.symbolic",
                f"({schema.replace('float', 'Tensor')}) -> ()",
                self._run_with_scalars,
                tags=(torch.Tag.cudagraph_unsafe,),
            )

    # Any call but a plain eager one.

    def _checked(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Raises for an argument of the wrong kind, and returns them all by name, with numbers as Python's own."""
        values = {}
        for parameter, value in zip(self.parameters, arguments, strict=True):
            if parameter.kind == "bool":
                value = bool(value)
            elif value is None and parameter.is_optional:
                pass
            elif parameter.kind == "tensor":
                check_tensors(self.name, (parameter.label,), (value,))
            else:
                value = (as_int if parameter.kind == "int" else as_float)(self.name, parameter.label, value)
            values[parameter.name] = value
        return values

    def _dispatch(self, *arguments: Any) -> Any:
        values = self._checked(arguments)
        for output, rule in self.results.items():
            if values[output] is None:
                values[output] = rule.function(*[values[name] for name in rule.names])
        tensors = [(p, values[p.name]) for p in self.parameters if p.kind == "tensor" and values[p.name] is not None]
        forbid_gradients(self.name, [value for _, value in tensors], [value for p, value in tensors if p.is_written])

        floats = [p.name for p in self.parameters if p.kind == "float" and values[p.name] is not None]
        if any(is_symbolic(values[name]) for name in floats):
            for name in floats:
                values[name] = torch.ones((), dtype=torch.float64, device="cpu") * values[name]
            self.symbolic_op(*values.values())
        else:
            self.op(*values.values())
        if is_dynamo_compiling():
            write_through_dtype_views()
        returned = tuple(values[output] for output in self.results)
        return returned[0] if len(returned) == 1 else returned

    def _run_with_scalars(self, *arguments: Any) -> None:
        pairs = zip(self.parameters, arguments, strict=False)  # the dispatcher leaves out trailing defaults
        self.run(*(value.item() if p.kind == "float" and value is not None else value for p, value in pairs))

    # The generated code.

    def _generate(self) -> tuple[Function, Function]:
        """Returns the whole call, and the op's implementation."""
        scope = {
            "plain_types": frozenset({Tensor, torch.nn.Parameter}),
            "is_dynamo_compiling": is_dynamo_compiling,
            "has_dispatch_mode": torch._C._len_torch_dispatch_stack,
            "is_tracing": torch._C._is_tracing,
            "forward_ad": forward_ad,
            "is_grad_enabled": torch.is_grad_enabled,
            "is_neg": Tensor.is_neg,
            "increment_version": torch._C._increment_version,
            "get_num_threads": torch.get_num_threads,
            "UntypedStorage": torch.UntypedStorage,
            "library_call": getattr(LIBRARY, self.name),
            "dispatch": self._dispatch,
            "check": self._checked,
            "scratch_bytes": self.scratch and self.scratch.function,
            **{f"new_{output}": rule.function for output, rule in self.results.items()},
        }
        signature = ", ".join(p.name + p.default for p in self.parameters)
        names = ", ".join(p.name for p in self.parameters)
        gradients = " or ".join(
            f"{p.name} is not None and " * p.is_optional + f"{p.name}.requires_grad"
            for p in self.parameters
            if p.kind == "tensor"
        )
        allocations = [f"if {o} is None: {o} = new_{o}({', '.join(rule.names)})" for o, rule in self.results.items()]
        lines = [
            f"def call({signature}):",
            f"    if is_dynamo_compiling() or not ({' and '.join(self._plain_conditions())}) or has_dispatch_mode() \\",
            "        or is_tracing() or forward_ad._current_level >= 0 \\",
            f"        or is_grad_enabled() and ({gradients}):",
            f"        return dispatch({names})",
            "    try:",
            *(f"        {line}" for line in (*allocations, *self._run_lines())),
            "    except Exception:",
            f"        check(({names},))",
            "        raise",
            f"    return {', '.join(self.results)}",
            f"def run({signature}):",
            *(f"    {line}" for line in self._run_lines()),
            "return call, run",
        ]
        source = f"def make({', '.join(scope)}):\n" + "".join(f"    {line}\n" for line in lines)
        made: dict[str, Callable[..., tuple[Function, Function]]] = {}
        exec(compile(source, f"<kvsieve.{self.name}>", "exec"), globals(), made)
        return made["make"](**scope)

    def _plain_conditions(self) -> list[str]:
        forms = {
            "tensor": "type({0}) in plain_types and not is_neg({0})",
            "int": "type({0}) is int",
            "float": "type({0}) is float",
        }
        return [
            (f"({{0}} is None or {forms[p.kind]})" if p.is_optional else forms[p.kind]).format(p.name)
            for p in self.parameters
            if p.kind != "bool"
        ]

    def _run_lines(self) -> list[str]:
        own = [p for p in self.parameters if p.name != "workspace"]
        has_workspace = len(own) < len(self.parameters)
        passed = [f"not not {p.name}" if p.kind == "bool" else p.name for p in own]
        lines = []
        if has_workspace or self.scratch:
            lines.append("is_clean = address = size = 0")
            passed += ["workspace" if has_workspace else "None", "get_num_threads(), is_clean, address, size"]
        else:
            passed.append("get_num_threads()")
        if self.scratch:
            first, needed = own[0].name, f"scratch_bytes({', '.join(self.scratch.names)})"
            # The allocator hands it on only to later work on the same stream. Bare storage takes half a tensor's time.
            lines += [
                f"if {'workspace is None and ' * has_workspace}{first}.is_cuda and (size := {needed}):",
                f"    storage = UntypedStorage(size, device={first}.device)",
                "    address = storage.data_ptr()",
            ]
        uses_workspace = has_workspace and self.scratch
        if uses_workspace:
            lines += [
                "elif workspace is not None and '_clean_version' in workspace.__dict__:",
                "    is_clean = workspace._clean_version == workspace._version",
            ]
        lines.append(f"library_call({', '.join(passed)})")

        # Autograd must learn of every write, or it would use a saved tensor that has changed.
        written = [p for p in own if p.is_written]
        always = [p.name for p in written if not p.is_optional or p.name in self.results]
        lines.append(f"increment_version(({', '.join(always)},))")
        lines += [f"if {p.name} is not None: increment_version(({p.name},))" for p in written if p.name not in always]
        if uses_workspace:
            lines.append("if workspace is not None and not is_clean: increment_version((workspace,))")
        return lines
