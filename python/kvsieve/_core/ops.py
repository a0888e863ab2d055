"""The way of every call but a plain eager one: it is checked, and goes through the op `torch.ops.kvsieve.<name>`.

Tracers, autograd and tensor subclasses then see it. Ops write to tensors that they are given, and return nothing.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from kvsieve._core.arguments import as_float, as_int, check_tensors
from kvsieve._core.autograd import forbid_gradients
from kvsieve._core.compiling import is_symbolic, write_through_dtype_views
from kvsieve._core.parameters import Parameter, schema
from kvsieve._core.registry import op

Function = Callable[..., Any]


class Rule(NamedTuple):
    """A function of some of a call's values, which its parameters name."""

    function: Function
    names: tuple[str, ...]

    @staticmethod
    def of(function: Function) -> "Rule":
        return Rule(function, tuple(inspect.signature(function).parameters))


class Op:
    """`run` is the op's implementation, and each of `results` allocates the output of its name."""

    def __init__(
        self, name: str, parameters: tuple[Parameter, ...], results: Mapping[str, Rule], run: Function
    ) -> None:
        self.name, self.parameters, self.results, self.run = name, parameters, results, run
        self.op = op(name, schema(parameters), run)
        if any(parameter.kind == "float" for parameter in parameters):
            # A graph cannot pass a varying float to an op, and a CUDA graph would keep the first.
            self.symbolic_op = op(
                f"{name}.symbolic",
                schema(parameters, float_type="Tensor"),
                self._run_with_scalars,
                tags=(torch.Tag.cudagraph_unsafe,),
            )

    def checked(self, *arguments: Any) -> dict[str, Any]:
        """Raises for an argument of the wrong kind, and returns them all by name, with numbers as Python's own."""
        values = {}
        for parameter, value in zip(self.parameters, arguments, strict=True):
            if parameter.kind == "bool":
                value = bool(value)
            elif value is None and (parameter.is_optional or parameter.name in self.results):
                pass
            elif parameter.kind == "Tensor":
                check_tensors(self.name, (parameter.label,), (value,))
            elif parameter.kind == "str":
                if not isinstance(value, str):
                    raise TypeError(f"{self.name}: {parameter.label} has type {type(value).__name__}, expected a str")
            else:
                value = (as_int if parameter.kind == "int" else as_float)(self.name, parameter.label, value)
            values[parameter.name] = value
        return values

    def dispatch(self, *arguments: Any) -> tuple[Any, ...]:
        """Returns the results."""
        values = self.checked(*arguments)
        for output, rule in self.results.items():
            if values[output] is None:
                values[output] = rule.function(*[values[name] for name in rule.names])
        tensors = [(p, values[p.name]) for p in self.parameters if p.kind == "Tensor" and values[p.name] is not None]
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
        return tuple(values[output] for output in self.results)

    def _run_with_scalars(self, *arguments: Any) -> None:
        pairs = zip(self.parameters, arguments, strict=False)  # the dispatcher leaves out trailing defaults
        self.run(*(value.item() if p.kind == "float" and value is not None else value for p, value in pairs))
