"""The sketch for integer matmul and convolution, on whichever dot-product instruction there is.

For each tile of `rows` positions the data is packed once. Then come the panels of the weights,
`vectors` wide. Results are so written in order, which lets them overwrite data that is used up.
Where a core with caches has more weights than data, it is better with `panels_first`: all the data
is packed beforehand, and each panel serves all of it while the next is prefetched.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from mlfc.tir.analysis.patterns import iteration_count
from mlfc.tir.expr import Load
from mlfc.tir.indexing import ceil_div
from mlfc.tir.instructions.dot import INSTRUCTIONS
from mlfc.tir.scheduling.rewrites import kept_wide
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.scheduling.tensorize import (
    MAX_UNROLLED_DEPTH,
    Operands,
    fits,
    operands_of,
    padded_taps,
    shares_words,
    step_count,
)
from mlfc.tir.stage import Axis, Reduce, extents
from mlfc.tir.stmt import LoopKind
from mlfc.tuning.sketches.sketch import (
    MIN_PREFETCHED_BYTES,
    Candidate,
    Choices,
    SketchInput,
    accumulator,
    parallelize,
    prefetch_panels,
    vectorize,
)
from mlfc.tuning.sketches.tiles import tile_sizes
from mlfc.tuning.sketches.words import is_dense, runs_in_words

_MAX_ROWS = 14
_MAX_VECTORS = 8
_POINTERS = 2
_LOOP_INSTRUCTIONS = 4
_TILE_INSTRUCTIONS = 12
_COPY_INSTRUCTIONS = 3
_UNROLLED_INSTRUCTIONS = 340
"""A loop body of this length makes the loop's own cost about 1%. More would only take flash."""
_TAIL_COST = 0.005
_ORDER_COST = 0.03
_MAX_UNROLLED_COPY = 16
_MIN_VECTOR_COPY = 4
_MAX_WIDENED_ROW = 1024
_MAX_STORED_SUMS = 96


def instruction_for(task: SketchInput) -> str | None:
    """The first of the machine's instructions that serves the task's contraction."""
    stage = task.kernel.stages[0]
    operands = operands_of(stage) if isinstance(stage, Reduce) else None
    if operands is None:
        return None
    names = (x for x in task.machine.dot_products if fits(INSTRUCTIONS[x], operands, task.kernel))
    return next((x for x in names if stage.axes or _pays_for_one_sum(task, x, operands)), None)


def _pays_for_one_sum(task: SketchInput, name: str, operands: Operands) -> bool:
    """It has no columns to fill vectors with, and none to share a long copy of its data."""
    row, taps = INSTRUCTIONS[name], math.prod(extents(operands.taps))
    return (
        row.depth > 1
        and not task.machine.vector_bytes
        and operands.weights.buffers <= task.kernel.constants
        and (taps <= _MAX_WIDENED_ROW or taps % (row.depth * row.lanes) == 0)
    )


