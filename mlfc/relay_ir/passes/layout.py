"""Chooses the order in which each tensor is stored, and makes views cost nothing.

Transposes, reshapes and slices are not run: their readers index the original. Each other stage
stores its result in the order of its main operand, and what it used to define becomes a view of
that. A convolution is defined with channels last between two transposes, so that order spreads from
it through the model, and the transposes, ours and the exporter's, meet and cancel.
"""

import math
from collections.abc import Container
from dataclasses import replace
from functools import partial

from mlfc.relay_ir.graph import Graph, Node, Origin, Port, Role
from mlfc.relay_ir.tensors.operations import with_item
from mlfc.tir.analysis.patterns import (
    MAX_DIVISION_DEPTH,
    as_contraction,
    compressed_loads,
    division_depth,
    is_view,
    last_axis,
    offset_in,
    reads_affinely,
    stride_along,
)
from mlfc.tir.analysis.skipping import free_sizes
from mlfc.tir.analyzer import Analyzer, Bounds
from mlfc.tir.expr import Buffer, Const, Expr, Load, Op, Var, terms_of
from mlfc.tir.indexing import coefficient, ravel, strides, unravel
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import (
    Axis,
    Map,
    Reduce,
    Stage,
    element_of,
    extents,
    make_axes,
    make_map,
    positions,
)

_MANY_CHANNELS = 32

Places = dict[Axis, Expr]
"""For each axis of a rewritten stage, its value in terms of the original axes."""


def assign_layouts(graph: Graph) -> Graph:
    """The graph with an order of storage for each tensor, and its views folded into readers."""
    layouts = _Layouts(graph)
    for node in graph.nodes:
        layouts.add(node)
    outputs = tuple(map(layouts.deliver, graph.outputs))
    return replace(graph, nodes=tuple(layouts.nodes), outputs=outputs)


