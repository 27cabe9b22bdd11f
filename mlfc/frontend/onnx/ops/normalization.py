"""Softmax and the normalisations."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from onnx import TensorProto

from mlfc.frontend.common.arguments import axes_in, axis_in, fitting, one_of
from mlfc.frontend.onnx.ops.reduction import arg_extreme
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.nn.normalization import (
    batch_normalize,
    local_response_normalize,
    lp_normalize,
    mean_variance_normalize,
    moments,
    rms_normalize,
    standardize,
    standardize_groups,
)
from mlfc.relay_ir.tensors.nn.softmax import log_softmax, softmax
from mlfc.relay_ir.tensors.operations import along, cast, reshape, with_sizes
from mlfc.relay_ir.tensors.tensor import Tensor, compute, expect, primitive
from mlfc.tir import expr
from mlfc.tir.dtype import FLOAT32, FLOAT64, INT64, DType


def softmax_axes(x: Tensor, axis: int | None, opset: int) -> range:
    """The axes that a softmax spans: before opset 13, every one from `axis` on."""
    first = axis_in((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    return range(first, first + 1 if opset >= 13 else x.rank)


def _along_axis(
    function: Callable[[Tensor, range], Tensor], x: Tensor, *, axis: int | None = None, opset: int
) -> Tensor:
    return function(x, softmax_axes(x, axis, opset))


onnx_op("Softmax")(partial(_along_axis, softmax))
onnx_op("LogSoftmax")(partial(_along_axis, log_softmax))


@onnx_op("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    if 0 in x.shape:
        return x
    extent = math.prod(x.shape[n] for n in axes)
    rows = reshape(x, (*x.shape[: axes.start], extent, *x.shape[axes.stop :]))
    places = along(compute([extent], lambda i: expr.cast(i[0], INT64)), axes.start, rows.rank)
    is_first_peak = primitive("eq", places, arg_extreme("argmax", rows, axis=axes.start))
    return reshape(cast(is_first_peak, x.dtype), x.shape)


def _precision(x: Tensor, stash_type: int) -> DType:
    """The type in which to take the statistics of `x`. That may be wider than what is asked."""
    return FLOAT64 if stash_type == TensorProto.DOUBLE else x.dtype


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
    """`x` standardised from `axis` on, scaled and shifted; its mean; its inverse deviation."""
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
    """`x` over its root mean square from `axis` on, times `scale` and in its type."""
    axes = range(axis_in(axis, x.rank), x.rank)
    y = rms_normalize(cast(x, _precision(x, stash_type)), axes, epsilon)
    return cast(y, scale.dtype) * fitting(scale, x)


def per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """The vectors, shaped to broadcast over the channels of `x`. A batch of scalars has one."""
    expect(x.rank > 0, "its input has no channel axis")
    channels = x.shape[1] if x.rank > 1 else 1
    vectors = tuple(with_sizes(vector, {0: channels}) for vector in vectors)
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
        each = [with_sizes(p, dict(enumerate(x.shape[1:]))) for p in parameters]
        expect({p.shape for p in each} == {x.shape[1:]}, "its parameters are not per element")
        scale, bias, centre, variance = each
    statistics = []
    if training_mode or outputs > 1:
        centre, variance = moments(x, [0, *range(2, x.rank)] if spatial else [0])
        for old, new in zip(parameters[2:], (centre, variance), strict=True):
            new = cast(reshape(new, old.shape), old.dtype)
            statistics.append(old * momentum + new * (1 - momentum))
        statistics.append(reshape(centre, parameters[2].shape))
    return batch_normalize(x, scale, bias, centre, variance, epsilon), *statistics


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
    y = standardize_groups(x, num_groups, epsilon, _precision(x, stash_type))
    y = reshape(y, x.shape) if opset >= 21 else y
    scale, bias = per_channel(y, scale, bias)
    return reshape(y * scale + bias, x.shape)


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    return mean_variance_normalize(x, axes_in(axes, x.rank) or range(x.rank), epsilon)


@onnx_op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return lp_normalize(x, [axis_in(axis, x.rank)], one_of(p, "p", 1, 2))


@onnx_op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    return local_response_normalize(x, size, alpha, beta, bias)
