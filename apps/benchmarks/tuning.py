"""Measures what tuning gains, and whether its search really searches."""

import argparse
import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean, mean, median

import numpy as np

import mlfc
from apps.benchmarks.__main__ import FLOAT_MODELS, positive
from mlfc.build import to_kernels, to_module
from mlfc.codegen.options import Options
from mlfc.frontend import Binding
from mlfc.mlf import Module
from mlfc.target import parse_target
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tune import extract_tasks, tune
from mlfc.tuning import (
    Database,
    GradientBased,
    GuidedSearch,
    Job,
    JSONDatabase,
    LocalBuilder,
    LocalRunner,
    Measurement,
    Record,
    ReplayTrace,
    RoundRobin,
    TuneContext,
)
from mlfc.tuning.measuring.trials import run_trials
from mlfc.tuning.sketches.default import sketch_for
from mlfc.tuning.sketches.sketch import Candidate, Choices, SketchInput
from mlfc.tuning.tasks.workload import extract_workloads

FLUSH_BYTES = 48 << 20
"""About the weights of resnet18."""
BATCH = 8
FINALISTS = 3


def model_of(options: argparse.Namespace, name: str) -> tuple[Path, dict[str, tuple[int, ...]]]:
    """The model's path, and the shapes of the inputs that lie beside it."""
    path = options.folder / f"{name}.onnx"
    with np.load(path.with_suffix(".npz")) as arrays:
        return path, {key: arrays[key].shape for key in arrays}


def compare(candidate: Module, default: Module, seconds: float) -> Measurement:
    """Times two whole models in turn, in a new process."""
    candidate, default = (
        replace(x, files={name: bytes(data) for name, data in x.files.items()})
        for x in (candidate, default)
    )
    ids = {x.name: 1 for x in default.inputs if x.dtype.kind == "i" and x.dtype.itemsize > 1}
    with closing(LocalRunner(timeout=300)) as runner:
        return runner.run(Job(candidate, default, ids, seconds, check=False)).result()


def gain(options: argparse.Namespace) -> None:
    """Tune each model within the budget, and time it against the untuned build."""
    print(
        "| model | untuned, ms | tuned, ms | gain | trials | took, s |", "|---" * 6 + "|", sep="\n"
    )
    curves = {name: _tune_and_time(options, name) for name in options.models}
    gains = [1 / curve[-1][1] for curve in curves.values()]
    print(f"\nGeometric mean {geometric_mean(gains):.3f}x, least {min(gains):.3f}x")
    _plot(curves, options.plot)


def _tune_and_time(options: argparse.Namespace, name: str) -> list[tuple[float, float]]:
    """Seconds of tuning, and the latency over the untuned one had tuning been stopped then."""
    path, shapes = model_of(options, name)
    settings = {"shapes": shapes, "threads": options.threads}
    untuned = mlfc.build(path, **settings).module
    with tempfile.TemporaryDirectory() as folder:
        records, start = Path(folder, "all.jsonl"), time.time()
        result = tune(path, records=records, seconds=options.seconds, **settings)
        took, curve = time.time() - start, [(0.0, 1.0)]
        for point in range(1, options.points + 1):
            moment, part = took * point / options.points, JSONDatabase(f"{folder}/{point}.jsonl")
            for record in JSONDatabase(records).records():
                if point == options.points or record.time <= start + moment:
                    part.commit(record)
            tuned = mlfc.build(path, records=part.path, **settings).module
            after, before = compare(tuned, untuned, options.timing)
            curve.append((moment, after / before))
    cells = f"{before * 1e3:.2f} | {after * 1e3:.2f} | {before / after:.3f}x"
    print(f"| {name} | {cells} | {result.trials} | {took:.0f} |", flush=True)
    return curve


def _plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), marker="o", label=name)
    axes.set(xlabel="tuning time, s", ylabel="latency / untuned latency")
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


