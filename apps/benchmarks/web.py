"""Times WebAssembly builds beside onnxruntime-web in headless Chromium, and checks both."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import mlfc
from apps.benchmarks.__main__ import positive
from apps.benchmarks.browser import chromium, run_in_browser
from apps.benchmarks.engines import Case, read_case, relative_error
from apps.benchmarks.report import table
from mlfc.mlf.description import read_description

MODELS = ["resnet18", "mobilenetv2", "minilm", "resnet50_int8"]
BUILDS = {"SIMD": "", "relaxed SIMD": "-mattr=+relaxed-simd"}
COLUMNS = ["model", "threads", "engine", "ms", "speed", "first result, ms", "MB", "error"]


def builds(case: Case, threads: int, site: Path, *, reuse: bool) -> dict[str, Path]:
    """The file of each of mlfc's."""
    triple = "wasm32-wasi-threads" if threads > 1 else "wasm32-wasi"
    files = {}
    for name, option in BUILDS.items():
        path = site / f"{case.path.stem}_{threads}_{name.replace(' ', '_')}.wasm"
        if not (reuse and path.exists()):
            target = f"llvm -mtriple={triple} {option}"
            mlfc.build(case.path, shapes=case.shapes, target=target, threads=threads).export(path)
        files[f"mlfc, {name}"] = path
    return files


def measure(
    case: Case, threads: int, ours: dict[str, Path], options: argparse.Namespace
) -> Iterator[list[str]]:
    """A row for each engine. All take turns on one page."""
    site, inputs = options.site, []
    files = {"onnxruntime-web": link(site / case.path.name, case.path), **ours}
    for number, (name, array) in enumerate(case.inputs.items()):
        array.tofile(site / (file := f"input{number}.bin"))
        inputs.append({"name": name, "dtype": array.dtype.name, "shape": array.shape, "file": file})
    module, _ = read_description(next(iter(ours.values())))
    job = {"files": [x.name for x in files.values()], "threads": threads, "inputs": inputs}
    job |= {"outputs": [x.name for x in module.outputs]}
    job |= {"rounds": options.rounds, "seconds": options.seconds}
    (site / "job.json").write_text(json.dumps(job))
    results = run_in_browser(site, Path(__file__).with_suffix(".mjs").read_text())
    for (engine, file), result in zip(files.items(), results, strict=True):
        pairs = zip(result["outputs"], case.expected, strict=True)
        error = relative_error([np.reshape(x, y.shape) for x, y in pairs], case.expected)
        times = f"{result['ms']:.1f}", f"{results[0]['ms'] / result['ms']:.2f}x"
        rest = f"{result['first_ms']:.0f}", f"{file.stat().st_size / 1e6:.1f}", f"{error:.1e}"
        yield [case.path.stem, str(threads), engine, *times, *rest]


def link(path: Path, target: Path) -> Path:
    path.unlink(missing_ok=True)
    path.symlink_to(target.resolve())
    return path


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.web", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help="names in the zoo")
    add("--folder", type=Path, default="build/zoo", help="holds NAME.onnx and NAME.npz")
    add("--peer", type=Path, default="build/npm/node_modules/onnxruntime-web", help="npm's package")
    add("--site", type=Path, default="build/web-benchmark", help="takes the files that are served")
    add("--threads", type=positive, nargs="+", default=[1, 2], help="thread counts to measure")
    add("--rounds", type=positive, default=4, help="turns that each engine gets")
    add("--seconds", type=float, default=0.3, help="time for which a turn measures")
    add("--reuse", action="store_true", help="keep the builds that --site has")
    options = parser.parse_args(arguments)
    paths = [options.folder / f"{name}.onnx" for name in options.models]
    if missing := [path for path in (*paths, options.peer / "dist") if not path.exists()]:
        parser.error(f"{missing[0]} is missing. Run `make benchmark-web`, which fetches it.")
    if not chromium():
        parser.error("Chromium is missing. Install it, or name it in $CHROMIUM.")
    options.site.mkdir(parents=True, exist_ok=True)
    link(options.site / "ort", options.peer / "dist")
    rows = [COLUMNS]
    for case in map(read_case, paths):
        for threads in options.threads:
            ours = builds(case, threads, options.site, reuse=options.reuse)
            rows += measure(case, threads, ours, options)
    print("\n".join(table(rows)))


if __name__ == "__main__":
    main()
