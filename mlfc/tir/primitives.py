"""What each scalar primitive means, in NumPy. Every printer is tested against this table.

* Integers wrap. Division and remainder by zero give zero.
* `div` and `rem` truncate, as in C. `floordiv` and `mod` round down, as in Python.
  Of floats, `floordiv` is the floor of the rounded quotient.
* A shift by the type's width or more, or by a negative count, shifts every bit out.
* `min` and `max` return NaN if either operand is NaN, and either zero if given both.
* A cast from float to integer truncates and saturates, and turns NaN into zero.
* `round` takes halves to even.
* `fma` may round once or twice.
* `select` evaluates both of its values. `guard` reads memory only for the one that it picks.
"""

import math
from collections.abc import Callable

import numpy as np

from mlfc.tir.dtype import Array, DType

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})

LIBRARY_FUNCTIONS = frozenset(
    {"exp", "log", "pow", "erf", "tanh", "sin", "cos", "tan", "asin", "acos", "atan"}
    | {"sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "log1p"}
)
"""The primitives that no instruction computes. libm has each under the same name."""


def _divide(a: Array, b: Array) -> Array:
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind != "f" or dtype.kind in ("float", "bool"):
        return x.astype(dtype.numpy)
    least, greatest = dtype.limits
    below, above = x <= float(least), x >= float(greatest)
    inside = np.where(below | above | np.isnan(x), 0, x).astype(dtype.numpy)
    return np.where(below, least, np.where(above, greatest, inside))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "floordiv": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    "mod": np.mod,
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "guard": np.where,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "erf": _erf,
    **{name: getattr(np, name) for name in LIBRARY_FUNCTIONS - {"erf"}},
}

SCALAR_PRIMITIVES = frozenset(_FUNCTIONS) | {"cast", "bitcast"}


def apply(name: str, dtype: DType, *args: Array) -> Array:
    """Compute a primitive whose result has type `dtype`, element by element."""
    with np.errstate(all="ignore"):
        if name == "cast":
            return _cast(args[0], dtype)
        if name == "bitcast":
            return args[0].view(dtype.numpy)
        return np.asarray(_FUNCTIONS[name](*args), dtype.numpy)
