"""Searches for an input at which fixed-point multipliers round otherwise than the real ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.quantization.scaled_sums import ScaledSum
from mlfc.tir.dtype import Array

_TOLERANCE = 2.0**-50
"""What doubles lose of a fraction such as 1/6, relative to the magnitudes that are summed."""
_MAX_SEARCHED = 1 << 27
_BATCH = 1 << 16


class Multipliers(NamedTuple):
    """`(sum(steps * factor) + bias) / 2**shift`, with halves going to the even neighbour."""

    factors: Sequence[Array]
    bias: Array
    shift: int
    noise: int = 0
    """The low bits of the sum that are rounded away first."""


def misrounds(
    value: ScaledSum, form: Multipliers, least: Array, greatest: Array, *, only_halves: bool
) -> bool:
    """Whether `form` may round `value` wrongly, for a result from `least` to `greatest`.

    A search too long says yes.
    """
    reals, integers = [*(x.scale for x in value.terms), value.offset], [*form.factors, form.bias]
    exact = all(np.all(x * 2**form.shift == y) for x, y in zip(reals, integers, strict=True))
    if exact and not form.noise:
        return False
    table, factors = (
        np.stack(np.broadcast_arrays(least, greatest, *reals, *integers)[part], -1)
        for part in (np.s_[: -len(integers)], np.s_[-len(integers) :])
    )
    rows, first = np.unique(table.reshape(-1, len(reals) + 2), axis=0, return_index=True)
    factors = factors.reshape(-1, len(integers))[first]

    # Every value of the other terms is tried, with those of the widest that lie next to a half.
    sizes = [x.high - x.low + 1 for x in value.terms]
    widest, span = int(np.argmax(sizes)), int(np.max(greatest - least))
    whole = sizes[widest] <= 2 * span
    tried, sizes[widest] = sizes[widest] if whole else 2 * span, 1
    count = len(rows) * math.prod(sizes)
    if count * tried > _MAX_SEARCHED:
        return True
    term, places, batch = value.terms[widest], np.arange(tried), max(1, _BATCH // tried)
    for start in range(0, count, batch):
        cases = np.arange(start, min(start + batch, count))
        row, *steps = np.unravel_index(cases[:, None], (len(rows), *sizes))
        low, high, *scales = np.moveaxis(rows[row], -1, 0)
        ts = [*(t + x.low for t, x in zip(steps, value.terms, strict=True)), np.ones_like(row)]
        ts[widest] = np.zeros_like(row)
        rest = _dot(ts, scales)
        if whole:
            ts[widest] = places + term.low
        else:
            below = np.floor(np.nan_to_num((low + places // 2 + 0.5 - rest) / scales[widest]))
            ts[widest] = np.clip(below + places % 2, term.low, term.high).astype(np.int64)
        real = rest + ts[widest] * scales[widest]
        floor = np.floor(real)
        above = real - floor - 0.5
        if only_halves and np.abs(above).min() > 2.0**-20:
            continue
        half = np.abs(above) <= _TOLERANCE * _dot([*map(np.abs, ts)], [*map(np.abs, scales)])
        wanted = np.where(half, floor + floor % 2, floor + (above > 0))
        total = _dot(ts, [*np.moveaxis(factors[row], -1, 0)])
        total = total + (1 << form.noise >> 1) >> form.noise << form.noise
        actual, remainder = np.divmod(total, 1 << form.shift)
        actual += 2 * remainder + actual % 2 > 1 << form.shift
        counts = (low <= floor) & (floor < high) & (half | (not only_halves))
        if np.any(counts & (actual != wanted)):
            return True
    return False


def _dot(steps: Sequence[Array], factors: Sequence[Array]) -> Array:
    return np.asarray(sum(t * x for t, x in zip(steps, factors, strict=True)))
