"""The sketch for integer matmul and convolution on RISC-V's vectors, with a column in each lane.

A step loads a row of weights as vectors, and multiplies it by one scalar for each of the tile's
`rows`. The data of a tile is read in place, or else packed once for all the panels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from mlfc.tir.expr import Load
from mlfc.tir.indexing import ceil_div
from mlfc.tir.instructions.dot import INSTRUCTIONS
from mlfc.tir.scheduling.rewrites import kept_wide
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.scheduling.tensorize import Operands, fits, operands_of
from mlfc.tir.stage import Reduce, extents
from mlfc.tir.stmt import LoopKind
from mlfc.tuning.sketches.sketch import (
    Candidate,
    Choices,
    SketchInput,
    accumulator,
    set_tail_apart,
    store_vectors,
    vectorize,
)
from mlfc.tuning.sketches.tiles import tile_sizes
from mlfc.tuning.sketches.words import is_dense, runs_in_words

_INSTRUCTION = "vmacc"
_WEIGHT_INSTRUCTIONS = 3
"""An address, a load and a widening."""
_TILE_INSTRUCTIONS = 12
_UNROLLED_INSTRUCTIONS = 300
_MAX_UNROLLED_COPY = 16
_PADDING_COST = 1.5
"""The last panel of weights is stored whole."""


def lane_operands(task: SketchInput) -> Operands | None:
    """The factors of the task's contraction, if the sketch serves it."""
    stage = task.kernel.stages[0]
    if _INSTRUCTION not in task.machine.dot_products or not isinstance(stage, Reduce):
        return None
    operands = operands_of(stage)
    serves = (
        operands is not None
        and fits(INSTRUCTIONS[_INSTRUCTION], operands, task.kernel)
        and operands.weights.buffers <= task.kernel.constants
        and any(axis.extent > 1 for axis in stage.axes[-1:])
    )
    return operands if serves else None


class LaneSketch:
    """Schedules for each tile of `rows` by `vectors` that fits in the registers."""

    def __init__(self, task: SketchInput, operands: Operands) -> None:
        self._task, self._operands, self._stage = task, operands, task.kernel.stages[0]
        *others, self._column = self._stage.axes
        self._lanes = min(task.machine.word_lanes, self._column.extent)
        self._groups = [axis for axis in others if axis in operands.weights.vars]
        self._rows = [axis for axis in others if axis not in self._groups][-1:]
        self._outer = [axis for axis in others if axis not in self._rows]
        # One group is the instructions' own.
        self._registers = task.machine.word_registers - 1

    def candidates(self) -> Iterator[Candidate]:
        height, columns = math.prod(extents(self._rows)), self._column.extent
        width, depth = ceil_div(columns, self._lanes), math.prod(extents(self._operands.taps))
        registers = self._registers
        for vectors in range(1, min(registers, width) + 1):
            held = (registers - vectors) // vectors
            for rows in range(1, min(height, max(held, vectors < registers)) + 1):
                cost: float = sum(
                    (depth * _step_instructions(r, v) + _TILE_INSTRUCTIONS) * down * across
                    for r, down in tile_sizes(height, rows)
                    for v, across in tile_sizes(width, vectors)
                )
                cost *= 1 + _PADDING_COST * (-width % vectors) / width
                choices = {"rows": rows, "vectors": vectors}
                yield Candidate(cost * math.prod(extents(self._outer)), choices)

    def schedule(self, choices: Choices) -> Schedule:
        rows, vectors, column = choices["rows"], choices["vectors"], self._column.name
        schedule, width = Schedule(self._task.kernel), vectors * self._lanes
        root, total = schedule.nests[-1].name, accumulator(schedule)
        layout = "unpacked" if self._reads_in_place() else "rows"
        data = schedule.tensorize(total, _INSTRUCTION, layout)
        packed = [load.buffer for load in schedule[total].stage.loads]
        panels = [*((x.name, 1) for x in self._groups), (column, width), ("k", 1), (column, 1)]
        schedule.cache_read(total, packed.index(schedule.packings[0].output), panels)
        schedule.keep_wide(root)
        if in_vectors := self._finishes_in_vectors():
            schedule.start_from_bias(total)

        if not in_vectors:
            set_tail_apart(schedule, root, self._column, width)
        panel, columns = schedule.split(root, column, width)
        outer = [axis.name for axis in self._outer]
        tile = [vectorize(schedule, root, columns, self._lanes if in_vectors else 1)]
        for row in self._rows:
            tiles, within = schedule.split(root, row.name, rows)
            outer.append(tiles)
            tile.append(within)
        schedule.reorder(root, [*outer, panel, *tile, *_lane_loops(schedule, root)])
        for loop in tile[not in_vectors :]:
            schedule.unroll(root, loop)

        # An epilogue with too few registers left finds the sums in memory, as a scalar one does.
        operands = len(schedule[root].stage.loads) - 1
        stored = not in_vectors or rows * vectors + operands > self._registers
        sums = schedule.cache_write(total) if stored else total
        self._schedule_sums(schedule, sums, _step_instructions(rows, vectors))
        if stored:
            store_vectors(schedule, total, self._rows, self._lanes)
            schedule.compute_at(total, root, panel)
        schedule.compute_at(sums, root, panel)
        if data is not None:
            self._schedule_data(schedule, data)
            if outer:
                schedule.compute_at(data, root, outer[-1])
        return schedule

    def _finishes_in_vectors(self) -> bool:
        kernel = self._task.kernel
        epilogue = replace(kernel, stages=tuple(map(kept_wide, kernel.stages[1:])))
        return not epilogue.stages or runs_in_words(epilogue)

    def _reads_in_place(self) -> bool:
        return isinstance(self._operands.data, Load) and len(self._operands.taps) == 1

    def _schedule_sums(self, schedule: Schedule, sums: str, step: int) -> None:
        tile = [axis.name for axis in self._rows]
        tile.append(vectorize(schedule, sums, self._column.name, self._lanes))
        length = min(_UNROLLED_INSTRUCTIONS, self._task.machine.loop_bytes // 4)
        unroll = 1 << int(math.log2(max(1, length / step)))
        steps, repeats = schedule.split(sums, "k", unroll)
        schedule.reorder(sums, [steps, repeats, *tile, *_lane_loops(schedule, sums)])
        for loop in (repeats, *tile):
            schedule.unroll(sums, loop)

    def _schedule_data(self, schedule: Schedule, data: str) -> None:
        """Give each tap its own loop, in which the division of `k` into taps simplifies away."""
        *outer, inner = self._operands.taps
        taps, run = schedule.split(data, "k", inner.extent)
        if is_dense(self._stage, self._operands.data, inner):
            run = vectorize(schedule, data, run, min(self._task.machine.word_lanes, inner.extent))
        schedule.unroll(data, schedule.split(data, run, _MAX_UNROLLED_COPY)[1])
        for axis in reversed(outer[1:]):
            taps, tap = schedule.split(data, taps, axis.extent)
            if axis.extent * ceil_div(inner.extent, self._lanes) <= _MAX_UNROLLED_COPY:
                schedule.unroll(data, tap)


def _lane_loops(schedule: Schedule, stage: str) -> list[str]:
    return [x.name for x in schedule[stage].loops if x.kind is LoopKind.VECTORIZED]


def _step_instructions(rows: int, vectors: int) -> int:
    return rows + vectors * (_WEIGHT_INSTRUCTIONS + rows)
