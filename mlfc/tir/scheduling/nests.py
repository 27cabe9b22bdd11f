"""What a schedule holds: a nest of loops for each stage, and the trace that made them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from mlfc.tir.expr import TRUE, Buffer, Load
from mlfc.tir.stage import Axis, Kernel, Stage
from mlfc.tir.stmt import LoopKind


class ScheduleError(ValueError):
    """A primitive does not apply, or would change the result."""


@dataclass(eq=False)
class Loop:
    """One loop of a nest, which walks an axis in strides of `step`."""

    name: str
    axis: Axis
    step: int = 1
    kind: LoopKind = LoopKind.SERIAL
    cuts: tuple[int, ...] = ()
    """Positions on the axis at which the loop ends, and a copy of it takes over."""
    fused: bool = False
    """Whether this loop and the next run as one."""


class Prefetch(NamedTuple):
    """Each iteration of `loop` asks for `step` elements of the next panel that `source` reads."""

    source: Load
    panels: Loop
    loop: Loop
    size: int
    step: int
    streams: int
    """The panel is walked in so many equal stretches at once, by `step` in each."""
    rows: int = 0
    """If not zero: where n times so many rows use a panel, only every n-th iteration asks."""


@dataclass(eq=False)
class Nest:
    """A stage with its loops, outermost first."""

    name: str
    stage: Stage
    loops: list[Loop]
    site: tuple[Nest, Loop] | None = None
    """The loop in which the stage is computed, as much of it as one iteration reads."""
    prefetches: tuple[Prefetch, ...] = ()
    fetches_at: Loop | None = None
    """The loop that starts by asking for the stage's own data."""
    tested: Axis | None = None
    """The axis whose unrolled positions stop at the size that a run gives it."""

    def loop(self, name: str) -> Loop:
        for loop in self.loops:
            if loop.name == name:
                return loop
        raise ScheduleError(f"{self.name} has no loop {name}")

    def reduces(self, loop: Loop) -> bool:
        return loop.axis not in self.stage.axes


class Step(NamedTuple):
    """One entry of a trace. It survives a trip through JSON."""

    primitive: str
    args: tuple[Any, ...]


_Args = ParamSpec("_Args")
_Owner = TypeVar("_Owner", bound="Nests")
_Result = TypeVar("_Result")
PRIMITIVES: set[str] = set()


def primitive(
    method: Callable[Concatenate[_Owner, _Args], _Result],
) -> Callable[Concatenate[_Owner, _Args], _Result]:
    """Let a trace name the method, and record each call of it."""
    PRIMITIVES.add(method.__name__)

    @functools.wraps(method)
    def traced(schedule: _Owner, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        assert not kwargs, "a trace records positional arguments"
        result = method(schedule, *args, **kwargs)
        schedule.trace.append(Step(method.__name__, args))
        return result

    return traced


class Nests:
    """The stages of a kernel with their loops, and what all schedule primitives ask of them."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.trace: list[Step] = []
        self.nests: list[Nest] = []
        self.packings: list[Stage] = []
        """The stages that read only constants, and so run when compiling."""
        self.threads: int | None = None
        """The size of a block, on a GPU."""
        for stage in kernel.stages:
            self.nests.append(
                self._new_nest(stage.output.name if stage.outputs else "check", stage)
            )

    def __getitem__(self, stage: str) -> Nest:
        for nest in self.nests:
            if nest.name == stage:
                return nest
        raise ScheduleError(f"there is no stage {stage}")

    def readers(self, nest: Nest) -> list[Nest]:
        return [x for x in self.nests if not set(nest.stage.outputs).isdisjoint(x.stage.inputs)]

    def is_inside(self, nest: Nest, site: tuple[Nest, Loop]) -> bool:
        """Whether `nest` is computed in that loop, at any depth."""
        host, loop = site
        while nest.site is not None:
            nest, at = nest.site
            if nest is host:
                return host.loops.index(at) >= host.loops.index(loop)
        return False

    def _unplaced(self, stage: str) -> Nest:
        """The nest of a stage that may still be rewritten, because no placement relies on it."""
        nest = self[stage]
        if nest.site or any(
            x.site and (x.site[0] is nest or nest in self.readers(x)) for x in self.nests
        ):
            raise ScheduleError(f"{stage} must be rewritten before stages are placed")
        return nest

    def _innermost(self, nest: Nest, loop: str) -> Loop:
        """The loop, or the last of those that it is fused with."""
        return next(x for x in nest.loops[nest.loops.index(nest.loop(loop)) :] if not x.fused)

    def _constants(self) -> frozenset[Buffer]:
        return self.kernel.constants | {packing.output for packing in self.packings}

    def _add_producer(self, stage: Stage, reader: Nest) -> str | None:
        """Returns its name, unless it reads only constants and so has no loops to schedule."""
        if all(value.buffers <= self._constants() for value in stage.values):
            self.packings.append(replace(stage, domain=TRUE))
            return None
        nest = self._new_nest(stage.output.name, stage)
        self.nests.insert(self.nests.index(reader), nest)
        return nest.name

    def _is_pinned(self, nest: Nest, loop: Loop) -> bool:
        at = nest.loops.index(loop)
        fused = loop.fused or (at > 0 and nest.loops[at - 1].fused)
        return fused or any(other.site == (nest, loop) for other in self.nests)

    def _unique(self, name: str) -> str:
        taken = {nest.name for nest in self.nests} | {x.output.name for x in self.packings}
        return unused(name, taken)

    def _new_nest(self, name: str, stage: Stage) -> Nest:
        return Nest(self._unique(name), stage, plain_loops(stage))


def unused(name: str, taken: set[str]) -> str:
    """The name, lengthened until it is not taken."""
    while name in taken:
        name += "_"
    return name


def plain_loops(stage: Stage) -> list[Loop]:
    """One loop for each axis, with the reduced ones innermost."""
    return [Loop(axis.name, axis) for axis in stage.all_axes]
