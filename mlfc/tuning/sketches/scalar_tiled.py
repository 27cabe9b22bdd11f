"""The sketch for tiled reductions on a microcontroller, or wherever code is plain C."""

from collections.abc import Iterator
from dataclasses import replace

from mlfc.tir.dtype import FLOAT32
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.scheduling.tensorize import is_pairable
from mlfc.tir.visit import conjuncts
from mlfc.tuning.sketches.scalar_cost import count_instructions, estimate_cycles, unrolled_steps
from mlfc.tuning.sketches.sketch import (
    Candidate,
    Choices,
    SketchInput,
    accumulator,
    set_tail_apart,
    store_vectors,
)
from mlfc.tuning.sketches.tiled_reduction import TiledReduction
from mlfc.tuning.sketches.tiles import (
    RegisterTiling,
)

_MAX_UNROLLED_TAPS = 9
_MAX_HELD_TAPS = 3
_WINDOW_BYTES = 512
"""About the code of a tile whose whole window is unrolled."""


class ScalarTiledSketch(TiledReduction):
    """Schedules for a reduction and its epilogue, one for each `RegisterTiling` that fits."""

    def __init__(self, task: SketchInput) -> None:
        super().__init__(task)
        is_float32 = self._roles.stage.value.dtype == FLOAT32
        self._in_fpu = bool(task.machine.float_registers) and is_float32
        """Whether it runs in the registers that a microcontroller has for floats."""

    def candidates(self) -> Iterator[Candidate]:
        work, machine = self._workload, self._task.machine
        if self._lanes > 1:
            machine = replace(machine, registers=machine.word_registers)
        elif self._in_fpu:
            machine = replace(machine, registers=machine.float_registers)
        is_counted = self._in_fpu or (self._lanes > 1 and "vmacc" in machine.dot_products)
        for rows, vectors in self._tiles(machine):
            # Results come in order, so that they can overwrite the data that is used up.
            for block in (0, 1):
                tiling = RegisterTiling(rows, vectors, block)
                if is_counted:
                    cycles = count_instructions(work, tiling, machine)
                else:
                    cycles = estimate_cycles(work, tiling, machine)
                yield Candidate(cycles, tiling.choices)

    def schedule(self, choices: Choices) -> Schedule:
        tiling, roles, task = RegisterTiling(**choices), self._roles, self._task
        schedule = Schedule(task.kernel)
        root, total = schedule.nests[-1].name, accumulator(schedule)
        # The vectors may serve the sum and not its epilogue.
        root_lanes = task.lanes(task.kernel.stages[-1])
        if pairs := self._pairs_taps():
            schedule.pair_taps(total, roles.over[0].name)
        elif self._packs():
            self._pack(schedule, total, tiling)
        in_order = roles.stage.value.dtype.is_float and not self._in_fpu
        if not in_order and root_lanes == self._lanes:
            schedule.start_from_bias(total)
        if self._is_scalar_window():
            schedule.interleave([total, root], roles.column.name, self._lanes)
        if root_lanes < self._lanes:
            set_tail_apart(schedule, root, roles.column, tiling.vectors * self._lanes)
        tile = self._tile_root(schedule, root, tiling, root_lanes).tile
        copy = None
        if root_lanes < self._lanes:
            copy, total = total, schedule.cache_write(total)
        self._schedule_sum(schedule, total, tiling, pairs=pairs)
        if copy:
            store_vectors(schedule, copy, [] if roles.row is None else [roles.row], self._lanes)
            schedule.compute_at(copy, root, tile)
        schedule.compute_at(total, root, tile)
        return schedule

    def _schedule_sum(
        self, schedule: Schedule, total: str, tiling: RegisterTiling, *, pairs: bool
    ) -> None:
        roles, work = self._roles, self._workload
        window = [] if roles.window is None else [roles.window]
        is_innermost = bool(window) and roles.window is roles.over[-1]
        # Holding a row of weights takes fewer registers than holding the tile's data.
        tap_last = pairs and is_innermost and window[0].extent <= _MAX_HELD_TAPS
        if self._writes_out_borders() and work.depth <= _MAX_UNROLLED_TAPS:
            window = list(roles.over)
        self._hold_tile(schedule, total, window, tap_last=tap_last)
        if self._in_fpu and roles.over and not is_innermost:
            steps = unrolled_steps(work, tiling, self._task.machine)
            schedule.unroll(total, schedule.split(total, roles.over[-1].name, steps)[1])

    def _is_scalar_window(self) -> bool:
        """Whether it is an integer depthwise layer on a core that hides no loop and no test."""
        work, is_float = self._workload, self._roles.stage.value.dtype.is_float
        return work.weighted and not (work.broadcasts or is_float)

    def _writes_out_borders(self) -> bool:
        return self._is_scalar_window() and self._task.machine.loop_bytes >= _WINDOW_BYTES

    def _set_borders_apart(self, schedule: Schedule, root: str, tiling: RegisterTiling) -> None:
        if self._roles.outer_rows and self._writes_out_borders():
            row = self._roles.outer_rows[-1]
            schedule.partition(root, row.name, self._border_cuts(row, 1))
        super()._set_borders_apart(schedule, root, tiling)

    def _pairs_taps(self) -> bool:
        """Pairs cannot skip their padding, and so need an image that is mostly inside."""
        roles, stage = self._roles, self._roles.stage
        has_pairs = "smlad" in self._task.machine.dot_products and self._lanes == 1
        if not (has_pairs and self._writes_out_borders() and roles.over and is_pairable(stage)):
            return False
        taps = roles.over[0]
        bordered = {x for part in conjuncts(stage.where) if taps in part.vars for x in part.vars}
        is_inside = taps.extent <= 3 or all(
            x.extent >= 2 * taps.extent for x in stage.axes if x in bordered
        )
        return is_inside and self._has_constant_weights() and self._packs()
