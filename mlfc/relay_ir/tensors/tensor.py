"""Symbolic tensors, and the builder that records the stages made from them.

An operator is a function of tensors that ends in `compute` or `reduce`. Their functions are called
at once, with one index for each axis, and only the expression that they return is kept.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike

from mlfc.errors import ModelError
from mlfc.relay_ir.constants import Constants
from mlfc.relay_ir.graph import Graph, Node, Origin, Port
from mlfc.relay_ir.tensors.dim import Dim, capacity, greatest, is_dynamic, size_of
from mlfc.relay_ir.tensors.ranges import is_possible
from mlfc.support.limits import check_tensor_size
from mlfc.target import Cores
from mlfc.tir.dtype import INT64, Array, DType
from mlfc.tir.expr import TRUE, ZERO, Buffer, Expr, Load, Op, Operand, as_expr, op
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stage import Axis, Check, Map, Reduce, Stage, make_axes, positions
from mlfc.tir.stmt import branch
from mlfc.tir.visit import conjunction, node_count

Shape = tuple[int, ...]
"""The size of each axis. A size may be a `Dim`."""
Index = tuple[Expr, ...]
"""A position in a tensor, with an expression for each axis."""

_NO_BROADCAST = "two sizes that must be equal differ, and neither broadcasts"

_current: ContextVar[GraphBuilder] = ContextVar("builder")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph being built. Its operators are elementwise and broadcast as in NumPy."""

    buffer: Buffer
    dynamic_shape: Shape | None = None
    """Where some sizes are `Dim`s. The buffer then has their capacities."""

    @property
    def shape(self) -> Shape:
        return self.dynamic_shape or self.buffer.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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
        """The element that broadcasting puts at `index`. Sizes that vary need `stretched` first."""
        own = index[len(index) - self.rank :]
        return self[[ZERO if n == 1 else i for i, n in zip(own, self.buffer.shape, strict=True)]]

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
"""An operand that may also be a Python number."""


