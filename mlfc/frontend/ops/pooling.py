"""Pools."""

from collections.abc import Sequence

from mlfc.frontend.arguments import expect
from mlfc.frontend.registry import onnx_op
from mlfc.frontend.window import Window, make_window
from mlfc.relay_ir.library import mean, reduce_axes
from mlfc.relay_ir.tensor import Tensor, reduce
from mlfc.tir.expr import const


def pool(reducer: str, x: Tensor, window: Window) -> Tensor:
    return reduce(
        reducer,
        (*x.shape[:2], *window.counts),
        window.size,
        lambda i, r: x[(*i[:2], *window.source(i[2:], r))],
        lambda i, r: window.inside(i[2:], r),
    )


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
) -> Tensor:
    """`storage_order` bears only on the second output, which the importer refuses."""
    window = make_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pool("max", x, window)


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
    window = make_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    taps = reduce(
        "add",
        window.counts,
        window.size,
        lambda i, r: const(1, x.dtype),
        lambda i, r: window.inside(i, r, padded=bool(count_include_pad)),
    )
    return pool("add", x, window) / taps


def spatial_axes(x: Tensor) -> range:
    expect(x.rank >= 2, "its input has no channel axis")
    return range(2, x.rank)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, spatial_axes(x))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes("max", x, spatial_axes(x))
