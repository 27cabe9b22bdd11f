"""Convolutions. Each is computed with channels last, which the layout pass then spreads."""

import math
from collections.abc import Sequence
from functools import partial

from mlfc.frontend.common.arguments import expect, ints, sizes
from mlfc.frontend.onnx.overlap import in_whole_steps, overlap_add
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.frontend.onnx.taps import joined, linear_taps, short_sum
from mlfc.frontend.onnx.window import Window, make_transposed_window, make_window
from mlfc.relay_ir.tensors.operations import along, move_axis, reshape, transpose
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, reduce
from mlfc.tir.expr import Expr, cast
from mlfc.tir.indexing import ravel, unravel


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


def window_size(w: Tensor, kernel_shape: Sequence[int] | None) -> tuple[int, ...]:
    size = w.shape[2:]
    expect(tuple(kernel_shape or size) == size, f"kernel_shape is not the weights' {size}")
    return size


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
    size = window_size(w, kernel_shape)
    window = make_window(x.shape[2:], size, strides, dilations, pads, auto_pad)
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
    size = window_size(w, kernel_shape)
    window = make_transposed_window(
        x.shape[2:], size, strides, dilations, pads, auto_pad, output_padding, output_shape
    )
    (batch, channels), filters = x.shape[:2], w.shape[1]
    expect(
        group > 0 and w.shape[0] == channels and channels % group == 0,
        f"weights of shape {w.shape} in {group} groups do not suit {channels} channels",
    )
    image, w, depth = move_axis(x, 1, -1), in_whole_steps(w, window), channels // group

    def term(i: Index, r: Index) -> Expr:
        (*at, g, f), (*tap, c) = i, r
        return image[(*at, g * depth + c)] * w[(g * depth + c, f, *tap)]

    y = overlap_add(window, batch, (group, filters), [depth], term)
    return add_bias(move_axis(reshape(y, (*y.shape[:-2], group * filters)), -1, 1), bias)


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
    window, taps = make_window(image, size, strides, dilations, pads, "NOTSET"), math.prod(size)
    expect(
        x.rank == 3 and x.shape[1] % taps == 0,
        f"{x.shape} does not hold {window.counts} blocks of {size}",
    )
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
    """Samples the pixel under each tap of each position, and convolves those samples."""
    size = window_size(w, kernel_shape)
    window = make_window(x.shape[2:], size, strides, dilations, pads, "NOTSET")
    (batch, channels), rank = x.shape[:2], len(size)
    expect(offset_group > 0 and channels % offset_group == 0, f"offset_group is {offset_group}")
    count, depth = math.prod(size), channels // offset_group
    for name, given, parts in (("offset", offset, rank), ("mask", mask, 1)):
        wanted = (batch, offset_group * count * parts, *window.counts)
        expect(given is None or given.shape == wanted, f"its {name} must have the shape {wanted}")
    points = (batch, math.prod(window.counts), count, offset_group)

    def coordinate(axis: int, i: Index) -> Expr:
        at, tap = unravel(i[1], window.counts), unravel(i[2], size)
        shift = offset[(i[0], (i[3] * count + i[2]) * rank + axis, *at)]
        return cast(window.source(at, tap)[axis], x.dtype) + shift

    axes = [
        linear_taps(compute(points, partial(coordinate, axis))).zero_outside(extent)
        for axis, extent in enumerate(window.extents)
    ]
    taps, pixels = joined(axes, window.extents), math.prod(window.extents)
    image = reshape(move_axis(x, 1, -1), (batch, pixels, offset_group, depth))
    samples = short_sum(
        (*points, depth),
        taps.count,
        lambda i, t: taps.term((*i[:4], t), lambda place: image[(i[0], place, *i[3:])]),
    )
    if mask is not None:
        samples *= transpose(reshape(mask, (batch, *points[:0:-1], 1)), (0, 3, 2, 1, 4))
    columns = move_axis(reshape(samples, (*points[:3], channels)), -1, 1)
    row = make_window(points[1:3], (1, count), None, None, None, "NOTSET")
    y = convolve(columns, reshape(w, (*w.shape[:2], 1, count)), row, group)
    return add_bias(reshape(y, (*y.shape[:2], *window.counts)), bias)
