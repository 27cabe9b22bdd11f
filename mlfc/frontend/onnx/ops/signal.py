"""Fourier transforms, as products with constant matrices. A last axis holds a number's parts."""

import math

import numpy as np

from mlfc.frontend.common.arguments import axis_in, known
from mlfc.frontend.onnx.ops.operands import expect_at_most
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.dim import greatest
from mlfc.relay_ir.tensors.operations import (
    cast,
    concatenate,
    move_axis,
    padded_to,
    reshape,
    take,
    with_item,
)
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, constant, expect, reduce
from mlfc.support.limits import check_folded
from mlfc.tir.dtype import Array
from mlfc.tir.expr import Expr

_MAX_DIRECT = 512
"""A longer transform is factored, if it can be, because its matrix grows as the square."""
_ROTATION_BYTES = 4 * 8


def _number(x: Tensor, what: str) -> float:
    expect(x.size == 1, f"its {what} must be a scalar")
    return float(known(x, what).item())


def _rotations(steps: Array, length: int) -> Array:
    """For each `exp(-2j * pi * steps / length)`, the real matrix that multiplies a row by it."""
    angles = 2 * np.pi / length * np.arange(length)
    # Quarter turns are made exact, so that what is zero by symmetry comes out as zero.
    cos, sin = (np.where(abs(x) < 1e-15, 0, x) for x in (np.cos(angles), np.sin(angles)))
    return np.stack([cos, -sin, sin, cos], -1).reshape(length, 2, 2).take(steps % length, 0)


def _transform(x: Tensor, bins: int) -> Tensor:
    """The first `bins` frequencies of the signals along the last axis but one."""
    *batch, length, parts = x.shape
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    direct = length <= _MAX_DIRECT or factor == 1
    check_folded("its table of rotations", length * (bins if direct else 1) * _ROTATION_BYTES)
    if direct:
        rotations = _rotations(np.outer(np.arange(length), np.arange(bins)), length)
        matrix = rotations.transpose(0, 2, 1, 3)[:, :parts].reshape(length, parts, 2 * bins)
        weights = constant(matrix, x.dtype)
        y = reduce(
            "add",
            (*batch, 2 * bins),
            (length, parts),
            lambda i, r: x[(*i[:-1], *r)] * weights[(*r, i[-1])],
        )
        return reshape(y, (*batch, bins, 2))
    # Cooley and Tukey's step: transform the columns, twiddle, and transform the rows.
    other = length // factor
    columns = _transform(move_axis(reshape(x, (*batch, factor, other, parts)), -3, -2), factor)
    twiddles = constant(_rotations(np.outer(np.arange(factor), np.arange(other)), length), x.dtype)

    def twiddled(i: Index) -> Expr:
        *outer, k, n, part = i
        real, imaginary = (columns[(*outer, n, k, p)] * twiddles[k, n, p, part] for p in (0, 1))
        return real + imaginary

    rows = _transform(compute((*batch, factor, other, 2), twiddled), other)
    return take(reshape(move_axis(rows, -3, -2), (*batch, length, 2)), len(batch), range(bins))


def _fitted(x: Tensor, length: int) -> Tensor:
    """Signals cut, or padded with zeros, to a length."""
    return padded_to(x, with_item(x.shape, x.rank - 2, length))


def _conjugate(x: Tensor) -> Tensor:
    return x * constant([1, -1][: x.shape[-1]], x.dtype)


def _two_sided(x: Tensor, length: int) -> Tensor:
    """The whole spectrum of a real signal, from its first half."""
    half = _fitted(x, length // 2 + 1)
    mirror = take(_conjugate(half), x.rank - 2, range((length - 1) // 2, 0, -1))
    return concatenate([half, mirror], x.rank - 2)


@onnx_op("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    expect(x.rank >= 2 and int(x.shape[-1]) in (1, 2), f"{x.shape} does not end in 1 or 2 parts")
    if isinstance(axis, Tensor):
        axis = int(_number(axis, "axis"))
    axis = axis_in((-2 if opset >= 20 else 1) if axis is None else axis, x.rank)
    expect(axis < x.rank - 1, "the last axis holds the parts of a number, not a signal")
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = length if dft_length is None else int(_number(dft_length, "dft_length"))
    expect(length > 0, f"its length is {length}")
    x = move_axis(x, axis, -2)
    if inverse:
        spectrum = _two_sided(x, length) if onesided else _fitted(x, length)
        y = _conjugate(_transform(_conjugate(spectrum), length)) / length
        y = take(y, y.rank - 1, range(1)) if onesided else y
    else:
        y = _transform(_fitted(x, length), length // 2 + 1 if onesided else length)
    return move_axis(y, -2, axis)


@onnx_op("STFT")
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    # Exporters leave out the axis of parts when the signal is real.
    x = reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    expect(x.rank == 3 and int(x.shape[2]) in (1, 2), f"{x.shape} is not a batch of signals")
    (batch, extent, parts), step = x.shape, int(_number(frame_step, "frame_step"))
    length = extent if window is None else window.size
    length = length if frame_length is None else int(_number(frame_length, "frame_length"))
    problem = f"frames of {length}, {step} apart, do not fit in {extent}"
    expect(step > 0 < length, problem)
    expect_at_most(length, extent, problem)
    shape = (batch, greatest((extent - length) // step + 1, 0), length, parts)
    frames = compute(shape, lambda i: x[i[0], i[1] * step + i[2], i[3]])
    if window is not None:
        frames *= reshape(window, (length, 1))
    return _transform(frames, length // 2 + 1 if onesided else length)


@onnx_op("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are equally spaced in mels, and rounded down to whole bins."""
    count = int(_number(num_mel_bins, "num_mel_bins"))
    length, rate = int(_number(dft_length, "dft_length")), _number(sample_rate, "sample_rate")
    edges = np.array([_number(x, "edges") for x in (lower_edge_hertz, upper_edge_hertz)])
    expect(min(count, length, *edges) >= 0 < rate, "its arguments must not be negative")
    check_folded("its result", (count + 2) * (length // 2 + 1) * 8)
    low, high = np.log1p(edges / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, count + 2, endpoint=False))
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.maximum(np.where(bins < centre, centre - left, right - centre), 1)
    return cast(
        constant(np.maximum(1 - abs(bins - centre) / slopes, 0)), element_type(output_datatype)
    )
