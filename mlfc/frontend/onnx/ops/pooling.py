"""Pools, over a window or over the whole image."""

from collections.abc import Sequence

from mlfc.frontend.common.arguments import one_of
from mlfc.frontend.onnx.ops.windows import window_over
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.nn import pooling
from mlfc.relay_ir.tensors.operations import mean, reduce_axes
from mlfc.relay_ir.tensors.tensor import Tensor, expect


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
    outputs: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = pooling.pool("max", x, window)
    if outputs == 1:
        return y
    column_major = bool(one_of(storage_order, "storage_order", 0, 1))
    return y, pooling.places_of_maxima(x, window, column_major=column_major)


@onnx_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """The mean under each position of the window that ONNX's attributes spell out."""
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pooling.average_pool(x, window, count_padding=bool(count_include_pad))


@onnx_op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pooling.lp_pool(x, window, p)


def _spatial_axes(x: Tensor) -> range:
    expect(x.rank >= 2, "its input has no channel axis")
    return range(2, x.rank)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    """The mean of each channel. The spatial axes stay, with extent 1."""
    return mean(x, _spatial_axes(x))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes("max", x, _spatial_axes(x))


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return pooling.lp_norm(x, _spatial_axes(x), p)
