"""Measures the engines in turn on one model, and sums up how mlfc stands against its peers."""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from apps.benchmarks.engines import (
    Case,
    JobError,
    Round,
    compile_archive,
    in_new_process,
    ms_at_peak,
    time_round,
)


@dataclass(frozen=True)
class Measurement:
    """One engine's figures. Noise only ever adds time, so each time is the best of the rounds."""

    latency_ms: float
    medians_ms: tuple[float, ...]
    compile_s: float | None
    """None for a peer, which compiles as it loads."""
    load_s: float
    first_s: float
    memory_mb: float
    error: float


@dataclass(frozen=True)
class Comparison:
    """The engines on one model at one thread count."""

    model: str
    threads: int
    engines: dict[str, Measurement]
    failures: dict[str, str]
    ms_at_peak: float | None = None

    @property
    def speed(self) -> float | None:
        """The faster peer's latency over mlfc's: above 1, mlfc is ahead."""
        latencies = {name: engine.latency_ms for name, engine in self.engines.items()}
        ours = latencies.pop("mlfc", None)
        return min(latencies.values()) / ours if ours and latencies else None


def compare(
    case: Case, threads: int, engines: Sequence[str], *, rounds: int, seconds: float
) -> Comparison:
    """Interleaves the engines, so that a slow spell of the machine falls on all of them."""
    measured: dict[str, list[Round]] = {engine: [] for engine in engines}
    compile_s: dict[str, float] = {}
    failures: dict[str, str] = {}
    least_ms = None
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "model.tar"
        for engine in list(engines) * rounds:
            if engine in failures:
                continue
            try:
                if engine == "mlfc" and engine not in compile_s:
                    compile_s[engine] = in_new_process(compile_archive, case, threads, archive)
                    least_ms = in_new_process(ms_at_peak, case, threads)
                file = archive if engine == "mlfc" else case.path
                result = in_new_process(time_round, engine, file, case, threads, seconds)
                measured[engine].append(result)
            except JobError as error:
                failures[engine] = str(error)
    measurements = {
        engine: Measurement(
            latency_ms=min(result.median_ms for result in results),
            medians_ms=tuple(result.median_ms for result in results),
            compile_s=compile_s.get(engine),
            load_s=min(result.load_s for result in results),
            first_s=min(result.first_s for result in results),
            memory_mb=max(result.memory_mb for result in results),
            error=max(result.error for result in results),
        )
        for engine, results in measured.items()
        if engine not in failures
    }
    return Comparison(case.path.stem, threads, measurements, failures, least_ms)


def mean_speeds(comparisons: Sequence[Comparison]) -> dict[int, float]:
    """The geometric mean of the speeds by thread count. A gap would flatter it, so voids it."""
    speeds: dict[int, list[float | None]] = {}
    for comparison in comparisons:
        speeds.setdefault(comparison.threads, []).append(comparison.speed)
    return {
        threads: statistics.geometric_mean(filter(None, values))
        for threads, values in speeds.items()
        if None not in values
    }
