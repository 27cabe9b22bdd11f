"""The rounding rules: integer code for a sum of scaled integers, rounded to an integer.

docs/quantization.md states both. They use only integers, so every target gives the same bits.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.quantization.fixed import INT32_LIMIT, Fixed, Term
from mlfc.relay_ir.quantization.scope import Scope
from mlfc.tir.dtype import INT32, INT64, Array, DType
from mlfc.tir.expr import Buffer, Expr, cast, op

_SMALL_REACH = 1 << 10
"""Terms that stay within this, as those of 8-bit tensors do, can be summed in 32 bits."""
_MIN_SHIFT = 16
_MAX_SHIFT = 48
_MAX_ENUMERATED = 1 << 18
_TFLITE_ADD_SHIFT = 20


class Rounded(NamedTuple):
    """An integer, and a bound on it from each side."""

    value: Expr
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Request:
    value: Fixed
    scope: Scope
    zero: Array
    """The result's zero point, which the caller adds."""
    span: int
    """No result of this magnitude or more escapes saturation."""
    sums: Container[Buffer]
    """The buffers that hold plain sums of quantised elements, as an average pool makes."""


def _rint(values: Array) -> Array:
    return np.asarray(np.rint(values), np.int64)


def round_once(request: Request) -> Rounded | None:
    """`(sum(steps * multiplier) + bias) / 2**shift`, with halves going to the even neighbour."""
    value = request.value
    small = sum(term.reach for term in value.terms) <= _SMALL_REACH
    if small and (result := _shifted_sum(request, INT32)):
        return result
    return _high_product(request) or _shifted_sum(request, INT64)


