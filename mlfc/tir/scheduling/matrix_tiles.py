"""Rewrites a product with constant weights for a CPU's matrix instructions.

A task packs a block of rows, which for a convolution is im2col, and then takes it past its panels
of the weights. A tile's sums go through memory to the epilogue.
"""

import itertools
import math
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlfc.tir.analysis.skipping import typical_extents
from mlfc.tir.encoding import bitcast, narrowed, storage_type
from mlfc.tir.expr import ZERO, Buffer, Expr, Var, cast, const, op
from mlfc.tir.indexing import ceil_div, round_up, unravel
from mlfc.tir.instructions import matrix
from mlfc.tir.instructions.matrix import MATRIX_PRODUCTS, MatrixProduct, operand_type
from mlfc.tir.procedure import Procedure
from mlfc.tir.scheduling.matmul import Matmul, Tile, size
from mlfc.tir.scheduling.thread_code import ThreadWriter
from mlfc.tir.stage import Map, extents, make_axes, make_map, positions
from mlfc.tir.stmt import LoopKind, Stmt, prefetch
from mlfc.tir.visit import conjuncts, substitute

_CACHE_LINE = 64
_MAX_PREFETCHES = 16
_LEAST_GAIN = 1.3
_LEAST_RUN = 16
"""Packing shorter runs of the data would cost more than the instructions save."""


class MatrixTiling(NamedTuple):
    """How a product is divided."""

    down: int
    across: int
    """A tile has so many instructions' sums."""
    block: int
    """The tiles of rows that a task has."""
    panels: int
    """The tiles of columns that a task has."""
    lanes: int
    parallel: int


class Layout(NamedTuple):
    """How the terms of a sum are packed, in elements."""

    run: int
    """How much of a row is consecutive."""
    lanes: int
    """How much is copied at a time."""
    taps: tuple[int, ...]
    """The extents of the reduced axes, with the last one filled up to whole copies."""

    @property
    def depth(self) -> int:
        return round_up(math.prod(self.taps), self.run)


def layout_of(matmul: Matmul, row: MatrixProduct) -> Layout:
    """The layout for an instruction. One that takes a single row at a time can have any."""
    run = row.depth if row.shape.rows > 1 else _CACHE_LINE // row.data.bytes
    *outer, inner = extents(matmul.depth)
    lanes = min(run, 16 if row.data.is_float or inner % 32 else math.gcd(inner, run))
    return Layout(run, lanes, (*outer, round_up(inner, lanes)))


def best_product(names: Iterable[str], matmul: Matmul, constants: Container[Buffer]) -> str | None:
    """The first of the instructions that takes the product, and is worth what it pads."""
    stage, data = matmul.stage, matmul.data
    if matmul.depth[-1].extent < _LEAST_RUN:
        return None
    rows = math.prod(typical_extents(stage)[axis] for axis in data.axes)
    for name in names:
        row = MATRIX_PRODUCTS[name]
        # A run may have one row. Only with tiles do the others then cost less than the weights.
        least = (
            1 if stage.domain.vars and len(matmul.depth) == 1 and not row.shape.has_tiles else rows
        )
        if takes(row, matmul, constants) and _gain(row, matmul, least) > _LEAST_GAIN:
            return name
    return None


def takes(row: MatrixProduct, matmul: Matmul, constants: Container[Buffer]) -> bool:
    """Whether the instruction can compute the product, from data that is dense along the sum."""
    data, weights = matmul.data, matmul.weights
    return (
        (operand_type(data.value), operand_type(weights.value)) == (row.data, row.weights)
        and matmul.stage.value.dtype == row.sums
        and all(x in constants for x in weights.value.buffers)
        and not (matmul.batch or weights.valid.buffers)
        and matmul.is_dense_along_depth(data)
        and weights.axes[-1] is matmul.stage.axes[-1]
    )


def _gain(row: MatrixProduct, matmul: Matmul, rows: int) -> float:
    """How much faster than plain vectors it should be on so many rows, given what it pads."""
    shape, columns = row.shape, size(matmul.weights.axes)
    area = min(
        round_up(rows, down * shape.rows) * round_up(columns, across * shape.columns)
        for down, across in shape.tiles
    )
    return shape.speedup * rows * columns * size(matmul.depth) / area / layout_of(matmul, row).depth


def fits(row: MatrixProduct, tiling: MatrixTiling) -> bool:
    """Whether `tiled` can write a product so."""
    return (
        min(tiling[:-1]) > 0
        and tiling[:2] in row.shape.tiles
        and tiling.across * row.shape.columns % tiling.lanes == 0
    )


