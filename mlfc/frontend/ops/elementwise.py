"""Arithmetic, comparisons and logic."""

import functools
import math

from mlfc.frontend.arguments import one_of
from mlfc.frontend.reader import element_type
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.library import cast, maximum, minimum, reshape, sqrt, where
from mlfc.relay_ir.tensor import Tensor, broadcast_shapes, primitive
from mlfc.tir.dtype import FLOAT8_E8M0, FLOAT32, FLOAT64, INT32, DType

_PRIMITIVES = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Neg": "neg", "Abs": "abs",
    "Sqrt": "sqrt", "Exp": "exp", "Log": "log", "Tanh": "tanh", "Erf": "erf",
    "Floor": "floor", "Ceil": "ceil", "Round": "round",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
    "Not": "not", "And": "and", "Or": "or", "Xor": "xor", "Where": "select",
}  # fmt: skip
_MAX_MULTIPLIED_POWER = 4


def _apply(name: str, *operands: Tensor) -> Tensor:
    if name == "erf" and not operands[0].dtype.is_float:
        return cast(primitive(name, cast(operands[0], FLOAT64)), operands[0].dtype)
    return primitive(name, *operands)


def _fold(name: str, *operands: Tensor) -> Tensor:
    return functools.reduce(functools.partial(primitive, name), operands)


for _op, _name in _PRIMITIVES.items():
    onnx_op(_op)(functools.partial(_apply, _name))
for _op, _name in {"Sum": "add", "Min": "min", "Max": "max"}.items():
    onnx_op(_op)(functools.partial(_fold, _name))


@onnx_op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return _fold("add", *operands) / len(operands)


@onnx_op("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@onnx_op("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@onnx_op("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@onnx_op("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return primitive("ne", x, x)


@onnx_op("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = y.value.item() if y.size == 1 and y.value is not None else math.nan
    if broadcast_shapes(x.shape, y.shape) == x.shape:
        if exponent in range(1, _MAX_MULTIPLIED_POWER + 1):
            return _fold("mul", *[x] * int(exponent))
        if exponent == 0.5 and x.dtype.is_float:
            return where(primitive("eq", x, -math.inf), math.inf, sqrt(x) + 0.0)
    if x.dtype.is_float and y.dtype == x.dtype:
        return primitive("pow", x, y)
    return cast(primitive("pow", cast(x, FLOAT64), cast(y, FLOAT64)), x.dtype)


@onnx_op("Clip")
def clip(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None, *, opset: int
) -> Tensor:
    least, greatest = FLOAT32.finite_limits if opset < 11 else (None, None)
    for name, given, default in (("max", min, least), ("min", max, greatest)):
        if (bound := default if given is None else given) is not None:
            x = primitive(name, x, reshape(bound, ()) if isinstance(bound, Tensor) else bound)
    return x


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """A cast to a float, in which what is too large becomes the largest finite value."""
    least, greatest = dtype.finite_limits
    return cast(minimum(maximum(_as_float(x), least), greatest), dtype)


def _as_float(x: Tensor) -> Tensor:
    return cast(x, FLOAT32 if x.dtype == FLOAT32 or x.dtype.bits <= 16 else FLOAT64)


def _power_of_two(x: Tensor, round_mode: str, saturate: int) -> Tensor:
    one_of(round_mode, "round_mode", "up", "down", "nearest")
    least, greatest = FLOAT8_E8M0.limits
    x = _as_float(x)
    inside = minimum(maximum(x, least), greatest)
    near = cast(cast(inside, FLOAT8_E8M0), x.dtype)
    power = where(near > inside, near * 0.5, near)
    if round_mode != "down":
        rises = inside > power if round_mode == "up" else inside >= power * 1.5
        power = where(rises, power * 2, power)
    if not saturate:
        power = where((x >= least) & (x <= greatest), power, math.nan)
    return cast(power, FLOAT8_E8M0)


def _convert(x: Tensor, dtype: DType, saturate: int, round_mode: str, opset: int) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == FLOAT8_E8M0:
        return _power_of_two(x, round_mode, saturate)
    if dtype.is_float and dtype.bits == 8 and saturate:
        if opset < 24 and dtype.encoding.endswith("fnuz"):
            x = _as_float(x)
            x = where(primitive("abs", x) < math.inf, x, math.nan)
        return saturated(x, dtype)
    if dtype.bits < 8 and not dtype.is_float and x.dtype.is_float:
        # ONNX leaves a float that does not fit undefined. Its reference makes it zero.
        x, (least, greatest) = cast(x, INT32), dtype.limits
        x = where((x >= least) & (x <= greatest), x, 0)
    return cast(x, dtype)


@onnx_op("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int) -> Tensor:
    return _convert(x, element_type(to), saturate, round_mode, opset)


@onnx_op("CastLike")
def cast_like(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", opset: int
) -> Tensor:
    return _convert(x, like.dtype, saturate, round_mode, opset)
