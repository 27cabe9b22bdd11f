"""Which operands a definition may combine, and in which type. No number changes on the way."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlfc.errors import ModelError
from mlfc.tir.dtype import BOOL, FLOAT32, FLOAT64, INDEX, INT64, UINT8, DType
from mlfc.tir.expr import Expr, Operand, Symbolic, as_expr, cast, op
from mlfc.tir.stage import Axis, analyzer_over

_MAX_MULTIPLIED_POWER = 4
_NUMBERS = {"float", "int", "uint", "index"}
_KINDS = {
    ("add", "sub", "mul", "neg", "floordiv", "mod", "abs", "pow"): ("numbers", _NUMBERS),
    ("div",): ("floats or integers", {"float", "int", "uint"}),
    ("and", "or", "not"): ("booleans or integers", {"bool", "int", "uint", "index"}),
    ("exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos"): ("floats", {"float"}),
}


def as_number(value: Any) -> Any:
    """An operand that is no tensor or element. A NumPy scalar keeps its type, for comparisons."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    if not isinstance(value, int | float | np.generic):
        raise ModelError(f"an operand is a {type(value).__name__}; make it a tensor with constant")
    return value


def truth(value: Operand) -> Expr:
    """An operand as a condition. As in NumPy, a number is true unless it is zero."""
    if not isinstance(value, Expr):
        return as_expr(bool(as_number(value)), BOOL)
    return value if value.dtype == BOOL else compare("ne", value, 0)


def primitive_for(name: str, dtype: DType) -> str:
    """The primitive or reducer that gives NumPy's result in the type, if there is one."""
    if (name, dtype) == ("mul", BOOL):
        return "and"
    for names, (described, kinds) in _KINDS.items():
        if name in names and dtype.kind not in kinds:
            raise ModelError(f"{name} takes {described}, not {dtype}; convert with cast")
    return name


def calculate(name: str, *operands: Operand) -> Expr:
    """A primitive of operands that have one type."""
    values = _in_one_type(operands, INDEX)
    dtype = values[0].dtype
    if (
        name == "div"
        and not dtype.is_float
        and any(isinstance(x, float | np.floating) for x in operands)
    ):
        raise ModelError(f"{dtype} and a float would divide as integers; convert with cast")
    if name == "abs" and dtype == INDEX:
        return op("max", op("max", values[0], -values[0]), 0)
    if name == "floordiv" and dtype.is_float:
        return _floored_quotient(*values)
    return op(primitive_for(name, dtype), *values)


def _floored_quotient(a: Expr, b: Expr) -> Expr:
    """It agrees with `%`, as the floor of the rounded quotient would not."""
    rest = op("rem", a, b)
    whole = op("round", (a - rest) / b)
    is_above = op("ne", rest, 0) & op("ne", rest < 0, b < 0)
    return op("select", op("eq", b, 0), a / b, op("select", is_above, whole - 1, whole))


def power(base: Operand, exponent: Operand) -> Expr:
    """`base ** exponent`. That of integers is exact, and wraps as their products do."""
    x, y = _in_one_type((base, exponent), INDEX)
    primitive_for("pow", x.dtype)
    number = None if isinstance(exponent, Expr | Symbolic) else exponent
    if x.dtype.is_float:
        if number and number in range(1, _MAX_MULTIPLIED_POWER + 1):
            return _multiplied(x, int(number))
        return op("sqrt", x) if number == 0.5 else op("pow", x, y)
    if any(isinstance(value, float | np.floating) for value in (base, exponent)):
        raise ModelError(f"{x.dtype} and a float would give an integer power; convert with cast")
    if number is None:
        return _integer_power(*(cast(z, INT64) if z.dtype == INDEX else z for z in (x, y)))
    if number < 0:
        raise ModelError(f"{x.dtype} cannot hold a negative power; convert with cast")
    return _multiplied(x, int(number))


def _multiplied(x: Expr, count: int) -> Expr:
    if count < 2:
        return x if count else as_expr(1, x.dtype)
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By squaring. A negative power truncates, as `/` does."""
    result, square = as_expr(1, x.dtype), x
    for bit in range(x.dtype.bits - x.dtype.is_signed):
        result = result * op("select", op("ne", op("and", y, 1 << bit), 0), square, 1)
        square = square * square
    if not x.dtype.is_signed:
        return result
    inverse = op("div", as_expr(1, x.dtype), x)
    is_odd = op("ne", op("and", y, 1), 0)
    return op("guard", y < 0, op("select", is_odd, inverse, inverse * inverse), result)


def choose(name: str, condition: Operand, a: Operand, b: Operand) -> Expr:
    """`a` or `b` in one type, as the primitive `select` or `guard` picks by the condition."""
    default = BOOL if isinstance(a, bool) and isinstance(b, bool) else INT64
    return op(name, truth(condition), *_in_one_type((a, b), default))


def compare(name: str, *operands: Operand) -> Expr:
    """A comparison, in the type to which NumPy would promote the operands."""
    values = list(map(_typed, operands))
    dtypes = {x.dtype for x in values if isinstance(x, Expr)} or {INDEX}
    for at, value in enumerate(values):
        if not all(_holds(dtype, value) for dtype in dtypes):
            # A whole number beyond the type's range could round to one within it.
            values[at] = math.copysign(math.inf, value) if isinstance(value, int) else value
            dtypes = dtypes | {FLOAT64}
    common, *others = dtypes
    if others:
        common = DType.of(np.result_type(*(x.numpy for x in dtypes)))
        if common.is_float and not any(x.is_float for x in dtypes):
            raise ModelError("no type holds both uint64 and signed integers; convert with cast")
    elif common == BOOL and name not in ("eq", "ne"):
        common = UINT8
    a, b = (cast(as_expr(x, common), common) for x in values)
    if common == INDEX and name in ("eq", "ne"):
        # At an end of its range it is an inequality, and so can prove that a read is in range.
        gap = a - b
        low, high = analyzer_over(x for x in gap.vars if isinstance(x, Axis)).bounds(gap)
        if 0 in (low, high):
            same = gap <= 0 if low == 0 else gap >= 0
            return same if name == "eq" else ~same
    return op(name, a, b)


def _typed(value: Any) -> Operand:
    if isinstance(value, np.generic):
        return as_expr(value.item(), DType.of(value.dtype))
    operand: Operand = value.expr if isinstance(value, Symbolic) else value
    return operand


def _holds(dtype: DType, value: Operand) -> bool:
    """Whether a Python number keeps its value in the type, but for a float's rounding."""
    if isinstance(value, Expr | Symbolic) or dtype.is_float:
        return True
    least, greatest = dtype.limits
    return least <= value <= greatest and value == int(value)


def _in_one_type(operands: Sequence[Operand], default: DType) -> list[Expr]:
    operands = [x.item() if isinstance(x, np.generic) else x for x in operands]
    dtypes = {x.dtype for x in operands if isinstance(x, Expr)}
    if len(dtypes) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise ModelError(f"the operands have different types: {names}; convert with cast")
    (dtype,) = dtypes or {FLOAT32 if any(isinstance(x, float) for x in operands) else default}
    for value in operands:
        if not _holds(dtype, value):
            raise ModelError(f"{dtype} cannot hold {value}; convert the other operand with cast")
    return [as_expr(x, dtype) for x in operands]
