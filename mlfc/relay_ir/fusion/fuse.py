"""Groups stages into kernels, and finds the kernels that are the same.

Three kinds of group keep values out of memory. A reduction takes the map that reads it as an
*epilogue*, which runs on each tile while that is still in registers. Stages that work through the
same *rows*, as those of softmax do, run one row at a time. The stages of *attention* are one
kernel, which stores no scores.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from operator import mul

import numpy as np

from mlfc.relay_ir.fusion.chain import find_chains
from mlfc.relay_ir.fusion.extract import Extractor, Link, leading_axes
from mlfc.relay_ir.fusion.merge_groups import merge_groups
from mlfc.relay_ir.fusion.spread import Spreader
from mlfc.relay_ir.fusion.weight_ranges import WeightRanges, weight_ranges
from mlfc.relay_ir.graph import FusedGraph, Graph, KernelCall, Node, merge_origins
from mlfc.relay_ir.passes.attention import find_attention
from mlfc.relay_ir.tensors.operations import MAX_OPERANDS
from mlfc.target import Goal, Machine
from mlfc.tir.analysis.blocks import blocks_of
from mlfc.tir.analysis.patterns import (
    as_contraction,
    iteration_count,
    offset_in,
    reads_in_place,
    row_axis,
)
from mlfc.tir.digest import digest
from mlfc.tir.dtype import Array
from mlfc.tir.expr import TRUE, Buffer, Load
from mlfc.tir.indexing import ravel
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Check, Kernel, Map, Reduce, Stage, extents, positions

_MAX_ROW_BYTES = 1 << 16
_MIN_ROWS = 8
"""With fewer rows, threads would be left idle, which matters unless the work is small."""
_SMALL_WORK = 1 << 14
_MAX_STAGES = 12


@dataclass(eq=False)
class _Group:
    nodes: list[Node]
    rows: set[int] = field(default_factory=set)
    """The counts of rows into which all of the group's work divides. Empty for an epilogue."""
    is_attention: bool = False

    @property
    def link(self) -> Link:
        rows = max(self.rows) if self.rows and len(self.nodes) > 1 else None
        return Link([node.stage for node in self.nodes], rows, self.is_attention)

    def inputs_with(self, node: Node) -> set[Buffer]:
        stages = [member.stage for member in (node, *self.nodes)]
        return {x for s in stages for x in s.inputs} - {x for s in stages for x in s.outputs}


def fuse(graph: Graph, machine: Machine, goal: Goal) -> FusedGraph:
    """The graph as calls of kernels. Calls of equal kernels share one object."""
    groups = _pair_epilogues(graph, _group_attention(graph, machine))
    for node in reversed(graph.nodes):
        if node not in groups:
            groups[node] = _join_rows(graph, node, groups)
    links = {node: groups[node].link for node in graph.nodes if node is groups[node].nodes[-1]}
    fast, extractor = goal is Goal.SPEED, Extractor(graph.constants)
    kernels: dict[str, Kernel] = {}

    @cache
    def finished(kernel: Kernel, ranges: WeightRanges) -> Kernel:
        return shared(
            replace(merge_groups(kernel, machine) if fast else kernel, **ranges._asdict())
        )

    @cache
    def shared(kernel: Kernel) -> Kernel:
        return kernels.setdefault(digest(kernel), kernel)

    calls, spreader = [], Spreader(graph, links)
    for chain in (
        find_chains(graph, links, machine, extractor) if fast else [[node] for node in links]
    ):
        kernel, args = extractor.kernel([spreader.reading(links[x]) for x in chain])
        pairs = zip(kernel.inputs, args, strict=True)
        weights = {x: graph.constants[arg] for x, arg in pairs if x in kernel.constants}
        if machine.gpu:
            kernel = _without_special_weights(kernel, weights)
        kernel = finished(kernel, weight_ranges(kernel, weights, machine, goal))
        results = chain[-1].stage.outputs
        if fast and machine.vector_bytes and not machine.gpu:
            kernel, results = spreader.writing(kernel, chain[-1].stage)
        origins = merge_origins(node for last in chain for node in groups[last].nodes)
        calls.append(KernelCall(shared(kernel), args, results, origins, chain[-1].fault))
    return FusedGraph(graph.inputs, graph.outputs, graph.constants, tuple(calls))


