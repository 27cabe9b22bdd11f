"""Conversions between floats and quantised integers."""

from mlfc.frontend.common.arguments import axis_in
from mlfc.frontend.onnx.ops.casts import saturated
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import (
    along,
    cast,
    dequantize,
    maximum,
    minimum,
    quantize,
    reduce_axes,
    reshape,
    where,
    with_item,
    with_sizes,
)
from mlfc.relay_ir.tensors.tensor import Tensor, compute, constant, expect
from mlfc.tir.dtype import FLOAT32, INT32, UINT8
from mlfc.tir.indexing import ceil_div

MICROSOFT = "com.microsoft"
"""The domain of onnxruntime's own operators."""


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for the whole tensor, an axis or blocks, shaped to broadcast."""
    if parameter.size == 1 and not block_size:
        return reshape(parameter, ())
    axis = axis_in(axis, x.rank)
    problem = f"parameters of shape {parameter.shape} do not suit axis {axis} of {x.shape}"
    if block_size <= 0:
        parameter = with_sizes(parameter, {0: x.shape[axis]})
        expect(parameter.shape == (x.shape[axis],), problem)
        return along(parameter, axis, x.rank)
    blocks = with_item(x.shape, axis, ceil_div(x.shape[axis], block_size))
    parameter = with_sizes(parameter, dict(enumerate(blocks)))
    expect(parameter.shape == blocks, problem)
    return compute(x.shape, lambda i: parameter[with_item(i, axis, i[axis] // block_size)])


@onnx_op("DequantizeLinear")
@onnx_op("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    """`(x - zero_point) * scale`, with parameters for the tensor, along an axis or by block."""
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    scale = cast(spread(scale, x, axis, block_size), FLOAT32)
    exact = FLOAT32 if x.dtype.is_float else INT32
    zero = 0 if zero_point is None else cast(spread(zero_point, x, axis, block_size), exact)
    y = (cast(x, exact) - zero) * scale if x.dtype.is_float else dequantize(x, scale, zero)
    return cast(y, dtype)


@onnx_op("QuantizeLinear")
@onnx_op("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`x / scale + zero_point`, rounded to the zero point's type, which by default is uint8."""
    if zero_point is None:
        zero_point = constant(0, element_type(output_dtype) if output_dtype else UINT8)
    else:
        zero_point = spread(zero_point, x, axis, block_size)
    scale, dtype = spread(scale, x, axis, block_size), zero_point.dtype
    division = element_type(precision) if precision else scale.dtype
    if division.is_float and division.bits in (16, 64):
        x, scale = cast(x, division) / cast(scale, division), constant(1, FLOAT32)
    if not dtype.is_float:
        return quantize(x, scale, zero_point)
    # Taking zero away keeps the sign of a zero, which adding it would not.
    y = cast(x, FLOAT32) / cast(scale, FLOAT32) - (0 - cast(zero_point, FLOAT32))
    return saturated(y, dtype) if saturate else cast(y, dtype)


@onnx_op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8 over its own range, widened to hold zero; the scale; the zero point."""
    least, greatest = (reshape(reduce_axes(end, x, range(x.rank)), ()) for end in ("min", "max"))
    least, greatest = minimum(least, 0), maximum(greatest, 0)
    scale = where(least < greatest, (greatest - least) / 255, 1)
    zero_point = quantize(-least, scale, constant(0, UINT8))
    return quantize(x, scale, zero_point), scale, zero_point
