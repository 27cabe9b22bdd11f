"""The vocabulary in which `mlfc.register_op` takes an operator's computation.

The functions of values take whole tensors, which broadcast, or elements, which indexing a tensor
gives within `compute` and `reduce`. docs/custom-operators.md describes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlfc.errors import ModelError
from mlfc.relay_ir.tensors import operations, tensor
from mlfc.relay_ir.tensors.external import call_external
from mlfc.tensor import rules
from mlfc.tensor.checks import checked
from mlfc.tensor.values import Element, apply, matmul, unwrapped, wrapped
from mlfc.tensor.values import UserTensor as Tensor
from mlfc.tir import expr
from mlfc.tir.dtype import BOOL, INDEX, INT64, UINT8, DType
from mlfc.tir.expr import Expr

__all__ = [
    "Tensor", "TensorType", "abs", "call_packed", "cast", "compute", "constant", "cos", "equal",
    "erf", "exp", "floor", "log", "matmul", "maximum", "minimum", "position", "reduce", "reshape",
    "sin", "sqrt", "tanh", "transpose", "where",
]  # fmt: skip

_REDUCERS = {"sum": "add", "product": "mul", "min": "min", "max": "max"}


class TensorType(NamedTuple):
    """What a type relation takes and returns. `dtype` is a name, such as "float32"."""

    shape: tuple[int, ...]
    dtype: str


def compute(shape: Sequence[int], element: Callable[..., Element]) -> Tensor:
    """The tensor whose element at `i, j, ...` is `element(i, j, ...)`."""
    result = tensor.compute(unwrapped(shape), lambda i: _storable(element(*wrapped(i))))
    return Tensor(checked(result))


def reduce(
    reducer: str,
    shape: Sequence[int],
    over: Sequence[int],
    term: Callable[..., Element],
    where: Callable[..., Element | bool] = lambda *_: True,
) -> Tensor:
    """Combine terms. `term` and `where` get the indices of `shape`, then those of `over`."""
    if reducer not in _REDUCERS:
        raise ModelError(f"the reducer is {reducer!r}; choose one of {', '.join(_REDUCERS)}")

    booleans: list[Expr] = []

    def combined(i: tensor.Index, r: tensor.Index) -> Expr:
        value = _storable(term(*wrapped(i + r)))
        if (name := _REDUCERS[reducer]) != rules.primitive_for(name, value.dtype):
            booleans.append(value)
            return expr.cast(value, UINT8)
        return value

    def counted(i: tensor.Index, r: tensor.Index) -> Expr:
        return rules.truth(unwrapped(where(*wrapped(i + r))))

    sizes = unwrapped(shape), unwrapped(over)
    result = checked(tensor.reduce(_REDUCERS[reducer], *sizes, combined, counted))
    return Tensor(operations.cast(result, BOOL) if booleans else result)


def call_packed(name: str, *args: Tensor | int | float, returns: Any) -> Tensor:
    """The scalar, of the type `returns`, that an external packed function gives."""
    return Tensor(call_external(name, unwrapped(args), DType.of(returns)))


def constant(value: Any, dtype: Any = None) -> Tensor:
    """A tensor of an array."""
    return Tensor(tensor.constant(np.array(value), None if dtype is None else DType.of(dtype)))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in the same order."""
    return Tensor(operations.reshape(unwrapped(x), unwrapped(shape)))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """The tensor whose axis `n` is the axis `order[n]` of `x`."""
    return Tensor(operations.transpose(unwrapped(x), list(order)))


def cast(x: Any, dtype: Any) -> Any:
    """A tensor or an element in another type."""
    return apply(lambda value: expr.cast(value, DType.of(dtype)), x)


def position(value: Element, extent: int) -> Element:
    """An integer element as an index, clamped to an axis of `extent`."""
    index = expr.cast(unwrapped(value), INDEX)
    return Element(expr.op("min", expr.op("max", index, 0), unwrapped(extent) - 1))


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, and else `b`.

    What is not chosen may divide by zero, or if it is an element, lie outside its tensor.
    """
    name = "select" if isinstance(condition, Tensor) else "guard"
    return apply(partial(rules.choose, name), condition, a, b, chooses=True)


maximum, minimum, exp, log, sqrt, tanh, erf, floor, sin, cos, abs = (
    partial(apply, partial(rules.calculate, name))
    for name in ("max", "min", "exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos", "abs")
)
equal = partial(apply, partial(rules.compare, "eq"))


def _storable(element: object) -> Expr:
    if not isinstance(element, Element):
        raise ModelError(f"an element is a {type(element).__name__}; index a tensor to get one")
    value: Expr = unwrapped(element)
    return expr.cast(value, INT64) if value.dtype == INDEX else value
