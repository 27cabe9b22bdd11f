"""One step of an optimiser. Inputs and outputs list each kind of tensor for every parameter."""

from collections.abc import Callable, Sequence

from mlfc.frontend.common.arguments import one_of
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.operations import cast, reshape, sqrt, where
from mlfc.relay_ir.tensors.tensor import Tensor, expect, primitive

_DOMAIN = "ai.onnx.preview.training"


def _update_each(
    update: Callable[..., Sequence[Tensor]],
    rate: Tensor,
    count: Tensor,
    tensors: Sequence[Tensor],
    kinds: int,
) -> list[Tensor]:
    expect(len(tensors) % kinds == 0, f"it needs {kinds} tensors for each parameter")
    parameters = len(tensors) // kinds
    results = [
        update(
            *(cast(reshape(x, ()), tensors[n].dtype) for x in (rate, count)),
            *tensors[n::parameters],
        )
        for n in range(parameters)
    ]
    return [x for kind in zip(*results, strict=True) for x in kind]


@onnx_op("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    def update(r: Tensor, t: Tensor, x: Tensor, g: Tensor, h: Tensor) -> list[Tensor]:
        g += x * norm_coefficient
        h += g * g
        return [x - r / (1 + t * decay_factor) * g / (sqrt(h) + epsilon), h]

    return _update_each(update, rate, count, tensors, 3)


@onnx_op("Momentum", domain=_DOMAIN)
def momentum(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    one_of(mode, "mode", "standard", "nesterov")

    def update(r: Tensor, t: Tensor, x: Tensor, g: Tensor, v: Tensor) -> list[Tensor]:
        g += x * norm_coefficient
        v = v * alpha + where(t > 0, g * beta, g)
        return [x - r * (v if mode == "standard" else g + v * alpha), v]

    return _update_each(update, rate, count, tensors, 3)


@onnx_op("Adam", domain=_DOMAIN)
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    def update(r: Tensor, t: Tensor, x: Tensor, g: Tensor, v: Tensor, h: Tensor) -> list[Tensor]:
        g += x * norm_coefficient
        v, h = v * alpha + g * (1 - alpha), h * beta + g * g * (1 - beta)
        unbiased = r * sqrt(1 - primitive("pow", beta, t)) / (1 - primitive("pow", alpha, t))
        x -= where(t > 0, unbiased, r) * v / (sqrt(h) + epsilon)
        return [x * (1 - norm_coefficient_post), v, h]

    return _update_each(update, rate, count, tensors, 4)
