"""Compares a wheel with the archive of the same build, in size and in time."""

import argparse
import importlib
import sys
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import mlfc
from apps.benchmarks.__main__ import positive
from apps.benchmarks.engines import read_case, relative_error
from apps.benchmarks.report import table

LEVELS = [f"llvm -mcpu=x86-64-v{n}" for n in (2, 3, 4)]


def export(path: Path, folder: Path, threads: int) -> None:
    """Writes the archive and the wheel, and a library for several CPUs."""
    build = partial(mlfc.build, path, shapes=read_case(path).shapes, threads=threads)
    library = build()
    with zipfile.ZipFile(library.export_wheel(folder, package=f"shipped_{path.stem}")) as wheel:
        wheel.extractall(folder)
    library.export(folder / "model.tar")
    build(target=LEVELS).export(folder / "levels.so")


def median_time(run: Callable[[], object], seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def measure(path: Path, folder: Path, threads: int, rounds: int, seconds: float) -> list[str]:
    """They take turns, and each round gives a ratio."""
    case = read_case(path)
    sys.path.insert(0, str(folder))
    wheel = importlib.import_module(f"shipped_{path.stem}").load(threads)
    archive, levels = (mlfc.load(folder / x, threads=threads) for x in ("model.tar", "levels.so"))
    runs = [partial(x.run, case.inputs) for x in (archive, wheel, levels)]
    for run in runs:
        if (error := relative_error(list(run().values()), case.expected)) > 1e-4:
            raise SystemExit(f"the result is wrong, by {error:.1e} in relative norm")
    times = np.array([[median_time(run, seconds) for run in runs] for _ in range(rounds)])
    files = folder / "model.tar", next(folder.glob("*.whl")), folder / "levels.so"
    size, *sizes = (x.stat().st_size for x in files)
    slower = np.median(times[:, 1:] / times[:, :1], axis=0)
    ratios = (
        f"{x:.2f}x" for pair in zip(np.divide(sizes, size), slower, strict=True) for x in pair
    )
    return [path.stem, f"{size / 1e6:.1f}", f"{1000 * np.median(times[:, 0]):.2f}", *ratios]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.shipping", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["mobilenetv2", "resnet18", "minilm"], help="names in the zoo")
    add("--folder", type=Path, default="build/zoo", help="holds NAME.onnx and NAME.npz")
    add("--into", type=Path, default="build/shipping", help="where the exports go")
    add("--reuse", action="store_true", help="time the exports that are there")
    add("--threads", type=positive, default=1, help="threads of a run")
    add("--rounds", type=positive, default=9, help="turns that each gets")
    add("--seconds", type=float, default=0.15, help="time for which a turn measures")
    options = parser.parse_args(arguments)
    paths = [options.folder / f"{name}.onnx" for name in options.models]
    if missing := [path for path in paths if not path.is_file()]:
        parser.error(f"{missing[0]} is missing. Run `make zoo`, or name another --folder.")
    ratios = [f"{form} {what}" for form in ("wheel", "3 targets") for what in ("size", "time")]
    rows = [["model", "archive MB", "archive ms", *ratios]]
    for path in paths:
        folder = options.into / path.stem
        if not options.reuse:
            export(path, folder, options.threads)
        rows.append(measure(path, folder, options.threads, options.rounds, options.seconds))
    print("\n".join(table(rows)))


if __name__ == "__main__":
    main()
