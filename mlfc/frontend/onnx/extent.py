"""Measures a model as it will be with its functions inlined, without inlining them."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from mlfc.errors import ModelError
from mlfc.frontend.onnx.structure import Functions, called_function, subgraphs
from mlfc.support.limits import check_nesting, check_node_count


class _Extent(NamedTuple):
    nodes: int
    depth: int


def check_extent(what: str, graph: onnx.GraphProto, functions: Functions, copies: int = 1) -> None:
    """Refuses a graph that nests too deeply, or whose copies would have too many nodes."""
    known: dict[int, _Extent | None] = {}

    def of_function(function: onnx.FunctionProto, level: int) -> _Extent:
        if id(function) not in known:
            known[id(function)] = None
            known[id(function)] = measure(function.node, level)
        if (extent := known[id(function)]) is None:
            raise ModelError(f"the function {function.name} calls itself, as none may")
        return extent

    def measure(nodes: Iterable[onnx.NodeProto], level: int) -> _Extent:
        check_nesting(level)
        count = depth = 0
        for node in nodes:
            inner = [measure(body.node, level + 1) for body in subgraphs(node)]
            total = sum(x.nodes for x in inner)
            levels = max((x.depth + 1 for x in inner), default=0)
            if (function := called_function(node, functions)) is not None:
                # A graph that is given to a function may be used by any node, at any depth.
                body = of_function(function, level + 1)
                total, levels = body.nodes * (total + 1), body.depth + 1 + levels
            count, depth = count + 1 + total, max(depth, levels)
        return _Extent(count, depth)

    extent = measure(graph.node, 0)
    check_nesting(extent.depth)
    check_node_count(what, copies * extent.nodes)
