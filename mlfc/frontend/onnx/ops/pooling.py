"""Pools."""

from collections.abc import Callable, Sequence

from mlfc.frontend.common.arguments import expect, one_of
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.frontend.onnx.window import Window, make_window
from mlfc.relay_ir.tensors.operations import mean, reduce_axes, sqrt
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, primitive, reduce, reduce_tuple
from mlfc.tir.dtype import INDEX, INT64
from mlfc.tir.expr import Expr, cast, const
from mlfc.tir.indexing import ravel, unravel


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
    outputs: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    window = make_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = pool("max", x, window)
    return y if outputs == 1 else (y, _places_of_maxima(x, window, storage_order))


def _places_of_maxima(x: Tensor, window: Window, storage_order: int) -> Tensor:
    """Offsets into the whole of `x`. Of equal values the first wins, in either storage order."""
    step = -1 if one_of(storage_order, "storage_order", 0, 1) else 1

    def terms(i: Index, r: Index) -> list[Expr]:
        return [x[(*i[:2], *window.source(i[2:], r))], cast(ravel(r, window.size), INT64)]

    shape = (*x.shape[:2], *window.counts)
    _, taps = reduce_tuple(
        "argmax", shape, window.size, terms, lambda i, r: window.inside(i[2:], r)
    )

    def place(i: Index) -> Expr:
        at = window.source(i[2:], unravel(cast(taps[i], INDEX), window.size))
        return cast(ravel((*i[:2], *at[::step]), (*x.shape[:2], *window.extents[::step])), INT64)

    return compute(shape, place)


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


def lp_norm(x: Tensor, p: int, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    expect(p > 0, f"p is {p}")
    if p == 2:
        return sqrt(add_up(x * x))
    if p == 1:
        return add_up(primitive("abs", x))
    return primitive("pow", add_up(primitive("pow", primitive("abs", x), p)), 1 / p)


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
    window = make_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return lp_norm(x, p, lambda powers: pool("add", powers, window))


def spatial_axes(x: Tensor) -> range:
    expect(x.rank >= 2, "its input has no channel axis")
    return range(2, x.rank)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, spatial_axes(x))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes("max", x, spatial_axes(x))


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return lp_norm(x, p, lambda powers: reduce_axes("add", powers, spatial_axes(x)))
