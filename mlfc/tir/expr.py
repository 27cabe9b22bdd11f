"""Expressions: immutable, interned, and put in canonical form as they are built.

Equal expressions are the same object, so `is` compares them. Building applies only the rules that
hold everywhere. What depends on the range of a variable is the `Analyzer`'s work.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import numpy as np

from mlfc.tir import primitives
from mlfc.tir.dtype import BOOL, INDEX, POINTER, DType
from mlfc.tir.lazy import lazy


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense, row-major array. Two buffers are the same only if they are one object."""

    name: str
    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.bytes

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Load:
        return load(self, indices if isinstance(indices, Sequence) else (indices,))


class Expr:
    """A value. The operators build expressions, except `==`, which compares them."""

    dtype: DType
    args: tuple[Expr, ...] = ()
    vars: frozenset[Var] = frozenset()
    buffers: frozenset[Buffer] = frozenset()

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return self

    def _set_args(self, args: tuple[Expr, ...]) -> None:
        self.args = args
        for arg in args:
            # Most nodes add nothing to their first operand's sets, and so can share them.
            if not arg.vars <= self.vars:
                self.vars = self.vars | arg.vars if self.vars else arg.vars
            if not arg.buffers <= self.buffers:
                self.buffers = self.buffers | arg.buffers if self.buffers else arg.buffers

    @lazy
    def rank(self) -> tuple[Any, ...]:
        """A key that orders the terms of a sum, and depends on no address or hash."""
        label = getattr(self, "name", "")
        return (1, type(self).__name__, label, tuple(arg.rank for arg in self.args))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: ask an Analyzer to prove it")

    def __add__(self, other: Operand) -> Expr:
        return op("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return op("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return op("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return op("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return op("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return op("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return op("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return op("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return op("mod", self, other)

    def __neg__(self) -> Expr:
        return op("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return op("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return op("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return op("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return op("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return op("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return op("or", self, other)

    def __invert__(self) -> Expr:
        return op("not", self)


class Symbolic:
    """A Python number's stand-in, whose value is an index."""

    expr: Expr


Operand = Expr | int | float
"""An expression, or a Python number that takes the type of the expressions beside it."""
Terms = tuple[tuple[Expr, int], ...]


class Const(Expr):
    """A scalar whose value is known while compiling."""

    __match_args__ = ("value",)

    def __init__(self, value: Any, dtype: DType) -> None:
        self.value, self.dtype = value, dtype
        self.rank = (2, value)


class Var(Expr):
    """A variable. It is not interned: each one is distinct, whatever its name."""

    _serials = itertools.count()

    def __init__(self, name: str, dtype: DType = INDEX) -> None:
        self.name, self.dtype = name, dtype
        self.rank = (0, next(Var._serials))
        self.vars = frozenset({self})


class Sum(Expr):
    """An index in canonical form: a constant plus multiples of atoms, none of which is a sum."""

    __match_args__ = ("terms", "constant")
    dtype = INDEX

    def __init__(self, terms: Terms, constant: int) -> None:
        self.terms, self.constant = terms, constant
        self._set_args(tuple(map(_ATOM, terms)))

    @lazy
    def rank(self) -> tuple[Any, ...]:
        return 3, tuple((atom.rank, factor) for atom, factor in self.terms), self.constant

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return linear(zip(args, map(_FACTOR, self.terms), strict=True), self.constant)


class Op(Expr):
    """A primitive applied to values.

    Besides those of `primitives`, three deal in vectors: `broadcast(x)`, `ramp(base, stride)`,
    and `reduce_<primitive>(x)`, which combines the lanes of `x` in any order. The passes for LLVM
    add `vector(*constants)`, and shuffles such as `pick(x, *lanes)`.
    """

    __match_args__ = ("name", "args")

    def __init__(self, name: str, args: tuple[Expr, ...], dtype: DType) -> None:
        self.name, self.dtype = name, dtype
        self._set_args(args)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return _applied(self.name, tuple(args), self.dtype)


class Load(Expr):
    """An element of a buffer. Lanes that `mask` turns off read no memory, and give zero."""

    __match_args__ = ("buffer", "indices")

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...], mask: Expr | None) -> None:
        self.buffer, self.indices, self.mask = buffer, indices, mask
        self.name = buffer.name
        self.buffers = frozenset({buffer})
        self._set_args(indices if mask is None else (*indices, mask))
        self.dtype = buffer.dtype.with_lanes(indices[-1].dtype.lanes if indices else 1)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        if self.mask is None:
            return intern(Load, self.buffer, tuple(args), None)
        return intern(Load, self.buffer, tuple(args[:-1]), args[-1])


class Address(Expr):
    """A pointer to the element at an offset in a buffer."""

    __match_args__ = ("buffer", "offset")
    dtype = POINTER

    def __init__(self, buffer: Buffer, offset: Expr) -> None:
        self.buffer, self.offset, self.buffers = buffer, offset, frozenset({buffer})
        self._set_args((offset,))

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return address(self.buffer, args[0])


class Call(Expr):
    """A call of a function, by its symbol. It may write the buffers whose addresses it gets."""

    __match_args__ = ("name", "args")

    def __init__(self, name: str, args: tuple[Expr, ...], dtype: DType) -> None:
        self.name, self.dtype = name, dtype
        self._set_args(args)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return call(self.name, self.dtype, *args)


class String(Expr):
    """A pointer to constant text."""

    __match_args__ = ("text",)
    dtype = POINTER

    def __init__(self, text: str) -> None:
        self.text = text


_Node = TypeVar("_Node", bound=Expr)
_interned: dict[Hashable, weakref.ref[Any]] = {}
"""A `WeakValueDictionary` does the same in Python, at a tenth of the time to compile."""
_RANK, _ATOM, _FACTOR = attrgetter("rank"), itemgetter(0), itemgetter(1)


def intern(kind: type[_Node], *fields: Hashable, key: Hashable = None) -> _Node:
    """The one node of `kind` with these fields, or with `key` if they cannot tell nodes apart."""
    identity: tuple[type, Hashable] = kind, fields if key is None else key
    found = _interned.get(identity)
    node: _Node | None = found() if found else None
    if node is None:
        node = kind(*fields)
        _interned[identity] = weakref.ref(node, partial(_interned.pop, identity))
    return node


@lru_cache(maxsize=1 << 12)
def _index(value: int) -> Const:
    """The commonest nodes are kept alive, which saves making them again and again."""
    return intern(Const, value, INDEX)


def const(value: Any, dtype: DType = INDEX) -> Expr:
    """A number as an expression of `dtype`, in every lane if that is a vector."""
    if type(value) is int and dtype == INDEX:
        return _index(value)
    if isinstance(value, Symbolic):
        return cast(value.expr, dtype)
    if dtype.lanes > 1:
        return broadcast(const(value, dtype.scalar), dtype.lanes)
    if dtype.kind == "index":
        return _index(int(value))
    with np.errstate(over="ignore"):
        stored = np.array(value, dtype.numpy)
    # The bits are the key, because 0.0 equals -0.0 and NaN does not equal itself.
    return intern(Const, stored.item(), dtype, key=(stored.tobytes(), dtype))


TRUE, FALSE = const(True, BOOL), const(False, BOOL)
ZERO, ONE = const(0), const(1)


def as_expr(value: Operand, dtype: DType = INDEX) -> Expr:
    """An expression as it is, or a Python number as a constant of `dtype`."""
    return value if isinstance(value, Expr) else const(value, dtype)


def load(buffer: Buffer, indices: Sequence[Operand], mask: Expr | None = None) -> Load:
    """The element of `buffer` at one index for each axis, in the lanes that `mask` leaves on."""
    assert len(indices) == len(buffer.shape), f"{buffer} is indexed {len(indices)} times"
    return intern(Load, buffer, tuple(map(as_expr, indices)), mask)


def address(buffer: Buffer, offset: Operand = 0) -> Expr:
    """A pointer to the element that is `offset` elements from the start of `buffer`."""
    return intern(Address, buffer, as_expr(offset))


def call(name: str, dtype: DType, *args: Expr) -> Expr:
    """A call of the function whose symbol is `name`, which returns a `dtype`."""
    return intern(Call, name, args, dtype)


def string(text: str) -> Expr:
    """A pointer to `text`, as a constant of the program."""
    return intern(String, text)


def broadcast(value: Expr, lanes: int) -> Expr:
    """A scalar repeated in each of `lanes`. A value that has so many is returned as it is."""
    if value.dtype.lanes == lanes:
        return value
    return op("broadcast", value, dtype=value.dtype.with_lanes(lanes))


def cast(value: Expr, dtype: DType) -> Expr:
    """`value` converted to the scalar type of `dtype`, with the lanes that it had."""
    return op("cast", value, dtype=dtype.with_lanes(value.dtype.lanes))


def terms_of(index: Expr) -> tuple[Terms, int]:
    """Any index as the terms and the constant of a sum."""
    if isinstance(index, Sum):
        return index.terms, index.constant
    if isinstance(index, Const):
        return (), index.value
    return ((index, 1),), 0


def linear(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The index `constant + sum(index * factor)`."""
    factors: dict[Expr, int] = {}
    for index, scale in parts:
        if type(index) is Const:
            constant += index.value * scale
        elif type(index) is Sum:
            constant += index.constant * scale
            for atom, factor in index.terms:
                factors[atom] = factors.get(atom, 0) + factor * scale
        else:
            factors[index] = factors.get(index, 0) + scale
    atoms = sorted(factors, key=_RANK) if len(factors) > 1 else factors
    terms = tuple([(atom, factor) for atom in atoms if (factor := factors[atom])])
    if not terms:
        return const(constant)
    if len(terms) == 1 and terms[0][1] == 1 and not constant:
        return terms[0][0]
    return intern(Sum, terms, constant)


_INDEX_ARITHMETIC = {"add", "sub", "mul", "floordiv", "mod"}


def op(name: str, *operands: Operand, dtype: DType | None = None) -> Expr:
    """Apply a primitive. Python numbers take the type of the expressions beside them."""
    # Arithmetic on indices is most of what a compile builds.
    if name in _INDEX_ARITHMETIC and dtype is None:
        a, b = operands
        if isinstance(a, Expr) and a.dtype == INDEX:
            if type(b) is int:
                return _applied(name, (a, _index(b)), INDEX)
            if isinstance(b, Expr) and b.dtype == INDEX:
                return _applied(name, (a, b), INDEX)
    common = None
    for x in operands[1:] if name in ("select", "guard") else operands:
        if isinstance(x, Expr):
            common = common or x.dtype
            assert dtype or x.dtype == common, f"{name} of mixed types"
    common = common or INDEX
    args = tuple([x if isinstance(x, Expr) else const(x, common) for x in operands])
    if dtype is None:
        dtype = BOOL.with_lanes(common.lanes) if name in primitives.COMPARISONS else common
    return _applied(name, args, dtype)


@lru_cache(maxsize=1 << 11)
def _applied(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    folded = _fold_index(name, args) if args[0].dtype == INDEX else None
    if folded is None:
        folded = _fold(name, args, dtype)
    return intern(Op, name, args, dtype) if folded is None else folded


def _fold_index(name: str, args: tuple[Expr, ...]) -> Expr | None:
    match name, args:
        case "add", (a, b):
            return linear([(a, 1), (b, 1)])
        case "sub", (a, b):
            return linear([(a, 1), (b, -1)])
        case "neg", (a,):
            return linear([(a, -1)])
        case ("mul", (a, Const(factor))) | ("mul", (Const(factor), a)):
            return linear([(a, factor)])
        case "floordiv" | "mod", (a, Const(divisor)) if divisor > 0:
            return _divide(name, a, divisor)
        case "lt", (a, b):
            return _nonnegative(linear([(b, 1), (a, -1)], -1))
        case "le", (a, b):
            return _nonnegative(b if a is ZERO else b - a)
        case "min" | "max", (a, b) if isinstance(gap := a - b, Const):
            return a if (gap.value < 0) == (name == "min") else b
    return None


def _nonnegative(index: Expr) -> Expr:
    """`0 <= index`, the form of every inequality between indices."""
    terms, constant = terms_of(index)
    if not terms:
        return TRUE if constant >= 0 else FALSE
    if (shared := math.gcd(*[factor for _, factor in terms])) > 1:
        index = linear(((atom, factor // shared) for atom, factor in terms), constant // shared)
    return intern(Op, "le", (ZERO, index), BOOL)


def _divide(name: str, index: Expr, divisor: int) -> Expr:
    terms, constant = terms_of(index)
    whole = linear(((a, f // divisor) for a, f in terms if f % divisor == 0), constant // divisor)
    rest = linear(((a, f) for a, f in terms if f % divisor), constant % divisor)
    if isinstance(rest, Const):
        return whole if name == "floordiv" else rest
    terms, constant = terms_of(rest)
    shared = math.gcd(divisor, *(factor for _, factor in terms))
    if shared > 1:
        reduced = linear(((atom, factor // shared) for atom, factor in terms), constant // shared)
        part = _divide(name, reduced, divisor // shared)
        return whole + part if name == "floordiv" else part * shared + constant % shared
    match name, rest:
        case "floordiv", Op("floordiv", (inner, Const(first))) if first > 0:
            return whole + inner // int(first * divisor)
        case "floordiv", Op("mod", (inner, Const(first))) if first > 0 and first % divisor == 0:
            return whole + inner // divisor % int(first // divisor)
        case "mod", Op("mod", (inner, Const(first))) if first > 0 and first % divisor == 0:
            return inner % divisor
    atom = intern(Op, name, (rest, const(divisor)), INDEX)
    return whole + atom if name == "floordiv" else atom


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether one sized integer type has every value of another."""
    if not {wide.kind, narrow.kind} <= {"int", "uint"}:
        return False
    return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]


_WITH_RULES = {"cast", "bitcast", "select", "guard", "min", "max", "and", "or", "not"}
_WITH_IDENTITIES = {"add", "mul", "div"}


def _fold(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    """The rules that change no bit of any result."""
    constants = list(map(type, args)).count(Const)
    if constants == len(args) and name in primitives.SCALAR_PRIMITIVES:
        values = (np.array(arg.value, arg.dtype.numpy) for arg in args if isinstance(arg, Const))
        return const(primitives.apply(name, dtype, *values), dtype)
    # Most nodes have no rule, and trying each one in turn is slow.
    if name not in _WITH_RULES and not (constants and name in _WITH_IDENTITIES):
        return None
    match name, args:
        case "cast" | "bitcast", (a,) if a.dtype == dtype:
            return a
        case "cast", (Op("cast", (a,)) as middle,) if _holds(middle.dtype, a.dtype):
            return op("cast", a, dtype=dtype)
        case "select" | "guard", (Const(condition), a, b):
            return a if condition else b
        case "select" | "guard", (_, a, b) if a is b:
            return a
        case "min" | "max" | "and" | "or", (a, b) if a is b:
            return a
        case ("mul" | "div", (a, Const(1))) | ("mul", (Const(1), a)):
            return a
        case ("add", (a, Const(0) as zero)) | ("add", (Const(0) as zero, a)):
            # -0.0 + 0.0 is 0.0, so only a negative zero leaves every float as it was.
            return a if not dtype.is_float or math.copysign(1, zero.value) < 0 else None
        case ("and" | "or", (Const(known), a)) | ("and" | "or", (a, Const(known))) if dtype == BOOL:
            return a if known == (name == "and") else const(known, BOOL)
        case "not", (Op("not", (a,)),):
            return a
        case "not", (Op("le", (a, b)),) if a.dtype == INDEX:
            return b < a
    return None
