"""Times `mlfc compile` with an empty cache and a warm one, beside another checkout of mlfc."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from apps.benchmarks.__main__ import positive
from apps.benchmarks.report import table

CHECKOUT = Path(__file__).parents[2]
MODELS = ["resnet50", "mobilenetv2", "minilm --dim batch_size=1:8 --dim sequence_length=1:512"]


def compile_seconds(checkout: Path, arguments: list[str], scratch: Path) -> float:
    """The whole command, from Python's start to its exit. The cache is in `scratch`."""
    archive = scratch / "model.tar"
    archive.unlink(missing_ok=True)
    command = [sys.executable, "-m", "mlfc", "compile", *arguments, "-o", str(archive)]
    environment = os.environ | {"MLFC_CACHE": str(scratch / "cache")}
    start = time.perf_counter()
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed in {checkout}:\n{result.stderr}")
    return time.perf_counter() - start


def one_round(arguments: list[str], other: Path | None) -> list[float]:
    """Seconds with an empty cache, with a warm one, and for the other checkout."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        runs = [(CHECKOUT, ours)] * 2 + ([(other, theirs)] if other else [])
        return [compile_seconds(checkout, arguments, Path(scratch)) for checkout, scratch in runs]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.compile_time", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, metavar="'NAME [FLAG ...]'", help="what to compile")
    add("--folder", type=Path, default="build/zoo", help="holds NAME.onnx")
    add("--against", type=Path, metavar="DIR", help="another checkout, as `git worktree` makes")
    add("--rounds", type=positive, default=5, help="turns that each side gets")
    options = parser.parse_args(arguments)
    if options.against and not (options.against / "mlfc").is_dir():
        parser.error(f"{options.against} is no checkout of mlfc")
    # pip does this when it installs.
    for checkout in filter(None, [CHECKOUT, options.against]):
        compileall.compile_dir(checkout / "mlfc", quiet=1)
    rows, speeds = [], []
    for model in options.models:
        name, *flags = model.split()
        command = [str(options.folder.resolve() / f"{name}.onnx"), *flags]
        rounds = [one_round(command, options.against) for _ in range(options.rounds)]
        empty, warm, *other = map(statistics.median, zip(*rounds, strict=True))
        rows.append([name, *(f"{x:.2f}" for x in (empty, warm, *other))])
        if other:
            speeds.append([other[0] / empty, other[0] / warm])
            rows[-1] += [f"{x:.2f}x" for x in speeds[-1]]
    head = ["model", "empty cache, s", "warm cache, s"]
    if speeds:
        head += ["against, s", "speed, empty", "speed, warm"]
        means = map(statistics.geometric_mean, zip(*speeds, strict=True))
        rows.append(["geometric mean", "", "", "", *(f"{x:.2f}x" for x in means)])
    print("\n".join(table([head, *rows])))


if __name__ == "__main__":
    main()
