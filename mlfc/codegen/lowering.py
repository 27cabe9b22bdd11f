"""Takes a graph's kernels through their schedules and their back end, to a program."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mlfc.codegen.constants import PackedConstants, Packing
from mlfc.codegen.direct_outputs import RowLimit, write_outputs_directly
from mlfc.codegen.kernels import compile_kernels
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program, ProgramCall
from mlfc.codegen.protocol import Backend, Dump
from mlfc.relay_ir.graph import FusedGraph, KernelCall, Origin
from mlfc.support.cache import Cache
from mlfc.target import Goal
from mlfc.tir.dtype import Array
from mlfc.tir.expr import Buffer
from mlfc.tir.lowering.lower import arguments_of
from mlfc.tir.passes.check_loops import LOOPS_CUT, checks_loops
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Kernel, Stage
from mlfc.tir.text import Names

_MAX_LABEL = 40
"""Keeps a kernel's name, with the longest module name, within what TVM's C runtime accepts."""

Scheduler = Callable[[Kernel], Schedule]
"""Gives a kernel its default schedule, or one from tuning."""


def lower_kernels(
    graph: FusedGraph,
    scheduler: Scheduler,
    backend: Backend,
    options: Options,
    dump: Dump | None = None,
    cache: Cache | None = None,
) -> Program:
    """Schedule and compile each distinct kernel once, and lay out the weights as it reads them."""
    kernels = dict.fromkeys(call.kernel for call in graph.calls)
    schedules = {kernel: scheduler(kernel) for kernel in kernels}
    limits: Mapping[Kernel, RowLimit] = {}
    # Under `max_ram`, a kernel may be lowered again in bands.
    if options.goal is Goal.SPEED and not options.target.machine.gpu:
        graph, limits = write_outputs_directly(graph, schedules)
    taken, names = Names(), dict[Kernel, str]()
    for call in graph.calls:
        if call.kernel not in names:
            names[call.kernel] = taken.fresh(f"{options.prefix}_fused_{_label(call.origins)}")
    named = {name: schedules[kernel] for kernel, name in names.items()}
    compiled = compile_kernels(named, limits, backend, options, dump, cache)
    functions = {kernel: x.function for kernel, x in zip(names, compiled, strict=True)}

    constants = _Constants(graph.constants)
    calls: list[ProgramCall] = []
    faults: dict[int, str] = {}
    for call in graph.calls:
        schedule, function = schedules[call.kernel], functions[call.kernel]
        bound = constants.bind(call, schedule.packings)
        args = tuple(constants.use(bound[x]) for x in arguments_of(schedule))
        scratch = function.scratch and replace(function.scratch)
        if causes := [x for x in (call.fault, checks_loops(function) and LOOPS_CUT) if x]:
            faults[len(faults) + 1] = ", or else ".join(causes)
        status = len(faults) if causes else 0
        calls.append(ProgramCall(function, args, call.results, scratch, call.origins, status, call))
    return Program(
        graph.inputs,
        graph.outputs,
        PackedConstants(constants.used),
        dict(compiled),
        tuple(calls),
        faults,
    )


def _label(origins: Sequence[Origin]) -> str:
    words = dict.fromkeys(re.sub(r"[^a-z0-9]", "", origin.op.lower()) for origin in origins)
    return "_".join(words)[:_MAX_LABEL].rstrip("_")


class _Constants:
    def __init__(self, arrays: Mapping[Buffer, Array]) -> None:
        self.used: dict[Buffer, Array | Packing] = {}
        self._arrays: dict[Buffer, Array | Packing] = dict(arrays)
        self._packed: dict[tuple[object, ...], Buffer] = {}

    def bind(self, call: KernelCall, packings: Sequence[Stage]) -> dict[object, Buffer]:
        """The buffer for each input of the kernel, and for each packed copy of one."""
        bound: dict[object, Buffer] = dict(zip(call.kernel.inputs, call.args, strict=True))
        for packing in packings:
            key = (packing, *(bound[x] for x in packing.inputs))
            if key not in self._packed:
                self._packed[key] = packed = replace(packing.output)
                sources = {x: self._arrays[bound[x]] for x in packing.inputs}
                self._arrays[packed] = Packing(packing, sources)
            bound[packing.output] = self._packed[key]
        return bound

    def use(self, buffer: Buffer) -> Buffer:
        if buffer in self._arrays:
            self.used[buffer] = self._arrays[buffer]
        return buffer
