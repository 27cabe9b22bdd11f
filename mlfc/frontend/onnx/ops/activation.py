"""Activation functions."""

import math

from mlfc.frontend.common.arguments import fitting, one_of
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import cast, exp, maximum, minimum, where
from mlfc.relay_ir.tensors.tensor import Tensor, elementwise, primitive
from mlfc.tir.dtype import FLOAT64
from mlfc.tir.expr import Expr, op

_TAIL = (
    *(0.09964087, 0.1012345, 0.08395974, 0.111924246),
    *(0.012342761, 0.07410467, 0.04663488, -0.029841894),
)
"""A minimax fit to the normal tail over its Gaussian factor, within 5e-7 relatively up to 14."""


@onnx_op("Relu")
def relu(x: Tensor) -> Tensor:
    """`x`, with zero in place of what is negative."""
    return maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    """`x`, with a slope of `alpha` below zero."""
    return where(x < 0, x * alpha, x)


@onnx_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * fitting(slope, x), x)


@onnx_op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    """The logistic function, which rises from 0 to 1."""
    return 1 / (1 + exp(-x))


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """The line `alpha * x + beta`, clamped between 0 and 1."""
    return minimum(maximum(x * alpha + beta, 0), 1)


@onnx_op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    """`x` times a ramp that rises from 0 at -3 to 1 at 3."""
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or its tanh approximation.

    Avoids `1 + erf` and `1 + tanh`, which in float32 cancel to noise below about -3.
    """
    if one_of(approximate, "approximate", "none", "tanh") == "tanh":
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    if x.dtype == FLOAT64:
        return x * 0.5 * (primitive("erf", x * math.sqrt(0.5)) + 1)
    return x * elementwise(_normal_distribution, x)


def _normal_distribution(x: Expr) -> Expr:
    t = 4 / (op("abs", x) + 4)
    ratio = t * _TAIL[-1]
    for coefficient in reversed(_TAIL[:-1]):
        ratio = (ratio + coefficient) * t
    tail = op("exp", x * x * -0.5) * ratio
    return op("select", x < 0, tail, 1 - tail)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x` where it exceeds `alpha`, and zero elsewhere."""
    return where(x > alpha, x, 0)


def _exp_minus_one(x: Tensor) -> Tensor:
    """As accurate near zero as `expm1` is, but from primitives that vectorise."""
    return primitive("tanh", x * 0.5) * (exp(x) + 1)


@onnx_op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x`, but `alpha * (exp(x) - 1)` below zero."""
    return where(x < 0, _exp_minus_one(x) * alpha, x)


@onnx_op("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@onnx_op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, _exp_minus_one(x / alpha) * alpha, x)


@onnx_op("Softplus")
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    return maximum(x, 0) + primitive("log1p", exp(-primitive("abs", x)))


@onnx_op("Softsign")
def softsign(x: Tensor) -> Tensor:
    """A rational curve that rises from -1 to 1."""
    return x / (1 + primitive("abs", x))


@onnx_op("Mish")
def mish(x: Tensor) -> Tensor:
    # tanh(softplus(x)) is a ratio of polynomials in exp(x), and rounds to 1 well before 40.
    power = exp(minimum(x, 40))
    above = power * (power + 2)
    return x * (above / (above + 2))


@onnx_op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x` gated by its own sigmoid, which is SiLU when `alpha` is 1."""
    return x * sigmoid(x * alpha)


@onnx_op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype.is_float else cast(x, FLOAT64)
    return cast(where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)), x.dtype)
