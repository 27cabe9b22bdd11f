"""Softmax and the normalisations."""

from collections.abc import Sequence

from mlfc.frontend.arguments import axis_in, expect, fitting, one_of
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.library import along, cast, exp, mean, reduce_axes, sqrt
from mlfc.relay_ir.tensor import Tensor, primitive
from mlfc.tir.dtype import FLOAT32


def _below_peak(x: Tensor, axis: int | None, opset: int) -> tuple[Tensor, Sequence[int]]:
    """Before opset 13, softmax spans every axis from `axis` on."""
    first = axis_in((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    axes = [first] if opset >= 13 else range(first, x.rank)
    return x - reduce_axes("max", x, axes), axes


@onnx_op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    shifted, axes = _below_peak(x, axis, opset)
    weights = exp(shifted)
    return weights * (1 / reduce_axes("add", weights, axes))


@onnx_op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    shifted, axes = _below_peak(x, axis, opset)
    return shifted - primitive("log", reduce_axes("add", exp(shifted), axes))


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
) -> Tensor:
    """`momentum` bears only on training, which older opsets signal by asking for more outputs."""
    one_of(training_mode or int(outputs > 1), "training_mode", 0)
    one_of(spatial, "spatial", 1)
    scale, bias, centre, variance = per_channel(x, scale, bias, centre, variance)
    return (x - centre) * (scale / sqrt(variance + epsilon)) + bias
