"""Reads the arguments of operators that must be known when compiling."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from mlfc.errors import ModelError, UnsupportedError
from mlfc.frontend.common.open_sizes import MAX_OPEN_SIZE, limit_of, note_limit
from mlfc.relay_ir.tensors.bounds import value_bounds
from mlfc.relay_ir.tensors.dim import bounded, is_dynamic
from mlfc.relay_ir.tensors.operations import cast, reshape, take
from mlfc.relay_ir.tensors.sizes import sizes_in
from mlfc.relay_ir.tensors.tensor import (
    Tensor,
    broadcast_onto,
    can_happen,
    constant,
    current_builder,
    expect,
    require,
    stretched,
)
from mlfc.tir.dtype import INT64, Array
from mlfc.tir.expr import as_expr

Ints = Tensor | Sequence[int]
"""Integers that are an attribute in some opsets and an input in others."""

_Choice = TypeVar("_Choice")
_can_specialise: ContextVar[bool] = ContextVar("can_specialise", default=False)


class UnknownValueError(UnsupportedError):
    """An operator needs, when compiling, the elements of a tensor that only a run gives."""

    def __init__(self, what: str, tensor: Tensor) -> None:
        super().__init__(f"its {what} must be known when compiling")
        self.tensor = tensor
        self.inputs: tuple[str, ...] = ()
        """The model's inputs that the tensor depends on. The importer finds them."""


class UnknownConditionError(UnknownValueError):
    """The tensor chooses a branch or ends a loop."""


class UnboundedSizeError(UnknownValueError):
    """The tensor is the shape of a result, for which the user could give bounds instead."""


def known(x: Tensor, what: str) -> Array:
    """The elements of a tensor, which must not depend on a run.

    For axes, sizes and modes, never for data: `mlfc.backend` compiles for each value.
    """
    value = x.value
    if value is None:
        raise UnknownValueError(what, x)
    return value


@contextmanager
def specialising() -> Iterator[None]:
    """For a caller that will fix the inputs that an `UnknownValueError` names, and try again."""
    token = _can_specialise.set(True)
    try:
        yield
    finally:
        _can_specialise.reset(token)


def prefer_known(x: Ints | None, what: str) -> None:
    """If `x` is an input of the model, ask a caller that can fix it to do so."""
    if isinstance(x, Tensor) and _can_specialise.get() and current_builder().is_input(x):
        known(x, what)


def ints(x: Ints, what: str) -> list[int]:
    """The elements as a flat list. Those of a tensor must be known when compiling."""
    values = known(x, what).reshape(-1) if isinstance(x, Tensor) else x
    expect(all(map(math.isfinite, values)), f"its {what} must be whole numbers")
    return [int(n) for n in values]


def sizes(
    x: Ints, what: str, bound: Sequence[int] | None = None, *, floor: int | Sequence[int] = 0
) -> list[int]:
    """Like `ints`, but an element may be a `Dim`. One that depends on data must be bounded.

    A run in which one that varies is below `floor`, or below its element of `floor`, fails.
    """
    if not isinstance(x, Tensor) or x.value is not None:
        return ints(x, what)
    if is_dynamic(x.size):
        raise UnboundedSizeError(what, x)
    floors = [floor] * x.size if isinstance(floor, int) else floor

    def checked(size: int, low: int) -> int:
        if is_dynamic(size) and can_happen(as_expr(size) < low):
            require(constant(size, INT64) >= low, f"its {what} has a number below {low}")
        return size

    if (found := sizes_in(x)) is not None:
        return list(map(checked, found, floors))
    if bound is not None and len(bound) != x.size:
        raise UnboundedSizeError(what, x)
    flat = cast(reshape(x, [x.size]), INT64)

    def size(at: int) -> int:
        element = take(flat, 0, range(at, at + 1))
        if (found := sizes_in(element)) is not None:
            return checked(found[0], floors[at])
        least, most = value_bounds(flat[at])
        if least == most and abs(most) < MAX_OPEN_SIZE:
            limit: int | None = int(max(most, floors[at]))
        elif bound is None:
            limit = limit_of(flat[at], most)
        else:
            note_limit(flat[at], bound[at])
            limit = int(max(min(bound[at], most), 0))
        if limit is None:
            raise UnboundedSizeError(what, x)
        low = int(min(max(least, floors[at]), limit))
        fits = (element >= low) & (element <= limit)
        require(fits, f"its {what} exceeds the bounds, which allow {low} to {limit}")
        return bounded(flat[at], low, limit)

    return [size(at) for at in range(x.size)]


def axis_in(axis: int, rank: int) -> int:
    """The axis counted from the front, where a negative one counts from the end."""
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> list[int]:
    """Each axis counted from the front. None may repeat."""
    result = [axis_in(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise ModelError(f"the axes {result} repeat")
    return result


def one_of(value: _Choice, what: str, *choices: _Choice) -> _Choice:
    """The value, which is refused as unsupported unless it is among the choices."""
    if value not in choices:
        raise UnsupportedError(
            f"{what} is {value!r}; export the model with {' or '.join(map(repr, choices))}"
        )
    return value


def fitting(parameter: Tensor, x: Tensor) -> Tensor:
    """The parameter, which may be smaller than `x` but must not make the result larger."""
    pairs = list(zip(reversed(parameter.shape), reversed(x.shape), strict=False))
    if parameter.rank > x.rank or any(n not in (1, m) and not is_dynamic(n, m) for n, m in pairs):
        raise ModelError(f"the shape {parameter.shape} does not broadcast to {x.shape}")
    shape = [n if n == 1 else broadcast_onto(n, m) for n, m in pairs]
    return stretched(parameter, shape[::-1])
