"""Rewrites a contraction as products of matrix tiles, one tile of the result for each GPU block.

The axes are gathered into those of a batched matmul, so a convolution becomes an implicit GEMM.
Tiles are filled with zeros past the edges and over padding, so all threads run the same loops.
"""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from mlfc.tir.analysis.patterns import (
    as_contraction,
    iteration_count,
    offset_in,
    reads_in_place,
    stride_along,
)
from mlfc.tir.analysis.region import Span, whole
from mlfc.tir.analysis.skipping import may_hold_in, size_conditions
from mlfc.tir.expr import ONE, ZERO, Buffer, Expr, Load, Op, Var, const, op
from mlfc.tir.indexing import ceil_div, round_up, unravel
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Axis, Map, Reduce, Stage, extents, positions
from mlfc.tir.stmt import For, LoopKind
from mlfc.tir.visit import conjunction, conjuncts, loads, replace_node, substitute, walk

VECTOR = 4
"""The elements that one instruction loads, from the device's memory or from shared memory."""

Axes = tuple[Axis, ...]


class BlockTiling(NamedTuple):
    """How a block of a GPU's threads divides its tile of a matmul, and the sum over that tile."""

    rows: int
    columns: int
    """With `rows`, the tile of results that one thread keeps in registers."""
    threads_down: int
    threads_across: int
    slices: int
    """Groups of threads that share out each step's depth, and add up their tiles at the end."""
    depth: int
    """How much of the sum one step brings into shared memory."""

    @property
    def height(self) -> int:
        return self.rows * self.threads_down

    @property
    def width(self) -> int:
        return self.columns * self.threads_across

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across * self.slices

    @property
    def shared_elements(self) -> int:
        """No fewer than the kernel declares."""
        partials = self.slices * self.height * self.width if self.slices > 1 else 0
        return self.depth * (_pitch(self.height) + _pitch(self.width)) + round_up(partials, VECTOR)


def _pitch(side: int) -> int:
    """The spare vector spreads a tile's column over the banks of shared memory."""
    return round_up(side, VECTOR) + VECTOR


class Operand(NamedTuple):
    value: Expr
    load: Load
    axes: Axes
    """The axes of the result that the other operand lacks."""
    valid: Expr
    along_depth: bool
    """Whether neighbouring threads fetch along the sum, rather than along `axes`."""
    lanes: int


class Matmul(NamedTuple):
    """A contraction and its epilogue, with the axes sorted into those of a batched matmul."""

    stage: Reduce
    epilogue: Stage
    batch: Axes
    depth: Axes
    data: Operand
    weights: Operand


def size(axes: Axes) -> int:
    """How many points the axes have together."""
    return math.prod(extents(axes))


def as_matmul(stages: Sequence[Stage], constants: Container[Buffer]) -> Matmul | None:
    """The stages as a product of matrices, if they are a contraction and at most its epilogue."""
    stage, *rest = stages
    pair = as_contraction(stage)
    if not pair or not isinstance(stage, Reduce) or stage.initial or not iteration_count(stage):
        return None
    result = stage.output[positions(stage.axes)]
    epilogue, *others = rest or [Map(stage.outputs, stage.axes, (result,), domain=stage.domain)]
    if others or not isinstance(epilogue, Map) or epilogue.axes != stage.axes:
        return None
    if not all(reads_in_place(epilogue, x) for x in epilogue.loads if x.buffer is stage.output):
        return None
    data, weights = sorted(stage.value.args, key=lambda x: pair.data not in loads(x))
    moving = [axis for axis in stage.axes if axis.extent > 1]
    batch = tuple(x for x in moving if x in data.vars and x in weights.vars)
    across = tuple(x for x in moving if x in weights.vars and x not in batch)
    down = tuple(x for x in moving if x not in weights.vars)
    summed = (axis for axis in stage.over if axis.extent > 1)
    depth = tuple(sorted(summed, key=lambda x: stride_along(stage, pair.data, x) == 1))
    if not across or not depth:
        return None
    # Zeroing one factor leaves a term out only if the other is finite, as constants are here.
    finite = not stage.value.dtype.is_float or pair.weights.buffer in constants
    conditions = conjuncts(stage.where)
    if not all(
        x.vars.isdisjoint(across) and (finite or x.vars.isdisjoint(down)) for x in conditions
    ):
        return None
    common = conjunction([x for x in conditions if x.vars.isdisjoint(down)])
    if common is not conjunction(conditions) and not _stays_inside(stage, weights, common):
        return None
    first = _operand(stage, data, pair.data, down, depth, stage.where)
    second = _operand(stage, weights, pair.weights, across, depth, common)
    return Matmul(stage, epilogue, batch, depth, first, second)


def _stays_inside(stage: Stage, value: Expr, condition: Expr) -> bool:
    return all(map(stage.analyzer.assuming(condition).proves_in_range, loads(value)))