def _high_product(request: Request) -> Rounded | None:
    """One term and a shift of 32, which many processors do in one instruction."""
    (term, *others), scope = request.value.terms, request.scope
    if others or term.scale.min() < 0 or term.scale.max() >= 0.5 - 2**-32:
        return None
    # The multiplier is off by up to a half, which must stay far below a step of the result.
    if term.reach > 1 << 26:
        return None
    multiplier = np.maximum(_rint(term.scale * 2**32), 1)
    bias = np.rint(request.value.offset * 2**32 / multiplier) - term.zero
    if np.abs(bias).max() + max(-term.low, term.high) >= INT32_LIMIT:
        return None
    total, factor = term.steps + scope.expr(bias, INT32), scope.expr(multiplier, INT32)
    # A tie is an odd multiple of half the multiplier's odd part, and matters only unsaturated.
    if np.min(multiplier // (multiplier & -multiplier)) > 2 * request.span:
        return Rounded(op("mul_high", total, factor))
    return Rounded(cast(_to_even(cast(total, INT64) * cast(factor, INT64), 32), INT32))


def _shifted_sum(request: Request, dtype: DType) -> Rounded | None:
    value, scope = request.value, request.scope
    size = float(np.abs(value.offset).max()) + 2
    for term in value.terms:
        steps = max(-term.low, term.high) + np.abs(term.zero).max()
        size += steps * (float(np.abs(term.scale).max()) + 2**-_MIN_SHIFT)
    shift = min(dtype.bits - 1 - math.ceil(math.log2(size)), _MAX_SHIFT)
    if shift < _MIN_SHIFT:
        return None
    multipliers = [_rint(term.scale * 2**shift) for term in value.terms]
    bias = _rint(value.offset * 2**shift)
    while shift and not any((x & 1).any() for x in (bias, *multipliers)):
        shift, bias, multipliers = shift - 1, bias // 2, [x // 2 for x in multipliers]
    parts = list(zip(value.terms, multipliers, strict=True))
    bias = bias - sum(term.zero * multiplier for term, multiplier in parts)
    total = reduce(Expr.__add__, (cast(x.steps, dtype) * scope.expr(m, dtype) for x, m in parts))
    if shift and not _can_tie(parts, bias, shift):
        result = op("shr", total + scope.expr(bias + (1 << shift - 1), dtype), shift)
    else:
        result = _to_even(total + scope.expr(bias, dtype), shift)
    ends = [(term.low * multiplier, term.high * multiplier) for term, multiplier in parts]
    low, high = (bias + sum(pick(*pair) for pair in ends) for pick in (np.minimum, np.maximum))
    return Rounded(result, np.min(low) / 2**shift, np.max(high) / 2**shift)


def _can_tie(parts: list[tuple[Term, Array]], bias: Array, shift: int) -> bool:
    if bias.size > 1 or any(multiplier.size > 1 for _, multiplier in parts):
        return True
    if math.prod(term.high - term.low + 1 for term, _ in parts) > _MAX_ENUMERATED:
        return True
    products = (np.arange(term.low, term.high + 1) * m.item() for term, m in parts)
    totals = reduce(np.add.outer, products) + bias.item()
    return bool(np.any(totals % (1 << shift) == 1 << shift - 1))


def _to_even(total: Expr, shift: int) -> Expr:
    if not shift:
        return total
    return op("shr", total + (op("shr", total, shift) & 1) + ((1 << shift - 1) - 1), shift)


def round_as_tflite_micro(request: Request) -> Rounded | None:
    """TFLite Micro's arithmetic for a product, an Add and an average pool."""
    value, scope = request.value, request.scope
    if any(term.scale.min() < 0 for term in value.terms):
        return round_once(request)
    match value.terms:
        case (term,) if term.steps.buffers and all(x in request.sums for x in term.steps.buffers):
            return _average(request, term) or _scaled_twice(request, term)
        case (term,):
            return _scaled_twice(request, term)
        case (a, b) if max(a.reach, b.reach) < 1 << 9 and not value.offset.any():
            twice = 2 * np.maximum(a.scale, b.scale)
            left, right = (
                _multiply(x.centred(scope) * (1 << _TFLITE_ADD_SHIFT), x.scale / twice, scope)
                for x in (a, b)
            )
            return Rounded(_multiply(left + right, twice / (1 << _TFLITE_ADD_SHIFT), scope))
    return round_once(request)


def _scaled_twice(request: Request, term: Term) -> Rounded | None:
    bias = np.rint(request.value.offset / term.scale) - term.zero
    reach = (np.abs(bias).max() + max(-term.low, term.high)) * max(1, 2 * term.scale.max())
    if np.all(term.scale == 1) or not reach < INT32_LIMIT:
        return round_once(request)
    total = term.steps + request.scope.expr(bias, INT32)
    return Rounded(_multiply(total, term.scale, request.scope))


def _average(request: Request, term: Term) -> Rounded | None:
    """Where the scale stays, the stored integers are averaged, with halves going away from zero."""
    count, scope = _rint(1 / term.scale), request.scope
    if request.value.offset.any() or not np.allclose(count * term.scale, 1, rtol=1e-6):
        return None
    zero = request.zero
    total = term.steps + scope.expr(zero * count - term.zero, INT32)
    half = scope.expr(count // 2, INT32)
    mean = op("select", total > 0, total + half, total - half) / scope.expr(count, INT32)
    return Rounded(mean - scope.expr(zero, INT32))


def _multiply(x: Expr, factor: Array, scope: Scope) -> Expr:
    """By a 31-bit fraction, with halves going up, and then by a power of two, with halves away."""
    fraction, exponent = np.frexp(factor)
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, exponent = np.where(carried, 2**30, multiplier), exponent + carried
    multiplier, exponent = (np.where(exponent < -31, 0, part) for part in (multiplier, exponent))
    x *= scope.expr(1 << np.maximum(exponent, 0), INT32)
    product = cast(x, INT64) * cast(scope.expr(multiplier, INT32), INT64)
    high = op("shr", product + (1 << 30), 31)
    shift = np.maximum(-exponent, 0).astype(np.int64)
    half = cast(scope.expr((1 << shift) // 2, INT32), INT64)
    nudge = op("select", high < 0, op("max", half - 1, 0), half)
    return cast(op("shr", high + nudge, cast(scope.expr(shift, INT32), INT64)), INT32)


ROUNDINGS: dict[str, Callable[[Request], Rounded | None]] = {
    "onnx": round_once,
    "tflite-micro": round_as_tflite_micro,
}