class Unranked:
    """The usual space without its estimates. It starts at the least of every choice."""

    def __init__(self, task: SketchInput) -> None:
        self._sketch = sketch_for(task)

    def candidates(self) -> list[Candidate]:
        found = (Candidate(1, x.choices) for x in self._sketch.candidates())
        return sorted(found, key=lambda x: tuple(x.choices.values()))

    def schedule(self, choices: Choices) -> Schedule:
        return self._sketch.schedule(choices)


def poor_schedule(task: SketchInput) -> Schedule:
    sketch = Unranked(task)
    return sketch.schedule(sketch.candidates()[0].choices)


def poor(options: argparse.Namespace) -> None:
    """Tune from 1x1 register tiles with the ranking off, and compare with the normal build."""
    start, (path, shapes) = time.monotonic(), model_of(options, options.model)
    build = Options(parse_target("llvm"), "default", options.threads)
    # No block fits such a cache, so no chain forms. Its links' tiles would always be ranked.
    machine = replace(build.target.machine, l2_bytes=1)
    unchained = replace(build, target=replace(build.target, machine=machine))
    graph = to_kernels(path, Binding(shapes), unchained)
    settings = {"threads": build.threads, "flush_bytes": FLUSH_BYTES, "baseline": poor_schedule}
    strategy = GuidedSearch()
    contexts = [
        TuneContext(x, build.target, strategy, Unranked, **settings)
        for x in extract_workloads(graph)
    ]
    with closing(LocalBuilder()) as builder, closing(LocalRunner()) as runner:
        scheduler = GradientBased(builder, runner, Database())
        tasks = scheduler.tune(contexts, seconds=start + 0.85 * options.seconds - time.monotonic())
        verdicts = scheduler.verdicts(tasks, start + options.seconds - time.monotonic())
    print(f"{sum(x.trials for x in tasks)} trials in {time.monotonic() - start:.0f} s")

    normal = mlfc.build(path, shapes=shapes, threads=build.threads).module
    for label, schedules in (("poor default", [x.default for x in contexts]), ("tuned", verdicts)):
        traces = {x.workload.kernel: y.trace for x, y in zip(contexts, schedules, strict=True)}
        module = to_module(graph, lambda x, traces=traces: Schedule.replay(x, traces[x]), build)
        ours, theirs = compare(module, normal, options.timing)
        print(f"{label}: {ours * 1e3:.2f} ms, {ours / theirs:.3f} of the normal untuned build's")


@dataclass(frozen=True)
class Sampled:
    """A space that is cut down to its favourite and a seeded sample of the rest."""

    task: SketchInput
    size: int

    def candidates(self) -> list[Candidate]:
        favourite, *rest = sorted(sketch_for(self.task).candidates(), key=lambda x: x.cycles)
        return [favourite, *random.Random(0).sample(rest, min(len(rest), self.size - 1))]

    def schedule(self, choices: Choices) -> Schedule:
        return sketch_for(self.task).schedule(choices)


@dataclass(frozen=True)
class Lookup:
    """A builder and runner that answer from ratios which were measured before."""

    ratios: dict[str, float]

    def build(self, context: TuneContext, trace: Sequence[object]) -> Future[float]:
        return _done(self.ratios.get(json.dumps(trace), math.inf))

    def run(self, job: Job) -> Future[Measurement]:
        return _done(Measurement(job.candidate, 1.0))


def _done(value: object) -> Future:
    future = Future()
    future.set_result(value)
    return future


def search(options: argparse.Namespace) -> None:
    """Time every candidate of some tasks, and see how near guided and random trials come.

    The searches draw on that first timing. As in tuning, a second one picks among each search's
    best three. The least of many noisy times is too low, so the picks are judged by a third.
    """
    path, shapes = model_of(options, options.model)
    workloads, target = extract_tasks(path, shapes=shapes), parse_target("llvm")
    tasks = {x: SketchInput(x.kernel, target.machine, options.threads) for x in workloads}
    large = [x for x in tasks if len([*sketch_for(tasks[x]).candidates()]) >= 4 * options.trials]
    heaviest = sorted(large, key=lambda x: -x.work)[:3]
    print("| task | candidates | default | guided | random |", "|---" * 5 + "|", sep="\n")
    with closing(LocalBuilder()) as builder, closing(LocalRunner()) as runner:
        for workload in [workloads[x] for x in options.tasks] or heaviest:
            context = TuneContext(
                workload,
                target,
                GuidedSearch(),
                lambda task: Sampled(task, options.sample),
                options.threads,
                flush_bytes=FLUSH_BYTES,
            )
            figures = _search_task(context, builder, runner, options)
            cells = " | ".join(f"{x:.3f}" for x in figures)
            print(f"| {context} | {len(context.candidates)} | {cells} |", flush=True)
    print(
        f"\nEach figure is a time over the best one. Random is the mean of {options.seeds} seeds."
    )


