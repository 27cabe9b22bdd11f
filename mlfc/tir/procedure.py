"""A stage that is given as statements, for work that is no map or reduction: a sort, a scan."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX, DType
from mlfc.tir.expr import ZERO, Buffer, Const, Expr, Load, Operand, Var, as_expr, const, op
from mlfc.tir.lazy import lazy
from mlfc.tir.stage import Stage, accumulated
from mlfc.tir.stmt import (
    Allocate,
    Evaluate,
    For,
    Let,
    LoopKind,
    Seq,
    Stmt,
    Store,
    While,
    all_expressions,
    branch,
    children,
    expressions,
    map_children,
    map_elements,
    map_exprs,
    seq,
    statements,
)
from mlfc.tir.visit import loads, node_count, substitute, walk

Element = Callable[[tuple[Expr, ...]], Operand]

_MAX_UNROLLED = 8
"""Up to this many vectors a loop is unrolled, so that a local array can live in registers."""


@dataclass(frozen=True, eq=False)
class Procedure(Stage):
    """A stage whose outputs are written by the statements of `body`.

    It has no axes and no values, so passes change only how it reads its inputs.
    """

    body: Stmt

    @lazy
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(all_expressions(self.body))

    @lazy
    def loads(self) -> list[Load]:
        local = (x.buffer for x in statements(self.body) if isinstance(x, Allocate))
        own = {*self.outputs, *local}
        return [load for load in loads(*self.exprs) if load.buffer not in own]

    def map_exprs(self, function: Callable[[Expr], Expr]) -> Self:
        return replace(self, body=map_exprs(self.body, function))

    def with_outputs(self, outputs: Sequence[Buffer]) -> Self:
        new = dict(zip(self.outputs, outputs, strict=True))
        body = map_elements(self.body, lambda x: new.get(x.buffer, x.buffer)[x.indices])
        return replace(self, outputs=tuple(outputs), body=body)

    def scheduled(self, vector_bytes: int, threads: int) -> Self:
        """With the loops that were offered to vectors and threads given to them."""

        def visit(stmt: Stmt) -> Stmt:
            stmt = map_children(stmt, visit)
            if isinstance(stmt, For) and is_elementwise(stmt):
                return _in_vectors(stmt, vector_bytes)
            if isinstance(stmt, For) and offer_of(stmt) is LoopKind.PARALLEL and threads > 1:
                return replace(stmt, kind=LoopKind.PARALLEL)
            return stmt

        return replace(self, body=visit(self.body))


class _Counter(Var):
    """A loop's variable. The loop is serial until it is scheduled, so every target can run it."""

    def __init__(self, offer: LoopKind) -> None:
        super().__init__("i")
        self.offer = offer


def offer_of(loop: For) -> LoopKind:
    """To what the loop's iterations were offered. Serial means that they depend on one another."""
    return loop.var.offer if isinstance(loop.var, _Counter) else LoopKind.SERIAL


def is_elementwise(loop: For) -> bool:
    """Whether the loop only stores, and each store may be done for all iterations at once."""
    only_stores = all(isinstance(stmt, Store | Seq) for stmt in statements(loop.body))
    return only_stores and offer_of(loop) is LoopKind.VECTORIZED


def _in_vectors(loop: For, vector_bytes: int) -> Stmt:
    nodes = walk(*all_expressions(loop.body))
    sizes = (x.dtype.bytes for x in nodes if x.dtype != INDEX and loop.var in x.vars)
    lanes = vector_bytes // max([2, *sizes])
    if lanes <= 1:
        return loop

    def piece(start: Expr, length: Expr) -> Stmt:
        lane = Var("lane")
        body = map_exprs(loop.body, lambda x: substitute(x, {loop.var: start + lane}))
        return For(lane, ZERO, length, body, LoopKind.VECTORIZED)

    length, step = loop.stop - loop.start, Var("i")
    count = length // lanes
    few = isinstance(count, Const) and count.value <= _MAX_UNROLLED
    whole = piece(loop.start + step * lanes, const(lanes))
    vectors = For(step, ZERO, count, whole, LoopKind.UNROLLED if few else LoopKind.SERIAL)
    return seq(vectors, piece(loop.start + count * lanes, length % lanes))


