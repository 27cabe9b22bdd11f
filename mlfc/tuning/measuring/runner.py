"""Runners measure built candidates: on this machine, or on an emulated board."""

import hashlib
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from mlfc.boards import BoardRun, run_on_board
from mlfc.boards.board import find_board, require_tools
from mlfc.boards.cycles import can_estimate
from mlfc.errors import Error
from mlfc.processes.pool import PopenPoolExecutor
from mlfc.runtime.compiler import find_compiler
from mlfc.runtime.gpu import cuda, opencl, rocm
from mlfc.runtime.gpu.device import DriverError
from mlfc.runtime.gpu.vulkan import devices as vulkan
from mlfc.target import Target, missing_features, parse_target, runs_here
from mlfc.target.gpus import arch_runs_on
from mlfc.tuning.measuring.measure import (
    DeviceError,
    Job,
    Measurement,
    TrialError,
    check_answer,
    time_job,
)

TIMEOUT = 10.0
"""Seconds for which a measurement may overrun the time that it was asked to take."""
_BOARD_TIMEOUT = 120.0
_NEAREST = {
    **dict.fromkeys(("cortex-m0", "cortex-m0plus", "cortex-m1", "cortex-m23"), "cortex-m0plus"),
    **dict.fromkeys(("cortex-m33", "cortex-m35p"), "cortex-m33"),
    "cortex-m7": "cortex-m7",
}


class Runner(Protocol):
    """Where candidates are measured: this machine, a board or a farm."""

    def run(self, job: Job) -> Future[Measurement]:
        """Start to measure. An exception in the future becomes a failed result."""


def timing_pool() -> PopenPoolExecutor:
    """A pool of one process to time jobs in, which is replaced after a device's error.

    After a fault on a GPU, such as CUDA's 700 or 702, its driver fails for the whole process.
    """
    return PopenPoolExecutor(1, fatal=(DriverError, DeviceError))


class LocalRunner:
    """Times one job at a time, in a process of its own."""

    def __init__(self, timeout: float | None = None) -> None:
        self._pool, self._timeout = timing_pool(), timeout or TIMEOUT
        self._pool.preload(__name__)

    def run(self, job: Job) -> Future[Measurement]:
        return self._pool.submit_within(self._timeout + job.seconds, partial(_time_here, job))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _time_here(job: Job) -> Measurement:
    if job.default.device and (problem := why_cannot_run(parse_target(job.default.target))):
        raise DeviceError(f"this machine {problem}")
    return time_job(job)


class BoardRunner:
    """Estimates cycles under QEMU, or for a core without timings counts instructions.

    Either repeats exactly, so jobs run side by side.
    """

    def __init__(
        self, board: str, max_ram: int | None = None, timeout: float | None = None
    ) -> None:
        require_tools(find_board(board))
        self.estimates = can_estimate(find_board(board))
        self._board, self._max_ram = board, max_ram
        self._pool = PopenPoolExecutor(None, timeout or _BOARD_TIMEOUT)

    def run(self, job: Job) -> Future[Measurement]:
        return self._pool.submit(_count, job, self._board, self._max_ram, self.estimates)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def estimates_cycles(runner: Runner) -> bool:
    """Whether a runner's costs are estimated cycles, and not seconds or instructions."""
    return isinstance(runner, BoardRunner) and runner.estimates


def board_for(target: Target) -> str | None:
    """The board that is nearest to a microcontroller's target, and has its instructions."""
    march, core = target.option("march") or "", target.option("mcpu") or ""
    if target.kind != "c":
        return None
    if march.startswith("rv32"):
        letters, *extensions = march.removeprefix("rv32").split("_")
        vectors = "v" in letters.partition("z")[0] or any(x.startswith("zve") for x in extensions)
        return "rv32v" if vectors else "rv32"
    if not core.startswith("cortex-m"):
        return None
    if target.machine.dot_products == parse_target("c -mcpu=cortex-m55").machine.dot_products:
        return "cortex-m55"
    return _NEAREST.get(core.partition("+")[0], "cortex-m4")


def why_cannot_run(target: Target) -> str | None:
    """What keeps this machine from timing any code at all for the target, if anything does."""
    cannot = f"cannot run code for '{target}'"
    if board_for(target):
        return f"{cannot} at its true speed; leave --cluster out, and QEMU counts instructions"
    if target.kind == "llvm" and (
        not runs_here(target.triple) or missing_features(target.features)
    ):
        return f"{cannot}; its own target is '{parse_target('llvm')}'"
    try:
        if target.kind == "cuda":
            own = cuda.devices()[0].target
            if not arch_runs_on(target.option("arch"), parse_target(own).option("arch")):
                return f"{cannot}; its own target is '{own}'"
        elif target.kind == "rocm":
            if (own := rocm.devices()[0].target) != f"rocm -mcpu={target.option('mcpu')}":
                return f"{cannot}; its own target is '{own}'"
        elif target.kind == "opencl":
            opencl.devices()
        elif target.kind == "vulkan":
            vulkan.chosen_device()
        elif target.kind == "c":
            find_compiler()
    except Error as error:
        return f"{cannot}: {error}"
    return None


_default_runs: dict[bytes, BoardRun] = {}
"""In a worker. Every trial of a task has the same default, which need run only once."""


def _count(job: Job, board: str, max_ram: int | None, estimates: bool) -> Measurement:
    inputs = job.inputs()
    key = hashlib.sha256(b"".join(job.default.files.values())).digest()
    if key not in _default_runs:
        _default_runs[key] = run_on_board(job.default, board, inputs)
    default = candidate = _default_runs[key]
    if job.candidate.files != job.default.files:
        candidate = run_on_board(job.candidate, board, inputs)
    if job.check:
        check_answer(list(candidate.outputs.values()), list(default.outputs.values()))
    if max_ram is not None and candidate.ram.workspace > max(max_ram, default.ram.workspace):
        raise TrialError(f"needs {candidate.ram.workspace:,} bytes of RAM")
    if not estimates:
        return Measurement(candidate.instructions, default.instructions)
    if candidate.estimated_cycles is None or default.estimated_cycles is None:
        raise TrialError("its cycles could not be estimated")
    return Measurement(candidate.estimated_cycles, default.estimated_cycles)
