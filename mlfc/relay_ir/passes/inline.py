"""Computes a map where it is read, instead of storing it, if that repeats no work."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from mlfc.relay_ir.graph import Graph, Node, merge_origins
from mlfc.relay_ir.tensors.operations import MAX_OPERANDS
from mlfc.tir.analysis.patterns import (
    MAX_DIVISION_DEPTH,
    as_contraction,
    division_depth,
    iteration_count,
    nesting,
    reads_affinely,
    reads_in_place,
)
from mlfc.tir.expr import Buffer, Expr, Load
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Map, Reduce, Stage, element_of
from mlfc.tir.visit import node_count

_MAX_NODES = 160
"""Bounds the size of an expression, and with it compile time."""
_MAX_NESTING = {None: 32, ("exp", "log", "pow", "tanh", "erf"): 4}
"""Bounds the depth of recursion: for all primitives, and for those that can become polynomials."""


def inline_maps(graph: Graph) -> Graph:
    """The graph with each map that suits its only reader written into that reader.

    Readers are settled first, so a value whose uses have met in one stage has one reader.
    """
    nodes: list[Node] = []
    readers: dict[Buffer, set[int]] = defaultdict(set)
    reductions = _latest_reductions(graph)
    for node in reversed(graph.nodes):
        stage, at = node.stage, len(nodes)
        users = [n for buffer in stage.outputs for n in readers[buffer]]
        if (
            len(users) == 1
            and stage.output not in graph.results
            and not _is_better_as_epilogue(stage, nodes[users[0]].stage, reductions)
            and _fits(stage, nodes[users[0]].stage)
        ):
            at = users[0]
            reader = nodes[at]
            inlined = reader.stage.map_loads(partial(_expand, stage))
            nodes[at] = Node(inlined.simplified(), merge_origins([node, reader]), reader.fault)
        else:
            nodes.append(node)
        for buffer in nodes[at].stage.inputs:
            readers[buffer].add(at)
    return replace(graph, nodes=tuple(reversed(nodes)))


def _latest_reductions(graph: Graph) -> dict[Buffer, int]:
    """For each result of a reduction, or of maps that follow one in place, that one's position."""
    found: dict[Buffer, int] = {}
    for position, node in enumerate(graph.nodes):
        stage = node.stage
        if isinstance(stage, Reduce):
            found |= dict.fromkeys(stage.outputs, position)
        elif isinstance(stage, Map):
            sources = (x.buffer for x in stage.loads if reads_in_place(stage, x))
            own = [found[x] for x in sources if x in found and len(graph.readers[x]) == 1]
            found |= {stage.output: max(own)} if own else {}
    return found


def _is_better_as_epilogue(stage: Stage, reader: Stage, reductions: dict[Buffer, int]) -> bool:
    """Whether inlining would store a reduction's raw results, to the cost of their reader."""
    if not isinstance(stage, Map) or stage.output not in reductions:
        return False
    if not isinstance(reader, Map):
        return True
    if all(x.dtype.bytes <= stage.output.dtype.bytes for x in stage.inputs):
        return False
    # The map narrows, so it may move only to where it still runs as that reduction's epilogue.
    in_place = [x.buffer for x in reader.loads if reads_in_place(reader, x)]
    latest = max(reductions.get(x, -1) for x in (stage.output, *in_place))
    return stage.output not in in_place or latest != reductions[stage.output]


def _expand(stage: Stage, load: Load) -> Expr:
    return element_of(stage, load.indices) if load.buffer is stage.output else load


def _fits(stage: Stage, reader: Stage) -> bool:
    uses = [load for load in reader.loads if load.buffer in stage.outputs]
    if not isinstance(stage, Map) or len(uses) != 1 or as_contraction(reader):
        return False
    if isinstance(reader, Procedure):
        return False
    # A concatenation or a padding is larger than its operand, yet reads each element once.
    spanned = all(axis in uses[0].vars for axis in reader.axes if axis.extent > 1)
    once = spanned and isinstance(reader, Map) and reads_affinely(reader, uses[0])
    depths = division_depth(stage), division_depth(reader)
    return (
        (once or iteration_count(reader) <= stage.output.size)
        and len({*stage.inputs, *reader.inputs}) - 1 <= MAX_OPERANDS
        and node_count(*stage.exprs, *reader.exprs) <= _MAX_NODES
        and all(nesting(stage, x) + nesting(reader, x) <= n for x, n in _MAX_NESTING.items())
        and (0 in depths or sum(depths) <= MAX_DIVISION_DEPTH)
    )