def work(stmt: Stmt, lanes: int = 1, analyzer: Analyzer | None = None) -> float:
    """The most operations that a statement can take, or infinity where a loop has no bound."""
    analyzer, repeats = analyzer or Analyzer(), 1.0
    match stmt:
        case For(var, start, stop):
            repeats = analyzer.bounds(stop - start).high
            if is_elementwise(stmt) and 0 < repeats < math.inf:
                repeats = math.ceil(repeats / lanes)
            analyzer = analyzer.within(var, start, stop)
        case While():
            return math.inf
        case Let(var, value) if var.dtype == INDEX:
            analyzer = analyzer.within(var, value, value + 1)
    if repeats <= 0:
        return 0
    inner = sum(work(child, lanes, analyzer) for child in children(stmt))
    return node_count(*expressions(stmt)) + repeats * (1 + inner)


class Writer:
    """Writes statements in the order in which Python meets them.

    An expression that holds a load means the memory as it is when a statement uses it. `let` keeps
    a value for the rest of the block.
    """

    def __init__(self) -> None:
        # Each entry puts a statement before, or around, all that follows it in its block.
        self._entries: list[Callable[[Stmt], Stmt]] = []

    def finish(self) -> Stmt:
        body = seq()
        for entry in reversed(self._entries):
            body = entry(body)
        return body

    def add(self, stmt: Stmt) -> None:
        self._entries.append(lambda rest: seq(stmt, rest))

    @contextmanager
    def _block(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        outer, self._entries = self._entries, []
        yield
        body, self._entries = self.finish(), outer
        self.add(wrap(body))

    def scope(self) -> AbstractContextManager[None]:
        """A block of its own, at whose end its arrays and values end."""
        return self._block(lambda body: body)

    def store(self, element: Expr, value: Operand) -> None:
        assert isinstance(element, Load)
        self.add(Store(element.buffer, element.indices, as_expr(value, element.dtype)))

    def prefetch(self, element: Expr) -> None:
        """A hint. It holds a load, which the graph's passes follow, until buffers are flattened."""
        self.add(Evaluate(op("prefetch", element)))

    def let(self, value: Expr, name: str = "value") -> Var:
        var = Var(name, value.dtype)
        self._entries.append(lambda rest: Let(var, value, rest))
        return var

    def array(self, shape: Sequence[int], dtype: DType, name: str = "local") -> Buffer:
        """Memory that lasts for the rest of the block. It starts with no value."""
        greatest = (int(Analyzer().bounds(as_expr(size)).high) for size in shape)
        return self.allocate(Buffer(name, tuple(greatest), dtype))

    def allocate(self, buffer: Buffer) -> Buffer:
        self._entries.append(lambda rest: Allocate(buffer, rest))
        return buffer

    def variable(self, value: Expr, name: str = "state") -> Load:
        element = self.array((), value.dtype, name)[()]
        self.store(element, value)
        return element

    @contextmanager
    def loop(
        self, stop: Operand, *, start: Operand = 0, kind: LoopKind = LoopKind.SERIAL
    ) -> Iterator[Var]:
        """The bounds are evaluated once, and `start` is at most `stop`.

        Any `kind` but serial claims that the iterations are independent, and offers them to
        vectors or to threads. Vectors take only a body of plain stores.
        """
        var = _Counter(kind)
        with self._block(lambda body: For(var, as_expr(start), as_expr(stop), body)):
            yield var

    @contextmanager
    def loops(
        self, shape: Sequence[Operand], last: LoopKind = LoopKind.SERIAL
    ) -> Iterator[tuple[Expr, ...]]:
        """A nest over `shape` in row-major order, whose innermost loop is of the kind `last`."""
        with ExitStack() as nest:
            yield tuple(
                nest.enter_context(self.loop(n, kind=last if at == len(shape) else LoopKind.SERIAL))
                for at, n in enumerate(shape, 1)
            )

    def fill(self, array: Buffer, shape: Sequence[int], element: Element) -> None:
        """Set the part of `array` within `shape`. No element may depend on another of them."""
        with self.loops(shape, LoopKind.VECTORIZED) as i:
            self.store(array[i], element(i))

    def products(self, columns: int, depth: int, term: Callable[[Expr, Expr], Expr]) -> Buffer:
        """An array in which element `j` sums the product `term(j, k)` for each `k` below `depth`.

        A schedule can give these loops the tiles and the instructions of a dense layer.
        """
        sums = self.array([columns], term(ZERO, ZERO).dtype, "sums")
        with self.loop(columns, kind=LoopKind.VECTORIZED) as j:
            self.store(sums[j], 0)
            with self.loop(depth) as k:
                self.store(sums[j], accumulated(sums[j], term(j, k)))
        return sums

    @contextmanager
    def as_long_as(self, condition: Expr) -> Iterator[None]:
        with self._block(lambda body: While(condition, body)):
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._block(lambda body: branch(condition, body)):
            yield
