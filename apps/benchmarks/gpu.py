"""Prints mlfc's latency and error on a GPU beside PyTorch's.

Weights are seeded, so it needs no network. On CUDA, inputs and outputs stay on the device, and each
run is waited for. Each case is prepared in a process of its own, and all those are idle while one
is timed. On other targets mlfc's time includes the copies, and PyTorch only checks results.
"""

import argparse
import copy
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

import mlfc
from apps.benchmarks import zoo
from apps.benchmarks.engines import median_ms
from mlfc.runtime.gpu import cuda

Run = Callable[[], object]

TOLERANCE = 1e-3
"""Of the error's norm, relative to the result's. In 16 bits, twice PyTorch's own is allowed."""
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "resnet18": lambda: zoo.untrained(hf.ResNetConfig(**zoo.RESNET18)),
    "resnet50": lambda: zoo.untrained(hf.ResNetConfig()),
    "mobilenetv2": lambda: zoo.untrained(hf.MobileNetV2Config(tf_padding=False)),
    "vit": lambda: varied(zoo.untrained(hf.ViTConfig())),
    "minilm": lambda: varied(hf.BertModel(hf.BertConfig(**MINILM), add_pooling_layer=False)),
}
PEERS = "eager", "graphs", "compile"


class Case(NamedTuple):
    model: str
    dtype: str
    batch: int


def varied(model: torch.nn.Module) -> torch.nn.Module:
    """Biases start as zeros and gains as ones, which a compiler could leave out."""
    with torch.no_grad():
        for vector in (x for x in model.parameters() if x.dim() == 1):
            vector += 0.05 * torch.randn_like(vector)
    return model


_runs: dict[str, Run] = {}
"""In a case's process: what each engine does for one input, until the result is complete."""


def export(case: Case, path: Path) -> tuple[torch.nn.Module, torch.Tensor]:
    """Writes the case as an ONNX file, and gives its network and an input."""
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)
    network = MODELS[case.model]().to(dtype)
    if case.model == "minilm":
        x = torch.randint(1000, 20000, (case.batch, 128))
    else:
        x = torch.randn(case.batch, 3, 224, 224).to(dtype)
    zoo.export(network, path, x)
    return network, x


def prepare(case: Case, target: str, peers: list[str]) -> tuple[float, float]:
    """Makes every engine ready. Gives mlfc's error and PyTorch's, against PyTorch in float32."""
    torch.set_num_threads(2)
    # TF32 is on by default for cuDNN, and keeps only 10 bits of each float32 fraction.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    dtype, device = getattr(torch, case.dtype), "cuda" if target.startswith("cuda") else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        network, x = export(case, path := Path(folder, "model.onnx"))
        model = mlfc.load(mlfc.build(path, target=target))

    torch.set_grad_enabled(False)
    network, x = zoo.FirstOutput(network).eval().to(device), x.to(device)
    expected = copy.deepcopy(network).float()(x.float() if x.is_floating_point() else x)
    if device == "cuda":
        actual = torch.full(expected.shape, torch.nan, dtype=dtype, device=device)
        _runs["mlfc"] = lambda: model.run({"input": x}, outputs={"output": actual})
        _runs["mlfc"]()
        _runs.update(pytorch(network, x, peers))
    else:
        _runs["mlfc"] = lambda: model.run({"input": x.numpy()})
        actual = torch.from_numpy(_runs["mlfc"]()["output"])
    own, theirs = (float((y - expected).norm() / expected.norm()) for y in (actual, network(x)))
    return own, theirs


def pytorch(model: torch.nn.Module, x: torch.Tensor, peers: list[str]) -> Iterator[tuple[str, Run]]:
    """With cuDNN: eagerly, replaying a CUDA graph, and replaying one of `torch.compile`."""
    if x.dim() == 4 and x.dtype != torch.float32:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    for peer in peers:
        if peer == "eager":
            yield peer, lambda: (model(x), torch.cuda.synchronize())
        elif peer == "graphs":
            yield peer, captured(model, x)
        else:
            compiled = torch.compile(model, options={"freezing": True, "compile_threads": 2})
            compiled(x)
            yield peer, captured(compiled, x)


