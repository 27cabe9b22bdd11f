"""Prints mlfc's latency, compile time and error beside onnxruntime's and OpenVINO's."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from apps.benchmarks.compare import compare
from apps.benchmarks.engines import LOADERS, JobError, in_new_process, read_case
from apps.benchmarks.report import as_json, as_markdown

FLOAT_MODELS = ["resnet18", "resnet50", "mobilenetv2", "minilm", "vit"]
LACKS_OPERATOR = "No conversion rule found"
"""What OpenVINO says of trees. The other peer then sets the pace, and the command succeeds."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m apps.benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("models", nargs="*", default=FLOAT_MODELS, metavar="NAME", help="models in the folder")
    add("--folder", type=Path, default="build/zoo", help="holds NAME.onnx and NAME.npz, its inputs")
    add("--threads", type=positive, nargs="+", default=[1, 2], help="thread counts")
    add("--engines", nargs="+", choices=LOADERS, default=list(LOADERS), help="what to measure")
    add("--rounds", type=positive, default=3, help="turns that each engine gets")
    add("--seconds", type=float, default=1.0, help="time for which a turn measures")
    add("--precision", choices=["bfloat16", "float16"], help="for mlfc; OpenVINO takes its default")
    add("--without-avx512", action="store_true", help="hide AVX-512 and AMX from every engine")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    for package in ["onnxruntime", *options.engines]:
        if find_spec(package) is None:
            parser.error(f"{package} is not installed. Run: pip install '.[benchmark]'")
    for name in options.models:
        for file in (options.folder / f"{name}.onnx", options.folder / f"{name}.npz"):
            if not file.is_file():
                parser.error(f"{file} is missing. Run `make zoo`, or name another --folder.")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} to write --json into")
    return options


def hide_avx512(folder: str) -> None:
    """From the processes that this one starts."""
    source, library = Path(__file__).with_name("without_avx512.c"), Path(folder, "hide.so")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    os.environ["LD_PRELOAD"] = str(library)


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        if options.without_avx512:
            hide_avx512(folder)
        return measure(options)


def measure(options: argparse.Namespace) -> int:
    # NumPy's BLAS starts threads that spin, in every process, and would compete with an engine's.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    comparisons = []
    for name in options.models:
        try:
            case = in_new_process(read_case, options.folder / f"{name}.onnx")
        except JobError as error:
            sys.exit(f"onnxruntime gives no reference for {name}.onnx on {name}.npz: {error}")
        case = replace(case, precision=options.precision)
        for threads in options.threads:
            print(f"Measuring {name}, threads {threads}", file=sys.stderr)
            comparison = compare(
                case, threads, options.engines, rounds=options.rounds, seconds=options.seconds
            )
            for engine, failure in comparison.failures.items():
                print(f"  {engine} failed: {failure}", file=sys.stderr)
            comparisons.append(comparison)
    print(as_markdown(comparisons, options.engines), end="")
    if options.json:
        options.json.write_text(as_json(comparisons, options.engines))
    failures = (x for comparison in comparisons for x in comparison.failures.values())
    return int(any(LACKS_OPERATOR not in failure for failure in failures))


if __name__ == "__main__":
    sys.exit(main())
