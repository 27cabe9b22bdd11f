"""A list of tensors in two tensors, so that its code does not grow with its length."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from mlfc.errors import UnsupportedError
from mlfc.relay_ir.tensors.bounds import value_bounds
from mlfc.relay_ir.tensors.dim import bounded, capacity, greatest, is_dynamic
from mlfc.relay_ir.tensors.dynamic import either, resized
from mlfc.relay_ir.tensors.operations import concatenate, move_axis, reshape, with_item
from mlfc.relay_ir.tensors.sizes import sizes_in
from mlfc.relay_ir.tensors.tensor import (
    Index,
    Shape,
    Tensor,
    compute,
    constant,
    current_builder,
    full,
    reduce,
    require,
)
from mlfc.tir.dtype import INDEX, INT64, DType
from mlfc.tir.expr import Const, Expr, Operand, Var, as_expr, cast, const, op


@dataclass(frozen=True)
class ItemShape:
    """What all the items of a list have in common."""

    sizes: Shape
    """On the axes that are ragged, the greatest."""
    ragged: frozenset[int] = frozenset()
    outer: int = 0
    """The axis that comes first where an item is stored."""

    def admitting(self, other: ItemShape) -> ItemShape:
        if len(self.sizes) != len(other.sizes):
            raise UnsupportedError("a sequence's items differ in rank; give them one rank")
        pairs = list(enumerate(zip(self.sizes, other.sizes, strict=True)))
        ragged = self.ragged | other.ragged | {n for n, (a, b) in pairs if a != b}
        sizes = (max(capacity(a), capacity(b)) if n in ragged else a for n, (a, b) in pairs)
        return ItemShape(tuple(sizes), ragged, self.outer)

    def offset(self, index: Sequence[Expr], shape: Sequence[Operand]) -> Expr:
        order = sorted(range(len(shape)), key=lambda n: n != self.outer)
        offset = const(0)
        for n in order:
            offset = offset * as_expr(shape[n]) + index[n]
        return offset


@dataclass(frozen=True)
class Ragged:
    """Tensors of one rank and type, end to end."""

    elements: Tensor
    table: Tensor
    """For each item a row: where it starts, and then its shape."""
    shape: ItemShape

    @staticmethod
    def empty(dtype: DType, shape: ItemShape) -> Ragged:
        return Ragged(full([0], 0, dtype), full([0, 1 + len(shape.sizes)], 0, INT64), shape)

    @property
    def length(self) -> int:
        return self.table.shape[0]

    def appended(self, x: Tensor) -> Ragged:
        shape = self.shape.admitting(ItemShape(x.shape))
        row = reshape(constant([self.elements.size, *x.shape], INT64), [1, 1 + x.rank])
        flat = reshape(move_axis(x, shape.outer, 0) if shape.outer else x, [x.size])
        return Ragged(
            concatenate([self.elements, flat], 0), concatenate([self.table, row], 0), shape
        )

    def spliced(self, at: Expr, x: Tensor | None) -> Ragged:
        """With `x` put before the item at a position, or if that is None, without that item."""
        new = Ragged.empty(self.elements.dtype, self.shape)
        new = new.appended(x) if x else new
        added, removed = new.elements.size, 0 if x else math.prod(self._shape_at(at))
        start = op(
            "select", at < as_expr(self.length), self._entry(at, 0), as_expr(self.elements.size)
        )
        shift, rows = as_expr(added - removed), 1 if x else -1

        def element(i: Index) -> Expr:
            later = op(
                "guard",
                i[0] < start + as_expr(added),
                new._element(i[0] - start),
                self._element(i[0] - shift),
            )
            return op("guard", i[0] < start, self._element(i[0]), later)

        def entry(i: Index) -> Expr:
            row, column = i
            later = self._entry(row - rows, column) + op("select", column < 1, shift, 0)
            if x:
                own = op("select", column < 1, start, new._entry(const(0), column))
                later = op("select", row <= at, own, later)
            return cast(op("select", row < at, self._entry(row, column), later), INT64)

        elements = compute([greatest(self.elements.size + added - removed, 0)], element)
        table = compute([greatest(self.length + rows, 0), self.table.shape[1]], entry)
        return Ragged(elements, table, new.shape)

    def either(self, condition: Expr, other: Ragged) -> Ragged:
        """This one if the condition holds. Both store their items alike."""
        shape = self.shape.admitting(other.shape)
        elements = either(condition, self.elements, other.elements)
        return Ragged(elements, either(condition, self.table, other.table), shape)

    def item(self, at: Expr) -> Tensor:
        """The position is not checked, but no access leaves its tensor."""
        shape = self._shape_at(at)
        start = self._entry(at, 0) if self.shape.ragged else at * as_expr(math.prod(shape))
        return compute(shape, lambda i: self._element(start + self.shape.offset(i, shape)))

    def stacked(self, axis: int) -> Tensor:
        """The items along a new axis. They must have one shape."""
        shape = self._common_shape(self.shape.ragged)

        def element(i: Index) -> Expr:
            start = i[axis] * as_expr(math.prod(shape))
            return self._element(start + self.shape.offset(with_item(i, axis), shape))

        return self._covering(compute((*shape[:axis], self.length, *shape[axis:]), element), axis)

    def joined(self, axis: int, most: int | None = None) -> Tensor:
        """The items end to end along an axis, which has room for `most` if that is given."""
        shape = self._common_shape(self.shape.ragged - {axis})
        others = math.prod(with_item(shape, axis))
        if axis not in self.shape.ragged:
            whole = reshape(self.stacked(axis), with_item(shape, axis, self.length * shape[axis]))
            return self._covering(whole, axis)
        total = reduce("add", (), [self.length], lambda _, r: self.table[r[0], 1 + axis])
        least = int(max(value_bounds(as_expr(others)).low, 1))
        room = min(
            capacity(self.length) * self.shape.sizes[axis], self.elements.buffer.size // least
        )
        if most is not None and most < room:
            require(total <= most, f"a result exceeds the bounds, which allow {most}")
        size = bounded(total[()], 0, room if most is None else min(most, room))
        if not is_dynamic(self.elements.size, others) and others:
            size = self.elements.size // others

        def has_started(i: Index, r: Index) -> Expr:
            return cast(self._entry(r[0], 0) <= i[0] * as_expr(others), INT64)

        started = reduce("add", [size], [self.length], has_started)

        def element(i: Index) -> Expr:
            at = cast(started[i[axis]], INDEX) - 1
            start, own = self._entry(at, 0), self._entry(at, 1 + axis)
            index = with_item(i, axis, i[axis] - start // op("max", as_expr(others), 1))
            return self._element(
                start + self.shape.offset(index, (*shape[:axis], own, *shape[axis + 1 :]))
            )

        return self._covering(compute(with_item(shape, axis, size), element), axis)

    def _covering(self, whole: Tensor, axis: int) -> Tensor:
        """In a trial, a bound on the whole is thus one on the elements."""
        if not (current_builder().is_trial and is_dynamic(self.elements.size)):
            return whole
        others = math.prod(map(capacity, with_item(whole.shape, axis)))
        size = greatest(whole.shape[axis], self.elements.size // max(others, 1))
        return full(with_item(whole.shape, axis, size), whole[[0] * whole.rank], whole.dtype)

    def _entry(self, at: Expr, column: Operand) -> Expr:
        rows = self.table.buffer.shape[0]
        return (
            cast(self.table[op("max", op("min", at, rows - 1), 0), column], INDEX)
            if rows
            else const(0)
        )

    def _element(self, offset: Expr) -> Expr:
        if not (size := self.elements.buffer.size):
            return const(0, self.elements.dtype)
        return op("guard", (offset >= 0) & (offset < size), self.elements[offset], 0)

    def _shape_at(self, at: Expr) -> Shape:
        sizes = compute([len(self.shape.sizes)], lambda i: cast(self._entry(at, 1 + i[0]), INT64))
        pairs = enumerate(self.shape.sizes)

        def size(axis: int, most: int) -> int:
            is_fixed = isinstance(at, Const) and 0 <= at.value < capacity(self.length)
            known = is_fixed and sizes_in(full((), self.table[at, 1 + axis], INT64))
            return known[0] if known and not is_dynamic(*known) else bounded(sizes[axis], 0, most)

        return tuple(size(n, x) if n in self.shape.ragged else x for n, x in pairs)

    def _common_shape(self, axes: frozenset[int]) -> Shape:
        for axis in sorted(axes):
            self._require_alike(1 + axis)
        return self._shape_at(const(0))

    def _require_alike(self, column: int) -> None:
        first = self._entry(const(0), column)
        alike = compute([self.length], lambda i: op("eq", self._entry(i[0], column), first))
        require(alike, "the items of a sequence differ in shape")


def rows_of(x: Tensor, axis: int) -> Ragged:
    """The slices at each position of an axis, without that axis."""
    parts = pieces_of(x, axis, full([x.shape[axis]], 1, INT64))
    shape = with_item(x.shape, axis)
    table = compute(
        [parts.length, 1 + len(shape)],
        lambda i: parts.table[i[0], op("select", i[1] > axis, i[1] + 1, i[1])],
    )
    return Ragged(parts.elements, table, ItemShape(shape))


def pieces_of(x: Tensor, axis: int, lengths: Tensor, step: int | None = None) -> Ragged:
    """The pieces of those lengths along an axis. With `step`, all but the last have that length."""
    extent, others = x.shape[axis], math.prod(with_item(x.shape, axis))
    least, most = value_bounds(lengths[Var("any")])
    shape = ItemShape(with_item(x.shape, axis, int(min(most, capacity(extent)))), outer=axis)
    if least == most:
        step = int(most)
        shape = replace(shape, sizes=with_item(x.shape, axis, step))
    else:
        shape = replace(shape, ragged=frozenset({axis}))
    if step is None:
        starts = reduce(
            "add", lengths.shape, lengths.shape, lambda _, r: lengths[r], lambda i, r: r[0] < i[0]
        )
    else:
        starts = compute(lengths.shape, lambda i: cast(i[0] * as_expr(step), INT64))
    whole = constant([0, *x.shape], INT64)

    def entry(i: Index) -> Expr:
        size = op("select", op("eq", i[1], 1 + axis), lengths[i[0]], whole[i[1]])
        return op("select", i[1] < 1, starts[i[0]] * const(others, INT64), size)

    table = compute([lengths.size, 1 + x.rank], entry)
    return Ragged(reshape(move_axis(x, axis, 0), [x.size]), table, shape)


def packed(items: Sequence[Tensor], length: int, like: Ragged) -> Ragged:
    """The first `length` of the items, stored as those of `like` are."""
    empty = Ragged.empty(like.elements.dtype, like.shape)
    parts = [empty, *map(empty.appended, items)]
    shape = functools.reduce(ItemShape.admitting, (x.shape for x in parts))
    starts = list(accumulate(x.elements.size for x in parts))
    rows = (constant([start, *x.shape], INT64) for start, x in zip(starts, items, strict=False))
    table = concatenate([empty.table, *(reshape(x, [1, x.size]) for x in rows)], 0)
    elements = concatenate([x.elements for x in parts], 0)
    if is_dynamic(length):
        end = constant(starts, INT64)[op("min", as_expr(length), len(items))] if items else const(0)
        size = bounded(full((), cast(end, INT64), INT64)[()], 0, elements.buffer.size)
        elements, table = resized(elements, (size,)), resized(table, (length, table.shape[1]))
    return Ragged(elements, table, shape)
