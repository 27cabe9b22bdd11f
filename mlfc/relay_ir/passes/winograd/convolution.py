"""Recognises the convolutions to which Winograd's method applies."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlfc.relay_ir.graph import Graph
from mlfc.relay_ir.tensors.dim import is_dynamic, least, size_of
from mlfc.tir.analysis.patterns import as_contraction, last_axis, stride_along
from mlfc.tir.dtype import FLOAT32, Array
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import ZERO, Buffer, Expr, Load, Op, Var
from mlfc.tir.indexing import ceil_div, coefficient
from mlfc.tir.stage import Axis, Reduce, Stage, make_map, positions
from mlfc.tir.visit import Substitution, conjunction, conjuncts, loads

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
    sizes: Mapping[Axis, int]
    """How much of each axis a run needs, which may be a `Dim`."""
    taken: Expr
    """Whether a run needs any of it. In a branch it may not."""

    @property
    def varies(self) -> bool:
        return is_dynamic(*self.sizes.values())

    def tile_counts(self, size: int) -> list[int]:
        """The sizes of the batch, and the rows and columns of tiles that cover the result."""
        along = ((self.sizes[x] + size - 1) // size for x, _ in self.window)
        return [*(self.sizes[x] for x in self.batch), *along]

    def tiles(self, size: int) -> list[Axis]:
        """New axes, over the tiles of that side which cover the result."""
        return [Axis(f"{x.name}t", ceil_div(x.extent, size)) for x, _ in self.window]

    def domain(self, axes: Sequence[Axis], sizes: Sequence[int]) -> Expr:
        """That of a stage which is needed when the convolution is, within those sizes."""
        pairs = zip(positions(axes), sizes, strict=True)
        return conjunction([self.taken, *(x < size for x, size in pairs if is_dynamic(size))])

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
            inside &= axis < self.sizes[axis] + TAPS - 1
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
    if not weights.buffers <= graph.constants.keys() or (sizes := _sizes(stage)) is None:
        return None
    if any(x.vars for x in loads(stage.where)) or is_dynamic(sizes[filter_axis]):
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
    taken = conjunction([x for x in conjuncts(stage.domain) if not x.vars])
    return Convolution(stage, data, weights, window, batch, channels[0], filter_axis, sizes, taken)


def _sizes(stage: Stage) -> dict[Axis, int] | None:
    """None unless the domain is a box that starts at zero, with one limit for each axis at most."""
    limits: dict[Var, int] = {}
    for condition in (x for x in conjuncts(stage.domain) if x.vars):
        match condition, [*condition.vars]:
            case Op("le", (_, room)), [axis] if (
                coefficient(room, axis) == -1 and axis not in limits
            ):
                limits[axis] = size_of(room + axis + 1)
            case _:
                return None
    return {x: least(limits.get(x, x.extent), x.extent) for x in stage.axes}