def captured(model: Callable[[torch.Tensor], object], x: torch.Tensor) -> Run:
    """Captures at its first call, when the device is quiet enough for cuDNN to time its choices."""
    graphs = []

    def replay() -> None:
        if not graphs:
            # PyTorch asks for a warm-up on a side stream, and a capture must see nothing freed.
            with torch.cuda.stream(side := torch.cuda.Stream()):
                for _ in range(3):
                    model(x)
            gc.collect()
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[0], stream=side):
                model(x)
        graphs[0].replay()
        torch.cuda.synchronize()

    return replay


def measure(seconds: float) -> dict[str, float]:
    """Each engine's median, in ms."""
    torch.backends.cudnn.benchmark = True
    return {engine: median_ms(run, seconds) for engine, run in _runs.items()}


def profile(engine: str, runs: int = 10) -> list[str]:
    """A line for each kernel: its microseconds in one run, its launches, and its name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(runs):
            _runs[engine]()
    times, launches = Counter(), Counter()
    for event in trace.events():
        if event.device_type == torch.profiler.DeviceType.CUDA:
            times[event.name] += event.device_time / runs
            launches[event.name] += 1
    return [f"{us:9.1f} {launches[x] // runs:4} {x[:100]}" for x, us in times.most_common()]


def main() -> int:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["resnet50", "minilm"], help=", ".join(MODELS))
    add("--target", help="default: that of the first CUDA device")
    add("--dtypes", nargs="+", default=["float16", "float32"])
    add("--batches", type=int, nargs="+", default=[1, 32])
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--seconds", type=float, default=0.5, help="time for which each engine is measured")
    add("--profile", type=argparse.FileType("w", 1), help="a file for the time of each kernel")
    add("--export", type=Path, help="only write the models, to this folder")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    cases = [Case(*x) for x in itertools.product(options.models, options.dtypes, options.batches)]
    if options.export:
        options.export.mkdir(parents=True, exist_ok=True)
        for case in cases:
            export(case, options.export / f"{'_'.join(map(str, case))}.onnx")
        return 0
    target = options.target or cuda.devices()[0].target
    if target.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; install a build of it that suits the driver")

    columns = "mlfc", *options.peers
    print(f"| model | type | batch | error | PyTorch's | {', ms | '.join(columns)}, ms |")
    print(f"|---|---|{'--:|' * (3 + len(columns))}", flush=True)
    correct, at_once = True, max(1, (os.cpu_count() or 1) // 2)
    for start in range(0, len(cases), at_once):
        correct &= run_together(cases[start : start + at_once], target, options)
    return 0 if correct else 1


def run_together(cases: list[Case], target: str, options: argparse.Namespace) -> bool:
    """Prints a row for each case, and tells whether all were right."""
    correct, spawn = True, multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in cases]
        pairs = list(zip(cases, workers, strict=True))
        prepared = [worker.submit(prepare, x, target, options.peers) for x, worker in pairs]
        failures = [job.exception() for job in prepared]
        for (case, worker), job, failure in zip(pairs, prepared, failures, strict=True):
            label = " | ".join(map(str, case))
            if failure:
                print(f"| {label} | failed: {failure!r} |", flush=True)
                correct = False
                continue
            (own, theirs), times = job.result(), worker.submit(measure, options.seconds).result()
            cells = [f"{times[x]:.3f}" if x in times else "-" for x in ("mlfc", *options.peers)]
            print(f"| {label} | {own:.1e} | {theirs:.1e} | {' | '.join(cells)} |", flush=True)
            correct &= own < max(TOLERANCE, 2 * theirs)
            for engine in times.keys() - {"eager"} if options.profile else ():
                lines = worker.submit(profile, engine).result()
                print(f"# {label} | {engine}", *lines, sep="\n", file=options.profile)
    return correct


if __name__ == "__main__":
    try:
        sys.exit(main())
    except mlfc.Error as error:
        sys.exit(str(error))
