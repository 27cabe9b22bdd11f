"""Takes floats apart by their bits, so that subnormals count even where a device flushes them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mlfc.tir.dtype import INT32, DType
from mlfc.tir.encoding import bitcast
from mlfc.tir.expr import Expr, Operand, cast, const, op


def fraction_bits(x: Expr) -> int:
    """How many the type of `x` stores."""
    return int(np.finfo(x.dtype.numpy).nmant)


def bias(x: Expr) -> int:
    """That of the exponent, which is also the greatest power."""
    return int(np.finfo(x.dtype.numpy).maxexp) - 1


def bits(x: Expr) -> Expr:
    return bitcast(x, DType("int", x.dtype.bits))


def magnitude(x: Expr) -> Expr:
    """The bits of `abs(x)`, which sort as it does."""
    return bits(x) & (1 << x.dtype.bits - 1) - 1


def is_zero(x: Expr) -> Expr:
    """Of either sign. A subnormal is not."""
    return op("eq", magnitude(x), 0)


def is_infinite(x: Expr) -> Expr:
    """Of either sign."""
    return op("eq", magnitude(x), bits(const(math.inf, x.dtype)))


def is_nan(x: Expr) -> Expr:
    """No driver's assumptions about floats can remove this test."""
    return magnitude(x) > bits(const(math.inf, x.dtype))


def is_negative(x: Expr) -> Expr:
    """So is -0.0."""
    return bits(x) < 0


def negated_if(condition: Expr, x: Expr) -> Expr:
    """By the sign bit, so that a zero changes too."""
    sign = op("select", condition, const(-(1 << x.dtype.bits - 1), bits(x).dtype), 0)
    return bitcast(op("xor", bits(x), sign), x.dtype)


def first_of(*cases: tuple[Expr, Operand], otherwise: Expr) -> Expr:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = op("select", condition, value, otherwise)
    return otherwise


def unpacked(x: Expr) -> tuple[Expr, Expr]:
    """A finite `x` that is not zero, as the integer of its significand and the top bit's power."""
    width, size = fraction_bits(x), magnitude(x)
    subnormal = size < 1 << width
    size = op("select", subnormal, bits(cast(size, x.dtype)), size)
    lowest = op("select", subnormal, const(2 * bias(x) + width - 1, INT32), bias(x))
    return size & (1 << width) - 1 | 1 << width, cast(op("shr", size, width), INT32) - lowest


def scaled(x: Expr, power: Expr) -> Expr:
    """`x * 2**power`, in two steps, since the factor may be no float."""
    half = op("shr", power, 1)
    for part in (half, power - half):
        exponent = cast(part + bias(x), bits(x).dtype)
        x *= bitcast(op("shl", exponent, fraction_bits(x)), x.dtype)
    return x


def terms(x: Expr, single: int, double: int) -> range:
    """Those of a series that `x`'s type needs."""
    return range(single if x.dtype.bits == 32 else double)


@dataclass(frozen=True)
class Extended:
    """A float and what it leaves out, which have twice its precision between them.

    This is Dekker's arithmetic, which needs no fused multiply-add.
    """

    high: Expr
    low: Expr

    @staticmethod
    def of(x: Expr) -> Extended:
        return Extended(x, const(0, x.dtype))

    @staticmethod
    def constant(value: Fraction, dtype: DType) -> Extended:
        high = float(dtype.numpy.type(float(value)))
        return Extended(const(high, dtype), const(float(value - Fraction(high)), dtype))

    def __add__(self, other: Extended) -> Extended:
        total = self.high + other.high
        taken = total - self.high
        lost = (self.high - (total - taken)) + (other.high - taken)
        return _renormalized(total, lost + (self.low + other.low))

    def __mul__(self, other: Extended) -> Extended:
        (a, b), (c, d), product = _halves(self.high), _halves(other.high), self.high * other.high
        lost = a * c - product + a * d + b * c + b * d
        return _renormalized(product, lost + (self.high * other.low + self.low * other.high))


def _renormalized(large: Expr, small: Expr) -> Extended:
    high = large + small
    return Extended(high, small - (high - large))


def _halves(x: Expr) -> tuple[Expr, Expr]:
    upper = bitcast(bits(x) & -(1 << fraction_bits(x) // 2 + 1), x.dtype)
    return upper, x - upper
