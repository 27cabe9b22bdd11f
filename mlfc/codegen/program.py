"""A model as calls of loop functions. The executors and the metadata are printings of this."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mlfc.mlf import TensorInfo
from mlfc.relay_ir.graph import FusedGraph, KernelCall, Origin, Port
from mlfc.tir.dtype import Array
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import Buffer
from mlfc.tir.lower import lower
from mlfc.tir.passes.manager import Observer, Pass, run_passes
from mlfc.tir.schedule import Schedule
from mlfc.tir.stage import Kernel, Map
from mlfc.tir.stmt import Function, Module
from mlfc.tir.text import Names, module_text

_MAX_LABEL = 40
"""Keeps a kernel's name, with the longest module name, within what TVM's C runtime accepts."""


@dataclass(frozen=True)
class Call:
    """The function takes `args`, then `results`, then `scratch` if it needs any."""

    function: Function
    args: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    scratch: Buffer | None
    origins: tuple[Origin, ...]
    status: int
    """What the model returns if this call fails, or zero if it cannot."""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.args, *self.results, *filter(None, [self.scratch]))


@dataclass(frozen=True)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[Buffer, Array]
    """In the order of their first use."""
    kernels: Module
    calls: tuple[Call, ...]
    faults: Mapping[int, str]


def tensor_info(port: Port) -> TensorInfo:
    return TensorInfo(port.name, port.shape, port.buffer.dtype.numpy)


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
    module = Module(tuple(lowered))
    if observe:
        observe("as lowered", partial(module_text, module))
    module = run_passes(module, passes, observe)
    functions = dict(zip(schedules, zip(lowered, module.functions, strict=True), strict=True))

    constants = _Constants(graph.constants)
    calls: list[Call] = []
    faults: dict[int, str] = {}
    for call in graph.calls:
        signature, function = functions[call.kernel]
        bound = constants.bind(call, schedules[call.kernel].packings)
        args = tuple(constants.use(bound[x]) for x in signature.params if x in bound)
        scratch = function.scratch and replace(function.scratch)
        if call.fault:
            faults[len(faults) + 1] = call.fault
        status = len(faults) if call.fault else 0
        calls.append(Call(function, args, call.results, scratch, call.origins, status))
    return Program(graph.inputs, graph.outputs, constants.used, module, tuple(calls), faults)


def _label(origins: Sequence[Origin]) -> str:
    words = dict.fromkeys(re.sub(r"[^a-z0-9]", "", origin.op.lower()) for origin in origins)
    return "_".join(words)[:_MAX_LABEL].rstrip("_")


class _Constants:
    def __init__(self, arrays: Mapping[Buffer, Array]) -> None:
        self.used: dict[Buffer, Array] = {}
        self._arrays = dict(arrays)
        self._packed: dict[tuple[object, ...], Buffer] = {}

    def bind(self, call: KernelCall, packings: Sequence[Map]) -> dict[object, Buffer]:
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
