"""Finds the tiles that Winograd's method would spoil, and computes those directly.

The method mixes all the pixels of a tile, so each result carries the rounding error of the largest,
and any NaN or infinity, whether or not its window holds that pixel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.passes.winograd.convolution import TAPS, Convolution
from mlfc.tir.dtype import FLOAT32, INDEX, INT32, Array
from mlfc.tir.expr import Buffer, Expr, Var, cast, const, op
from mlfc.tir.indexing import ceil_div
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Axis, Reduce, Stage, extents, positions
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import substitute

_MAX_RATIO = 2.0**5
"""Of the magnitudes of two pixels in a tile. A trained ResNet's stay under 20."""
_MAX_TAP_RATIO = 2.0**10
_MAX_WEIGHT, _MIN_IMPORTANCE, _MAX_MAGNITUDE = 2.0**20, 2.0**-24, 2.0**50
"""Within these, neither the transforms nor the products can overflow."""
_DEAD_FILTER = 2.0**-12
"""Training leaves some filters this far below the others, and their errors are as small."""
_ACCUMULATORS = 8


class Outliers(NamedTuple):
    """The stages to run, and what they give for each element of the convolution."""

    stages: Sequence[Stage]
    found: Expr
    value: Expr
    """The direct result, which may be read only where `found` holds."""


def importances_of(taps: Array) -> Array | None:
    """How much each channel weighs, or None if the weights do not suit the method.

    None may spoil the results that meet it only in the padding, and some channel must matter to
    every filter, or no tile could be judged fit.
    """
    magnitudes = np.abs(taps)
    peaks = magnitudes.max(axis=(2, 3))
    least = peaks.min(where=peaks > 0, initial=_MAX_WEIGHT)
    if not peaks.max() <= min(least * _MAX_TAP_RATIO, _MAX_WEIGHT):
        return None
    importances = _importances(magnitudes.max(axis=(0, 1)))
    return importances if importances[-1].max() > 1 / 2 else None


