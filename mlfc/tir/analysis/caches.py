"""What every estimate assumes of a core's caches."""

import math

from mlfc.tir.analysis.skipping import varying_axes
from mlfc.tir.stage import Stage

FAR_BYTES_PER_CYCLE = 10
"""Between the core's own caches and whatever lies beyond them."""
_LINE_BYTES, _WAY_BYTES = 64, 4096
_MIN_ROWS = 16
"""Fewer fit in the ways of one set."""
_SPREAD = 1.14
"""Rows that are longer by this much begin evenly over the sets of a larger cache too."""


def missed(footprint: float, room: float) -> float:
    """The share of a footprint that has left the cache when it is used again."""
    return min(1.0, max(0.0, 2 * (footprint / room - 0.75)))


def spread_shape(stage: Stage, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which to store so much of a stage's result, with longer rows if that helps.

    A capacity is often a power of two. A run that uses only the start of each such row would find
    them all in the same few sets of a cache.
    """
    varying, size = varying_axes(stage), stage.output.dtype.bytes
    axes = [
        n for n, x in enumerate(stage.axes) if x in varying and math.prod(shape[:n]) >= _MIN_ROWS
    ]
    if not (axes and all(shape)) or math.prod(shape[axes[0] :]) * size % _WAY_BYTES:
        return shape
    *outer, last = axes
    unit = _LINE_BYTES // math.gcd(math.prod(shape[last + 1 :]) * size, _LINE_BYTES)
    spread = [n | (at in outer) for at, n in enumerate(shape)]
    spread[last] = (math.ceil(shape[last] * _SPREAD / unit) | 1) * unit
    return tuple(spread)
