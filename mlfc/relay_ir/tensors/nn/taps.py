"""Interpolation: the elements that a real coordinate draws on, and the weight of each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlfc.relay_ir.tensors.operations import cast, maximum, minimum, reduce_axes, reshape, where
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, constant, full, primitive, reduce
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, FLOAT64, INDEX, INT32
from mlfc.tir.expr import Expr, const, op

_MAX_UNROLLED = 4


@dataclass(frozen=True)
class Taps:
    """The places along an axis that each of some coordinates draws on, and their weights.

    Both tensors have the shape of the coordinates, and then an axis of taps.
    """

    places: Tensor
    """Whole numbers in a float type, and integers once `within` has put them inside an axis."""
    weights: Tensor

    @property
    def count(self) -> int:
        return self.places.shape[-1]

    def zero_outside(self, extent: int) -> Taps:
        inside = (self.places >= 0) & (self.places < extent)
        return Taps(self.places, where(inside, self.weights, 0))

    def normalized(self) -> Taps:
        total = reduce_axes("add", self.weights, [self.weights.rank - 1])
        return Taps(self.places, self.weights / where(primitive("eq", total, 0), 1, total))

    def within(self, extent: int) -> Taps:
        # The cast comes first, because it is what removes NaN.
        return Taps(minimum(maximum(cast(self.places, INT32), 0), extent - 1), self.weights)

    def term(self, at: Sequence[Expr], read: Callable[[Expr], Expr]) -> Expr:
        """One tap's share. A tap with no weight has none, even if what it reads is infinite."""
        weight = self.weights[at]
        value = read(expr.cast(self.places[at], INDEX))
        return op("select", op("eq", weight, 0), 0, value * weight)


def in_floats(x: Tensor) -> Tensor:
    """`x`, or for integers the same values in float32, or float64 from 32 bits on."""
    return x if x.dtype.is_float else cast(x, FLOAT32 if x.dtype.bits < 32 else FLOAT64)


def _around(x: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """The `2 * radius` whole numbers nearest to each coordinate, and their distances from it."""
    x = reshape(x, (*x.shape, 1))
    places = primitive("floor", x) + constant(np.arange(1 - radius, 1 + radius), x.dtype)
    return places, primitive("abs", places - x)


def nearest_taps(x: Tensor) -> Taps:
    """One tap of weight 1, at the nearest whole number. A tie goes to the even one."""
    places = primitive("round", reshape(x, (*x.shape, 1)))
    return Taps(places, full(places.shape, 1, x.dtype))


def linear_taps(x: Tensor, stretch: float = 1.0) -> Taps:
    """A triangular filter that falls to zero at a distance of `stretch`."""
    places, distance = _around(x, math.ceil(stretch))
    return Taps(places, maximum(1 - distance / stretch, 0))


def cubic_taps(x: Tensor, stretch: float = 1.0, a: float = -0.75) -> Taps:
    """Keys's cubic convolution, whose slope at a distance of one is `a`."""
    places, distance = _around(x, math.ceil(2 * stretch))
    t = minimum(distance / stretch, 2)
    near, far = (t * (a + 2) - (a + 3)) * t * t + 1, (t - 1) * (t - 2) * (t - 2) * a
    return Taps(places, where(t < 1, near, far))


def joined(axes: Sequence[Taps], extents: Sequence[int]) -> Taps:
    """Every combination of one tap on each axis, as a row-major offset into `extents`."""
    first, *rest = (taps.within(extent) for taps, extent in zip(axes, extents, strict=True))
    places, weights, points = first.places, first.weights, first.places.shape[:-1]
    for taps, extent in zip(rest, extents[1:], strict=True):
        count = places.shape[-1]
        old, new, both = (*points, count, 1), (*points, 1, taps.count), count * taps.count
        places = reshape(reshape(places, old) * extent + reshape(taps.places, new), (*points, both))
        weights = reshape(reshape(weights, old) * reshape(taps.weights, new), (*points, both))
    return Taps(places, weights)


def short_sum(shape: Sequence[int], count: int, term: Callable[[Index, Expr], Expr]) -> Tensor:
    """A sum that is written out when it has few terms, so that it fuses as any map does."""
    if count > _MAX_UNROLLED:
        return reduce("add", shape, [count], lambda i, r: term(i, r[0]))
    points = [const(n) for n in range(count)]
    return compute(shape, lambda i: functools.reduce(operator.add, (term(i, r) for r in points)))
