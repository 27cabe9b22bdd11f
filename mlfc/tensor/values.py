"""What a user's definition computes with. Python's operators mean on these what they do in NumPy.

They wrap the compiler's own values, whose `==` says whether two are the same object.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from mlfc.errors import ModelError
from mlfc.relay_ir.tensors import operations, tensor
from mlfc.relay_ir.tensors.dim import Dim
from mlfc.tensor import rules
from mlfc.tensor.checks import require_defined, where_defined
from mlfc.tensor.indexing import subscript
from mlfc.tir.dtype import DType
from mlfc.tir.expr import TRUE, Expr, op
from mlfc.tir.visit import conjunction

_Method = Callable[..., Any]


class _Wrapper:
    # NumPy's scalars and arrays then leave an operator to these classes.
    __array_ufunc__ = None

    def __init__(self, inner: Any) -> None:
        self._inner = inner


def _both_ways(method: _Method) -> tuple[_Method, _Method]:
    return (lambda a, b: method(a, b)), (lambda a, b: method(b, a))


def _arithmetic(name: str) -> tuple[_Method, _Method]:
    return _both_ways(lambda a, b: apply(partial(rules.calculate, name), a, b))


def _comparison(name: str) -> tuple[_Method, _Method]:
    def compare(a: Any, b: Any) -> Any:
        return NotImplemented if b is None else apply(partial(rules.compare, name), a, b)

    return _both_ways(compare)


class _Value(_Wrapper):
    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("div")
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__ = _arithmetic("mod")
    __pow__, __rpow__ = _both_ways(lambda a, b: apply(rules.power, a, b))
    __matmul__, __rmatmul__ = _both_ways(lambda a, b: matmul(a, b))
    __and__, __rand__ = _arithmetic("and")
    __or__, __ror__ = _arithmetic("or")
    __lt__, __gt__ = _comparison("lt")
    __le__, __ge__ = _comparison("le")
    __eq__, __ne__ = _comparison("eq")[0], _comparison("ne")[0]

    def __neg__(self) -> Any:
        return apply(partial(rules.calculate, "neg"), self)

    def __abs__(self) -> Any:
        return apply(partial(rules.calculate, "abs"), self)

    def __invert__(self) -> Any:
        return apply(partial(rules.calculate, "not"), self)

    def __bool__(self) -> NoReturn:
        raise ModelError(
            "a tensor or an element has no truth value when compiling; write & | ~ for and, or "
            "and not, where for if, and `is None` for an input that is left out"
        )

    def __iter__(self) -> NoReturn:
        raise ModelError("a tensor or an element cannot be iterated; use compute or reduce")

    @property
    def dtype(self) -> np.dtype[Any]:
        """It equals its name, such as "float32"."""
        dtype: DType = self._inner.dtype
        return dtype.numpy


class Element(_Value):
    """An element of a tensor, an index, or a value that is computed from those."""


class UserTensor(_Value):
    """A tensor whose values are known only when the model runs."""

    def __init__(self, inner: tensor.Tensor, defined: tensor.Tensor | None = None) -> None:
        super().__init__(inner)
        self._defined = defined
        """False where an integer was divided by zero. A `where` may yet leave those out."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(wrapped, self._inner.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        # In NumPy a list of numbers picks rows, so only one with indices stands for a tuple.
        is_index = isinstance(key, list) and (not key or any(isinstance(x, Element) for x in key))
        picks = key if is_index or isinstance(key, tuple) else [key]
        return wrapped(subscript(unwrapped(self), unwrapped(picks)))


def _on_sizes(function: Callable[[Any, Any], Any]) -> tuple[_Method, _Method]:
    def method(a: Any, b: Any) -> Any:
        return NotImplemented if isinstance(b, _Value) else wrapped(function(*unwrapped((a, b))))

    return _both_ways(method)


class Size(_Wrapper):
    """A size that varies. A comparison that its range leaves open is refused, even `==`."""

    __add__, __radd__ = _on_sizes(operator.add)
    __sub__, __rsub__ = _on_sizes(operator.sub)
    __mul__, __rmul__ = _on_sizes(operator.mul)
    __truediv__, __rtruediv__ = _on_sizes(operator.truediv)
    __floordiv__, __rfloordiv__ = _on_sizes(operator.floordiv)
    __mod__, __rmod__ = _on_sizes(operator.mod)
    __pow__, __rpow__ = _on_sizes(lambda a, b: float(a) ** float(b))
    __lt__, __gt__ = _on_sizes(operator.lt)
    __le__, __ge__ = _on_sizes(operator.le)
    __eq__ = _on_sizes(lambda a, b: b is not None and not a - b)[0]

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self._inner)

    def __index__(self) -> int:
        return operator.index(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)


def wrapped(value: Any) -> Any:
    """One of the compiler's values, or a tuple of them, as a definition sees it."""
    match value:
        case tensor.Tensor():
            return UserTensor(value)
        case Expr():
            return Element(value)
        case Dim():
            return Size(value)
        case tuple():
            return tuple(map(wrapped, value))
    return value


def unwrapped(value: Any) -> Any:
    """One of a definition's values, or a sequence of them, as the compiler takes it."""
    match value:
        case _Wrapper():
            if isinstance(value, UserTensor):
                require_defined(value._defined)
                value._defined = None
            return value._inner
        case tuple() | list():
            return tuple(map(unwrapped, value))
        case slice():
            return slice(*unwrapped((value.start, value.stop, value.step)))
    return value


def matmul(a: UserTensor, b: UserTensor) -> UserTensor:
    """`a @ b`: the product of vectors, of matrices, or of stacks of those that broadcast."""
    for x in (a, b):
        if not isinstance(x, UserTensor):
            kind = "an element" if isinstance(x, Element) else f"a {type(x).__name__}"
            raise ModelError(f"a matrix product is given {kind}; make a tensor with constant")
    rules.primitive_for("add", a._inner.dtype)
    return UserTensor(operations.as_matrices(operations.matmul, unwrapped(a), unwrapped(b)))


def apply(rule: Callable[..., Expr], *operands: Any, chooses: bool = False) -> Any:
    """A function of scalars, on elements or on each element of tensors that broadcast.

    One that `chooses` needs only the second operand or the third, as the first says.
    """
    inner = [x._inner if isinstance(x, _Wrapper) else rules.as_number(x) for x in operands]
    if not any(isinstance(x, UserTensor) for x in operands):
        return Element(rule(*inner))
    result = tensor.elementwise(rule, *inner)
    masks = [where_defined(result), *(getattr(x, "_defined", None) for x in operands)]
    if all(x is None for x in masks):
        return UserTensor(result)

    masks = [None if x is None else tensor.stretched(x, result.shape) for x in masks]
    first = inner[0]
    if chooses and isinstance(first, tensor.Tensor):
        first = tensor.stretched(first, result.shape)

    def defined(index: tensor.Index) -> Expr:
        parts = [TRUE if x is None else x.broadcast_at(index) for x in masks]
        if chooses:
            test = first.broadcast_at(index) if isinstance(first, tensor.Tensor) else first
            parts[2:] = [op("select", rules.truth(test), *parts[2:])]
        return conjunction(parts)

    return UserTensor(result, tensor.compute(result.shape, defined))