def _without_special_weights(kernel: Kernel, arrays: Mapping[Buffer, Array]) -> Kernel:
    """A GPU's tiles multiply constants by the padding, so an infinity or a NaN may not be one."""
    stage = kernel.stages[0]
    contraction = as_contraction(stage)
    if contraction and isinstance(stage, Reduce) and stage.where is not TRUE:
        weights = contraction.weights.buffer
        if weights in arrays and not np.isfinite(arrays[weights]).all():
            return replace(kernel, constants=kernel.constants - {weights})
    return kernel


def _is_tiled(graph: Graph, stage: Stage) -> bool:
    return isinstance(stage, Reduce) and row_axis(stage, graph.constants) is None


def _group_attention(graph: Graph, machine: Machine) -> dict[Node, _Group]:
    groups = (_Group(x.nodes, is_attention=True) for x in find_attention(graph, machine))
    fitting = (x for x in groups if len(x.inputs_with(x.nodes[0])) <= MAX_OPERANDS)
    return {node: group for group in fitting for node in group.nodes}


def _pair_epilogues(graph: Graph, groups: dict[Node, _Group]) -> dict[Node, _Group]:
    for node in reversed(graph.nodes):
        stage, readers = node.stage, graph.readers_of(node)
        group = groups.get(node) or _Group([node])
        takes_one = group.is_attention or _is_tiled(graph, stage)
        if not takes_one or len(readers) != 1 or graph.results & {*stage.outputs}:
            continue
        (reader,) = readers
        own = [x for x in reader.stage.loads if x.buffer in stage.outputs]
        if (
            isinstance(reader.stage, Map)
            and reader not in groups
            and not blocks_of(reader.stage)
            and all(reads_in_place(reader.stage, x) for x in own)
            and len(group.inputs_with(reader)) <= MAX_OPERANDS
            and (not group.is_attention or len(reader.stage.values) == 1)
        ):
            group.nodes.append(reader)
            groups[node] = groups[reader] = group
    return groups


def _join_rows(graph: Graph, node: Node, groups: dict[Node, _Group]) -> _Group:
    """Add the node to the group of its readers, or else start a group."""
    stage, readers = node.stage, graph.readers_of(node)
    if (
        isinstance(stage, Check | Procedure)
        or as_contraction(stage)
        or not iteration_count(stage)
        or blocks_of(stage)
    ):
        return _Group([node])
    rows = set(accumulate(extents(stage.axes), mul, initial=1))
    if _is_tiled(graph, stage) and stage.output.size > 1:
        rows.discard(stage.output.size)
    alone = _Group([node], rows)
    if len({groups[reader] for reader in readers}) != 1 or graph.results & {*stage.outputs}:
        return alone
    group = groups[readers[0]]
    if (
        group.is_attention
        or len(group.nodes) == _MAX_STAGES
        or len(group.inputs_with(node)) > MAX_OPERANDS
    ):
        return alone
    work = max(iteration_count(member.stage) for member in (node, *group.nodes))
    uses = [(x.stage, y) for x in readers for y in x.stage.loads if y.buffer in stage.outputs]
    shared = {
        count
        for count in rows & group.rows
        if (count < work or work == 1)
        and (count >= _MIN_ROWS or work <= _SMALL_WORK)
        and stage.output.nbytes // count <= _MAX_ROW_BYTES
        and all(_stays_in_row(reader, load, count) for reader, load in uses)
    }
    if not shared:
        return alone
    group.nodes.insert(0, node)
    group.rows = shared
    return group


def _stays_in_row(reader: Stage, load: Load, rows: int) -> bool:
    leading = leading_axes(reader, rows)
    length = load.buffer.size // rows
    within = offset_in(reader, load) - ravel(positions(leading), extents(leading)) * length
    return within.vars.isdisjoint(leading) and reader.analyzer.proves(
        (within >= 0) & (within < length)
    )
