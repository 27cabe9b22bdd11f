"""Exponentials, logarithms, powers, the hyperbolic functions and `erf`."""

import math
from decimal import Context
from fractions import Fraction

from mlfc.tir.dtype import FLOAT32, INT32
from mlfc.tir.expr import Expr, cast, const, op
from mlfc.tir.instructions import approximations
from mlfc.tir.instructions.approximations import polynomial
from mlfc.tir.procedure import Writer
from mlfc.tir.routines import floats
from mlfc.tir.routines.floats import Extended, first_of, is_infinite, is_nan, is_zero, terms
from mlfc.tir.routines.quotients import near_quotient
from mlfc.tir.routines.registry import computes

_LN2 = Fraction(Context(prec=40).ln(2))
_LARGE = 20
"""From here on, `exp(-x)` adds nothing to `exp(x)`."""
_ERF_TERMS = 128


def _odd(x: Expr, of_size: Expr) -> Expr:
    return floats.negated_if(floats.is_negative(x), of_size)


def _extended_exp(x: Extended, estimate: Expr) -> Expr:
    """`estimate` is near `x`, and is right where that is infinite or NaN."""
    dtype, n = estimate.dtype, op("round", x.high * float(1 / _LN2))
    r = x + Extended.of(n) * Extended.constant(-_LN2, dtype)
    tail = polynomial(r.high, (1 / math.factorial(k + 3) for k in terms(estimate, 8, 13)))
    result = Extended.of(tail * r.high) + Extended.of(const(0.5, dtype))
    for _ in range(2):
        result = result * r + Extended.of(const(1, dtype))
    return first_of(
        (is_nan(estimate), estimate),
        (estimate > floats.bias(estimate), math.inf),
        (estimate < -floats.bias(estimate), 0),
        otherwise=floats.scaled(result.high, op("raw_cast", n, dtype=INT32)),
    )


@computes("exp")
def _exp(code: Writer, x: Expr) -> Expr:
    return approximations.exp(x) if x.dtype == FLOAT32 else _extended_exp(Extended.of(x), x)


@computes("expm1")
def _expm1(code: Writer, x: Expr) -> Expr:
    near = x * polynomial(x, (1 / math.factorial(k + 1) for k in terms(x, 9, 17)))
    return op("select", op("abs", x) < 0.7, near, op("exp", x) - 1)


def _near_one(x: Expr) -> tuple[Expr, Expr]:
    """`abs(x)` as a factor between the roots of a half and of two, and a power of two."""
    significand, power = floats.unpacked(x)
    m = cast(significand, x.dtype) * 2.0 ** -floats.fraction_bits(x)
    halved = m > math.sqrt(2)
    return op("select", halved, m * 0.5, m), cast(power + cast(halved, INT32), x.dtype)


def _log_or_limit(x: Expr, log: Expr) -> Expr:
    return first_of(
        (is_zero(x), -math.inf), (is_infinite(x) | is_nan(x), op("abs", x)), otherwise=log
    )


@computes("log")
def _log(code: Writer, x: Expr) -> Expr:
    """By the series of `2 * atanh(s)`, whose first term is `f - s * f`."""
    m, power = _near_one(x)
    f = m - 1
    s = near_quotient(f, m + 1)
    tail = s * s * polynomial(s * s, (2 / (2 * k + 3) for k in terms(x, 4, 10)))
    log = _log_or_limit(x, op("fma", power, float(_LN2), f - s * (f - tail)))
    return op("select", floats.is_negative(x) & ~is_zero(x), math.nan, log)


@computes("log1p")
def _log1p(code: Writer, x: Expr) -> Expr:
    """What rounding added to `1 + x` comes off again, times the slope."""
    whole = 1 + x
    added = op("select", (x > -1) & (x < 2**24), near_quotient(whole - 1 - x, whole), 0)
    return op("select", op("eq", whole, 1), x, op("log", whole) - added)


