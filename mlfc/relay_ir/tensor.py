"""Symbolic tensors, and the builder that records the stages made from them.

An operator is a function of tensors that ends in `compute` or `reduce`. Their functions are called
at once, with one index for each axis, and only the expression that they return is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mlfc.errors import ModelError
from mlfc.relay_ir.constants import Constants
from mlfc.relay_ir.graph import Graph, Node, Origin, Port
from mlfc.tir.dtype import Array, DType
from mlfc.tir.expr import TRUE, ZERO, Buffer, Expr, Operand, as_expr, op
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Check, Map, Reduce, Stage, make_axes, positions

Shape = tuple[int, ...]
Index = tuple[Expr, ...]

_current: ContextVar[GraphBuilder] = ContextVar("builder")


@dataclass(frozen=True, eq=False)
class Tensor:
    """The operators work element by element, and broadcast as NumPy's do."""

    buffer: Buffer

    @property
    def shape(self) -> Shape:
        return self.buffer.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.buffer.size

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def value(self) -> Array | None:
        """The elements, if they are known when compiling."""
        return _current.get().constants.get(self.buffer)

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Expr:
        return self.buffer[indices]

    def broadcast_at(self, index: Sequence[Expr]) -> Expr:
        """The element that broadcasting puts at `index`."""
        own = index[len(index) - self.rank :]
        return self[[ZERO if n == 1 else i for i, n in zip(own, self.shape, strict=True)]]

    def __add__(self, other: TensorLike) -> Tensor:
        return primitive("add", self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return primitive("add", other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return primitive("sub", self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return primitive("sub", other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return primitive("mul", self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return primitive("mul", other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return primitive("div", self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return primitive("div", other, self)

    def __neg__(self) -> Tensor:
        return primitive("neg", self)

    def __lt__(self, other: TensorLike) -> Tensor:
        return primitive("lt", self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return primitive("le", self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return primitive("lt", other, self)

    def __ge__(self, other: TensorLike) -> Tensor:
        return primitive("le", other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return primitive("and", self, other)

    def __or__(self, other: TensorLike) -> Tensor:
        return primitive("or", self, other)

    def __invert__(self) -> Tensor:
        return primitive("not", self)


TensorLike = Tensor | int | float


class GraphBuilder:
    def __init__(self) -> None:
        self.constants = Constants({})
        self.origin = Origin("", "")
        """What the stages made from now on are credited to."""
        self._inputs: list[Port] = []
        self._given: dict[Buffer, Array] = {}
        self._nodes: list[Node] = []

    @contextmanager
    def active(self) -> Iterator[GraphBuilder]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def input(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        self._inputs.append(Port(name, shape, Buffer("input", shape, dtype)))
        return Tensor(self._inputs[-1].buffer)

    def constant(self, array: Array) -> Tensor:
        buffer = Buffer("constant", array.shape, DType.of(array.dtype))
        self._given[buffer] = self.constants[buffer] = array
        return Tensor(buffer)

    def add(self, stage: Stage, fault: str | None = None) -> tuple[Tensor, ...]:
        stage = stage.simplified()
        self._nodes.append(Node(stage, (self.origin,), fault))
        self.constants.consider(stage)
        return tuple(map(Tensor, stage.outputs))

    def new_outputs(self, shape: Sequence[int], values: Sequence[Expr]) -> tuple[Buffer, ...]:
        if any(extent < 0 for extent in shape):
            raise ModelError(f"the result would have the shape {tuple(shape)}")
        name = self.origin.op.lower() or "tensor"
        return tuple(Buffer(name, tuple(map(int, shape)), value.dtype) for value in values)

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        ports = tuple(Port(name, x.shape, x.buffer) for name, x in outputs.items())
        return Graph(tuple(self._inputs), ports, self._given, tuple(self._nodes))


def constant(value: ArrayLike, dtype: DType | None = None) -> Tensor:
    return _current.get().constant(np.asarray(value, dtype.numpy if dtype else None))


def compute(shape: Sequence[int], element: Callable[[Index], Expr]) -> Tensor:
    builder, axes = _current.get(), make_axes(map(int, shape))
    values = (element(positions(axes)),)
    return builder.add(Map(builder.new_outputs(shape, values), axes, values))[0]


def reduce_tuple(
    reducer: str,
    shape: Sequence[int],
    over: Sequence[int],
    terms: Callable[[Index, Index], Sequence[Expr]],
    where: Callable[[Index, Index], Expr] = lambda i, r: TRUE,
) -> tuple[Tensor, ...]:
    builder, axes, inner = _current.get(), make_axes(map(int, shape)), make_axes(over, "r")
    at = positions(axes), positions(inner)
    values = tuple(terms(*at))
    outputs = builder.new_outputs(shape, values)
    return builder.add(Reduce(outputs, axes, values, inner, reducer, where(*at)))


def reduce(
    reducer: str,
    shape: Sequence[int],
    over: Sequence[int],
    term: Callable[[Index, Index], Expr],
    where: Callable[[Index, Index], Expr] = lambda i, r: TRUE,
) -> Tensor:
    """Element `i` combines `term(i, r)` for each `r` within `over` for which `where(i, r)`."""
    return reduce_tuple(reducer, shape, over, lambda i, r: [term(i, r)], where)[0]


@contextmanager
def procedure(*results: tuple[Sequence[int], DType]) -> Iterator[tuple[Writer, list[Tensor]]]:
    """Define tensors of the given shapes and types by statements, which must set every element."""
    builder, writer = _current.get(), Writer()
    outputs = [builder.new_outputs(shape, [as_expr(0, dtype)])[0] for shape, dtype in results]
    yield writer, [Tensor(output) for output in outputs]
    builder.add(Procedure(tuple(outputs), (), (), writer.finish()))


def require(condition: Tensor, fault: str) -> None:
    """Make the model fail, saying `fault`, unless `condition` is true everywhere."""
    builder, known = _current.get(), condition.value
    if known is None:
        axes = make_axes(condition.shape)
        message = f"{fault}, in the {builder.origin.op} node {builder.origin.name!r}"
        builder.add(Check((), axes, (condition[positions(axes)],)), message)
    elif not known.all():
        raise ModelError(fault)


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def elementwise(function: Callable[..., Expr], *operands: TensorLike) -> Tensor:
    """Apply a function of scalars. Python numbers reach it as they are."""
    shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    return compute(
        shape,
        lambda i: function(*(x.broadcast_at(i) if isinstance(x, Tensor) else x for x in operands)),
    )


def primitive(name: str, *operands: TensorLike) -> Tensor:
    values = operands[1:] if name == "select" else operands
    dtypes = sorted({str(x.dtype) for x in values if isinstance(x, Tensor)})
    if len(dtypes) > 1:
        raise ModelError(f"the operands have different types: {' and '.join(dtypes)}")
    return elementwise(lambda *args: op(name, *args), *operands)


def full(shape: Sequence[int], value: Operand, dtype: DType) -> Tensor:
    return compute(shape, lambda _: as_expr(value, dtype))
