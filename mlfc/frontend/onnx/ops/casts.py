"""Conversions between element types."""

import math

from mlfc.frontend.common.arguments import one_of
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import cast, maximum, minimum, where
from mlfc.relay_ir.tensors.tensor import Tensor, elementwise, expect, primitive
from mlfc.tir.dtype import BOOL, FLOAT8_E8M0, FLOAT32, FLOAT64, INT32, DType
from mlfc.tir.expr import op


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """A cast to a float, in which what is too large becomes the largest finite value."""
    least, greatest = dtype.finite_limits
    return cast(minimum(maximum(_as_float(x), least), greatest), dtype)


def _as_float(x: Tensor) -> Tensor:
    return cast(x, FLOAT32 if x.dtype == FLOAT32 or x.dtype.bits <= 16 else FLOAT64)


def _power_of_two(x: Tensor, round_mode: str, saturate: int) -> Tensor:
    one_of(round_mode, "round_mode", "up", "down", "nearest")
    least, greatest = FLOAT8_E8M0.limits
    x = _as_float(x)
    inside = minimum(maximum(x, least), greatest)
    near = cast(cast(inside, FLOAT8_E8M0), x.dtype)
    power = where(near > inside, near * 0.5, near)
    if round_mode != "down":
        rises = inside > power if round_mode == "up" else inside >= power * 1.5
        power = where(rises, power * 2, power)
    if not saturate:
        power = where((x >= least) & (x <= greatest), power, math.nan)
    return cast(power, FLOAT8_E8M0)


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
    return elementwise(lambda value: op("bitcast", value, dtype=dtype), x)
