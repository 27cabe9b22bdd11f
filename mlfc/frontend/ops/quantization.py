"""Conversions between floats and quantised integers."""

from mlfc.frontend.arguments import axis_in, expect, one_of
from mlfc.frontend.reader import element_type
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.library import (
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
)
from mlfc.relay_ir.tensor import Tensor, compute, constant
from mlfc.tir.dtype import INT32, UINT8
from mlfc.tir.indexing import ceil_div

MICROSOFT = "com.microsoft"


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for the whole tensor, an axis or blocks, shaped to broadcast."""
    if parameter.size == 1 and not block_size:
        return reshape(parameter, ())
    axis = axis_in(axis, x.rank)
    problem = f"parameters of shape {parameter.shape} do not suit axis {axis} of {x.shape}"
    if block_size <= 0:
        expect(parameter.shape == (x.shape[axis],), problem)
        return along(parameter, axis, x.rank)
    expect(
        parameter.shape == with_item(x.shape, axis, ceil_div(x.shape[axis], block_size)), problem
    )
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
    zero = 0 if zero_point is None else cast(spread(zero_point, x, axis, block_size), INT32)
    y = dequantize(x, spread(scale, x, axis, block_size), zero)
    return cast(y, element_type(output_dtype)) if output_dtype else y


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
    """`saturate` bears only on 8-bit floats, which `element_type` refuses."""
    one_of(precision, "precision", 0, 1)
    if zero_point is None:
        zero_point = constant(0, element_type(output_dtype) if output_dtype else UINT8)
    else:
        zero_point = spread(zero_point, x, axis, block_size)
    return quantize(x, spread(scale, x, axis, block_size), zero_point)


@onnx_op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, greatest = (reshape(reduce_axes(end, x, range(x.rank)), ()) for end in ("min", "max"))
    least, greatest = minimum(least, 0), maximum(greatest, 0)
    scale = where(least < greatest, (greatest - least) / 255, 1)
    zero_point = quantize(-least, scale, constant(0, UINT8))
    return quantize(x, scale, zero_point), scale, zero_point
