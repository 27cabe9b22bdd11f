"""Adds a long sum of floats in two rounds, because one running total loses its last digits."""

import math
from dataclasses import replace

from mlfc.relay_ir.graph import Graph
from mlfc.tir.analysis.patterns import as_contraction, row_axis
from mlfc.tir.expr import TRUE, Buffer
from mlfc.tir.indexing import ceil_div
from mlfc.tir.stage import Axis, Reduce, Stage, extents, positions

_MAX_TERMS = 1 << 12
_LANES = 16
"""A sum along a row has at least this many running totals on a core with vectors."""


def split_sums(graph: Graph) -> Graph:
    """The graph with each long sum of floats as partial sums, and a sum of those."""
    nodes = (node.with_stage(x) for node in graph.nodes for x in _rounds(node.stage, graph))
    return replace(graph, nodes=tuple(nodes))


def _rounds(stage: Stage, graph: Graph) -> list[Stage]:
    if not isinstance(stage, Reduce) or stage.reducer != "add" or not stage.value.dtype.is_float:
        return [stage]
    terms = math.prod(extents(stage.over))
    if terms <= _MAX_TERMS or as_contraction(stage):
        return [stage]
    if terms <= _MAX_TERMS * _LANES and row_axis(stage, graph.constants) is not None:
        return [stage]
    long = max(stage.over, key=lambda axis: axis.extent)
    length = ceil_div(math.isqrt(terms) * long.extent, terms)
    part, within = Axis("part", ceil_div(long.extent, length)), Axis(long.name, length)
    axes = (part, *stage.axes)
    parts = Buffer(stage.output.name, extents(axes), stage.output.dtype)
    over = tuple(within if axis is long else axis for axis in stage.over)
    where = (long < long.extent) & stage.where
    first = replace(stage, outputs=(parts,), axes=axes, over=over, where=where)
    first = first.substituted({long: part * length + within})
    second = replace(stage, values=(parts[positions(axes)],), over=(part,), where=TRUE)
    return [first.simplified(), second]
