"""Activation functions."""

import math

from mlfc.frontend.arguments import fitting, one_of
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.library import exp, maximum, minimum, where
from mlfc.relay_ir.tensor import Tensor, primitive


@onnx_op("Relu")
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@onnx_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * fitting(slope, x), x)


@onnx_op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return minimum(maximum(x * alpha + beta, 0), 1)


@onnx_op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if one_of(approximate, "approximate", "none", "tanh") == "none":
        step = primitive("erf", x * math.sqrt(0.5))
    else:
        step = primitive("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    return x * 0.5 * (step + 1)
