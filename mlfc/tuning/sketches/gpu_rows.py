"""The GPU's sketch for long reductions, as in softmax and norms: a block for each row."""

import math
from collections.abc import Iterator

from mlfc.tir.analysis.patterns import iteration_count, row_axis
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.lowering.threads import SHARED_ALIGNMENT
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Reduce, Stage, extents
from mlfc.tuning.sketches.gpu import block_sizes, gpu_of, is_pointwise, row_axes
from mlfc.tuning.sketches.sketch import Candidate, Choices, SketchInput

_FAN_IN = 16
"""The most partial results that one thread combines."""
_LONG_COLUMN = 256
_RESIDENT_THREADS = 1024
_MEETING_COST = 4


class RowSketch:
    """Schedules that give a block of a GPU's threads to each row.

    The block's `threads` reduce strided parts of the row, and combine them in shared memory.
    """

    def __init__(self, task: SketchInput) -> None:
        self._task = task
        self._rows = math.prod(extents(row_axes(task)))

    def candidates(self) -> Iterator[Candidate]:
        """There are none if the rows are too short to share, or too long for shared memory."""
        gpu, stages = gpu_of(self._task), self._task.kernel.stages
        if not all(map(iteration_count, stages)) or not any(self._is_long(x) for x in stages):
            return
        for threads in block_sizes(self._task, 32, 64, 128, 256, 512):
            choices = {"threads": threads}
            kept = (x for nest in self.schedule(choices).nests[:-1] for x in nest.stage.outputs)
            shared = sum(round_up(x.nbytes // self._rows, SHARED_ALIGNMENT) for x in kept)
            if shared <= gpu.shared_bytes:
                turns = sum(ceil_div(iteration_count(x), self._rows * threads) for x in stages)
                waves = ceil_div(self._rows * threads, gpu.compute_units * _RESIDENT_THREADS)
                meetings = _MEETING_COST * math.log(2 * threads, _FAN_IN) * len(stages)
                yield Candidate(waves * (turns + meetings), choices)

    def _is_long(self, stage: Stage) -> bool:
        """Whether a block would serve the stage better than one thread for each row."""
        gpu, kernel = gpu_of(self._task), self._task.kernel
        if iteration_count(stage) < gpu.warp_size * self._rows:
            return False
        if not is_pointwise(self._task) or row_axis(stage, kernel.constants) is not None:
            return True
        # Down a column, a block's reads are not coalesced, so it pays only for want of threads.
        few = self._rows < gpu.compute_units * gpu.warp_size
        return few and iteration_count(stage) >= _LONG_COLUMN * self._rows

    def schedule(self, choices: Choices) -> Schedule:
        schedule, threads = Schedule(self._task.kernel), choices["threads"]
        schedule.block_size(threads)
        root = schedule.nests[-1]
        if isinstance(root.stage, Reduce):
            schedule.cache_write(root.name)
        for nest in list(schedule.nests):
            if isinstance(nest.stage, Reduce) and nest.stage.over:
                self._factor(schedule, nest.name, nest.stage, threads)
        rows = [axis.name for axis in row_axes(self._task)]
        for nest in schedule.nests:
            loops = [x.name for x in nest.stage.axes[len(rows) if nest is root else 0 :]]
            if loops:
                schedule.bind(nest.name, schedule.fuse(nest.name, loops), "thread")
        if rows:
            schedule.bind(root.name, schedule.fuse(root.name, rows), "block")
            for nest in reversed(schedule.nests[:-1]):
                schedule.compute_at(nest.name, root.name, rows[0])
        return schedule

    def _factor(self, schedule: Schedule, name: str, stage: Reduce, threads: int) -> None:
        along = row_axis(stage, self._task.kernel.constants)
        if along is None:
            along = max(stage.over, key=lambda axis: axis.extent)
        lanes = min(along.extent, threads * self._rows // stage.output.size)
        if lanes > 1:
            schedule.rfactor(name, along.name, lanes)
        while lanes > _FAN_IN:
            lanes = ceil_div(lanes, _FAN_IN)
            schedule.merge_lanes(name, lanes)
