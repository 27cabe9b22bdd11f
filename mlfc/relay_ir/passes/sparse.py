"""Skips the zero blocks of a pruned matrix, where that is expected to be faster.

The columns are cut into strips. Each keeps a list of its blocks that hold a weight, and its sum
runs over that list alone. A vector's lanes take one of three directions:

- Along a strip, if it is wide enough.
- Along the data's rows, if there are many. That suits any pattern, but transposes data and result.
- Through a whole block, which leaves a short sum over the block's depth.

Zero times an infinity or a NaN is a NaN. A run whose data holds one finds the strips that skip it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.graph import Graph, Node
from mlfc.relay_ir.passes.layout import assign_layouts
from mlfc.target import Machine
from mlfc.tir.analysis.patterns import as_contraction, last_axis
from mlfc.tir.dtype import INDEX, INT8, INT32, Array, DType
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import TRUE, ZERO, Buffer, Expr, Load, Var, cast, const, op
from mlfc.tir.indexing import round_up
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Axis, Map, Reduce, Stage, extents, make_map, positions
from mlfc.tir.visit import substitute

_MIN_WEIGHTS = 1 << 12
_MAX_COST = 0.55
"""As a share of the dense kernel's multiplications. The sparse kernel loads more for each."""
_MAX_TILE_ROWS = 8


