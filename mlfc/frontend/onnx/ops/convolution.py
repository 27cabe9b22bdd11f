"""Convolutions, and Col2Im, which adds up blocks as a transposed one does."""

import math
from collections.abc import Sequence

from mlfc.frontend.common.arguments import ints, sizes
from mlfc.frontend.onnx.ops.windows import padding_of, window_over, window_size
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.nn.convolution import (
    add_bias,
    convolve,
    convolve_deformed,
    convolve_transposed,
)
from mlfc.relay_ir.tensors.nn.overlap import overlap_add
from mlfc.relay_ir.tensors.nn.window import make_transposed_window, make_window
from mlfc.relay_ir.tensors.operations import may_divide, move_axis, reshape, with_sizes
from mlfc.relay_ir.tensors.tensor import Index, Tensor, expect
from mlfc.tir.expr import Expr
from mlfc.tir.indexing import ravel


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
    """`x` convolved over the window that the attributes spell out, plus the bias."""
    window = window_over(x, window_size(w, kernel_shape), strides, dilations, pads, auto_pad)
    return add_bias(convolve(x, w, window, group), bias)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    size, padding = window_size(w, kernel_shape), padding_of(pads, auto_pad)
    window = make_transposed_window(
        x.shape[2:], size, strides, dilations, padding, output_padding, output_shape
    )
    return add_bias(convolve_transposed(x, w, window, group), bias)


@onnx_op("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    image, size = sizes(image_shape, "image_shape"), ints(block_shape, "block_shape")
    window, taps = make_window(image, size, strides, dilations, padding_of(pads)), math.prod(size)
    expect(
        x.rank == 3 and may_divide(taps, x.shape[1]),
        f"{x.shape} does not hold {window.counts} blocks of {size}",
    )
    x = with_sizes(x, {1: x.shape[1] // taps * taps})
    x = reshape(x, (*x.shape[:2], *window.counts))

    def term(i: Index, tap: Index) -> Expr:
        n, *at, c = i
        return x[(n, c * taps + ravel(tap, size), *at)]

    return move_axis(overlap_add(window, x.shape[0], [x.shape[1] // taps], [], term), -1, 1)


@onnx_op("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    size = window_size(w, kernel_shape)
    window = window_over(x, size, strides, dilations, pads)
    x = with_sizes(x, {1: int(w.shape[1]) * group})
    batch, channels = x.shape[:2]
    expect(offset_group > 0 and channels % offset_group == 0, f"offset_group is {offset_group}")

    def for_each_tap(given: Tensor, name: str, parts: int) -> Tensor:
        wanted = (batch, offset_group * math.prod(size) * parts, *window.counts)
        given = with_sizes(given, dict(enumerate(wanted)))
        expect(given.shape == wanted, f"its {name} must have the shape {wanted}")
        return given

    offset = for_each_tap(offset, "offset", len(size))
    mask = None if mask is None else for_each_tap(mask, "mask", 1)
    return add_bias(convolve_deformed(x, w, offset, mask, window, group, offset_group), bias)
