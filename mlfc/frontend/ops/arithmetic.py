"""Remainders, signs, and operators on bits."""

import math
from functools import partial

from mlfc.frontend.arguments import expect, one_of
from mlfc.frontend.reader import element_type
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.library import cast, where
from mlfc.relay_ir.tensor import Tensor, elementwise, full, primitive
from mlfc.tir.dtype import BOOL
from mlfc.tir.expr import op

_PRIMITIVES = {
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not",
    "Expm1": "expm1", "Log1p": "log1p",
}  # fmt: skip

for _op, _name in _PRIMITIVES.items():
    onnx_op(_op)(partial(primitive, _name))


@onnx_op("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return primitive("rem" if one_of(fmod, "fmod", 0, 1) else "mod", a, b)


@onnx_op("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    left = one_of(direction, "direction", "LEFT", "RIGHT") == "LEFT"
    return primitive("shl" if left else "shr", x, count)


@onnx_op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    expect(dtype.bits == x.dtype.bits, f"{x.dtype} and {dtype} differ in width")
    if BOOL in (dtype, x.dtype):
        return cast(x, dtype)
    return elementwise(lambda value: op("bitcast", value, dtype=dtype), x)


@onnx_op("Sign")
def sign(x: Tensor) -> Tensor:
    return where(primitive("ne", x, x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


@onnx_op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    found = full(x.shape, False, BOOL)
    for wanted, infinity in ((detect_negative, -math.inf), (detect_positive, math.inf)):
        if wanted:
            found |= primitive("eq", x, infinity)
    return found
