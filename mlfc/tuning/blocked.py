"""The sketch for maps that compute small blocks, each position of a block by its own formula.

Winograd's transforms are such maps. Unrolling a block makes the choice of formula constant, and its
positions then share their loads and partial sums.
"""

from collections.abc import Iterator

from mlfc.tir.expr import Const, Op
from mlfc.tir.patterns import points
from mlfc.tir.schedule import Schedule
from mlfc.tir.stage import Axis, Map, Stage
from mlfc.tir.visit import walk
from mlfc.tuning.sketch import Candidate, Choices, Task, share_out, vectorize

_MAX_SIDE = 8


def block_of(stage: Stage) -> dict[Axis, int]:
    """For each axis whose position in a block picks the formula, the block's side."""
    sides: dict[Axis, int] = {}
    for node in walk(stage.value) if isinstance(stage, Map) else ():
        match node:
            case Op("select", (Op("eq", (Axis() as axis, Const())), *_)):
                sides[axis] = axis.extent
            case Op("select", (Op("eq", (Op("mod", (Axis() as axis, Const(side))), Const())), *_)):
                sides[axis] = side
    usable = len(sides) <= 2 and all(side <= _MAX_SIDE for side in sides.values())
    return sides if sides and usable and stage.axes[-1] not in sides else {}


class BlockedSketch:
    def __init__(self, task: Task) -> None:
        self._task = task

    def candidates(self) -> Iterator[Candidate]:
        yield Candidate(points(self._task.kernel.stages[0]), {})

    def schedule(self, choices: Choices) -> Schedule:
        schedule = Schedule(self._task.kernel)
        (nest,) = schedule.nests
        stage, sides = nest.stage, block_of(nest.stage)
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
        share_out(schedule, nest.name, outer, self._task.threads_for(points(stage) / 4))
        return schedule
