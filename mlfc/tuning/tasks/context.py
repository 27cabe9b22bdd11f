"""One task of the tuner: a workload, the space of its schedules, and how to search it."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from mlfc.target import Target
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tuning.sketches.default import SKETCH_NAMES, default_schedule, sketch_for
from mlfc.tuning.sketches.sketch import Candidate, Choices, Sketch, SketchInput
from mlfc.tuning.tasks.database import Key, Record
from mlfc.tuning.tasks.keys import target_key
from mlfc.tuning.tasks.workload import Workload

SpaceGenerator = Callable[[SketchInput], Sketch]
"""Gives the sketch whose schedules the tuner searches, for a kernel on a machine."""


class SearchStrategy(Protocol):
    """Decides what to measure. One strategy may serve many contexts, and learn across them."""

    def propose(self, context: TuneContext, count: int) -> list[Choices]:
        """At most `count` candidates. Proposing none ends the task."""

    def tell(self, context: TuneContext, record: Record) -> None:
        """Learn a result, of this run or of an earlier one."""


@dataclass(frozen=True, eq=False)
class TuneContext:
    """A workload to tune for a target, with its space of schedules and how to search that."""

    workload: Workload
    target: Target
    strategy: SearchStrategy
    space: SpaceGenerator = sketch_for
    threads: int = 1
    name: str = ""
    seed: int = 0
    flush_bytes: int = 0
    """How much other data passes through the caches before each timed call."""
    baseline: Callable[[SketchInput], Schedule] = default_schedule
    """Gives the schedule that candidates must agree with, and beat."""

    def __str__(self) -> str:
        return self.name or self.workload.name

    @cached_property
    def key(self) -> Key:
        return Key(self.workload.digest, target_key(self.target), self.threads)

    @cached_property
    def task(self) -> SketchInput:
        return SketchInput(self.workload.kernel, self.target.machine, self.threads)

    @cached_property
    def sketch(self) -> Sketch:
        return self.space(self.task)

    @cached_property
    def own_sketch_name(self) -> str:
        """That of the sketch which compiling uses, whatever the space."""
        return SKETCH_NAMES[type(sketch_for(self.task))]

    @cached_property
    def sketch_name(self) -> str | None:
        """None for a user's space. Compiling cannot call that, and so replays the trace."""
        name = SKETCH_NAMES.get(type(self.sketch))
        return name if name == self.own_sketch_name else None

    @cached_property
    def candidates(self) -> list[Candidate]:
        """The best estimate first."""
        return sorted(self.sketch.candidates(), key=lambda x: x.cycles)

    @cached_property
    def default(self) -> Schedule:
        return self.baseline(self.task)

    @cached_property
    def random(self) -> random.Random:
        return random.Random(f"{self.seed} {self.workload.digest}")

    def would_make(self, record: Record) -> bool:
        """Whether its choices still give its schedule. The space may have been edited since."""
        if record.sketch != self.sketch_name:
            return False
        try:
            trace = self.sketch.schedule(record.choices).trace
        except Exception:
            return False
        return json.dumps(trace) == json.dumps(record.trace)

    def record(self, choices: Choices, schedule: Schedule | None) -> Record:
        """A record that has no result yet."""
        trace = [] if schedule is None else schedule.trace
        default = schedule is not None and trace == self.default.trace
        workload = self.workload
        return Record(
            *self.key, workload.family, workload.sizes, self.sketch_name, choices, trace, default
        )
