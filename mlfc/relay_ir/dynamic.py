"""Tensors whose sizes vary from run to run: reading them as shapes, and passing them in and out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

from mlfc.errors import OptionError
from mlfc.relay_ir.dim import capacity, is_dynamic, least, size_of
from mlfc.relay_ir.tensor import (
    Shape,
    Tensor,
    compute,
    constant,
    current_builder,
    procedure,
    require,
)
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import BOOL, INDEX, INT32, INT64
from mlfc.tir.expr import Const, Expr, Load, Op, as_expr, cast, const, op
from mlfc.tir.indexing import fixed_position, ravel
from mlfc.tir.stage import Map, Reduce, element_of, extents
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import rewrite_loads, substitute

_MAX_SIZES = 64
_EXACT_FLOATS = 1 << 24
_COPY_LANES = 16
_ARITHMETIC = ("add", "sub", "mul", "neg", "min", "max", "mod", "lt", "le", "eq", "ne")
_LOGIC = ("and", "or", "not")


class _NotASizeError(Exception):
    pass


def sizes_in(x: Tensor) -> list[int] | None:
    """The elements of a small tensor of whole numbers made from constants and shapes alone."""
    builder, analyzer = current_builder(), Analyzer()
    if is_dynamic(*x.shape) or x.size > _MAX_SIZES or x.dtype.encoding:
        return None

    @cache
    def lift(expr: Expr) -> Expr:
        """The same integer as an index, or the same truth as a condition on indices."""
        if expr.dtype == INDEX:
            # An index that reads memory is a size only if something has bounded it.
            if not np.isfinite(analyzer.bounds(expr)).all():
                raise _NotASizeError
            return analyzer.simplify(expr)
        if expr.dtype.is_float:
            return whole(expr)
        match expr:
            case Const(value):
                return expr if expr.dtype == BOOL else const(value)
            case Load():
                return element(expr)
            case Op("cast", (a,)) if a.dtype.is_float and expr.dtype != INT64:
                pass
            case Op("cast", (a,)) if expr.dtype == BOOL:
                return op("ne", cast(lift(a), INDEX), 0)
            case Op("cast", (a,)) if expr.dtype.bits >= 32:
                return op("select", lift(a), 1, 0) if a.dtype == BOOL else lift(a)
            case Op("select" | "guard", (test, a, b)):
                if isinstance(test := lift(test), Const):
                    return lift(a if test.value else b)
                return op("select", test, lift(a), lift(b))
            case Op("div", (a, b)) if analyzer.proves((lift(a) >= 0) & (lift(b) > 0)):
                return as_expr(size_of(lift(a)) // size_of(lift(b)))
            case _ if expr.dtype not in (BOOL, INT32, INT64):
                pass
            case Op(name, args) if name in _ARITHMETIC + (_LOGIC if expr.dtype == BOOL else ()):
                return analyzer.simplify(op(name, *map(lift, args)))
        raise _NotASizeError

    def whole(expr: Expr) -> Expr:
        """A float that is a whole number, and so small that no step has rounded it."""
        match expr:
            case Const(value) if float(value).is_integer() and abs(value) <= _EXACT_FLOATS:
                size = const(int(value))
            case Load():
                size = element(expr)
            case Op("cast", (a,)) if a.dtype != BOOL:
                size = lift(a)
            case Op("add" | "sub" | "mul" | "min" | "max" as name, args):
                size = analyzer.simplify(op(name, *map(lift, args)))
            case _:
                raise _NotASizeError
        if expr.dtype.bits < 32 or max(map(abs, analyzer.bounds(size))) > _EXACT_FLOATS:
            raise _NotASizeError
        return size

    def looked_up(load: Load) -> Expr:
        if (at := fixed_position(load)) is not None and load.buffer in builder.constants:
            return const(builder.constants[load.buffer][at], load.dtype)
        return load

    def element(load: Load) -> Expr:
        indices = [analyzer.simplify(rewrite_loads(index, looked_up)) for index in load.indices]
        stage = builder.producers.get(load.buffer)
        if fixed_position(load.buffer[indices]) is None:
            raise _NotASizeError
        if load.buffer in builder.constants:
            return lift(looked_up(load.buffer[indices]))
        if isinstance(stage, Map):
            return lift(element_of(stage, indices))
        if isinstance(stage, Reduce) and len(stage.values) == 1:
            return combined(stage, indices)
        raise _NotASizeError

    def combined(stage: Reduce, indices: Sequence[Expr]) -> Expr:
        if np.prod(extents(stage.over)) > _MAX_SIZES or stage.where.buffers or stage.where.vars:
            raise _NotASizeError
        total = stage.identity
        for at in np.ndindex(*extents(stage.over)):
            values = dict(zip(stage.all_axes, [*indices, *map(const, at)], strict=True))
            total = stage.combine(total, [substitute(stage.value, dict(values.items()))])
        return lift(total[0])

    try:
        lifted = [lift(x[at]) for at in np.ndindex(*x.shape)]
    except (_NotASizeError, RecursionError):
        return None
    return [size_of(op("select", n, 1, 0) if n.dtype == BOOL else n) for n in lifted]


def from_dense(flat: Tensor, shape: Shape) -> Tensor:
    """A caller's array has only the elements of `shape`, so nothing beyond them may be read."""

    def element(i: Sequence[Expr]) -> Expr:
        value = flat[ravel(i, shape)]
        for index, size in zip(i, shape, strict=True):
            value = op("guard", index < size, value, 0) if is_dynamic(size) else value
        return value

    return compute(shape, element)


