"""Bounds, proofs and simplification of indices, under what is known about their variables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeGuard

from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Load,
    Op,
    Operand,
    Sum,
    Var,
    as_expr,
    const,
    linear,
    op,
    terms_of,
)
from mlfc.tir.visit import conjuncts

_PROOF_DEPTH = 3
"""How many facts one proof may chain."""
_MAX_CASES = 4
"""In a sum of more minima and maxima, a proof goes by their bounds and not by their cases."""


class Bounds(NamedTuple):
    """The least and greatest value of an index: integers, or infinite where nothing is known."""

    low: float = -math.inf
    high: float = math.inf

    def __and__(self, other: Bounds) -> Bounds:
        return Bounds(max(self.low, other.low), min(self.high, other.high))

    def scaled(self, factor: int) -> Bounds:
        ends = self.low * factor, self.high * factor
        return Bounds(min(ends), max(ends))


_UNKNOWN = Bounds()


class Analyzer:
    """What is known at one place in a program. Learning more makes a new analyzer."""

    def __init__(
        self, known: Mapping[Expr, Bounds] | None = None, facts: tuple[Expr, ...] = ()
    ) -> None:
        self._known = known or {}
        # Indices that are not negative, and that relate several atoms.
        self._facts = facts
        self._bounds: dict[Expr, Bounds] = {}
        self._simplified: dict[Expr, Expr] = {}

    def within(self, var: Var, start: Operand, stop: Operand) -> Analyzer:
        """Know that `start <= var < stop`."""
        start, stop = as_expr(start), as_expr(stop)
        bounds = Bounds(self.bounds(start).low, self.bounds(stop).high - 1)
        facts = (
            (var - start, stop - 1 - var, *_undivided(stop - 1 - var))
            if not (isinstance(start, Const) and isinstance(stop, Const))
            else ()
        )
        relations = tuple(fact for fact in facts if len(fact.args) > 1)
        return Analyzer({**self._known, var: bounds}, self._facts + relations)

    def assuming(self, condition: Expr) -> Analyzer:
        known, facts = dict(self._known), list(self._facts)
        for index in _nonnegatives(condition):
            terms, constant = terms_of(index)
            if len(terms) == 1:
                atom, sign = terms[0]
                limit = Bounds(low=-constant) if sign > 0 else Bounds(high=constant)
                known[atom] = known.get(atom, Bounds()) & limit
            else:
                facts.append(index)
        return Analyzer(known, tuple(facts))

    def bounds(self, index: Expr) -> Bounds:
        if (found := self._bounds.get(index)) is None:
            found, known = self._infer(index), self._known.get(index)
            if known:
                found = known if found is _UNKNOWN else found & known
            self._bounds[index] = found
        return found

    def _infer(self, index: Expr) -> Bounds:
        match index:
            case Sum():
                low: float = index.constant
                high = low
                for atom, factor in index.terms:
                    least, most = self.bounds(atom)
                    low += factor * (least if factor > 0 else most)
                    high += factor * (most if factor > 0 else least)
                return Bounds(low, high)
            case Const():
                return Bounds(index.value, index.value)
            case Op():
                return self._infer_primitive(index)
        return _UNKNOWN

    def _infer_primitive(self, index: Op) -> Bounds:
        match index.name, index.args:
            case "floordiv", (a, Const(divisor)) if divisor > 0:
                return Bounds(*(x if math.isinf(x) else x // divisor for x in self.bounds(a)))
            case "mod", (_, Const(divisor)) if divisor > 0:
                return Bounds(0, divisor - 1)
            case "min", (a, b):
                return Bounds(*map(min, self.bounds(a), self.bounds(b)))
            case "max", (a, b):
                return Bounds(*map(max, self.bounds(a), self.bounds(b)))
            case "select" | "guard", (_, a, b):
                first, second = self.bounds(a), self.bounds(b)
                return Bounds(min(first.low, second.low), max(first.high, second.high))
            case "mul", (a, b):
                ends = [x * y if x and y else 0 for x in self.bounds(a) for y in self.bounds(b)]
                return Bounds(min(ends), max(ends))
            case "xor", (a, b) if min(self.bounds(a).low, self.bounds(b).low) >= 0:
                if not math.isinf(high := max(self.bounds(a).high, self.bounds(b).high)):
                    return Bounds(0, (1 << int(high).bit_length()) - 1)
        return _UNKNOWN

    def proves(self, condition: Expr) -> bool:
        """Whether `condition` certainly holds. False means only that no proof was found."""
        return self.simplify(condition) is TRUE

    def proves_in_range(self, load: Load) -> bool:
        pairs = zip(load.indices, load.buffer.shape, strict=True)
        return all(self._proves_within(index, extent) for index, extent in pairs)

    def _proves_within(self, index: Expr, extent: int) -> bool:
        low, high = self.bounds(index)
        return (low >= 0 and high < extent) or self.proves((index >= 0) & (index < extent))

    def _is_nonnegative(self, index: Expr, depth: int = _PROOF_DEPTH) -> bool:
        low, high = self.bounds(index)
        if low >= 0 or high < 0 or depth == 0:
            return low >= 0
        factors = dict(terms_of(index)[0])
        extrema = [x for x in factors if _is_extremum(x) and not _is_clamped_load(x)]
        for extremum in extrema if len(extrema) <= _MAX_CASES else ():
            factor = factors[extremum]
            cases = (linear([(index, 1), (x, factor), (extremum, -factor)]) for x in extremum.args)
            needed = all if (extremum.name == "min") == (factor > 0) else any
            if needed(self._is_nonnegative(case, depth - 1) for case in cases):
                return True
        for fact in self._facts:
            for atom, factor in terms_of(fact)[0]:
                if atom not in factors:
                    continue
                multiple, remainder = divmod(factors[atom], factor)
                if multiple > 0 and not remainder:
                    if self._is_nonnegative(linear([(index, 1), (fact, -multiple)]), depth - 1):
                        return True
                    break
        return False

    def residues(self, index: Expr, modulus: int) -> set[int]:
        """Every value that `index % modulus` can have, and perhaps more."""
        low, high = self.bounds(index)
        is_narrow = high - low < modulus
        values = range(int(low), int(high) + 1) if is_narrow else range(modulus)
        match index:
            case Sum(terms, constant):
                found = {constant % modulus}
                for atom, factor in terms:
                    own = self.residues(atom, modulus // math.gcd(factor, modulus))
                    steps = {r * factor % modulus for r in own}
                    found = {(r + step) % modulus for r in found for step in steps}
            case Op("min" | "max", (a, b)) | Op("select", (_, a, b)):
                found = self.residues(a, modulus) | self.residues(b, modulus)
            case _:
                return {value % modulus for value in values}
        return {r for r in found if (r - values.start) % modulus < len(values)}

    def simplify(self, expr: Expr) -> Expr:
        """An expression with the same value wherever this analyzer's knowledge holds."""
        if type(expr) is Const:
            return expr
        if (simpler := self._simplified.get(expr)) is None:
            simpler = self._simplified[expr] = self._simplify(expr)
        return simpler

    def _simplify(self, expr: Expr) -> Expr:
        if isinstance(expr, Op) and expr.name == "guard":
            condition, then, otherwise = expr.args
            condition = self.simplify(condition)
            if isinstance(condition, Const):
                return self.simplify(then if condition.value else otherwise)
            then = self.assuming(condition).simplify(then)
            return op("guard", condition, then, self.assuming(~condition).simplify(otherwise))
        args = tuple(map(self.simplify, expr.args))
        if args != expr.args:
            return self.simplify(expr.with_args(args))
        if expr.dtype == INDEX:
            low, high = self.bounds(expr)
            if low == high:
                return const(low)
        better = self._apply_rule(expr)
        return expr if better is expr else self.simplify(better)

    def _apply_rule(self, expr: Expr) -> Expr:
        if isinstance(expr, Sum):
            return _recombine(expr) if Op in map(type, expr.args) else expr
        if not isinstance(expr, Op) or expr.args[0].dtype != INDEX:
            return expr
        match expr.name, expr.args:
            case "floordiv" | "mod" as name, (a, Const(divisor)) if divisor > 0:
                return self._divide(name, a, divisor)
            case "min" | "max" as name, (a, b):
                for small, large in ((a, b), (b, a)):
                    if self._is_nonnegative(large - small):
                        return small if name == "min" else large
            case "le", (a, b):
                if self._is_nonnegative(gap := b if a is ZERO else b - a):
                    return TRUE
                if self._is_nonnegative(linear([(gap, -1)], -1)):
                    return FALSE
            case "eq" | "ne" as name, (a, b):
                low, high = self.bounds(a - b)
                if low > 0 or high < 0 or low == high:
                    return TRUE if (low == high == 0) == (name == "eq") else FALSE
        return expr

    def _divide(self, name: str, index: Expr, divisor: int) -> Expr:
        """Divide `unit * coarse + fine`, in which `fine` cannot carry, by a multiple of `unit`."""
        terms, constant = terms_of(index)
        units = {math.gcd(factor, divisor) for _, factor in terms} | {divisor}
        for unit in sorted(units - {1}, reverse=True):
            fine = linear(((atom, factor) for atom, factor in terms if factor % unit), constant)
            low, high = self.bounds(fine)
            if math.isinf(high - low) or low // unit != high // unit:
                continue
            fine -= int(low // unit) * unit
            coarse = (index - fine) // unit
            if name == "floordiv":
                return coarse // (divisor // unit)
            return coarse % (divisor // unit) * unit + fine
        return op(name, index, divisor)


def _is_extremum(index: Expr) -> TypeGuard[Op]:
    return isinstance(index, Op) and index.name in ("min", "max")


@lru_cache(maxsize=1 << 6)
def _is_clamped_load(index: Expr) -> bool:
    """A run-time size has this form. Its cases say no more than its bounds do."""
    match index:
        case Op("min", (Op("max", (Op("cast", (Load(),)), Const())), Const())):
            return not index.vars
    return False


def _nonnegatives(condition: Expr) -> list[Expr]:
    """The indices that `condition` says are not negative."""
    found: list[Expr] = []
    for part in conjuncts(condition):
        match part:
            case Op("le", (a, b)) if a.dtype == INDEX:
                found.append(b - a)
            case Op("eq", (a, b)) if a.dtype == INDEX:
                found += _nonnegatives((a <= b) & (b <= a))
    return found


def _undivided(index: Expr) -> Iterator[Expr]:
    """What follows from `index` not being negative: `x // c >= y` means that `x >= y * c`."""
    for atom, factor in terms_of(index)[0]:
        match atom:
            case Op("floordiv", (x, Const(divisor))) if factor == 1 and divisor > 0:
                yield x + (index - atom) * divisor


def _recombine(index: Sum) -> Expr:
    """Join neighbouring digits of a number: `x // c * c + x % c` is `x`."""
    for digit, factor in index.terms:
        match digit:
            case Op("mod", (x, Const(base))) if base > 0:
                quotient = x // base
                for other, other_factor in index.terms:
                    if other_factor != factor * base:
                        continue
                    rest = index - digit * factor - other * other_factor
                    match other:
                        case _ if other is quotient:
                            return rest + x * factor
                        case Op("mod", (y, Const(span))) if (quotient, 1) in terms_of(y)[0]:
                            digits: Expr = (y - quotient) * base + x
                            return rest + digits % int(base * span) * factor
    return index
