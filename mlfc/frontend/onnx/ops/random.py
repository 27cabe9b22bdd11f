"""Random operators. A compiled model keeps no state, so its noise is the same in every run."""

import hashlib
import logging
import math
from collections.abc import Sequence
from typing import NoReturn

from mlfc.errors import UnsupportedError
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, current_builder, full
from mlfc.tir.dtype import FLOAT32, DType
from mlfc.tir.expr import Expr, cast, const, op

log = logging.getLogger("mlfc")

_WORD = DType("uint", 32)


def _refuse() -> NoReturn:
    raise UnsupportedError(
        "its result is random, and a compiled model keeps no state; "
        "draw the values outside the model, and export it with them as an input"
    )


def _filled(value: float, like: Tensor | None, shape: Sequence[int], dtype: int | None) -> Tensor:
    default = FLOAT32 if like is None else like.dtype
    return full(
        shape if like is None else like.shape,
        value,
        default if dtype is None else element_type(dtype),
    )


def _mixed(word: Expr) -> Expr:
    """MurmurHash3's finaliser: each bit of the result depends on every bit of the word."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        word = op("xor", word, op("shr", word, shift)) * const(factor, _WORD)
    return word


def _uniform(key: str, index: Index) -> Expr:
    """A number between 0 and 1, both excluded, that the key and the position settle."""
    word = const(int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "little"), _WORD)
    for position in index:
        word = _mixed(word + cast(position, _WORD))
    return (cast(op("shr", word, 9), FLOAT32) + 0.5) * 2.0**-23


def _standard_normal(key: str, index: Index) -> Expr:
    """Box and Muller's transform."""
    radius = op("sqrt", op("log", _uniform(f"{key} radius", index)) * -2.0)
    return radius * op("cos", _uniform(f"{key} angle", index) * math.tau)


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
    means = _filled(mean, like, shape, dtype)
    if scale == 0:
        return means
    name = current_builder().origin.name
    log.warning("the node %r gives the same noise in every run", name)

    def element(i: Index) -> Expr:
        place = (*(number[()] for number in current_builder().iterations), *i)
        return cast(_standard_normal(f"{name} {seed}", place) * scale + mean, means.dtype)

    return compute(means.shape, element)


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
