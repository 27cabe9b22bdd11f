"""Recognises what kind of work a stage does, from its structure alone."""

import math
from collections.abc import Container
from typing import NamedTuple

from mlfc.tir.expr import Buffer, Const, Expr, Load, Op
from mlfc.tir.indexing import coefficient, is_affine, offset_of
from mlfc.tir.stage import Axis, Map, Reduce, Stage, extents, positions
from mlfc.tir.visit import conjuncts, loads, walk

MAX_DIVISION_DEPTH = 6
"""Where views stop being composed. Each level can double the work of simplifying an index."""


class Contraction(NamedTuple):
    """A sum of products that uses some element more than once: a matmul or a convolution."""

    data: Load
    weights: Load
    """The operand that varies along the stage's last axis, and along fewer others if both do."""


def iteration_count(stage: Stage) -> int:
    """How many points the stage has, counting the axes that it reduces."""
    return math.prod(extents(stage.all_axes))


def last_axis(stage: Stage) -> Axis | None:
    """The axis along which the output is dense."""
    return next((axis for axis in reversed(stage.axes) if axis.extent > 1), None)


def offset_in(stage: Stage, load: Load) -> Expr:
    """The row-major offset that a load reads, simplified by the ranges of the stage's axes."""
    return stage.analyzer.simplify(offset_of(load))


def stride_along(stage: Stage, load: Load, axis: Axis) -> int | None:
    """How many elements the load moves for a step along `axis`, or None if that varies."""
    return coefficient(offset_in(stage, load), axis)


def reads_affinely(stage: Stage, load: Load) -> bool:
    """Whether the load's offset is a constant plus multiples of the axes."""
    return is_affine(offset_in(stage, load))


def reads_in_place(stage: Stage, load: Load) -> bool:
    """Whether each element of the output reads the element at its own position."""
    return load.buffer.shape == extents(stage.axes) and load.indices == positions(stage.axes)


def is_view(stage: Stage) -> bool:
    """Whether the stage only rearranges or repeats what exists already."""
    if not isinstance(stage, Map) or len(stage.values) > 1:
        return False
    return isinstance(stage.value, Const) or loads(stage.value) == [stage.value]


def nesting(stage: Stage, names: Container[str] | None = None) -> int:
    """How deeply the stage nests primitives, or those of `names`."""
    depths: dict[Expr, int] = {}
    for node in walk(*stage.exprs):
        counts = isinstance(node, Op) and (names is None or node.name in names)
        depths[node] = counts + max((depths[arg] for arg in node.args), default=0)
    return max(depths.values(), default=0)


def division_depth(stage: Stage) -> int:
    """How deeply the stage nests integer divisions and remainders."""
    return nesting(stage, ("floordiv", "mod"))


def _element(value: Expr) -> Expr:
    """An operand without its widening or rounding, its zero point, its padding and its decoding."""
    match value:
        case Op("decoded", (_, stored, _)):
            return stored
        case Op("round_float16" | "round_bfloat16", (x,)):
            return x
        case Op("cast", (x,)) | Op("sub", (x, Const())) | Op("guard", (_, x, Const())):
            return value if x.dtype.is_float and value.name != "cast" else _element(x)
    return value


def as_contraction(stage: Stage) -> Contraction | None:
    """The data and the weights of the stage, if it is a `Contraction`."""
    if not isinstance(stage, Reduce) or stage.reducer != "add":
        return None
    if not isinstance(stage.value, Op) or stage.value.name != "mul":
        return None
    operands = [x for x in map(_element, stage.value.args) if isinstance(x, Load)]
    moving = {axis for axis in stage.axes if axis.extent > 1}
    if len(operands) != 2 or all(moving <= x.vars for x in operands):
        return None
    last = last_axis(stage)
    return Contraction(*sorted(operands, key=lambda x: (last in x.vars, -len(x.vars))))


def compressed_loads(stage: Stage) -> list[Load]:
    """The loads from which the stage decodes weights. Their arrays are to stay as they are."""
    return loads(*(x for x in walk(*stage.values) if isinstance(x, Op) and x.name == "decoded"))


def panel_width(stage: Stage) -> int:
    """For a contraction whose weights are stored in panels already, the columns of one. Else 0."""
    match stage.values:
        case (Op("mul", (_, Op("decoded", (_, _, Const(width))))),) if as_contraction(stage):
            return int(width)
    return 0


def row_axis(stage: Stage, constants: Container[Buffer]) -> Axis | None:
    """For a reduction that is best vectorised along what it reduces, that axis."""
    if not isinstance(stage, Reduce):
        return None
    last = last_axis(stage)
    reduced = (x for x in stage.loads if not x.vars.isdisjoint(stage.over))
    streams = [x for x in reduced if last is None or last in x.vars]
    if contraction := as_contraction(stage):
        shared = any(x.extent > 1 and x not in contraction.weights.vars for x in stage.axes)
        if shared or contraction.weights.buffer in constants:
            return None
    if last is not None and any(stride_along(stage, x, last) == 1 for x in streams):
        return None
    bordered = {x for part in conjuncts(stage.where) if not part.buffers for x in part.vars}
    for axis in reversed(stage.over):
        # A short window is better served by lanes across outputs, even if they gather.
        windowed = axis in bordered or (axis.extent < 8 and last is not None)
        if not windowed and any(stride_along(stage, x, axis) == 1 for x in streams):
            return axis
    return None
