"""Builds a module's project, runs it under QEMU, and reads what the firmware measured."""

import logging
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mlfc.boards.board import Board, BoardError, find_board, require_tools
from mlfc.boards.cycles import Estimator, SpanCost, can_estimate
from mlfc.boards.firmware import describe
from mlfc.boards.frames import FrameReport, Ram, check_status, pack_frames, read_reports
from mlfc.boards.making import ELF, build, make
from mlfc.boards.project import project_files, write_files
from mlfc.mlf import Module
from mlfc.support.arrays import Arrays

log = logging.getLogger("mlfc")

_SECONDS, _SECONDS_A_FRAME = 300, 5


@dataclass(frozen=True)
class CallProfile:
    kernel: str
    nodes: tuple[str, ...]
    """The model's nodes that the kernel computes, in this call and in any other that shares it."""
    instructions: int
    estimated_cycles: int | None = None


@dataclass(frozen=True)
class BoardRun:
    """One inference. Sizes are bytes, and instructions are counted by the emulator: not cycles."""

    outputs: dict[str, NDArray[Any]]
    instructions: int
    calls: tuple[CallProfile, ...]
    """Empty unless profiled. Their instructions add up to the run's."""
    ram: Ram
    flash: int
    """The model's code and weights, with the library code that they pull in."""
    estimated_cycles: int | None = None
    """From the core's published timings, with no wait states. None where there are none."""


def run_on_board(
    module: Module,
    board: str,
    inputs: Arrays,
    *,
    profile: bool = False,
    timeout: float = _SECONDS,
    compiler: str = "gcc",
) -> BoardRun:
    """The outputs and the costs of one inference on the named board, under its emulator.

    Firmware that still runs after `timeout` seconds is taken to hang. `compiler`, gcc or clang,
    compiles the model's source.
    """
    return stream_on_board(
        module, board, [inputs], profile=profile, timeout=timeout, compiler=compiler
    )[0]


def stream_on_board(
    module: Module,
    board: str,
    frames: Iterable[Arrays],
    *,
    profile: bool = False,
    timeout: float | None = None,
    compiler: str = "gcc",
) -> list[BoardRun]:
    """One inference for each frame of inputs, in order, with the state carried over.

    `timeout` is for all of them together, and by default grows with their number.
    """
    chosen = find_board(board)
    firmware = describe(module, chosen)
    packed = pack_frames(module, frames)
    if not packed:
        return []
    if timeout is None:
        timeout = _SECONDS + _SECONDS_A_FRAME * (len(packed) - 1)
    files = {**project_files(firmware, chosen), "inputs.bin": b"".join(packed)}
    require_tools(chosen, compiler)
    variant = [f"PROFILE={int(profile)}", f"COMPILER={compiler}"]
    with tempfile.TemporaryDirectory(prefix="mlfc-") as name:
        folder = Path(name)
        write_files(files, folder)
        sizes = build(folder, variant, chosen)
        estimator = can_estimate(chosen) and Estimator(chosen, folder, ELF)
        variant += [f"QEMU_FLAGS={estimator.options if estimator else ''}"]
        console = _run(folder, variant, module, chosen, timeout)
        outputs = (folder / "outputs.bin").read_bytes()
        spans = estimator.spans() if estimator else []
    runs = map(_counted, read_reports(firmware, sizes, console, outputs, len(packed)))
    marks = len(spans) // len(packed)
    return [_estimated(x, spans[n * marks : (n + 1) * marks]) for n, x in enumerate(runs)]


def _counted(report: FrameReport) -> BoardRun:
    calls = tuple(CallProfile(x.name, x.nodes, count) for x, count in report.calls)
    return BoardRun(report.outputs, report.total, calls, report.ram, report.flash)


def _estimated(run: BoardRun, spans: Sequence[SpanCost]) -> BoardRun:
    """A frame's first two marks measure the cost of one, and the third starts the run."""
    if not spans:
        return run
    _, mark, _, *spans = spans
    # The clock and the plugin count independently, so each checks the other.
    if sum(x.instructions - mark.instructions for x in spans) != run.instructions:
        log.warning("cycles are not estimated: QEMU's blocks do not add up to its instructions")
        return run
    cycles = [x.cycles - mark.cycles for x in spans]
    # The last call takes the return with it.
    each = [*cycles[:-2], sum(cycles[-2:])]
    calls = (replace(x, estimated_cycles=n) for x, n in zip(run.calls, each, strict=False))
    return replace(run, estimated_cycles=sum(cycles), calls=tuple(calls))


def _run(folder: Path, variant: Sequence[str], module: Module, board: Board, timeout: float) -> str:
    advice = "`mlfc project` writes it, for a debugger"
    try:
        status, text = make(folder, [*variant, "run"], timeout)
    except subprocess.TimeoutExpired:
        raise BoardError(
            f"the firmware was still running on {board.name} after {timeout:g} s; {advice}"
        ) from None
    check_status(module, text)
    if status or "\ninstructions: " not in f"\n{text}":
        raise BoardError(f"the firmware failed on {board.name}; {advice}\n{text[-2000:]}")
    return text
