"""Compiles a candidate as a model of one kernel, in another process."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Protocol

from mlfc.codegen.lowering import lower_kernels
from mlfc.codegen.options import Options
from mlfc.codegen.package import package
from mlfc.codegen.registry import backend_for
from mlfc.mlf import Module
from mlfc.processes.pool import PopenPoolExecutor
from mlfc.relay_ir.graph import FusedGraph, KernelCall, Origin, Port
from mlfc.tir.dtype import Array
from mlfc.tir.expr import Buffer
from mlfc.tir.pickling import dumps, loads
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Kernel
from mlfc.tuning.measuring.measure import random_array
from mlfc.tuning.tasks.context import TuneContext

Trace = Sequence[Sequence[Any]]


class Builder(Protocol):
    """Turns a candidate into a module that a runner can time."""

    def build(self, context: TuneContext, trace: Trace) -> Future[Module]:
        """Start to compile. An exception in the future becomes a failed result."""


class LocalBuilder:
    """Compiles in worker processes on this machine."""

    def __init__(self, workers: int | None = None, timeout: float = 30) -> None:
        self._pool = PopenPoolExecutor(workers, timeout)
        self._pool.preload(__name__)

    def build(self, context: TuneContext, trace: Trace) -> Future[Module]:
        workload, options = context.workload, Options(context.target, "default", context.threads)
        arrays = {x.name: array for x, array in workload.constants.items()}
        return self._pool.submit(_build, dumps(workload.kernel), arrays, trace, options)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _build(packed: bytes, arrays: dict[str, Array], trace: Trace, options: Options) -> Module:
    return build_kernel(loads(packed), arrays, trace, options)


def build_kernel(
    kernel: Kernel, arrays: dict[str, Array], trace: Trace, options: Options
) -> Module:
    """A module of one call. Constants that `arrays` does not name are random."""

    def ports(buffers: Sequence[Buffer]) -> tuple[Port, ...]:
        return tuple(Port(x.name, x.shape, x) for x in buffers if x not in kernel.constants)

    constants = {
        x: arrays[x.name].reshape(x.shape)
        if x.name in arrays
        else random_array(x.name, x.shape, x.dtype.numpy)
        for x in kernel.constants
    }
    call = KernelCall(kernel, kernel.inputs, kernel.outputs, (Origin("trial", ""),), None)
    graph = FusedGraph(ports(kernel.inputs), ports(kernel.outputs), constants, (call,))
    backend = backend_for(options)
    program = lower_kernels(graph, lambda x: Schedule.replay(x, trace), backend, options)
    return portable(package(program, backend, options))


def portable(module: Module) -> Module:
    """The module in a form that can be pickled."""
    return replace(module, files={name: bytes(data) for name, data in module.files.items()})
