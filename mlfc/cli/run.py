"""`mlfc run`: runs an archive on this machine or a board, and shows or saves what comes out."""

import logging
import statistics
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Option

import mlfc
from mlfc.cli import flags
from mlfc.cli.feeds import Fill, FillMode, Inputs, feeds_for, frames_in
from mlfc.cli.files import check_destinations, read_arrays, write_arrays
from mlfc.cli.labels import Labels, accuracy_text, labels_for
from mlfc.cli.terminal import node_list, plain, print_table, working
from mlfc.errors import InputError, OptionError
from mlfc.mlf import Module
from mlfc.mlf.archive import archive_files
from mlfc.profiling.record import TIME_FIGURES, Profile, write_profile
from mlfc.reports.inspection import kernel_label
from mlfc.runtime.labels import from_tensor
from mlfc.runtime.loading import read_module
from mlfc.runtime.model import Model
from mlfc.support.arrays import Arrays
from mlfc.target import thread_count

if TYPE_CHECKING:
    from mlfc.boards import BoardRun, ProbeRun

log = logging.getLogger("mlfc")


def run_model(
    archive: flags.ArchivePath,
    inputs: Inputs = None,
    outputs: Annotated[
        Path | None,
        Option("--outputs", "--output", "-o", metavar="OUT.npz", help="Save the outputs here."),
    ] = None,
    labels: Labels = None,
    fill_mode: FillMode = Fill.random,
    print_top: Annotated[
        int | None, Option(min=1, metavar="N", help="Print the first output's N largest values.")
    ] = None,
    print_time: Annotated[bool, Option("--print-time", help="Print the time of a run.")] = False,
    repeat: Annotated[int, Option(min=1, metavar="N", help="Timings to take.")] = 10,
    number: Annotated[int, Option(min=1, metavar="N", help="Runs in each timing.")] = 1,
    threads: Annotated[int | None, Option(min=1, metavar="N", help="Threads to run on.")] = None,
    module_name: flags.ChosenModule = None,
    board: flags.Board = None,
    probe: Annotated[
        str | None, Option(metavar="TARGET", help="Run on a real Cortex-M, by pyOCD's name for it.")
    ] = None,
    probe_id: Annotated[
        str | None, Option(metavar="ID", help="Which of several debug probes to use.")
    ] = None,
    overwrite_flash: Annotated[
        bool, Option("--overwrite-flash", help="With --probe, erase flash and run from there.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Print each kernel's time, or on a board its counts.")
    ] = False,
    save_profile: Annotated[
        Path | None, Option(metavar="PROFILE.json", help="Save the kernels' times, for inspect.")
    ] = None,
    device: Annotated[str | None, Option(hidden=True)] = None,
    end_to_end: Annotated[bool, Option("--end-to-end", hidden=True)] = False,
) -> None:
    """Run an archive on this machine, an emulated board or a real one.

    \b
    mlfc run model.tar --inputs image.npy --print-top 5 --print-time
    mlfc run model.tar --inputs frames.npy --outputs results.npz
    mlfc run model.tar --inputs samples.npy --labels labels.npy
    mlfc run model.tar --profile --threads 1
    mlfc run model.tar --board cortex-m4 --profile
    mlfc run model.tar --probe nrf52840
    """
    if device is not None:
        _check_device(device, read_module(archive, module_name))
    if end_to_end:
        log.warning("--end-to-end has no effect: times always include passing inputs and outputs")
    timing = {"--print-time": print_time, "--threads": threads, "--save-profile": save_profile}
    on_host = board is None and probe is None
    if not on_host and (flag := next(filter(timing.get, timing), None)):
        raise OptionError(f"a board has one core, and counts in place of timing; drop {flag}")
    if board is not None and probe is not None:
        raise OptionError("--board is emulated and --probe is real; drop one of them")
    if probe is None and (probe_id is not None or overwrite_flash):
        raise OptionError("--probe-id and --overwrite-flash need --probe TARGET")
    check_destinations([outputs, save_profile], *archive_files(archive), inputs, labels)
    arrays = read_arrays(inputs) if inputs else {}
    classes = labels_for(inputs, labels)
    if not on_host:
        module = read_module(archive, module_name)
        ports, infos = module.inputs, module.outputs
    else:
        model = mlfc.load(archive, threads=threads, name=module_name)
        ports, infos = model.inputs, model.outputs
    stream = frames_in(arrays, ports, are_samples=classes is not None)
    frames = feeds_for(ports, stream or [arrays], fill_mode)
    if board is not None:
        # Imported here so that a run on this machine does not pay for the templates.
        from mlfc.boards import stream_on_board

        with working("building and running on the board"):
            measured = stream_on_board(module, board, frames, profile=profile)
        each = [run.outputs for run in measured]
    elif probe is not None:
        from mlfc.boards import stream_on_probe

        with working("building and running through the probe"):
            probed = stream_on_probe(
                module,
                probe,
                frames,
                probe_id=probe_id,
                overwrite_flash=overwrite_flash,
                profile=profile,
            )
        each = [run.outputs for run in probed]
    else:
        each = [model.run_tensors(frame) for frame in frames]
    arrays, results = frames[0], _stacked(each) if stream else each[0]

    if outputs:
        write_arrays(outputs, results)
    if print_top:
        first = next(iter(results))
        _print_top(plain(first), results[first], print_top)
    if classes is not None:
        runs = [{x.name: from_tensor(run[x.name], x) for x in infos} for run in each]
        print(f"accuracy: {accuracy_text(runs, infos, classes)}")
    if print_time:
        try:
            _print_time(partial(model.run_tensors, arrays), repeat, number)
        except InputError:
            # These inputs passed once, so a cache is full, or they do not suit its length.
            _print_time(partial(_after_reset, model, arrays), repeat, number)
    times_kernels = on_host and (profile or save_profile)
    if not (outputs or labels or print_top or print_time or times_kernels):
        for info in infos:
            array = results[info.name]
            print(f"{plain(info.name)}: {array.dtype.name} {list(array.shape)}")
            if info.keys:
                print(f"columns: {list(info.keys)}")
            print(np.array2string(from_tensor(array, info) if info.labels else array, threshold=32))
    if board is not None:
        _print_measurements(measured, module)
    elif probe is not None:
        _print_cycles(probed, module, overwrite_flash)
    elif times_kernels:
        # Imported here so that other runs do not pay for the compiler.
        from mlfc.profiling.kernels import profile_kernels

        # The module is loaded again with a clock, and need not be in memory twice.
        del model
        module = read_module(archive, module_name)
        times = profile_kernels(module, arrays, thread_count(threads), repeat * number)
        if save_profile:
            write_profile(save_profile, times)
        if profile:
            _print_profile(module, times)


