"""Quotients and square roots that are correctly rounded, and exact remainders.

An error of one ulp would move a quantised value by a step, or make `floor(6 / 3)` 1. So the
device's `raw_div` and `raw_sqrt` are only guesses, which their remainders correct. Those are small,
and so are exact although their terms wrap. Even in float64, a guess need only be as good as a
float32, which is all that Vulkan promises.
"""

import math

from mlfc.tir.dtype import FLOAT64, INT32, UINT32, DType
from mlfc.tir.encoding import bitcast
from mlfc.tir.expr import Expr, cast, const, op
from mlfc.tir.procedure import Writer
from mlfc.tir.routines import floats
from mlfc.tir.routines.floats import first_of, is_infinite, is_nan, is_zero
from mlfc.tir.routines.registry import computes

_DIGITS = {32: (25, 0), 64: (18, 18, 18)}
"""The bits that each step adds to a quotient. The last step's guess is off by less than one."""


@computes("div")
def _div(code: Writer, a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_float:
        return _long_division(code, a, b)
    (m, above), (n, below) = floats.unpacked(a), floats.unpacked(b)
    width, bias = floats.fraction_bits(a), floats.bias(a)
    rest, power = op("select", m < n, m * 2, m), above - below - cast(m < n, INT32)
    # The quotient has two bits more than a significand, and the last also says whether any follow.
    q: Expr = const(0, m.dtype)
    for places in _DIGITS[a.dtype.bits]:
        digit = _rough_quotient(rest, n, 2.0**places)
        q, rest = op("shl", q, places) + digit, op("shl", rest, places) - digit * n
    step = cast(rest >= n, m.dtype) - cast(rest < 0, m.dtype)
    q = (q + step) | cast(op("ne", rest, step * n), m.dtype)
    # A subnormal result keeps fewer of them. A carry raises the exponent.
    dropped = cast(op("min", op("max", 3 - bias - power, 2), width + 5), m.dtype)
    nudge = (op("shr", q, dropped) & 1) + op("shl", 1, dropped - 1) - 1
    exponent = cast(op("max", power + (bias - 1), 0), m.dtype)
    size = op("shl", exponent, width) + op("shr", q + nudge, dropped)
    undefined = (is_zero(a) & is_zero(b)) | (is_infinite(a) & is_infinite(b))
    result = first_of(
        (is_nan(a) | is_nan(b) | undefined, math.nan),
        (is_zero(a) | is_infinite(b), 0),
        (is_infinite(a) | is_zero(b) | (power > bias), math.inf),
        otherwise=bitcast(size, a.dtype),
    )
    return floats.negated_if(op("ne", floats.is_negative(a), floats.is_negative(b)), result)


def _rough_quotient(a: Expr, b: Expr, scale: float) -> Expr:
    """Of integers. It must fit 32 bits."""
    real = DType("float", a.dtype.bits)
    ratio = cast(a, real) * op("raw_div", 1, cast(b, real))
    return cast(op("raw_cast", op("floor", ratio * scale), dtype=INT32), a.dtype)


def near_quotient(a: Expr, b: Expr) -> Expr:
    """One that is within a few ulp."""
    return a / b if a.dtype == FLOAT64 else op("raw_div", a, b)


def _long_division(code: Writer, a: Expr, b: Expr) -> Expr:
    """Of uint64 values, on a device that has none. Most such values are small."""
    quotient = code.variable(cast(cast(a, UINT32) / cast(b, UINT32), a.dtype))
    with code.when((a | b) >= 1 << 32):
        rest = code.variable(a)
        code.store(quotient, 0)
        with code.loop(64) as turn:
            place = cast(63 - turn, a.dtype)
            with code.when(op("shr", rest, place) >= b):
                code.store(rest, rest - op("shl", b, place))
                code.store(quotient, quotient | op("shl", 1, place))
    return quotient


@computes("sqrt")
def _sqrt(code: Writer, a: Expr) -> Expr:
    return first_of(
        (is_zero(a) | is_nan(a), a),
        (floats.is_negative(a), math.nan),
        (is_infinite(a), a),
        otherwise=_positive_root(a),
    )


def _positive_root(a: Expr) -> Expr:
    (m, power), width = floats.unpacked(a), floats.fraction_bits(a)
    m = op("shl", m, cast(power & 1, m.dtype))
    square = cast(m, a.dtype) * 2.0**width
    root = op("raw_sqrt", square)
    if a.dtype == FLOAT64:
        # Each of Newton's steps adds the bits of a float32.
        slope = op("raw_div", 0.5, root)
        for _ in range(2):
            root += (square - root * root) * slope
    q = op("raw_cast", root, dtype=m.dtype)
    q += _rough_quotient(op("shl", m, width) - q * q + q, q, 0.5)
    # The root is nearest to q if its square is over q * q - q, and at most q * q + q.
    rest = op("shl", m, width) - q * q
    q += cast(rest > q, m.dtype) - cast(rest <= -q, m.dtype)
    exponent = cast(op("shr", power, 1) + (floats.bias(a) - 1), m.dtype)
    return bitcast(op("shl", exponent, width) + q, a.dtype)


@computes("rem")
def _rem(code: Writer, a: Expr, b: Expr) -> Expr:
    (m, above), (n, below) = floats.unpacked(a), floats.unpacked(b)
    width = floats.fraction_bits(a)
    rest, left = code.variable(op("rem", m, n)), code.variable(above - below)
    with code.as_long_as(left > 0):
        step = code.let(op("min", left, a.dtype.bits - width - 2))
        code.store(rest, op("rem", op("shl", rest, cast(step, m.dtype)), n))
        code.store(left, left - step)
    size = floats.scaled(cast(rest, a.dtype), below - width)
    return first_of(
        (is_nan(a) | is_nan(b) | is_infinite(a) | is_zero(b), const(math.nan, a.dtype)),
        (floats.magnitude(a) < floats.magnitude(b), a),
        otherwise=floats.negated_if(floats.is_negative(a), size),
    )