class _Layouts:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._constants = graph.constants
        self._views: dict[Buffer, Node] = {}
        self._ages: dict[Buffer, int] = {}
        self._stored: set[Buffer] = set()
        self._delivered: set[Buffer] = set()

    def add(self, node: Node) -> None:
        stage = self._look_through(node.stage)
        if is_view(stage) and division_depth(stage) <= MAX_DIVISION_DEPTH:
            self._views[stage.output] = node.with_stage(stage)
            return
        if isinstance(stage, Procedure):
            if any(x.role is Role.CONVERSION for x in node.origins):
                # An output is copied row by row, and a map is better at transposing it.
                for buffer in filter(self._is_transposed, node.stage.inputs):
                    self._store(buffer)
                stage = self._look_through(node.stage)
            self.nodes.append(node.with_stage(stage))
            self._ages |= dict.fromkeys(stage.outputs, len(self.nodes))
            return
        if isinstance(stage, Reduce):
            for buffer in node.stage.inputs:
                if buffer in self._views and self._is_awkward(node.stage, buffer):
                    self._store(buffer)
            stage = self._look_through(node.stage)
        self._emit(node, stage, follow=not as_contraction(stage))

    def deliver(self, port: Port) -> Port:
        """Give an output a buffer of its own, in the order that the model declares."""
        axes = make_axes(port.buffer.shape)
        copy = self._look_through(make_map("output", axes, port.buffer[positions(axes)]))
        source = copy.value
        if not (
            isinstance(source, Load)
            and source.buffer in self._ages
            and source.buffer not in self._delivered
            and _is_in_order(copy, source)
        ):
            view = self._views.get(port.buffer)
            origins = view.origins if view else (Origin("Identity", port.name),)
            self._emit(Node(copy, origins), copy, follow=False)
            source = self.nodes[-1].stage.output[positions(self.nodes[-1].stage.axes)]
        self._delivered.add(source.buffer)
        return port._replace(buffer=source.buffer)

    def _look_through(self, stage: Stage) -> Stage:
        def resolve(load: Load) -> Expr:
            view = self._views.get(load.buffer)
            return element_of(view.stage, load.indices) if view else load

        return stage.map_loads(resolve).simplified()

    def _is_awkward(self, stage: Stage, view: Buffer) -> bool:
        """Whether a reduction, which reads elements many times, is better off with a copy."""
        source = self._views[view].stage.inputs
        if not source or source[0] in self._constants:
            return False
        stage, _ = _split_axes(self._look_through(stage), self._constants)
        assert isinstance(stage, Reduce)
        if any(x.buffer in source and not reads_affinely(stage, x) for x in stage.loads):
            return True
        contraction, last = as_contraction(stage), last_axis(stage)
        if contraction is None or last is None or contraction.data.buffer not in source:
            return False
        # A convolution of many channels wants them last, even in the model's own input.
        *taps, depth = sorted(stage.over, key=lambda axis: axis.extent) or [last]
        deep = depth.extent >= _MANY_CHANNELS and math.prod(extents(taps)) > 1
        if deep and stride_along(stage, contraction.data, depth) != 1:
            return True
        return stride_along(stage, contraction.data, last) not in (0, 1)

    def _is_transposed(self, buffer: Buffer) -> bool:
        view = self._views[buffer].stage if buffer in self._views else None
        if view is None or not isinstance(view.value, Load) or (last := last_axis(view)) is None:
            return False
        is_large = min(last.extent, buffer.size // last.extent) >= _MANY_CHANNELS
        return is_large and stride_along(view, view.value, last) not in (0, 1, None)

    def _store(self, view: Buffer) -> None:
        if view not in self._stored:
            self._stored.add(view)
            self._emit(self._views[view], self._views[view].stage, follow=False)

    def _emit(self, node: Node, stage: Stage, *, follow: bool) -> None:
        original = stage
        stage, places = _split_axes(stage, self._constants)
        leader = self._leader(stage) if follow else None
        if leader is not None:
            stage = stage.reindexed(_in_order_of(stage, leader), {})
        offset = ravel([places[axis] for axis in stage.axes], extents(stage.axes))
        if leader is not None and isinstance(stage, Map):
            stage = _in_shape_of(stage, leader)
        stage = stage.reindexed(stage.axes, {})
        self.nodes.append(node.with_stage(stage))
        for old, new in zip(original.outputs, stage.outputs, strict=True):
            element = new[unravel(offset, new.shape)]
            view = Map((old,), original.axes, (element,), domain=original.domain)
            self._views[old] = node.with_stage(view.simplified())
            self._ages[new] = len(self.nodes)

    def _leader(self, stage: Stage) -> Load | None:
        """The operand that spans most of the output; of equals, the one computed last."""

        def weight(load: Load) -> tuple[int, int]:
            spanned = math.prod(axis.extent for axis in stage.axes if axis in load.vars)
            return spanned, self._ages.get(load.buffer, 0)

        operands = [load for load in stage.loads if load.buffer not in self._constants]
        return max(operands, key=weight, default=None)


def _split_axes(stage: Stage, constants: Container[Buffer]) -> tuple[Stage, Places]:
    """Split each axis that a load takes apart with `//` and `%`, so that the load is affine."""
    places: Places = dict(zip(stage.axes, positions(stage.axes), strict=True))
    while found := _divided_axis(stage, constants):
        axis, factor = found
        high, low = Axis(f"{axis.name}a", axis.extent // factor), Axis(f"{axis.name}b", factor)
        if axis in places:
            places |= {high: places[axis] // factor, low: places[axis] % factor}
        axes = with_item(stage.all_axes, stage.all_axes.index(axis), high, low)
        count = len(stage.axes) + (axis in places)
        if isinstance(stage, Reduce):
            stage = replace(stage, over=axes[count:])
        stage = stage.reindexed(axes[:count], {axis: high * factor + low})
    return stage, places


def _divided_axis(stage: Stage, constants: Container[Buffer]) -> tuple[Axis, int] | None:
    contraction, compressed = as_contraction(stage), compressed_loads(stage)
    for load in (x for x in stage.loads if x not in compressed):
        # Constant weights are packed in whatever order their reader wants.
        if contraction and load is contraction.weights and load.buffer in constants:
            continue
        for atom, _ in terms_of(offset_in(stage, load))[0]:
            while isinstance(atom, Op) and atom.name in ("floordiv", "mod"):
                match atom.args:
                    case Axis() as axis, Const(factor) if 1 < factor < axis.extent:
                        if axis.extent % factor == 0:
                            return axis, factor
                atom = atom.args[0]
    return None


def _in_order_of(stage: Stage, leader: Load) -> list[Axis]:
    """The stage's axes by falling stride. One that `leader` lacks stays behind its neighbour."""
    # A caller's array has strides that only a run knows, but whose order is that of the largest.
    largest = {x: Bounds(high, high) for x, (_, high) in free_sizes(leader).items()}
    leader = (
        leader.buffer[[*map(Analyzer(largest).simplify, leader.indices)]] if largest else leader
    )
    keys: dict[Axis, float] = {}
    key = math.inf
    for axis in stage.axes:
        steps = [
            stride * abs(coefficient(index, axis) or 1)
            for index, stride in zip(leader.indices, strides(leader.buffer.shape), strict=True)
            if axis in index.vars
        ]
        keys[axis] = key = abs(stride_along(stage, leader, axis) or max(steps, default=0)) or key
    return sorted(stage.axes, key=lambda axis: -keys[axis])


def _is_in_order(stage: Stage, load: Load) -> bool:
    own = ravel(positions(stage.axes), extents(stage.axes))
    return load.buffer.size == stage.output.size and offset_in(stage, load) is own


def _in_shape_of(stage: Map, leader: Load) -> Map:
    """Undo a reshape between a map and its operand, so that the two can share their loops."""
    if not _is_in_order(stage, leader):
        return stage
    axes = make_axes(leader.buffer.shape)
    indices = unravel(ravel(positions(axes), extents(axes)), extents(stage.axes))
    old: dict[Var, Expr] = dict(zip(stage.axes, indices, strict=True))
    moved = stage.reindexed(axes, old)
    moved = moved.map_loads(partial(_tidy, moved))

    def tangles(candidate: Stage) -> int:
        return sum(not reads_affinely(candidate, load) for load in candidate.loads)

    return moved if tangles(moved) <= tangles(stage) else stage


def _tidy(stage: Stage, load: Load) -> Expr:
    """The same element, with indices derived afresh from its offset, if that is affine."""
    if not reads_affinely(stage, load):
        return load
    return stage.analyzer.simplify(load.buffer[unravel(offset_in(stage, load), load.buffer.shape)])
