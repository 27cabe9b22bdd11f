"""The sketch for tiled reductions on a CPU with vectors and caches.

Where a product's operands would outgrow the second cache, its sum is cut into `parts`:

    groups, blocks
    sections    of `panels` panels. The totals of a block's section stay in cache
    parts       with the block's data first copied together, if `copies`
    panels
    the block's tiles
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import NamedTuple

from mlfc.tir.analysis.patterns import iteration_count
from mlfc.tir.analysis.skipping import varying_axes
from mlfc.tir.indexing import ceil_div
from mlfc.tir.scheduling.rewrites import is_always_read
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Axis, Reduce, extents
from mlfc.tuning.sketches.cost import estimate_cycles
from mlfc.tuning.sketches.sketch import (
    MIN_PREFETCHED_BYTES,
    Candidate,
    Choices,
    SketchInput,
    accumulator,
    parallelize,
    set_tail_apart,
    vectorize,
    vectorize_copy,
)
from mlfc.tuning.sketches.tiled_reduction import TiledReduction
from mlfc.tuning.sketches.tiles import RegisterTiling, usual_steps

_PARTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_SHORTEST_PART, _LONGEST_PART = 128, 2048
_LEAST_BLOCK_ROWS = 32
_LEADERS = 5
"""How many tiles are tried in parts, and how many candidates with other `steps`."""
_STEPS = (1, 2, 4)
_CACHE_LINE = 64
_FEW_ROWS = 64
_LEAST_STREAMS, _MAX_STREAMS = 4, 8
_MIN_PREFETCHED_WEIGHTS = 1 << 15


class _Steps(NamedTuple):
    """A loop, and how many terms of the sum each of its iterations adds."""

    loop: str
    terms: int


class TiledSketch(TiledReduction):
    """Schedules for a reduction and its epilogue, one for each `RegisterTiling` that fits."""

    def __init__(self, task: SketchInput) -> None:
        super().__init__(task)
        roles, varying = self._roles, varying_axes(self._roles.stage)
        blocked = roles.outer_rows[-1] if roles.outer_rows else roles.row
        self._workload = self._workload._replace(
            open_rows=roles.row in varying, open_blocks=blocked in varying and task.block is None
        )
        self._threads = task.threads_for(iteration_count(self._roles.stage) / self._lanes)

    def candidates(self) -> Iterator[Candidate]:
        tiles = list(self._tiles(self._task.machine))
        found = self._estimated(x for tile in tiles for x in self._blockings(*tile))
        if self._long_axis is not None:
            cached, machine = self._workload._replace(cached=True), self._task.machine
            tiles.sort(
                key=lambda x: estimate_cycles(cached, RegisterTiling(x[0], x[1], 0), machine, 1)
            )
            found |= self._estimated(x for tile in tiles[:_LEADERS] for x in self._partings(*tile))
        if self._workload.inner_terms > 1:
            for tiling in sorted(found, key=found.__getitem__)[:_LEADERS]:
                others = (
                    n
                    for n in _STEPS
                    if n != usual_steps(self._workload, tiling, self._task.machine)
                )
                found |= {tiling._replace(steps=n): found[tiling] * 1.02 for n in others}
        return (Candidate(cycles, tiling.choices) for tiling, cycles in found.items())

    def _estimated(self, tilings: Iterable[RegisterTiling]) -> dict[RegisterTiling, float]:
        work, machine = self._workload, self._task.machine
        return {x: estimate_cycles(work, x, machine, self._threads) for x in tilings}

    def _blockings(self, rows: int, vectors: int) -> list[RegisterTiling]:
        work = self._workload
        units = work.outer_rows[-1] if work.outer_rows else ceil_div(work.rows, rows)
        blocks = [units] if work.cached else _share_sizes(units)
        blocks += [units * 3 // 2 + 1, units * 2] * work.open_blocks
        return [RegisterTiling(rows, vectors, x) for x in (blocks if work.packs else [0, *blocks])]

    @cached_property
    def _long_axis(self) -> Axis | None:
        """The one to cut the sum along, if its operands may outgrow the second cache."""
        roles, work = self._roles, self._workload
        is_product = work.prefetches and work.broadcasts and roles.stage.value.dtype.is_float
        weight_bytes = work.depth * work.columns * work.element_bytes
        if is_product and not work.cached and weight_bytes > self._task.machine.l2_bytes / 2:
            return max(roles.over, key=lambda x: x.extent, default=None)
        return None

    def _partings(self, rows: int, vectors: int) -> Iterator[RegisterTiling]:
        work, roles, axis = self._workload, self._roles, self._long_axis
        assert axis is not None and roles.data is not None
        counts = [
            n
            for n in _PARTS
            if _SHORTEST_PART <= work.depth // n <= _LONGEST_PART and axis.extent >= n * self._lanes
        ]
        counts = [n for n in counts if axis.extent % (n * self._lanes) == 0] or counts
        *others, whole = self._blockings(rows, vectors)
        unit = work.rows if work.outer_rows else rows
        blockings = [*(x for x in others if x.block * unit >= _LEAST_BLOCK_ROWS), whole]
        # The last section of the weights is stored whole, so it may not be much shorter.
        panels = ceil_div(work.columns, vectors * self._lanes)
        widths = [
            n for n in _share_sizes(panels) if -panels % n <= panels // 24 and n >= min(panels, 2)
        ]
        # A window's taps would each get a copy.
        copied = math.prod(x.extent for x in roles.stage.all_axes if x in roles.data.vars)
        can_copy = copied <= roles.data.buffer.size and is_always_read(roles.stage, roles.data)
        can_copy &= roles.window is None
        for tiling, parts, width, copies in product(blockings, counts, widths, range(1 + can_copy)):
            # A copy of a shorter last part would read past the end of each row.
            if not (copies and axis.extent % parts):
                yield tiling._replace(parts=parts, panels=width, copies=copies)

    def schedule(self, choices: Choices) -> Schedule:
        tiling = RegisterTiling(**choices)
        return self._in_parts(tiling) if tiling.parts > 1 else self._whole(tiling)

    def _whole(self, tiling: RegisterTiling) -> Schedule:
        """Each tile adds up its whole sum, and goes through the epilogue from its registers."""
        roles, schedule = self._roles, Schedule(self._task.kernel)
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
        steps = self._schedule_sum(schedule, total, tiling)
        self._stop_at_size(schedule, [total, root])
        schedule.compute_at(total, root, tile)
        if packed and not self._has_constant_weights():
            self._schedule_packing(schedule, packed, tiling)
            if self._packs_by_panel():
                schedule.compute_at(packed, root, panel)
        if roles.stage.output.nbytes >= MIN_PREFETCHED_BYTES:
            schedule.prefetch_tile(root, tile)
        if steps and tiling.block and self._workload.prefetches:
            self._prefetch_weights(schedule, total, steps, panel, tiling)
        if steps:
            self._prefetch_rows(schedule, total, steps, tile, tiling)
        return schedule

    def _stop_at_size(self, schedule: Schedule, stages: Iterable[str]) -> None:
        if self._roles.row is not None and self._workload.open_rows:
            for stage in stages:
                schedule.stop_at_size(stage, self._roles.row.name)

    def _finds_edges(self) -> bool:
        """Whether each tap tests for both edges of the image, which then need no code of their own.

        Taps that share their vectors must stay unrolled.
        """
        return self._workload.open_rows and self._workload.broadcasts

    def _set_borders_apart(self, schedule: Schedule, root: str, tiling: RegisterTiling) -> None:
        if not self._finds_edges():
            super()._set_borders_apart(schedule, root, tiling)

    def _in_parts(self, tiling: RegisterTiling) -> Schedule:
        """A task is a section of a block. Its tiles add one part at a time to totals in cache."""
        roles, axis, schedule = self._roles, self._long_axis, Schedule(self._task.kernel)
        assert axis is not None and roles.data is not None
        root, total = schedule.nests[-1].name, accumulator(schedule)
        length = ceil_div(axis.extent, tiling.parts)
        width = tiling.panels * tiling.vectors * self._lanes
        sections = [(roles.column.name, width)] if width < roles.column.extent else []
        self._pack(schedule, total, tiling, [*sections, (axis.name, length)])
        partial = schedule.split_reduction(total, axis.name, length)
        copy = self._copy_data(schedule, partial) if tiling.copies else None
        task = self._share_sections(schedule, root, tiling)
        loops = self._tile_root(schedule, total, tiling._replace(block=0), self._lanes)
        names = [x.name for x in schedule[total].loops]
        first = ["part", loops.panel]
        schedule.reorder(total, [*first, *(x for x in names if x not in first)])
        steps = self._schedule_sum(schedule, partial, tiling)
        self._stop_at_size(schedule, [partial, total])
        schedule.compute_at(total, root, task)
        schedule.compute_at(partial, total, loops.outer[-1])
        if copy:
            schedule.compute_at(copy, total, "part")
        if steps:
            self._prefetch_weights(schedule, partial, steps, loops.panel, tiling)
        return schedule

    def _share_sections(self, schedule: Schedule, root: str, tiling: RegisterTiling) -> str:
        """Returns the loop of which each iteration is one section of one block."""
        roles = self._roles
        assert roles.row is not None
        *outer, axis = roles.outer_rows or [roles.row]
        height = tiling.block * (1 if roles.outer_rows else tiling.rows)
        width = tiling.panels * tiling.vectors * self._lanes
        set_tail_apart(schedule, root, roles.column, width)
        if not roles.outer_rows:
            set_tail_apart(schedule, root, axis, height)
        blocks, _ = schedule.split(root, axis.name, height)
        sections, columns = schedule.split(root, roles.column.name, width)
        vectorize(schedule, root, columns, self._lanes)
        shared = [*(x.name for x in (*roles.groups, *outer)), blocks, sections]
        schedule.reorder(
            root, shared + [x.name for x in schedule[root].loops if x.name not in shared]
        )
        if self._threads > 1:
            schedule.parallel(root, schedule.fuse(root, shared))
        return sections

    def _copy_data(self, schedule: Schedule, partial: str) -> str:
        stage, roles = schedule[partial].stage, self._roles
        assert roles.data is not None
        data = next(x for x in stage.loads if x.buffer is roles.data.buffer)
        axes = [x for x in (*stage.axes, *roles.over) if x in data.vars | roles.data.vars]
        copy = schedule.cache_read(partial, stage.loads.index(data), [(x.name, 1) for x in axes])
        vectorize_copy(schedule, copy, self._lanes)
        return copy

    def _schedule_sum(
        self, schedule: Schedule, total: str, tiling: RegisterTiling
    ) -> _Steps | None:
        """Returns the loop of the reduction that should prefetch, if it has one."""
        roles, work = self._roles, self._workload
        window = [] if roles.window is None or self._finds_edges() else [roles.window]
        self._hold_tile(schedule, total, window)
        if not roles.over or roles.over[-1] is roles.window:
            return None
        loop = roles.over[-1].name
        extent = schedule[total].loop(loop).axis.extent
        terms = math.gcd(extent, tiling.steps or usual_steps(work, tiling, self._task.machine))
        if terms > 1:
            loop, within = schedule.split(total, loop, terms)
            schedule.unroll(total, within)
        # With few rows memory sets the pace, and a turn should be long enough for several streams.
        tiles, width = self._tiles_in_block(tiling), tiling.vectors * self._lanes
        if work.prefetches and tiling.block and tiles * tiling.rows <= _FEW_ROWS:
            wanted = _LEAST_STREAMS * _CACHE_LINE * tiles // (width * work.element_bytes * terms)
            if (turn := math.gcd(extent // terms, 1 << max(wanted.bit_length() - 1, 0))) > 2:
                loop, terms = schedule.split(total, loop, turn)[0], terms * turn
        return _Steps(loop, terms)

    def _tiles_in_block(self, tiling: RegisterTiling) -> int:
        work = self._workload
        return tiling.block * (ceil_div(work.rows, tiling.rows) if work.outer_rows else 1)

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
        """Spread the next panel over the tiles that use this one. Each request has a stream."""
        stage, weights = schedule[total].stage, schedule.packings[-1].output
        assert isinstance(stage, Reduce)
        if weights.nbytes < _MIN_PREFETCHED_WEIGHTS:
            return
        width = min(tiling.vectors * self._lanes, self._roles.column.extent)
        line, used = _CACHE_LINE // weights.dtype.bytes, width * steps.terms
        read = [load.buffer for load in stage.loads].index(weights)
        walk = total, read, steps.loop, panels, math.prod(extents(stage.over)) * width
        if self._workload.open_rows or self._workload.open_blocks:
            streams = min(_MAX_STREAMS, ceil_div(used, line))
            schedule.prefetch(*walk, line, streams, ceil_div(tiling.rows * used, streams * line))
        else:
            step = ceil_div(used, self._tiles_in_block(tiling))
            streams = min(_MAX_STREAMS, ceil_div(step, line))
            schedule.prefetch(*walk, ceil_div(step, streams), streams)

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


def _share_sizes(units: int) -> list[int]:
    """The sizes that cut so many units into one share, two, three and so on, about evenly."""
    sizes, count = {1}, 1
    while count < units:
        sizes.add(ceil_div(units, count))
        count = max(count + 1, count * 3 // 2)
    return sorted(sizes)
