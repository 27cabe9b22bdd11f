"""Sizes that are known only when the model runs.

A `Dim` stands in for an int in a tensor's shape. Arithmetic works as on ints. Whatever needs its
value, or a comparison that its bounds do not decide, is refused, so an operator that was written
for ints is either right for dynamic shapes or says that it is not.

Memory is laid out for the greatest value, the *capacity*, so strides stay constants.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

from mlfc.errors import UnsupportedError
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import ONE, Const, Expr, Op, Symbolic, as_expr, cast, linear, op, terms_of

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object

Monomial = tuple[Expr, ...]
Polynomial = Mapping[Monomial, int]


class Dim(Symbolic, _Number):
    """A polynomial of bounded values that are read from memory. Equal ones compare equal."""

    __array_ufunc__ = None

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial
        self.expr = linear((math.prod(atoms, start=ONE), n) for atoms, n in polynomial.items())
        self.low, self.high = Analyzer().bounds(self.expr)

    def __repr__(self) -> str:
        return f"{self.low:.0f}..{self.high:.0f}"

    def __hash__(self) -> int:
        return hash(self.expr)

    def __eq__(self, other: object) -> bool:
        """Whether the two are always equal."""
        return isinstance(other, Dim) and other.expr is self.expr

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            f"it needs a fixed size where this one varies within {self}; "
            "give that dimension one size, or a narrower range, with dims= (--dim) or shapes="
        )

    __index__ = __int__ = __float__ = __array__ = __truediv__ = __rtruediv__ = _refuse

    def _is_negative(self, difference: Any) -> Any:
        if not isinstance(difference, Dim):
            return difference if difference is NotImplemented else difference < 0
        return difference.high < 0 or (difference.low < 0 and self._refuse())

    def __bool__(self) -> bool:
        return self.low > 0 or self.high < 0 or self._refuse()

    def __lt__(self, other: Any) -> Any:
        return self._is_negative(self.__sub__(other))

    def __gt__(self, other: Any) -> Any:
        return self._is_negative(self.__rsub__(other))

    def __le__(self, other: Any) -> Any:
        return (self - 1).__lt__(other)

    def __ge__(self, other: Any) -> Any:
        return (self + 1).__gt__(other)

    def __add__(self, other: Any) -> Any:
        if not _is_size(other):
            return NotImplemented
        total = Counter(self.polynomial)
        total.update(_polynomial(other))
        return _size(total)

    def __mul__(self, other: Any) -> Any:
        if not _is_size(other):
            return self._refuse() if isinstance(other, float) else NotImplemented
        product: Counter[Monomial] = Counter()
        for left, a in self.polynomial.items():
            for right, b in _polynomial(other).items():
                product[_monomial(left + right)] += a * b
        return _size(product)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other if _is_size(other) else NotImplemented

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self) if _is_size(other) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return _remainder(self, other) if _is_size(other) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return _remainder(other, self) if _is_size(other) else NotImplemented


def _is_size(value: object) -> bool:
    return isinstance(value, Dim | Integral)


def _monomial(atoms: Iterable[Expr]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.rank))


def _polynomial(size: int) -> Polynomial:
    return size.polynomial if isinstance(size, Dim) else {(): int(size)}


def _size(polynomial: Polynomial) -> int:
    polynomial = {atoms: factor for atoms, factor in polynomial.items() if factor}
    if polynomial.keys() <= {()}:
        return polynomial.get((), 0)
    return Dim(polynomial)


def _exact_quotient(dividend: int, divisor: int) -> int | None:
    """The quotient, if it is a single product."""
    above, below = _polynomial(dividend), _polynomial(divisor)
    atoms, factor = max(below.items(), key=lambda term: len(term[0]))
    parts = {
        _monomial((Counter(own) - Counter(atoms)).elements()): multiple // factor
        for own, multiple in above.items()
        if factor and Counter(atoms) <= Counter(own)
    }
    quotient = _size(parts)
    return quotient if quotient * divisor == dividend else None


def _quotient(dividend: int, divisor: int) -> int:
    exact = _exact_quotient(dividend, divisor)
    if exact is not None:
        return exact
    if isinstance(divisor, Dim):
        low, high = Analyzer().bounds(as_expr(dividend))
        most = int(max(-low, high)) // int(max(divisor.low, 1))
        fewest = -most - 1 if min(low, divisor.low) < 0 else 0
        if low >= 0 and divisor.low > 0:
            fewest = int(low // divisor.high)
        return size_of(op("min", op("max", as_expr(dividend) // divisor.expr, fewest), most))
    return size_of(_divided_once(as_expr(-dividend if divisor < 0 else dividend), abs(divisor)))


def _divided_once(index: Expr, divisor: int) -> Expr:
    """`(x // a + k) // b` as `(x + k*a) // (a*b)`, so that a size stays short layer after layer."""
    match terms_of(index):
        case ((Op("floordiv", (x, Const(first))), 1),), constant if first > 0:
            return (x + constant * int(first)) // (int(first) * divisor)
    return index // divisor


def _remainder(dividend: int, divisor: int) -> int:
    if _exact_quotient(dividend, divisor) is not None:
        return 0
    rest = as_expr(dividend) % as_expr(divisor)
    if isinstance(divisor, Dim):
        fewest, most = int(min(divisor.low + 1, 0)), int(max(divisor.high - 1, 0))
        rest = op("min", op("max", rest, fewest), most)
    return size_of(rest)


def size_of(index: Expr) -> int:
    """The size that an index without variables has."""
    terms, constant = terms_of(Analyzer().simplify(index))
    total: Counter[Monomial] = Counter({(): constant})
    for atom, factor in terms:
        match atom:
            case Op("mul", (a, b)):
                total.update(_polynomial(size_of(a) * size_of(b) * factor))
            case _:
                total[(atom,)] += factor
    return _size(total)


def bounded(value: Expr, low: int, high: int) -> int:
    """A size that is read from memory. It is clamped, so that no access relies on a check."""
    return size_of(op("min", op("max", cast(value, INDEX), low), high))


def least(a: int, b: int) -> int:
    """`min` for sizes, either of which may be a `Dim`."""
    return size_of(op("min", as_expr(a), as_expr(b))) if is_dynamic(a, b) else min(a, b)


def greatest(a: int, b: int) -> int:
    """`max` for sizes, either of which may be a `Dim`."""
    return size_of(op("max", as_expr(a), as_expr(b))) if is_dynamic(a, b) else max(a, b)


def is_dynamic(*sizes: object) -> bool:
    """Whether any of the sizes is known only when the model runs."""
    return any(isinstance(size, Dim) for size in sizes)


def capacity(size: int) -> int:
    """The most that a size can be, which is the room that a buffer needs for it."""
    if not isinstance(size, Dim):
        return int(size)
    if math.isinf(size.high):
        raise UnsupportedError("a size has no upper bound; give the tensor one with bounds=")
    return max(int(size.high), 0)
