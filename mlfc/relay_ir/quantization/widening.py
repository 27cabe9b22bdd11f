"""Lets integer sums read narrow tensors, and widen each element as they go."""

from dataclasses import replace

from mlfc.relay_ir.graph import Graph, Node
from mlfc.tir.analysis.patterns import is_view, reads_in_place
from mlfc.tir.dtype import INT32
from mlfc.tir.expr import Buffer, Expr, Load, Op, cast
from mlfc.tir.stage import Map, Reduce


def sink_widening(graph: Graph) -> Graph:
    """The graph with its reductions reading narrow integers, and casting each to int32 themselves.

    That is the form that dot-product instructions serve, and it keeps weights narrow.
    """
    narrow: dict[Buffer, Buffer] = {}
    nodes: list[Node] = []

    def widened(load: Load) -> Expr:
        source = narrow.get(load.buffer)
        return cast(source[load.indices], INT32) if source else load

    for node in graph.nodes:
        match stage := node.stage:
            case Map(values=(Op("cast", (Load() as x,)),)) if stage.output.dtype == INT32:
                small = x.dtype.kind in ("int", "uint") and x.dtype.bits < 32
                if small and reads_in_place(stage, x):
                    narrow[stage.output] = x.buffer
            case Map(values=(Load() as x,)) if x.buffer in narrow and is_view(stage):
                element = narrow[x.buffer][x.indices]
                output = narrow[stage.output] = replace(stage.output, dtype=element.dtype)
                nodes.append(node.with_stage(replace(stage, outputs=(output,), values=(element,))))
            case Reduce() if not narrow.keys().isdisjoint(stage.inputs):
                node = node.with_stage(stage.map_loads(widened))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
