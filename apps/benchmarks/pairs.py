"""Times mlfc against itself: dynamic shapes, sparse weights, and what `Model.run` adds."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import mlfc
from apps.benchmarks.__main__ import positive
from apps.benchmarks.engines import median_ms, read_case, relative_error
from apps.benchmarks.report import table
from mlfc.runtime.model import executor_for
from tests.models import Net, normal

Pair = tuple[str, Callable[[], object], Callable[[], object]]
"""A label, the run to measure, and the run to measure it against."""

DIMS = {"batch_size": range(1, 9), "sequence_length": range(1, 513)}
BLOCKS = [(1, 16), (16, 1), (4, 4), (8, 8), (16, 16), (1, 1)]
"""Along the inputs and along the outputs."""
DIGITS = Path(__file__).parents[1] / "digits/digits.onnx"


def _checked_run(model, feeds, expected, threads: int, **options) -> Callable[[], object]:
    loaded = mlfc.load(mlfc.build(model, threads=threads, **options), threads=threads)
    if (error := relative_error(list(loaded.run(feeds).values()), expected)) > 1e-4:
        raise SystemExit(f"the result is wrong, by {error:.1e} in relative norm")
    return partial(loaded.run, feeds)


def dynamic(threads: int, path: Path) -> Iterator[Pair]:
    case = read_case(path)
    run = partial(_checked_run, path, case.inputs, case.expected, threads)
    yield f"dynamic {path.stem}, against fixed", run(dims=DIMS), run(shapes=case.shapes)


def sparse(threads: int, shape=(768, 3072), rows=(1, 128), blocks=BLOCKS) -> Iterator[Pair]:
    def layer(x: np.ndarray, weights: np.ndarray) -> Callable[[], object]:
        net, bias = Net(), normal(shape[1])
        net.Relu(net.Gemm(net.input(x), weights, bias))
        return _checked_run(net.model(), net.feeds, [np.maximum(x @ weights + bias, 0)], threads)

    for count in rows:
        x, weights = normal(count, shape[0]), normal(*shape)
        dense = layer(x, weights)
        for block in blocks:
            kept = np.random.default_rng(0).random(np.array(shape) // block) < 0.1
            pruned = layer(x, weights * np.kron(kept, np.ones(block, np.float32)))
            yield f"{block[0]}x{block[1]} blocks, batch {count}, against dense", pruned, dense


def overhead(threads: int) -> Iterator[Pair]:
    library = mlfc.build(DIGITS, threads=threads)
    model, executor = mlfc.load(library, threads=threads), executor_for(library.module, threads)
    feeds = {x.name: np.ones(x.shape, x.dtype) for x in model.inputs}
    arrays = [*feeds.values(), *model.run(feeds).values()]
    native = partial(executor.run, [x.ctypes.data for x in arrays])
    # `arrays` outlives the timing, during which this generator is suspended.
    yield "run of digits, against the native call", partial(model.run, feeds), native


def measure(pair: Pair, rounds: int, seconds: float) -> list[str]:
    """The two take turns, and each keeps its lowest median."""
    label, *runs = pair
    medians = [[median_ms(run, seconds) for run in runs] for _ in range(rounds)]
    ours, other = 1000 * np.min(medians, axis=0)
    return [label, f"{ours:.1f}", f"{other:.1f}", f"{ours - other:+.1f}", f"{other / ours:.2f}x"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.pairs", description=__doc__)
    add, names = parser.add_argument, ["dynamic", "sparse", "overhead"]
    add("--only", nargs="+", choices=names, default=names, help="the comparisons to make")
    add("--folder", type=Path, default="build/zoo", help="holds minilm.onnx and minilm.npz")
    add("--threads", type=positive, nargs="+", default=[1, 2], help="thread counts")
    add("--rounds", type=positive, default=5, help="turns that each side gets")
    add("--seconds", type=float, default=0.1, help="time for which a turn measures")
    options = parser.parse_args(arguments)
    minilm = options.folder / "minilm.onnx"
    if "dynamic" in options.only and not minilm.is_file():
        parser.error(f"{minilm} is missing. Run `make zoo`, or name another --folder.")
    makers = {"dynamic": partial(dynamic, path=minilm), "sparse": sparse, "overhead": overhead}
    rows = [["threads", "what", "µs", "against µs", "difference", "speed"]]
    for threads in options.threads:
        pairs = (pair for name in options.only for pair in makers[name](threads))
        rows += [[str(threads), *measure(x, options.rounds, options.seconds)] for x in pairs]
    print("\n".join(table(rows)))


if __name__ == "__main__":
    main()
