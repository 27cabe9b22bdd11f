"""The sketch for tiled reductions on a CPU with vectors and caches."""

from collections.abc import Iterator
from typing import NamedTuple

from mlfc.tir.analysis.patterns import iteration_count
from mlfc.tir.analysis.skipping import varying_axes
from mlfc.tir.indexing import ceil_div
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tuning.sketches.cost import estimate_cycles
from mlfc.tuning.sketches.sketch import (
    MIN_PREFETCHED_BYTES,
    Candidate,
    Choices,
    SketchInput,
    accumulator,
    parallelize,
    prefetch_panels,
    vectorize_copy,
)
from mlfc.tuning.sketches.tiled_reduction import TiledReduction
from mlfc.tuning.sketches.tiles import (
    RegisterTiling,
)

_SMALL_TILE = 16
"""In registers, with its operands and one to spare."""


class _Steps(NamedTuple):
    """A loop, and how many terms of the sum each of its iterations adds."""

    loop: str
    terms: int


class TiledSketch(TiledReduction):
    """Schedules for a reduction and its epilogue, one for each `RegisterTiling` that fits."""

    def __init__(self, task: SketchInput) -> None:
        super().__init__(task)
        self._threads = task.threads_for(iteration_count(self._roles.stage) / self._lanes)

    def candidates(self) -> Iterator[Candidate]:
        work, machine = self._workload, self._task.machine
        for rows, vectors in self._tiles(machine):
            units = work.outer_rows[-1] if work.outer_rows else ceil_div(work.rows, rows)
            blocks = {ceil_div(units, n) for n in _part_counts(1 if work.cached else units)}
            for block in sorted(blocks if work.packs else blocks | {0}):
                tiling = RegisterTiling(rows, vectors, block)
                yield Candidate(
                    estimate_cycles(work, tiling, machine, self._threads), tiling._asdict()
                )

    def schedule(self, choices: Choices) -> Schedule:
        tiling, roles = RegisterTiling(**choices), self._roles
        schedule = Schedule(self._task.kernel)
        root, total = schedule.nests[-1].name, accumulator(schedule)
        packed = self._pack(schedule, total, tiling) if self._packs() else None
        if not roles.stage.value.dtype.is_float:
            schedule.start_from_bias(total)
        loops = self._tile_root(schedule, root, tiling, self._lanes)
        panel, tile, shared = loops.panel, loops.tile, [*loops.outer, loops.panel]
        if not loops.inner:
            panel = tile = parallelize(schedule, root, shared, self._threads)[-1]
        elif self._threads > 1:
            schedule.parallel(root, schedule.fuse(root, shared))
        window = [] if roles.window is None or self._finds_edges() else [roles.window]
        self._hold_tile(schedule, total, window)
        if roles.row is not None and self._rows_vary():
            for stage in (total, root):
                schedule.stop_at_size(stage, roles.row.name)
        steps = self._steps(schedule, total, tiling)
        schedule.compute_at(total, root, tile)
        if packed and not self._has_constant_weights():
            self._schedule_packing(schedule, packed, tiling)
            if self._packs_by_panel():
                schedule.compute_at(packed, root, panel)
        if roles.stage.output.nbytes >= MIN_PREFETCHED_BYTES:
            schedule.prefetch_tile(root, tile)
        if steps and packed and tiling.block and self._has_constant_weights():
            self._prefetch_weights(schedule, total, steps, panel, tiling)
        if steps:
            self._prefetch_rows(schedule, total, steps, tile, tiling)
        return schedule

    def _rows_vary(self) -> bool:
        return self._roles.row in varying_axes(self._roles.stage)

    def _finds_edges(self) -> bool:
        """Whether each tap tests for both edges of the image, which then need no code of their own.

        Taps that share their vectors must stay unrolled.
        """
        return self._rows_vary() and self._workload.broadcasts

    def _set_borders_apart(self, schedule: Schedule, root: str, tiling: RegisterTiling) -> None:
        if not self._finds_edges():
            super()._set_borders_apart(schedule, root, tiling)

    def _steps(self, schedule: Schedule, total: str, tiling: RegisterTiling) -> _Steps | None:
        """The reduction's innermost loop, unless that is the window."""
        roles, work, machine = self._roles, self._workload, self._task.machine
        if not roles.over or (axis := roles.over[-1]) is roles.window:
            return None
        # Counting and prefetching take as many instructions in a small tile as in a large one.
        if (
            work.broadcasts
            and roles.window is None
            and axis.extent % 2 == 0
            and tiling.rows > 1
            and (tiling.rows + 1) * tiling.vectors + 2 <= min(machine.registers, _SMALL_TILE)
        ):
            pairs, within = schedule.split(total, axis.name, 2)
            schedule.unroll(total, within)
            return _Steps(pairs, 2)
        return _Steps(axis.name, 1)

    def _schedule_packing(self, schedule: Schedule, packed: str, tiling: RegisterTiling) -> None:
        columns, names = self._roles.column, [x.name for x in schedule[packed].stage.axes]
        panels, rest = divmod(columns.extent, tiling.vectors * self._lanes)
        if rest and names[-1] != columns.name:
            # Only the vectors that reach into the padding of the last panel need a mask.
            schedule.partition(packed, columns.name, [panels])
            schedule.partition(packed, names[-1], [rest // self._lanes * self._lanes])
        vectorize_copy(schedule, packed, self._lanes)

    def _prefetch_weights(
        self, schedule: Schedule, total: str, steps: _Steps, panels: str, tiling: RegisterTiling
    ) -> None:
        work = self._workload
        tiles = tiling.block * (ceil_div(work.rows, tiling.rows) if work.outer_rows else 1)
        width = min(tiling.vectors * self._lanes, self._roles.column.extent)
        prefetch_panels(schedule, total, steps.loop, panels, width, tiles / steps.terms)

    def _prefetch_rows(
        self, schedule: Schedule, total: str, steps: _Steps, tiles: str, tiling: RegisterTiling
    ) -> None:
        """Where a tile's rows of data are one stretch of memory, fetch that of the next tile."""
        data, work = self._roles.data, self._workload
        is_stretch = work.broadcasts and work.row_stride_bytes == work.depth * work.element_bytes
        if data is not None and is_stretch and data.buffer.nbytes >= MIN_PREFETCHED_BYTES:
            read = schedule[total].stage.loads.index(data)
            size, step = tiling.rows * work.depth, tiling.rows * steps.terms
            schedule.prefetch(total, read, steps.loop, tiles, size, step)


def _part_counts(units: int) -> Iterator[int]:
    count = 1
    while count < units:
        yield count
        count = max(count + 1, count * 3 // 2)
    yield units