def _check_device(asked: str, module: Module) -> None:
    """`tvmc run` is told the device, and calls OpenCL `cl`. Here the archive's target decides."""
    own = module.device.kind if module.device else "cpu"
    if {"cl": "opencl"}.get(asked, asked) != own:
        raise OptionError(
            f"--device is {asked}, but the archive is for {own}; drop the flag, or compile for "
            "another --target"
        )


def _stacked(frames: Sequence[Arrays]) -> Arrays:
    for name in frames[0]:
        if len({frame[name].shape for frame in frames}) > 1:
            raise InputError(
                f"the output {name!r} changes its shape from frame to frame, so it cannot be "
                "stacked; run the frames from Python"
            )
    return {name: np.stack([frame[name] for frame in frames]) for name in frames[0]}


def _print_top(name: str, array: NDArray[Any], count: int) -> None:
    """One table for each row of the array, along its last axis that has more than one value."""
    rows = np.atleast_1d(array.squeeze())
    for position in np.ndindex(rows.shape[:-1]):
        row = rows[position]
        print(f"{name}{list(position) if position else ''}: index and value")
        for index in np.argsort(-row.astype(np.float64), kind="stable")[:count]:
            print(f"{index:7}  {row[index]!s}")


def _after_reset(model: Model, arrays: Arrays) -> object:
    model.reset()
    return model.run_tensors(arrays)