def _extended_log(x: Expr) -> Extended:
    m, power = _near_one(x)
    one, f = Extended.of(const(1, x.dtype)), m - 1
    divisor = Extended.of(m) + one
    guess = near_quotient(f, divisor.high)
    rest = Extended.of(f) + Extended.of(-guess) * divisor
    s = Extended(guess, near_quotient(rest.high, divisor.high))
    z = s * s
    tail = Extended.of(z.high * polynomial(z.high, (1 / (2 * k + 5) for k in terms(x, 6, 12))))
    half = s * (one + z * (Extended.constant(Fraction(1, 3), x.dtype) + tail))
    return Extended.of(power) * Extended.constant(_LN2, x.dtype) + half + half


@computes("pow")
def _pow(code: Writer, x: Expr, y: Expr) -> Expr:
    """In extended precision, so that a power that the type holds comes out exactly."""
    log = _extended_log(x)
    size = _extended_exp(log * Extended.of(y), _log_or_limit(x, log.high) * y)
    size = op("select", op("eq", op("abs", x), 1) & ~is_nan(y), 1, size)
    is_whole, is_even = (op("eq", op("floor", v), v) for v in (y, y * 0.5))
    return first_of(
        (is_zero(y) | op("eq", x, 1), 1),
        ((x < 0) & ~is_infinite(x) & ~is_whole, math.nan),
        otherwise=floats.negated_if(floats.is_negative(x) & is_whole & ~is_even, size),
    )


def _half_exp(size: Expr) -> Expr:
    """It is still finite just after `exp` overflows."""
    root = op("exp", size * 0.5)
    return root * 0.5 * root


@computes("sinh")
def _sinh(code: Writer, x: Expr) -> Expr:
    size = op("abs", x)
    t = op("expm1", size)
    return _odd(x, op("select", size < _LARGE, (t + t / (t + 1)) * 0.5, _half_exp(size)))


@computes("cosh")
def _cosh(code: Writer, x: Expr) -> Expr:
    size = op("abs", x)
    t = op("exp", size)
    return op("select", size < _LARGE, (t + 1 / t) * 0.5, _half_exp(size))


@computes("tanh")
def _tanh(code: Writer, x: Expr) -> Expr:
    if x.dtype == FLOAT32:
        return approximations.tanh(x)
    t = op("expm1", op("min", op("abs", x), _LARGE) * 2)
    return _odd(x, t / (t + 2))


def _area(x: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`, or what that tends to where the square of `x` could overflow."""
    return op("select", x < 2**30, op("log1p", excess), op("log", x) + float(_LN2))


@computes("asinh")
def _asinh(code: Writer, x: Expr) -> Expr:
    size = op("abs", x)
    return _odd(x, _area(size, size + x * x / (1 + op("sqrt", 1 + x * x))))


@computes("acosh")
def _acosh(code: Writer, x: Expr) -> Expr:
    t = x - 1
    return op("select", x < 1, math.nan, _area(x, t + op("sqrt", t * (t + 2))))


@computes("atanh")
def _atanh(code: Writer, x: Expr) -> Expr:
    size = op("abs", x)
    return _odd(x, op("log1p", size * 2 / (1 - size)) * 0.5)


@computes("erf")
def _erf(code: Writer, x: Expr) -> Expr:
    if x.dtype == FLOAT32:
        return approximations.erf(x)
    # This series has only positive terms, so nothing cancels.
    size, total = op("min", op("abs", x), 6), code.variable(const(1, x.dtype))
    with code.loop(_ERF_TERMS) as turn:
        odd = cast(2 * (_ERF_TERMS - turn) + 1, x.dtype)
        code.store(total, 1 + total * (size * size * 2) / odd)
    value = size * total * op("exp", -(size * size)) * (2 / math.sqrt(math.pi))
    return _odd(x, op("select", size >= 6, 1, op("min", value, 1)))
