"""Random operators. A compiled model has no generator, so only those without spread compile."""

from collections.abc import Sequence
from typing import NoReturn

from mlfc.errors import UnsupportedError
from mlfc.frontend.reader import element_type
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.tensor import Tensor, full
from mlfc.tir.dtype import FLOAT32


def _refuse() -> NoReturn:
    raise UnsupportedError(
        "its result is random, and a compiled model has no generator; "
        "draw the values outside the model, and export it with them as an input"
    )


def _filled(value: float, like: Tensor | None, shape: Sequence[int], dtype: int | None) -> Tensor:
    default = FLOAT32 if like is None else like.dtype
    return full(
        shape if like is None else like.shape,
        value,
        default if dtype is None else element_type(dtype),
    )


@onnx_op("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Tensor | None = None,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    shape: Sequence[int] = (),
) -> Tensor:
    return _filled(mean, like, shape, dtype) if scale == 0 else _refuse()


@onnx_op("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Tensor | None = None,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float = 0.0,
    shape: Sequence[int] = (),
) -> Tensor:
    return _filled(low, like, shape, dtype) if low == high else _refuse()


@onnx_op("Bernoulli", "Multinomial")
def draw(x: Tensor, *, dtype: int = 0, sample_size: int = 1, seed: float = 0.0) -> Tensor:
    _refuse()
