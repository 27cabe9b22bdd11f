"""Recognises the convolutions to which Winograd's method applies."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlfc.relay_ir.graph import Graph
from mlfc.tir.analysis.patterns import as_contraction, last_axis, stride_along
from mlfc.tir.dtype import FLOAT32, Array
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import TRUE, ZERO, Buffer, Expr, Load, Op
from mlfc.tir.indexing import ceil_div, coefficient
from mlfc.tir.stage import Axis, Reduce, Stage, make_map
from mlfc.tir.visit import Substitution, conjuncts

TAPS = 3


@dataclass(frozen=True)
class Convolution:
    """A 3x3 convolution with unit strides, and what each of its axes is."""

    stage: Reduce
    data: Load
    weights: Load
    window: tuple[tuple[Axis, Axis], ...]
    """Twice: an axis of the image, and the tap that slides along it."""
    batch: tuple[Axis, ...]
    channel: Axis
    filter: Axis

    def tiles(self, size: int) -> list[Axis]:
        """New axes, over the tiles of that side which cover the result."""
        return [Axis(f"{x.name}t", ceil_div(x.extent, size)) for x, _ in self.window]

    def pixel(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """At a place in the padded image: whether there is data, and the load of it."""
        (height, _), (width, _) = self.window
        at, (inside, data) = Substitution({height: row, width: column}), self._first_tap
        return at.apply(inside), at.apply(data)

    @cached_property
    def _first_tap(self) -> tuple[Expr, Expr]:
        at = Substitution({tap: ZERO for _, tap in self.window})
        inside = self.stage.where
        for axis, _ in self.window:
            inside &= axis < axis.extent + TAPS - 1
        return at.apply(inside), at.apply(self.data)

    def taps(self, constants: Mapping[Buffer, Array]) -> Array:
        """The weights by row, column, channel and filter."""
        axes = [*(tap for _, tap in self.window), self.channel, self.filter]
        (taps,) = evaluate_stage(make_map("taps", axes, self.weights), constants)
        return np.ascontiguousarray(taps)


def recognize(stage: Stage, graph: Graph) -> Convolution | None:
    """The stage as a convolution of floats by constants, if it has that form."""
    contraction, filter_axis = as_contraction(stage), last_axis(stage)
    if not (contraction and isinstance(stage, Reduce) and filter_axis is not None):
        return None
    data, weights = contraction
    if stage.value.dtype != FLOAT32 or {data, weights} != set(stage.value.args):
        return None
    if weights.buffer not in graph.constants or stage.where.buffers or stage.domain is not TRUE:
        return None
    bounds = [x.args[1] for x in conjuncts(stage.where) if isinstance(x, Op) and x.name == "le"]
    indices = [*data.indices, *bounds]
    shared = [x for x in stage.axes if x.extent > 1 and x is not filter_axis]
    window = tuple(
        (axis, tap)
        for axis in shared
        for tap in stage.over
        if tap.extent == TAPS and axis in data.vars
        if all(coefficient(x, axis) == coefficient(x, tap) is not None for x in indices)
    )
    sliding = Counter(axis for pair in window for axis in pair)
    channels = [x for x in stage.over if x.extent > 1 and x not in sliding]
    if len(window) != 2 or len(sliding) != 4 or len(channels) != 1:
        return None
    if len(bounds) != len(conjuncts(stage.where)) or not stage.where.vars <= sliding.keys():
        return None
    if filter_axis in data.vars or not weights.vars.isdisjoint(shared):
        return None
    if stride_along(stage, data, channels[0]) != 1:
        return None
    batch = tuple(x for x in shared if x not in sliding)
    return Convolution(stage, data, weights, window, batch, channels[0], filter_axis)
