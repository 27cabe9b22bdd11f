"""The jobs that touch an engine, each of which runs in a new process."""

import json
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Infer = Callable[[], list[np.ndarray]]

MIN_RUNS = 5


class JobError(Exception):
    """An engine raised an exception, or crashed its process."""


@dataclass(frozen=True)
class Case:
    """A model with its inputs, and the outputs of onnxruntime with optimisations off."""

    path: Path
    inputs: dict[str, np.ndarray]
    dims: dict[str, int]
    """The sizes that the inputs give to named dimensions. Every engine may specialise on them."""
    expected: list[np.ndarray]
    precision: str | None = None
    """With one, OpenVINO too may compute in 16 bits."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}


@dataclass(frozen=True)
class Round:
    """What one process measured."""

    load_s: float
    first_s: float
    median_ms: float
    memory_mb: float
    error: float


def in_new_process(job: Callable[..., T], *arguments: Any) -> T:
    """Keeps one engine's spinning threads and warm caches out of the next one's figures."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        try:
            return executor.submit(_guarded, job, *arguments).result()
        except BrokenProcessPool:
            raise JobError("the process crashed") from None


def _guarded(job: Callable[..., T], *arguments: Any) -> T:
    try:
        return job(*arguments)
    except Exception as error:
        # An engine's own exception class may not survive pickling.
        raise JobError(f"{type(error).__name__}: {error}") from None


def read_case(path: Path, sizes: Mapping[str, int] | None = None) -> Case:
    """With `sizes`, the inputs are cut or repeated along the dimensions that it names."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    with np.load(path.with_suffix(".npz")) as arrays:
        inputs = {tensor.name: arrays[tensor.name] for tensor in session.get_inputs()}
    for tensor in session.get_inputs():
        for axis, dim in enumerate(tensor.shape):
            if sizes and dim in sizes:
                inputs[tensor.name] = inputs[tensor.name].take(range(sizes[dim]), axis, mode="wrap")
    dims = {
        dim: size
        for tensor in session.get_inputs()
        for dim, size in zip(tensor.shape, inputs[tensor.name].shape, strict=False)
        if isinstance(dim, str)
    }
    return Case(path, inputs, dims, session.run(None, inputs))


def compile_archive(case: Case, threads: int, archive: Path) -> float:
    """Seconds from the ONNX file to the archive on disk, for a process of its own."""
    import mlfc

    os.environ["MLFC_CACHE"] = "off"
    start = time.perf_counter()
    options = build_options(case)
    mlfc.build(case.path, threads=threads, precision=case.precision, **options).export(archive)
    return time.perf_counter() - start


def direct_arithmetic(case: Case) -> Counter[bool]:
    """The multiply-adds of matmuls and convolutions as written, by whether they are integers'."""
    from mlfc.frontend import Binding, import_model
    from mlfc.relay_ir.passes.legalize_types import legalize_types
    from mlfc.relay_ir.quantization import fuse_quantization
    from mlfc.tir.analysis.patterns import as_contraction, iteration_count

    graph = fuse_quantization(legalize_types(import_model(case.path, Binding(case.shapes))), "onnx")
    counts: Counter[bool] = Counter()
    for stage in filter(as_contraction, (node.stage for node in graph.nodes)):
        counts[not stage.value.dtype.is_float] += iteration_count(stage)
    return counts


def ms_at_peak(case: Case, threads: int) -> float | None:
    """The time of the direct arithmetic at the measured peak. None if data decides on sizes."""
    from mlfc.profiling.peak import measure_peak

    if build_options(case).get("bounds"):
        return None
    counts = direct_arithmetic(case).items()
    return 1e3 * sum(count / measure_peak(threads, integer=kind) for kind, count in counts)


def build_options(case: Case) -> dict[str, Any]:
    """The inputs' shapes, unless NAME.json gives ranges of sizes and bounds."""
    file = case.path.with_suffix(".json")
    if not file.is_file():
        return {"shapes": case.shapes}
    given = json.loads(file.read_text())
    ranges = {name: range(low, high + 1) for name, (low, high) in given.get("dims", {}).items()}
    return {"dims": case.dims | ranges, "bounds": given.get("bounds")}


def _load_mlfc(file: Path, case: Case, threads: int) -> Infer:
    import mlfc

    model = mlfc.load(file, threads=threads)
    return lambda: list(model.run(case.inputs).values())


def _load_onnxruntime(file: Path, case: Case, threads: int) -> Infer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    for dim, size in case.dims.items():
        options.add_free_dimension_override_by_name(dim, size)
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, case.inputs)


def _load_openvino(file: Path, case: Case, threads: int) -> Infer:
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape({name: list(shape) for name, shape in case.shapes.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if not case.precision:
        # Left alone, it computes in 16 bits on CPUs that can.
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(case.inputs, share_inputs=True).to_tuple())


LOADERS = {"mlfc": _load_mlfc, "onnxruntime": _load_onnxruntime, "openvino": _load_openvino}
"""By the name of the engine's package."""


def time_round(engine: str, file: Path, case: Case, threads: int, seconds: float) -> Round:
    import_module(engine)
    start = time.perf_counter()
    infer = LOADERS[engine](file, case, threads)
    load_s = time.perf_counter() - start
    infer()
    first_s = time.perf_counter() - start
    median, memory = median_ms(infer, seconds), peak_resident_bytes()
    return Round(load_s, first_s, median, memory / 1e6, relative_error(infer(), case.expected))


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure would start from the parent's.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def median_ms(infer: Callable[[], object], seconds: float) -> float:
    """Warms up for a quarter of `seconds`, then times calls for all of them."""
    _durations(infer, seconds / 4, min_runs=2)
    return 1e3 * statistics.median(_durations(infer, seconds, MIN_RUNS))


def _durations(infer: Callable[[], object], seconds: float, min_runs: int) -> list[float]:
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < min_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        infer()
        durations.append(time.perf_counter() - start)
    return durations


def relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The norm of the difference over the norm of the expected value, for the worst output."""
    errors = []
    for got, want in zip(actual, expected, strict=True):
        if got.shape != want.shape:
            raise ValueError(f"an output has the shape {got.shape}, not {want.shape}")
        want = want.astype(np.float64)
        errors.append(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1.0))
    worst = float(np.max(errors))
    if not np.isfinite(worst):
        raise ValueError("an output is not finite")
    return worst
