"""The sketch for kernels that use each value about once: elementwise ones and those of rows."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from mlfc.tir.analysis.patterns import compressed_loads, iteration_count, row_axis, stride_along
from mlfc.tir.expr import Op, terms_of
from mlfc.tir.procedure import Procedure, work
from mlfc.tir.scheduling.rewrites import is_always_read
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Axis, Check, Reduce, Stage, extents
from mlfc.tir.visit import conjuncts, walk
from mlfc.tuning.sketches.sketch import (
    Candidate,
    Choices,
    SketchInput,
    parallelize,
    vectorize,
    vectorize_copy,
)

_MAX_VERSIONS = 27
"""The most copies of a body that partitioning may make: enough to pad three axes."""


class StreamingSketch:
    """Schedules for a kernel that passes over its data once, with no tiles.

    Every stage is vectorised along its dense axis, and runs inside the loop over rows if any.

    `chains` is how many vectors of partial results a reduction along a row keeps, so that one
    addition need not wait for the last. For the same reason, each stage does several `rows` before
    the next one starts.
    """

    def __init__(self, task: SketchInput) -> None:
        self._task = task

    def candidates(self) -> Iterator[Candidate]:
        cycles = self._cycles()
        for rank, (together, chains) in enumerate(product(self._row_counts(), (4, 2, 1))):
            yield Candidate(cycles + rank, {"chains": chains, "rows": together})

    def _row_counts(self) -> list[int]:
        """The best first: as many as stay in the first cache."""
        stages, machine = self._task.kernel.stages, self._task.machine
        row = next((axis for axis in stages[-1].axes if axis.is_row), None)
        if row is None or not machine.vector_bytes:
            return [1]
        rows = math.prod(extents(stages[-1].axes[: stages[-1].axes.index(row) + 1]))
        row_bytes = sum(x.output.nbytes for x in stages) / rows
        counts = [n for n in (8, 4, 2, 1) if n <= row.extent]
        return sorted(counts, key=lambda n: n > 1 and n * row_bytes > machine.l1_bytes / 2)

    def _cycles(self) -> float:
        return sum(
            math.prod(self._task.extents(stage).values())
            * sum(isinstance(x, Op) or bool(x.buffers) for x in walk(*stage.exprs))
            / self._task.lanes(stage)
            for stage in self._task.kernel.stages
        )

    def schedule(self, choices: Choices) -> Schedule:
        schedule = Schedule(self._task.kernel)
        root = schedule.nests[-1]
        if isinstance(root.stage, Procedure):
            machine, threads = self._task.machine, self._task.threads_for(work(root.stage.body))
            # A microcontroller's vectors serve only the kernels that were written for them.
            vector_bytes = 0 if machine.word_registers else machine.vector_bytes
            schedule.take_offers(root.name, vector_bytes, threads)
            return schedule
        if isinstance(root.stage, Check) or not iteration_count(root.stage):
            return schedule
        rows = next((n for n, axis in enumerate(root.stage.axes, 1) if axis.is_row), 0)
        loops: list[str] = []
        partials: dict[str, str] = {}
        for nest in list(schedule.nests):
            if isinstance(nest.stage, Reduce):
                loops = self._reduction(schedule, nest.name, choices["chains"], partials)
            else:
                loops = self._map(schedule, nest.name)
        threads = self._task.threads_for(self._cycles())
        if rows:
            loops = loops[:rows]
            if choices["rows"] > 1:
                loops[-1], _ = schedule.split(root.name, loops[-1], choices["rows"])
        outer = parallelize(schedule, root.name, loops, threads)
        for nest in reversed(schedule.nests[:-1]):
            if nest.name in partials:
                host = schedule[partials[nest.name]]
                if spatial := [loop.name for loop in host.loops if not host.reduces(loop)]:
                    schedule.compute_at(nest.name, host.name, spatial[-1])
                    continue
            if rows:
                schedule.compute_at(nest.name, root.name, outer[-1])
        return schedule

    def _map(self, schedule: Schedule, name: str) -> list[str]:
        stage = schedule[name].stage
        for axis, cuts in _guard_cuts(stage).items():
            schedule.partition(name, axis.name, cuts)
        loops = [axis.name for axis in stage.axes]
        if loops and not stage.axes[-1].is_row:
            self._pack_strided_constants(schedule, name, stage.axes[-1])
            return vectorize_copy(schedule, name, self._task.lanes(stage))
        return loops

    def _pack_strided_constants(self, schedule: Schedule, name: str, along: Axis) -> None:
        stage = schedule[name].stage
        for load in stage.loads if self._task.lanes(stage) > 1 else ():
            axes = sorted((x for x in stage.all_axes if x in load.vars), key=lambda x: x is along)
            if (
                load.buffers <= self._task.kernel.constants
                and load not in compressed_loads(stage)
                and stride_along(stage, load, along) not in (0, 1, None)
                and math.prod(extents(axes)) <= load.buffer.size
                and is_always_read(stage, load)
            ):
                read = schedule[name].stage.loads.index(load)
                schedule.cache_read(name, read, [(axis.name, 1) for axis in axes])

    def _reduction(
        self, schedule: Schedule, name: str, chains: int, partials: dict[str, str]
    ) -> list[str]:
        stage = schedule[name].stage
        assert isinstance(stage, Reduce)
        lanes = self._task.lanes(stage)
        loops = [axis.name for axis in stage.axes]
        along = row_axis(stage, self._task.kernel.constants)
        if lanes == 1 or len(stage.values) > 1:
            return loops
        if along is None:
            if loops and not stage.axes[-1].is_row:
                loops[-1] = vectorize(schedule, name, loops[-1], lanes)
                inner = schedule[name].loops[len(loops)].name
                schedule.reorder(name, [*(axis.name for axis in stage.over), inner])
            return loops
        self._pack_strided_constants(schedule, name, along)
        if along.extent <= lanes:
            schedule.vectorize(name, along.name)
            return loops
        width = lanes * (chains if along.extent >= 2 * lanes * chains else 1)
        partial = schedule.rfactor(name, along.name, width)
        others = [axis.name for axis in stage.over if axis is not along]
        schedule.reorder(partial, [*others, along.name, "lane"])
        schedule.vectorize(partial, "lane")
        schedule.vectorize(name, "lane")
        partials[partial] = name
        return loops


def _guard_cuts(stage: Stage) -> dict[Axis, list[int]]:
    """For each axis, the positions at which a guard that depends on it alone changes."""
    cuts: dict[Axis, set[int]] = defaultdict(set)
    for node in walk(*stage.exprs):
        if isinstance(node, Op) and node.name == "guard":
            for condition in conjuncts(node.args[0]):
                match condition:
                    case Op("le", (_, index)):
                        match terms_of(index):
                            case ((Axis() as axis, sign),), constant:
                                cuts[axis].add(-constant if sign > 0 else constant + 1)
    chosen, versions = {}, 1
    for axis in reversed(stage.axes):
        if cuts[axis] and not axis.is_row and versions * (len(cuts[axis]) + 1) <= _MAX_VERSIONS:
            versions *= len(cuts[axis]) + 1
            chosen[axis] = sorted(cuts[axis])
    return chosen
