"""Counts the requests that threads serve from one loaded model, which was built for one thread."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import mlfc
from apps.benchmarks.__main__ import positive
from apps.benchmarks.engines import read_case, relative_error
from apps.benchmarks.report import table


def rate(run: Callable[[], object], threads: int, seconds: float) -> float:
    """Requests a second, of all the threads together."""

    def serve(_: int) -> float:
        count, start = 0, time.perf_counter()
        while (taken := time.perf_counter() - start) < seconds:
            run()
            count += 1
        return count / taken

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(serve, range(threads)))


def measure(path: Path, threads: int, rounds: int, seconds: float) -> list[str]:
    """One thread and several take turns, and each keeps its highest rate."""
    case = read_case(path)
    library = mlfc.build(path, shapes=case.shapes, threads=1)
    run, process = partial(mlfc.load(library, threads=1).run, case.inputs), psutil.Process()
    rate(run, 1, seconds)
    before = process.memory_info().rss
    rates = [[rate(run, count, seconds) for count in (1, threads)] for _ in range(rounds)]
    added = process.memory_info().rss - before
    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(lambda _: run(), range(2 * threads)):
            if (error := relative_error(list(results.values()), case.expected)) > 1e-4:
                raise SystemExit(f"the result is wrong, by {error:.1e} in relative norm")
    one, several = np.max(rates, axis=0)
    sizes = library.module.constants_bytes, library.module.workspace_bytes, added
    speeds = f"{one:.1f}", f"{several:.1f}", f"{several / one:.2f}x"
    return [path.stem, *speeds, *(f"{size / 1e6:.1f}" for size in sizes)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["mobilenetv2", "resnet18", "minilm"], help="names in the zoo")
    add("--folder", type=Path, default="build/zoo", help="holds NAME.onnx and NAME.npz")
    add("--threads", type=positive, default=2, help="threads that make requests")
    add("--rounds", type=positive, default=5, help="turns that each side gets")
    add("--seconds", type=float, default=0.4, help="time for which a turn measures")
    options = parser.parse_args(arguments)
    paths = [options.folder / f"{name}.onnx" for name in options.models]
    if missing := [path for path in paths if not path.is_file()]:
        parser.error(f"{missing[0]} is missing. Run `make zoo`, or name another --folder.")
    speeds = ["requests/s, 1 thread", f"{options.threads} threads", "gain"]
    rows = [["model", *speeds, "weights MB", "workspace MB", "memory added MB"]]
    rows += [measure(path, options.threads, options.rounds, options.seconds) for path in paths]
    print("\n".join(table(rows)))


if __name__ == "__main__":
    main()
