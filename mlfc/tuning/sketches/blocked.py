"""The sketch for maps of `Blocks`, such as Winograd's transforms.

A block is unrolled, so that its positions share their loads and partial sums.
"""

import math
from collections.abc import Iterator

from mlfc.tir.analysis.blocks import blocks_of
from mlfc.tir.analysis.patterns import iteration_count
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tuning.sketches.sketch import Candidate, Choices, SketchInput, parallelize, vectorize


class BlockedSketch:
    """The one schedule of a map of blocks: each is unrolled, around a vector on the last axis."""

    def __init__(self, task: SketchInput) -> None:
        self._task = task

    def candidates(self) -> Iterator[Candidate]:
        yield Candidate(math.prod(self._task.extents(self._task.kernel.stages[0]).values()) / 4, {})

    def schedule(self, choices: Choices) -> Schedule:
        schedule = Schedule(self._task.kernel)
        (nest,) = schedule.nests
        stage, sides = nest.stage, blocks_of(nest.stage).sides
        outer, block = [], []
        for axis in stage.axes[:-1]:
            if axis not in sides:
                outer.append(axis.name)
            elif sides[axis] == axis.extent:
                block.append(axis.name)
            else:
                blocks, within = schedule.split(nest.name, axis.name, sides[axis])
                outer.append(blocks)
                block.append(within)
        lanes = self._task.lanes(stage)
        outer.append(vectorize(schedule, nest.name, stage.axes[-1].name, lanes))
        vector = [nest.loops[-1].name] if lanes > 1 else []
        schedule.reorder(nest.name, [*outer, *block, *vector])
        for loop in block:
            schedule.unroll(nest.name, loop)
        parallelize(schedule, nest.name, outer, self._task.threads_for(iteration_count(stage) / 4))
        return schedule