def _search_task(
    context: TuneContext, builder: LocalBuilder, runner: LocalRunner, options: argparse.Namespace
) -> tuple[float, float, float]:
    defaults: dict[TuneContext, Future[Module]] = {}

    def measure(records: Sequence[Record], seconds: float) -> dict[str, float]:
        distinct = list({json.dumps(x.trace): x for x in records}.values())
        batches = (distinct[at : at + BATCH] for at in range(0, len(distinct), BATCH))
        runs = (run_trials(context, x, builder, runner, defaults, seconds=seconds) for x in batches)
        return {json.dumps(x.trace): x.ratio for results in runs for x in results}

    space = [context.record(x, context.sketch.schedule(x)) for _, x in context.candidates]
    first = measure(space, 0.1)

    def finalists(strategy: GuidedSearch | ReplayTrace, seed: int) -> list[Record]:
        lookup, database = Lookup(first), Database()
        searched = replace(context, strategy=strategy, seed=seed)
        RoundRobin(lookup, lookup, database).tune([searched], trials=options.trials)
        return database.top_k(context.key, FINALISTS)

    def fastest(records: Sequence[Record], ratios: dict[str, float]) -> list[Record]:
        return sorted(records, key=lambda x: ratios[json.dumps(x.trace)])

    searches = [finalists(GuidedSearch(), 0)]
    searches += (finalists(ReplayTrace(), x) for x in range(options.seeds))
    # The space as a whole is one more search, which has tried everything.
    searches.append([space[0], *fastest(space, first)[:BATCH]])
    second = measure([x for found in searches for x in found], options.timing)
    picks = [space[0], *(fastest(found, second)[0] for found in searches)]
    rounds = [measure(picks, options.timing) for _ in range(3)]
    times = [median(x[json.dumps(pick.trace)] for x in rounds) for pick in picks]
    default, guided, *others, _ = (x / min(times) for x in times)
    return default, guided, mean(others)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.tuning", description=__doc__)
    commands, adders = parser.add_subparsers(required=True), {}
    for run, timing in ((gain, 5.0), (poor, 5.0), (search, 1.0)):
        command = commands.add_parser(
            run.__name__,
            help=run.__doc__.splitlines()[0],
            description=run.__doc__,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        command.set_defaults(run=run)
        add = adders[run] = command.add_argument
        add("--folder", type=Path, default="build/zoo", help="holds NAME.onnx and NAME.npz")
        add("--threads", type=positive, default=2, help="threads to tune for and to run on")
        add("--timing", type=float, default=timing, help="seconds of each judging comparison")
        if run is not gain:
            add("model", nargs="?", default="resnet18", help="a model in the folder")
        if run is not search:
            add("--seconds", type=float, default=300, help="the budget of one model")
    add = adders[gain]
    add("models", nargs="*", default=FLOAT_MODELS, metavar="NAME", help="models in the folder")
    add("--points", type=positive, default=4, help="moments at which to build and time")
    add("--plot", type=Path, default="build/tuning.svg", help="latency against tuning time")
    add = adders[search]
    add(
        "--tasks",
        type=int,
        nargs="+",
        default=[],
        help="by number; else the three heaviest with a large space",
    )
    add("--sample", type=positive, default=1000, help="the most candidates to time for a task")
    add("--trials", type=positive, default=32, help="trials of each search")
    add("--seeds", type=positive, default=5, help="random searches to average")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    try:
        options.run(options)
    except (mlfc.Error, FileNotFoundError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