class GraphBuilder:
    """Collects the inputs, constants and stages that are made while it is active into a `Graph`."""

    def __init__(self, *, for_gpu: bool = False, cores: Cores | None = None) -> None:
        self.for_gpu = for_gpu
        """Whether sorts, scans, scatters and recurrences take their data-parallel forms."""
        self.cores = cores
        """If given, recurrences and forests are laid out for these, and spend memory on speed."""
        self.constants = Constants({})
        self.origin = Origin("", "")
        """What the stages made from now on are credited to."""
        self.predicate = TRUE
        """Whether the stages made from now on matter: in a branch, that it is taken."""
        self.iterations: tuple[Tensor, ...] = ()
        """In the body of loops that are not unrolled, the number of each one's iteration."""
        self.runs: Tensor | None = None
        """If a random operator has asked for it, the state that counts the runs since a reset."""
        self.lengths: set[int] = set()
        """The sizes of states that grow."""
        self.is_trial = False
        """Whether the graph will be thrown away, so that its tensors may have any size."""
        self.producers: dict[Buffer, Stage] = {}
        self.checked: list[tuple[Expr, Expr]] = []
        """What runs check about sizes: under which predicate, and the condition."""
        self._inputs: list[Port] = []
        self._given: dict[Buffer, Array] = {}
        self._nodes: list[Node] = []
        self._tables: dict[Callable[[], Array], Tensor] = {}

    @contextmanager
    def active(self) -> Iterator[GraphBuilder]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    @contextmanager
    def apart(self) -> Iterator[list[Node]]:
        """The nodes made in here go to a list, and enter the graph only if it adopts them."""
        outer, self._nodes, known = self._nodes, [], len(self.checked)
        try:
            yield self._nodes
        finally:
            self._nodes = outer
            del self.checked[known:]

    def adopt(self, nodes: Sequence[Node]) -> None:
        self._nodes += nodes

    def input(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        check_tensor_size(f"the input {name!r}", shape, dtype.numpy.itemsize)
        self._inputs.append(Port(name, shape, Buffer("input", shape, dtype)))
        return Tensor(self._inputs[-1].buffer)

    def is_input(self, x: Tensor) -> bool:
        return any(port.buffer is x.buffer for port in self._inputs)

    def constant(self, array: Array) -> Tensor:
        buffer = Buffer("constant", array.shape, DType.of(array.dtype))
        self._given[buffer] = self.constants[buffer] = array
        return Tensor(buffer)

    def table(self, make: Callable[[], Array]) -> Tensor:
        """The constant that a function gives, stored once however many stages ask for it."""
        if make not in self._tables:
            self._tables[make] = self.constant(make())
        return self._tables[make]

    def add(
        self, stage: Stage, fault: str | None = None, meaning: object = None
    ) -> tuple[Tensor, ...]:
        for output in () if self.is_trial else stage.outputs:
            check_tensor_size("its result", output.shape, output.dtype.numpy.itemsize)
        stage = stage.simplified()
        self._nodes.append(Node(stage, (self.origin,), fault, meaning))
        self.constants.consider(stage)
        self.producers |= dict.fromkeys(stage.outputs, stage)
        return tuple(map(Tensor, stage.outputs))

    def add_shaped(self, stage: Stage, shape: Sequence[int]) -> tuple[Tensor, ...]:
        """Add a stage whose axes span the capacity of `shape`, and are needed only within it."""
        inside = _within(stage.axes, shape)
        if inside is not TRUE and not all(_stays_inside(x, stage) for x in stage.values):
            if isinstance(stage, Reduce):
                stage = replace(stage, where=inside & stage.where)
            else:
                stage = replace(stage, values=(op("guard", inside, stage.value, 0),))
        if inside is not TRUE or not all(x in self.constants for x in stage.inputs):
            stage = replace(stage, domain=self.predicate & inside)
        return tuple(_shaped(x.buffer, shape) for x in self.add(stage))

    def new_outputs(self, shape: Sequence[int], values: Sequence[Expr]) -> tuple[Buffer, ...]:
        if any(not is_dynamic(extent) and extent < 0 for extent in shape):
            raise ModelError(f"the result would have the shape {tuple(shape)}")
        name = self.origin.op.lower() or "tensor"
        return tuple(Buffer(name, tuple(map(capacity, shape)), value.dtype) for value in values)

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        ports = tuple(Port(name, x.shape, x.buffer) for name, x in outputs.items())
        return Graph(tuple(self._inputs), ports, self._given, tuple(self._nodes))


def current_builder() -> GraphBuilder:
    """The builder of the innermost `GraphBuilder.active` block."""
    return _current.get()


def _shaped(buffer: Buffer, shape: Sequence[int]) -> Tensor:
    return Tensor(buffer, tuple(shape) if is_dynamic(*shape) else None)


def _within(axes: Sequence[Axis], shape: Sequence[int]) -> Expr:
    pairs = zip(positions(axes), shape, strict=True)
    return conjunction([index < size for index, size in pairs if is_dynamic(size)])


def _stays_inside(expr: Expr, stage: Stage, known: Expr = TRUE) -> bool:
    """Whether each load is inside its buffer even at the points beyond the stage's shape."""
    if isinstance(expr, Op) and expr.name == "guard":
        test, then, otherwise = expr.args
        arms = (test, known), (then, known & test), (otherwise, known & ~test)
        return all(_stays_inside(arm, stage, condition) for arm, condition in arms)
    if isinstance(expr, Load):
        analyzer = stage.analyzer.assuming(
            known & stage.where if isinstance(stage, Reduce) else known
        )
        if not analyzer.proves_in_range(expr):
            return False
    return all(_stays_inside(arg, stage, known) for arg in expr.args if arg.buffers)


def constant(value: ArrayLike, dtype: DType | None = None) -> Tensor:
    """A tensor that holds the given array.

    Where `value` is a dynamic size or a list with one, it is a constant only within a run.
    """
    if isinstance(value, Dim):
        return full((), value, dtype or INT64)
    if isinstance(value, tuple | list) and is_dynamic(*value):
        *others, last = (as_expr(size, dtype or INT64) for size in value)

        def pick(i: Index) -> Expr:
            choices = reversed(list(enumerate(others)))
            return functools.reduce(
                lambda rest, x: op("select", i[0] <= x[0], x[1], rest), choices, last
            )

        return compute([len(value)], pick)
    return _current.get().constant(np.asarray(value, dtype.numpy if dtype else None))


def compute(shape: Sequence[int], element: Callable[[Index], Expr]) -> Tensor:
    """The tensor whose element `i` is `element(i)`, as a new stage."""
    builder, axes = _current.get(), make_axes(map(capacity, shape))
    values = (element(positions(axes)),)
    return builder.add_shaped(Map(builder.new_outputs(shape, values), axes, values), shape)[0]


def reduce_tuple(
    reducer: str,
    shape: Sequence[int],
    over: Sequence[int],
    terms: Callable[[Index, Index], Sequence[Expr]],
    where: Callable[[Index, Index], Expr] = lambda i, r: TRUE,
) -> tuple[Tensor, ...]:
    """Like `reduce`, for a reducer such as `argmax` that combines several values at once."""
    builder, axes = _current.get(), make_axes(map(capacity, shape))
    inner = make_axes(map(capacity, over), "r")
    at = positions(axes), positions(inner)
    values = tuple(terms(*at))
    outputs = builder.new_outputs(shape, values)
    counted = _within(inner, over) & where(*at)
    return builder.add_shaped(Reduce(outputs, axes, values, inner, reducer, counted), shape)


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
def procedure(
    *results: tuple[Sequence[int], DType], meaning: object = None
) -> Iterator[tuple[Writer, list[Tensor]]]:
    """Define tensors of the given shapes and types by statements, which must set every element."""
    builder, writer = _current.get(), Writer()
    outputs = [builder.new_outputs(shape, [as_expr(0, dtype)])[0] for shape, dtype in results]
    yield writer, [_shaped(x, shape) for x, (shape, _) in zip(outputs, results, strict=True)]
    stage = Procedure(tuple(outputs), (), (), writer.finish())
    if not all(x in builder.constants for x in stage.inputs):
        stage = replace(stage, body=branch(builder.predicate, stage.body))
    builder.add(stage, meaning=meaning)


def expect(condition: bool, problem: str) -> None:
    """Refuse the model, saying `problem`, unless a condition that is known when compiling holds."""
    if not condition:
        raise ModelError(problem)


def require(condition: Tensor, fault: str) -> None:
    """Make the model fail, saying `fault`, unless `condition` is true everywhere."""
    builder, known = _current.get(), condition.value
    if known is None or (builder.predicate is not TRUE and not known.all()):
        axes = make_axes(condition.buffer.shape)
        needed = builder.predicate & _within(axes, condition.shape)
        holds = op("guard", needed, condition[positions(axes)], TRUE)
        message = f"{fault}, in the {builder.origin.op} node {builder.origin.name!r}"
        builder.add(Check((), axes, (holds,), domain=needed), message)
    elif not known.all():
        raise ModelError(fault)


def can_happen(condition: Expr) -> bool:
    """Whether a condition on sizes may hold in a run that passes the checks made so far."""
    builder = _current.get()
    facts = [fact for under, fact in builder.checked if under in (TRUE, builder.predicate)]
    return is_possible(condition, facts)


def _require_of_sizes(condition: Expr, fault: str) -> None:
    builder = _current.get()
    require(compute((), lambda _: condition), fault)
    # The body of a loop may never run.
    if not builder.iterations and (builder.predicate, condition) not in builder.checked:
        builder.checked.append((builder.predicate, condition))


def same_size(a: int, b: int) -> int:
    """One of two sizes that must be equal. If only a run can tell, that run checks."""
    gap = a - b
    if isinstance(gap, Dim) and gap.low <= 0 <= gap.high:
        _require_of_sizes(op("eq", gap.expr, 0), "two sizes that must be equal differ")
    elif is_dynamic(gap) or gap:
        raise ModelError(f"the sizes {a} and {b} must be equal")
    return min((a, b), key=lambda size: (capacity(size), node_count(as_expr(size))))


def _is_one(size: int) -> Expr:
    return op("eq", as_expr(size), 1)


def _may_yield(size: int, other: int) -> bool:
    """Whether some run has `size` at 1, and `other` at something else."""
    return size != other and can_happen(_is_one(size) & ~_is_one(other))


def broadcast_onto(size: int, other: int) -> int:
    """The size of an axis that `size` must fill: it is either `other`, or 1."""
    if not _may_yield(size, other):
        return size if size == other else same_size(size, other)
    _require_of_sizes(_is_one(size) | op("eq", as_expr(size - other), 0), _NO_BROADCAST)
    return other


def _broadcast_size(a: int, b: int) -> int:
    if not _may_yield(b, a):
        return broadcast_onto(a, b)
    if not _may_yield(a, b):
        return broadcast_onto(b, a)
    _require_of_sizes(_is_one(a) | _is_one(b) | op("eq", as_expr(a - b), 0), _NO_BROADCAST)
    # One order, so that the same two sizes always give the same one.
    first, second = sorted(map(as_expr, (a, b)), key=lambda size: size.rank)
    if can_happen((first < 1) | (second < 1)):
        return size_of(op("select", op("eq", first, 1), second, first))
    return size_of(op("max", first, second))


def stretched(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x`, repeated along each axis whose size varies, in the runs in which it is 1.

    `shape` is what `x` broadcasts to. Where no run can need it, this is `x` itself.
    """
    sizes = list(zip(x.shape, shape[len(shape) - x.rank :], strict=True))
    axes = [
        n
        for n, (old, new) in enumerate(sizes)
        if capacity(old) > 1 and (capacity(old) < capacity(new) or _may_yield(old, new))
    ]
    if not axes:
        return x

    def element(i: Index) -> Expr:
        held = list(i)
        for n in axes:
            held[n] = op("min", i[n], greatest(x.shape[n] - 1, 0))
        # A run that repeats nothing reads whole vectors.
        is_whole = conjunction([as_expr(x.shape[n]) >= sizes[n][1] for n in axes])
        return op("guard", is_whole, x[i], x[held])

    return compute([new if n in axes else old for n, (old, new) in enumerate(sizes)], element)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy's rule gives. Where only a run can compare two sizes, it does."""
    if any(is_dynamic(*shape) for shape in shapes):
        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        sizes = [
            functools.reduce(_broadcast_size, [n for n in x if n != 1] or [1]) for x in columns
        ]
        return tuple(reversed(sizes))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def elementwise(function: Callable[..., Expr], *operands: TensorLike) -> Tensor:
    """Apply a function of scalars. Python numbers reach it as they are."""
    shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    parts = [stretched(x, shape) if isinstance(x, Tensor) else x for x in operands]
    return compute(
        shape,
        lambda i: function(*(x.broadcast_at(i) if isinstance(x, Tensor) else x for x in parts)),
    )


def primitive(name: str, *operands: TensorLike) -> Tensor:
    """The named scalar primitive applied element by element, to operands of one type."""
    values = operands[1:] if name == "select" else operands
    dtypes = sorted({str(x.dtype) for x in values if isinstance(x, Tensor)})
    if len(dtypes) > 1:
        raise ModelError(f"the operands have different types: {' and '.join(dtypes)}")
    return elementwise(lambda *args: op(name, *args), *operands)


def full(shape: Sequence[int], value: Operand, dtype: DType) -> Tensor:
    """A tensor with `value` in every element, as a stage and so with no array stored."""
    return compute(shape, lambda _: as_expr(value, dtype))
