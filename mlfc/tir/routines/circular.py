"""The circular functions, of any angle however large, and their inverses."""

import functools
import math

from mlfc.tir.dtype import INT32, UINT32, UINT64
from mlfc.tir.expr import Expr, cast, const, op
from mlfc.tir.instructions.approximations import polynomial
from mlfc.tir.procedure import Writer
from mlfc.tir.routines import floats
from mlfc.tir.routines.floats import first_of, negated_if, terms
from mlfc.tir.routines.registry import computes

_WORD = (1 << 32) - 1
_LEADING_ZEROS = 64
"""Bits before the binary point of the table, for the angles whose significand has a fraction."""


@functools.cache
def _turns_in_a_radian(count: int) -> list[int]:
    """The words of 1 / (2 * pi), the first of them `_LEADING_ZEROS`. Machin's formula gives pi."""
    places = 32 * count + 32

    def arccot(n: int) -> int:
        odd = range(1, places, 2)
        return sum(((1 << places) // (k * n**k)) * (1 if k % 4 == 1 else -1) for k in odd)

    turn = 32 * arccot(5) - 8 * arccot(239)
    digits = (1 << places + 32 * count - _LEADING_ZEROS) // turn
    return [digits >> 32 * n & _WORD for n in reversed(range(count))]


def _fraction_of_a_turn(x: Expr) -> list[Expr]:
    """That of `abs(x)`, as words, the highest first. This is Payne and Hanek's method.

    It multiplies by only those digits of the table that give neither whole turns nor too little.
    """
    significand, power = floats.unpacked(x)
    limbs, count = x.dtype.bits // 32, 3 * x.dtype.bits // 32
    start = power + (_LEADING_ZEROS - floats.fraction_bits(x))
    firsts = range((floats.bias(x) + _LEADING_ZEROS - floats.fraction_bits(x)) // 32 + 1)
    table, first = _turns_in_a_radian(len(firsts) + count), op("shr", start, 5)
    words = [
        first_of(*((op("eq", first, k), table[k + n]) for k in firsts), otherwise=const(0, UINT32))
        for n in range(count + 1)
    ]
    by = cast(start & 31, UINT32)
    columns = [const(0, UINT64)] * count
    for n in range(count):
        digits = cast(op("shl", words[n], by) | op("shr", words[n + 1], 32 - by), UINT64)
        for limb in range(min(limbs, n + 1)):
            product = digits * (op("shr", cast(significand, UINT64), 32 * limb) & _WORD)
            columns[n - limb] += product & _WORD
            if n > limb:
                columns[n - limb - 1] += op("shr", product, 32)
    for n in reversed(range(1, count)):
        columns[n - 1] += op("shr", columns[n], 32)
    return [cast(column, UINT32) for column in columns]


def _sine_and_cosine(x: Expr) -> tuple[Expr, Expr]:
    top, *lower = _fraction_of_a_turn(x)
    quarters = op("shr", top + (1 << 29), 30)
    top -= op("shl", quarters, 30)
    # The complement of what is negative has no parts that would cancel.
    minus, rest = cast(top, INT32) < 0, const(0, x.dtype)
    for word in reversed([top, *lower]):
        rest = (rest + cast(op("select", minus, ~word, word), x.dtype)) * 2.0**-32
    small = op("abs", x) < math.pi / 4
    r = op("select", small, op("abs", x), negated_if(minus, rest * math.tau))
    r = op("select", floats.is_infinite(x) | floats.is_nan(x), math.nan, r)
    quarters = op("select", small, 0, quarters)
    cosine, ratio = (
        polynomial(r * r, ((-1) ** k / math.factorial(2 * k + odd) for k in terms(x, 6, 10)))
        for odd in (0, 1)
    )

    def turned(quarters: Expr) -> Expr:
        size = op("select", op("eq", quarters & 1, 0), r * ratio, cosine)
        return negated_if(op("ne", quarters & 2, 0), size)

    return negated_if(floats.is_negative(x), turned(quarters)), turned(quarters + 1)


@computes("sin")
def _sin(code: Writer, x: Expr) -> Expr:
    return _sine_and_cosine(x)[0]


@computes("cos")
def _cos(code: Writer, x: Expr) -> Expr:
    return _sine_and_cosine(x)[1]


@computes("tan")
def _tan(code: Writer, x: Expr) -> Expr:
    return op("div", *_sine_and_cosine(x))


@computes("atan")
def _atan(code: Writer, x: Expr) -> Expr:
    size = op("abs", x)
    steep = size > 1
    t = op("select", steep, 1 / size, size)
    far = t > math.tan(math.pi / 8)
    t = op("select", far, (t - 1) / (t + 1), t)
    angle = t * polynomial(t * t, ((-1) ** k / (2 * k + 1) for k in terms(x, 10, 21)))
    angle = op("select", far, angle + math.pi / 4, angle)
    return negated_if(floats.is_negative(x), op("select", steep, math.pi / 2 - angle, angle))


@computes("asin")
def _asin(code: Writer, x: Expr) -> Expr:
    return op("atan", x / op("sqrt", (1 - x) * (1 + x)))


@computes("acos")
def _acos(code: Writer, x: Expr) -> Expr:
    return op("atan", op("sqrt", (1 - x) / (1 + x))) * 2
