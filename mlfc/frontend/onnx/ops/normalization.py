"""Softmax and the normalisations."""

import math
from collections.abc import Sequence

from onnx import TensorProto

from mlfc.frontend.common.arguments import axes_in, axis_in, expect, fitting, one_of
from mlfc.frontend.onnx.ops.pooling import lp_norm
from mlfc.frontend.onnx.ops.reduction import arg_extreme
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.frontend.onnx.window import make_window
from mlfc.relay_ir.tensors.operations import (
    along,
    cast,
    exp,
    mean,
    reduce_axes,
    reshape,
    sqrt,
    where,
    with_item,
)
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, primitive, reduce
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, FLOAT64, INT64
from mlfc.tir.expr import Expr


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> range:
    """Before opset 13, softmax spans every axis from `axis` on."""
    first = axis_in((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    return range(first, first + 1 if opset >= 13 else x.rank)


def _below_peak(x: Tensor, axis: int | None, opset: int) -> tuple[Tensor, Sequence[int]]:
    axes = _softmax_axes(x, axis, opset)
    return x - reduce_axes("max", x, axes), axes


@onnx_op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    shifted, axes = _below_peak(x, axis, opset)
    weights = exp(shifted)
    return weights * (1 / reduce_axes("add", weights, axes))


@onnx_op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    shifted, axes = _below_peak(x, axis, opset)
    # The peak adds exactly 1, which would swallow the terms on which its own result depends.
    is_peak = primitive("eq", shifted, 0)
    others = reduce_axes("add", where(is_peak, 0, exp(shifted)), axes)
    ties = reduce_axes("add", cast(is_peak, x.dtype), axes) - 1
    return shifted - primitive("log1p", others + ties)


@onnx_op("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    if 0 in x.shape:
        return x
    extent = math.prod(x.shape[n] for n in axes)
    rows = reshape(x, (*x.shape[: axes.start], extent, *x.shape[axes.stop :]))
    places = along(compute([extent], lambda i: expr.cast(i[0], INT64)), axes.start, rows.rank)
    is_first_peak = primitive("eq", places, arg_extreme("argmax", rows, axis=axes.start))
    return reshape(cast(is_first_peak, x.dtype), x.shape)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in the type in which to take its statistics. That may be wider than what is asked."""
    return cast(x, FLOAT64) if stash_type == TensorProto.DOUBLE else x


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with zero mean and unit variance, its mean, and its inverse standard deviation."""
    centre = mean(x, axes)
    # Each use has its own subtraction, which is cheaper to repeat than to store.
    deviation = x - centre
    scale = 1 / sqrt(mean(deviation * deviation, axes) + epsilon)
    return (x - centre) * scale, centre, scale


@onnx_op("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    one_of(stash_type, "stash_type", 1)
    y, centre, inverse = standardize(x, range(axis_in(axis, x.rank), x.rank), epsilon)
    y *= fitting(scale, x)
    if bias is not None:
        y += fitting(bias, x)
    return y, cast(centre, FLOAT32), cast(inverse, FLOAT32)


@onnx_op("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    x = _stashed(x, stash_type)
    inverse = 1 / sqrt(mean(x * x, range(axis_in(axis, x.rank), x.rank)) + epsilon)
    return cast(x * inverse, scale.dtype) * fitting(scale, x)


def per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """A batch of scalars counts as having one channel."""
    expect(x.rank > 0, "its input has no channel axis")
    channels = x.shape[1] if x.rank > 1 else 1
    for vector in vectors:
        expect(vector.shape == (channels,), f"{channels} channels cannot use {vector.shape}")
    return [along(cast(vector, x.dtype), min(1, x.rank - 1), x.rank) for vector in vectors]


@onnx_op("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    scale, bias = per_channel(x, scale, bias)
    return standardize(x, range(2, x.rank), epsilon)[0] * scale + bias


@onnx_op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    outputs: int,
) -> Sequence[Tensor]:
    """Before opset 14, a node is training if it has more outputs than one."""
    parameters = scale, bias, centre, variance
    if spatial:
        scale, bias, centre, variance = per_channel(x, *parameters)
    else:
        expect({p.shape for p in parameters} == {x.shape[1:]}, "its parameters are not per element")
    statistics = []
    if training_mode or outputs > 1:
        axes = [0, *range(2, x.rank)] if spatial else [0]
        centre = mean(x, axes)
        deviation = x - centre
        variance = mean(deviation * deviation, axes)
        for old, new in zip(parameters[2:], (centre, variance), strict=True):
            new = cast(reshape(new, old.shape), old.dtype)
            statistics.append(old * momentum + new * (1 - momentum))
        statistics.append(reshape(centre, parameters[2].shape))
    return (x - centre) * (scale / sqrt(variance + epsilon)) + bias, *statistics


@onnx_op("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    """Before opset 21, the scale and the bias are per group."""
    expect(
        x.rank > 1 and num_groups > 0 and x.shape[1] % num_groups == 0,
        f"{x.shape} does not have {num_groups} groups of channels",
    )
    groups = reshape(x, with_item(x.shape, 1, num_groups, x.shape[1] // num_groups))
    y = standardize(_stashed(groups, stash_type), range(2, groups.rank), epsilon)[0]
    y = reshape(cast(y, x.dtype), x.shape if opset >= 21 else y.shape)
    scale, bias = per_channel(y, scale, bias)
    return reshape(y * scale + bias, x.shape)


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    axes = axes_in(axes, x.rank) or range(x.rank)
    deviation = x - mean(x, axes)
    return deviation / (sqrt(mean(deviation * deviation, axes)) + epsilon)


@onnx_op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    axes = [axis_in(axis, x.rank)]
    # Dividing by the peak first keeps the sum from overflowing or vanishing.
    peak = reduce_axes("max", primitive("abs", x), axes)
    x /= where((peak > 0) & (peak < math.inf), peak, 1)
    norm = lp_norm(x, one_of(p, "p", 1, 2), lambda powers: reduce_axes("add", powers, axes))
    return x / where(primitive("eq", norm, 0), 1, norm)


@onnx_op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    expect(x.rank > 1, "its input has no channel axis")
    window = make_window(x.shape[1:2], [size], None, None, None, "SAME_UPPER")

    def square(i: Index, r: Index) -> Expr:
        neighbour = x[with_item(i, 1, *window.source(i[1:2], r))]
        return neighbour * neighbour

    squares = reduce("add", x.shape, [size], square, lambda i, r: window.inside(i[1:2], r))
    base = squares * (alpha / size) + bias
    # Nearly every model has the default, and square roots vectorise.
    return x / (sqrt(base) * sqrt(sqrt(base)) if beta == 0.75 else primitive("pow", base, beta))
