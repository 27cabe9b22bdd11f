"""Times the kernels of a module in place, by reading a clock after each call of real runs."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlfc.codegen.llvm.objects import compile_object
from mlfc.errors import ArchiveError, OptionError
from mlfc.mlf import KernelInfo, Module
from mlfc.profiling.peak import measure_peak
from mlfc.profiling.record import KernelTime, Profile
from mlfc.runtime.code import Hook
from mlfc.runtime.inputs import checked_inputs
from mlfc.runtime.loader import link
from mlfc.runtime.loading import executor_for
from mlfc.runtime.model import Model
from mlfc.runtime.sizes import input_sizes
from mlfc.target import parse_target

# Native, because a callback into Python would take microseconds, and push data out of the caches.
_MARK = """
declare i32 @clock_gettime(i32, ptr)

define i32 @mark(i64 %call) nounwind {{
  %next = add i64 %call, 1
  %number = call i64 @llvm.umin.i64(i64 %next, i64 {last})
  %place = getelementptr [2 x i64], ptr inttoptr (i64 {marks} to ptr), i64 %number
  %status = call i32 @clock_gettime(i32 {clock}, ptr %place)
  ret i32 %status
}}
"""
_PEAKS = {False: "float32", True: "int8"}


class _TimedExecutor:
    def __init__(self, module: Module, threads: int) -> None:
        if module.fallbacks:
            raise ArchiveError(
                "the module has several targets, and lists the kernels of only one; compile it for "
                "this CPU alone to profile it"
            )
        self.runs: list[NDArray[np.float64]] = []
        """For each run, the seconds of each call."""
        self._name, calls = module.name, sum(len(kernel.calls) for kernel in module.kernels)
        # A `timespec` for the start, one for each call, and one for any that metadata omits.
        self._marks = np.zeros((calls + 2, 2), np.int64)
        marks = self._marks.ctypes.data
        text = _MARK.format(last=calls + 1, marks=marks, clock=time.CLOCK_MONOTONIC)
        self._library = link([compile_object([text], parse_target("llvm"))], {}, ["mark"])
        self._mark = Hook(self._library["mark"])
        self._executor = executor_for(module, threads, self._library["mark"])

    def run(self, places: Sequence[Any], /) -> int:
        self._mark(-1)
        status = self._executor.run(places)
        self.runs.append(np.diff(self._marks[:-1] @ [10**9, 1]) / 1e9)
        if not status and (self.runs[-1] < 0).any():
            raise ArchiveError(
                f"the code of {self._name!r} does not mark the end of each call; compile it again"
            )
        return status

    def reset(self) -> None:
        self._executor.reset()


def profile_kernels(module: Module, inputs: Mapping[str, Any], threads: int, runs: int) -> Profile:
    """The time of each kernel within `runs` runs of the module, beside the machine's peak.

    Each call's time is its median over the runs, which follow one that warms up.
    """
    if module.device:
        raise OptionError(
            f"--profile times kernels on the CPU, and {module.name!r} is for {module.device.kind}; "
            "use the device's own profiler, or --print-time"
        )
    _check_counts(module)
    # Code that was scheduled for one thread, as C always is, leaves the others idle.
    threads = threads if module.threads > 1 else 1
    executor = _TimedExecutor(module, threads)
    model = Model(module, executor)
    for _ in range(1 + runs):
        model.reset()
        model.run_tensors(inputs)
    seconds = np.median(executor.runs[1:], axis=0)

    kinds = {x.integer for kernel in module.kernels for x in kernel.products or ()}
    peaks = {_PEAKS[kind]: measure_peak(threads, integer=kind) for kind in sorted(kinds)}
    sizes = input_sizes(module, checked_inputs(inputs, module.inputs))
    greatest = {size.name: size.high for size in module.input_sizes}

    def timed(kernel: KernelInfo) -> KernelTime:
        taken = float(seconds[list(kernel.calls)].sum())
        least = sum(x.at(sizes, greatest) / peaks[_PEAKS[x.integer]] for x in kernel.products or ())
        share = least * len(kernel.calls) / taken if least and taken else None
        return KernelTime(1000 * taken, share)

    return Profile(module.name, threads, peaks, {x.name: timed(x) for x in module.kernels})


def _check_counts(module: Module) -> None:
    places = sorted(place for kernel in module.kernels for place in kernel.calls)
    factors = {
        name for kernel in module.kernels for x in kernel.products or () for name in x.factors
    }
    sizes = {size.name for size in module.input_sizes if size.high}
    if places != list(range(len(places))) or not factors <= sizes:
        raise ArchiveError(
            f"the metadata misdescribes the calls of {module.name!r}; compile it again"
        )
