"""Values that are one of two, as a run decides.

Two tensors of one rank become one. Others stay a `Choice`, and each node that reads it is imported
once for either side, until the two results can become one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from mlfc.errors import ModelError
from mlfc.frontend.common.arguments import UnknownConditionError
from mlfc.frontend.onnx.values import Choice, TensorSequence, Value, sequence_of
from mlfc.relay_ir.tensors.dynamic import either, either_size, only_if
from mlfc.relay_ir.tensors.operations import scalar
from mlfc.relay_ir.tensors.sizes import sizes_in
from mlfc.relay_ir.tensors.tensor import (
    Tensor,
    compute,
    constant,
    current_builder,
    expect,
    full,
    require,
)
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import BOOL
from mlfc.tir.expr import TRUE, Const, as_expr, op

Decisions = Mapping[Tensor, bool]
"""The conditions of the choices whose sides are being imported."""
MAX_DECISIONS = 6
"""Each doubles the copies of a node."""
_Result = TypeVar("_Result")


def decided(value: Value, decisions: Decisions) -> Value:
    """The value, with the side that is being imported in place of each such choice."""
    if not isinstance(value, Choice) or not decisions:
        return value
    sides = [decided(x, decisions) for x in (value.taken, value.other)]
    if value.condition in decisions:
        return sides[not decisions[value.condition]]
    return Choice(value.condition, *sides)


def chosen(condition: Tensor, taken: Value, other: Value) -> Value:
    """`taken` in the runs in which the condition holds, and else `other`."""
    holds = scalar(condition)
    match taken, other:
        case _ if taken is other:
            return taken
        case Tensor() as a, Tensor() as b if a.rank == b.rank:
            expect(a.dtype == b.dtype, f"a result is {a.dtype} or {b.dtype}")
            return either(holds, a, b)
        case TensorSequence() as a, TensorSequence() as b if like := a.ragged or b.ragged:
            return TensorSequence(a.dtype, a.packed_like(like).either(holds, b.packed_like(like)))
        case TensorSequence() as a, TensorSequence() as b:
            pairs = list(zip(a.items, b.items, strict=False))
            if all(x.rank == y.rank for x, y in pairs):
                both = [either(holds, x, y) for x, y in pairs]
                items = *both, *a.items[len(both) :], *b.items[len(both) :]
                return sequence_of(a.dtype, items, either_size(holds, a.length, b.length))
    return Choice(condition, taken, other)


def without_ones(x: Tensor) -> Value:
    """`x` less each axis of size 1. Where a size is 1 in only some runs, so is the rank less."""
    ones = {n: Analyzer().simplify(op("eq", as_expr(n), 1)) for n in x.shape}
    open_ = {n: full((), test, BOOL) for n, test in ones.items() if not isinstance(test, Const)}

    def squeezed(dropped: set[int], pending: Sequence[int]) -> Value:
        if not pending:
            places = [at for at, n in enumerate(x.shape) if n not in dropped]
            if len(places) == x.rank:
                return x
            return compute(
                [x.shape[at] for at in places],
                lambda i: x[[i[places.index(at)] if at in places else 0 for at in range(x.rank)]],
            )
        size, *rest = pending
        return Choice(open_[size], squeezed(dropped | {size}, rest), squeezed(dropped, rest))

    return squeezed({n for n, test in ones.items() if test is TRUE}, list(open_))


def joined(value: Value, *, in_loop: bool = False) -> Value:
    """The value as one, where no later node can make it so."""
    if not isinstance(value, Choice):
        return value
    holds = scalar(value.condition)
    with only_if(holds):
        taken = joined(value.taken, in_loop=in_loop)
    with only_if(~holds):
        other = joined(value.other, in_loop=in_loop)
    if not isinstance(result := chosen(value.condition, taken, other), Choice):
        return result
    if not in_loop or _is_placeholder(taken) == _is_placeholder(other):
        raise UnknownConditionError("choice between ranks or optionals", value.condition)
    is_set = ~holds if _is_placeholder(taken) else holds
    require(full((), is_set, BOOL), "a branch gives zeros of another rank, as for a value not set")
    return other if _is_placeholder(taken) else taken


def _is_placeholder(value: Value) -> bool:
    """TorchScript writes zeros of any rank for what a `break` or a `continue` leaves unset."""
    return isinstance(value, Tensor) and (known := value.value) is not None and not known.any()


def on_both_sides(
    condition: Tensor,
    results: Callable[[bool], Sequence[_Result]],
    join: Callable[[Tensor, _Result, _Result], _Result],
) -> Sequence[_Result]:
    """The results for either truth, joined. If one side has a fault, the runs that take it fail."""
    builder, sides, errors = current_builder(), [], []
    for side, holds in ((True, scalar(condition)), (False, ~scalar(condition))):
        with only_if(holds):
            try:
                with builder.apart() as nodes:
                    sides.append(results(side))
                builder.adopt(nodes)
            except ModelError as error:
                errors.append(error)
                require(constant(False, BOOL), str(error))
    if not sides:
        raise errors[0]
    if errors:
        return sides[0]
    expect(len(sides[0]) == len(sides[1]), "its branches differ in their number of results")
    return [join(condition, a, b) for a, b in zip(*sides, strict=True)]


def rejoined(condition: Tensor, taken: Value | None, other: Value | None) -> Value | None:
    """A node's result. Shapes, and what follows from them, stay apart and so stay known."""
    if taken is None or other is None:
        return None
    if isinstance(taken, Tensor) and isinstance(other, Tensor) and not taken.dtype.is_float:
        sizes = sizes_in(taken), sizes_in(other)
        if None not in sizes:
            same = sizes[0] == sizes[1] and taken.shape == other.shape
            return Choice(condition, taken, other) if not same or taken.value is None else taken
    return chosen(condition, taken, other)