class DotSketch:
    """Schedules for an integer contraction on one instruction, by tile and order of loops."""

    def __init__(self, task: SketchInput, instruction: str) -> None:
        stage = task.kernel.stages[0]
        assert isinstance(stage, Reduce)
        operands = operands_of(stage)
        assert operands is not None
        self._task, self._stage, self._name = task, stage, instruction
        self._operands: Operands = operands
        self._instruction = INSTRUCTIONS[instruction]
        self._lanes = max(1, task.machine.vector_bytes // 4)
        *others, self._column = stage.axes or [Axis("", 1)]
        self._groups = [axis for axis in others if axis in operands.weights.vars]
        rows = [axis for axis in others if axis not in self._groups]
        self._row = rows[-1] if rows else None
        self._outer = [axis for axis in others if axis is not self._row]
        self._nibbles = shares_words(self._instruction, operands, task.kernel)
        words = step_count(self._instruction, operands, nibbles=self._nibbles)
        self._steps = words // self._instruction.lanes

    def candidates(self) -> Iterator[Candidate]:
        height = 1 if self._row is None else self._row.extent
        width = ceil_div(self._column.extent, self._lanes)
        for vectors in range(1, min(_MAX_VECTORS, width) + 1):
            for rows in range(1, min(_MAX_ROWS, height) + 1):
                if rows * vectors > 1 and not self._fits_registers(rows, vectors):
                    break
                cost = sum(
                    across * down * self._tile_cycles(r, v)
                    for r, down in tile_sizes(height, rows)
                    for v, across in tile_sizes(width, vectors)
                )
                if self._reads_in_place(1, vectors) and not self._reads_in_place(rows, vectors):
                    cost += height * self._steps * _COPY_INSTRUCTIONS
                # Each other size of tile is another copy of the code.
                cost *= 1 + _TAIL_COST * ((height % rows > 0) + (width % vectors > 0))
                cost *= math.prod(extents(self._outer))
                for first, factor in self._orders().items():
                    choices = {"rows": rows, "vectors": vectors, "panels_first": first}
                    yield Candidate(cost * factor, choices)

    def _orders(self) -> dict[int, float]:
        """The values of `panels_first`, each with a factor for the cost."""
        weights = self._operands.weights
        if self._lanes == 1 or self._groups or not self._has_constant_weights():
            return {0: 1}
        rows = math.prod(extents(self._stage.axes[:-1]))
        size = math.prod(x.extent for x in self._stage.all_axes if x in weights.vars)
        better = size >= MIN_PREFETCHED_BYTES and self._column.extent > rows
        return {0: 1, 1: 1 - _ORDER_COST if better else 1 + _ORDER_COST}

    def _has_constant_weights(self) -> bool:
        """Where the constant is the left operand, it is the data that gets packed."""
        return self._operands.weights.buffers <= self._task.kernel.constants

    def _fits_registers(self, rows: int, vectors: int) -> bool:
        instruction = self._instruction
        if rows * vectors > instruction.accumulators:
            return False
        if instruction.overwrites:
            return 1 in (rows, vectors)
        # Operands that are vectors along the reduction have registers of their own.
        held = 0 if instruction.lanes > 1 else (vectors if rows > 1 else 1) + 1
        # A single row has so little work for each weight that weights are loaded in pairs.
        pointers = _POINTERS + 2 * (rows == 1 and instruction.unpacking > 0)
        others = pointers if self._lanes == 1 else instruction.temporaries
        sums = rows * vectors * instruction.sums.bits // 32
        needed = sums + held * instruction.operations + others + self._nibbles * (rows == 1)
        return needed <= self._task.machine.registers

    def _step_cycles(self, rows: int, vectors: int) -> int:
        """A double load counts as two: one instruction, but a cycle for each word."""
        instruction = self._instruction
        return rows * instruction.operations + vectors * (
            1 + instruction.unpacking + rows * instruction.operations
        )

    def _unroll(self, rows: int, vectors: int) -> int:
        """How many steps one iteration takes. A core with vectors hides a loop's cost by itself."""
        if self._lanes > 1:
            return 1
        length = min(_UNROLLED_INSTRUCTIONS * min(rows, 2) // 2, self._task.machine.loop_bytes // 4)
        most = max(1, length // self._step_cycles(rows, vectors))
        if reach := self._instruction.reach:
            most = min(
                most, reach // (max(rows, vectors) if self._instruction.overwrites else vectors)
            )
        if reach or length < _UNROLLED_INSTRUCTIONS // 2:
            return ceil_div(self._steps, ceil_div(self._steps, most))
        even = ceil_div(self._steps, max(1, round(self._steps / most)))
        # A rest of steps would be further code, with addresses of its own.
        nearby = sorted(range(even * 3 // 4 + 1, even * 4 // 3 + 1), key=lambda n: abs(n - even))
        return next((n for n in nearby if self._steps % n == 0), even)

    def _tile_cycles(self, rows: int, vectors: int) -> float:
        loops = ceil_div(self._steps, self._unroll(rows, vectors)) * _LOOP_INSTRUCTIONS
        steps = self._steps * self._step_cycles(rows, vectors)
        return steps + loops + _TILE_INSTRUCTIONS + 2 * vectors

    def schedule(self, choices: Choices) -> Schedule:
        rows, vectors = choices["rows"], choices["vectors"]
        schedule = Schedule(self._task.kernel)
        root, total = schedule.nests[-1].name, accumulator(schedule)
        layout = "interleaved" if self._lanes == self._instruction.lanes == 1 else "rows"
        data = schedule.tensorize(
            total, self._name, "unpacked" if self._reads_in_place(rows, vectors) else layout
        )
        if not self._stage.axes:
            self._schedule_total(schedule, total, rows, self._unroll(rows, vectors))
            if data is not None:
                self._schedule_data(schedule, data)
            return schedule
        self._pack_weights(schedule, total, vectors * self._lanes)
        schedule.start_from_bias(total)

        width, lanes = vectors * self._lanes, self._lanes
        if in_vectors := self._finishes_in_vectors():
            lanes = self._instruction.lanes
            width = self._stretch(rows, math.lcm(vectors, lanes))
        if self._lanes == 1:
            schedule.keep_wide(root)
            schedule.interleave([root] if in_vectors else [total, root], self._column.name, lanes)
        panel, columns = schedule.split(root, self._column.name, width)
        outer = [axis.name for axis in self._outer]
        unrolled = [vectorize(schedule, root, columns, lanes)]
        if self._row is not None:
            tiles, within = schedule.split(root, self._row.name, rows)
            outer.append(tiles)
            # A channel's constants are then used up before the next one's are loaded.
            unrolled.insert(1 if self._lanes == 1 else 0, within)
        first = choices["panels_first"]
        # What the inner loops reuse stays with one thread.
        shared, inner = ([panel], outer) if first or not outer else (outer, [panel])
        schedule.reorder(root, [*shared, *inner, *unrolled])
        for loop in unrolled[in_vectors:]:
            schedule.unroll(root, loop)
        threads = self._task.threads_for(iteration_count(self._stage) / self._lanes)
        shared = parallelize(schedule, root, shared, threads)

        tile = schedule.cache_write(total) if in_vectors else total
        steps = self._schedule_total(schedule, tile, rows, self._unroll(rows, vectors))
        schedule.compute_at(total, root, [*shared, *inner][-1])
        if in_vectors:
            schedule.compute_at(tile, total, self._store_tiles(schedule, total, vectors))
        if first:
            width = min(vectors * self._lanes, self._column.extent)
            count = ceil_div(math.prod(extents(self._stage.axes[:-1])), rows)
            prefetch_panels(schedule, total, steps, shared[-1], width, count)
        if data is not None:
            self._schedule_data(schedule, data)
            if first:
                parallelize(
                    schedule, data, [x.name for x in schedule[data].stage.axes[:-1]], threads
                )
            elif outer:
                schedule.compute_at(data, root, shared[-1])
        return schedule

    def _finishes_in_vectors(self) -> bool:
        """Whether sums that come as scalars go through memory, for an epilogue on vectors."""
        kernel, lanes = self._task.kernel, self._instruction.lanes
        return (
            self._column.extent >= lanes > 1
            and len(kernel.stages) > 1
            and runs_in_words(replace(kernel, stages=(kept_wide(kernel.stages[-1]),)))
        )

    def _stretch(self, rows: int, unit: int) -> int:
        """The columns whose sums are stored before any is finished."""
        most = max(unit, _MAX_STORED_SUMS // rows // unit * unit)
        columns = self._column.extent
        return next((n for n in range(most, most // 2, -unit) if columns % n == 0), most)

    def _store_tiles(self, schedule: Schedule, total: str, vectors: int) -> str:
        """Returns the loop over panels."""
        panel, columns = schedule.split(total, self._column.name, vectors)
        tile = [*([] if self._row is None else [self._row.name]), columns]
        schedule.reorder(total, [panel, *tile])
        for loop in tile:
            schedule.unroll(total, loop)
        return panel

    def _reads_in_place(self, rows: int, vectors: int) -> bool:
        """Whether the data is already in words, one after another, or is better widened as it goes.

        It is if one panel reads it, or if the copy of a single row would be large.
        """
        data, (*outer, inner) = self._operands.data, self._operands.taps
        instruction = self._instruction
        is_long = self._row is None and inner.extent > _MAX_WIDENED_ROW
        copies = self._lanes > 1 or not (is_long or vectors >= self._column.extent)
        return (
            isinstance(data, Load)
            and not (outer or (instruction.widens and copies))
            # An unaligned vector load has so short an offset that each row would need a pointer.
            and (rows == 1 or instruction.lanes == 1)
            and (self._lanes == 1 or data.dtype != instruction.offset_type)
            and self._is_dense()
            and inner.extent % (instruction.depth * instruction.lanes << self._nibbles) == 0
        )

    def _is_dense(self) -> bool:
        """Whether the innermost taps read consecutive elements, or else only padding."""
        return is_dense(self._stage, self._operands.data, self._operands.taps[-1])

    def _pack_weights(self, schedule: Schedule, total: str, width: int) -> None:
        if not self._has_constant_weights():
            return
        column, lanes = self._column.name, self._instruction.lanes
        layout = [(axis.name, 1) for axis in self._groups]
        layout += [(column, width), ("k", lanes), (column, 1), *([("k", 1)] if lanes > 1 else [])]
        reads = [load.buffer for load in schedule[total].stage.loads]
        schedule.cache_read(total, reads.index(schedule.packings[0].output), layout)

    def _schedule_total(self, schedule: Schedule, total: str, rows: int, unroll: int) -> str:
        """Returns the loop over steps."""
        tile = [] if self._row is None else [self._row.name]
        if self._stage.axes:
            tile.append(vectorize(schedule, total, self._column.name, self._lanes))
        if self._nibbles:
            # A single row uses up a word at once. Several rows rather load it again.
            tile.insert(len(tile) if rows == 1 else 0, "half")
        loop = vectorize(schedule, total, "k", self._instruction.lanes)
        steps, repeats = schedule.split(total, loop, ceil_div(unroll, 1 + self._nibbles))
        lanes = [x.name for x in schedule[total].loops if x.kind is LoopKind.VECTORIZED]
        schedule.reorder(total, [steps, repeats, *tile, *lanes])
        for loop in (repeats, *tile):
            schedule.unroll(total, loop)
        return steps

    def _schedule_data(self, schedule: Schedule, data: str) -> None:
        """Give each tap its own loop, in which the division of `k` into taps simplifies away."""
        instruction = self._instruction
        axes = [axis.name for axis in schedule[data].stage.axes]
        schedule.reorder(data, sorted(axes, key=lambda name: name == "k"))
        *outer, inner = padded_taps(instruction, self._operands)
        if inner % instruction.depth and outer:
            assert math.prod(outer) * inner <= MAX_UNROLLED_DEPTH
            schedule.unroll(data, "k")
            return
        run, whole = (
            ceil_div(inner, instruction.depth),
            self._operands.taps[-1].extent // instruction.depth,
        )
        schedule.partition(data, "k", [math.prod(outer) * run if outer else whole])
        loop = "k"
        if outer:
            taps, loop = schedule.split(data, loop, run)
            for extent in reversed(outer[1:]):
                taps, tap = schedule.split(data, taps, extent)
                if run * extent <= _MAX_UNROLLED_COPY:
                    schedule.unroll(data, tap)
        # A run of a few words is quicker one word at a time than gathered.
        if self._lanes > 1 and whole >= _MIN_VECTOR_COPY:
            vectorize(schedule, data, loop, self._lanes)
            return
        fills_vectors = whole % instruction.lanes == 0 and whole * instruction.depth == inner
        # Helium cannot gather bytes into words, nor choose between lanes.
        if fills_vectors and (instruction.lanes == 1 or self._is_dense()):
            loop = vectorize(schedule, data, loop, instruction.lanes)
        _, copies = schedule.split(data, loop, _MAX_UNROLLED_COPY)
        schedule.unroll(data, copies)
