"""Checks a candidate against the default, and times the two in turn, on the machine that runs."""

import ctypes
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mlfc.errors import Error, InputError
from mlfc.mlf import Module, TensorInfo
from mlfc.mlf.names import pool_taking_symbol
from mlfc.runtime.calls import pointer_function
from mlfc.runtime.code import load_code
from mlfc.runtime.memory import allocate
from mlfc.runtime.state import HostState
from mlfc.tir.analysis.skipping import typical_size
from mlfc.tir.dtype import Array, DType
from mlfc.tuning.measuring.gpu_measure import OnDevice
from mlfc.tuning.tasks.database import WRONG_ANSWER

_TOLERANCE = 1e-3
"""Of the largest result. Schedules may order a sum of floats differently."""
_TURN_SECONDS = 0.004
_LEAST_ROUNDS = 3
_HOPELESS = 1.5
"""A candidate that is this much slower in every round needs no more of them."""
_PARALLEL_FOR = "mlfc_parallel_for"


class TrialError(Error):
    """A candidate ran, and is of no use."""


class DeviceError(Error):
    """There is nothing to measure on. Unlike a candidate's failure, this ends tuning."""


@dataclass(frozen=True)
class Job:
    """Two builds of one kernel, or of one model, to compare."""

    candidate: Module
    default: Module
    fills: Mapping[str, int | list[int]] = field(default_factory=dict)
    """The inputs that take given values, or one throughout. The others are random."""
    seconds: float = 0.1
    """The least time to spend timing."""
    flush_bytes: int = 0
    check: bool = True

    def inputs(self) -> dict[str, Array]:
        return {
            x.name: np.full(x.shape, self.fills[x.name], x.dtype)
            if x.name in self.fills
            else random_array(x.name, x.shape, x.dtype)
            for x in self.default.inputs
        }


class Measurement(NamedTuple):
    """A candidate's cost and the default's: seconds, or on a board instructions or cycles."""

    cost: float
    default_cost: float


def random_array(name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Test data that depends only on its name, shape and type, and so is alike on any machine."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    if DType.of(dtype).is_float:
        return np.asarray(generator.random(shape, np.float32) * 2 - 1, dtype)
    low, high = {"b": (0, 2), "u": (0, 256), "i": (-128, 128)}[dtype.kind]
    return generator.integers(low, high, shape, np.int16).astype(dtype)


def check_answer(actual: Sequence[Array], expected: Sequence[Array]) -> None:
    """Raise `TrialError` unless integers are equal, and floats near on the scale of the largest."""
    for got, wanted in zip(actual, expected, strict=True):
        if DType.of(wanted.dtype).is_float:
            # A sum in another order may round to a narrow float's next value.
            tolerance = max(_TOLERANCE, 2 * float(ml_dtypes.finfo(wanted.dtype).eps))
            got, wanted = got.astype(float), wanted.astype(float)
            room = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            wrong = ~np.isclose(got, wanted, 0, room, equal_nan=True)
        else:
            wrong = got != wanted
        if wrong.any():
            raise TrialError(f"{WRONG_ANSWER}: {wrong.sum()} of {wrong.size} elements differ")


def time_job(job: Job) -> Measurement:
    """Check the candidate's answer if the job asks for that, and time it and the default in turn.

    The machine's speed drifts, so each round gives a ratio of its own.
    """
    arrays = job.inputs()
    inputs = [_aligned(info, arrays[info.name]) for info in job.default.inputs]
    outputs = [_aligned(info, 0) for info in job.default.outputs]
    # A dynamic model takes its sizes after its inputs, and gives others after its outputs.
    ranges = [(x.low, x.high) for x in job.default.input_sizes]
    sizes = np.array([typical_size(*x) for x in ranges], np.int64)
    found = np.zeros(len(job.default.output_sizes), np.int64)
    inputs, outputs = [*inputs, *[sizes][: sizes.size]], [*outputs, *[found][: found.size]]
    load = OnDevice if job.default.device else _Loaded
    default, candidate = (load(x, [*inputs, *outputs]) for x in (job.default, job.candidate))

    try:
        default.call()
    except (TrialError, InputError):
        # It may take only some sizes, such as multiples of 32. The largest is likelier to be one.
        sizes[:] = [high for _, high in ranges]
        default.call()
    expected = [output.copy() for output in outputs]
    for output in outputs:
        # What the default left must not pass for the candidate's work. It may leave some
        # elements alone, where sizes are dynamic, so both start from zeros.
        output[...] = 0
    candidate.call()
    if job.check:
        check_answer(outputs, expected)

    times: dict[_Loaded | OnDevice, list[float]] = {default: [], candidate: []}
    ratios: list[float] = []
    end = time.perf_counter() + job.seconds
    while len(ratios) < _LEAST_ROUNDS or (time.perf_counter() < end and min(ratios) < _HOPELESS):
        for loaded in (candidate, default) if len(ratios) % 2 else (default, candidate):
            times[loaded].append(loaded.turn(job.flush_bytes))
        ratios.append(times[candidate][-1] / times[default][-1])
    # A busy neighbour can stall the default for most of a short job, but hardly for all of it.
    ratio = max(median(ratios), min(times[candidate]) / min(times[default]))
    return Measurement(median(times[default]) * ratio, median(times[default]))


def _aligned(info: TensorInfo, values: Array | int) -> Array:
    array = allocate(info.nbytes).view(info.dtype).reshape(info.shape)
    array[...] = values
    return array


class _Loaded:
    def __init__(self, module: Module, arrays: Sequence[Array]) -> None:
        main = pool_taking_symbol(module)
        self._threads, self._arrays = module.threads, arrays
        symbols = [main, _PARALLEL_FOR] if module.threads > 1 else [main]
        self._code = load_code(module, symbols, module.threads)
        self._code.prepare()
        self._workspace = [allocate(block.size) for block in module.blocks]
        self._args = [x.ctypes.data for x in (*arrays, *self._workspace)]
        self._state = HostState(module)
        self._args += [self._state.address] * bool(module.states)
        self._main = pointer_function(self._code[main], len(self._args))

    def call(self) -> float:
        self._state.reset()
        start = time.perf_counter()
        status = self._main(*self._args)
        seconds = time.perf_counter() - start
        if status:
            raise TrialError(f"the model refuses random inputs, with status {status}")
        return seconds

    def turn(self, flush_bytes: int) -> float:
        """The first calls of a turn only warm up, while the rival's threads fall asleep."""
        samples: list[float] = []
        end = time.perf_counter() + _TURN_SECONDS
        while not samples or time.perf_counter() < end:
            if flush_bytes:
                self._flush(flush_bytes)
            samples.append(self.call())
        return median(samples[len(samples) // 2 :])

    def _flush(self, size: int) -> None:
        """Leave the caches as a run would: the weights far away, and the activations near.

        `strlen` of a long text is a task that sweeps memory. Run on the kernel's own threads, it
        reaches each one's cache, and leaves them awake, as they are between a model's kernels.
        """
        sweep, text = ctypes.CDLL(None).strlen, ctypes.c_void_p(_long_text(size).ctypes.data)
        if self._threads > 1:
            threads = ctypes.c_int64(self._threads)
            ctypes.CFUNCTYPE(None)(self._code[_PARALLEL_FOR])(sweep, text, threads, threads)
        else:
            sweep(text)
        for array in self._arrays:
            array.reshape(-1).view(np.uint8).max(initial=0)


@lru_cache(maxsize=1)
def _long_text(size: int) -> Array:
    text = allocate(size + 1)
    text[:-1] = 1
    return text
