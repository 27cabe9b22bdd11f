"""The activation functions of floats that several formats have."""

import math

from mlfc.relay_ir.tensors.operations import exp, maximum, minimum, where
from mlfc.relay_ir.tensors.tensor import Tensor, elementwise, primitive
from mlfc.tir.dtype import FLOAT64
from mlfc.tir.expr import Expr, op

NORMAL_TAIL = (
    *(0.09964087, 0.1012345, 0.08395974, 0.111924246),
    *(0.012342761, 0.07410467, 0.04663488, -0.029841894),
)
"""A minimax fit to the normal tail over its Gaussian factor, within 5e-7 relatively up to 14."""


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    """`x`, with a slope of `alpha` below zero."""
    return where(x < 0, x * alpha, x)


def sigmoid(x: Tensor) -> Tensor:
    """The logistic function, which rises from 0 to 1."""
    return 1 / (1 + exp(-x))


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """The line `alpha * x + beta`, clamped between 0 and 1."""
    return minimum(maximum(x * alpha + beta, 0), 1)


def hard_swish(x: Tensor) -> Tensor:
    """`x` times a ramp that rises from 0 at -3 to 1 at 3."""
    return x * hard_sigmoid(x, alpha=1 / 6)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or its tanh approximation.

    Avoids `1 + erf` and `1 + tanh`, which in float32 cancel to noise below about -3.
    """
    if approximate:
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    if x.dtype == FLOAT64:
        return x * 0.5 * (primitive("erf", x * math.sqrt(0.5)) + 1)
    return x * elementwise(normal_distribution, x)


def normal_distribution(x: Expr) -> Expr:
    """The share of a standard normal distribution that lies below `x`."""
    t = 4 / (op("abs", x) + 4)
    ratio = t * NORMAL_TAIL[-1]
    for coefficient in reversed(NORMAL_TAIL[:-1]):
        ratio = (ratio + coefficient) * t
    tail = op("exp", x * x * -0.5) * ratio
    return op("select", x < 0, tail, 1 - tail)


def exp_minus_one(x: Tensor) -> Tensor:
    """As accurate near zero as `expm1` is, but from primitives that vectorise."""
    return primitive("tanh", x * 0.5) * (exp(x) + 1)


def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x`, but `alpha * (exp(x) - 1)` below zero."""
    return where(x < 0, exp_minus_one(x) * alpha, x)