def _print_time(run: Callable[[], object], repeat: int, number: int) -> None:
    times = [1000 * total / number for total in timeit.repeat(run, repeat=repeat, number=number)]
    figures = {
        "median": statistics.median(times),
        "mean": statistics.fmean(times),
        "min": min(times),
        "max": max(times),
        "std": statistics.pstdev(times),
    }
    print(", ".join(f"{name} {value:.4f} ms" for name, value in figures.items()))


def _print_profile(module: Module, profile: Profile) -> None:
    rows = [
        (*profile.figures(x.name), str(len(x.calls)), kernel_label(x.name), node_list(x.nodes))
        for x in sorted(module.kernels, key=lambda x: -profile.kernels[x.name].milliseconds)
    ]
    print_table([(*TIME_FIGURES, "calls", "kernel", "nodes"), *rows], range(4))
    print(profile.summary())


def _print_measurements(runs: Sequence["BoardRun"], module: Module) -> None:
    run = runs[_costliest([x.instructions for x in runs], "instructions")]
    estimated = run.estimated_cycles is not None
    calls = [
        (x.kernel, x.nodes, [x.instructions, *[x.estimated_cycles or 0] * estimated])
        for x in run.calls
    ]
    _print_calls(calls, "instructions", *["estimated cycles"] * estimated)
    print(f"instructions: {run.instructions:,} (emulated; not cycles)")
    if estimated:
        print(f"estimated cycles: {run.estimated_cycles:,} (by published timings; no wait states)")
    _print_memory(runs, module)


def _print_cycles(runs: Sequence["ProbeRun"], module: Module, in_flash: bool) -> None:
    run = runs[_costliest([x.cycles for x in runs], "cycles")]
    _print_calls([(x.name, x.nodes, [cycles]) for x, cycles in run.calls], "cycles")
    print(
        f"cycles: {run.cycles:,} (by {run.counter}, running from {'flash' if in_flash else 'RAM'})"
    )
    _print_memory(runs, module)


def _costliest(counts: Sequence[int], unit: str) -> int:
    """Of a stream, the worst frame is shown, since that is the one that must fit."""
    if len(counts) > 1:
        mean = statistics.fmean(counts)
        print(f"frames: {len(counts):,}, of {mean:,.0f} {unit} on average; the costliest takes")
    return counts.index(max(counts))


def _print_calls(calls: Sequence[tuple[str, Sequence[str], Sequence[int]]], *units: str) -> None:
    """Each call's kernel, nodes and count in each unit. Its share is that of the first."""
    total = sum(counts[0] for *_, counts in calls) or 1
    rows = [
        (
            str(number),
            f"{first:,}",
            f"{first / total:.1%}",
            *(f"{x:,}" for x in others),
            kernel_label(kernel),
            node_list(nodes),
        )
        for number, (kernel, nodes, (first, *others)) in enumerate(calls)
    ]
    if rows:
        figures = "call", units[0], "share", *units[1:]
        print_table([(*figures, "kernel", "nodes"), *rows], range(len(figures)))


def _print_memory(runs: Sequence["BoardRun | ProbeRun"], module: Module) -> None:
    ram = max((x.ram for x in runs), key=lambda x: x.stack)
    others = "state, " * bool(module.states) + "inputs and outputs"
    print(
        f"RAM: {ram.total:,} bytes ({ram.workspace:,} of workspace with {others}, "
        f"{ram.static:,} static, {ram.stack:,} of stack)"
    )
    print(f"flash: {runs[0].flash:,} bytes of code and weights")
