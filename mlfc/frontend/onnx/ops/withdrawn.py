"""The experimental operators that ONNX has withdrawn, and that onnxruntime still runs."""

from collections.abc import Sequence
from typing import Any

from mlfc.frontend.onnx.ops import normalization
from mlfc.frontend.onnx.ops.activation import softplus
from mlfc.frontend.onnx.ops.contributed import contributed, of_floats, standard
from mlfc.frontend.onnx.ops.operands import expect_at_most
from mlfc.frontend.onnx.registry import apply_definition, definition_of, onnx_op
from mlfc.relay_ir.tensors.dim import capacity
from mlfc.relay_ir.tensors.operations import mean, sqrt
from mlfc.relay_ir.tensors.tensor import Tensor, constant, expect, primitive
from mlfc.tir.dtype import FLOAT32

_NEW_NORMALIZATION = definition_of("", "MeanVarianceNormalization")


@contributed("Affine", domain="")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return of_floats(x) * alpha + beta


@contributed("Scale", domain="")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return of_floats(x) * scale


@contributed("ImageScaler", domain="")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    y = of_floats(x) * scale
    return y + normalization.per_channel(x, constant(bias, x.dtype))[0] if bias else y


@contributed("ScaledTanh", domain="")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return primitive("tanh", of_floats(x) * beta) * alpha


@contributed("ParametricSoftplus", domain="")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return softplus(of_floats(x) * beta) * alpha


@contributed("Crop", domain="")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is the result's height and width."""
    expect(x.rank == 4, f"{x.shape} is not a batch of images")
    fits = len(border) == 4 and len(scale) in (0, 2) and min(*border, *scale) >= 0
    expect(fits, "it needs four borders and at most two sizes, none of them negative")
    left, top, right, bottom = border
    for n, (before, after) in enumerate([(top, bottom), (left, right)]):
        extent = x.shape[2 + n]
        expect_at_most(before + max(after, *scale[n : n + 1], 0), extent, "the image is too small")
        x = standard(
            "Slice",
            x,
            [before],
            [before + scale[n] if scale else -after or capacity(extent)],
            [2 + n],
        )
    return x


@contributed("DynamicSlice", domain="")
def dynamic_slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> Tensor:
    positions = (y.dtype for y in (starts, ends, axes) if y)
    expect(all(dtype.kind == "int" for dtype in positions), "its positions must be integers")
    return standard("Slice", x, starts, ends, axes)


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, opset: int, **attributes: Any) -> Any:
    """The name is that of a standard operator from opset 9 on."""
    definition = _old_normalization if opset < 9 else _NEW_NORMALIZATION
    assert definition
    return apply_definition(definition, [x], attributes, opset=opset, outputs=1)


def _old_normalization(
    x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    expect(isinstance(x, Tensor) and x.dtype == FLOAT32, "its input must be float32")
    axes = [n for n in range(x.rank) if across_channels or n != 1]
    deviation = x - mean(x, axes)
    return deviation / sqrt(mean(deviation * deviation, axes)) if normalize_variance else deviation
