"""What the calls do while `torch.compile` traces them. Only then are the compiler's slow modules imported."""

import operator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, Node

_BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)  # a cache may have any of them


def is_symbolic(value: float) -> bool:
    """Whether the graph is to serve any value of this float."""
    if not is_dynamo_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def write_through_dtype_views() -> None:
    """Gives the op that was just traced the pool itself, where its cache is a view of one in another dtype of bytes.

    The compiler cannot write through such a view. It would copy the whole pool out and back.
    """
    from torch._dynamo.comptime import comptime

    comptime(_replace_cache)


def _replace_cache(context: Any) -> None:
    graph = context.graph()
    call = next(iter(reversed(graph.nodes)))
    for index, argument in enumerate(call.target._schema.arguments):
        if argument.name == "cache" and argument.is_write:
            with graph.inserting_before(call):
                call.update_arg(index, _in_own_dtype(graph, call.args[index]))


def _in_own_dtype(graph: Graph, node: Node) -> Node:
    """The same chain of views, without those that change the dtype."""
    is_view = node.target is operator.getitem or (node.op == "call_method" and not str(node.target).endswith("_"))
    parent = node.args[0] if is_view else None
    if not isinstance(parent, Node):
        return node
    view, source = node.meta.get("example_value"), parent.meta.get("example_value")
    if not (isinstance(view, torch.Tensor) and isinstance(source, torch.Tensor) and source.dtype in _BYTE_DTYPES):
        return node
    if view.untyped_storage()._cdata != source.untyped_storage()._cdata or view.dtype not in _BYTE_DTYPES:
        return node
    pool = _in_own_dtype(graph, parent)
    if view.dtype != source.dtype:
        return pool
    return node if pool is parent else graph.node_copy(node, lambda used: pool if used is parent else used)