def _operand(
    stage: Stage, value: Expr, load: Load, axes: Axes, depth: Axes, valid: Expr
) -> Operand:
    along_depth = not axes or stride_along(stage, load, axes[-1]) != 1
    dense = depth[-1] if along_depth else axes[-1]
    offset = substitute(offset_in(stage, load), {dense: dense * VECTOR})
    in_vectors = (
        stride_along(stage, load, dense) == 1
        and dense.extent % VECTOR == 0
        and stage.analyzer.residues(offset, VECTOR) == {0}
        and not offset.buffers
        and dense not in valid.vars
        and not any(isinstance(x, Op) and x.name == "guard" for x in walk(value))
    )
    return Operand(value, load, axes, valid, along_depth, VECTOR if in_vectors else 1)


def tiled(matmul: Matmul, tiling: BlockTiling) -> Procedure:
    """The matmul as a procedure in which each block of threads computes one tile.

    While a block multiplies one step's tiles, the next step's are on their way to registers.
    """
    code = _Writer()
    down = ceil_div(size(matmul.data.axes), tiling.height)
    across = ceil_div(size(matmul.weights.axes), tiling.width)
    with code.bound(size(matmul.batch) * down * across, LoopKind.BLOCK) as block:
        batch, row, column = unravel(block, (size(matmul.batch), down, across))
        top, left = row * tiling.height, column * tiling.width
        with code.when(_is_needed(matmul, batch, top, left)):
            _Block(code, matmul, tiling, batch, top, left).write()
    return Procedure(matmul.epilogue.outputs, (), (), code.finish())


def _is_needed(matmul: Matmul, batch: Expr, top: Expr, left: Expr) -> Expr:
    """False for a tile that lies beyond the sizes that are read at run time."""
    spans = {axis: whole(axis.extent) for axis in matmul.stage.axes}
    at = _digits(matmul.batch, batch)
    spans |= {axis: Span(at[axis], ONE) for axis in matmul.batch}
    for axes, origin in ((matmul.data.axes, top), (matmul.weights.axes, left)):
        for axis in axes[:1]:
            start = _digits(axes, origin)[axis]
            spans[axis] = Span(start, axis.extent - start)
    limits = size_conditions(matmul.epilogue.domain)
    return conjunction([may_hold_in(limit, spans) for limit in limits])


class _Writer(Writer):
    @contextmanager
    def bound(self, count: int, kind: LoopKind) -> Iterator[Var]:
        """A loop that is scheduled already."""
        var = Var("i")
        with self._block(lambda body: For(var, ZERO, const(count), body, kind)):
            yield var


