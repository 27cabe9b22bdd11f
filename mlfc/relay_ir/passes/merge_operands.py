"""Fits each procedure to an executor that passes a kernel only a few tensors.

Operands of one type go end to end in one buffer. That costs a copy, unless they are constants.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from mlfc.relay_ir.graph import Graph, Node
from mlfc.relay_ir.passes.dead_code import remove_dead_code
from mlfc.relay_ir.passes.fold_constants import fold_constants
from mlfc.relay_ir.tensors.operations import MAX_OPERANDS, concatenate, reshape
from mlfc.relay_ir.tensors.tensor import GraphBuilder, Tensor
from mlfc.tir.expr import Buffer, Load
from mlfc.tir.indexing import offset_of
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Map, make_axes, positions
from mlfc.tir.stmt import map_elements


def merge_operands(graph: Graph) -> Graph:
    """The graph with no procedure that has more inputs and outputs than any other kernel."""
    nodes = tuple(new for node in graph.nodes for new in _fitted(node, graph))
    if nodes == graph.nodes:
        return graph
    return remove_dead_code(fold_constants(replace(graph, nodes=nodes)))


def _fitted(node: Node, graph: Graph) -> Iterator[Node]:
    stage = node.stage
    excess = len(stage.inputs) + len(stage.outputs) - (MAX_OPERANDS + 1)
    if not isinstance(stage, Procedure) or excess <= 0:
        yield node
        return
    groups: dict[object, list[Buffer]] = defaultdict(list)
    for x in (*stage.inputs, *stage.outputs):
        groups[x.dtype, x in graph.constants, x in stage.outputs].append(x)
    places: dict[Buffer, tuple[Buffer, int]] = {}
    for group in sorted(groups.values(), key=lambda x: x[0] not in graph.constants):
        if excess > 0 and len(group) > 1:
            excess -= len(group) - 1
            *starts, size = accumulate((x.size for x in group), initial=0)
            whole = Buffer("merged", (size,), group[0].dtype)
            if group[0] in stage.inputs:
                with GraphBuilder().active() as builder:
                    whole = concatenate([reshape(Tensor(x), [x.size]) for x in group], 0).buffer
                yield from (node.with_stage(x.stage) for x in builder.finish({}).nodes)
            places |= {x: (whole, start) for x, start in zip(group, starts, strict=True)}

    def moved(load: Load) -> Load:
        if load.buffer not in places:
            return load
        whole, start = places[load.buffer]
        return whole[offset_of(load) + start]

    outputs = dict.fromkeys(places[x][0] if x in places else x for x in stage.outputs)
    yield node.with_stage(Procedure(tuple(outputs), (), (), map_elements(stage.body, moved)))
    for output in filter(places.__contains__, stage.outputs):
        axes = make_axes(output.shape)
        yield node.with_stage(Map((output,), axes, (moved(output[positions(axes)]),)))
