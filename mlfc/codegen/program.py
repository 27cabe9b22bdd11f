"""A model as calls of loop functions. The executors and the metadata are printings of this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from mlfc.mlf import StateInfo
from mlfc.relay_ir.graph import KernelCall, Origin, Port
from mlfc.tir.dtype import Array
from mlfc.tir.expr import Buffer
from mlfc.tir.stmt import Function
from mlfc.tir.text import Names, declaration


class ByteRange(NamedTuple):
    """Bytes from `start` up to `stop`. It is false if there are none."""

    start: int
    stop: int

    @staticmethod
    def of(buffer: Buffer) -> ByteRange:
        return ByteRange(0, buffer.nbytes)

    def __bool__(self) -> bool:
        return self.start < self.stop

    @property
    def length(self) -> int:
        return max(0, self.stop - self.start)

    def moved(self, distance: int) -> ByteRange:
        return ByteRange(self.start + distance, self.stop + distance)

    def hull(self, other: ByteRange) -> ByteRange:
        return ByteRange(min(self.start, other.start), max(self.stop, other.stop))

    def common(self, other: ByteRange) -> ByteRange:
        return ByteRange(max(self.start, other.start), min(self.stop, other.stop))

    def clash(self, other: ByteRange) -> ByteRange:
        """This span, moved by any distance strictly inside the result, would meet the other."""
        meets = self and other
        return (
            ByteRange(other.start - self.stop, other.stop - self.start)
            if meets
            else ByteRange(0, 0)
        )


class Footprint(NamedTuple):
    """The bytes of its buffers that a call may read, and those that it may write."""

    reads: Mapping[Buffer, ByteRange]
    writes: Mapping[Buffer, ByteRange]
    clashes: Mapping[tuple[Buffer, Buffer], Sequence[ByteRange]]
    """For a result and an argument: the call would overwrite what it has yet to read only if the
    first's address less the second's lay strictly inside one of these. Other pairs may not meet."""


class View(NamedTuple):
    """A place inside another buffer, in bytes."""

    base: Buffer
    offset: int

    def within(self, views: Mapping[Buffer, View]) -> View:
        """The same place, where the base may itself be a view."""
        base, offset = views.get(self.base, (self.base, 0))
        return View(base, offset + self.offset)


@dataclass(frozen=True)
class ProgramCall:
    """One step of a program: a loop function, and the buffers that it is given.

    The function takes `args`, then `results`, then `scratch` if it needs any.
    """

    function: Function
    args: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    scratch: Buffer | None
    origins: tuple[Origin, ...]
    status: int
    """What the model returns if this call fails, or zero if it cannot."""
    source: KernelCall | None = None
    """What it computes, if that is the whole of a kernel."""
    footprint: Footprint | None = None
    traffic: Mapping[Buffer, float] = field(default_factory=dict, compare=False)
    """About how often it reads or writes each buffer, if there are pools to choose among."""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.args, *self.results, *filter(None, [self.scratch]))

    @cached_property
    def touches(self) -> Footprint:
        """Its footprint, or else all that it could be."""
        spans = {buffer: ByteRange.of(buffer) for buffer in self.buffers}
        writes = {x: spans[x] for x in self.buffers[len(self.args) :]}
        return self.footprint or Footprint(spans, writes, {})


class KernelCode(NamedTuple):
    """One function, compiled as far as its back end can without the others."""

    text: str
    helpers: tuple[str, ...] = ()
    """The definitions that must precede `text`. Functions share them."""
    binary: bytes | None = None
    """An object file."""


class State(NamedTuple):
    """Memory that outlasts a run, and the buffers that lie at its start: the old value's first."""

    info: StateInfo
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Program:
    """The calls in the order in which they run, with the functions and constants that they need."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[Buffer, Array]
    """In the order of their first use."""
    kernels: Mapping[Function, KernelCode | None]
    """In the order of their first calls. One that the planner made has no code at first."""
    calls: tuple[ProgramCall, ...]
    faults: Mapping[int, str]
    views: Mapping[Buffer, View] = field(default_factory=dict)
    """The buffers that are parts of others. Only the AOT executor is given any."""
    states: tuple[State, ...] = ()
    """A call that writes one must stay after the calls before it that read it."""
    fallbacks: tuple[Program, ...] = ()
    """The same model for each of the options' `fallbacks`."""

    @cached_property
    def state_of(self) -> dict[Buffer, StateInfo]:
        return {buffer: state.info for state in self.states for buffer in state.buffers}

    @property
    def state_bytes(self) -> int:
        return sum(state.info.size for state in self.states)

    @property
    def code(self) -> dict[Function, KernelCode]:
        """That of every kernel, once all have been compiled."""
        compiled = {function: code for function, code in self.kernels.items() if code}
        assert len(compiled) == len(self.kernels)
        return compiled

    def locate(self, buffer: Buffer) -> View:
        return View(buffer, 0).within(self.views)

    def with_calls(self, calls: Sequence[ProgramCall]) -> Program:
        """With those calls, and the functions that they need."""
        kernels = {call.function: self.kernels.get(call.function) for call in calls}
        return replace(self, kernels=kernels, calls=tuple(calls))


def program_text(program: Program) -> str:
    """The calls, each with its results and its arguments, and then the views."""
    names = Names()
    lines = [
        f"{', '.join(declaration(x, names) for x in call.results) or 'check'} = "
        f"{call.function.name}({', '.join(map(names, call.args))})"
        for call in program.calls
    ]
    views = (f"{names(x)} lies in {names(base)} at {at}" for x, (base, at) in program.views.items())
    return "\n".join([*lines, *views, ""])