def _digits(axes: Axes, position: Expr, lanes: int = 1) -> dict[Var, Expr]:
    """The axes at a position along all of them, which is counted in whole vectors."""
    if not axes:
        return {}
    *outer, last = unravel(position, (*extents(axes[:-1]), axes[-1].extent // lanes))
    return dict(zip(axes, (*outer, last * lanes), strict=True))


def _spread(thread: Expr, threads: int, number: Expr, count: int) -> Expr:
    """Where a thread's `number`-th row lies: neighbouring threads have neighbouring vectors."""
    group = math.gcd(count, VECTOR)
    return (number // group * threads + thread) * group + number % group


class _Panel:
    """One operand's tile in shared memory, and the registers that it passes through."""

    def __init__(self, block: "_Block", operand: Operand, origin: Expr, side: int) -> None:
        self._block, self._operand, self._origin = block, operand, origin
        code, tiling, dtype = block.code, block.tiling, operand.value.dtype
        outer, inner = (side, tiling.depth) if operand.along_depth else (tiling.depth, side)
        self._lanes = operand.lanes if inner % operand.lanes == 0 else 1
        self._shape = outer, inner // self._lanes
        self._turns = ceil_div(math.prod(self._shape), tiling.threads)
        self.tile = code.array((tiling.depth, _pitch(side)), dtype, "tile")
        self._staged = code.array((tiling.threads, self._turns, self._lanes), dtype, "staged")

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Gives the thread, its turn, and the place in the tile: by row, and by vector."""
        block = self._block
        with block.threads() as thread, block.unrolled(self._turns) as turn:
            number = turn * block.tiling.threads + thread
            with block.code.when(number < math.prod(self._shape)):
                yield thread, turn, number // self._shape[1], number % self._shape[1]

    def fetch(self, step: Expr) -> None:
        block, operand, lanes = self._block, self._operand, self._lanes
        code, stage = block.code, block.matmul.stage
        sides = [(block.matmul.depth, step * block.tiling.depth), (operand.axes, self._origin)]
        (slow, slow_start), (fast, fast_start) = sides[::-1] if operand.along_depth else sides
        with self._vectors() as (thread, turn, line, vector):
            line, vector = slow_start + line, fast_start // lanes + vector
            at = block.fixed | _digits(slow, line) | _digits(fast, vector, lanes)
            valid = (line < size(slow)) & (vector < size(fast) // lanes)
            for part in conjuncts(substitute(operand.valid, at)):
                # What a condition reads may exist only where the earlier ones hold.
                valid = op("guard", valid, part, False) if part.buffers else valid & part
            if lanes == 1:
                value = op("guard", valid, substitute(operand.value, at), 0)
                code.store(self._staged[thread, turn, 0], value)
                return
            with block.unrolled(lanes) as lane:
                code.store(self._staged[thread, turn, lane], 0)
            with code.when(valid):
                source = operand.load.buffer
                four = code.array((lanes,), source.dtype, "four")
                # By its offset, since only that is known to be dense, and not the last index.
                start = substitute(offset_in(stage, operand.load), at)
                with code.bound(lanes, LoopKind.VECTORIZED) as lane:
                    code.store(four[lane], source[(*[ZERO] * len(source.shape[1:]), start + lane)])
                with block.unrolled(lanes) as lane:
                    value = replace_node(operand.value, operand.load, four[lane])
                    code.store(self._staged[thread, turn, lane], value)

    def publish(self) -> None:
        block, lanes = self._block, self._lanes
        with self._vectors() as (thread, turn, line, vector), block.unrolled(lanes) as lane:
            place = [line, vector * lanes + lane]
            element = self.tile[place[::-1] if self._operand.along_depth else place]
            block.code.store(element, self._staged[thread, turn, lane])


class _Block:
    """Writes what one block does for the tile of results that starts at `top` and `left`."""

    def __init__(
        self, code: _Writer, matmul: Matmul, tiling: BlockTiling, batch: Expr, top: Expr, left: Expr
    ) -> None:
        self.code, self.matmul, self.tiling = code, matmul, tiling
        self._top, self._left = top, left
        units: dict[Var, Expr] = {x: ZERO for x in matmul.stage.all_axes if x.extent == 1}
        self.fixed = units | _digits(matmul.batch, batch)
        shape = tiling.threads, tiling.rows, tiling.columns
        self._sums = code.array(shape, matmul.stage.value.dtype, "sums")

    def threads(self) -> AbstractContextManager[Var]:
        return self.code.bound(self.tiling.threads, LoopKind.THREAD)

    def unrolled(self, count: int) -> AbstractContextManager[Var]:
        return self.code.bound(count, LoopKind.UNROLLED)

    def _group(self, thread: Expr) -> tuple[Expr, ...]:
        tiling = self.tiling
        return unravel(thread, (tiling.slices, tiling.threads_down, tiling.threads_across))

    @contextmanager
    def _registers(self, thread: Expr) -> Iterator[tuple[Load, Expr, Expr]]:
        """Gives each of a thread's sums, with its row and column in the block's tile."""
        tiling, (_, y, x) = self.tiling, self._group(thread)
        with self.unrolled(tiling.rows) as i, self.unrolled(tiling.columns) as j:
            row = _spread(y, tiling.threads_down, i, tiling.rows)
            yield (
                self._sums[thread, i, j],
                row,
                _spread(x, tiling.threads_across, j, tiling.columns),
            )

    def write(self) -> None:
        code, matmul, tiling = self.code, self.matmul, self.tiling
        data = _Panel(self, matmul.data, self._top, tiling.height)
        weights = _Panel(self, matmul.weights, self._left, tiling.width)
        with self.threads() as thread, self._registers(thread) as (total, _, _):
            code.store(total, 0)
        steps = ceil_div(size(matmul.depth), tiling.depth)
        data.fetch(ZERO)
        weights.fetch(ZERO)
        with code.loop(steps) as step:
            data.publish()
            weights.publish()
            with code.when(step + 1 < steps):
                data.fetch(step + 1)
                weights.fetch(step + 1)
            with self.threads() as thread, code.loop(tiling.depth // tiling.slices) as turn:
                k = turn * tiling.slices + self._group(thread)[0]
                with self._registers(thread) as (total, row, column):
                    product = data.tile[k, row] * weights.tile[k, column]
                    code.store(total, matmul.stage.combine([total], [product])[0])
        if tiling.slices > 1:
            self._add_slices()
            return
        with self.threads() as thread, self._registers(thread) as (total, row, column):
            self._finish(total, row, column)

    def _add_slices(self) -> None:
        code, tiling = self.code, self.tiling
        parts = code.array((tiling.slices, tiling.height, tiling.width), self._sums.dtype, "parts")
        with self.threads() as thread, self._registers(thread) as (total, row, column):
            code.store(parts[self._group(thread)[0], row, column], total)
        with code.bound(tiling.height * tiling.width, LoopKind.THREAD) as place:
            row, column = unravel(place, (tiling.height, tiling.width))
            first, *rest = (parts[n, row, column] for n in range(tiling.slices))
            self._finish(sum(rest, first), row, column)

    def _finish(self, total: Expr, row: Expr, column: Expr) -> None:
        stage, epilogue = self.matmul.stage, self.matmul.epilogue
        down, across = self.matmul.data.axes, self.matmul.weights.axes
        row, column = self._top + row, self._left + column
        at = self.fixed | _digits(down, row) | _digits(across, column)
        with self.code.when((row < size(down)) & (column < size(across))):
            for output, value in zip(epilogue.outputs, epilogue.values, strict=True):
                value = replace_node(value, stage.output[positions(stage.axes)], total)
                self.code.store(output[[at[x] for x in stage.axes]], substitute(value, at))
