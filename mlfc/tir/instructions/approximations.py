"""exp, erf, tanh, sin and cos of float32 without a branch or a call, so that they vectorise.

The coefficients are minimax fits of the relative error, by iteratively reweighted least squares.
Each result is within 5e-7 of the true one, relatively, and NaN gives NaN.
"""

import math
from collections.abc import Iterable, Sequence

from mlfc.tir.dtype import FLOAT32, FLOAT64, INT32
from mlfc.tir.expr import Const, Expr, Op, cast, const, op

_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, and leaves that integer in the low bits."""

# ln 2 in two parts. The first has so few bits that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

MAX_ANGLE = 2.0**20
# Likewise for pi, of which the last term is what a float64 leaves out.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)

_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
"""Taylor's series is as short as a fit would be, but for one term."""
_EXP = (1.0, 1.0, 0.49999994, 0.1666652, 0.041668396, 0.008368797, 0.0013814433)
_SHORT_EXP = (1.0, 0.9999997, 0.49999148, 0.16667637, 0.04189799, 0.00829031)
_ERF = (
    (1.1283791, 0.19237567, 0.052980937, 0.0038412279, 0.00028511017, 2.016964e-06),
    (1.0, 0.50382113, 0.11489719, 0.01512324, 0.0011780135, 3.7756374e-05),
)
_TANH = (
    (1.0, 0.13428801, 0.003552047, 2.1528456e-05, 1.4615866e-08),
    (1.0, 0.46762142, 0.026092492, 0.0003377521, 8.295081e-07),
)


def exp(x: Expr) -> Expr:
    """For any `x`."""
    # Underflow costs some processors a hundred cycles, and masked attention is full of it.
    vanishes = x < -104
    x = op("select", vanishes, 0, op("min", x, 89))
    shifted = op("fma", x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    result = polynomial(op("fma", n, -_LN2_LOW, op("fma", n, -_LN2_HIGH, x)), _EXP)
    # 2**n is applied in halves: near the ends of the range it is not itself a normal float.
    integer = INT32.with_lanes(x.dtype.lanes)
    power = op("bitcast", shifted, dtype=integer) - 0x4B400000 + 2 * 127
    half = op("shr", power, 1)
    for exponent in (half, power - half):
        result *= op("bitcast", op("shl", exponent, 23), dtype=x.dtype)
    return op("select", vanishes, 0, result)


def exp_within_range(x: Expr) -> Expr:
    """A shorter form, for a scalar from -88 to 0 or NaN. Below the normal floats it gives zero."""
    # The low bits are then the exponent of the power of 2.
    rounder = _ROUNDER + 127
    shifted = op("fma", x, 1 / math.log(2), rounder)
    rest = op("fma", shifted - rounder, -math.log(2), x)
    power = op("shl", op("bitcast", shifted, dtype=INT32), 23)
    return polynomial(rest, _SHORT_EXP) * op("bitcast", power, dtype=x.dtype)


def erf(x: Expr) -> Expr:
    """It is exactly 1 from 4 on."""
    # GELU divides by the root of 2 first, and a second division would double the time.
    match x:
        case Op("div", (y, Const(c) | Op("broadcast", (Const(c),)))) if 1e-9 < abs(c) < 1e9:
            x = y * (1 / c)
    return _sigmoidal(x, 4.0, *_ERF)


def tanh(x: Expr) -> Expr:
    """It is exactly 1 from 9 on."""
    return _sigmoidal(x, 9.0, *_TANH)


def sin(x: Expr) -> Expr:
    """For `x` within `MAX_ANGLE`."""
    return _wave(x, 0.0)


def cos(x: Expr) -> Expr:
    """For `x` within `MAX_ANGLE`."""
    return _wave(x, 0.5)


def _wave(x: Expr, lead: float) -> Expr:
    """`sin(x + lead * pi)`. In float64, so that its zeros and its peaks are in their places."""
    shifted = op("fma", x, 1 / math.pi, lead) + _ROUNDER
    turns, wide = cast(shifted - _ROUNDER - lead, FLOAT64), cast(x, FLOAT64)
    rest = op("fma", turns, -_PI_LOW, op("fma", turns, -_PI_HIGH, wide))
    result = cast(rest * polynomial(rest * rest, _SIN), FLOAT32)
    integer = INT32.with_lanes(x.dtype.lanes)
    sign = op("shl", op("bitcast", shifted, dtype=integer), 31)
    return op("bitcast", op("xor", op("bitcast", result, dtype=integer), sign), dtype=x.dtype)


def _sigmoidal(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd rational function. The fit passes 1 just before `limit`, so the ends are exact."""
    x = op("max", op("min", x, limit), -limit)
    ratio = x * polynomial(x * x, above) / polynomial(x * x, below)
    return op("max", op("min", ratio, 1), -1)


def polynomial(x: Expr, coefficients: Iterable[float]) -> Expr:
    """By Horner's rule. The lowest coefficient comes first."""
    *lower, highest = coefficients
    result = const(highest, x.dtype)
    for coefficient in reversed(lower):
        result = op("fma", result, x, coefficient)
    return result