def to_dense(x: Tensor) -> Tensor:
    """The elements of `x` side by side, at the start of a buffer with room for its capacity."""
    with procedure(([x.buffer.size], x.dtype)) as (code, (flat,)), ExitStack() as loops:
        *outer, last = x.shape
        lanes = 1 if is_dynamic(last) else np.gcd(last, _COPY_LANES).item()
        index: list[Expr] = [loops.enter_context(code.loop(n)) for n in (*outer, last // lanes)]
        index[-1] = index[-1] * lanes + loops.enter_context(
            code.loop(lanes, kind=LoopKind.VECTORIZED)
        )
        code.store(flat[ravel(index, x.shape)], x[index])
    return flat


def resized(x: Tensor, shape: Shape) -> Tensor:
    """The leading part of `x`, for a result that fills only some of its bounded buffer."""
    return compute(shape, lambda i: x[i])


def limited(x: Tensor, bound: Shape) -> Tensor:
    """`x` with no more capacity than `bound`. A run in which it is larger fails."""
    if len(bound) != x.rank or any(
        not is_dynamic(n) and n > b for n, b in zip(x.shape, bound, strict=True)
    ):
        raise OptionError(f"a tensor of shape {x.shape} cannot have the bounds {bound}; mend them")
    if all(capacity(size) <= limit for size, limit in zip(x.shape, bound, strict=True)):
        return x
    fits = constant(x.shape, INT64) <= constant(bound, INT64)
    require(fits, f"a result exceeds the bounds {bound}")
    return resized(x, tuple(map(least, x.shape, bound)))


def either(condition: Expr, a: Tensor, b: Tensor) -> Tensor:
    """`a` if the condition holds and else `b`, which have one rank and one type."""
    if a is b:
        return a
    shape = [either_size(condition, m, n) for m, n in zip(a.shape, b.shape, strict=True)]
    return compute(shape, lambda i: op("guard", condition, a[i], b[i]))


def either_size(condition: Expr, a: int, b: int) -> int:
    return size_of(op("select", condition, as_expr(a), as_expr(b)))


@contextmanager
def only_if(condition: Expr) -> Iterator[None]:
    """The stages made in here are skipped, and their checks pass, unless `condition` holds."""
    builder = current_builder()
    outer = builder.predicate
    if outer.buffers:
        condition = compute((), lambda _: outer & condition)[()]
    builder.predicate = condition
    try:
        yield
    finally:
        builder.predicate = outer
