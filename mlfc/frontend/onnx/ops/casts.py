"""Conversions between element types."""

import math

import numpy as np

from mlfc.frontend.common.arguments import one_of
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import cast, maximum, minimum, where
from mlfc.relay_ir.tensors.tensor import Tensor, elementwise, expect, primitive
from mlfc.tir.dtype import BOOL, FLOAT8_E8M0, FLOAT32, FLOAT64, INT32, UINT8, DType
from mlfc.tir.expr import op


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """A cast to a float, in which what is too large becomes the largest finite value."""
    least, greatest = dtype.finite_limits
    return cast(minimum(maximum(_as_float(x), least), greatest), dtype)


def _as_float(x: Tensor) -> Tensor:
    return cast(x, FLOAT32 if x.dtype == FLOAT32 or x.dtype.bits <= 16 else FLOAT64)


def _power_of_two(x: Tensor, round_mode: str, saturate: int) -> Tensor:
    """It works on the bits, since the least power is subnormal in float32, and may be flushed."""
    x = _as_float(x)
    integer, places = DType("int", x.dtype.bits), int(np.finfo(x.dtype.numpy).nmant)

    def bits_of(number: float) -> int:
        return int(np.array(number, x.dtype.numpy).view(integer.numpy))

    least, greatest = FLOAT8_E8M0.limits
    # What is added to a mantissa, and the first bits that round to the second power.
    nudge, second = {
        "up": ((1 << places) - 1, bits_of(least) + 1),
        "nearest": (1 << places - 1, bits_of(1.5 * least)),
        "down": (0, bits_of(2 * least)),
    }[one_of(round_mode, "round_mode", "up", "down", "nearest")]
    bits = _same_bits(x, integer)
    inside = minimum(maximum(bits, bits_of(2 * least)), bits_of(greatest))
    code = where(
        bits < second, 0, primitive("shr", inside - bits_of(2 * least) + nudge, places) + 1
    )
    valid = (
        primitive("eq", x, x)
        if saturate
        else (bits >= bits_of(least)) & (bits <= bits_of(greatest))
    )
    return _same_bits(cast(where(valid, code, 255), UINT8), FLOAT8_E8M0)


def _same_bits(x: Tensor, dtype: DType) -> Tensor:
    return elementwise(lambda value: op("bitcast", value, dtype=dtype), x)


def _convert(x: Tensor, dtype: DType, saturate: int, round_mode: str, opset: int) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == FLOAT8_E8M0:
        return _power_of_two(x, round_mode, saturate)
    if dtype.is_float and dtype.bits == 8 and saturate:
        if opset < 24 and dtype.encoding.endswith("fnuz"):
            x = _as_float(x)
            x = where(primitive("abs", x) < math.inf, x, math.nan)
        return saturated(x, dtype)
    if dtype.bits < 8 and not dtype.is_float and x.dtype.is_float:
        # ONNX leaves a float that does not fit undefined. Its reference makes it zero.
        x, (least, greatest) = cast(x, INT32), dtype.limits
        x = where((x >= least) & (x <= greatest), x, 0)
    return cast(x, dtype)


@onnx_op("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int) -> Tensor:
    return _convert(x, element_type(to), saturate, round_mode, opset)


@onnx_op("CastLike")
def cast_like(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", opset: int
) -> Tensor:
    return _convert(x, like.dtype, saturate, round_mode, opset)


@onnx_op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    expect(dtype.bits == x.dtype.bits, f"{x.dtype} and {dtype} differ in width")
    if BOOL in (dtype, x.dtype):
        return cast(x, dtype)
    return _same_bits(x, dtype)
