"""Times mlfc against itself: dynamic shapes, sparse weights, and what `Model.run` adds."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import mlfc
from apps.benchmarks.__main__ import positive
from apps.benchmarks.engines import build_options, median_ms, read_case, relative_error
from apps.benchmarks.report import table
from mlfc.runtime.loading import executor_for
from mlfc.runtime.model import Model
from tests.models import Net, normal

Pair = tuple[str, Callable[[], object], Callable[[], object]]
"""A label, the run to measure, and the run to measure it against."""

SIZES = {
    "detector": [{"height": n, "width": n} for n in (256, 640, 1280)],
    "open_image": [{"height": n, "width": n} for n in (160, 320, 768)],
    "open_batch": [{"batch": n} for n in (1, 4, 16)],
    "text_line": [{"width": n} for n in (96, 320, 1600)],
    "minilm_open": [
        {"batch_size": m, "sequence_length": n} for m, n in [(1, 16), (1, 128), (4, 384)]
    ],
}
"""For each model with open sizes: a small run, a middling one and a large one."""
BLOCKS = [(1, 16), (16, 1), (4, 4), (8, 8), (16, 16), (1, 1)]
"""Along the inputs and along the outputs."""
DIGITS = Path(__file__).parents[1] / "digits/digits.onnx"


def _loaded(model, threads: int, **options) -> Model:
    return mlfc.load(mlfc.build(model, threads=threads, **options), threads=threads)


def _checked_run(loaded: Model, feeds, expected) -> Callable[[], object]:
    if (error := relative_error(list(loaded.run(feeds).values()), expected)) > 1e-4:
        raise SystemExit(f"the result is wrong, by {error:.1e} in relative norm")
    return partial(loaded.run, feeds)


def dynamic(threads: int, models: Mapping[Path, Sequence[Mapping[str, int]]]) -> Iterator[Pair]:
    for path, runs in models.items():
        general = _loaded(path, threads, **build_options(read_case(path)))
        for sizes in runs:
            case = read_case(path, sizes)
            builds = general, _loaded(path, threads, shapes=case.shapes)
            label = f"{path.stem} at {'x'.join(map(str, sizes.values()))}, against fixed"
            ours, other = (_checked_run(x, case.inputs, case.expected) for x in builds)
            yield label, ours, other


def sparse(threads: int, shape=(768, 3072), rows=(1, 128), blocks=BLOCKS) -> Iterator[Pair]:
    def layer(x: np.ndarray, weights: np.ndarray) -> Callable[[], object]:
        net, bias = Net(), normal(shape[1])
        net.Relu(net.Gemm(net.input(x), weights, bias))
        expected = np.maximum(x @ weights + bias, 0)
        return _checked_run(_loaded(net.model(), threads), net.feeds, [expected])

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
    add("--folder", type=Path, default="build/zoo", help="holds the models with open sizes")
    add("--models", nargs="+", choices=SIZES, default=list(SIZES), help="those for `dynamic`")
    add("--threads", type=positive, nargs="+", default=[1, 2], help="thread counts")
    add("--rounds", type=positive, default=5, help="turns that each side gets")
    add("--seconds", type=float, default=0.1, help="time for which a turn measures")
    options = parser.parse_args(arguments)
    models = {options.folder / f"{name}.onnx": SIZES[name] for name in options.models}
    for path in models if "dynamic" in options.only else ():
        if not path.is_file():
            parser.error(
                f"{path} is missing. Run `make benchmark-pairs`, or name another --folder."
            )
    makers = {"dynamic": partial(dynamic, models=models), "sparse": sparse, "overhead": overhead}
    rows = [["threads", "what", "µs", "against µs", "difference", "speed"]]
    for threads in options.threads:
        pairs = (pair for name in options.only for pair in makers[name](threads))
        rows += [[str(threads), *measure(x, options.rounds, options.seconds)] for x in pairs]
    print("\n".join(table(rows)))


if __name__ == "__main__":
    main()
