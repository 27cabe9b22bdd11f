"""Quotients and square roots that are correctly rounded, and exact remainders.

An error of one ulp would move a quantised value by a step, or make `floor(6 / 3)` 1. So the
device's `raw_div` and `raw_sqrt` of float32 are only guesses, which their remainders correct. Those
are small, and so are exact although their terms wrap in 32 bits.
"""

import math

from mlfc.tir.dtype import FLOAT32, FLOAT64, INT32, UINT32
from mlfc.tir.encoding import bitcast
from mlfc.tir.expr import Expr, cast, const, op
from mlfc.tir.procedure import Writer
from mlfc.tir.routines import floats
from mlfc.tir.routines.floats import first_of, is_infinite, is_nan, is_zero
from mlfc.tir.routines.registry import computes


@computes("div")
def _div(code: Writer, a: Expr, b: Expr) -> Expr:
    if a.dtype == FLOAT64:
        return op("raw_div", a, b)
    if not a.dtype.is_float:
        return _long_division(code, a, b)
    (m, above), (n, below) = floats.unpacked(a), floats.unpacked(b)
    m, power = op("select", m < n, m * 2, m), above - below - cast(m < n, INT32)
    # The quotient has 26 bits, and the last also says whether any follow.
    q = _rough_quotient(m, n, 2.0**25)
    q += _rough_quotient(op("shl", m, 25) - q * n, n, 1)
    rest = op("shl", m, 25) - q * n
    step = cast(rest >= n, INT32) - cast(rest < 0, INT32)
    q = (q + step) | cast(op("ne", rest, step * n), INT32)
    # A subnormal result keeps fewer than 24 of them. A carry raises the exponent.
    dropped = op("min", op("max", -124 - power, 2), 28)
    nudge = (op("shr", q, dropped) & 1) + op("shl", 1, dropped - 1) - 1
    size = op("shl", op("max", power + 126, 0), 23) + op("shr", q + nudge, dropped)
    undefined = (is_zero(a) & is_zero(b)) | (is_infinite(a) & is_infinite(b))
    result = first_of(
        (is_nan(a) | is_nan(b) | undefined, math.nan),
        (is_zero(a) | is_infinite(b), 0),
        (is_infinite(a) | is_zero(b) | (power > 127), math.inf),
        otherwise=bitcast(size, FLOAT32),
    )
    return floats.negated_if(op("ne", floats.is_negative(a), floats.is_negative(b)), result)


def _rough_quotient(a: Expr, b: Expr, scale: float) -> Expr:
    ratio = cast(a, FLOAT32) * op("raw_div", 1, cast(b, FLOAT32))
    return op("raw_cast", op("floor", ratio * scale), dtype=INT32)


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
    root = op("raw_sqrt", a) if a.dtype == FLOAT64 else _positive_root(a)
    return first_of(
        (is_zero(a) | is_nan(a), a),
        (floats.is_negative(a), math.nan),
        (is_infinite(a), a),
        otherwise=root,
    )


def _positive_root(a: Expr) -> Expr:
    m, power = floats.unpacked(a)
    m = op("shl", m, power & 1)
    q = op("raw_cast", op("raw_sqrt", cast(m, FLOAT32) * 2.0**23), dtype=INT32)
    q += _rough_quotient(op("shl", m, 23) - q * q + q, q, 0.5)
    # The root is nearest to q if its square is over q * q - q, and at most q * q + q.
    rest = op("shl", m, 23) - q * q
    q += cast(rest > q, INT32) - cast(rest <= -q, INT32)
    return bitcast(op("shl", op("shr", power, 1) + 126, 23) + q, FLOAT32)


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
