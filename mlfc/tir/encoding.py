"""Converts between the bits of an encoded type and a type that targets compute in."""

import math
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from mlfc.tir.dtype import FLOAT8_E8M0, FLOAT16, FLOAT32, INT32, DType
from mlfc.tir.expr import Expr, cast, const, op
from mlfc.tir.visit import loads


def storage_type(dtype: DType) -> DType:
    """The type in which a `dtype` lies in memory: unsigned bits if it is encoded, else itself."""
    return DType("uint", dtype.bytes * 8) if dtype.encoding else dtype


def working_type(dtype: DType) -> DType:
    """The type that targets compute a `dtype` in, which holds each of its values exactly."""
    return (FLOAT32 if dtype.is_float else INT32) if dtype.encoding else dtype


def bitcast(value: Expr, dtype: DType) -> Expr:
    """The bits of `value`, read as another type of the same width."""
    return op("bitcast", value, dtype=dtype.with_lanes(value.dtype.lanes))


@dataclass(frozen=True)
class _Format:
    """A float's layout. A *code* is its bits as an integer."""

    mantissa: int
    bias: int
    sign: int
    """The sign's bit."""
    largest: int
    """The code of the largest finite value."""
    overflow: int
    """The code of anything larger: infinity, or failing that NaN, or failing that `largest`."""
    nan: int


@cache
def _format(dtype: DType) -> _Format:
    info = ml_dtypes.finfo(dtype.numpy)
    special = np.array([float(info.max), math.inf, math.nan]).astype(dtype.numpy)
    largest, overflow, nan = special.view(f"u{dtype.bytes}").tolist()
    return _Format(info.nmant, 1 - info.minexp, 1 << dtype.bits - 1, largest, overflow, nan)


def decode(bits: Expr, dtype: DType) -> Expr:
    """The value, in the working type."""
    code = cast(bits, INT32)
    if not dtype.is_float:
        spare = 32 - dtype.bits
        return op("shr", op("shl", code, spare), spare) if dtype.is_signed else code & _mask(dtype)
    wide = _format(FLOAT32)
    if dtype == FLOAT8_E8M0:
        power = bitcast(op("max", op("shl", code, wide.mantissa), 1 << wide.mantissa - 1), FLOAT32)
        return op("select", op("eq", code, _mask(dtype)), math.nan, power)
    form = _format(dtype)
    shift = wide.mantissa - form.mantissa
    if form.bias == wide.bias:
        return bitcast(op("shl", code, shift), FLOAT32)
    magnitude = code & form.sign - 1
    normal = bitcast(
        op("shl", magnitude, shift) + (wide.bias - form.bias << wide.mantissa), FLOAT32
    )
    subnormal = cast(magnitude, FLOAT32) * 2.0 ** (1 - form.bias - form.mantissa)
    value = op("select", magnitude < 1 << form.mantissa, subnormal, normal)
    if form.overflow != form.nan and form.overflow != form.largest:
        value = op("select", op("eq", magnitude, form.overflow), math.inf, value)
        value = op("select", magnitude > form.overflow, math.nan, value)
    elif form.overflow == form.nan:
        found = code if form.nan == form.sign else magnitude
        value = op("select", op("eq", found, form.nan), math.nan, value)
    return bitcast(bitcast(value, INT32) | op("shl", code & form.sign, 32 - dtype.bits), FLOAT32)


def encode(value: Expr, dtype: DType) -> Expr:
    """The bits of an integer, wrapped, or of a float32 or float64, rounded to even."""
    if not dtype.is_float:
        return cast(value, storage_type(dtype)) & _mask(dtype)
    code = _encode_power(value) if dtype == FLOAT8_E8M0 else _encode_float(value, _format(dtype))
    return cast(code, storage_type(dtype))


def narrowed(value: Expr, dtype: DType) -> Expr:
    """The bits of a float32 as a float16 or a bfloat16, in fewer steps than `encode` takes."""
    if dtype == FLOAT16:
        return op("to_half", value, dtype=storage_type(dtype).with_lanes(value.dtype.lanes))
    bits = bitcast(value, INT32)
    code = op("shr", bits + (op("shr", bits, 16) & 1) + 0x7FFF, 16)
    return cast(op("select", op("ne", value, value), _format(dtype).nan, code), storage_type(dtype))


def with_half_primitives(value: Expr) -> Expr:
    """`from_half` or `to_half`, which many cores have, if that is all the value does to a load."""
    bits = storage_type(FLOAT16)
    match loads(value):
        case [x] if x.dtype == bits and value is decode(x, FLOAT16):
            return op("from_half", x, dtype=FLOAT32)
        case [x] if x.dtype == FLOAT32 and value.dtype == bits and value is encode(x, FLOAT16):
            return op("to_half", x, dtype=bits)
    return value


def _mask(dtype: DType) -> int:
    return (1 << dtype.bits) - 1


def _encode_float(value: Expr, form: _Format) -> Expr:
    wide, integer = _format(value.dtype.scalar), DType("int", value.dtype.bits)
    shift, size = wide.mantissa - form.mantissa, op("abs", value)
    bits = bitcast(size, integer)
    # Just under a half, and one more if that leads to an even code. A carry raises the exponent.
    nudge = (op("shr", bits, shift) & 1) + ((1 << shift - 1) - 1)
    code = op("shr", bits - (wide.bias - form.bias << wide.mantissa) + nudge, shift)
    if form.bias != wide.bias:
        # The last place of this number is the least subnormal, so adding it does the rounding.
        anchor = const(2.0 ** (1 - form.bias + shift), value.dtype)
        subnormal = bitcast(size + anchor, integer) - bitcast(anchor, integer)
        code = op("select", size < 2.0 ** (1 - form.bias), subnormal, code)
    code = op("min", code, form.overflow)
    negative = bitcast(value, integer) < 0
    if form.nan == form.sign and form.overflow == form.nan:
        negative &= op("ne", code, 0)  # What would be a negative zero is NaN.
    code = op("select", negative, code | form.sign, code)
    return op("select", op("ne", value, value), form.nan, code)


def _encode_power(value: Expr) -> Expr:
    """To the nearest power of two, with ties going up. What is not positive becomes NaN."""
    wide, nan = _format(value.dtype), _mask(FLOAT8_E8M0)
    bits = bitcast(value, DType("int", value.dtype.bits))
    exponent = op("shr", bits + (1 << wide.mantissa - 1), wide.mantissa)
    code = op("min", exponent - (wide.bias - nan // 2), nan)
    code = op("select", value < 1.5 * FLOAT8_E8M0.limits[0], 0, code)  # Subnormal in float32.
    return op("select", value > 0, code, nan)
