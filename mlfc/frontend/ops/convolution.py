"""Convolutions. Each is computed with channels last, which the layout pass then spreads."""

from collections.abc import Sequence

from mlfc.frontend.arguments import expect
from mlfc.frontend.registry import onnx_op
from mlfc.frontend.window import Window, make_window
from mlfc.relay_ir.library import along, move_axis, reshape
from mlfc.relay_ir.tensor import Index, Tensor, reduce
from mlfc.tir.expr import Expr


def convolve(x: Tensor, w: Tensor, window: Window, group: int) -> Tensor:
    filters, depth = w.shape[:2]
    expect(
        group > 0 and x.shape[1] == depth * group and filters % group == 0,
        f"weights of shape {w.shape} in {group} groups do not suit {x.shape[1]} channels",
    )
    image = move_axis(x, 1, -1)

    def term(i: Index, r: Index) -> Expr:
        (n, *at, g, f), (*tap, c) = i, r
        pixel = image[(n, *window.source(at, tap), g * depth + c)]
        return pixel * w[(g * (filters // group) + f, c, *tap)]

    outer = (x.shape[0], *window.counts)
    shape, over = (*outer, group, filters // group), (*window.size, depth)
    y = reduce("add", shape, over, term, lambda i, r: window.inside(i[1:-2], r[:-1]))
    return move_axis(reshape(y, (*outer, filters)), -1, 1)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    expect(bias.shape == y.shape[1:2], f"a bias of shape {bias.shape} for {y.shape[1]} channels")
    return y + along(bias, 1, y.rank)


@onnx_op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    size = w.shape[2:]
    expect(tuple(kernel_shape or size) == size, f"kernel_shape is not the weights' {size}")
    window = make_window(x.shape[2:], size, strides, dilations, pads, auto_pad)
    return add_bias(convolve(x, w, window, group), bias)
