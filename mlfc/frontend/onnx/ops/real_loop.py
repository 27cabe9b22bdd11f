"""Imports a Loop that is not unrolled, carrying each of its sequences as a `Ragged`."""

import math
from collections.abc import Iterator, Sequence

from mlfc.errors import UnsupportedError
from mlfc.frontend.common.arguments import UnboundedSizeError
from mlfc.frontend.common.open_sizes import limit_of
from mlfc.frontend.onnx.registry import Results
from mlfc.frontend.onnx.scope import Subgraph
from mlfc.frontend.onnx.values import TensorSequence, Value, as_condition, describe, scanned_tensors
from mlfc.relay_ir.tensors.dim import bounded
from mlfc.relay_ir.tensors.loop_procedure import Iteration
from mlfc.relay_ir.tensors.loops import WhileLoop
from mlfc.relay_ir.tensors.operations import reshape, scalar
from mlfc.relay_ir.tensors.ragged import ItemShape, Ragged
from mlfc.relay_ir.tensors.tensor import Tensor, constant, current_builder
from mlfc.tir.dtype import BOOL, INT64
from mlfc.tir.expr import TRUE, Buffer, Expr, const

_ENDLESS = 2**62
_MAX_ROWS, _MAX_ROOM = 1 << 20, 1 << 28
"""A greater trip count is an exporter's way to say that only the condition ends the loop."""
_MAX_TRACES = 5


class _OtherItemsError(Exception):
    """The body gives a sequence items of a shape that it was not traced for."""


def as_declared(number: Tensor, body: Subgraph) -> Tensor:
    """The iteration's number, which some converters make a list of one."""
    is_list = any(len(x.type.tensor_type.shape.dim) == 1 for x in body.graph.input[:1])
    return reshape(number, (1,)) if is_list else number


class RealLoop:
    """A Loop node whose body has been traced. The iterations are numbered from `start`."""

    def __init__(
        self,
        trip_count: Tensor | None,
        condition: Tensor | None,
        state: Sequence[Value],
        body: Subgraph,
        results: Results,
        start: int = 0,
    ) -> None:
        self._first, self._body, self._results, self._start = state, body, results, start
        self._has_condition, self._name = condition is not None, current_builder().origin.name
        self._items = [_item_shape(x, None) for x in state]
        """For each sequence that can hold anything, what its items have in common."""
        self._ending = trip_count or condition or constant(True, BOOL)
        self._rooms: dict[tuple[int, int], Expr] = {}
        limit = const(_ENDLESS, INT64) if trip_count is None else _value(trip_count)
        going = TRUE if condition is None else _value(condition)
        for _ in range(_MAX_TRACES):
            try:
                self.loop = WhileLoop(limit, going, self._packed(state), self._iterate, self._room)
            except _OtherItemsError:
                continue
            if isinstance(trips := self.loop.trips, int) and trips >= _ENDLESS:
                raise UnsupportedError("it never ends; give it a trip count, or a condition")
            return
        raise UnsupportedError("the items of its sequence keep growing; export their sizes fixed")

    def finish(self) -> list[Value]:
        """Adds the loop to the graph, and returns the node's results."""
        parts = iter(self.loop.finish())
        return [*self._unpacked(parts), *parts]

    def _iterate(self, number: Tensor, state: Sequence[Tensor]) -> Iteration:
        body, count = self._body.again(), len(self._first)
        number = number + self._start if self._start else number
        going, *made = body(
            as_declared(number, body), constant(True, BOOL), *self._unpacked(iter(state))
        )
        items = list(map(_item_shape, made, self._items))
        if items != self._items:
            self._items = items
            raise _OtherItemsError
        rows = scanned_tensors(made[count:])
        again = _value(as_condition(going)) if self._has_condition else TRUE
        return Iteration(again, self._packed(made[:count]), rows)

    def _packed(self, values: Sequence[Value]) -> list[Tensor]:
        parts = []
        for x, first, items in zip(values, self._first, self._items, strict=True):
            if isinstance(x, Tensor) and isinstance(first, Tensor):
                parts.append(x)
            elif not (isinstance(x, TensorSequence) and isinstance(first, TensorSequence)):
                raise UnsupportedError(
                    f"it carries {describe(first)}; give it a constant trip count"
                )
            elif items:
                ragged = x.packed_like(Ragged.empty(x.dtype, items))
                parts += ragged.elements, ragged.table
        return parts

    def _unpacked(self, parts: Iterator[Tensor]) -> list[Value]:
        values: list[Value] = []
        for first, items in zip(self._first, self._items, strict=True):
            if items:
                ragged = Ragged(next(parts), next(parts), items)
                values.append(TensorSequence(ragged.elements.dtype, ragged))
            else:
                values.append(next(parts) if isinstance(first, Tensor) else first)
        return values

    def _room(self, part: int, axis: int, most: float) -> int:
        """The user's bound is on the result itself, or on a later tensor that grows with it."""
        counts = (
            2 if y else isinstance(x, Tensor) for x, y in zip(self._first, self._items, strict=True)
        )
        owners = [at for at, count in enumerate(counts) for _ in range(count)]
        is_rows = part == len(owners)
        at = len(self._results) - 1 if is_rows else owners[part]
        name, bound = self._results[at] if at < len(self._results) else ("", None)
        most = most if most <= (_MAX_ROWS if is_rows else _MAX_ROOM) else math.inf
        if bound and axis < len(bound) and (is_rows or not self._items[at]):
            return int(min(bound[axis], most))
        size = self._rooms.setdefault((part, axis), Buffer("room", (), INT64)[()])
        if (
            room := min(limit_of(size, math.inf, (self._name, part, axis)) or most, most)
        ) == math.inf:
            if is_rows:
                raise UnboundedSizeError("number of iterations", self._ending)
            raise UnsupportedError(
                f"its value {name!r} grows without a known limit; give its largest shape with "
                f"bounds={{{name!r}: (...)}} (--bounds), or that of a later tensor"
            )
        return bounded(size, 0, int(room))


def _value(x: Tensor) -> Expr:
    element = scalar(x)
    return element if x.value is None else const(x.value.item(), x.dtype)


def _item_shape(value: Value, known: ItemShape | None) -> ItemShape | None:
    """What the items of a sequence have in common with those that are `known`."""
    if not isinstance(value, TensorSequence):
        return known
    shapes = [value.ragged.shape] if value.ragged else [ItemShape(x.shape) for x in value.items]
    for shape in shapes:
        known = known.admitting(shape) if known else shape
    return known
