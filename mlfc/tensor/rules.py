"""Which operands a definition may combine, and in which type. No number changes on the way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlfc.errors import ModelError
from mlfc.tir.dtype import BOOL, FLOAT32, FLOAT64, INDEX, INT64, UINT8, DType
from mlfc.tir.expr import Expr, Operand, Symbolic, as_expr, cast, op
from mlfc.tir.stage import Axis, analyzer_over

_KINDS = {
    ("add", "sub", "mul", "neg", "floordiv", "mod"): ("numbers", {"float", "int", "uint", "index"}),
    ("div",): ("floats or integers", {"float", "int", "uint"}),
    ("and", "or", "not"): ("booleans or integers", {"bool", "int", "uint", "index"}),
    ("exp", "log", "sqrt", "tanh", "erf", "floor"): ("floats", {"float"}),
}


def as_number(value: Any) -> int | float:
    """An operand that is no tensor or element, as a Python number."""
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, int | float):
        raise ModelError(f"an operand is a {type(value).__name__}; make it a tensor with constant")
    return value


def as_index(value: Any) -> Expr:
    """What stands between a tensor's brackets."""
    if isinstance(value, int | np.integer | Symbolic) or getattr(value, "dtype", None) == INDEX:
        return as_expr(value)
    raise ModelError(
        "a tensor takes whole numbers and indices in its brackets; make an index of an element "
        "with position, and a slice with compute"
    )


def truth(value: Operand) -> Expr:
    """As in NumPy, a number is true unless it is zero."""
    if not isinstance(value, Expr):
        return as_expr(bool(as_number(value)), BOOL)
    return value if value.dtype == BOOL else compare("ne", value, 0)


def check_type(name: str, dtype: DType) -> None:
    """Refuse a primitive on a type in which it would not give NumPy's result."""
    for names, (described, kinds) in _KINDS.items():
        if name in names and dtype.kind not in kinds:
            raise ModelError(f"{name} takes {described}, not {dtype}; convert with cast")


def calculate(name: str, *operands: Operand) -> Expr:
    """A primitive of operands that have one type."""
    values = _in_one_type(operands, INDEX)
    check_type(name, values[0].dtype)
    return op(name, *values)


def choose(name: str, condition: Operand, a: Operand, b: Operand) -> Expr:
    """`a` or `b` in one type, as the primitive `select` or `guard` picks by the condition."""
    return op(name, truth(condition), *_in_one_type((a, b), INT64))


def compare(name: str, *operands: Operand) -> Expr:
    """A comparison, in the type to which NumPy would promote the operands."""
    values = [x.expr if isinstance(x, Symbolic) else x for x in operands]
    dtypes = {x.dtype for x in values if isinstance(x, Expr)} or {INDEX}
    dtypes |= {FLOAT64 for x in values for dtype in dtypes if not _holds(dtype, x)}
    common, *others = dtypes
    if others:
        common = DType.of(np.result_type(*(x.numpy for x in dtypes)))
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


def _holds(dtype: DType, value: Operand) -> bool:
    """Whether a Python number keeps its value in the type, but for a float's rounding."""
    if isinstance(value, Expr | Symbolic) or dtype.is_float:
        return True
    least, greatest = dtype.limits
    return least <= value <= greatest and value == int(value)


def _in_one_type(operands: Sequence[Operand], default: DType) -> list[Expr]:
    dtypes = {x.dtype for x in operands if isinstance(x, Expr)}
    if len(dtypes) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise ModelError(f"the operands have different types: {names}; convert with cast")
    (dtype,) = dtypes or {FLOAT32 if any(isinstance(x, float) for x in operands) else default}
    for value in operands:
        if not _holds(dtype, value):
            raise ModelError(f"{dtype} cannot hold {value}; convert the other operand with cast")
    return [as_expr(x, dtype) for x in operands]
