"""What the sketches share that keep a tile of a reduction's results in registers.

They serve matmul and every kind of convolution and pooling. The tile is `rows` positions along one
axis by `vectors` vectors along the last. Around it the loops are, from the outside in:

    groups      the axes along which the weights differ, such as attention's heads
    blocks      of `block` tile rows, or image rows, whose data stays in cache
    panels      of the weights, one tile wide
    the block's tiles

A `block` of zero puts the panels innermost, which suits kernels that have few weights or none.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlfc.target import Machine
from mlfc.tir.analysis.patterns import as_contraction, iteration_count, stride_along
from mlfc.tir.expr import Load, Op
from mlfc.tir.indexing import ceil_div, coefficient, round_up
from mlfc.tir.scheduling.rewrites import is_always_read
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Axis, Reduce
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import conjuncts, walk
from mlfc.tuning.sketches.sketch import (
    SketchInput,
    vectorize,
)
from mlfc.tuning.sketches.tiles import (
    MatmulShape,
    RegisterTiling,
    fits_registers,
)
from mlfc.tuning.sketches.words import is_packed_when_compiling

_MAX_UNROLLED_WINDOW = 7
_MAX_ROWS = 16
_MAX_VECTORS = 8


class RootLoops(NamedTuple):
    """The loops around a tile: that over the panels, and those outside and inside it."""

    outer: list[str]
    panel: str
    inner: list[str]

    @property
    def tile(self) -> str:
        """The loop of which each iteration is one tile."""
        return [self.panel, *self.inner][-1]


@dataclass(frozen=True)
class _Roles:
    """What each axis and operand of the reduction is to the sketch."""

    stage: Reduce
    data: Load | None
    weights: Load | None
    groups: tuple[Axis, ...]
    outer_rows: tuple[Axis, ...]
    row: Axis | None
    column: Axis
    over: tuple[Axis, ...]
    """The reduced axes, in the order that reads the data most nearly in sequence."""
    window: Axis | None
    """The reduced axis that slides along `row`, if it is short enough to unroll."""


def _assign_roles(stage: Reduce, lanes: int) -> _Roles:
    *others, column = stage.axes
    data, weights = as_contraction(stage) or (next(iter(stage.loads), None), None)
    groups = tuple(axis for axis in others if weights is not None and axis in weights.vars)
    rows = [axis for axis in others if axis not in groups]
    row = rows.pop() if rows else None

    def stride(axis: Axis) -> int:
        return 0 if data is None else abs(stride_along(stage, data, axis) or 0)

    over = tuple(sorted(stage.over, key=lambda axis: -stride(axis)))
    bounded = {x for c in conjuncts(stage.where) if row in c.vars for x in c.vars}
    sliding = [
        axis
        for axis in over
        if row is not None and axis.extent <= _MAX_UNROLLED_WINDOW
        if axis in bounded or (stride(axis) and stride(row) in (stride(axis), 2 * stride(axis)))
    ]
    window = sliding[-1] if sliding else None
    broadcasts = lanes > 1 and data is not None and column not in data.vars
    if broadcasts and window is not None and window is over[-1]:
        # Neighbouring taps would share their broadcasts, which are too many to keep in registers.
        over = (window, *over[:-1])
    elif lanes > 1 and not broadcasts and window is not None:
        # They should share their vectors.
        over = (*(axis for axis in over if axis is not window), window)
    return _Roles(stage, data, weights, groups, tuple(rows), row, column, over, window)


class TiledReduction:
    """A reduction and its epilogue, with the steps that tile them on any machine."""

    def __init__(self, task: SketchInput) -> None:
        stage = task.kernel.stages[0]
        assert isinstance(stage, Reduce)
        self._task, self._lanes = task, task.lanes(stage)
        self._roles = _assign_roles(stage, self._lanes)
        self._workload = self._describe()

    def _describe(self) -> MatmulShape:
        roles = self._roles
        stage, data, row = roles.stage, roles.data, roles.row

        def stride(axis: Axis | None) -> int:
            return (
                abs(stride_along(stage, data, axis) or 0)
                if data is not None and axis is not None
                else 0
            )

        extent = self._task.extents(stage).__getitem__
        used = math.prod(
            extent(x) / x.extent for x in stage.all_axes if data is not None and x in data.vars
        )
        data_bytes = (
            0
            if data is None
            else min(data.buffer.nbytes, iteration_count(stage) * stage.output.dtype.bytes)
        )
        size = stage.output.dtype.bytes
        broadcasts = data is not None and roles.column not in data.vars
        inner = [x for x in roles.over[-1:] if x is not roles.window]
        return MatmulShape(
            groups=math.prod(map(extent, roles.groups)),
            outer_rows=tuple(map(extent, roles.outer_rows)),
            rows=1 if row is None else extent(row),
            columns=extent(roles.column),
            depth=math.prod(map(extent, stage.over)),
            lanes=self._lanes,
            element_bytes=size,
            data_bytes=int(data_bytes * used) // math.prod(map(extent, roles.groups)),
            row_stride_bytes=stride(row) * size,
            broadcasts=broadcasts,
            weighted=roles.weights is not None,
            packs=self._packs_by_panel(),
            cached=self._task.block is not None,
            window=1 if roles.window is None else roles.window.extent,
            inner_terms=inner[0].extent if broadcasts and inner else 1,
            prefetches=row is not None and self._has_constant_weights() and self._packs(),
            decoding=_decoding(stage, self._lanes) if self._task.machine.float_registers else 0,
        )

    def _has_constant_weights(self) -> bool:
        weights = self._roles.weights
        return weights is not None and weights.buffers <= self._task.kernel.constants

    def _packs_by_panel(self) -> bool:
        """Weights that arrive at run time are packed as they are needed, except in a chain."""
        return self._packs() and not self._has_constant_weights() and self._task.block is None

    def _packs(self) -> bool:
        roles = self._roles
        if roles.weights is None:
            return False
        if self._has_constant_weights():
            return is_packed_when_compiling(roles.stage, roles.weights, self._task.kernel.constants)
        # Helium's weights are dense already, and it has no masks to fill a panel with.
        return (
            self._lanes > 1
            and not self._task.machine.word_registers
            and is_always_read(roles.stage, roles.weights)
            and roles.row is not None
            and roles.data is not None
            and roles.column not in roles.data.vars
        )

    def _tiles(self, machine: Machine) -> Iterator[tuple[int, int]]:
        """The rows and the vectors of each tile that fits the machine's registers."""
        work = self._workload
        for vectors in range(1, min(_MAX_VECTORS, ceil_div(work.columns, work.lanes)) + 1):
            for rows in range(1, min(_MAX_ROWS, work.rows) + 1):
                if rows * vectors > 1 and not fits_registers(work, rows, vectors, machine):
                    break
                yield rows, vectors

    def _pack(
        self,
        schedule: Schedule,
        total: str,
        tiling: RegisterTiling,
        outer: Sequence[tuple[str, int]] = (),
    ) -> str:
        """Lay the weights out in panels, within any `outer` dimensions."""
        roles = self._roles
        assert roles.weights is not None
        width = tiling.vectors * self._lanes
        layout = [(axis.name, 1) for axis in roles.groups] + list(outer)
        if not self._packs_by_panel() and width < roles.column.extent:
            layout.append((roles.column.name, width))
        layout += [(axis.name, 1) for axis in roles.over if axis in roles.weights.vars]
        layout.append((roles.column.name, 1))
        return schedule.cache_read(total, roles.stage.loads.index(roles.weights), layout)

    def _hold_tile(
        self, schedule: Schedule, total: str, unrolled: Sequence[Axis], *, tap_last: bool = False
    ) -> None:
        """Put the sum's loops around the tile's, and unroll the tile and some reduced axes."""
        roles = self._roles
        inner = [] if roles.row is None else [roles.row.name]
        inner.append(vectorize(schedule, total, roles.column.name, self._lanes))
        lanes = [x.name for x in schedule[total].loops if x.kind is LoopKind.VECTORIZED]
        order = [*(axis.name for axis in roles.over), *inner]
        if tap_last:
            order.append(order.pop(len(roles.over) - 1))
        schedule.reorder(total, [*order, *lanes])
        for loop in (*(axis.name for axis in unrolled), *inner):
            schedule.unroll(total, loop)

    def _tile_root(
        self, schedule: Schedule, root: str, tiling: RegisterTiling, lanes: int
    ) -> RootLoops:
        """Split and order the epilogue's loops. Its vectors have `lanes`."""
        roles = self._roles
        panel, columns = schedule.split(root, roles.column.name, tiling.vectors * self._lanes)
        unrolled = [vectorize(schedule, root, columns, lanes)]
        rows = [axis.name for axis in roles.outer_rows]
        self._set_borders_apart(schedule, root, tiling)
        if roles.row is not None:
            tiles, within = schedule.split(root, roles.row.name, tiling.rows)
            rows.append(tiles)
            unrolled.insert(0, within)
        outer, inner = [axis.name for axis in roles.groups], []
        if tiling.block and rows:
            at = max(0, len(rows) - 2)
            blocks, block = schedule.split(root, rows[at], tiling.block)
            outer, inner = [*outer, *rows[:at], blocks], [block, *rows[at + 1 :]]
        else:
            outer += rows
        schedule.reorder(root, [*outer, panel, *inner, *unrolled])
        for loop in unrolled[:-1] if lanes < self._lanes else unrolled:
            schedule.unroll(root, loop)
        return RootLoops(outer, panel, inner)

    def _set_borders_apart(self, schedule: Schedule, root: str, tiling: RegisterTiling) -> None:
        if (row := self._roles.row) is not None:
            schedule.partition(root, row.name, self._border_cuts(row, tiling.rows))

    def _border_cuts(self, row: Axis, rows: int) -> list[int]:
        """The first and last tile boundary between which the window never leaves the data."""
        stage = self._roles.stage
        start, stop = 0, row.extent
        for condition in conjuncts(stage.where):
            match condition:
                case Op("le", (_, index)) if slope := coefficient(index, row):
                    room = stage.analyzer.bounds(index - row * slope).low
                    if math.isinf(room) or (index.buffers and self._task.machine.vector_bytes):
                        continue
                    if slope > 0:
                        start = max(start, ceil_div(-int(room), slope))
                    else:
                        stop = min(stop, int(room) // -slope + 1)
        cuts = [round_up(start, rows), stop // rows * rows if stop < row.extent else 0]
        return [cut for cut in cuts if 0 < cut < row.extent]


def _decoding(stage: Reduce, lanes: int) -> int:
    """A scalar also has to move from a register of the core to one for floats."""
    marks = [x.args[0] for x in walk(stage.value) if isinstance(x, Op) and x.name == "decoded"]
    floats = sum(isinstance(x, Op) and x.dtype.is_float for x in walk(*marks))
    return floats + (floats > 0 and lanes == 1)
