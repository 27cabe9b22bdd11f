"""What each scalar primitive means, in NumPy. Every printer is tested against this table.

* Integers wrap. Division and remainder by zero give zero.
* `div` and `rem` truncate, as in C. `floordiv` and `mod` round down, as in Python.
  Of floats, `floordiv` is the floor of the rounded quotient.
* A shift by the type's width or more, or by a negative count, shifts every bit out.
* `min` and `max` return NaN if either operand is NaN, and either zero if given both.
* A cast from float to integer truncates and saturates, and turns NaN into zero.
* A cast to a float rounds to even. It overflows to infinity, or in a type that has none to NaN,
  or in a type that has neither to the largest value.
* Arithmetic on an encoded type runs in float32 or int32, and rounds or wraps once.
* `round` takes halves to even.
* `fma` may round once or twice.
* `mul_high` is the top half of the 64-bit product of int32 values, with halves rounded up.
* A *word* is an int32 that holds two or four signed fields, the first in its low bits. `pack16` and
  `pack8` make one, `dot2` and `dot4` sum the products of two words' fields, and `even_bytes` and
  `odd_bytes` widen two of four fields. `dot4u` takes the fields of its first word as unsigned, and
  `dot4u_clipped` also saturates the sum of each pair of products to 16 bits. `dot_pairs` gives
  those two sums as a word, and `add16` adds two words field by field. `both_bytes` widens the two
  bytes of an int16 to a word.
* `from_half` gives the float32 that a uint16 holds as a float16, and `to_half` rounds to one.
* `round_float16` and `round_bfloat16` give the nearest float32 that those types hold.
* `decoded(value, stored, width)` is `value`. It marks a weight that is computed from the constant
  element `stored` in every run. That lies in panels of `width` columns, unless `width` is zero.
* `select` evaluates both of its values. `guard` reads memory only for the one that it picks.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from mlfc.tir.dtype import BFLOAT16, Array, DType

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})

BYTE_PRODUCTS = frozenset({"dot4", "dot4u", "dot4u_clipped", "dot_pairs"})
"""The primitives that multiply the four bytes of one word by those of another."""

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


def _widened(x: Array) -> Array:
    dtype = DType.of(x.dtype)
    return x.astype(np.float32 if dtype.is_float else np.int32) if dtype.encoding else x


def _cast(x: Array, dtype: DType) -> Array:
    if dtype.encoding and dtype.is_float:
        return (x if x.dtype == np.float32 else x.astype(np.float64)).astype(dtype.numpy)
    if x.dtype.kind != "f" or dtype.kind in ("float", "bool"):
        return x.astype(dtype.numpy)
    least, greatest = dtype.limits
    below, above = x <= float(least), x >= float(greatest)
    inside = _widened(np.where(below | above | np.isnan(x), 0, x).astype(dtype.numpy))
    return np.where(below, least, np.where(above, greatest, inside)).astype(dtype.numpy)


def _pack(*fields: Array) -> Array:
    bits = 32 // len(fields)
    parts = ((x & ((1 << bits) - 1)) << (bits * n) for n, x in enumerate(fields))
    return functools.reduce(np.bitwise_or, parts)


def _fields(word: Array, count: int) -> list[Array]:
    bits = 32 // count
    return [(word << (32 - bits * (n + 1))) >> (32 - bits) for n in range(count)]


def _dot(count: int, a: Array, b: Array) -> Array:
    return functools.reduce(np.add, map(np.multiply, _fields(a, count), _fields(b, count)))


def _pair_sums(limit: int, a: Array, b: Array) -> tuple[Array, Array]:
    p, q, r, s = map(np.multiply, (x & 255 for x in _fields(a, 4)), _fields(b, 4))
    return np.clip(p + q, ~limit, limit), np.clip(r + s, ~limit, limit)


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
    "mul_high": lambda a, b: (a.astype(np.int64) * b + (1 << 31)) >> 32,
    "pack8": _pack,
    "pack16": _pack,
    "even_bytes": lambda x: _pack(*_fields(x, 4)[::2]),
    "odd_bytes": lambda x: _pack(*_fields(x, 4)[1::2]),
    "both_bytes": lambda x: _pack(*_fields(x.astype(np.int32), 4)[:2]),
    "dot2": functools.partial(_dot, 2),
    "dot4": functools.partial(_dot, 4),
    "dot4u": lambda a, b: np.add(*_pair_sums(2**31 - 1, a, b)),
    "dot4u_clipped": lambda a, b: np.add(*_pair_sums(2**15 - 1, a, b)),
    "dot_pairs": lambda a, b: _pack(*_pair_sums(2**15 - 1, a, b)),
    "add16": lambda a, b: _pack(*map(np.add, _fields(a, 2), _fields(b, 2))),
    "from_half": lambda x: x.view(np.float16),
    "to_half": lambda x: x.astype(np.float16).view(np.uint16),
    "round_float16": lambda x: x.astype(np.float16),
    "round_bfloat16": lambda x: x.astype(BFLOAT16.numpy),
    "decoded": lambda value, *_: value,
    "erf": _erf,
    **{name: getattr(np, name) for name in LIBRARY_FUNCTIONS - {"erf"}},
}

SCALAR_PRIMITIVES = frozenset(_FUNCTIONS) | {"cast", "bitcast"}


def apply(name: str, dtype: DType, *args: Array) -> Array:
    """Compute a primitive whose result has type `dtype`, element by element."""
    with np.errstate(all="ignore"):
        if name == "bitcast":
            return args[0].view(dtype.numpy)
        if name == "cast":
            return _cast(_widened(args[0]), dtype)
        return np.asarray(_FUNCTIONS[name](*map(_widened, args))).astype(dtype.numpy, copy=False)
