"""Convolutions. Each is computed with channels last, which the layout pass then spreads."""

import math
from functools import partial

from mlfc.relay_ir.tensors.nn.overlap import in_whole_steps, overlap_add
from mlfc.relay_ir.tensors.nn.taps import joined, linear_taps, short_sum
from mlfc.relay_ir.tensors.nn.window import Window, make_window
from mlfc.relay_ir.tensors.operations import along, move_axis, reshape, transpose, with_sizes
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, expect, reduce
from mlfc.tir.expr import Expr, cast
from mlfc.tir.indexing import unravel


def convolve(x: Tensor, w: Tensor, window: Window, group: int = 1) -> Tensor:
    """`x` filtered by `w`, whose axes are (filter, channel of a group, *tap). Padding is zero."""
    filters, depth = w.shape[:2]
    x, filters = with_sizes(x, {1: depth * group}), filters if group == 1 else int(filters)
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


def convolve_transposed(x: Tensor, w: Tensor, window: Window, group: int = 1) -> Tensor:
    """The adjoint of `convolve` over a window. `w` has the axes (channel, its filter, *tap)."""
    x = with_sizes(x, {1: w.shape[0] if group == 1 else int(w.shape[0])})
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
    return move_axis(reshape(y, (*y.shape[:-2], group * filters)), -1, 1)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """The image plus one number for each channel, if there is a bias."""
    if bias is None:
        return y
    bias = with_sizes(bias, {0: y.shape[1]})
    expect(bias.shape == y.shape[1:2], f"a bias of shape {bias.shape} for {y.shape[1]} channels")
    return y + along(bias, 1, y.rank)


def convolve_deformed(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    window: Window,
    group: int,
    offset_group: int,
) -> Tensor:
    """Samples the image at an offset from each tap of each position, and convolves those samples.

    The channels of `offset` run over (offset group, tap, spatial axis), and those of `mask`, which
    scales the samples, over the first two.
    """
    (batch, channels), size, rank = x.shape[:2], window.size, len(window.size)
    count, depth = math.prod(size), channels // offset_group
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
    row = make_window(points[1:3], (1, count))
    y = convolve(columns, reshape(w, (*w.shape[:2], 1, count)), row, group)
    return reshape(y, (*y.shape[:2], *window.counts))