def find_outliers(
    conv: Convolution,
    size: int,
    taps: Array,
    importances: Array,
    lanes: int,
    constants: dict[Buffer, Array],
) -> Outliers:
    """For tiles of the side `size`. The tables that the stages need are added to `constants`."""
    magnitudes = _magnitudes(conv, size, _table(importances, constants))
    weights = _table(_in_panels(taps, lanes * max(2, _ACCUMULATORS // size)), constants)
    batch, (rows, columns) = extents(conv.batch), extents(conv.tiles(size))
    filters = weights.shape[0] * weights.shape[-1]
    flags = Buffer("outliers", (*batch, rows, columns), INT32)
    direct = Buffer("direct", (*batch, rows * size, columns * size, filters), FLOAT32)

    code, counts = Writer(), conv.tile_counts(size)
    with (
        code.when(conv.taken),
        code.loops(counts[:-1], LoopKind.PARALLEL) as (*image, row),
        code.loop(counts[-1]) as column,
    ):
        corner = (*image, row * size, column * size)
        uneven = _is_uneven(code, magnitudes.output, corner, size)
        code.store(flags[(*image, row, column)], cast(uneven, INT32))
        with code.when(uneven):
            _convolve(code, conv, weights, direct, corner, size)
    procedure = Procedure((flags, direct), (), (), code.finish())

    (height, _), (width, _) = conv.window
    found = cast(flags[(*conv.batch, height // size, width // size)], INDEX) > 0
    return Outliers(
        [magnitudes, procedure], found, direct[(*conv.batch, height, width, conv.filter)]
    )


def _table(values: Array, constants: dict[Buffer, Array]) -> Buffer:
    buffer = Buffer("constant", values.shape, FLOAT32)
    constants[buffer] = values
    return buffer


def _importances(peaks: Array) -> Array:
    """From peaks by channel and filter: the most that each weighs, and the least if far less.

    A large channel may have small weights. One that is large for only some filters must not make
    an outlier look ordinary to the others.
    """
    heights = peaks.max(axis=0)
    alive = heights >= np.quantile(heights, 0.75) * _DEAD_FILTER
    shares = peaks[:, alive] / np.maximum(heights[alive], np.finfo(np.float32).tiny)
    most = np.maximum(shares.max(axis=1), _MIN_IMPORTANCE)
    least = np.clip(shares.min(axis=1) * _MAX_RATIO, _MIN_IMPORTANCE, most)
    return np.array([most] if (least * 2 >= most).all() else [most, least], np.float32)


def _in_panels(taps: Array, width: int) -> Array:
    panels = ceil_div(taps.shape[-1], width)
    if padding := panels * width - taps.shape[-1]:
        taps = np.pad(taps, [(0, 0)] * 3 + [(0, padding)])
    return np.moveaxis(taps.reshape(*taps.shape[:3], panels, width), 3, 0)


def _bits(magnitude: Expr) -> Expr:
    """They are in the order of the floats, with NaN last, and differ as their logarithms do."""
    return op("bitcast", magnitude, dtype=INT32)


def _magnitudes(conv: Convolution, size: int, importances: Buffer) -> Stage:
    """By pixel and row of `importances`, the bits of the greatest channel. Padding is negative."""
    places = [Axis(x.name, x.extent * size + TAPS - 1) for x in conv.tiles(size)]
    measure = Axis("measure", importances.shape[0])
    axes = (*conv.batch, *places, measure)
    inside, data = conv.pixel(*positions(places))
    term = _bits(op("abs", data * importances[measure, conv.channel]))
    output = Buffer("magnitudes", extents(axes), INT32)
    *batch, rows, columns = conv.tile_counts(size)
    domain = conv.domain(axes[:-1], [*batch, *(n * size + TAPS - 1 for n in (rows, columns))])
    stage = Reduce((output,), axes, (term,), (conv.channel,), "max", inside, domain=domain)
    return stage.simplified()


def _is_uneven(code: Writer, magnitudes: Buffer, corner: Sequence[Expr], size: int) -> Expr:
    *image, top, left = corner
    one, ratio, limit = (_bits(const(x, FLOAT32)) for x in (1, _MAX_RATIO, _MAX_MAGNITUDE))
    least, greatest = code.variable(limit, "least"), code.variable(const(0, INT32), "greatest")
    with code.loops([size + TAPS - 1] * 2) as (i, j):
        high, low = (
            magnitudes[(*image, top + i, left + j, n)] for n in (0, magnitudes.shape[-1] - 1)
        )
        code.store(least, op("min", least, op("select", low < 0, limit, low)))
        code.store(greatest, op("max", greatest, high))
    return code.let((greatest - least > ratio - one) | (greatest > limit), "uneven")


def _convolve(
    code: Writer, conv: Convolution, weights: Buffer, out: Buffer, corner: Sequence[Expr], size: int
) -> None:
    """One tile, with a row of it for one panel of filters in registers."""
    *image, top, left = corner
    panels, _, _, channels, width = weights.shape

    def padded(index: Sequence[Expr]) -> Expr:
        at: dict[Var, Expr] = dict(
            zip((*conv.batch, conv.channel), (*image, index[2]), strict=True)
        )
        return substitute(op("guard", *conv.pixel(top + index[0], left + index[1]), 0), at)

    tile = code.array((size + TAPS - 1, size + TAPS - 1, channels), FLOAT32, "tile")
    code.fill(tile, tile.shape, padded)
    with code.loops((panels, size)) as (panel, row):
        sums = code.array((size, width), FLOAT32, "sums")
        with code.loops([width], LoopKind.VECTORIZED) as (lane,):
            for column in range(size):
                code.store(sums[column, lane], 0)
        with code.loops(weights.shape[1:], LoopKind.VECTORIZED) as (i, j, channel, lane):
            for column in range(size):
                factors = tile[row + i, j + column, channel], weights[panel, i, j, channel, lane]
                code.store(sums[column, lane], op("fma", *factors, sums[column, lane]))
        with code.loops([width], LoopKind.VECTORIZED) as (lane,):
            for column in range(size):
                place = (*image, top + row, left + column, panel * width + lane)
                code.store(out[place], sums[column, lane])