@dataclass(frozen=True)
class _Product:
    stage: Reduce
    data: Load
    matrix: Array
    """Of columns by depth."""
    column: Axis
    depth: Axis

    @property
    def rows(self) -> list[Axis]:
        return [x for x in self.stage.axes if x is not self.column and x.extent > 1]

    def blocks(self, width: int, depth: int) -> Array:
        """By strip, by block, and then along the block's depth and width."""
        return np.moveaxis(self.matrix.reshape(-1, width, self.depth.extent // depth, depth), 1, 3)

    def data_at(self, position: Expr) -> Expr:
        return substitute(self.data, {**dict.fromkeys(self.stage.over, ZERO), self.depth: position})


class _Plan(NamedTuple):
    cost: float
    width: int
    depth: int = 1
    along_rows: bool = False


def use_sparsity(graph: Graph, machine: Machine) -> Graph:
    """The graph with sums over the nonzero blocks alone, in each product where that should pay."""
    constants = dict(graph.constants)
    nodes: list[Node] = []
    for node in graph.nodes:
        product, stages = _recognize(node.stage, graph), [node.stage]
        if product and (plan := min(_plans(product, machine), default=None)):
            stages = _rewritten(product, plan, constants) if plan.cost <= _MAX_COST else stages
        nodes += map(node.with_stage, stages)
    if tuple(nodes) == graph.nodes:
        return graph
    # This gives the strips an axis of their own, in each product and in its epilogue.
    return assign_layouts(replace(graph, constants=constants, nodes=tuple(nodes)))


def _recognize(stage: Stage, graph: Graph) -> _Product | None:
    contraction, column = as_contraction(stage), last_axis(stage)
    if not (contraction and isinstance(stage, Reduce) and stage.where is TRUE):
        return None
    data, weights = contraction
    depths = [axis for axis in stage.over if axis.extent > 1]
    if column is None or len(depths) != 1 or weights.vars != {column, *depths}:
        return None
    if set(stage.value.args) != {data, weights} or column in data.vars | stage.domain.vars:
        return None
    stored = graph.constants.get(weights.buffer)
    if stored is None or stored.size < _MIN_WEIGHTS:
        return None
    if np.count_nonzero(stored) > _MAX_COST * stored.size:
        return None
    (matrix,) = evaluate_stage(make_map("matrix", [column, *depths], weights), graph.constants)
    return _Product(stage, data, matrix, column, depths[0])


def _plans(product: _Product, machine: Machine) -> Iterator[_Plan]:
    (columns, terms), lanes = product.matrix.shape, max(1, machine.vector_bytes // 4)

    def density(width: int, depth: int = 1) -> float:
        return float(product.blocks(width, depth).any(axis=(2, 3)).mean())

    # Each entry of a list also loads its index and its data.
    for width in {math.gcd(columns, max(1, lanes * n // 4)) for n in (1, 2, 4, 8, 16)} - {1}:
        yield _Plan(density(width) * (max(width, lanes) + lanes / 8) / width, width)
    if lanes == 1 or machine.gpu or product.stage.domain is not TRUE:
        return
    rows = product.rows[-1].extent if product.rows else 1
    for width in (1 << n for n in range(lanes.bit_length() - 1) if columns % (1 << n) == 0):
        if rows >= lanes and width <= _MAX_TILE_ROWS:
            products = density(width) * (1 + 2 / width) * round_up(rows, lanes) / rows
            yield _Plan(products + lanes * (1 / columns + 1 / terms), width, along_rows=True)
        for vectors in (1, 2, 4) if rows < lanes else ():
            if terms % (depth := vectors * lanes // width) == 0:
                products = density(width, depth) * (1 + 1 / vectors)
                yield _Plan(products + vectors * lanes * lanes / 2 / terms / width**2, width, depth)


def _rewritten(product: _Product, plan: _Plan, constants: dict[Buffer, Array]) -> list[Stage]:
    def table(values: Array, dtype: DType) -> Buffer:
        buffer = Buffer("constant", values.shape, dtype)
        constants[buffer] = np.ascontiguousarray(values, dtype.numpy)
        return buffer

    stage, column, (_, width, depth, along_rows) = product.stage, product.column, plan
    blocks = product.blocks(width, depth)
    blocks = blocks.reshape(*blocks.shape[:2], width * depth)
    kept = blocks.any(axis=2)
    counts = kept.sum(axis=1)
    strip, lane = Axis("strip", len(blocks)), Axis("within", width * depth)
    block, entry = Axis("block", blocks.shape[1]), Axis("entry", max(2, int(counts.max())))
    order = np.argsort(~kept, axis=1, kind="stable")[:, : entry.extent]
    packed = table(np.take_along_axis(blocks, order[..., None], axis=1), product.data.dtype)
    lists, lengths = table(order, INT32), table(counts, INT32)
    listed: dict[Var, Expr] = {block: cast(lists[strip, entry], INDEX)}

    rows = product.rows
    stages: list[Stage] = []
    data = product.data_at(block * depth + lane // width if depth > 1 else block)
    axes = [*rows[:-1], strip, lane, rows[-1]] if along_rows else [*rows, strip, lane]
    if along_rows or depth > 1:
        # The layout pass stores this, since it is read through a list.
        outer = rows[:-1] if along_rows else rows
        stages.append(make_map("lanes", [*outer, block, axes[-1]], data))
        data = stages[0].output[positions(stages[0].axes)]
    sums = Buffer("sums", extents(axes), data.dtype)
    term = substitute(data, listed) * packed[strip, entry, lane]
    present = entry < cast(lengths[strip], INDEX)
    products = Reduce((sums,), tuple(axes), (term,), (entry,), "add", present, domain=stage.domain)

    value: Expr = sums[axes]
    part = Axis("part", depth)
    if data.dtype.is_float:
        counting, skipped = _skipped_terms(product, strip, lists, lengths, depth)
        stages, value = [*counting, *stages], value + skipped
    place: dict[Var, Expr] = {strip: column // width, lane: part * width + column % width}
    value = substitute(value, place)
    result: Stage = replace(stage, values=(value,), over=(part,))
    if depth == 1:
        result = Map(
            stage.outputs, stage.axes, (substitute(value, {part: ZERO}),), domain=stage.domain
        )
    return [x.simplified() for x in (*stages, products, result)]


def _skipped_terms(
    product: _Product, strip: Axis, lists: Buffer, counts: Buffer, depth: int
) -> tuple[list[Stage], Expr]:
    """The stages to run, and then the sum of the terms that a strip leaves out: NaN or nothing."""
    rows, stage = product.rows, product.stage

    def is_special(position: Expr, row: Sequence[Expr]) -> Expr:
        value = substitute(product.data_at(position), dict(zip(rows, row, strict=True)))
        return cast(~(op("abs", value) < math.inf), INT32)

    total = Buffer("special", (), INT32)
    term, over = is_special(product.depth, rows), (*rows, product.depth)
    counting = Reduce((total,), (), (term,), over, "max", stage.domain)

    # A kernel has few operands, so one more strip says whether the others have been set.
    skips = Buffer("skips", (strip.extent + 1, *extents(rows)), INT8)
    any_special = skips[(strip.extent, *[0] * len(rows))]
    code = Writer()
    code.store(any_special, cast(total[()], INT8))
    with code.when(total[()] > 0), code.loops(extents(rows)) as row:
        in_row = code.variable(const(0, INT32))
        with code.loop(product.depth.extent) as k:
            code.store(in_row, in_row + is_special(k, row))
        with code.loop(strip.extent) as own:
            unread = code.variable(in_row)
            with code.when(in_row > 0), code.loops([cast(counts[own], INDEX), depth]) as (n, part):
                position = cast(lists[own, n], INDEX) * depth + part
                code.store(unread, unread - is_special(position, row))
            code.store(skips[(own, *row)], cast(unread > 0, INT8))
    nan, nothing = (const(x, product.data.dtype) for x in (math.nan, -0.0))
    left_out = op("select", skips[(strip, *rows)] > 0, nan, nothing)
    value = op("guard", cast(any_special, INDEX) > 0, left_out, nothing)
    return [counting, Procedure((skips,), (), (), code.finish())], value
