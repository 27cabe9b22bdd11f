"""Makes a space of schedules from a user's own function."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

from mlfc.errors import OptionError
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tuning.sketches.sketch import Candidate, Choices, Sketch, SketchInput

Choose = Callable[[str, Sequence[int]], int]

_MAX_CANDIDATES = 1000


@dataclass(frozen=True)
class ScheduleFunction:
    """A space generator for `function(schedule, choose)`, which applies primitives.

    `choose(name, options)` returns one of the options, which may depend on earlier choices.
    """

    function: Callable[[Schedule, Choose], object]

    def __call__(self, task: SketchInput) -> Sketch:
        return _FunctionSketch(self, task)


@dataclass(frozen=True)
class _FunctionSketch:
    space: ScheduleFunction
    task: SketchInput

    def candidates(self) -> Iterator[Candidate]:
        """Every path through the function's choices, or a sample of them."""
        generator = random.Random(0)
        unexplored: list[dict[str, int]] = [{}]
        made: dict[str, int] = {}

        def choose(name: str, options: Sequence[int]) -> int:
            if name not in made:
                distinct = _distinct(name, options)
                first, *others = generator.sample(distinct, len(distinct))
                unexplored.extend({**made, name: other} for other in others)
                made[name] = first
            return made[name]

        for _ in range(_MAX_CANDIDATES):
            if not unexplored:
                return
            made = unexplored.pop(generator.randrange(len(unexplored)))
            # The same exception becomes a failed result if this candidate is ever tried.
            with contextlib.suppress(Exception):
                self.space.function(Schedule(self.task.kernel), choose)
            yield Candidate(1, made)

    def schedule(self, choices: Choices) -> Schedule:
        def choose(name: str, options: Sequence[int]) -> int:
            if choices.get(name) not in _distinct(name, options):
                raise OptionError(f"the choice {name!r} is not among {options}; choose one that is")
            return choices[name]

        schedule = Schedule(self.task.kernel)
        self.space.function(schedule, choose)
        return schedule


def _distinct(name: str, options: Sequence[int]) -> list[int]:
    if not len(options) or not all(isinstance(x, Integral) for x in options):
        raise OptionError(f"the options of {name!r} are {options!r}; give some whole numbers")
    return list(dict.fromkeys(map(int, options)))
