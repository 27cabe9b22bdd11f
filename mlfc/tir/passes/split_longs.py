"""Does the arithmetic of 64-bit integers on their halves, for a GPU that has only 32 bits."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mlfc.tir.dtype import BOOL, FLOAT32, FLOAT64, INT32, UINT32, UINT64, DType
from mlfc.tir.encoding import bitcast
from mlfc.tir.expr import Const, Expr, Op, call, cast, const, op
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import Function, map_exprs
from mlfc.tir.visit import rewriter

HALVING_PRIMITIVES = frozenset({"low_half", "high_half", "join", "upper_product", "top_bit"})
"""`join` makes a 64-bit integer of its halves, the low one first. `upper_product` is the high half
of a product of uint32 values, and `top_bit` the place of the highest bit that is set in one."""

_ZERO = const(0, UINT32)
_HALF = 2.0**32


class SplitLongs(FunctionPass):
    """Leaves 64-bit integers only to be loaded, stored, named and passed.

    It follows `ExpandCasts` and `LowerIntrinsics`.
    """

    def run(self, function: Function) -> Function:
        return replace(function, body=map_exprs(function.body, rewriter(_split)))


def is_long(dtype: DType) -> bool:
    """Whether it is an integer of 64 bits, other than an index."""
    return dtype.bits == 64 and dtype.kind in ("int", "uint")


@dataclass(frozen=True)
class _Halves:
    low: Expr
    high: Expr

    @staticmethod
    def of(value: Expr) -> _Halves:
        """Of any integer, which is extended as its type says."""
        match value:
            case Op("join", (low, high)):
                return _Halves(low, high)
            case Const(number):
                return _Halves(*(const(int(number) >> n & 0xFFFFFFFF, UINT32) for n in (0, 32)))
            case _ if is_long(value.dtype):
                return _Halves(*(op(x, value, dtype=UINT32) for x in ("low_half", "high_half")))
        low = cast(value, UINT32)
        return _Halves(low, _right(low, 31, signed=True) if value.dtype.is_signed else _ZERO)

    def joined(self, dtype: DType) -> Expr:
        return op("join", self.low, self.high, dtype=dtype)

    def each(self, name: str, *others: _Halves) -> _Halves:
        lows, highs = [x.low for x in others], [x.high for x in others]
        return _Halves(op(name, self.low, *lows), op(name, self.high, *highs))

    def where(self, condition: Expr, otherwise: _Halves) -> _Halves:
        pairs = (self.low, otherwise.low), (self.high, otherwise.high)
        return _Halves(*(op("select", condition, *pair) for pair in pairs))

    @property
    def is_negative(self) -> Expr:
        return cast(self.high, INT32) < 0

    def negated_if(self, condition: Expr) -> _Halves:
        return (_Halves(_ZERO, _ZERO) - self).where(condition, self)

    def __add__(self, other: _Halves) -> _Halves:
        low = self.low + other.low
        return _Halves(low, self.high + other.high + cast(low < self.low, UINT32))

    def __sub__(self, other: _Halves) -> _Halves:
        borrow = cast(self.low < other.low, UINT32)
        return _Halves(self.low - other.low, self.high - other.high - borrow)

    def __mul__(self, other: _Halves) -> _Halves:
        across = self.low * other.high + self.high * other.low
        return _Halves(self.low * other.low, op("upper_product", self.low, other.low) + across)

    def shifted(self, name: str, count: Expr, *, signed: bool) -> _Halves:
        """By 0 to 63 places. What crosses over takes two steps, since none may be of 32."""
        by, rest = count & 31, op("xor", count & 31, 31)
        if name == "raw_shl":
            low, crossing = _left(self.low, by), _right(_right(self.low, 1), rest)
            return _Halves(low, _left(self.high, by) | crossing).where(
                count < 32, _Halves(_ZERO, low)
            )
        high, crossing = _right(self.high, by, signed=signed), _left(_left(self.high, 1), rest)
        far = _Halves(high, _right(self.high, 31, signed=True) if signed else _ZERO)
        return _Halves(_right(self.low, by) | crossing, high).where(count < 32, far)


def _left(word: Expr, count: Expr | int) -> Expr:
    return op("raw_shl", word, count)


def _right(word: Expr, count: Expr | int, *, signed: bool = False) -> Expr:
    if not signed:
        return op("raw_shr", word, count)
    places = cast(count, INT32) if isinstance(count, Expr) else count
    return cast(op("raw_shr", cast(word, INT32), places), UINT32)


def _split(node: Expr) -> Expr:
    if not isinstance(node, Op) or not any(is_long(x.dtype) for x in (node, *node.args)):
        return node
    dtype = node.dtype
    match node.name, node.args:
        case "guard", _:
            return node
        case "bitcast", (x,) if FLOAT64 in (x.dtype, dtype):
            return node
        case "raw_cast", (x,):
            return _truncated(x).joined(dtype)
        case "cast" | "bitcast", (x,):
            return _converted(_Halves.of(x), dtype, signed=x.dtype.is_signed)
        case "select", (condition, x, y):
            return _Halves.of(x).where(condition, _Halves.of(y)).joined(dtype)
    operands, signed = list(map(_Halves.of, node.args)), node.args[0].dtype.is_signed
    if dtype == BOOL:
        return _compared(node.name, *operands, signed=signed)
    return _arithmetic(node.name, *operands, signed=signed).joined(dtype)


def _arithmetic(name: str, a: _Halves, *others: _Halves, signed: bool) -> _Halves:
    match name, others:
        case "add", (b,):
            return a + b
        case "sub", (b,):
            return a - b
        case "mul", (b,):
            return a * b
        case "neg", ():
            return _Halves(_ZERO, _ZERO) - a
        case "raw_shl" | "raw_shr", (b,):
            return a.shifted(name, b.low, signed=signed)
        case "raw_div" | "raw_rem", (b,):
            minus_a, minus_b = (x.is_negative & const(signed, BOOL) for x in (a, b))
            sizes = a.negated_if(minus_a).joined(UINT64), b.negated_if(minus_b).joined(UINT64)
            quotient = _Halves.of(call("div_uint64", UINT64, *sizes))
            quotient = quotient.negated_if(op("ne", minus_a, minus_b))
            return quotient if name == "raw_div" else a - quotient * b
    assert name in ("and", "or", "xor", "not"), name
    return a.each(name, *others)


def _compared(name: str, a: _Halves, b: _Halves, *, signed: bool) -> Expr:
    low, high = op(name, a.low, b.low), op(name, a.high, b.high)
    if name in ("eq", "ne"):
        return low & high if name == "eq" else low | high
    below = cast(a.high, INT32) < cast(b.high, INT32) if signed else a.high < b.high
    return below | (op("eq", a.high, b.high) & low)


def _converted(value: _Halves, dtype: DType, *, signed: bool) -> Expr:
    if is_long(dtype):
        return value.joined(dtype)
    if not dtype.is_float:
        return cast(value.low | value.high if dtype == BOOL else value.low, dtype)
    if dtype == FLOAT64:
        high = cast(value.high, INT32) if signed else value.high
        return cast(high, dtype) * _HALF + cast(value.low, dtype)
    # The top 32 bits round as the whole would, if their last says whether any follow.
    minus = value.is_negative & const(signed, BOOL)
    size = value.negated_if(minus)
    count = op("select", op("eq", size.high, 0), 0, op("top_bit", size.high) + 1)
    top = size.shifted("raw_shr", count, signed=False)
    dropped = (size - top.shifted("raw_shl", count, signed=False)).low
    rounded = cast(top.low | cast(op("ne", dropped, 0), UINT32), FLOAT32)
    result = rounded * bitcast(_left(count + 127, 23), FLOAT32)
    return op("select", minus, -result, result)


def _truncated(x: Expr) -> _Halves:
    size = op("abs", x)
    high = op("floor", size * (1 / _HALF))
    halves = (op("raw_cast", part, dtype=UINT32) for part in (size - high * _HALF, high))
    return _Halves(*halves).negated_if(x < 0)
