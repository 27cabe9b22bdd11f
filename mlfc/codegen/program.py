"""A model as calls of loop functions. The executors and the metadata are printings of this."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from mlfc.relay_ir.graph import FusedGraph, KernelCall, Origin, Port
from mlfc.tir.dtype import Array
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import Buffer
from mlfc.tir.lowering.lower import lower
from mlfc.tir.passes.manager import Observer, Pass, run_passes
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Kernel, Stage
from mlfc.tir.stmt import Function, LoopModule
from mlfc.tir.text import Names, module_text

_MAX_LABEL = 40
"""Keeps a kernel's name, with the longest module name, within what TVM's C runtime accepts."""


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
    """The function takes `args`, then `results`, then `scratch` if it needs any."""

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

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.args, *self.results, *filter(None, [self.scratch]))

    @cached_property
    def touches(self) -> Footprint:
        """Its footprint, or else all that it could be."""
        spans = {buffer: ByteRange.of(buffer) for buffer in self.buffers}
        writes = {x: spans[x] for x in self.buffers[len(self.args) :]}
        return self.footprint or Footprint(spans, writes, {})


@dataclass(frozen=True)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[Buffer, Array]
    """In the order of their first use."""
    kernels: LoopModule
    calls: tuple[ProgramCall, ...]
    faults: Mapping[int, str]
    views: Mapping[Buffer, View] = field(default_factory=dict)
    """The buffers that are parts of others. Only the AOT executor is given any."""

    def locate(self, buffer: Buffer) -> View:
        return View(buffer, 0).within(self.views)

    def with_calls(self, calls: Sequence[ProgramCall]) -> Program:
        """With those calls, and the functions that they need."""
        functions = {call.function.name: call.function for call in calls}
        kernels = replace(self.kernels, functions=tuple(functions.values()))
        return replace(self, kernels=kernels, calls=tuple(calls))


def make_program(
    graph: FusedGraph,
    scheduler: Callable[[Kernel], Schedule],
    passes: Sequence[Pass],
    prefix: str,
    observe: Observer | None = None,
) -> Program:
    """Schedule and lower each distinct kernel once, and lay out the weights as it reads them."""
    names = Names()
    schedules: dict[Kernel, Schedule] = {}
    lowered = []
    for call in graph.calls:
        if call.kernel not in schedules:
            schedules[call.kernel] = scheduler(call.kernel)
            name = names.fresh(f"{prefix}_fused_{_label(call.origins)}")
            lowered.append(lower(schedules[call.kernel], name))
    module = LoopModule(tuple(lowered))
    if observe:
        observe("as lowered", partial(module_text, module))
    module = run_passes(module, passes, observe)
    functions = dict(zip(schedules, zip(lowered, module.functions, strict=True), strict=True))

    constants = _Constants(graph.constants)
    calls: list[ProgramCall] = []
    faults: dict[int, str] = {}
    for call in graph.calls:
        signature, function = functions[call.kernel]
        bound = constants.bind(call, schedules[call.kernel].packings)
        args = tuple(constants.use(bound[x]) for x in signature.params if x in bound)
        scratch = function.scratch and replace(function.scratch)
        if call.fault:
            faults[len(faults) + 1] = call.fault
        status = len(faults) if call.fault else 0
        calls.append(ProgramCall(function, args, call.results, scratch, call.origins, status, call))
    return Program(graph.inputs, graph.outputs, constants.used, module, tuple(calls), faults)


def _label(origins: Sequence[Origin]) -> str:
    words = dict.fromkeys(re.sub(r"[^a-z0-9]", "", origin.op.lower()) for origin in origins)
    return "_".join(words)[:_MAX_LABEL].rstrip("_")


class _Constants:
    def __init__(self, arrays: Mapping[Buffer, Array]) -> None:
        self.used: dict[Buffer, Array] = {}
        self._arrays = dict(arrays)
        self._packed: dict[tuple[object, ...], Buffer] = {}

    def bind(self, call: KernelCall, packings: Sequence[Stage]) -> dict[object, Buffer]:
        """The buffer for each input of the kernel, and for each packed copy of one."""
        bound: dict[object, Buffer] = dict(zip(call.kernel.inputs, call.args, strict=True))
        for packing in packings:
            key = (packing, *(bound[x] for x in packing.inputs))
            if key not in self._packed:
                self._packed[key] = packed = replace(packing.output)
                sources = {x: self._arrays[bound[x]] for x in packing.inputs}
                (self._arrays[packed],) = evaluate_stage(packing, sources)
            bound[packing.output] = self._packed[key]
        return bound

    def use(self, buffer: Buffer) -> Buffer:
        if buffer in self._arrays:
            self.used[buffer] = self._arrays[buffer]
        return buffer
