"""Writes comparisons as Markdown tables or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata

import llvmlite.binding as llvm

from apps.benchmarks.compare import Comparison, mean_speeds

_TITLES = [
    *("model", "threads", "engine", "latency ms", "of peak", "compile s", "first result s"),
    *("memory MB", "error", "speed"),
]


def as_json(comparisons: Sequence[Comparison], engines: Sequence[str]) -> str:
    report = {
        "cpu": llvm.get_host_cpu_name(),
        "versions": {engine: metadata.version(engine) for engine in engines},
        "results": [asdict(each) | {"speed": each.speed} for each in comparisons],
        "mean_speed": mean_speeds(comparisons),
    }
    return json.dumps(report, indent=2) + "\n"


def as_markdown(comparisons: Sequence[Comparison], engines: Sequence[str]) -> str:
    versions = ", ".join(f"{engine} {metadata.version(engine)}" for engine in engines)
    rows = [_TITLES]
    for comparison in comparisons:
        rows += [_row(comparison, engine) for engine in engines]
    lines = [f"{versions} on {llvm.get_host_cpu_name()}", "", *table(rows)]
    if means := mean_speeds(comparisons):
        lines += ["", "Speed against the faster peer, geometric mean:"]
        lines += [f"- threads {threads}: {speed:.2f}x" for threads, speed in means.items()]
    return "\n".join(lines) + "\n"


def _row(comparison: Comparison, engine: str) -> list[str]:
    labels = [comparison.model, str(comparison.threads), engine]
    if engine in comparison.failures:
        return [*labels, "failed", *[""] * (len(_TITLES) - 4)]
    measured = comparison.engines[engine]
    return [
        *labels,
        f"{measured.latency_ms:.{2 if measured.latency_ms >= 1 else 4}f}",
        f"{comparison.ms_at_peak / measured.latency_ms:.0%}" if comparison.ms_at_peak else "",
        "" if measured.compile_s is None else f"{measured.compile_s:.1f}",
        f"{measured.first_s:.3f}",
        f"{measured.memory_mb:.0f}",
        f"{measured.error:.1e}",
        f"{comparison.speed:.2f}x" if engine == "mlfc" and comparison.speed else "",
    ]


def table(rows: list[list[str]]) -> list[str]:
    """Padded, so that it reads as well in a terminal as in a page."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (width - 1) + ":" for width in widths]
    return [
        "| " + " | ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in [rows[0], rule, *rows[1:]]
    ]