def tiled(matmul: Matmul, name: str, tiling: MatrixTiling) -> tuple[Procedure, Map]:
    """The product as a procedure, and the stage that packs its weights."""
    tasks = _Tasks(matmul, name, tiling)
    return Procedure(matmul.epilogue.outputs, (), (), tasks.written()), tasks.packing


class _Tasks:
    def __init__(self, matmul: Matmul, name: str, tiling: MatrixTiling) -> None:
        self._code, self._matmul, self._name, self._tiling = ThreadWriter(), matmul, name, tiling
        self._row = row = MATRIX_PRODUCTS[name]
        self._shape, self._layout = row.shape, layout_of(matmul, row)
        self._height, self._width = tiling.down * row.shape.rows, tiling.across * row.shape.columns
        self._tiles = ceil_div(size(matmul.data.axes), self._height)
        self._panels = ceil_div(size(matmul.weights.axes), self._width)
        self.packing = self._packed_weights()

    def _packed_weights(self) -> Map:
        matmul, row, shape, taps = self._matmul, self._row, self._shape, self._layout.taps
        group, weights = shape.group_bytes // row.weights.bytes, matmul.weights
        steps = self._layout.depth // row.depth
        block = row.depth // group, shape.columns, group
        axes = make_axes((self._panels, steps, self._tiling.across, *block))
        panel, step, across, part, within, field = positions(axes)
        column = panel * self._width + across * shape.columns + within
        k = step * row.depth + part * group + field
        at = matmul.fixed(ZERO) | dict(zip(matmul.depth, unravel(k, taps), strict=True))
        at |= zip(weights.axes, unravel(column, extents(weights.axes)), strict=True)
        last = matmul.depth[-1]
        exists = (column < size(weights.axes)) & (k < math.prod(taps)) & (at[last] < last.extent)
        element = substitute(weights.value.args[0], at)
        value = op("guard", exists & substitute(weights.valid, at), element, 0)
        if row.weights.is_float:
            value = bitcast(cast(value, row.weights), storage_type(row.weights))
        return make_map(f"{weights.load.buffer.name}_packed", axes, value).simplified()

    def written(self) -> Stmt:
        code, tiling, layout = self._code, self._tiling, self._layout
        groups = ceil_div(self._panels, tiling.panels)
        kind = LoopKind.PARALLEL if tiling.parallel else LoopKind.SERIAL
        with code.bound(ceil_div(self._tiles, tiling.block) * groups, kind) as task:
            first, left = task // groups * tiling.block, task % groups * tiling.panels
            block = Tile(
                self._matmul,
                ZERO,
                first * self._height,
                ZERO,
                tiling.block * self._height,
                self._panels * self._width,
            )
            with code.when(block.needed):
                shape = tiling.block, layout.depth // layout.run, self._height, layout.run
                data = code.array(shape, storage_type(self._row.data), "data")
                with self._each_tile(first, ZERO, block.width) as (number, tile):
                    self._pack(data, number, tile)
                if self._shape.has_tiles:
                    code.add(matrix.configure_tiles())
                with (
                    code.loop(op("min", left + tiling.panels, self._panels), start=left) as panel,
                    self._each_tile(first, panel * self._width, self._width) as (number, tile),
                ):
                    self._finish(self._multiply(data, number, panel), tile)
                if self._shape.has_tiles:
                    code.add(matrix.release_tiles())
        return code.finish()

    @contextmanager
    def _each_tile(self, first: Expr, left: Expr, width: int) -> Iterator[tuple[Expr, Tile]]:
        """The block's tiles whose rows a run needs, each with its number."""
        with self._code.loop(op("min", self._tiles - first, self._tiling.block)) as number:
            top = (first + number) * self._height
            tile = Tile(self._matmul, ZERO, top, left, self._height, width)
            with self._code.when(tile.needed):
                yield number, tile

    def _pack(self, data: Buffer, number: Expr, tile: Tile) -> None:
        code, matmul, (run, lanes, taps) = self._code, self._matmul, self._layout
        operand, last = matmul.data, matmul.depth[-1]
        with code.loop(self._height) as row:
            # Rows past the end repeat the last one, so that every sum is of numbers.
            at = matmul.fixed(ZERO) | self._row_at(
                op("min", tile.top + row, size(operand.axes) - 1)
            )

            def store(copy: Expr, lane: Expr, value: Expr) -> None:
                each = run // lanes
                code.store(data[number, copy // each, row, copy % each * lanes + lane], value)

            whole, copies = last.extent // lanes, taps[-1] // lanes
            with code.loops(taps[:-1]) as outer:
                at |= zip(matmul.depth, outer, strict=False)
                tap = sum((x * math.prod(taps[n + 1 : -1]) for n, x in enumerate(outer)), ZERO)
                for start, stop in itertools.pairwise((0, whole, copies)):
                    with (
                        code.loop(stop, start=start) as copy,
                        code.bound(lanes, LoopKind.VECTORIZED) as lane,
                    ):
                        value = self._element(at | {last: copy * lanes + lane})
                        store(tap * copies + copy, lane, value)
            with (
                code.loop(self._layout.depth // lanes, start=math.prod(taps) // lanes) as copy,
                code.bound(lanes, LoopKind.VECTORIZED) as lane,
            ):
                store(copy, lane, const(0, data.dtype))

    def _row_at(self, row: Expr) -> dict[Var, Expr]:
        axes = self._matmul.data.axes
        return dict(zip(axes, unravel(row, extents(axes)), strict=True))

    def _element(self, at: dict[Var, Expr]) -> Expr:
        """The data as the instruction takes it, and zero where it does not count."""
        operand, last = self._matmul.data, self._matmul.depth[-1]
        value = operand.value.args[0]
        # What a condition reads may exist only where the earlier ones hold.
        for part in reversed([last < last.extent, *conjuncts(operand.valid)]):
            value = op("guard", part, value, 0)
        value = substitute(value, at)
        return narrowed(value, self._row.data) if value.dtype.is_float else value

    def _multiply(self, data: Buffer, number: Expr, panel: Expr) -> Buffer:
        """Gives the tile's sums, by instruction and then by row."""
        code, shape, (down, across, *_) = self._code, self._shape, self._tiling
        weights, each = self.packing.output, self._layout.run // self._row.depth
        count, area = down * across, shape.rows * shape.columns
        sums = code.array((count, area), self._row.sums, "sums")
        # What the epilogue indexes in a loop cannot stay in registers.
        held = sums if shape.has_tiles else code.array((count, area), self._row.sums, "held")
        for n in range(count):
            if shape.has_tiles:
                code.add(matrix.zero_tile(n))
            else:
                with code.bound(area, LoopKind.VECTORIZED) as lane:
                    code.store(held[n, lane], 0)
        with code.loop(data.shape[1]) as run, code.loop(each) as within:
            step = run * each + within
            self._prefetch((panel + 1) * weights.shape[1] + step, number)
            left = [
                data[number, run, n * shape.rows, within * self._row.depth] for n in range(down)
            ]
            right = [weights[panel, step, n, 0, 0, 0] for n in range(across)]
            for product in matrix.products(
                self._name, [held[n, 0] for n in range(count)], left, right
            ):
                code.add(product)
        for n in range(count):
            if shape.has_tiles:
                code.add(matrix.store_tile(n, sums[n, 0]))
            else:
                with code.bound(area, LoopKind.VECTORIZED) as lane:
                    code.store(sums[n, lane], held[n, lane])
        return sums

    def _prefetch(self, step: Expr, number: Expr) -> None:
        """The tiles of a block share the fetching of that step's weights."""
        weights = self.packing.output
        length, line = math.prod(weights.shape[2:]), _CACHE_LINE // weights.dtype.bytes
        lines = min(ceil_div(length, line * self._tiling.block), _MAX_PREFETCHES)
        for n in range(lines if self._panels > 1 else 0):
            self._code.add(prefetch(weights, step * length + (number * lines + n) * line))

    def _finish(self, sums: Buffer, tile: Tile) -> None:
        code, matmul, shape, lanes = self._code, self._matmul, self._shape, self._tiling.lanes
        columns = matmul.weights.axes
        # Otherwise a vector may straddle the end of the last axis, and each lane has its own place.
        unit = lanes if columns[-1].extent % lanes == 0 else 1
        with (
            code.loop(op("min", size(matmul.data.axes) - tile.top, self._height)) as row,
            code.unrolled(self._width // lanes) as vector,
            code.bound(lanes, LoopKind.VECTORIZED) as lane,
        ):
            column = vector * lanes + lane
            place, within = (vector, lane) if unit > 1 else (column, ZERO)
            part = row // shape.rows * self._tiling.across + column // shape.columns
            total = sums[part, row % shape.rows * shape.columns + column % shape.columns]
            with code.when(tile.has(row, place, unit)):
                tile.results(row, place, within, unit).store(code, total, {})
